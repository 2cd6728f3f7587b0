//! Compiling kernels with NVRTC, and keeping the results on disk.

#![expect(unsafe_code, reason = "NVRTC is a C library")]

use std::ffi::{CStr, CString, c_char};
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use cudarc::nvrtc::{result, sys};
use twox_hash::XxHash3_128;

use super::translate;
use crate::Kernel;

const CHECKSUM_BYTES: usize = size_of::<u128>();

/// What to compile to, for a compute capability such as 86.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// Machine code, for that capability.
    Machine(i32),
    /// PTX, which a driver compiles for that one or any later.
    Ptx(i32),
}

/// A kernel for the driver to load.
pub struct Compiled {
    /// Machine code, or PTX with a zero at its end.
    pub image: Vec<u8>,
    /// The compiler's log, with the assembler's count of registers and spills.
    pub log: String,
}

/// NVIDIA's compiler library, which comes with its toolkit and not with its driver.
pub struct Nvrtc {
    /// The major and minor version.
    pub version: [i32; 2],
    cache: PathBuf,
}

impl Nvrtc {
    /// `None` if NVRTC is missing or too old. Compiled kernels are kept in the folder `cache`.
    pub fn find(cache: &Path) -> Option<Self> {
        let [mut major, mut minor] = [0; 2];
        // SAFETY: loading the library runs only its own set-up, and `nvrtcVersion` fills two integers.
        let is_present =
            unsafe { sys::is_culib_present() && sys::nvrtcVersion(&mut major, &mut minor).result().is_ok() };
        // Versions before 11.2 cannot list their targets, and calling a missing function would panic.
        (is_present && [major, minor] >= [11, 2])
            .then(|| Self { version: [major, minor], cache: cache.to_owned() })
    }

    /// Whether it can compile for this compute capability.
    pub fn supports(&self, capability: i32) -> bool {
        let mut count = 0;
        // SAFETY: it fills one integer.
        let _ = unsafe { sys::nvrtcGetNumSupportedArchs(&mut count) };
        let mut capabilities = vec![0; count as usize];
        // SAFETY: there is room for as many as it said.
        let listed = unsafe { sys::nvrtcGetSupportedArchs(capabilities.as_mut_ptr()) };
        listed.result().is_ok() && capabilities.contains(&capability)
    }

    /// Compiles a kernel, or reads it from the cache if an intact copy is there. The error is the compiler's log.
    pub fn compile(&self, kernel: Kernel, target: Target) -> Result<Compiled, String> {
        let source = translate(kernel);
        let options = options(target);
        let key = XxHash3_128::oneshot(format!("{:?} {options:?} {source}", self.version).as_bytes());
        let path = self.cache.join(format!("{}-{key:032x}", kernel.name()));
        if let Some(compiled) = fs::read(&path).ok().and_then(|bytes| Compiled::parse(&bytes)) {
            return Ok(compiled);
        }
        let compiled = run(&source, &options, target)?;
        if let Err(error) = compiled.save(&self.cache, &path) {
            log::warn!(
                "cannot keep a compiled kernel in {} ({error}), so it will be compiled again",
                self.cache.display()
            );
        }
        Ok(compiled)
    }
}

impl Compiled {
    /// Parses a cache file: the log, a zero byte, the image, and a checksum of all three.
    fn parse(bytes: &[u8]) -> Option<Self> {
        let (body, &checksum) = bytes.split_last_chunk::<CHECKSUM_BYTES>()?;
        let log = CStr::from_bytes_until_nul(body)
            .ok()
            .filter(|_| XxHash3_128::oneshot(body).to_le_bytes() == checksum)?;
        Some(Self { image: body[log.count_bytes() + 1..].to_vec(), log: log.to_string_lossy().into_owned() })
    }

    fn save(&self, folder: &Path, path: &Path) -> std::io::Result<()> {
        let body = [self.log.as_bytes(), &[0], &self.image].concat();
        shohin_platform::create_private_folder(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&[&body[..], &XxHash3_128::oneshot(&body).to_le_bytes()].concat())?;
        file.persist(path).map(drop).map_err(|error| error.error)
    }
}

fn options(target: Target) -> Vec<String> {
    let specific = match target {
        Target::Machine(capability) => {
            vec![format!("--gpu-architecture=sm_{capability}"), "--ptxas-options=-v".to_owned()]
        }
        Target::Ptx(capability) => vec![format!("--gpu-architecture=compute_{capability}")],
    };
    // Only what a kernel writes as `fma` is fused, so that all its variants round alike.
    ["--std=c++17", "--fmad=false", "--disable-warnings"]
        .map(str::to_owned)
        .into_iter()
        .chain(specific)
        .collect()
}

fn run(source: &str, options: &[String], target: Target) -> Result<Compiled, String> {
    let source = CString::new(source).expect("a kernel has no zero in it");
    let program = result::create_program(&source, None).map_err(|error| error.to_string())?;
    let bytes = |text: Vec<c_char>| bytemuck::cast_vec::<c_char, u8>(text);
    // SAFETY: the program and its source live until the end of this block, and the image is given the room that it needs.
    unsafe {
        let outcome = result::compile_program(program, options).and_then(|()| match target {
            Target::Ptx(_) => result::get_ptx(program).map(bytes),
            Target::Machine(_) => {
                let mut len = 0;
                sys::nvrtcGetCUBINSize(program, &mut len).result()?;
                let mut image = vec![0; len];
                sys::nvrtcGetCUBIN(program, image.as_mut_ptr()).result().map(|()| bytes(image))
            }
        });
        let log = String::from_utf8_lossy(&bytes(result::get_program_log(program).unwrap_or_default()))
            .replace('\0', "");
        let _ = result::destroy_program(program);
        match outcome {
            Ok(image) => Ok(Compiled { image, log }),
            Err(error) => Err(format!("{error}: {}", log.trim())),
        }
    }
}
