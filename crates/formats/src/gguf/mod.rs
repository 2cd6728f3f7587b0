//! The GGUF container.

mod header;
mod split;
mod write;

use std::path::Path;
use std::sync::Arc;

use self::header::ElementType;
pub use self::header::{Entry, Header};
pub use self::split::SplitName;
use crate::region::Region;
use crate::{BlockType, Container, Error, IntegerTensor, ModelFile, Result, Source, Tensor, sniff};

/// Decides what tensor type 42 means in a file, given its header, its bytes and its length.
type IdentifyType42 = fn(&Header, &dyn Source, u64) -> Result<BlockType>;

/// Opens a file on disk, with its other parts if it is split.
pub fn open(path: &Path, identify: IdentifyType42) -> Result<ModelFile> {
    split::join(path, |path| {
        let sniff::Opened { file, length, start } = sniff::open(path)?;
        read_one(Arc::new(file), length, &start, identify)
    })
}

/// Opens a file that has no path. A split model is refused, since its other parts cannot be found.
pub fn read(source: Arc<dyn Source>, length: u64, identify: IdentifyType42) -> Result<ModelFile> {
    let start = sniff::first_bytes(&*source, length, |error| Error::Io("the file".to_owned(), error))?;
    let file = read_one(source, length, &start, identify)?;
    if let Some(parts @ 2..) = file.metadata.get::<usize>("split.count")? {
        return Err(Error::Unsupported(format!(
            "the file is one of {parts} parts; join them with `shohin convert`"
        )));
    }
    Ok(file)
}

fn read_one(file: Arc<dyn Source>, length: u64, start: &[u8], identify: IdentifyType42) -> Result<ModelFile> {
    if !start.iter().zip(b"GGUF").all(|(found, magic)| found == magic) {
        let found = start[..start.len().min(8)].escape_ascii();
        return Err(Error::NotAModel(format!(
            "the file is not a GGUF model (it starts with \"{found}\"); name a .gguf file or a checkpoint's folder"
        )));
    }
    let header = Header::read(&*file, length)?;
    let type42 = identify(&header, &*file, length)?;

    let mut tensors = Vec::new();
    let mut integers = Vec::new();
    let mut end = 0;
    for entry in &header.entries {
        if entry.offset < end {
            return Err(Error::Malformed(format!("tensor {} overlaps the one before it", entry.name)));
        }
        end = entry.offset.saturating_add(entry.bytes(type42)?);
        let name = entry.name.clone();
        let dims = entry.dims.clone();
        let region = Region::File(file.clone(), header.data_start.saturating_add(entry.offset));
        match entry.contents(type42) {
            ElementType::Blocks(block_type) => tensors.push(Tensor::stored(&name, dims, block_type, region)),
            ElementType::Integers(value_bytes) => {
                integers.push(IntegerTensor { name, dims, value_bytes, region })
            }
        }
    }
    let needed = header.data_start.saturating_add(end);
    if !header.entries.is_empty() && needed > length {
        return Err(Error::Truncated(format!("it has {length} bytes and its tensors need {needed}")));
    }
    ModelFile::new(Container::Gguf, header.metadata, tensors)?.with_integers(integers)
}
