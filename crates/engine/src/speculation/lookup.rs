//! The lookup drafter: finds the latest tokens earlier in the request, or in earlier ones, and proposes what followed there.
//!
//! It keeps no index, so it has nothing to cache or roll back. One scan of a request's tokens is tiny beside the
//! attention that a step pays to each of them. The history is scanned for each guess too, so it should be short.

use super::odds::{Guess, Odds};
use crate::Token;

/// The lengths of match at which classes begin. Nothing is compared beyond the last.
const LENGTHS: [usize; 9] = [1, 2, 3, 4, 6, 8, 12, 18, 32];
const LONGEST: usize = LENGTHS[LENGTHS.len() - 1];
/// Ends each request in the history, and matches no token.
const END: Token = Token::MAX;

/// What the longest matches say of the token that the latest of them gives.
#[derive(Clone, Copy)]
enum Support {
    Contested,
    Single,
    Unanimous,
}

pub struct Lookup {
    /// The classes of matches in the request itself, and then those of matches in the history.
    pub odds: Odds,
    /// The latest tokens of requests that have ended.
    history: Vec<Token>,
    history_tokens: usize,
}

impl Lookup {
    pub fn new(history_tokens: usize) -> Self {
        let chances = |length: usize| {
            let single = length as f64 / (length as f64 + 3.0);
            [0.6 * single, single, single.sqrt()]
        };
        let sources = if history_tokens == 0 { 1 } else { 2 };
        let odds = Odds::new(Vec::from_iter(LENGTHS.into_iter().flat_map(chances)).repeat(sources));
        Self { odds, history: Vec::new(), history_tokens }
    }

    /// Adds a request to the history. Its `cached` first tokens are likely to be there, so only enough of them to match are kept.
    pub fn remember(&mut self, tokens: &[Token], cached: usize) {
        self.history.extend(tokens.iter().skip(cached.saturating_sub(LONGEST)).chain([&END]));
        self.history.drain(..self.history.len().saturating_sub(self.history_tokens));
    }

    /// Of the request's own best match and the history's, the likelier.
    pub fn guess(&self, tokens: &[Token]) -> Option<Guess> {
        let guess_from = |(source, text): (usize, &[Token])| {
            let (length, followers) = longest_matches(text, tokens);
            let token = *followers.last()?;
            let support = match followers.len() {
                1 => Support::Single,
                _ if followers.iter().all(|&other| other == token) => Support::Unanimous,
                _ => Support::Contested,
            };
            let rank = source * LENGTHS.len() + LENGTHS.partition_point(|&start| start <= length) - 1;
            Some(self.odds.guess(token, 3 * rank + support as usize, None))
        };
        let guesses = [tokens, &self.history].into_iter().enumerate().filter_map(guess_from);
        guesses.reduce(|own, other| if other.chance > own.chance { other } else { own })
    }
}

/// The length of the longest suffix of `tokens` that something follows in `text`, and the token after each such place.
fn longest_matches(text: &[Token], tokens: &[Token]) -> (usize, Vec<Token>) {
    let suffix = || tokens.iter().rev().take(LONGEST);
    let (mut longest, mut followers) = (1, Vec::new());
    for end in (1..text.len()).filter(|&end| tokens.last() == Some(&text[end - 1]) && text[end] != END) {
        let length = text[..end].iter().rev().zip(suffix()).take_while(|(a, b)| a == b).count();
        if length > longest {
            longest = length;
            followers.clear();
        }
        if length == longest {
            followers.push(text[end]);
        }
    }
    (longest, followers)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tokens(text: &str) -> Vec<Token> {
        text.chars().map(Token::from).collect()
    }

    fn next_with(lookup: &Lookup, text: &str) -> Option<(char, f64)> {
        let guess = lookup.guess(&tokens(text))?;
        Some((char::from_u32(guess.token).unwrap(), guess.chance))
    }

    fn next(text: &str) -> Option<(char, f64)> {
        next_with(&Lookup::new(0), text)
    }

    #[test]
    fn the_history_has_the_latest_requests_and_keeps_them_apart() {
        let after = |history_tokens: usize, text: &str| {
            let mut lookup = Lookup::new(history_tokens);
            ["abc1", "xyz2"].iter().for_each(|earlier| lookup.remember(&tokens(earlier), 0));
            next_with(&lookup, text).map(|guess| guess.0)
        };
        assert_eq!(
            [after(10, "abc"), after(10, "c3 abc"), after(5, "xyz")],
            [Some('1'), Some('1'), Some('2')]
        );
        assert_eq!([after(10, "abc1"), after(5, "abc"), after(0, "xyz")], [None; 3]);
    }

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        assert_eq!(next("abc1 xbc2 abc").unwrap().0, '1');
        assert_eq!(next("ab1 ab2,ab").unwrap().0, '2');
        assert_eq!(next("aaaa").unwrap().0, 'a');
        assert_eq!([next("abc"), next("a")], [None, None]);
    }

    #[test]
    fn longer_and_better_supported_matches_are_likelier() {
        let chances =
            ["ab1 ab2,ab", "ab1,ab", "ab1 ab1,ab", "abcdefgh1,abcdefgh"].map(|text| next(text).unwrap().1);
        assert!(chances.is_sorted_by(|a, b| a < b), "{chances:?}");
    }
}
