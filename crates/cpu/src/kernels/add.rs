//! Adds a bias or another row, and applies an activation.

use shohin_backend::Activation;

use super::math::{gelu, gelu_tanh};
use crate::simd::{Kernel, Simd};

/// `values = activation(values + addend)`. Every activation leaves the zeros of padding as zeros.
pub struct Add<'a> {
    pub values: &'a mut [f32],
    pub addend: &'a [f32],
    pub activation: Activation,
}

impl Kernel for Add<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        for (values, addend) in self.values.as_chunks_mut().0.iter_mut().zip(self.addend.as_chunks().0) {
            let sum = s.add(s.load(values), s.load(addend));
            let result = match self.activation {
                Activation::Identity => sum,
                Activation::Gelu => gelu(s, sum),
                Activation::GeluTanh => gelu_tanh(s, sum),
            };
            s.store(result, values);
        }
    }
}
