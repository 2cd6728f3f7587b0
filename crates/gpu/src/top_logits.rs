//! Selects the highest logits on the device, so that only they are read back.

use crate::Kernel;
use crate::buffer::{Buffer, TopLogits};
use crate::kernels::{FOUND_WORDS, MAX_RANK_SHARES};
use crate::queue::{Memory, Queue, Readback, Scratch};

/// More rows than this are a prompt that is being scored, which needs all their logits.
const MAX_ROWS: usize = 128;
/// The logits that a workgroup loads at once.
const SHARE_TOKENS: usize = 2048;

#[derive(Default)]
pub struct TopLogitsSelector {
    found: Option<Memory>,
    /// The previous result, which must be read back before its buffer is reused.
    last: Option<Readback>,
}

impl TopLogitsSelector {
    pub fn select(&mut self, queue: &mut Queue, logits: &mut Buffer) {
        let rows = logits.rows;
        if !(1..=MAX_ROWS).contains(&rows)
            || self.last.take().is_some_and(|last| last.get().is_none()) && queue.flush().is_err()
        {
            return;
        }
        let shares = logits.width.div_ceil(SHARE_TOKENS).min(MAX_RANK_SHARES);
        let maxima = queue.scratch(Scratch::Rows, rows * shares * Kernel::Rank.threads());
        if self.found.is_none() {
            // Without it, whole rows are read back.
            self.found = queue.allocate(MAX_ROWS * FOUND_WORDS).ok();
        }
        let Some(found) = self.found.as_ref().map(|found| found.id) else { return };
        for collects in [0, 1] {
            let params = [logits.width, logits.stride(), shares, collects];
            queue.launch(Kernel::Rank, [shares, rows, 1], &[logits.id(), maxima, found], &params);
        }
        let found = self.last.insert(queue.request_readback((found, 0..rows * FOUND_WORDS))).clone();
        logits.host_copy.top_logits = Some(TopLogits::new(found));
    }
}
