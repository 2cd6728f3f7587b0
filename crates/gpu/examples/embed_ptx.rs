//! Writes the PTX that is embedded in the binary. `.ci/embed_ptx` runs it with the right NVRTC.

use std::error::Error;
use std::path::Path;

use shohin_gpu::cuda::{Nvrtc, bundle};

fn main() -> Result<(), Box<dyn Error>> {
    let cache = shohin_platform::cache_home().join("shohin/cuda");
    let nvrtc = Nvrtc::find(&cache)
        .filter(|nvrtc| nvrtc.version == [11, 8])
        .ok_or("NVRTC 11.8 is not on the library path")?;
    Ok(std::fs::write(
        Path::new(env!("CARGO_MANIFEST_DIR")).join("src/cuda/kernels.ptx.deflate"),
        bundle(&nvrtc)?,
    )?)
}
