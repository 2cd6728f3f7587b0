//! Shares matrix products out among the threads.

use std::ops::Range;

use shohin_backend::{Input, Result};

use crate::buffer::Buffer;
use crate::isa::Tier;
use crate::kernels::hadamard::Hadamard;
use crate::kernels::norm::RmsNorm;
use crate::kernels::product::{Product, Target};
use crate::kernels::quantize::{Pair, Quantize};
use crate::layout::{BAND_STRIPS, Layout, PANEL_TOKENS};
use crate::matrix::{LOOKUP_STRIPS, Matrix};
use crate::memory::{Block, Shared};
use crate::pool::Pool;

/// Weights that stay in the second-level cache while every token passes over them.
const CACHED_WEIGHT_BYTES: usize = 256 << 10;
/// Less work than this, as weight bytes times tokens, is not worth a claim.
const LEAST_CLAIM_BYTES: usize = 32 << 10;
/// For each thread, so that a slow one holds the others up little.
const LEAST_UNITS: usize = 4;

/// How the targets of one job relate.
#[derive(Clone, Copy)]
pub enum Outputs {
    /// Each has its own output, and their bands are shared out end to end.
    Separate,
    /// They have one output, so a thread takes the same bands of each, in order.
    Common,
}

/// Multiplies, and owns the forms that an input takes on its way to a matrix.
pub struct Multiplier {
    /// Normalised and rotated.
    transformed: Buffer,
    records: Block,
}

impl Multiplier {
    pub fn new() -> Result<Self> {
        Ok(Self { transformed: Buffer::new(0, 0)?, records: Block::new(0)? })
    }

    /// Makes room for an input of this size in any form.
    pub fn reserve(&mut self, rows: usize, columns: usize) -> Result<()> {
        // No format has more bytes to a column.
        let bytes = Layout::Byte16.records().bytes(rows, columns);
        if bytes > self.records.len() {
            self.records = Block::new(bytes)?;
        }
        if !self.transformed.can_hold(rows, columns) {
            self.transformed = Buffer::new(rows, columns)?;
        }
        Ok(())
    }

    /// Neighbouring targets that want the input in the same form share it.
    pub fn multiply(
        &mut self,
        tier: Tier,
        pool: &mut Pool,
        input: &Input<'_, Buffer>,
        targets: &[Target<'_>],
        outputs: Outputs,
    ) {
        let are_alike =
            |a: &Matrix, b: &Matrix| a.layout.records() == b.layout.records() && a.rotation == b.rotation;
        for targets in targets.chunk_by(|a, b| are_alike(a.matrix, b.matrix)) {
            self.prepare(tier, pool, input, targets[0].matrix);
            multiply_prepared(tier, pool, &self.transformed, self.records.as_slice(), targets, outputs);
        }
    }

    /// Normalises, rotates and quantises each row while it is in the first-level cache.
    fn prepare(&mut self, tier: Tier, pool: &mut Pool, input: &Input<'_, Buffer>, matrix: &Matrix) {
        let (&Input { rows, norm }, is_float) = (input, matrix.layout.is_float());
        let (tokens, width) = (rows.rows(), rows.width());
        assert!(width == matrix.columns && norm.is_none_or(|norm| norm.weight.width() == width));
        self.transformed.reshape(width);
        let (transformed, records) =
            (self.transformed.share(tokens), Shared::new(self.records.as_mut_slice()));
        pool.split(tokens.div_ceil(PANEL_TOKENS), 1, |panels| {
            let claim = panels.start * PANEL_TOKENS..tokens.min(panels.end * PANEL_TOKENS);
            for token in claim.clone() {
                // Only float matrices read the rows again. For the others, one row serves the whole claim.
                let row = if is_float { token } else { claim.start };
                // SAFETY: the pool gives each panel, and so each token, to one thread.
                let values = unsafe { transformed.part(row, 0, transformed.stride) };
                values.copy_from_slice(rows.padded_row(token));
                if let Some(norm) = norm {
                    tier.run(RmsNorm {
                        values,
                        weight: norm.weight.padded_row(0),
                        width,
                        epsilon: norm.epsilon,
                    });
                }
                if let Some(rotation) = &matrix.rotation {
                    tier.run(Hadamard { values, rotation, inverse: false });
                }
                if !is_float {
                    // SAFETY: as above.
                    tier.run(unsafe {
                        Quantize::new(&values[..width], token, matrix.layout.records(), records)
                    });
                }
            }
            if !is_float {
                let format = matrix.layout.records();
                // SAFETY: as above.
                let panels = unsafe {
                    records.part(format.bytes(claim.start, width), format.bytes(claim.len(), width))
                };
                tier.run(Pair { tokens: claim.len(), columns: width, format, panels });
            }
        });
    }
}

fn multiply_prepared(
    tier: Tier,
    pool: &mut Pool,
    input: &Buffer,
    records: &[u8],
    targets: &[Target<'_>],
    outputs: Outputs,
) {
    let (tokens, matrix) = (input.rows(), targets[0].matrix);
    let bands = match outputs {
        Outputs::Separate => targets.iter().map(|target| target.bands()).sum(),
        Outputs::Common => targets[0].bands(),
    };
    let multiply = |block: Range<usize>, tokens: Range<usize>| {
        let mut first = 0;
        for &target in targets {
            let own = |band: usize| band.saturating_sub(first).min(target.bands());
            // SAFETY: below, each band of an output goes to one thread for each token.
            unsafe { Product::new(target, own(block.start)..own(block.end), tokens.clone(), input, records) }
                .multiply(tier);
            if let Outputs::Separate = outputs {
                first += target.bands();
            }
        }
    };
    let (panels, cached_bands) =
        (tokens.div_ceil(PANEL_TOKENS), (CACHED_WEIGHT_BYTES / matrix.band_bytes()).max(1));
    if panels <= 1 && !matrix.transposed {
        // Up to four tokens go through the weights in one pass, which wants the longest streams.
        let block = if tokens <= 4 { bands } else { cached_bands };
        return pool.split(bands, LEAST_CLAIM_BYTES.div_ceil(matrix.band_bytes() * tokens.max(1)), |claim| {
            claim
                .clone()
                .step_by(block)
                .for_each(|start| multiply(start..claim.end.min(start + block), 0..tokens));
        });
    }
    // A unit is a block of bands times a panel, so that small claims still have whole blocks, and small matrices many units.
    let ideal = if matrix.transposed { LOOKUP_STRIPS / BAND_STRIPS } else { cached_bands };
    let block = (bands * panels / (LEAST_UNITS * pool.threads())).clamp(1, ideal);
    pool.split(bands.div_ceil(block) * panels, 1, |units| {
        let mut unit = units.start;
        while unit < units.end {
            let (start, panel) = (unit / panels * block, unit % panels);
            let end = panels.min(panel + units.end - unit);
            multiply(start..bands.min(start + block), panel * PANEL_TOKENS..tokens.min(end * PANEL_TOKENS));
            unit += end - panel;
        }
    });
}
