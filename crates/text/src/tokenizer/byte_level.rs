//! Byte-level BPE, giving the ids that Hugging Face's `tokenizers` gives.

use std::collections::HashMap;

use super::merges::Merges;
use super::pre_tokenizer::PreTokenizer;
use super::{MemoryCheck, TokenKind, alphabet, memory_needed};
use crate::{Error, Result, Token};

pub struct ByteLevel {
    pre_tokenizer: PreTokenizer,
    /// Some vocabularies lack a few control bytes. These are dropped, as `tokenizers` drops them.
    byte_tokens: [Option<Token>; 256],
    merges: Merges,
    whole_words: HashMap<Vec<u8>, Token>,
}

impl ByteLevel {
    pub fn new(tokens: &[(&str, TokenKind)], merges: &[&str], split: &str) -> Result<Self> {
        let pre_tokenizer = PreTokenizer::named(split)?;
        let ids: HashMap<&str, Token> = tokens.iter().map(|&(spelling, _)| spelling).zip(0..).collect();
        let mut pairs = HashMap::with_capacity(merges.len());
        for (merge, rank) in merges.iter().zip(0..) {
            let resolve = || {
                let (left, right) = merge.split_once(' ')?;
                Some(((*ids.get(left)?, *ids.get(right)?), *ids.get([left, right].concat().as_str())?))
            };
            let (pair, merged) = resolve()
                .ok_or_else(|| Error::DamagedVocabulary(format!("merge {rank} is not of its tokens")))?;
            pairs.entry(pair).or_insert((rank, merged));
        }
        let mut whole_words = HashMap::new();
        for (&(spelling, kind), id) in tokens.iter().zip(0..).filter(|_| pre_tokenizer.ignore_merges) {
            if kind == TokenKind::Normal {
                let mut bytes = Vec::new();
                alphabet::decode(spelling, &mut bytes);
                whole_words.insert(bytes, id);
            }
        }
        let byte_tokens = std::array::from_fn(|byte| {
            ids.get(alphabet::byte_char(byte as u8).to_string().as_str()).copied()
        });
        Ok(Self { pre_tokenizer, byte_tokens, merges: Merges(pairs), whole_words })
    }

    pub fn encode<E>(
        &self,
        text: &str,
        tokens: &mut Vec<Token>,
        memory_check: &mut impl MemoryCheck<E>,
    ) -> std::result::Result<(), E> {
        self.pre_tokenizer.try_for_each_word(text, |word| {
            memory_check(memory_needed(tokens, word))?;
            match self.whole_words.get(word.as_bytes()) {
                Some(&token) => tokens.push(token),
                None => self
                    .merges
                    .apply(word.bytes().filter_map(|byte| self.byte_tokens[usize::from(byte)]), tokens),
            }
            Ok(())
        })
    }
}
