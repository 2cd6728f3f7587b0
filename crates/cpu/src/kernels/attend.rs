//! Attention of a few queries over one head of one page.
//!
//! The softmax is online, carried from page to page. Pages start at absolute positions, so a query's result does not
//! depend on how the tokens were batched.

use std::array::from_fn;
use std::ops::Range;

use shohin_backend::PAGE_TOKENS;

use super::math::exp;
use super::merge::{Partial, partial_len};
use super::panel_dots::{KvMatrix, PanelDots};
use crate::memory::Aligned;
use crate::simd::{Kernel, LANES, Simd};

/// The queries that share each load of a key or value.
pub const TILE_QUERIES: usize = 4;

pub struct Attend<'a> {
    /// From one to [`TILE_QUERIES`] queries, side by side.
    pub queries: &'a [f32],
    /// Each query's [partial result](partial_len), which is updated.
    pub parts: &'a mut [f32],
    /// The page slots that each query sees. No range is empty, and their ends are in rising order.
    pub seen: &'a [Range<usize>],
    /// The keys and the values.
    pub head: [KvMatrix<'a>; 2],
    /// The next page's keys, to prefetch.
    pub next: *const u8,
}

impl Kernel for Attend<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        match self.seen.len() {
            1 => self.run_with::<S, 1>(s),
            2 => self.run_with::<S, 2>(s),
            3 => self.run_with::<S, 3>(s),
            _ => self.run_with::<S, TILE_QUERIES>(s),
        }
    }
}

impl Attend<'_> {
    #[inline(always)]
    fn run_with<S: Simd, const N: usize>(self, s: S) {
        let Self { queries, parts, seen, head: [keys, values], next } = self;
        let (head_size, visible): (_, [_; N]) = (queries.len() / N, from_fn(|n| seen[n].end));
        let mut scores = Aligned([[0.0; PAGE_TOKENS]; N]);
        s.enter(PanelDots::<N> {
            matrix: keys,
            next: values.bytes.as_ptr(),
            factors: from_fn(|n| &queries[n * head_size..][..head_size]),
            terms: [head_size; N],
            lanes: visible[N - 1],
            sums: scores.0.each_mut().map(|scores| &mut scores[..]),
        });

        let mut parts = parts.chunks_exact_mut(partial_len(head_size));
        let mut parts: [_; N] = from_fn(|_| Partial::new(parts.next().expect("each query has a part")));
        for n in 0..N {
            online_softmax(s, &mut parts[n], &mut scores.0[n], &seen[n]);
        }
        s.enter(PanelDots::<N> {
            matrix: values,
            next,
            factors: scores.0.each_ref().map(|weights| &weights[..]),
            terms: visible,
            lanes: head_size,
            sums: parts.map(|part| part.values),
        });
    }
}

/// Turns the visible scores into softmax weights, and rescales `part` if they raise its maximum.
#[inline(always)]
fn online_softmax<S: Simd>(
    s: S,
    part: &mut Partial<'_>,
    scores: &mut [f32; PAGE_TOKENS],
    seen: &Range<usize>,
) {
    let scores = &mut scores[..seen.end.next_multiple_of(LANES)];
    scores[..seen.start].fill(f32::NEG_INFINITY);
    scores[seen.end..].fill(f32::NEG_INFINITY);
    let scores = scores.as_chunks_mut().0;
    let scale = s.splat(1.0 / (part.values.len() as f32).sqrt());

    let mut top = s.splat(*part.max_score);
    for scores in &*scores {
        top = s.max(top, s.mul(s.load(scores), scale));
    }
    let top = s.max_lane(top);
    if top > *part.max_score {
        part.rescale(s, top);
    }
    let mut total = s.splat(0.0);
    for scores in scores {
        let weights = exp(s, s.sub(s.mul(s.load(scores), scale), s.splat(top)));
        s.store(weights, scores);
        total = s.add(total, weights);
    }
    *part.total_weight += s.sum_lanes(total);
}
