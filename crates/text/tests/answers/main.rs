//! Chats on their way in, and answers on their way out.

mod chats;
mod guides;
mod parsing;

use std::sync::Arc;

use serde_json::Value;
use shohin_testkit::parse_answer as parse;
use shohin_text::{Scheme, Token, TokenKind, Tokenizer, Tool, Vocabulary, byte_char};

const END: Token = 256;

/// The bytes, two control tokens, some words, and the tags as single tokens if asked.
fn tokenizer(with_tags: bool) -> (Arc<Tokenizer>, usize) {
    let bytes: Vec<_> = (0..=255).map(|byte| byte_char(byte).to_string()).collect();
    let mut tokens: Vec<_> = bytes.iter().map(|text| (text.as_str(), TokenKind::Normal)).collect();
    tokens.extend(["<|im_end|>", "<|im_start|>"].map(|text| (text, TokenKind::Control)));
    tokens.extend(["<|", ">Ċ", ">x", "\":"].map(|text| (text, TokenKind::Normal)));
    tokens.extend(
        ["<think>", "</think>", "<tool_call>", "</tool_call>"]
            .map(|text| (text, TokenKind::Added))
            .into_iter()
            .filter(|_| with_tags),
    );
    let (size, merges) = (tokens.len(), vec!["< |", "> Ċ", "\" :"]);
    (
        Arc::new(
            Tokenizer::new(&Vocabulary { tokens, scheme: Scheme::ByteLevel { merges, split: "qwen2" } })
                .unwrap(),
        ),
        size,
    )
}

fn tool(name: &str, parameters: Value) -> Tool {
    Tool { name: name.to_owned(), parameters, strict: true }
}
