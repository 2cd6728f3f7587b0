//! SentencePiece's `.model` file: a protocol buffer, of which a dozen fields matter.

use std::path::Path;

use super::{CONTROL, NORMAL, Table, UNKNOWN};
use crate::{Error, Result, Value};

/// Many times the largest there is.
const MAX_BYTES: u64 = 1 << 27;
const UNIGRAM: u64 = 1;
const BPE: u64 = 2;

pub fn read(path: &Path, name: &str) -> Result<Table> {
    let unreadable = |error| Error::Io(name.to_owned(), error);
    let is_small = std::fs::metadata(path).map_err(unreadable)?.len() <= MAX_BYTES;
    let bytes = if is_small { std::fs::read(path).map_err(unreadable)? } else { Vec::new() };
    let (table, is_supported) = parse(&bytes).ok_or_else(|| {
        Error::NotAModel(format!("{name} is neither a tokenizer.json nor a whole SentencePiece model; name another with --tokenizer"))
    })?;
    match is_supported {
        true => Ok(table),
        false => Err(Error::Unsupported(format!(
            "{name} is a SentencePiece model of words, of characters or with spaces as suffixes, which is not supported"
        ))),
    }
}

pub fn charsmap_value(bytes: &[u8]) -> Value {
    Value::Array(bytes.iter().map(|&byte| Value::Int(byte.into())).collect())
}

/// The table, and whether it is of a kind that can be run.
fn parse(bytes: &[u8]) -> Option<(Table, bool)> {
    let (model, mut table) = (Message::parse(bytes)?, Table::default());
    for piece in model.all(1) {
        let piece = Message::parse(piece.bytes)?;
        table.tokens.push(String::from_utf8(piece.last(1)?.bytes.to_vec()).ok()?);
        table.scores.push(piece.last(2).map_or(0.0, |score| f32::from_bits(score.number as u32).into()));
        table.types.push(piece.number(3, NORMAL as u64) as usize);
    }
    // The settings come last, so a file that was cut lacks them.
    let (trainer, normaliser) =
        (Message::parse(model.last(2)?.bytes)?, Message::parse(model.last(3)?.bytes)?);
    let kind = trainer.number(3, UNIGRAM);
    table.set("model", if kind == BPE { "llama" } else { "t5" });
    table.set("unknown_token_id", table.types.iter().position(|&kind| kind == UNKNOWN)?);
    for (role, field, default) in [("bos", 41, 1), ("eos", 42, 2), ("padding", 43, u64::MAX)] {
        let id = usize::try_from(trainer.number(field, default))
            .ok()
            .filter(|&id| table.types.get(id) == Some(&CONTROL));
        id.into_iter().for_each(|id| table.set(&format!("{role}_token_id"), id));
    }
    table.set("add_bos_token", table.keys.has("tokenizer.ggml.bos_token_id"));
    table.set("add_space_prefix", normaliser.number(3, 1) != 0);
    table.set("remove_extra_whitespaces", normaliser.number(4, 1) != 0);
    if let Some(map) = normaliser.last(2).filter(|map| !map.bytes.is_empty()) {
        table.set("precompiled_charsmap", charsmap_value(map.bytes));
    }
    let marks_starts = trainer.number(24, 0) == 0 && normaliser.number(5, 1) != 0;
    Some((table, [UNIGRAM, BPE].contains(&kind) && marks_starts))
}

struct Message<'a>(Vec<Field<'a>>);

/// It has a number or bytes, by its wire type.
struct Field<'a> {
    tag: u64,
    number: u64,
    bytes: &'a [u8],
}

impl<'a> Message<'a> {
    fn parse(mut rest: &'a [u8]) -> Option<Self> {
        let mut fields = Vec::new();
        while !rest.is_empty() {
            let key = varint(&mut rest)?;
            let (number, len) = match key & 7 {
                0 => (varint(&mut rest)?, 0),
                1 => (0, 8),
                2 => (0, varint(&mut rest)?.try_into().ok()?),
                5 => (u32::from_le_bytes(*rest.first_chunk()?).into(), 4),
                _ => return None,
            };
            fields.push(Field { tag: key >> 3, number, bytes: rest.split_off(..len)? });
        }
        Some(Self(fields))
    }

    fn all(&self, tag: u64) -> impl Iterator<Item = &Field<'a>> {
        self.0.iter().filter(move |field| field.tag == tag)
    }

    fn last(&self, tag: u64) -> Option<&Field<'a>> {
        self.all(tag).last()
    }

    fn number(&self, tag: u64, default: u64) -> u64 {
        self.last(tag).map_or(default, |field| field.number)
    }
}

fn varint(rest: &mut &[u8]) -> Option<u64> {
    let len = rest.iter().take(10).position(|byte| byte & 0x80 == 0)? + 1;
    Some(rest.split_off(..len)?.iter().rfold(0, |number, byte| number << 7 | u64::from(byte & 0x7f)))
}
