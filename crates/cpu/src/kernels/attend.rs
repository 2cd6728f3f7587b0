//! Attention over one head's pages.
//!
//! A head's part of a page is its keys and then its values, as f16. Keys lie in blocks of 16 tokens,
//! dimension by dimension, so each key owns a lane; values lie token by token, so each dimension
//! does. Both products are then sums down the lanes. The softmax is carried from page to page, and
//! pages start at absolute positions, so a query's result depends on nothing but its position.

use std::array::from_fn;
use std::ops::Range;

use shohin_backend::PAGE_TOKENS;

use super::float_dots::float_dots;
use super::math::{exp, times_sigmoid};
use crate::layout::Layout;
use crate::simd::{Kernel, LANES, Simd};

const F16: usize = Layout::F16 as usize;
const F16_MAX: f32 = 65504.0;

/// The `u16`s in one head's part of a page.
pub const fn head_len(head_size: usize) -> usize {
    2 * PAGE_TOKENS * head_size
}

/// Writes one token's key and value into a head's part of a page.
pub struct Store<'a> {
    pub key: &'a [f32],
    pub value: &'a [f32],
    pub slot: usize,
    pub head: &'a mut [u16],
}

impl Kernel for Store<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let head_size = self.key.len();
        let (keys, values) = self.head.split_at_mut(PAGE_TOKENS * head_size);
        let keys = keys[self.slot / LANES * LANES * head_size..].as_chunks_mut::<LANES>().0;
        for (key, dimensions) in self.key.as_chunks().0.iter().zip(keys.chunks_exact_mut(LANES)) {
            let mut narrowed = [0; LANES];
            store_saturating(s, key, &mut narrowed);
            for (dimension, bits) in dimensions.iter_mut().zip(narrowed) {
                dimension[self.slot % LANES] = bits;
            }
        }
        for (value, out) in
            self.value.as_chunks().0.iter().zip(values[self.slot * head_size..].as_chunks_mut().0)
        {
            store_saturating(s, value, out);
        }
    }
}

#[inline(always)]
fn store_saturating<S: Simd>(s: S, values: &[f32; LANES], out: &mut [u16; LANES]) {
    s.store_f16(s.min(s.splat(F16_MAX), s.max(s.splat(-F16_MAX), s.load(values))), out);
}

/// One query head on its way through the pages.
#[derive(Default)]
pub struct Query<'a> {
    vector: &'a [f32],
    /// The positions that it sees.
    keys: Range<usize>,
    /// The values so far, weighted by `exp(score - top_score)`.
    out: &'a mut [f32],
    top_score: f32,
    total_weight: f32,
}

impl<'a> Query<'a> {
    pub fn new(vector: &'a [f32], keys: Range<usize>, out: &'a mut [f32]) -> Self {
        assert!(vector.len() == out.len() && vector.len().is_multiple_of(LANES));
        out.fill(0.0);
        Self { vector, keys, out, top_score: f32::NEG_INFINITY, total_weight: 0.0 }
    }
}

/// Completes a query's output, after the last page that it sees.
pub struct Conclude<'a, 'q> {
    pub query: &'a mut Query<'q>,
    pub gates: Option<&'a [f32]>,
}

impl Kernel for Conclude<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let scale = s.splat(1.0 / self.query.total_weight);
        for (index, values) in self.query.out.as_chunks_mut().0.iter_mut().enumerate() {
            let mut result = s.mul(s.load(values), scale);
            if let Some(gates) = self.gates {
                result = times_sigmoid(s, result, s.load(&gates.as_chunks().0[index]));
            }
            s.store(result, values);
        }
    }
}

/// Takes queries, in the order of their positions, through one head's part of one page.
pub struct Attend<'a, 'q> {
    pub queries: &'a mut [Query<'q>],
    pub head: &'a [u16],
    pub page_start: usize,
}

impl Kernel for Attend<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { queries, head, page_start } = self;
        let earlier = queries.partition_point(|query| query.keys.end <= page_start);
        let later = queries.partition_point(|query| query.keys.start < page_start + PAGE_TOKENS);
        for queries in queries[earlier..later].chunks_mut(4) {
            match queries.len() {
                1 => s.enter(Tile::<1> { queries, head, page_start }),
                2 => s.enter(Tile::<2> { queries, head, page_start }),
                3 => s.enter(Tile::<3> { queries, head, page_start }),
                _ => s.enter(Tile::<4> { queries, head, page_start }),
            }
        }
    }
}

/// `N` queries that share each load of a key or value.
struct Tile<'a, 'q, const N: usize> {
    queries: &'a mut [Query<'q>],
    head: &'a [u16],
    page_start: usize,
}

impl<const N: usize> Kernel for Tile<'_, '_, N> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        if S::ROOMY {
            self.run_with::<S, 4>(s);
        } else if N <= 2 {
            self.run_with::<S, 2>(s);
        } else {
            self.run_with::<S, 1>(s);
        }
    }
}

