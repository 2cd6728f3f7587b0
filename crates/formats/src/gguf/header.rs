//! Parses a GGUF header. Every count is checked before anything is allocated for it.

use std::io::{BufReader, Read};
use std::ops::Range;

use crate::region::Cursor;
use crate::{BlockType, Error, Metadata, Result, Source, Value};

// Each limit is many times what the largest published model needs.
const MAX_ENTRIES: u64 = 1 << 16;
const MAX_NAME_BYTES: u64 = 1 << 10;
const MAX_STRING_BYTES: u64 = 1 << 25;
const MAX_ARRAY_ITEMS: u64 = 1 << 22;
const MAX_DIMS: u32 = 4;
const MAX_WEIGHTS: u64 = 1 << 40;

pub const DEFAULT_ALIGNMENT: usize = 32;
pub const ARRAY: u32 = 9;
/// The tensor types I8, I16, I32 and I64.
pub const INTEGER_IDS: Range<u32> = 24..28;

pub struct Header {
    pub metadata: Metadata,
    /// Sorted by offset.
    pub entries: Vec<Entry>,
    pub alignment: u64,
    pub data_start: u64,
}

/// An entry of the tensor table.
pub struct Entry {
    pub name: String,
    pub dims: Vec<usize>,
    pub declared: ElementType,
    /// Counted from the start of the data.
    pub offset: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ElementType {
    /// Weights. In [`Entry::declared`], `Q2_0` stands for any of the meanings of id 42.
    Blocks(BlockType),
    /// Integers, with the number of bytes in each.
    Integers(usize),
}

impl Entry {
    /// What the tensor holds, given what id 42 means in this file.
    pub fn contents(&self, type42: BlockType) -> ElementType {
        if self.is_type42() { ElementType::Blocks(type42) } else { self.declared }
    }

    pub fn is_type42(&self) -> bool {
        self.declared == ElementType::Blocks(BlockType::Q2_0)
    }

    pub fn bytes(&self, type42: BlockType) -> Result<u64> {
        let values: u64 = self.dims.iter().map(|&dim| dim as u64).product();
        let block_type = match self.contents(type42) {
            ElementType::Integers(value_bytes) => return Ok(values * value_bytes as u64),
            ElementType::Blocks(block_type) => block_type,
        };
        let columns = self.dims[0];
        let block = block_type.block_weights();
        if !columns.is_multiple_of(block) {
            return Err(Error::Malformed(format!(
                "tensor {} has rows of {columns} weights, but {block_type} comes in blocks of {block}",
                self.name
            )));
        }
        Ok(values / block as u64 * block_type.block_bytes() as u64)
    }
}

impl Header {
    pub fn read(source: &dyn Source, length: u64) -> Result<Self> {
        let input = BufReader::new(Cursor { source, unread: 0..length });
        let mut reader = Reader { input, position: 0, length, items_left: MAX_ARRAY_ITEMS };
        let _magic = reader.u32()?;
        let version = reader.u32()?;
        if !(2..=3).contains(&version) {
            return Err(Error::Unsupported(format!(
                "GGUF version {version} is not supported; use a little-endian file of version 2 or 3"
            )));
        }
        let tensors = reader.count("tensors", MAX_ENTRIES)?;
        let keys = reader.count("metadata keys", MAX_ENTRIES)?;

        let mut metadata = Metadata::default();
        for _ in 0..keys {
            let key = reader.name()?;
            let kind = reader.u32()?;
            if metadata.insert(&key, reader.value(kind, &key)?).is_some() {
                return Err(Error::Malformed(format!("the key {key} appears twice")));
            }
        }
        let mut entries = (0..tensors).map(|_| reader.entry()).collect::<Result<Vec<_>>>()?;
        entries.sort_by_key(|entry| entry.offset);

        let alignment = metadata.get("general.alignment")?.unwrap_or(DEFAULT_ALIGNMENT) as u64;
        if !alignment.is_power_of_two() {
            return Err(Error::Malformed(format!("general.alignment is {alignment}, not a power of two")));
        }
        Ok(Self { metadata, entries, alignment, data_start: reader.position.next_multiple_of(alignment) })
    }
}

fn unreadable(error: std::io::Error) -> Error {
    Error::Io("the header".to_owned(), error)
}

struct Reader<'a> {
    input: BufReader<Cursor<'a>>,
    position: u64,
    length: u64,
    /// The array items still allowed. All arrays share one limit, because an item takes more room in memory than on
    /// disk.
    items_left: u64,
}

