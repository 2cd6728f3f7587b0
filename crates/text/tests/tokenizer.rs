//! The tokenizer, on a vocabulary small enough to work through by eye.

use shohin_text::{Scheme, Specials, TokenKind, TokenTable, Tokenizer, byte_char};

const MERGES: [&str; 5] = ["b c", "a b", "a a", "aa aa", "Ġ bc"];

/// The pieces that `text` is cut into, with control tokens as their ids.
fn pieces(split: &str, text: &str, specials: Specials) -> String {
    let mut normal: Vec<_> = (0..=255).map(|byte| byte_char(byte).to_string()).collect();
    normal.extend(MERGES.map(|merge| merge.replace(' ', "")).into_iter().chain(["abc".into()]));
    let mut tokens: Vec<_> = normal.iter().map(|spelling| (spelling.as_str(), TokenKind::Normal)).collect();
    tokens.extend([("<|end|>", TokenKind::Control), ("<é>", TokenKind::Added), ("<é>>", TokenKind::Added)]);
    let tokenizer =
        Tokenizer::new(&TokenTable { tokens, scheme: Scheme::ByteLevel { merges: MERGES.to_vec(), split } })
            .unwrap();
    let piece = |token| match tokenizer.bytes(token) {
        [] => format!("#{token}"),
        bytes => String::from_utf8_lossy(bytes).into_owned(),
    };
    tokenizer.encode(text, specials).into_iter().map(piece).collect::<Vec<_>>().join("·")
}

#[test]
fn the_earliest_merge_wins_and_then_the_leftmost() {
    assert_eq!(pieces("qwen2", "abc bc aaaaaaa", Specials::Parse), "a·bc· bc· ·aaaa·aa·a");
}

#[test]
fn llama_takes_a_known_word_whole() {
    assert_eq!(pieces("llama-bpe", "abc", Specials::Parse), "abc");
}

#[test]
fn control_tokens_are_parsed_on_request_and_added_ones_always() {
    assert_eq!(pieces("qwen2", "ab<|end|><é>>", Specials::Parse), "ab·#262·<é>>");
    assert_eq!(pieces("qwen2", "<|end|><é>", Specials::Literal), "<·|·e·n·d·|·>·<é>");
}

#[test]
fn word_of_a_million_letters_is_encoded() {
    assert_eq!(pieces("qwen2", &"a".repeat(1_000_000), Specials::Parse).matches("aaaa").count(), 250_000);
}

#[test]
fn an_unknown_split_or_a_stray_merge_is_refused() {
    let refusal = |split, merges| {
        let vocabulary = TokenTable {
            tokens: vec![("a", TokenKind::Normal)],
            scheme: Scheme::ByteLevel { merges, split },
        };
        Tokenizer::new(&vocabulary).err().unwrap().to_string()
    };
    assert!(refusal("falcon", vec![]).contains("\"falcon\" is not supported"));
    assert!(refusal("qwen2", vec!["a a"]).contains("merge 0"));
}
