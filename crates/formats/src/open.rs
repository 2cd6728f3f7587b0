//! Chooses the reader for a model's path.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::{Adapter, Container, Error, ModelFile, Result, Source, checkpoint, folder, tokenizer, upgrade};

impl ModelFile {
    /// Opens a GGUF file or any part of a split one; or a checkpoint's folder, or one of its weight files.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_with(path, None)
    }

    /// Like [`open`](Self::open), with a LoRA `adapter` merged in.
    pub fn open_with(path: &Path, adapter: Option<&Adapter>) -> Result<Self> {
        match adapter {
            _ if is_checkpoint(path) => checkpoint::open(path, adapter),
            None => upgrade::open(path),
            Some(_) => Err(Error::Unsupported(
                "an adapter cannot be merged into a GGUF file; name the checkpoint that it was trained on"
                    .to_owned(),
            )),
        }
    }

    /// Opens the vision tower of a checkpoint as a projector. `None` if there is none, as in any GGUF model.
    pub fn open_own_projector(path: &Path) -> Result<Option<Self>> {
        if is_checkpoint(path) {
            checkpoint::projector::open(&checkpoint::find_folder(path)?, path)
        } else {
            Ok(None)
        }
    }

    /// Opens a GGUF file of `length` bytes that is not on a disk.
    pub fn from_source(source: impl Source + 'static, length: u64) -> Result<Self> {
        upgrade::read(Arc::new(source), length)
    }

    /// The tokenizer that lies beside the model at `path`, if there is one.
    pub fn tokenizer_beside(&self, path: &Path) -> Option<PathBuf> {
        match self.container {
            Container::Gguf => tokenizer::find_in(folder::of(path)),
            Container::Checkpoint => tokenizer::find_in(&checkpoint::find_folder(path).ok()?),
        }
    }
}

fn is_checkpoint(path: &Path) -> bool {
    let is_weights =
        path.extension().is_some_and(|extension| extension == "safetensors" || extension == "onnx");
    path.is_dir() || path.is_file() && is_weights
}
