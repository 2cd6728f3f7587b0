//! Divides matrix products among the threads.

use std::ops::Range;

use shohin_backend::{Input, Result};
use shohin_tiles::Layout;

use crate::buffer::Buffer;
use crate::isa::Tier;
use crate::kernels::hadamard::Hadamard;
use crate::kernels::norm::RmsNorm;
use crate::kernels::product::{Product, Target};
use crate::kernels::quantize::{Quantize, interleave_pairs};
use crate::matrix::Matrix;
use crate::memory::{Block, Shared};
use crate::plan::{Blocking, Plan, prefill_block};
use crate::pool::Pool;
use crate::records::{PANEL_TOKENS, RecordFormat};

/// How the targets of one job relate.
#[derive(Clone, Copy)]
pub enum Outputs {
    /// Each target has its own output, so the bands of all the targets form one list of work.
    Separate,
    /// The targets write one output, so a thread takes the same bands of each, in order.
    Common,
}

/// Runs matrix products, and owns the scratch memory for their prepared inputs.
pub struct Matmul {
    /// The input after its norm and rotation.
    transformed: Buffer,
    records: Block,
}

impl Matmul {
    pub fn new() -> Result<Self> {
        Ok(Self { transformed: Buffer::new(0, 0)?, records: Block::new(0)? })
    }

    /// Reserves scratch memory for an input of this size, whatever the matrix's layout.
    pub fn reserve(&mut self, rows: usize, columns: usize) -> Result<()> {
        // `Byte16` records take the most bytes per column.
        let bytes = RecordFormat::of(Layout::Byte16).bytes(rows, columns);
        if bytes > self.records.len() {
            self.records = Block::new(bytes)?;
        }
        if !self.transformed.can_hold(rows, columns) {
            self.transformed = Buffer::new(rows, columns)?;
        }
        Ok(())
    }

    /// Multiplies `input` by each target. Neighbours with the same rotation and record format share one prepared input.
    pub fn multiply(
        &mut self,
        tier: Tier,
        pool: &mut Pool,
        input: &Input<'_, Buffer>,
        targets: &[Target<'_>],
        outputs: Outputs,
    ) {
        let records = |matrix: &Matrix| Plan::new(tier, matrix, input.rows.rows()).records;
        let are_alike = |a: &Matrix, b: &Matrix| records(a) == records(b) && a.rotation == b.rotation;
        for targets in targets.chunk_by(|a, b| are_alike(a.matrix, b.matrix)) {
            self.prepare(tier, pool, input, targets[0].matrix);
            multiply_prepared(tier, pool, &self.transformed, self.records.as_slice(), targets, outputs);
        }
    }

    /// Normalises, rotates and quantises each row while it is in the first-level cache.
    fn prepare(&mut self, tier: Tier, pool: &mut Pool, input: &Input<'_, Buffer>, matrix: &Matrix) {
        let &Input { rows, norm } = input;
        let (tokens, width) = (rows.rows(), rows.width());
        let Plan { records: format, interleaves_tokens, .. } = Plan::new(tier, matrix, tokens);
        assert!(width == matrix.columns && norm.is_none_or(|norm| norm.weight.width() == width));
        self.transformed.reshape(width);
        let transformed = self.transformed.share(tokens);
        let records = Shared::new(self.records.as_mut_slice());
        pool.split(tokens.div_ceil(PANEL_TOKENS), 1, |panels| {
            let chunk = panels.start * PANEL_TOKENS..tokens.min(panels.end * PANEL_TOKENS);
            for token in chunk.clone() {
                // Only float matrices read these rows again. For the others, one scratch row serves the whole chunk.
                let row = if format.is_none() { token } else { chunk.start };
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
                if let Some(format) = format {
                    // SAFETY: the pool gives each panel, and so its records, to one thread.
                    tier.run(unsafe { Quantize::new(&values[..width], token, format, records) });
                }
            }
            if interleaves_tokens && let Some(format) = format {
                // SAFETY: the pool gives each panel, and so its records, to one thread.
                let panels = unsafe {
                    records.part(format.bytes(chunk.start, width), format.bytes(chunk.len(), width))
                };
                interleave_pairs(format, chunk.len(), width, panels);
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
    let tokens = input.rows();
    let matrix = targets[0].matrix;
    let bands = match outputs {
        Outputs::Separate => targets.iter().map(|target| target.bands()).sum(),
        Outputs::Common => targets[0].bands(),
    };

    let multiply = |block: Range<usize>, tokens: Range<usize>| {
        let mut first = 0;
        for &target in targets {
            let own = |band: usize| band.saturating_sub(first).min(target.bands());
            // SAFETY: the loops below give each band of an output to one thread for each token.
            let product = unsafe {
                Product::new(target, own(block.start)..own(block.end), tokens.clone(), input, records)
            };
            (Plan::new(tier, target.matrix, input.rows()).kernel)(product);
            if let Outputs::Separate = outputs {
                first += target.bands();
            }
        }
    };
    match Plan::new(tier, matrix, tokens).blocking {
        Blocking::ByRows { min_chunk, block } => pool.split(bands, min_chunk, |chunk| {
            for start in chunk.clone().step_by(block) {
                multiply(start..chunk.end.min(start.saturating_add(block)), 0..tokens);
            }
        }),
        Blocking::ByRowsAndTokens { max_block } => {
            // A unit of work is one block of bands times one panel.
            let panels = tokens.div_ceil(PANEL_TOKENS);
            let block = prefill_block(max_block, bands, panels, pool.threads());
            pool.split(bands.div_ceil(block) * panels, 1, |units| {
                let mut unit = units.start;
                while unit < units.end {
                    let (start, panel) = (unit / panels * block, unit % panels);
                    let end = panels.min(panel + units.end - unit);
                    multiply(
                        start..bands.min(start + block),
                        panel * PANEL_TOKENS..tokens.min(end * PANEL_TOKENS),
                    );
                    unit += end - panel;
                }
            });
        }
    }
}
