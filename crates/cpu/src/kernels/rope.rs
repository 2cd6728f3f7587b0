//! Rotary position embedding.

use shohin_backend::RotaryPairs;

use crate::simd::{Kernel, Simd};

/// Rotates the pairs of each head in `values`. `cos_sin` holds the cosines and then the sines.
pub struct Rope<'a> {
    pub values: &'a mut [f32],
    pub head_size: usize,
    pub pairs: RotaryPairs,
    pub cos_sin: &'a [f32],
}

impl Kernel for Rope<'_> {
    type Output = ();

    /// Plain loops will do: they have no sums to reorder, so the compiler may vectorise them freely.
    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let (cosines, sines) = self.cos_sin.split_at(self.cos_sin.len() / 2);
        for head in self.values.chunks_exact_mut(self.head_size) {
            let cos_sin = cosines.iter().zip(sines);
            match self.pairs {
                RotaryPairs::Adjacent => {
                    for ([a, b], (cos, sin)) in head.as_chunks_mut().0.iter_mut().zip(cos_sin) {
                        rotate_pair(a, b, *cos, *sin);
                    }
                }
                RotaryPairs::Halves => {
                    let (first, second) = head.split_at_mut(cosines.len());
                    for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(cos_sin) {
                        rotate_pair(a, b, *cos, *sin);
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn rotate_pair(a: &mut f32, b: &mut f32, cos: f32, sin: f32) {
    (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
}
