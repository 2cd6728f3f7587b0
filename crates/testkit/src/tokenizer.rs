//! A small tokenizer for the tests of chats and answers.

use std::sync::Arc;

use shohin_text::{Scheme, Token, TokenKind, TokenTable, Tokenizer, byte_char};

/// The id of `<|im_end|>` in [`tokenizer`].
pub const END: Token = 256;

/// Returns a tokenizer and its number of tokens. It has the 256 bytes, two control tokens and a few merged tokens.
/// With `with_tags`, the reasoning and tool-call tags are single tokens too.
pub fn tokenizer(with_tags: bool) -> (Arc<Tokenizer>, usize) {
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
    let size = tokens.len();
    let merges = vec!["< |", "> Ċ", "\" :"];
    (
        Arc::new(
            Tokenizer::new(&TokenTable { tokens, scheme: Scheme::ByteLevel { merges, split: "qwen2" } })
                .unwrap(),
        ),
        size,
    )
}
