//! Partial attention results, each over some of the keys, and merging them.

use super::hadamard::{Hadamard, Rotation};
use super::math::{exp, times_sigmoid};
use crate::simd::{Kernel, LANES, Simd};

/// The length of a partial result: the sum of the values weighted by `exp(score - max score)`, and then a vector that
/// starts with the maximum score and the total weight. A total weight of 0 means that it saw no keys.
pub const fn partial_len(head_size: usize) -> usize {
    head_size + LANES
}

pub struct Partial<'a> {
    pub values: &'a mut [f32],
    pub max_score: &'a mut f32,
    pub total_weight: &'a mut f32,
}

impl<'a> Partial<'a> {
    #[inline(always)]
    pub fn new(part: &'a mut [f32]) -> Self {
        let (values, [max_score, total_weight, ..]) =
            part.split_last_chunk_mut::<LANES>().expect("it is a part");
        Self { values, max_score, total_weight }
    }

    #[inline(always)]
    pub fn clear(self) {
        self.values.fill(0.0);
        (*self.max_score, *self.total_weight) = (f32::NEG_INFINITY, 0.0);
    }

    /// Rescales the sums to a new maximum score, which must not be lower than the old one.
    #[inline(always)]
    pub fn rescale<S: Simd>(&mut self, s: S, max_score: f32) {
        let rescale = exp(s, s.splat(*self.max_score - max_score));
        for values in self.values.as_chunks_mut().0 {
            s.store(s.mul(s.load(values), rescale), values);
        }
        (*self.max_score, *self.total_weight) = (max_score, *self.total_weight * s.max_lane(rescale));
    }
}

/// Merges a `later` partial result of one query into its running `total`.
pub struct Merge<'a> {
    pub total: &'a mut [f32],
    pub later: &'a [f32],
}

impl Kernel for Merge<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let (values, &[max_score, total_weight, ..]) =
            self.later.split_last_chunk::<LANES>().expect("it is a part");
        if total_weight == 0.0 {
            return;
        }
        let mut total = Partial::new(self.total);
        if max_score > *total.max_score {
            total.rescale(s, max_score);
        }
        let rescale = exp(s, s.splat(max_score - *total.max_score));
        for (sums, values) in total.values.as_chunks_mut().0.iter_mut().zip(values.as_chunks().0) {
            s.store(s.fma(s.load(values), rescale, s.load(sums)), sums);
        }
        *total.total_weight += total_weight * s.max_lane(rescale);
    }
}

/// Divides a query's total by its weight, undoes any rotation, and applies the gates.
pub struct Finalize<'a> {
    pub total: &'a mut [f32],
    /// The rotation with which the values were stored.
    pub rotation: Option<&'a Rotation>,
    pub gates: Option<&'a [f32]>,
    pub out: &'a mut [f32],
}

impl Kernel for Finalize<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Partial { values, total_weight, .. } = Partial::new(self.total);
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
