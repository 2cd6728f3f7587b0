//! The signed Walsh-Hadamard transform, into the basis of rotated weights and back.

use std::sync::Arc;

use super::prefetch;
use crate::simd::{Kernel, LANES, Simd};

/// A signed Hadamard rotation. Clones compare equal, so the matrices that hold them share one rotated input.
#[derive(Clone)]
pub struct Rotation {
    block: usize,
    /// Each sign divided by the square root of the block size, padded with zeros to whole vectors.
    factors: Arc<[f32]>,
}

impl Rotation {
    pub(crate) fn new(block: usize, signs: &[f32]) -> Self {
        assert!(block.is_power_of_two() && signs.len().is_multiple_of(block));
        let mut factors: Vec<_> = signs.iter().map(|sign| sign / (block as f32).sqrt()).collect();
        factors.resize(signs.len().next_multiple_of(LANES), 0.0);
        Self { block, factors: factors.into() }
    }

    /// A rotation whose signs are all +1, which is its own inverse.
    pub(crate) fn unsigned(size: usize) -> Self {
        Self::new(size, &vec![1.0; size])
    }
}

impl PartialEq for Rotation {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.factors, &other.factors)
    }
}

/// Transforms a padded row in place: `H(factors * x)`, or with `inverse`, `factors * H(x)`.
pub struct Hadamard<'a> {
    pub values: &'a mut [f32],
    pub rotation: &'a Rotation,
    pub inverse: bool,
}

impl Kernel for Hadamard<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Rotation { block, ref factors } = *self.rotation;
        let vectors = self.values[..factors.len()].as_chunks_mut().0;
        prefetch(s, &**factors);
        let run = block.div_ceil(LANES);
        for (vectors, factors) in vectors.chunks_exact_mut(run).zip(factors.as_chunks().0.chunks_exact(run)) {
            for (values, factors) in vectors.iter_mut().zip(factors) {
                let mut x =
                    if self.inverse { s.load(values) } else { s.mul(s.load(values), s.load(factors)) };
                x = within_lanes::<S, 1>(s, x, block);
                x = within_lanes::<S, 2>(s, x, block);
                x = within_lanes::<S, 4>(s, x, block);
                s.store(within_lanes::<S, 8>(s, x, block), values);
            }
            across_vectors(s, vectors);
            if self.inverse {
                for (values, factors) in vectors.iter_mut().zip(factors) {
                    s.store(s.mul(s.load(values), s.load(factors)), values);
                }
            }
        }
    }
}

/// Each pair `(a, b)` of lanes `APART` apart becomes `(a + b, a - b)`, if a block holds both.
#[inline(always)]
fn within_lanes<S: Simd, const APART: usize>(s: S, x: S::Floats, block: usize) -> S::Floats {
    let signs = const {
        let mut signs = [1.0; LANES];
        let mut lane = 0;
        while lane < LANES {
            signs[lane] = if lane & APART == 0 { 1.0 } else { -1.0 };
            lane += 1;
        }
        signs
    };
    if APART < block { s.fma(x, s.load(&signs), s.exchange(x, APART)) } else { x }
}

/// The butterflies between vectors 1, 2, 4… apart, two stages to a pass.
#[inline(always)]
fn across_vectors<S: Simd>(s: S, vectors: &mut [[f32; LANES]]) {
    let mut apart = 1;
    while 4 * apart <= vectors.len() {
        for run in vectors.chunks_exact_mut(4 * apart) {
            let (low, high) = run.split_at_mut(2 * apart);
            let (a, b) = low.split_at_mut(apart);
            let (c, d) = high.split_at_mut(apart);
            for ((a, b), (c, d)) in a.iter_mut().zip(b).zip(c.iter_mut().zip(d)) {
                let first = butterfly(s, s.load(a), s.load(b));
                let second = butterfly(s, s.load(c), s.load(d));
                let (sums, differences) = (butterfly(s, first.0, second.0), butterfly(s, first.1, second.1));
                s.store(sums.0, a);
                s.store(differences.0, b);
                s.store(sums.1, c);
                s.store(differences.1, d);
            }
        }
        apart *= 4;
    }
    let (low, high) = vectors.split_at_mut(apart);
    for (a, b) in low.iter_mut().zip(high) {
        let (sum, difference) = butterfly(s, s.load(a), s.load(b));
        s.store(sum, a);
        s.store(difference, b);
    }
}

#[inline(always)]
fn butterfly<S: Simd>(s: S, a: S::Floats, b: S::Floats) -> (S::Floats, S::Floats) {
    (s.add(a, b), s.sub(a, b))
}
