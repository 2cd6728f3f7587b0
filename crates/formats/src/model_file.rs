//! A model on disk, whatever its container.

use std::collections::BTreeMap;
use std::path::Path;

use crate::{BlockType, Error, Integers, Metadata, Result, Tensor, gguf, safetensors};

/// What a model was read from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Container {
    /// One GGUF file.
    Gguf,
    /// A Hugging Face folder, whose matrices are converted as they are read.
    Safetensors,
}

/// A model's metadata and tensors. Every tensor is known to lie inside its file.
#[derive(Debug)]
pub struct ModelFile {
    /// What it was read from.
    pub container: Container,
    /// Its keys and values.
    pub metadata: Metadata,
    /// Its tensors of weights, by name.
    pub tensors: BTreeMap<String, Tensor>,
    /// Its tensors of whole numbers, by name.
    pub integers: BTreeMap<String, Integers>,
}

impl ModelFile {
    /// Opens a GGUF file, or a folder of safetensors (or a file in one) whose matrices are to be
    /// read as `import_as`, one of [`BlockType::ENCODABLE`].
    pub fn open(path: &Path, import_as: BlockType) -> Result<Self> {
        if path.is_dir() {
            safetensors::open(path, import_as)
        } else if path.is_file() && path.extension().is_some_and(|extension| extension == "safetensors") {
            let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
            safetensors::open(folder.unwrap_or(Path::new(".")), import_as)
        } else {
            gguf::open(path)
        }
    }

    pub(crate) fn new(container: Container, metadata: Metadata, list: Vec<Tensor>) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        for tensor in list {
            if let Some(twin) = tensors.insert(tensor.name.clone(), tensor) {
                return Err(named_twice(&twin.name));
            }
        }
        Ok(Self { container, metadata, tensors, integers: BTreeMap::new() })
    }

    pub(crate) fn with_integers(mut self, list: Vec<Integers>) -> Result<Self> {
        for tensor in list {
            if self.tensors.contains_key(&tensor.name) || self.integers.contains_key(&tensor.name) {
                return Err(named_twice(&tensor.name));
            }
            self.integers.insert(tensor.name.clone(), tensor);
        }
        Ok(self)
    }

    /// The number of weights in all tensors.
    pub fn weights(&self) -> u64 {
        self.tensors.values().map(Tensor::weights).sum()
    }

    /// The size of all tensors.
    pub fn tensor_bytes(&self) -> u64 {
        self.tensors.values().map(Tensor::bytes).sum()
    }

    /// The types in use, each with its tensors, the type with the most weights first.
    pub fn tensors_by_type(&self) -> Vec<(BlockType, Vec<&Tensor>)> {
        let of_type =
            |kind| (kind, self.tensors.values().filter(|tensor| tensor.block_type == kind).collect());
        let mut groups: Vec<(_, Vec<_>)> = BlockType::ALL.into_iter().map(of_type).collect();
        groups.retain(|(_, tensors)| !tensors.is_empty());
        groups
            .sort_by_key(|(_, tensors)| std::cmp::Reverse(tensors.iter().map(|t| t.weights()).sum::<u64>()));
        groups
    }
}

fn named_twice(name: &str) -> Error {
    Error::Malformed(format!("two tensors are named {name}"))
}
