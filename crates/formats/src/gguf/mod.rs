//! The GGUF container.

mod header;
mod type42;

use std::path::Path;
use std::sync::Arc;

use self::header::{Entry, Header};
use crate::tensor::Storage;
use crate::{BlockType, Container, Error, ModelFile, Result, Tensor, sniff};

pub fn open(path: &Path) -> Result<ModelFile> {
    let sniff::Opened { file, length, start } = sniff::open(path)?;
    if !start.iter().zip(b"GGUF").all(|(found, magic)| found == magic) {
        let found = start[..start.len().min(8)].escape_ascii();
        return Err(Error::NotAModel(format!(
            "the file is not a GGUF model (it starts with \"{found}\"); name a .gguf file or a folder of safetensors"
        )));
    }
    let header = Header::read(&file, length)?;
    let type42 = type42::identify(&header, &file, length)?;
    let file = Arc::new(file);

    let mut tensors = Vec::new();
    let mut end = 0;
    for entry in &header.entries {
        let block_type = entry.block_type(type42);
        if entry.offset < end {
            return Err(Error::Malformed(format!("tensor {} overlaps the one before it", entry.name)));
        }
        end = entry.offset.saturating_add(entry.bytes(block_type)?);
        let offset = header.data_start.saturating_add(entry.offset);
        let storage = Storage { file: file.clone(), offset, block_type, interleave_heads: None };
        tensors.push(Tensor { name: entry.name.clone(), dims: entry.dims.clone(), block_type, storage });
    }
    let needed = header.data_start.saturating_add(end);
    if !tensors.is_empty() && needed > length {
        return Err(Error::Truncated(format!("it has {length} bytes and its tensors need {needed}")));
    }
    ModelFile::new(Container::Gguf, header.metadata, tensors)
}

impl Entry {
    /// The tensor's type, given what id 42 means in this file.
    fn block_type(&self, type42: BlockType) -> BlockType {
        if self.is_type42() { type42 } else { self.declared_type }
    }

    fn is_type42(&self) -> bool {
        self.declared_type == BlockType::Q2_0
    }

    fn bytes(&self, block_type: BlockType) -> Result<u64> {
        let (columns, block) = (self.dims[0], block_type.block_weights());
        if !columns.is_multiple_of(block) {
            return Err(Error::Malformed(format!(
                "tensor {} has rows of {columns} weights, but {block_type} comes in blocks of {block}",
                self.name
            )));
        }
        let weights: u64 = self.dims.iter().map(|&dim| dim as u64).product();
        Ok(weights / block as u64 * block_type.block_bytes() as u64)
    }
}
