//! DRY ("don't repeat yourself"): penalties for the tokens that would extend a repeated sequence.

use std::collections::BTreeMap;
use std::sync::Arc;

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};
use shohin_text::Tokenizer;

use super::Sampling;
use crate::Token;

pub const MAX_BREAKERS: usize = 256;
pub const MAX_BREAKER_BYTES: usize = 128;
/// Finite, so that a penalised token still beats one that a grammar or a bias has banned.
const MAX_PENALTY: f64 = 1e20;

/// Finds sequence breakers in the text of tokens.
pub struct Breakers {
    tokenizer: Arc<Tokenizer>,
    /// Matches the breakers spelled backwards, since the one that counts is the last in the history.
    finder: AhoCorasick,
}

impl Breakers {
    pub fn new(texts: &[String], tokenizer: Arc<Tokenizer>) -> Self {
        let reversed =
            texts.iter().filter(|text| !text.is_empty()).map(|text| Vec::from_iter(text.bytes().rev()));
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostFirst)
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .build(reversed)
            .expect("the breakers are few and short");
        Self { tokenizer, finder }
    }

    /// The number of tokens at the end of `tokens` that come after the last breaker, if there is one.
    fn tokens_after_last(&self, tokens: &[Token]) -> Option<usize> {
        let mut spellings = tokens.iter().rev().map(|&token| self.tokenizer.spelling(token));
        let reversed: Vec<u8> = spellings.clone().flat_map(|bytes| bytes.iter().rev()).copied().collect();
        let bytes_after = self.finder.find(&reversed)?.start();
        let mut bytes_seen = 0;
        spellings.position(|bytes| {
            bytes_seen += bytes.len();
            bytes_seen > bytes_after
        })
    }
}

/// What to subtract from the logit of each token that would extend a repeat. The work is linear in the history.
pub fn penalties(
    settings: &Sampling,
    breakers: Option<&Breakers>,
    history: &[Token],
) -> BTreeMap<Token, f32> {
    let window = last(history, settings.dry_window);
    let repeats = repeat_lengths(window);
    let longest = repeats.iter().copied().max().unwrap_or(0);
    if longest < settings.dry_allowed_length {
        return BTreeMap::new();
    }
    let tokens_after_breaker = |tokens: &[Token]| breakers?.tokens_after_last(tokens);
    // A breaker that ends within the longest repeat may begin before it.
    let limit = tokens_after_breaker(last(window, longest + MAX_BREAKER_BYTES)).unwrap_or(longest);

    let mut excesses = BTreeMap::new();
    for (&next, &length) in window.iter().rev().zip(repeats.iter().skip(1)) {
        if let Some(excess) = length.min(limit).checked_sub(settings.dry_allowed_length) {
            let greatest = excesses.entry(next).or_insert(excess);
            *greatest = excess.max(*greatest);
        }
    }
    let penalty = |excess: usize| {
        let growth = libm::pow(settings.dry_base.into(), excess as f64);
        (f64::from(settings.dry_multiplier) * growth).min(MAX_PENALTY) as f32
    };
    excesses
        .into_iter()
        .filter(|&(token, _)| tokens_after_breaker(&[token]).is_none())
        .map(|(token, excess)| (token, penalty(excess)))
        .collect()
}

fn last(tokens: &[Token], count: usize) -> &[Token] {
    &tokens[tokens.len().saturating_sub(count)..]
}

/// For each `shift` from 1, the length of the longest suffix of `tokens` that also ends `shift` tokens earlier. This is
/// the Z-algorithm, run backwards.
fn repeat_lengths(tokens: &[Token]) -> Vec<usize> {
    let from_end = |index: usize| tokens[tokens.len() - 1 - index];
    let mut lengths = vec![0; tokens.len()];
    // The match that reaches furthest back. Within it, an earlier result gives a head start.
    let mut known = 0..0;
    for shift in 1..tokens.len() {
        let mut length =
            if shift < known.end { lengths[shift - known.start].min(known.end - shift) } else { 0 };
        while shift + length < tokens.len() && from_end(length) == from_end(shift + length) {
            length += 1;
        }
        lengths[shift] = length;
        if shift + length > known.end {
            known = shift..shift + length;
        }
    }
    lengths
}
