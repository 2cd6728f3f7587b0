//! The RMS norm and the layer norm.

use shohin_backend::Activation;

use super::add::Add;
use super::math::dot;
use super::prefetch;
use crate::simd::{Kernel, Simd};

/// Normalises each run of `weight.len()` values, in place. Only the first `width` of a run count
/// towards the mean: the rest are padding, and zero.
pub struct RmsNorm<'a> {
    pub values: &'a mut [f32],
    pub weight: &'a [f32],
    pub width: usize,
    pub epsilon: f32,
}

impl Kernel for RmsNorm<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        prefetch(s, self.weight);
        for run in self.values.chunks_exact_mut(self.weight.len()) {
            let mean = dot(s, run, run) / self.width as f32;
            // On overflow the scale would be zero and hide the fault, so give NaN instead.
            let scale = s.splat(if mean.is_finite() { 1.0 / (mean + self.epsilon).sqrt() } else { f32::NAN });
            for (values, weight) in run.as_chunks_mut().0.iter_mut().zip(self.weight.as_chunks().0) {
                s.store(s.mul(s.mul(s.load(values), scale), s.load(weight)), values);
            }
        }
    }
}

/// A layer norm is the RMS norm of a row whose mean has been taken off, plus a bias. The slices have no padding.
pub struct LayerNorm<'a> {
    pub input: &'a [f32],
    pub weight: &'a [f32],
    pub bias: &'a [f32],
    pub epsilon: f32,
    pub out: &'a mut [f32],
}

impl Kernel for LayerNorm<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { input, weight, bias, epsilon, out } = self;
        let mut total = s.splat(0.0);
        for values in input.as_chunks().0 {
            total = s.add(total, s.load(values));
        }
        let mean = s.splat(s.sum_lanes(total) / input.len() as f32);
        for (values, out) in input.as_chunks().0.iter().zip(out.as_chunks_mut().0) {
            s.store(s.sub(s.load(values), mean), out);
        }
        RmsNorm { values: out, weight, width: input.len(), epsilon }.run(s);
        Add { values: out, addend: bias, activation: Activation::Identity }.run(s);
    }
}
