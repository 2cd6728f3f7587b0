//! The kernels as PTX, for where NVRTC is missing or cannot target the card. `.ci/embed_ptx` makes the file.
//!
//! The file is a hash of the translated CUDA sources, and then each kernel's zero-terminated PTX, deflated. Comments in
//! the WGSL do not affect the hash; those in `prelude.cuh` do.

use std::sync::LazyLock;

use miniz_oxide::{deflate, inflate};
use twox_hash::XxHash3_128;

use super::{Nvrtc, Target, translate};
use crate::Kernel;

const BUNDLE: &[u8] = include_bytes!("kernels.ptx.deflate");
const HASH_BYTES: usize = size_of::<u128>();
/// The oldest compute capability with `dp4a`, and the oldest whose tensor cores take 32 bytes at a time.
pub const OLDEST_CARD: i32 = 61;
pub const OLDEST_TENSOR_CORES: i32 = 80;

pub fn ptx(kernel: Kernel) -> Option<&'static [u8]> {
    static TEXTS: LazyLock<Vec<u8>> =
        LazyLock::new(|| inflate::decompress_to_vec(&BUNDLE[HASH_BYTES..]).unwrap_or_default());
    TEXTS
        .split_inclusive(|&byte| byte == 0)
        .zip(Kernel::for_cuda())
        .find(|&(_, other)| other == kernel)
        .map(|(text, _)| text)
}

/// Builds the embedded file. A driver rejects PTX newer than itself, so `nvrtc` should be as old as possible.
pub fn bundle(nvrtc: &Nvrtc) -> Result<Vec<u8>, String> {
    let mut texts = Vec::new();
    for kernel in Kernel::for_cuda() {
        let capability = if kernel.wants_tensor_cores() { OLDEST_TENSOR_CORES } else { OLDEST_CARD };
        // Compile to machine code too, so that assembler errors show here and not in a user's driver.
        nvrtc.compile(kernel, Target::Machine(capability))?;
        texts.extend(nvrtc.compile(kernel, Target::Ptx(capability))?.image);
    }
    Ok([&sources_hash()[..], &deflate::compress_to_vec(&texts, 10)].concat())
}

/// Whether the embedded PTX was built from the current kernels.
pub fn is_bundle_current() -> bool {
    BUNDLE.starts_with(&sources_hash()) && Kernel::for_cuda().pop().and_then(ptx).is_some()
}

/// Changes with any kernel, the prelude or the translator, since the file must then be made again.
pub fn version() -> u32 {
    u32::from_le_bytes(*BUNDLE.first_chunk().expect("it starts with a hash"))
}

fn sources_hash() -> [u8; HASH_BYTES] {
    XxHash3_128::oneshot(String::from_iter(Kernel::for_cuda().into_iter().map(translate)).as_bytes())
        .to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kernel_is_there_under_its_name_and_needs_nothing_else() {
        for kernel in Kernel::for_cuda() {
            let text = String::from_utf8_lossy(ptx(kernel).unwrap());
            assert!(
                text.contains(&format!(".entry {}(", kernel.name())) && !text.contains(".extern"),
                "{kernel:?}"
            );
        }
    }
}
