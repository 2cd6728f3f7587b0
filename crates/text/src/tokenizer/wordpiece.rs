//! WordPiece, BERT's tokenizer, with the rules of Hugging Face's `tokenizers`.

use std::collections::HashMap;

use unicode_categories::UnicodeCategories;
use unicode_normalization::UnicodeNormalization;

use super::normaliser::SPACE;
use super::{MemoryCheck, TokenKind, memory_needed};
use crate::Token;

/// A longer word becomes the unknown token.
const MAX_WORD_CHARS: usize = 100;

/// How WordPiece prepares a text.
#[derive(Clone, Copy)]
pub struct WordPieceConfig {
    /// Whether letters are put in lower case.
    pub lowercases: bool,
    /// Whether accents are removed.
    pub strips_accents: bool,
    /// The token for a word that the vocabulary cannot spell.
    pub unknown: Token,
}

pub struct WordPiece {
    config: WordPieceConfig,
    /// The pieces that start a word, which GGUF marks as SentencePiece does. They are kept without the mark.
    starts: HashMap<String, Token>,
    continuations: HashMap<String, Token>,
}

impl WordPiece {
    pub fn new(tokens: &[(&str, TokenKind)], config: WordPieceConfig) -> Self {
        let (mut starts, mut continuations) = (HashMap::new(), HashMap::new());
        for (&(spelling, _), id) in tokens.iter().zip(0..).filter(|((_, kind), _)| *kind == TokenKind::Normal)
        {
            match spelling.strip_prefix(SPACE).filter(|start| !start.is_empty()) {
                Some(start) => starts.insert(start.to_owned(), id),
                None => continuations.insert(spelling.to_owned(), id),
            };
        }
        Self { config, starts, continuations }
    }

    pub fn encode<E>(
        &self,
        text: &str,
        tokens: &mut Vec<Token>,
        memory_check: &mut impl MemoryCheck<E>,
    ) -> Result<(), E> {
        let is_space = |char: char| char.is_whitespace() && !is_invisible(char);
        for run in text.split(is_space).filter(|run| !run.is_empty()) {
            memory_check(memory_needed(tokens, run))?;
            let run = self.normalise(run);
            let mut start = 0;
            for (at, alone) in run.match_indices(stands_alone) {
                self.encode_word(&run[start..at], tokens);
                self.encode_word(alone, tokens);
                start = at + alone.len();
            }
            self.encode_word(&run[start..], tokens);
        }
        Ok(())
    }

    fn normalise(&self, text: &str) -> String {
        let visible = text.chars().filter(|&char| !is_invisible(char));
        let plain: String = if self.config.strips_accents {
            visible.nfd().filter(|char| !char.is_mark_nonspacing()).collect()
        } else {
            visible.collect()
        };
        // Letter by letter, since `str::to_lowercase` has another form for a sigma at the end of a word.
        if self.config.lowercases { plain.chars().flat_map(char::to_lowercase).collect() } else { plain }
    }

    /// Takes the longest piece again and again. If that fails anywhere, the whole word is unknown.
    fn encode_word(&self, word: &str, tokens: &mut Vec<Token>) {
        let before = tokens.len();
        let is_too_long = word.chars().nth(MAX_WORD_CHARS).is_some();
        let mut rest = word;
        while !rest.is_empty() {
            let pieces = if rest.len() == word.len() { &self.starts } else { &self.continuations };
            let mut ends = (1..=rest.len()).rev().take_while(|_| !is_too_long);
            let Some((end, &token)) = ends.find_map(|end| Some((end, pieces.get(rest.get(..end)?)?))) else {
                tokens.truncate(before);
                return tokens.push(self.config.unknown);
            };
            tokens.push(token);
            rest = &rest[end..];
        }
    }
}

fn is_invisible(char: char) -> bool {
    if char.is_ascii() {
        char.is_ascii_control() && !"\t\n\r".contains(char)
    } else {
        char.is_other() || char == char::REPLACEMENT_CHARACTER
    }
}

/// Punctuation and Chinese characters are words by themselves.
fn stands_alone(char: char) -> bool {
    let is_chinese = matches!(
        u32::from(char),
        0x3400..=0x4dbf
            | 0x4e00..=0x9fff
            | 0xf900..=0xfaff
            | 0x2_0000..=0x2_a6df
            | 0x2_a700..=0x2_b81f
            | 0x2_b920..=0x2_ceaf
            | 0x2_f800..=0x2_fa1f
    );
    if char.is_ascii() { char.is_ascii_punctuation() } else { is_chinese || char.is_punctuation() }
}
