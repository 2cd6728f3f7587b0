//! Shares matrix products out among the threads.

use std::ops::Range;

use shohin_backend::Result;

use crate::buffer::Buffer;
use crate::isa::Tier;
use crate::kernels::product::{Product, Target};
use crate::kernels::quantize::Quantize;
use crate::layout::{Layout, PANEL_TOKENS, RecordFormat};
use crate::memory::{Block, Shared};
use crate::pool::Pool;

/// Weights that stay in the second-level cache while every token passes over them.
const CACHED_WEIGHT_BYTES: usize = 256 << 10;
/// Less work than this, as weight bytes times tokens, is not worth a claim.
const LEAST_CLAIM_BYTES: usize = 32 << 10;

/// How the targets of one job relate.
#[derive(Clone, Copy)]
pub enum Outputs {
    /// Each has its own output, and their bands are shared out end to end.
    Separate,
    /// They have one output, so a thread takes the same bands of each, in order.
    Common,
}

/// Multiplies, and owns the quantised form of the input.
pub struct Multiplier {
    records: Block,
}

impl Multiplier {
    pub fn new() -> Result<Self> {
        Ok(Self { records: Block::new(0)? })
    }

    /// Makes room to quantise an input of this size in any format.
    pub fn reserve(&mut self, rows: usize, columns: usize) -> Result<()> {
        // No format has more bytes to a column.
        let bytes = Layout::Byte16.records().bytes(rows, columns);
        if bytes > self.records.len() {
            self.records = Block::new(bytes)?;
        }
        Ok(())
    }

    pub fn multiply(
        &mut self,
        tier: Tier,
        pool: &mut Pool,
        input: &Buffer,
        targets: &[Target<'_>],
        outputs: Outputs,
    ) {
        let format = |target: &Target<'_>| target.matrix.layout.records();
        for targets in targets.chunk_by(|a, b| format(a) == format(b)) {
            if !targets[0].matrix.layout.is_float() {
                self.quantize(tier, pool, input, format(&targets[0]));
            }
            self.multiply_quantized(tier, pool, input, targets, outputs);
        }
    }

    fn quantize(&mut self, tier: Tier, pool: &mut Pool, input: &Buffer, format: RecordFormat) {
        let records = Shared::new(self.records.as_mut_slice());
        pool.split(input.rows().div_ceil(PANEL_TOKENS), 1, |panels| {
            for token in panels.start * PANEL_TOKENS..input.rows().min(panels.end * PANEL_TOKENS) {
                // SAFETY: the pool gives each panel, and so each token, to one thread.
                tier.run(unsafe { Quantize::new(input.row(token), token, format, records) });
            }
        });
    }

    fn multiply_quantized(
        &self,
        tier: Tier,
        pool: &mut Pool,
        input: &Buffer,
        targets: &[Target<'_>],
        outputs: Outputs,
    ) {
        let records = self.records.as_slice();
        let (tokens, band_bytes) = (input.rows(), targets[0].matrix.band_bytes());
        let units = match outputs {
            Outputs::Separate => targets.iter().map(|target| target.bands()).sum(),
            Outputs::Common => targets[0].bands(),
        };
        // Up to four tokens go through the weights in one pass, which wants the longest streams.
        let block_bands = if tokens <= 4 { units } else { (CACHED_WEIGHT_BYTES / band_bytes).max(1) };
        let multiply_block = |block: Range<usize>| {
            let mut first = 0;
            for &target in targets {
                let own = |band: usize| band.saturating_sub(first).min(target.bands());
                // SAFETY: the pool gives each unit to one thread, and a unit is one band of an output.
                tier.run(unsafe { Product::new(target, own(block.start)..own(block.end), input, records) });
                if let Outputs::Separate = outputs {
                    first += target.bands();
                }
            }
        };
        pool.split(units, LEAST_CLAIM_BYTES.div_ceil(band_bytes * tokens.max(1)), |claim| {
            for start in claim.clone().step_by(block_bands) {
                multiply_block(start..claim.end.min(start + block_bands));
            }
        });
    }
}
