//! A model on disk, whatever its container.

use std::collections::BTreeMap;

use crate::{BlockType, Error, IntegerTensor, Metadata, Result, Tensor};

/// What a model was read from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Container {
    /// A GGUF file, whole or in parts.
    Gguf,
    /// A Hugging Face folder: safetensors, an MLX pack or an ONNX export.
    Checkpoint,
}

/// A model's metadata and tensors. Every tensor is known to lie inside its file.
#[derive(Clone, Debug)]
pub struct ModelFile {
    /// What it was read from.
    pub container: Container,
    /// Its keys and values.
    pub metadata: Metadata,
    /// Its tensors of weights, by name.
    pub tensors: BTreeMap<String, Tensor>,
    /// Its tensors of integers, by name.
    pub integers: BTreeMap<String, IntegerTensor>,
    /// Whether reading it rounds any weights.
    pub is_rounded: bool,
    /// For a drafter in an old schema, its keys and tensors as stored. The fields above are in the current schema.
    pub original: Option<Box<Self>>,
}

impl ModelFile {
    /// The rows of its embedding, if it has one.
    pub fn vocabulary(&self) -> Option<usize> {
        self.tensors.get("token_embd.weight").map(Tensor::rows)
    }

    /// A model with these keys and tensors, whose names must differ.
    pub fn new(container: Container, metadata: Metadata, list: Vec<Tensor>) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        for tensor in list {
            if let Some(duplicate) = tensors.insert(tensor.name.clone(), tensor) {
                return Err(named_twice(&duplicate.name));
            }
        }
        Ok(Self {
            container,
            metadata,
            tensors,
            integers: BTreeMap::new(),
            is_rounded: false,
            original: None,
        })
    }

    pub(crate) fn with_integers(mut self, list: Vec<IntegerTensor>) -> Result<Self> {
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

    /// The type of most weights in the blocks. The embedding and the head count only if there are no blocks.
    pub fn main_type(&self) -> Option<BlockType> {
        let in_blocks = |tensors: &[&Tensor]| {
            tensors
                .iter()
                .filter(|tensor| tensor.name.contains("blk."))
                .map(|tensor| tensor.weights())
                .sum::<u64>()
        };
        self.tensors_by_type()
            .into_iter()
            .rev()
            .max_by_key(|(_, tensors)| in_blocks(tensors))
            .map(|(kind, _)| kind)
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
