//! A checkpoint's tensors, after its container is read and before they get their GGUF names.

use std::collections::BTreeMap;

use super::rotation::Rotation;
use crate::{Error, IntegerTensor, Result, Tensor};

#[derive(Default)]
pub struct Weights {
    /// Keyed by their [canonical names](super::names::canonical).
    pub tensors: BTreeMap<String, Tensor>,
    pub integers: Vec<IntegerTensor>,
    pub rotation: Option<Rotation>,
    /// Whether reading them rounds any scale.
    pub is_rounded: bool,
}

impl Weights {
    pub fn add(&mut self, tensor: Tensor) -> Result<()> {
        match self.tensors.insert(tensor.name.clone(), tensor) {
            Some(duplicate) => Err(Error::Malformed(format!("two tensors are named {}", duplicate.name))),
            None => Ok(()),
        }
    }
}
