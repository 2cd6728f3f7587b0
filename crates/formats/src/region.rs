//! Ranges of bytes, in a file or in memory, that any thread can read.
//!
//! Files are read rather than mapped. Every back end repacks the weights anyway, so a mapping would only count the
//! model twice in the resident set, and would fault if the file were truncated meanwhile.

use std::fmt::Debug;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use crate::{Error, Result};

/// Random access to the bytes of a file, or of a buffer that holds one.
pub trait Source: Debug + Send + Sync {
    /// Fills `out` from `offset` on.
    fn read_at(&self, offset: u64, out: &mut [u8]) -> io::Result<()>;
}

impl Source for File {
    fn read_at(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        shohin_platform::read_at(self, offset, out)
    }
}

/// Reads a range of a source sequentially.
pub struct Cursor<'a> {
    pub source: &'a dyn Source,
    pub unread: Range<u64>,
}

impl io::Read for Cursor<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = (self.unread.end - self.unread.start).min(out.len() as u64) as usize;
        self.source.read_at(self.unread.start, &mut out[..len])?;
        self.unread.start += len as u64;
        Ok(len)
    }
}

#[derive(Clone, Debug)]
pub enum Region {
    /// A source, and the offset at which the region starts.
    File(Arc<dyn Source>, u64),
    Memory(Arc<[u8]>),
}

impl Region {
    /// Fills `out` from `start` on. The caller has checked the bounds. `tensor` is the name to use in errors.
    pub fn read(&self, start: usize, out: &mut [u8], tensor: &str) -> Result<()> {
        match self {
            Self::File(file, offset) => file
                .read_at(offset + start as u64, out)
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
