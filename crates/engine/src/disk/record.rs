//! The contents of a cache file. This is format 1, which has been released, so every later version must read it.
//!
//! Its parts come in this order, and its numbers are little-endian:
//!
//! 1. `shohinKV`, and the version as a `u32`.
//! 2. Three fields, each a `u32` length and then that many bytes: a label for people, the page's tokens as `u32`, and for
//!    a state the hidden state that an MTP head needs, as `f32`.
//! 3. The page or the state, as the back end lays it out.
//! 4. The XXH3-128 of the file's name and all of the above.

use std::io::{self, ErrorKind, Read, Write};

use shohin_backend::PAGE_TOKENS;
use twox_hash::XxHash3_128;

use super::file_name::FileName;
use crate::Token;
use crate::model::SharedKv;

pub const VERSION: u32 = 1;
const MAGIC: [u8; 8] = *b"shohinKV";
/// In bytes. Keeps a damaged length from causing a huge allocation.
const MAX_FIELD_BYTES: usize = 1 << 20;
/// Small enough to be hashed while it is in the processor's cache.
const CHUNK_BYTES: usize = 256 << 10;

pub struct Header {
    /// A readable description of the model and its settings.
    pub label: String,
    /// The tokens of this page alone.
    pub tokens: Vec<Token>,
    /// The last hidden state, which an MTP head needs to resume from a snapshot.
    pub hidden: Vec<f32>,
}

impl Header {
    /// The size of a file with this header.
    pub fn file_bytes(&self, contents: &SharedKv) -> u64 {
        (self.to_bytes().len() + contents.bytes() + size_of::<u128>()) as u64
    }

    fn to_bytes(&self) -> Vec<u8> {
        let tokens: Vec<_> = self.tokens.iter().flat_map(|token| token.to_le_bytes()).collect();
        let hidden: Vec<_> = self.hidden.iter().flat_map(|value| value.to_le_bytes()).collect();
        let mut bytes = [&MAGIC[..], &VERSION.to_le_bytes()].concat();
        for field in [self.label.as_bytes(), &tokens, &hidden] {
            bytes.extend((field.len() as u32).to_le_bytes().iter().chain(field));
        }
        bytes
    }
}

pub fn write(file: impl Write, name: FileName, header: &Header, contents: &SharedKv) -> io::Result<()> {
    let mut out = Checksummed::new(file, name);
    out.write_all(&header.to_bytes())?;
    contents.write_to(&mut out)?;
    out.file.write_all(&out.hasher.finish_128().to_le_bytes())
}

/// A file whose header has been read.
pub struct Record<R> {
    input: Checksummed<R>,
    pub header: Header,
}

impl<R: Read> Record<R> {
    pub fn open(file: R, name: FileName) -> io::Result<Self> {
        let mut input = Checksummed::new(file, name);
        if read_array(&mut input)? != MAGIC {
            return Err(fault("it is not a cache file"));
        }
        if u32::from_le_bytes(read_array(&mut input)?) != VERSION {
            return Err(fault("its format is of another version"));
        }
        let label = String::from_utf8_lossy(&read_field(&mut input)?).into_owned();
        let tokens: Vec<_> =
            read_field(&mut input)?.as_chunks().0.iter().copied().map(Token::from_le_bytes).collect();
        let hidden = read_field(&mut input)?.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
        if !(1..=PAGE_TOKENS).contains(&tokens.len()) || name.node().name(name.kind, &tokens) != name {
            return Err(fault("its tokens are not those of its name"));
        }
        Ok(Self { input, header: Header { label, tokens, hidden } })
    }

    /// If this fails, `contents` may hold anything.
    pub fn read_into(mut self, contents: &mut SharedKv) -> io::Result<()> {
        contents.read_from(&mut self.input)?;
        let is_whole =
            u128::from_le_bytes(read_array(&mut self.input.file)?) == self.input.hasher.finish_128();
        if is_whole { Ok(()) } else { Err(fault("its checksum is wrong")) }
    }
}

fn fault(text: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, text)
}

fn read_array<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes).map(|()| bytes)
}

fn read_field(input: &mut impl Read) -> io::Result<Vec<u8>> {
    let len = u32::from_le_bytes(read_array(input)?) as usize;
    if len > MAX_FIELD_BYTES {
        return Err(fault("its header is damaged"));
    }
    let mut bytes = vec![0; len];
    input.read_exact(&mut bytes).map(|()| bytes)
}

/// Checksums the bytes read or written. The file's name is hashed first, so that a renamed file fails the check too.
struct Checksummed<F> {
    file: F,
    hasher: XxHash3_128,
}

impl<F> Checksummed<F> {
    fn new(file: F, name: FileName) -> Self {
        let mut hasher = XxHash3_128::new();
        hasher.write(name.to_string().as_bytes());
        Self { file, hasher }
    }
}

impl<F: Read> Read for Checksummed<F> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let wanted = bytes.len().min(CHUNK_BYTES);
        self.file.read(&mut bytes[..wanted]).inspect(|&len| self.hasher.write(&bytes[..len]))
    }
}

impl<F: Write> Write for Checksummed<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file
            .write(&bytes[..bytes.len().min(CHUNK_BYTES)])
            .inspect(|&len| self.hasher.write(&bytes[..len]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
