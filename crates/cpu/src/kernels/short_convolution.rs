//! The short convolution of Gated DeltaNet, which makes one head's queries, keys or values.

use std::ops::Range;

use super::math::{dot, silu};
use super::{ROWS_AHEAD, prefetch};
use crate::buffer::Buffer;
use crate::simd::{Kernel, Simd};

pub struct ShortConvolution<'a> {
    pub qkv: &'a Buffer,
    pub rows: Range<usize>,
    /// The head's place in `qkv` and in `weights`.
    pub channels: Range<usize>,
    /// A row for each tap.
    pub weights: &'a Buffer,
    /// The head's inputs before `rows`, the oldest first.
    pub history: &'a mut [f32],
    pub advances: bool,
    /// For queries and keys: the L2 length to scale each result to, and the norm's epsilon.
    pub length: Option<(f32, f32)>,
    /// One head's values for each of `rows`.
    pub out: &'a mut [f32],
}

impl Kernel for ShortConvolution<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { qkv, rows, channels, weights, history, advances, length, out } = self;
        let size = channels.len();
        let earlier = weights.rows() - 1;
        prefetch(s, history);
        for tap in 0..=earlier {
            prefetch(s, &weights.row(tap)[channels.clone()]);
        }
        for (index, out) in out.chunks_exact_mut(size).enumerate() {
            prefetch(s, &qkv.row((rows.start + index + ROWS_AHEAD).min(rows.end - 1))[channels.clone()]);
            out.fill(0.0);
            for tap in 0..=earlier {
                let inputs = match (index + tap).checked_sub(earlier) {
                    Some(row) => &qkv.row(rows.start + row)[channels.clone()],
                    None => &history[(index + tap) * size..][..size],
                };
                let terms = inputs.as_chunks().0.iter().zip(weights.row(tap)[channels.clone()].as_chunks().0);
                for (sum, (input, weight)) in out.as_chunks_mut().0.iter_mut().zip(terms) {
                    s.store(s.fma(s.load(input), s.load(weight), s.load(sum)), sum);
                }
            }
            for values in out.as_chunks_mut().0 {
                s.store(silu(s, s.load(values)), values);
            }
            if let Some((length, epsilon)) = length {
                let scale = s.splat(length / (dot(s, out, out) + epsilon).sqrt());
                for values in out.as_chunks_mut().0 {
                    s.store(s.mul(s.load(values), scale), values);
                }
            }
        }
        if advances {
            let new = rows.len().min(earlier);
            history.copy_within(new * size.., 0);
            for (kept, row) in history[(earlier - new) * size..].chunks_exact_mut(size).zip(rows.end - new..)
            {
                kept.copy_from_slice(&qkv.row(row)[channels.clone()]);
            }
        }
    }
}
