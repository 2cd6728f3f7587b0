//! The GGUF container.

mod header;
mod oxibonsai;
mod split;
mod type42;
mod write;

use std::path::Path;
use std::sync::Arc;

use self::header::{Contents, Entry, Header};
pub use self::split::Part;
use crate::region::Region;
use crate::{BlockType, Container, Error, Integers, ModelFile, Result, Source, Tensor, sniff};

pub fn open(path: &Path) -> Result<ModelFile> {
    let mut file = split::join(path, open_one)?;
    oxibonsai::standardise(&mut file)?;
    Ok(file)
}

/// A file that has no path, and so no other parts.
pub fn read(source: Arc<dyn Source>, length: u64) -> Result<ModelFile> {
    let start = sniff::first_bytes(&*source, length, |error| Error::Io("the file".to_owned(), error))?;
    let mut file = read_one(source, length, &start)?;
    if let Some(parts @ 2..) = file.metadata.get::<usize>("split.count")? {
        return Err(Error::Unsupported(format!(
            "the file is one of {parts} parts; join them with `shohin convert`"
        )));
    }
    oxibonsai::standardise(&mut file)?;
    Ok(file)
}

fn open_one(path: &Path) -> Result<ModelFile> {
    let sniff::Opened { file, length, start } = sniff::open(path)?;
    read_one(Arc::new(file), length, &start)
}

fn read_one(file: Arc<dyn Source>, length: u64, start: &[u8]) -> Result<ModelFile> {
    if !start.iter().zip(b"GGUF").all(|(found, magic)| found == magic) {
        let found = start[..start.len().min(8)].escape_ascii();
        return Err(Error::NotAModel(format!(
            "the file is not a GGUF model (it starts with \"{found}\"); name a .gguf file or a checkpoint's folder"
        )));
    }
    let header = Header::read(&*file, length)?;
    let type42 = type42::identify(&header, &*file, length)?;

    let (mut tensors, mut integers) = (Vec::new(), Vec::new());
    let mut end = 0;
    for entry in &header.entries {
        if entry.offset < end {
            return Err(Error::Malformed(format!("tensor {} overlaps the one before it", entry.name)));
        }
        end = entry.offset.saturating_add(entry.bytes(type42)?);
        let (name, dims) = (entry.name.clone(), entry.dims.clone());
        let region = Region::File(file.clone(), header.data_start.saturating_add(entry.offset));
        match entry.contents(type42) {
            Contents::Blocks(block_type) => tensors.push(Tensor::stored(&name, dims, block_type, region)),
            Contents::Integers(value_bytes) => integers.push(Integers { name, dims, value_bytes, region }),
        }
    }
    let needed = header.data_start.saturating_add(end);
    if !header.entries.is_empty() && needed > length {
        return Err(Error::Truncated(format!("it has {length} bytes and its tensors need {needed}")));
    }
    ModelFile::new(Container::Gguf, header.metadata, tensors)?.with_integers(integers)
}

impl Entry {
    /// What the tensor holds, given what id 42 means in this file.
    fn contents(&self, type42: BlockType) -> Contents {
        if self.is_type42() { Contents::Blocks(type42) } else { self.declared }
    }

    fn is_type42(&self) -> bool {
        self.declared == Contents::Blocks(BlockType::Q2_0)
    }

    fn bytes(&self, type42: BlockType) -> Result<u64> {
        let values: u64 = self.dims.iter().map(|&dim| dim as u64).product();
        let block_type = match self.contents(type42) {
            Contents::Integers(value_bytes) => return Ok(values * value_bytes as u64),
            Contents::Blocks(block_type) => block_type,
        };
        let (columns, block) = (self.dims[0], block_type.block_weights());
        if !columns.is_multiple_of(block) {
            return Err(Error::Malformed(format!(
                "tensor {} has rows of {columns} weights, but {block_type} comes in blocks of {block}",
                self.name
            )));
        }
        Ok(values / block as u64 * block_type.block_bytes() as u64)
    }
}
