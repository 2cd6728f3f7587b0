//! N-gram lookup: finds the latest tokens earlier in the request, or in earlier requests, and proposes what followed
//! them.
//!
//! It keeps no index, so it has nothing to cache or roll back. One scan of a request's tokens is tiny beside a step's
//! attention over them. The history is scanned for each proposal too, so it should be short.

use std::collections::VecDeque;

use super::acceptance::{AcceptanceModel, Proposal};
use crate::{Scope, Token};

/// The match lengths at which acceptance classes begin. Matches are compared no further than the last.
const LENGTHS: [usize; 9] = [1, 2, 3, 4, 6, 8, 12, 18, 32];
const LONGEST: usize = LENGTHS[LENGTHS.len() - 1];

/// Whether the longest matches agree on the next token.
#[derive(Clone, Copy)]
enum Support {
    Contested,
    Single,
    Unanimous,
}

pub struct NgramLookup {
    /// Has classes for matches in the request itself, then classes for matches in the history.
    pub acceptance: AcceptanceModel,
    /// The latest tokens of requests that have ended, oldest first.
    history: VecDeque<(Scope, Vec<Token>)>,
    /// The most history tokens kept for one owner.
    history_tokens: usize,
}

impl NgramLookup {
    pub fn new(history_tokens: usize) -> Self {
        let probabilities = |length: usize| {
            let single = length as f64 / (length as f64 + 3.0);
            [0.6 * single, single, single.sqrt()]
        };
        let sources = if history_tokens == 0 { 1 } else { 2 };
        let acceptance =
            AcceptanceModel::new(Vec::from_iter(LENGTHS.into_iter().flat_map(probabilities)).repeat(sources));
        Self { acceptance, history: VecDeque::new(), history_tokens }
    }

    /// Adds a request to the history. Its first `cached` tokens are probably there already, so only enough of them to
    /// match are kept.
    pub fn add_to_history(&mut self, scope: Scope, tokens: &[Token], cached: usize) {
        self.history.push_back((scope, tokens[cached.saturating_sub(LONGEST)..].to_vec()));
        let mut remaining = self.history_tokens;
        for (_, tokens) in self.history.iter_mut().rev().filter(|(other, _)| other.owner() == scope.owner()) {
            tokens.drain(..tokens.len().saturating_sub(remaining));
            tokens.shrink_to_fit();
            remaining -= tokens.len();
        }
        self.history.retain(|(_, tokens)| !tokens.is_empty());
    }

    /// Proposes from the request's own best match or from the history's, whichever is likelier to be accepted.
    pub fn propose(&self, scope: Scope, tokens: &[Token]) -> Option<Proposal> {
        let propose_from = |(source, (length, followers)): (usize, (usize, Vec<Token>))| {
            let token = *followers.last()?;
            let support = match followers.len() {
                1 => Support::Single,
                _ if followers.iter().all(|&other| other == token) => Support::Unanimous,
                _ => Support::Contested,
            };
            let rank = source * LENGTHS.len() + LENGTHS.partition_point(|&start| start <= length) - 1;
            Some(self.acceptance.propose(token, 3 * rank + support as usize, None))
        };
        let earlier = self.history.iter().filter(|(other, _)| *other == scope).map(|(_, text)| &text[..]);
        let matches = [longest_matches([tokens], tokens), longest_matches(earlier, tokens)];
        let proposals = matches.into_iter().enumerate().filter_map(propose_from);
        proposals.reduce(|own, other| if other.probability > own.probability { other } else { own })
    }
}

/// The length of the longest suffix of `tokens` that occurs in `texts`, and the token after each occurrence.
fn longest_matches<'a>(
    texts: impl IntoIterator<Item = &'a [Token]>,
    tokens: &[Token],
) -> (usize, Vec<Token>) {
    let suffix = || tokens.iter().rev().take(LONGEST);
    let mut longest = 1;
    let mut followers = Vec::new();
    for text in texts {
        for end in (1..text.len()).filter(|&end| tokens.last() == Some(&text[end - 1])) {
            let length = text[..end].iter().rev().zip(suffix()).take_while(|(a, b)| a == b).count();
            if length > longest {
                longest = length;
                followers.clear();
            }
            if length == longest {
                followers.push(text[end]);
            }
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

    fn next_with(lookup: &NgramLookup, text: &str) -> Option<(char, f64)> {
        let proposal = lookup.propose(Scope::default(), &tokens(text))?;
        Some((char::from_u32(proposal.token).unwrap(), proposal.probability))
    }

    fn next(text: &str) -> Option<(char, f64)> {
        next_with(&NgramLookup::new(0), text)
    }

    #[test]
    fn the_history_has_the_latest_requests_and_keeps_them_apart() {
        let after = |history_tokens: usize, text: &str| {
            let mut lookup = NgramLookup::new(history_tokens);
            ["abc1", "xyz2"]
                .iter()
                .for_each(|earlier| lookup.add_to_history(Scope::default(), &tokens(earlier), 0));
            next_with(&lookup, text).map(|proposal| proposal.0)
        };
        assert_eq!(
            [after(10, "abc"), after(10, "c3 abc"), after(5, "xyz")],
            [Some('1'), Some('1'), Some('2')]
        );
        assert_eq!([after(10, "abc1"), after(5, "abc"), after(0, "xyz")], [None; 3]);
    }

    #[test]
    fn a_scope_sees_only_its_own_history_and_another_owner_cannot_push_it_out() {
        let [one, salted, two] = [(0, "one", None), (0, "one", Some("salt")), (1, "two", None)]
            .map(|(owner, key, salt)| Scope::new(owner, Some(key), salt));
        let mut lookup = NgramLookup::new(10);
        lookup.add_to_history(one, &tokens("pin 7"), 0);
        lookup.add_to_history(two, &tokens(&"x".repeat(100)), 0);
        let proposals = [one, salted, two]
            .map(|scope| lookup.propose(scope, &tokens("pin ")).map(|proposal| proposal.token));
        assert_eq!(proposals, [Some('7'.into()), None, None]);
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
        let probabilities =
            ["ab1 ab2,ab", "ab1,ab", "ab1 ab1,ab", "abcdefgh1,abcdefgh"].map(|text| next(text).unwrap().1);
        assert!(probabilities.is_sorted_by(|a, b| a < b), "{probabilities:?}");
    }
}
