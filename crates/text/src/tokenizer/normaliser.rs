//! SentencePiece's text normalisation.

use super::SentencePieceConfig;
use crate::{Error, Result};

/// How SentencePiece spells a space.
pub const SPACE: char = '▁';

pub struct Normaliser {
    /// A double-array trie of what is to be replaced, whose leaves are offsets in `replacements`.
    units: Vec<u32>,
    /// The replacement strings, each terminated by a zero byte.
    replacements: Vec<u8>,
    adds_space: bool,
    collapses_spaces: bool,
}

impl Normaliser {
    /// `charsmap` holds the trie's size in bytes, then the trie, then the replacements.
    pub fn new(pieces: &SentencePieceConfig) -> Result<Self> {
        let parts = pieces
            .charsmap
            .split_first_chunk()
            .map(|(size, rest)| rest.split_at_checked(u32::from_le_bytes(*size) as usize));
        let (trie, replacements) = parts
            .unwrap_or(Some((&[], &[])))
            .ok_or_else(|| Error::DamagedVocabulary("its map of characters is cut short".to_owned()))?;
        Ok(Self {
            units: trie.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect(),
            replacements: replacements.to_vec(),
            adds_space: pieces.adds_space,
            collapses_spaces: pieces.collapses_spaces,
        })
    }

    pub fn adds_space(&self) -> bool {
        self.adds_space
    }

    /// `protected` gives the length of any piece at the start of a text that must stay as it is.
    pub fn apply(&self, mut text: &str, protected: impl Fn(&str) -> Option<usize>) -> String {
        let mut out = String::from_iter((self.adds_space && !text.is_empty()).then_some(SPACE));
        let mut follows_space = self.collapses_spaces;
        while let Some(char) = text.chars().next() {
            let as_it_is = |len: usize| (&text[..len], len);
            let (piece, len) = protected(text)
                .map(as_it_is)
                .or_else(|| self.replacement(text))
                .unwrap_or(as_it_is(char.len_utf8()));
            let piece = if follows_space { piece.trim_start_matches(' ') } else { piece };
            out.extend(piece.chars().map(|char| if char == ' ' { SPACE } else { char }));
            follows_space =
                self.collapses_spaces && piece.chars().last().map_or(follows_space, |last| last == ' ');
            text = &text[len..];
        }
        if self.collapses_spaces {
            out.truncate(out.trim_end_matches(SPACE).len());
        }
        out
    }

    /// The replacement for the longest prefix of `text` that has one, and the length of that prefix.
    fn replacement(&self, text: &str) -> Option<(&str, usize)> {
        let offset = |unit: u32| (unit >> 10 << ((unit & 0x200) >> 6)) as usize;
        let mut node = offset(*self.units.first()?);
        let mut longest = None;
        for (byte, len) in text.bytes().zip(1..) {
            node ^= usize::from(byte);
            let Some(&unit) = self.units.get(node).filter(|&unit| unit & 0x8000_00ff == u32::from(byte))
            else {
                break;
            };
            node ^= offset(unit);
            if unit & 0x100 != 0 && text.is_char_boundary(len) {
                longest = Some((*self.units.get(node)? & 0x7fff_ffff, len));
            }
        }
        let (start, len) = longest?;
        Some((
            str::from_utf8(self.replacements.get(start as usize..)?.split(|&byte| byte == 0).next()?).ok()?,
            len,
        ))
    }
}
