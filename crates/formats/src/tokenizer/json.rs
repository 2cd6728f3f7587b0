//! Reads Hugging Face's `tokenizer.json`, which holds byte-level BPE, WordPiece or a converted SentencePiece model.

use std::collections::HashMap;
use std::path::Path;

use base64::Engine;
use serde::Deserialize;
use serde_json::Value as Json;

use super::sentencepiece::charsmap_value;
use super::{BYTE, CONTROL, NORMAL, UNKNOWN, USER_DEFINED, VocabBuilder};
use crate::folder::require_json;
use crate::{Error, Result};

#[derive(Deserialize)]
struct TokenizerFile {
    model: Model,
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Json,
    #[serde(default)]
    pre_tokenizer: Json,
    #[serde(default)]
    post_processor: Json,
}

#[derive(Deserialize)]
struct Model {
    vocab: Vocab,
    merges: Option<Vec<Merge>>,
    unk_token: Option<String>,
    unk_id: Option<usize>,
    continuing_subword_prefix: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Vocab {
    Numbered(HashMap<String, usize>),
    /// A unigram model's pieces and their scores.
    Scored(Vec<(String, f64)>),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair(String, String),
}

#[derive(Deserialize)]
struct AddedToken {
    id: usize,
    content: String,
    #[serde(default)]
    special: bool,
    #[serde(default)]
    lstrip: bool,
    #[serde(default)]
    rstrip: bool,
}

pub fn read(folder: &Path, name: &str) -> Result<VocabBuilder> {
    let TokenizerFile { model, added_tokens, normalizer, pre_tokenizer, post_processor } =
        require_json(folder, name)?;
    let mut vocab = VocabBuilder::default();
    let pieces: Vec<_> = match model.vocab {
        Vocab::Numbered(ids) => ids.into_iter().collect(),
        Vocab::Scored(pieces) => {
            vocab.scores = pieces.iter().map(|piece| piece.1).collect();
            pieces.into_iter().map(|piece| piece.0).zip(0..).collect()
        }
    };
    if let Some(token) = added_tokens.iter().find(|token| token.lstrip || token.rstrip) {
        log::warn!(
            "{name} has {:.40?} swallow the spaces beside it, which GGUF cannot say; they are kept",
            token.content
        );
    }
    let id_limit = 2 * (pieces.len() + added_tokens.len());
    let added = added_tokens
        .into_iter()
        .map(|token| (token.content, token.id, if token.special { CONTROL } else { USER_DEFINED }));
    for (text, id, kind) in pieces.into_iter().map(|(text, id)| (text, id, NORMAL)).chain(added) {
        if id >= id_limit {
            return Err(Error::Malformed(format!("{name} gives a token the id {id}")));
        }
        vocab.put(id, text, kind);
    }
    let join = |merge| match merge {
        Merge::Joined(both) => both,
        Merge::Pair(left, right) => format!("{left} {right}"),
    };
    let merges = model.merges.map(|merges| Vec::from_iter(merges.into_iter().map(join)));
    let steps: Vec<_> =
        flatten(&normalizer, "normalizers").iter().chain(flatten(&pre_tokenizer, "pretokenizers")).collect();
    let marks_spaces = steps.iter().any(|step| step["type"] == "Metaspace" || step["content"] == "▁");
    vocab.set("add_bos_token", opens_with_special_token(&post_processor));
    if let Some(closing) = closing_token(&post_processor) {
        vocab.set_special("seperator", Some(closing));
    }
    match merges {
        None if model.continuing_subword_prefix.as_deref() == Some("##") => {
            vocab.set_special("bos", post_processor["single"][0]["SpecialToken"]["id"].as_str());
            vocab.set_special("unknown", model.unk_token.as_deref());
            describe_word_pieces(&mut vocab, &steps, name)?;
        }
        Some(merges) if !marks_spaces => {
            vocab.set("model", "gpt2");
            let split = pre_tokenizer_name(flatten(&pre_tokenizer, "pretokenizers"), name)?;
            let is_implied = |step: &&str| *step == "NFC" && split.starts_with("qwen");
            let mut steps =
                flatten(&normalizer, "normalizers").iter().filter_map(|step| step["type"].as_str());
            if let Some(step) = steps.find(|step| !is_implied(step)) {
                return Err(Error::Unsupported(format!(
                    "{name} has the normalizer {step:.40?}, which is not supported with its split"
                )));
            }
            vocab.set("pre", split);
            vocab.set("merges", merges);
        }
        _ if marks_spaces => {
            let unknown = model
                .unk_id
                .or_else(|| vocab.tokens.iter().position(|token| Some(token) == model.unk_token.as_ref()));
            describe_pieces(&mut vocab, merges, unknown, &steps, name)?;
        }
        _ => {
            return Err(Error::Unsupported(format!(
                "{name} is not byte-level BPE, SentencePiece or WordPiece, so it is not supported"
            )));
        }
    }
    Ok(vocab)
}

/// The steps listed under `key` if `step` is a sequence, and otherwise `step` alone.
fn flatten<'a>(step: &'a Json, key: &str) -> &'a [Json] {
    step[key].as_array().map_or(std::slice::from_ref(step), Vec::as_slice)
}

