//! What a query has gathered from some keys, and putting such parts together.

use super::hadamard::{Hadamard, Rotation};
use super::math::{exp, times_sigmoid};
use crate::simd::{Kernel, LANES, Simd};

/// A part is the values, weighted by `exp(score - top score)`, and then a vector that starts with the top score and
/// the total weight. With a total of 0 it is empty.
pub const fn part_len(head_size: usize) -> usize {
    head_size + LANES
}

pub struct Part<'a> {
    pub values: &'a mut [f32],
    pub top_score: &'a mut f32,
    pub total_weight: &'a mut f32,
}

impl<'a> Part<'a> {
    #[inline(always)]
    pub fn new(part: &'a mut [f32]) -> Self {
        let (values, [top_score, total_weight, ..]) =
            part.split_last_chunk_mut::<LANES>().expect("it is a part");
        Self { values, top_score, total_weight }
    }

    #[inline(always)]
    pub fn clear(self) {
        self.values.fill(0.0);
        (*self.top_score, *self.total_weight) = (f32::NEG_INFINITY, 0.0);
    }

    /// Rescales it for a top score that is at least its own.
    #[inline(always)]
    pub fn fade<S: Simd>(&mut self, s: S, top_score: f32) {
        let fade = exp(s, s.splat(*self.top_score - top_score));
        for values in self.values.as_chunks_mut().0 {
            s.store(s.mul(s.load(values), fade), values);
        }
        (*self.top_score, *self.total_weight) = (top_score, *self.total_weight * s.max_lane(fade));
    }
}

/// Adds a `later` part of one query to its `whole` so far.
pub struct Merge<'a> {
    pub whole: &'a mut [f32],
    pub later: &'a [f32],
}

impl Kernel for Merge<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let (values, &[top_score, total_weight, ..]) =
            self.later.split_last_chunk::<LANES>().expect("it is a part");
        if total_weight == 0.0 {
            return;
        }
        let mut whole = Part::new(self.whole);
        if top_score > *whole.top_score {
            whole.fade(s, top_score);
        }
        let fade = exp(s, s.splat(top_score - *whole.top_score));
        for (sums, values) in whole.values.as_chunks_mut().0.iter_mut().zip(values.as_chunks().0) {
            s.store(s.fma(s.load(values), fade, s.load(sums)), sums);
        }
        *whole.total_weight += total_weight * s.max_lane(fade);
    }
}

/// From a query's whole to its output.
pub struct Conclude<'a> {
    pub whole: &'a mut [f32],
    /// That of the values, to be undone.
    pub rotation: Option<&'a Rotation>,
    pub gates: Option<&'a [f32]>,
    pub out: &'a mut [f32],
}

impl Kernel for Conclude<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Part { values, total_weight, .. } = Part::new(self.whole);
        if let Some(rotation) = self.rotation {
            s.enter(Hadamard { values, rotation, inverse: true });
        }
        let scale = s.splat(1.0 / *total_weight);
        for (index, (values, out)) in values.as_chunks().0.iter().zip(self.out.as_chunks_mut().0).enumerate()
        {
            let mut result = s.mul(s.load(values), scale);
            if let Some(gates) = self.gates {
                result = times_sigmoid(s, result, s.load(&gates.as_chunks().0[index]));
            }
            s.store(result, out);
        }
    }
}
