//! Bytes that can be read from any thread.
//!
//! They are copied out rather than mapped. Every back end repacks them anyway, so a mapping would only count the model
//! twice in the resident set, and would fault if the file were cut meanwhile.

use std::fs::File;
use std::io;
use std::sync::Arc;

use crate::{Error, Result};

#[derive(Clone, Debug)]
pub enum Region {
    /// From this offset on.
    File(Arc<File>, u64),
    Memory(Arc<[u8]>),
}

impl Region {
    /// Fills `out` from `start` on, which must be within what the region was seen to hold.
    pub fn read(&self, start: usize, out: &mut [u8], tensor: &str) -> Result<()> {
        match self {
            Self::File(file, offset) => read_at(file, offset + start as u64, out)
                .map_err(|error| Error::Io(format!("tensor {tensor}"), error))?,
            Self::Memory(bytes) => out.copy_from_slice(&bytes[start..][..out.len()]),
        }
        Ok(())
    }

    pub fn to_vec(&self, start: usize, len: usize, tensor: &str) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.read(start, &mut bytes, tensor).map(|()| bytes)
    }
}

#[cfg(unix)]
pub fn read_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, out, offset)
}

#[cfg(windows)]
pub fn read_at(file: &File, mut offset: u64, mut out: &mut [u8]) -> io::Result<()> {
    while !out.is_empty() {
        let read = std::os::windows::fs::FileExt::seek_read(file, out, offset)?;
        if read == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        out = &mut out[read..];
        offset += read as u64;
    }
    Ok(())
}
