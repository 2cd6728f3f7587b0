//! Reads SentencePiece's `.model` file. The messages below have the fields of `sentencepiece_model.proto` that matter
//! for encoding, under the same names.

use std::path::Path;

use prost::Message;

use super::{CONTROL, UNKNOWN, VocabBuilder};
use crate::{Error, Result, Value};

/// Many times the size of the largest published model.
const MAX_BYTES: u64 = 1 << 27;
const UNIGRAM: u32 = 1;
const BPE: u32 = 2;

#[derive(Message)]
struct ModelProto {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<SentencePiece>,
    #[prost(message, optional, tag = "2")]
    trainer_spec: Option<TrainerSpec>,
    #[prost(message, optional, tag = "3")]
    normalizer_spec: Option<NormalizerSpec>,
}

#[derive(Message)]
struct SentencePiece {
    #[prost(string, optional, tag = "1")]
    piece: Option<String>,
    #[prost(float, tag = "2")]
    score: f32,
    #[prost(uint32, required, tag = "3", default = "1")]
    r#type: u32,
}

#[derive(Message)]
struct TrainerSpec {
    #[prost(uint32, required, tag = "3", default = "1")]
    model_type: u32,
    #[prost(bool, tag = "24")]
    treat_whitespace_as_suffix: bool,
    #[prost(int32, required, tag = "41", default = "1")]
    bos_id: i32,
    #[prost(int32, required, tag = "42", default = "2")]
    eos_id: i32,
    #[prost(int32, required, tag = "43", default = "-1")]
    pad_id: i32,
}

#[derive(Message)]
struct NormalizerSpec {
    #[prost(bytes = "vec", tag = "2")]
    precompiled_charsmap: Vec<u8>,
    #[prost(bool, required, tag = "3", default = "true")]
    add_dummy_prefix: bool,
    #[prost(bool, required, tag = "4", default = "true")]
    remove_extra_whitespaces: bool,
    #[prost(bool, required, tag = "5", default = "true")]
    escape_whitespaces: bool,
}

pub fn read(path: &Path, name: &str) -> Result<VocabBuilder> {
    let unreadable = |error| Error::Io(name.to_owned(), error);
    let invalid = || Error::NotATokenizer(name.to_owned());
    if std::fs::metadata(path).map_err(unreadable)?.len() > MAX_BYTES {
        return Err(invalid());
    }
    let bytes = std::fs::read(path).map_err(unreadable)?;
    // The two specs come last, so a truncated file lacks them.
    let Ok(ModelProto { pieces, trainer_spec: Some(trainer), normalizer_spec: Some(normalizer) }) =
        ModelProto::decode(&bytes[..])
    else {
        return Err(invalid());
    };

    let mut vocab = VocabBuilder::default();
    for SentencePiece { piece, score, r#type } in pieces {
        vocab.tokens.push(piece.ok_or_else(invalid)?);
        vocab.scores.push(score.into());
        vocab.types.push(r#type as usize);
    }
    vocab.set("unknown_token_id", vocab.types.iter().position(|&kind| kind == UNKNOWN).ok_or_else(invalid)?);
    if ![UNIGRAM, BPE].contains(&trainer.model_type)
        || trainer.treat_whitespace_as_suffix
        || !normalizer.escape_whitespaces
    {
        return Err(Error::Unsupported(format!(
            "{name} is a SentencePiece model of words, of characters or with spaces as suffixes, which is not supported"
        )));
    }
    vocab.set("model", if trainer.model_type == BPE { "llama" } else { "t5" });
    for (role, id) in [("bos", trainer.bos_id), ("eos", trainer.eos_id), ("padding", trainer.pad_id)] {
        if let Some(id) = usize::try_from(id).ok().filter(|&id| vocab.types.get(id) == Some(&CONTROL)) {
            vocab.set(&format!("{role}_token_id"), id);
        }
    }
    vocab.set("add_bos_token", vocab.keys.has("tokenizer.ggml.bos_token_id"));
    vocab.set("add_space_prefix", normalizer.add_dummy_prefix);
    vocab.set("remove_extra_whitespaces", normalizer.remove_extra_whitespaces);
    if !normalizer.precompiled_charsmap.is_empty() {
        vocab.set("precompiled_charsmap", charsmap_value(&normalizer.precompiled_charsmap));
    }
    Ok(vocab)
}

pub fn charsmap_value(bytes: &[u8]) -> Value {
    Value::Array(bytes.iter().map(|&byte| Value::Int(byte.into())).collect())
}