/// GGUF marks the pieces that start a word, where WordPiece marks the others with `##`.
fn describe_word_pieces(vocab: &mut VocabBuilder, steps: &[&Json], name: &str) -> Result<()> {
    let is_berts = |normalizer: &Json, split: &Json| {
        normalizer["type"] == "BertNormalizer"
            && ["clean_text", "handle_chinese_chars"].iter().all(|&key| normalizer[key] == true)
            && split["type"] == "BertPreTokenizer"
    };
    let normalizer = match steps {
        [normalizer, split] if is_berts(normalizer, split) => normalizer,
        _ => {
            return Err(Error::Unsupported(format!(
                "{name} is WordPiece, but does not prepare text as BERT does"
            )));
        }
    };
    let lowercases = normalizer["lowercase"] == true;
    vocab.set("model", "bert");
    vocab.set("normalizer.lowercase", lowercases);
    vocab.set("normalizer.strip_accents", normalizer["strip_accents"].as_bool().unwrap_or(lowercases));
    for (token, _) in vocab.tokens.iter_mut().zip(&vocab.types).filter(|(_, kind)| **kind == NORMAL) {
        *token = token.strip_prefix("##").map_or_else(|| format!("▁{token}"), str::to_owned);
    }
    Ok(())
}

fn describe_pieces(
    vocab: &mut VocabBuilder,
    merges: Option<Vec<String>>,
    unknown: Option<usize>,
    steps: &[&Json],
    name: &str,
) -> Result<()> {
    vocab.set("model", if merges.is_some() { "llama" } else { "t5" });
    if let Some(merges) = merges {
        // The earlier a piece is merged, the higher SentencePiece scores it.
        let ranks: HashMap<_, _> =
            merges.iter().enumerate().rev().map(|(rank, merge)| (merge.replacen(' ', "", 1), rank)).collect();
        vocab.scores =
            vocab.tokens.iter().map(|token| -(*ranks.get(token).unwrap_or(&merges.len()) as f64)).collect();
    }
    for (id, (token, kind)) in vocab.tokens.iter().zip(&mut vocab.types).enumerate() {
        let is_byte = token.len() == 6 && token.starts_with("<0x") && token.ends_with('>');
        *kind = if Some(id) == unknown {
            UNKNOWN
        } else if is_byte {
            BYTE
        } else {
            *kind
        };
    }
    let mut prefixes = false;
    let mut collapses = false;
    for step in steps {
        match step["type"].as_str() {
            Some("Metaspace") => {
                prefixes = step["prepend_scheme"] != "never" && step["add_prefix_space"] != false
            }
            Some("Prepend") => prefixes = true,
            Some("WhitespaceSplit" | "Strip") => collapses = true,
            Some("Replace") => collapses |= step["pattern"]["Regex"].is_string(),
            Some("Precompiled") => {
                let map = base64::engine::general_purpose::STANDARD
                    .decode(step["precompiled_charsmap"].as_str().unwrap_or_default());
                vocab.set(
                    "precompiled_charsmap",
                    charsmap_value(&map.map_err(|error| Error::Malformed(format!("{name}: {error}")))?),
                );
            }
            None => {}
            Some(other) => {
                return Err(Error::Unsupported(format!(
                    "{name} has a step {other:.40?}, which is not supported; use its tokenizer.model"
                )));
            }
        }
    }
    vocab.set("add_space_prefix", prefixes);
    vocab.set("remove_extra_whitespaces", collapses);
    Ok(())
}

/// GGUF's name for the pre-tokenizer, which is recognised by the distinctive part of its pattern.
fn pre_tokenizer_name(steps: &[Json], file: &str) -> Result<&'static str> {
    let name = match steps {
        [only]
            if only["type"] == "ByteLevel"
                && only["use_regex"] != false
                && only["add_prefix_space"] != true =>
        {
            Some("gpt-2")
        }
        [first, last] if last["type"] == "ByteLevel" => {
            let pattern = first["pattern"]["Regex"].as_str().unwrap_or_default();
            if first["type"] == "Digits" && first["individual_digits"] == true {
                Some("smollm")
            } else {
                let marks = [
                    (r"?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|", "qwen2"),
                    (r"?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|", "qwen35"),
                    (r"?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|", "llama-bpe"),
                ];
                marks.into_iter().find(|(mark, _)| pattern.contains(mark)).map(|(_, name)| name)
            }
        }
        _ => None,
    };
    name.ok_or_else(|| {
        Error::Unsupported(format!("{file} splits text in a way that is not supported; use a model with a Qwen, SmolLM, Llama or GPT-2 tokenizer"))
    })
}

/// The token that follows a text, if one opens it too, as in BERT.
fn closing_token(processor: &Json) -> Option<&str> {
    match &processor["single"].as_array()?[..] {
        [first, _, last] if first.get("SpecialToken").is_some() => last["SpecialToken"]["id"].as_str(),
        _ => None,
    }
}

fn opens_with_special_token(processor: &Json) -> bool {
    match processor["processors"].as_array() {
        Some(processors) => processors.iter().any(opens_with_special_token),
        None => processor["single"][0].get("SpecialToken").is_some(),
    }
}
