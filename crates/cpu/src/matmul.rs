//! Divides matrix products among the threads.

use std::ops::Range;

use shohin_backend::{Input, Norm, Operation, Result};
use shohin_tiles::Layout;

use crate::buffer::Buffer;
use crate::isa::Tier;
use crate::kernels::hadamard::Hadamard;
use crate::kernels::norm::RmsNorm;
use crate::kernels::product::{Product, Target};
use crate::kernels::quantize::{Quantize, interleave_pair};
use crate::matrix::Matrix;
use crate::memory::{Block, Shared};
use crate::plan::{Blocking, Plan};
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
        // These records take the most bytes per column.
        let bytes = RecordFormat::of(Layout::Byte16WithMinimum).bytes(rows, columns);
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
            let tokens = input.rows.rows();
            pool.operation("norms and quantising", tokens, |pool| {
                self.prepare(tier, pool, input, targets[0].matrix)
            });
            let product = Operation::Product {
                rows: targets.iter().map(|target| target.matrix.rows).sum(),
                columns: input.rows.width(),
                bytes: targets.iter().map(|target| target.bands() * target.matrix.band_bytes()).sum(),
            };
            pool.operation(product, tokens, |pool| {
                multiply_prepared(tier, pool, &self.transformed, self.records.as_slice(), targets, outputs);
            });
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
        let is_transformed = norm.is_some() || matrix.rotation.is_some() || format.is_none();
        pool.split(tokens.div_ceil(2), 1, |pairs| {
            let chunk = 2 * pairs.start..tokens.min(2 * pairs.end);
            for token in chunk.clone() {
                let mut values = rows.padded_row(token);
                if is_transformed {
                    // Only float matrices read these rows again. For the others, one row serves the whole chunk.
                    let row = if format.is_none() { token } else { chunk.start };
                    // SAFETY: the pool gives each token to one thread.
                    let copy = unsafe { transformed.part(row, 0, transformed.stride) };
                    copy.copy_from_slice(values);
                    transform(tier, norm, matrix, copy);
                    values = copy;
                }
                if let Some(format) = format {
                    // SAFETY: the pool gives each token, and so its records, to one thread.
                    tier.run(unsafe { Quantize::new(&values[..width], token, format, records) });
                }
            }
            if interleaves_tokens && let Some(format) = format {
                // A token that is alone in its panel is read as it is. Any other odd one is paired with stale bytes.
                let is_alone = |token: usize| token.is_multiple_of(PANEL_TOKENS) && token + 1 == tokens;
                for token in chunk.step_by(2).filter(|&token| !is_alone(token)) {
                    // SAFETY: the pool gives each pair of tokens to one thread.
                    unsafe { interleave_pair(format, token, width, records) };
                }
            }
        });
    }
}

/// Normalises one padded row, and rotates it into the basis of `matrix`.
fn transform(tier: Tier, norm: Option<&Norm<Buffer>>, matrix: &Matrix, values: &mut [f32]) {
    if let Some(Norm { weight, epsilon }) = norm {
        tier.run(RmsNorm { values, weight: weight.padded_row(0), width: matrix.columns, epsilon: *epsilon });
    }
    if let Some(rotation) = &matrix.rotation {
        tier.run(Hadamard { values, rotation, inverse: false });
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
            if product.bands() > 0 {
                Plan::new(tier, target.matrix, input.rows()).run(tier, &product);
            }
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
        Blocking::ByRowsAndTokens(grid) => {
            let group_tokens = grid.group_tokens;
            let groups = tokens.div_ceil(group_tokens);
            let blocks = grid.blocks(bands, groups, pool.threads());
            pool.split(blocks * groups, 1, |units| {
                let mut unit = units.start;
                while unit < units.end {
                    let (block, group) = (unit / groups, unit % groups);
                    let end = groups.min(group + units.end - unit);
                    multiply(
                        bands * block / blocks..bands * (block + 1) / blocks,
                        group * group_tokens..tokens.min(end * group_tokens),
                    );
                    unit += end - group;
                }
            });
        }
    }
}
