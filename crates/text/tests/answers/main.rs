//! Chats on their way in, and answers on their way out.

mod chats;
mod guides;
mod parsing;

use std::sync::Arc;

use serde_json::Value;
use shohin_text::{
    AnswerParser, Part, Scheme, Start, Token, TokenKind, Tokenizer, Tool, Vocabulary, byte_char,
};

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

/// The parts of a text that comes in these pieces, with neighbours of one kind joined.
fn parse<'a>(
    start: Start,
    tools: &[Tool],
    pieces: impl IntoIterator<Item = &'a str>,
    was_cut: bool,
) -> Vec<Part> {
    let (mut parser, mut joined) = (AnswerParser::new(start, tools.into()), Vec::new());
    let parts: Vec<_> = pieces.into_iter().flat_map(|piece| parser.push(piece)).collect();
    for part in parts.into_iter().chain(parser.finish(was_cut)) {
        match (joined.last_mut(), part) {
            (Some(Part::Content(text)), Part::Content(more))
            | (Some(Part::Reasoning(text)), Part::Reasoning(more)) => *text += &more,
            (_, part) => joined.push(part),
        }
    }
    joined
}
