//! Pre-tokenization: splits text into words, which merges never cross.

use std::borrow::Cow;

use regex::Regex;
use unicode_normalization::{UnicodeNormalization, is_nfc};

use crate::{Error, Result};

pub struct PreTokenizer {
    /// The published pattern, but ending in `\s+` where that has `\s+(?!\S)|\s+`. Doing the look-ahead
    /// by hand keeps matching linear in the text.
    words: Regex,
    /// Whether whitespace up to a line break is a word, which the look-ahead does not apply to.
    breaks_end_words: bool,
    isolates_digits: bool,
    applies_nfc: bool,
    /// Whether a word that is in the vocabulary is taken as it is, whatever the merges would make of it.
    pub ignore_merges: bool,
}

impl PreTokenizer {
    pub fn named(name: &str) -> Result<Self> {
        let modern = |letter: &str, digits: &str| {
            format!(
                r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letter}]+|\p{{N}}{digits}| ?[^\s{letter}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+"
            )
        };
        let pattern = match name {
            "qwen2" => modern(r"\p{L}", ""),
            "qwen35" => modern(r"\p{L}\p{M}", ""),
            "llama-bpe" => modern(r"\p{L}", "{1,3}"),
            "smollm" | "gpt-2" => {
                r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+".to_owned()
            }
            _ => return Err(Error::UnknownSplit(name.to_owned())),
        };
        Ok(Self {
            words: Regex::new(&pattern).expect("the patterns are valid"),
            breaks_end_words: !["smollm", "gpt-2"].contains(&name),
            isolates_digits: name == "smollm",
            applies_nfc: name.starts_with("qwen"),
            ignore_merges: name == "llama-bpe",
        })
    }

    pub fn try_for_each_word<E>(
        &self,
        text: &str,
        mut visit: impl FnMut(&str) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let text = if self.applies_nfc && !is_nfc(text) {
            Cow::Owned(text.nfc().collect())
        } else {
            Cow::Borrowed(text)
        };
        let mut done = 0;
        for (start, digit) in text.match_indices(|char: char| self.isolates_digits && char.is_numeric()) {
            self.match_words(&text[done..start], &mut visit)?;
            visit(digit)?;
            done = start + digit.len();
        }
        self.match_words(&text[done..], &mut visit)
    }

    fn match_words<E>(
        &self,
        mut text: &str,
        visit: &mut impl FnMut(&str) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        while let Some(found) = self.words.find(text) {
            let mut word = &text[..found.end()];
            let is_spacing =
                word.trim_start().is_empty() && !(self.breaks_end_words && word.ends_with(['\r', '\n']));
            // The last space of a run goes with the word that follows.
            if let Some((last @ 1.., _)) = word.char_indices().next_back()
                && is_spacing
                && word.len() < text.len()
            {
                word = &word[..last];
            }
            visit(word)?;
            text = &text[word.len()..];
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(split: &str, text: &str) -> String {
        let mut words = Vec::new();
        let keep = |word: &str| {
            words.push(word.to_owned());
            Result::Ok(())
        };
        PreTokenizer::named(split).unwrap().try_for_each_word(text, keep).unwrap();
        words.join("|")
    }

    #[test]
    fn a_run_of_spaces_gives_its_last_to_the_next_word() {
        assert_eq!(words("qwen2", "a   b \n\n  c  "), "a|  | b| \n\n| | c|  ");
        assert_eq!(words("smollm", "a   b \n\nc  1"), "a|  | b| \n|\n|c|  |1");
    }

    #[test]
    fn the_splits_differ_in_digits_contractions_and_marks() {
        assert_eq!(words("qwen2", "I'LL 12345"), "I|'LL| |1|2|3|4|5");
        assert_eq!(words("llama-bpe", "I'LL 12345"), "I|'LL| |123|45");
        assert_eq!(words("smollm", "I'LL 12"), "I|'|LL| |1|2");
        assert_eq!(words("qwen2", "किता"), "क|ित|ा");
        assert_eq!(words("qwen35", "किता"), "किता");
    }

    #[test]
    fn only_qwen_composes_accents() {
        assert_eq!(words("qwen2", "cafe\u{301}"), "caf\u{e9}");
        assert_eq!(words("llama-bpe", "cafe\u{301}"), "cafe|\u{301}");
    }
}
