//! The delta rule of Gated DeltaNet: advances one value head's state matrix over some tokens.
//!
//! The matrix lies in strips of 16 values, key by key, so each value owns a lane and both of its products
//! are sums down the lanes. Strips do not affect one another, so a few go through all the tokens while
//! they are in the first-level cache.

use std::array::from_fn;

use shohin_backend::{Norm, RecurrenceShape};
use shohin_tiles::Layout;

use super::ROWS_AHEAD;
use super::float_dots::float_dots;
use super::math::{dot, silu};
use super::norm::RmsNorm;
use crate::buffer::{Buffer, SharedRows};
use crate::simd::{Kernel, LANES, Simd};

const F32: usize = Layout::F32 as usize;
pub const STRIPS_AT_ONCE: usize = 2;

/// A scratch copy of some strips, so that a tentative segment leaves the real state unchanged.
#[repr(align(64))]
pub struct StateCopy([f32; STRIPS_AT_ONCE * LANES * RecurrenceShape::MAX_HEAD_SIZE]);

impl Default for StateCopy {
    fn default() -> Self {
        Self([0.0; _])
    }
}

/// One token's decay and write strength for one head.
#[derive(Clone, Copy, Default)]
pub struct Gates {
    decay: f32,
    strength: f32,
}

impl Gates {
    pub fn new(rate: f32, biased_alpha: f32, beta: f32) -> Self {
        let softplus =
            if biased_alpha > 20.0 { biased_alpha } else { libm::log1pf(libm::expf(biased_alpha)) };
        Self { decay: libm::expf(rate * softplus), strength: 1.0 / (1.0 + libm::expf(-beta)) }
    }
}

/// Where a head's outputs go.
#[derive(Clone, Copy)]
pub struct HeadOutput<'a> {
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
    pub gates: &'a [Gates],
}

pub struct Delta<'a> {
    head: Head<'a>,
    first_strip: usize,
    strips: &'a mut [f32],
    copy: Option<&'a mut StateCopy>,
    output: Option<HeadOutput<'a>>,
}

impl<'a> Delta<'a> {
    /// `strips` are up to [`STRIPS_AT_ONCE`] of the head's matrix, from `first_strip` on. With a `copy` to work in, they are left unchanged.
    ///
    /// # Safety
    /// Nothing else may use these strips' part of the output until the kernel has run.
    pub unsafe fn new(
        head: Head<'a>,
        first_strip: usize,
        strips: &'a mut [f32],
        copy: Option<&'a mut StateCopy>,
        output: Option<HeadOutput<'a>>,
    ) -> Self {
        assert!(strips.len().is_multiple_of(LANES * head.size) && head.size.is_multiple_of(LANES));
        Self { head, first_strip, strips, copy, output }
    }
}

impl Kernel for Delta<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { head, first_strip, strips: stored, copy, output } = self;
        if head.gates.is_empty() {
            return;
        }
        let strips = match copy {
            Some(StateCopy(copy)) => {
                copy[..stored.len()].copy_from_slice(stored);
                &mut copy[..stored.len()]
            }
            None => stored,
        };
        if strips.len() == LANES * head.size {
            advance::<S, 1>(s, &head, strips, first_strip, output);
        } else {
            advance::<S, STRIPS_AT_ONCE>(s, &head, strips, first_strip, output);
        }
    }
}

/// Takes `R` strips, from number `first` on, through every token. The new matrix times the query is
/// `decay * M·q + (k·q) * delta`, so a token needs only the old one's products with its key and its query. The pass that
/// updates the matrix for one token computes those for the next.
#[inline(always)]
fn advance<S: Simd, const R: usize>(
    s: S,
    head: &Head<'_>,
    strips: &mut [f32],
    first: usize,
    output: Option<HeadOutput<'_>>,
) {
    let size = head.size;
    let strips = strips.as_chunks_mut::<LANES>().0;
    assert_eq!(strips.len(), R * size);
    let mut products = [[s.splat(0.0); R]; 2];
    let vectors = from_fn(|r| strips[r * size..].as_ptr().cast());
    let factors = [head.keys[..size].as_ptr(), head.queries[..size].as_ptr()];
    let next_strips = size_of_val(strips) as isize;
    // SAFETY: each strip has a vector, and the key and the query a factor, for every dimension.
    unsafe { float_dots::<S, F32, R, 2>(s, &mut products, vectors, Some(next_strips), factors, 0..size) };

    for (token, gates) in head.gates.iter().enumerate() {
        let [query, key, value] =
            [head.queries, head.keys, head.values].map(|all| &all[token * size..][..size]);
        let decay = s.splat(gates.decay);
        let mut deltas = products[0];
        for r in 0..R {
            let missing = s.sub(s.load(&value.as_chunks().0[first + r]), s.mul(decay, products[0][r]));
            deltas[r] = s.mul(s.splat(gates.strength), missing);
        }
        if let Some(HeadOutput { out, first_row, column }) = output {
            let key_dot_query = s.splat(dot(s, key, query));
            for r in 0..R {
                let column = column + (first + r) * LANES;
                s.prefetch(out.address(first_row + token + ROWS_AHEAD, column));
                // SAFETY: the caller of `Delta::new` guaranteed exclusive use of this part.
                let out = unsafe { out.part(first_row + token, column, LANES) };
                s.store(
                    s.fma(key_dot_query, deltas[r], s.mul(decay, products[1][r])),
                    &mut out.as_chunks_mut().0[0],
                );
            }
        }

        // The last token's products are not used.
        let next = (token + 1).min(head.gates.len() - 1);
        let next_factors = [head.keys, head.queries].map(|all| &all[next * size..][..size]);
        products = [[s.splat(0.0); R]; 2];
        for i in 0..size {
            for r in 0..R {
                let stored = &mut strips[r * size + i];
                let updated = s.fma(s.splat(key[i]), deltas[r], s.mul(decay, s.load(stored)));
                s.store(updated, stored);
                for n in 0..2 {
                    products[n][r] = s.fma(updated, s.splat(next_factors[n][i]), products[n][r]);
                }
            }
        }
    }
}

/// Normalises one head's output for one token in place, and multiplies it by the SiLU of its gates.
pub struct GatedNorm<'a> {
    pub values: &'a mut [f32],
    pub norm: &'a Norm<Buffer>,
    pub gates: &'a [f32],
}

impl Kernel for GatedNorm<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { values, norm, gates } = self;
        let width = values.len();
        RmsNorm { values, weight: norm.weight.row(0), width, epsilon: norm.epsilon }.run(s);
        for (values, gates) in values.as_chunks_mut().0.iter_mut().zip(gates.as_chunks().0) {
            s.store(s.mul(s.load(values), silu(s, s.load(gates))), values);
        }
    }
}
