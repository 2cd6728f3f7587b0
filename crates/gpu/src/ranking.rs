//! Choosing the best logits on the device, so that only they are read back.

use std::sync::OnceLock;

use shohin_backend::Candidate;

use crate::Kernel;
use crate::buffer::{Buffer, kept};
use crate::kernels::{FOUND_WORDS, MOST_RANK_SHARES};
use crate::queue::{Memory, Promised, Queue, SharedQueue};

/// More rows than this are a prompt that is being scored, which needs all their logits.
const MOST_ROWS: usize = 128;
/// What a workgroup loads at once.
const SHARE_TOKENS: usize = 2048;

pub struct Ranking {
    found: Promised,
    by_row: OnceLock<Vec<Option<Vec<Candidate>>>>,
}

#[derive(Default)]
pub struct Ranker {
    maxima: Option<Memory>,
    found: Option<Memory>,
    /// The last result, which must be fetched before the next takes its place.
    last: Option<Promised>,
}

impl Ranker {
    pub fn rank(&mut self, queue: &mut Queue, logits: &mut Buffer) {
        let rows = logits.rows;
        if !(1..=MOST_ROWS).contains(&rows)
            || self.last.take().is_some_and(|last| last.get().is_none()) && queue.flush().is_err()
        {
            return;
        }
        let shares = logits.width.div_ceil(SHARE_TOKENS).min(MOST_RANK_SHARES);
        let maxima = queue.scratch(&mut self.maxima, rows * shares * Kernel::Rank.threads());
        let found = queue.scratch(&mut self.found, rows * FOUND_WORDS);
        for collects in [0, 1] {
            let params = [logits.width, logits.stride(), shares, collects];
            queue.launch(Kernel::Rank, [shares, rows, 1], &[logits.id(), maxima, found], &params);
        }
        let found = self.last.insert(queue.promise((found, 0..rows * FOUND_WORDS))).clone();
        logits.seen.ranking = Some(Ranking { found, by_row: OnceLock::new() });
    }
}

impl Ranking {
    /// `None` if there were more than fit, as when many logits are equal.
    pub fn row(&self, queue: &SharedQueue, row: usize) -> Option<&[Candidate]> {
        let found = kept(queue, &self.found)?;
        let parse = |words: &[u32]| {
            let pairs =
                words[2..].as_chunks().0.get(..words[0] as usize).filter(|pairs| !pairs.is_empty())?;
            let mut best: Vec<_> =
                pairs.iter().map(|&[token, bits]| Candidate::new(token, f32::from_bits(bits))).collect();
            best.sort_unstable();
            Some(best)
        };
        self.by_row.get_or_init(|| found.chunks(FOUND_WORDS).map(parse).collect())[row].as_deref()
    }
}
