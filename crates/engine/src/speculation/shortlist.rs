//! The part of a drafter's output head that is worth computing.
//!
//! BPE numbers its tokens in the order it learnt them, so the low ids are the frequent ones. Those and the
//! tokens already in the context cover most of an English text or a program. They cover little of a script
//! that was learnt late, so the misses are counted, and the whole head is used when they cost too much.

use shohin_backend::GROUP_ROWS;

use crate::Token;

/// The share of the vocabulary that counts as frequent.
const FREQUENT_SHARE: f64 = 1.0 / 3.0;

pub struct Shortlist {
    groups: usize,
    frequent_groups: usize,
    /// The output head's share of the drafter's weights.
    head_share: f64,
    /// The share of recent tokens that were not on the shortlist.
    missed_share: f64,
}

impl Shortlist {
    pub fn new(vocabulary: usize, head_share: f64) -> Self {
        let groups = vocabulary.div_ceil(GROUP_ROWS);
        Self {
            groups,
            frequent_groups: (groups as f64 * FREQUENT_SHARE).ceil() as usize,
            head_share,
            missed_share: 0.0,
        }
    }

    /// The groups of token ids to compute for these contexts, or `None` for all. A whole step costs `step_cost` tokens.
    pub fn groups<'a>(
        &self,
        contexts: impl Iterator<Item = &'a [Token]>,
        step_cost: f64,
    ) -> Option<Vec<usize>> {
        let mut wanted = vec![false; self.groups];
        wanted[..self.frequent_groups].fill(true);
        for &token in contexts.flatten() {
            if let Some(wanted) = wanted.get_mut(group(token)) {
                *wanted = true;
            }
        }
        let groups: Vec<_> = (0..self.groups).filter(|&group| wanted[group]).collect();
        let saving = step_cost * self.head_share * (1.0 - groups.len() as f64 / self.groups as f64);
        // A miss costs about a token: the proposal may have been wrong anyway, but a miss also ends the draft.
        (saving > self.missed_share).then_some(groups)
    }

    pub fn learn(&mut self, history: &[Token], token: Token) {
        let listed =
            group(token) < self.frequent_groups || history.iter().any(|&seen| group(seen) == group(token));
        self.missed_share += 0.02 * (f64::from(!listed) - self.missed_share);
    }
}

fn group(token: Token) -> usize {
    token as usize / GROUP_ROWS
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shortlist_has_frequent_and_context_tokens_until_it_misses_too_often() {
        let mut shortlist = Shortlist { groups: 8, frequent_groups: 2, head_share: 0.25, missed_share: 0.0 };
        let groups = |shortlist: &Shortlist| shortlist.groups([&[3, 100, 9999][..], &[64]].into_iter(), 0.2);
        (0..50).for_each(|_| shortlist.learn(&[100], 101));
        assert_eq!(groups(&shortlist), Some(vec![0, 1, 4, 6]));
        (0..5).for_each(|_| shortlist.learn(&[100], 127));
        assert_eq!(groups(&shortlist), None);
    }
}
