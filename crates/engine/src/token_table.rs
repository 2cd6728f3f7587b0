//! Reads the tokens, merges and scores in a file's `tokenizer.ggml.*` keys.

use shohin_formats::{Error, Metadata, Result};
use shohin_text::{Scheme, SentencePieceConfig, TokenKind, TokenTable, WordPieceConfig};

/// Some converters mark these as control tokens, which would hide them from the parser of reasoning and tool calls.
const SHOWN_SPELLINGS: [&str; 6] =
    ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"];

pub fn read_token_table(metadata: &Metadata) -> Result<Option<TokenTable<'_>>> {
    let key = |name: &str| format!("tokenizer.ggml.{name}");
    let scheme = match metadata.get(&key("model"))? {
        None | Some("none" | "no_vocab") => return Ok(None),
        Some("gpt2") => Scheme::ByteLevel {
            merges: metadata.get(&key("merges"))?.unwrap_or_default(),
            split: metadata.require(&key("pre"))?,
        },
        Some(model @ ("llama" | "t5")) => Scheme::SentencePiece(SentencePieceConfig {
            is_unigram: model == "t5",
            scores: metadata.require(&key("scores"))?,
            adds_space: metadata.get(&key("add_space_prefix"))?.unwrap_or(true),
            collapses_spaces: metadata.get(&key("remove_extra_whitespaces"))?.unwrap_or(false),
            charsmap: metadata
                .get::<Vec<i64>>(&key("precompiled_charsmap"))?
                .into_iter()
                .flatten()
                .map(|byte| byte as u8)
                .collect(),
        }),
        Some("bert") => {
            let lowercases = metadata.get(&key("normalizer.lowercase"))?.unwrap_or(true);
            Scheme::WordPiece(WordPieceConfig {
                lowercases,
                strips_accents: metadata.get(&key("normalizer.strip_accents"))?.unwrap_or(lowercases),
                unknown: metadata.require::<usize>(&key("unknown_token_id"))? as u32,
            })
        }
        Some(other) => {
            let fault = format!(
                "the tokenizer {other:.60?} is not supported; use a model with byte-level BPE, SentencePiece or WordPiece"
            );
            return Err(Error::Unsupported(fault));
        }
    };
    let spellings: Vec<&str> = metadata.require(&key("tokens"))?;
    let types: Vec<i64> = metadata.get(&key("token_type"))?.unwrap_or_else(|| vec![1; spellings.len()]);
    if types.len() != spellings.len() {
        return Err(Error::Malformed(format!("{} tokens have {} types", spellings.len(), types.len())));
    }
    let kind = |spelling, gguf_type| match gguf_type {
        2 => TokenKind::Unknown,
        3 if SHOWN_SPELLINGS.contains(&spelling) => TokenKind::Added,
        3 => TokenKind::Control,
        4 => TokenKind::Added,
        5 => TokenKind::Unused,
        6 if matches!(scheme, Scheme::SentencePiece(_)) => TokenKind::Byte,
        _ => TokenKind::Normal,
    };
    let tokens = spellings
        .into_iter()
        .zip(types)
        .map(|(spelling, gguf_type)| (spelling, kind(spelling, gguf_type)))
        .collect();
    Ok(Some(TokenTable { tokens, scheme }))
}
