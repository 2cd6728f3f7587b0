//! Opens GGUF files, and upgrades those that were published in an older form. No other code knows their keys and
//! tensor names.

mod drafters;
mod oxibonsai;
mod type42;

use std::path::Path;
use std::sync::Arc;

use crate::{ModelFile, Result, Source, gguf};

/// Opens a GGUF file on disk, with its other parts if it is split.
pub fn open(path: &Path) -> Result<ModelFile> {
    upgrade(gguf::open(path, type42::identify)?)
}

/// Opens a GGUF file that has no path.
pub fn read(source: Arc<dyn Source>, length: u64) -> Result<ModelFile> {
    upgrade(gguf::read(source, length, type42::identify)?)
}

fn upgrade(mut file: ModelFile) -> Result<ModelFile> {
    oxibonsai::upgrade(&mut file)?;
    drafters::upgrade(&mut file)?;
    Ok(file)
}
