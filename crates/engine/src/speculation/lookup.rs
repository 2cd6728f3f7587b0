//! The lookup drafter: finds the latest tokens earlier in the request, and proposes what followed there.
//!
//! It keeps no index, so it has nothing to cache or roll back. One scan of the tokens is tiny beside the
//! attention that a step pays to each of them.

use super::odds::{Guess, Odds};
use crate::Token;

/// The lengths of match at which classes begin. Nothing is compared beyond the last.
const LENGTHS: [usize; 9] = [1, 2, 3, 4, 6, 8, 12, 18, 32];

/// What the longest matches say of the token that the latest of them gives.
#[derive(Clone, Copy)]
enum Support {
    Contested,
    Single,
    Unanimous,
}

pub fn odds() -> Odds {
    let chances = |length: usize| {
        let single = length as f64 / (length as f64 + 3.0);
        [0.6 * single, single, single.sqrt()]
    };
    Odds::new(LENGTHS.into_iter().flat_map(chances).collect())
}

pub fn guess(odds: &Odds, tokens: &[Token]) -> Option<Guess> {
    let (length, followers) = longest_matches(tokens);
    let token = *followers.last()?;
    let support = match followers.len() {
        1 => Support::Single,
        _ if followers.iter().all(|&other| other == token) => Support::Unanimous,
        _ => Support::Contested,
    };
    let class = 3 * (LENGTHS.partition_point(|&start| start <= length) - 1) + support as usize;
    Some(odds.guess(token, class, None))
}

/// The length of the longest suffix that also occurs earlier, and the token after each such place.
fn longest_matches(tokens: &[Token]) -> (usize, Vec<Token>) {
    let suffix = || tokens.iter().rev().take(LENGTHS[LENGTHS.len() - 1]);
    let (mut longest, mut followers) = (1, Vec::new());
    for end in (1..tokens.len()).filter(|&end| tokens.last() == Some(&tokens[end - 1])) {
        let length = tokens[..end].iter().rev().zip(suffix()).take_while(|(a, b)| a == b).count();
        if length > longest {
            longest = length;
            followers.clear();
        }
        if length == longest {
            followers.push(tokens[end]);
        }
    }
    (longest, followers)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn next(text: &str) -> Option<(char, f64)> {
        let guess = guess(&odds(), &text.chars().map(Token::from).collect::<Vec<_>>())?;
        Some((char::from_u32(guess.token).unwrap(), guess.chance))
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
