//! The delta rule of Gated DeltaNet: advances one value head's state matrix over some tokens.
//!
//! The matrix lies in strips of 16 values, key by key, so each value owns a lane and both of its products
//! are sums down the lanes. Strips do not affect one another, so a few go through all the tokens while
//! they are in the first-level cache.

use std::array::from_fn;

use shohin_backend::{Norm, RecurrenceShape};
use shohin_tiles::Layout;

use super::PREFETCH_BYTES;
use super::float_dots::float_dots;
use super::math::{dot, silu};
use super::norm::RmsNorm;
use crate::buffer::{Buffer, SharedRows};
use crate::simd::{Kernel, LANES, Simd};

const F32: usize = Layout::F32 as usize;
const STRIPS_AT_ONCE: usize = 2;

/// A scratch copy of some strips, so that a tentative segment leaves the real state unchanged.
#[repr(align(64))]
pub struct StateCopy([f32; STRIPS_AT_ONCE * LANES * RecurrenceShape::MAX_HEAD_SIZE]);

impl Default for StateCopy {
    fn default() -> Self {
        Self([0.0; _])
    }
}

/// One token's decay, write strength and `k·q` for one head.
#[derive(Clone, Copy, Default)]
pub struct Gates {
    decay: f32,
    strength: f32,
    key_dot_query: f32,
}

impl Gates {
    pub fn new(rate: f32, biased_alpha: f32, beta: f32) -> Self {
        let softplus =
            if biased_alpha > 20.0 { biased_alpha } else { libm::log1pf(libm::expf(biased_alpha)) };
        Self {
            decay: libm::expf(rate * softplus),
            strength: 1.0 / (1.0 + libm::expf(-beta)),
            key_dot_query: 0.0,
        }
    }
}

/// Where a head's outputs go.
#[derive(Clone, Copy)]
pub struct HeadOutput<'a> {
    pub norm: &'a Norm<Buffer>,
    pub gates: &'a Buffer,
    pub gate_column: usize,
    pub out: SharedRows<'a>,
    pub first_row: usize,
    pub column: usize,
}

/// A head, and for each token its query, key, value and gates.
pub struct Head<'a> {
    pub size: usize,
    pub queries: &'a [f32],
    pub keys: &'a [f32],
    pub values: &'a [f32],
    pub gates: &'a mut [Gates],
}

pub struct Delta<'a> {
    head: Head<'a>,
    matrix: &'a mut [f32],
    copy: Option<&'a mut StateCopy>,
    output: Option<HeadOutput<'a>>,
}

impl<'a> Delta<'a> {
    /// With a `copy` to work in, the matrix is left unchanged.
    ///
    /// # Safety
    /// Nothing else may use this head's part of the output until the kernel has run.
    pub unsafe fn new(
        head: Head<'a>,
        matrix: &'a mut [f32],
        copy: Option<&'a mut StateCopy>,
        output: Option<HeadOutput<'a>>,
    ) -> Self {
        assert!(matrix.len() == head.size * head.size && head.size.is_multiple_of(LANES));
        Self { head, matrix, copy, output }
    }
}

impl Kernel for Delta<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { head, matrix, mut copy, output } = self;
        let size = head.size;
        for (token, gates) in head.gates.iter_mut().enumerate() {
            gates.key_dot_query =
                dot(s, &head.keys[token * size..][..size], &head.queries[token * size..][..size]);
        }
        for (index, stored) in matrix.chunks_mut(STRIPS_AT_ONCE * LANES * size).enumerate() {
            let strips = match &mut copy {
                Some(StateCopy(copy)) => {
                    copy[..stored.len()].copy_from_slice(stored);
                    &mut copy[..stored.len()]
                }
                None => stored,
            };
            if strips.len() == LANES * size {
                advance::<S, 1>(s, &head, strips, index * STRIPS_AT_ONCE, output);
            } else {
                advance::<S, STRIPS_AT_ONCE>(s, &head, strips, index * STRIPS_AT_ONCE, output);
            }
        }
        let Some(HeadOutput { norm, gates, gate_column, out, first_row, column }) = output else { return };
        for row in first_row..first_row + head.gates.len() {
            // SAFETY: the caller of `new` guaranteed exclusive use of this part.
            let values = unsafe { out.part(row, column, size) };
            RmsNorm { values, weight: norm.weight.row(0), width: size, epsilon: norm.epsilon }.run(s);
            for (values, gates) in
                values.as_chunks_mut().0.iter_mut().zip(gates.row(row)[gate_column..].as_chunks().0)
            {
                s.store(s.mul(s.load(values), silu(s, s.load(gates))), values);
            }
        }
    }
}

/// Takes `R` strips, from number `first` on, through every token. The new matrix times the query is
/// `decay * M·q + (k·q) * delta`, so one pass over the old one gives both products.
#[inline(always)]
fn advance<S: Simd, const R: usize>(
    s: S,
    head: &Head<'_>,
    strips: &mut [f32],
    first: usize,
    output: Option<HeadOutput<'_>>,
) {
    let size = head.size;
    assert_eq!(strips.len(), R * LANES * size);
    for (token, gates) in head.gates.iter().enumerate() {
        let [query, key, value] =
            [head.queries, head.keys, head.values].map(|all| &all[token * size..][..size]);
        let vectors = from_fn(|r| strips[r * LANES * size..].as_ptr().cast());
        let mut products = [[s.splat(0.0); R]; 2];
        // SAFETY: each strip has a vector, and the key and the query a factor, for every dimension.
        unsafe {
            float_dots::<S, F32, R, 2>(
                s,
                &mut products,
                vectors,
                PREFETCH_BYTES as isize,
                [key.as_ptr(), query.as_ptr()],
                0..size,
            );
        }
        let decay = s.splat(gates.decay);
        for r in 0..R {
            let missing = s.sub(s.load(&value.as_chunks().0[first + r]), s.mul(decay, products[0][r]));
            let delta = s.mul(s.splat(gates.strength), missing);
            for (stored, &key) in strips[r * LANES * size..].as_chunks_mut().0.iter_mut().zip(key) {
                s.store(s.fma(s.splat(key), delta, s.mul(decay, s.load(stored))), stored);
            }
            if let Some(HeadOutput { out, first_row, column, .. }) = output {
                // SAFETY: the caller of `Delta::new` guaranteed exclusive use of this part.
                let out = unsafe { out.part(first_row + token, column + (first + r) * LANES, LANES) };
                let result = s.fma(s.splat(gates.key_dot_query), delta, s.mul(decay, products[1][r]));
                s.store(result, &mut out.as_chunks_mut().0[0]);
            }
        }
    }
}
