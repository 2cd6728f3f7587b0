//! The convolution of DFlash 2. It spans a few rows of a drafter, so plain loops will do.

use shohin_backend::Convolution;

use crate::Cpu;
use crate::buffer::Buffer;

/// Computes one row of the convolution.
pub fn convolve_row(convolution: &Convolution<'_, Cpu>, input: &Buffer, row: usize, out: &mut [f32]) {
    let Convolution { base, shifts, blocks, accumulates } = *convolution;
    let block = blocks.iter().find(|block| block.contains(&row)).expect("the blocks cover the rows");
    let groups = shifts.width() / base.rows();
    let group = input.width() / groups;
    if !accumulates {
        out.fill(0.0);
    }
    for (tap, shifts) in shifts.row(row).chunks_exact(groups).enumerate().take(row - block.start + 1) {
        let terms = input.row(row - tap).chunks_exact(group).zip(base.row(tap).chunks_exact(group));
        for ((out, (inputs, base)), shift) in out.chunks_exact_mut(group).zip(terms).zip(shifts) {
            for (out, (input, base)) in out.iter_mut().zip(inputs.iter().zip(base)) {
                *out += (base + shift) * input;
            }
        }
    }
}