impl<const N: usize> Tile<'_, '_, N> {
    /// Works on `R` vectors of keys or dimensions at a time.
    #[inline(always)]
    fn run_with<S: Simd, const R: usize>(mut self, s: S) {
        let head_size = self.head.len() / head_len(1);
        assert!(self.queries.len() == N && self.queries.iter().all(|query| query.vector.len() == head_size));
        let visible: [usize; N] = from_fn(|n| PAGE_TOKENS.min(self.queries[n].keys.end - self.page_start));

        let mut weights = self.scores::<S, R>(s, head_size, visible[N - 1]);
        let mut fades = [0.0; N];
        for n in 0..N {
            weights[n][..self.queries[n].keys.start.saturating_sub(self.page_start)].fill(f32::NEG_INFINITY);
            fades[n] = soften(s, &mut self.queries[n], &mut weights[n], visible[n]);
        }
        let vectors = head_size / LANES;
        for first in (0..vectors / R * R).step_by(R) {
            self.add_values::<S, R>(s, first, &weights, visible, fades);
        }
        for first in vectors / R * R..vectors {
            self.add_values::<S, 1>(s, first, &weights, visible, fades);
        }
    }

    /// The scaled scores of at least the first `count` keys.
    #[inline(always)]
    fn scores<S: Simd, const R: usize>(
        &self,
        s: S,
        head_size: usize,
        count: usize,
    ) -> [[f32; PAGE_TOKENS]; N] {
        let scale = s.splat(1.0 / (head_size as f32).sqrt());
        let queries = from_fn(|n| self.queries[n].vector.as_ptr());
        let mut scores = [[0.0; PAGE_TOKENS]; N];
        for first in (0..count.div_ceil(LANES)).step_by(R) {
            let blocks = from_fn(|r| {
                self.head[(first + r) * LANES * head_size..][..LANES * head_size].as_ptr().cast()
            });
            let mut totals = [[s.splat(0.0); R]; N];
            // SAFETY: each block has a vector, and each query a factor, for every dimension.
            unsafe { float_dots::<S, F16, R, N>(s, &mut totals, blocks, 2 * LANES, queries, 0..head_size) };
            for n in 0..N {
                for r in 0..R {
                    s.store(s.mul(totals[n][r], scale), &mut scores[n].as_chunks_mut().0[first + r]);
                }
            }
        }
        scores
    }

    /// Fades vectors `first..first + R` of each output, and adds this page's weighted values to them.
    #[inline(always)]
    fn add_values<S: Simd, const R: usize>(
        &mut self,
        s: S,
        first: usize,
        weights: &[[f32; PAGE_TOKENS]; N],
        visible: [usize; N],
        fades: [f32; N],
    ) {
        let values = &self.head[self.head.len() / 2..];
        let stride = size_of_val(values) / PAGE_TOKENS;
        let vectors = from_fn(|r| values[(first + r) * LANES..].as_ptr().cast());
        let weights: [_; N] = from_fn(|n| weights[n].as_ptr());
        let mut totals = [[s.splat(0.0); R]; N];
        for n in 0..N {
            for r in 0..R {
                totals[n][r] =
                    s.mul(s.load(&self.queries[n].out.as_chunks().0[first + r]), s.splat(fades[n]));
            }
        }
        // SAFETY: no query sees more than the page's tokens, each of which has a weight and a value.
        // The value is as long as the outputs, which were just indexed.
        unsafe {
            float_dots::<S, F16, R, N>(s, &mut totals, vectors, stride, weights, 0..visible[0]);
            // Keys that only the later queries see are skipped by the others, not weighted by zero.
            for n in 1..N {
                let own = std::array::from_mut(&mut totals[n]);
                float_dots::<S, F16, R, 1>(s, own, vectors, stride, [weights[n]], visible[0]..visible[n]);
            }
        }
        for n in 0..N {
            for r in 0..R {
                s.store(totals[n][r], &mut self.queries[n].out.as_chunks_mut().0[first + r]);
            }
        }
    }
}

/// Turns the first `visible` scores into weights, and returns the factor by which the weights of
/// earlier pages fade under the new top score.
#[inline(always)]
fn soften<S: Simd>(s: S, query: &mut Query<'_>, scores: &mut [f32; PAGE_TOKENS], visible: usize) -> f32 {
    let scores = &mut scores[..visible.next_multiple_of(LANES)];
    scores[visible..].fill(f32::NEG_INFINITY);
    let scores = scores.as_chunks_mut().0;

    let mut top = s.splat(query.top_score);
    for scores in &*scores {
        top = s.max(top, s.load(scores));
    }
    let top = s.max_lane(top);
    let mut total = s.splat(0.0);
    for scores in scores {
        let weights = exp(s, s.sub(s.load(scores), s.splat(top)));
        s.store(weights, scores);
        total = s.add(total, weights);
    }
    let fade = s.max_lane(exp(s, s.splat(query.top_score - top)));
    query.total_weight = query.total_weight * fade + s.sum_lanes(total);
    query.top_score = top;
    fade
}
