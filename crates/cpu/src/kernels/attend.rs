//! Some queries through one head of one page.
//!
//! The softmax is carried from page to page, and pages start at absolute positions, so a query's result depends
//! on nothing but its position.

use std::array::from_fn;
use std::ops::Range;

use shohin_backend::PAGE_TOKENS;

use super::math::exp;
use super::merge::{Part, part_len};
use super::panel_dots::{Half, PanelDots};
use crate::simd::{Kernel, LANES, Simd};

/// The queries that share each load of a key or value.
pub const TILE_QUERIES: usize = 4;

pub struct Attend<'a> {
    /// One to [`TILE_QUERIES`] of them.
    pub queries: &'a [f32],
    /// A [part](part_len) for each, to add to.
    pub parts: &'a mut [f32],
    /// The slots that each sees. None is empty, and their ends rise.
    pub seen: &'a [Range<usize>],
    /// The keys and the values.
    pub head: [Half<'a>; 2],
    /// The keys that will be read next.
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
            half: keys,
            next: values.bytes.as_ptr(),
            factors: from_fn(|n| &queries[n * head_size..][..head_size]),
            terms: [head_size; N],
            lanes: visible[N - 1],
            sums: scores.0.each_mut().map(|scores| &mut scores[..]),
        });

        let mut parts = parts.chunks_exact_mut(part_len(head_size));
        let mut parts: [_; N] = from_fn(|_| Part::new(parts.next().expect("each query has a part")));
        for n in 0..N {
            soften(s, &mut parts[n], &mut scores.0[n], &seen[n]);
        }
        s.enter(PanelDots::<N> {
            half: values,
            next,
            factors: scores.0.each_ref().map(|weights| &weights[..]),
            terms: visible,
            lanes: head_size,
            sums: parts.map(|part| part.values),
        });
    }
}

#[repr(align(64))]
struct Aligned<T>(T);

/// Turns the scores that are `seen` into weights, and readies `part` for the values that they weigh.
#[inline(always)]
fn soften<S: Simd>(s: S, part: &mut Part<'_>, scores: &mut [f32; PAGE_TOKENS], seen: &Range<usize>) {
    let scores = &mut scores[..seen.end.next_multiple_of(LANES)];
    scores[..seen.start].fill(f32::NEG_INFINITY);
    scores[seen.end..].fill(f32::NEG_INFINITY);
    let (scores, scale) = (scores.as_chunks_mut().0, s.splat(1.0 / (part.values.len() as f32).sqrt()));

    let mut top = s.splat(*part.top_score);
    for scores in &*scores {
        top = s.max(top, s.mul(s.load(scores), scale));
    }
    let top = s.max_lane(top);
    if top > *part.top_score {
        part.fade(s, top);
    }
    let mut total = s.splat(0.0);
    for scores in scores {
        let weights = exp(s, s.sub(s.mul(s.load(scores), scale), s.splat(top)));
        s.store(weights, scores);
        total = s.add(total, weights);
    }
    *part.total_weight += s.sum_lanes(total);
}