impl Reader<'_> {
    fn advance(&mut self, bytes: u64) -> Result<()> {
        self.position += bytes;
        if self.position > self.length {
            return Err(Error::Truncated(format!("it ends inside its header, after {} bytes", self.length)));
        }
        Ok(())
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.advance(N as u64)?;
        let mut bytes = [0; N];
        self.input.read_exact(&mut bytes).map_err(unreadable)?;
        Ok(bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn count(&mut self, what: &str, limit: u64) -> Result<u64> {
        let count = self.u64()?;
        if count > limit {
            return Err(Error::Malformed(format!("the header claims {count} {what}, which no model has")));
        }
        Ok(count)
    }

    fn string(&mut self, what: &str, limit: u64) -> Result<String> {
        let length = self.count(what, limit)?;
        self.advance(length)?;
        let mut bytes = vec![0; length as usize];
        self.input.read_exact(&mut bytes).map_err(unreadable)?;
        Ok(String::from_utf8(bytes)
            .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()))
    }

    /// Names end up in messages, so they may not hold line breaks or terminal escapes.
    fn name(&mut self) -> Result<String> {
        let name = self.string("bytes in a name", MAX_NAME_BYTES)?;
        if name.contains(char::is_control) {
            return Err(Error::Malformed(format!(
                "{} is not a name for a key or tensor",
                Value::String(name)
            )));
        }
        Ok(name)
    }

    fn value(&mut self, kind: u32, key: &str) -> Result<Value> {
        Ok(match kind {
            0 => Value::Int(u8::from_le_bytes(self.bytes()?).into()),
            1 => Value::Int(i8::from_le_bytes(self.bytes()?).into()),
            2 => Value::Int(u16::from_le_bytes(self.bytes()?).into()),
            3 => Value::Int(i16::from_le_bytes(self.bytes()?).into()),
            4 => Value::Int(self.u32()?.into()),
            5 => Value::Int(i32::from_le_bytes(self.bytes()?).into()),
            6 => Value::Float(f32::from_le_bytes(self.bytes()?).into()),
            7 => Value::Bool(self.bytes()? != [0]),
            8 => Value::String(self.string("bytes in a string", MAX_STRING_BYTES)?),
            ARRAY => self.array(key)?,
            10 => Value::Int(self.u64()?.try_into().unwrap_or(i64::MAX)),
            11 => Value::Int(i64::from_le_bytes(self.bytes()?)),
            12 => Value::Float(f64::from_le_bytes(self.bytes()?)),
            _ => return Err(Error::Malformed(format!("the key {key} has the unknown value type {kind}"))),
        })
    }

    fn array(&mut self, key: &str) -> Result<Value> {
        let kind = self.u32()?;
        if kind == ARRAY {
            return Err(Error::Malformed(format!("the key {key} holds nested arrays")));
        }
        let items = self.count(&format!("items in {key}"), self.items_left)?;
        self.items_left -= items;
        (0..items).map(|_| self.value(kind, key)).collect::<Result<_>>().map(Value::Array)
    }

    fn entry(&mut self) -> Result<Entry> {
        let name = self.name()?;
        let rank = self.u32()?;
        if !(1..=MAX_DIMS).contains(&rank) {
            return Err(Error::Malformed(format!("tensor {name} claims {rank} dimensions")));
        }
        let dims = (0..rank).map(|_| self.u64()).collect::<Result<Vec<_>>>()?;
        let weights = dims.iter().fold(1u64, |product, &dim| product.saturating_mul(dim));
        if !(1..=MAX_WEIGHTS).contains(&weights) || dims.iter().any(|&dim| usize::try_from(dim).is_err()) {
            return Err(Error::Malformed(format!("tensor {name} claims the impossible shape {dims:?}")));
        }
        let id = self.u32()?;
        let blocks = BlockType::ALL.into_iter().find(|kind| kind.id() == id).map(ElementType::Blocks);
        let integers =
            INTEGER_IDS.contains(&id).then(|| ElementType::Integers(1 << (id - INTEGER_IDS.start)));
        let Some(declared) = blocks.or(integers) else {
            let known = BlockType::ALL.map(|kind| format!("{kind} ({})", kind.id())).join(", ");
            let called =
                crate::block::unsupported_type_name(id).map(|name| format!(" ({name})")).unwrap_or_default();
            return Err(Error::Unsupported(format!(
                "tensor {name} has type {id}{called}, which is not supported; use a file in one of {known}"
            )));
        };
        let dims = dims.into_iter().map(|dim| dim as usize).collect();
        Ok(Entry { name, dims, declared, offset: self.u64()? })
    }
}
