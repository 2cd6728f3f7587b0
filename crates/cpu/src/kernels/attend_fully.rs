//! An encoder's attention: one head of many queries, over all the keys of their sequence.
//!
//! Each query owns a lane, so the softmax never sums across lanes, and a head of any size fills the vectors. Keys are
//! taken in blocks from the start of the sequence, with an online softmax. So a query's result does not depend on which
//! other queries are given with it.

use std::array::from_fn;
use std::ops::Range;

use shohin_backend::{FullAttention, MAX_FULL_HEAD_SIZE};
use shohin_tiles::Layout;

use super::float_dots::float_dots;
use super::math::exp;
use super::prefetch;
use crate::buffer::{Buffer, SharedRows};
use crate::memory::Aligned;
use crate::simd::{Kernel, LANES, Simd};

const F32: usize = Layout::F32 as usize;
const BLOCK_KEYS: usize = 64;
/// The keys, or the channels of the values, that share each load of the queries or of their weights.
const AT_ONCE: usize = 4;

/// One value for each query of a *strip* of 16.
type Lanes = Aligned<[f32; LANES]>;
const ZEROS: Lanes = Aligned([0.0; LANES]);

/// A thread's working memory.
pub struct Scratch {
    /// For each strip, a vector for each channel.
    queries: Vec<Lanes>,
    /// Likewise: the values so far, weighted by `exp(score - max score)`.
    sums: Vec<Lanes>,
    /// For each strip.
    softmaxes: Vec<Softmax>,
    /// The current block's keys, each a row of the head's size.
    keys: Vec<f32>,
    /// Its values, transposed: a row for each channel.
    values: Vec<[f32; BLOCK_KEYS]>,
}

#[derive(Clone, Copy)]
struct Softmax {
    max_score: Lanes,
    total_weight: Lanes,
}

impl Scratch {
    pub fn new(head_size: usize) -> Self {
        assert!(head_size.is_multiple_of(AT_ONCE) && head_size <= MAX_FULL_HEAD_SIZE);
        Self {
            queries: Vec::new(),
            sums: Vec::new(),
            softmaxes: Vec::new(),
            keys: vec![0.0; BLOCK_KEYS * head_size],
            values: vec![[0.0; BLOCK_KEYS]; head_size],
        }
    }

    fn head_size(&self) -> usize {
        self.values.len()
    }

    /// Starts on new queries, which are scaled here so that their scores need not be.
    #[inline(always)]
    fn start(&mut self, queries: &Buffer, rows: Range<usize>, columns: Range<usize>) {
        let (size, strips) = (self.head_size(), rows.len().div_ceil(LANES));
        for vectors in [&mut self.queries, &mut self.sums] {
            vectors.clear();
            vectors.resize(strips * size, ZEROS);
        }
        self.softmaxes.clear();
        self.softmaxes.resize(strips, Softmax { max_score: Aligned([f32::MIN; LANES]), total_weight: ZEROS });
        let scale = 1.0 / (size as f32).sqrt();
        for (index, row) in rows.enumerate() {
            let strip = &mut self.queries[index / LANES * size..];
            for (lanes, value) in strip.iter_mut().zip(&queries.row(row)[columns.clone()]) {
                lanes.0[index % LANES] = value * scale;
            }
        }
    }

    /// Attends to the `count` keys of the current block, with the `R` strips from number `first` on.
    #[inline(always)]
    fn attend_block<S: Simd, const R: usize>(&mut self, s: S, first: usize, count: usize) {
        let mut scores = [[ZEROS; BLOCK_KEYS]; R];
        let mut key = 0;
        // The last few may be stale keys, whose scores are not used.
        let keys = count.next_multiple_of(AT_ONCE);
        while key < keys {
            key += if takes_six::<R>(keys - key) {
                self.score::<S, R, 6>(s, first, key, &mut scores)
            } else {
                self.score::<S, R, AT_ONCE>(s, first, key, &mut scores)
            };
        }

        let mut rescales = [s.splat(0.0); R];
        for r in 0..R {
            rescales[r] = self.softmaxes[first + r].add(s, &mut scores[r][..count]);
        }

        let weights = from_fn(|r| &scores[r][..count]);
        let mut channel = 0;
        while channel < self.head_size() {
            channel += if takes_six::<R>(self.head_size() - channel) {
                self.add_values::<S, R, 6>(s, first, channel, weights, rescales)
            } else {
                self.add_values::<S, R, AT_ONCE>(s, first, channel, weights, rescales)
            };
        }
    }

    /// Scores the `N` keys from number `key` on, and returns `N`.
    #[inline(always)]
    fn score<S: Simd, const R: usize, const N: usize>(
        &self,
        s: S,
        first: usize,
        key: usize,
        scores: &mut [[Lanes; BLOCK_KEYS]; R],
    ) -> usize {
        let size = self.head_size();
        let queries = from_fn(|r| self.queries[(first + r) * size..][..size].as_ptr().cast());
        let keys = from_fn(|n| self.keys[(key + n) * size..][..size].as_ptr());
        let mut totals = [[s.splat(0.0); R]; N];
        // SAFETY: each strip of queries, and each key, has `size` terms.
        unsafe { float_dots::<S, F32, R, N>(s, &mut totals, queries, None, keys, 0..size) };
        for n in 0..N {
            for r in 0..R {
                s.store(totals[n][r], &mut scores[r][key + n].0);
            }
        }
        N
    }

    /// Rescales the sums of the `N` channels from number `channel` on, adds the weighted values to them, and returns `N`.
    #[inline(always)]
    fn add_values<S: Simd, const R: usize, const N: usize>(
        &mut self,
        s: S,
        first: usize,
        channel: usize,
        weights: [&[Lanes]; R],
        rescales: [S::Floats; R],
    ) -> usize {
        let (size, count) = (self.head_size(), weights[0].len());
        let weights = from_fn(|r| weights[r][..count].as_ptr().cast());
        let values = from_fn(|n| self.values[channel + n][..count].as_ptr());
        let mut totals = [[s.splat(0.0); R]; N];
        for n in 0..N {
            for r in 0..R {
                totals[n][r] = s.mul(s.load(&self.sums[(first + r) * size + channel + n].0), rescales[r]);
            }
        }
        // SAFETY: each strip of weights, and each channel of the values, has at least `count` terms.
        unsafe { float_dots::<S, F32, R, N>(s, &mut totals, weights, None, values, 0..count) };
        for n in 0..N {
            for r in 0..R {
                s.store(totals[n][r], &mut self.sums[(first + r) * size + channel + n].0);
            }
        }
        N
    }
}

/// Whether a pass takes six of the `left` keys or channels, rather than four. One strip needs that many sums under way to
/// hide the latency of its multiply-adds. Eight are taken as two fours, so that no pass is left with two.
#[inline(always)]
fn takes_six<const R: usize>(left: usize) -> bool {
    R == 1 && left >= 6 && left != 8
}

impl Softmax {
    /// Turns `scores` into weights, and returns the factor for what was weighted under the previous maximum.
    #[inline(always)]
    fn add<S: Simd>(&mut self, s: S, scores: &mut [Lanes]) -> S::Floats {
        let previous = s.load(&self.max_score.0);
        let mut max_score = previous;
        for scores in &*scores {
            max_score = s.max(max_score, s.load(&scores.0));
        }
        let rescale = exp(s, s.sub(previous, max_score));
        let mut total = s.mul(s.load(&self.total_weight.0), rescale);
        for scores in scores {
            let weights = exp(s, s.sub(s.load(&scores.0), max_score));
            s.store(weights, &mut scores.0);
            total = s.add(total, weights);
        }
        s.store(max_score, &mut self.max_score.0);
        s.store(total, &mut self.total_weight.0);
        rescale
    }
}

pub struct AttendFully<'a> {
    attention: &'a FullAttention<'a, Buffer>,
    head: usize,
    queries: Range<usize>,
    keys: Range<usize>,
    scratch: &'a mut Scratch,
    out: SharedRows<'a>,
}

impl<'a> AttendFully<'a> {
    /// `queries` and `keys` are rows of one sequence.
    ///
    /// # Safety
    /// Nothing else may use this head of the queries' rows of `out` until the kernel has run.
    pub unsafe fn new(
        attention: &'a FullAttention<'a, Buffer>,
        head: usize,
        [queries, keys]: [Range<usize>; 2],
        scratch: &'a mut Scratch,
        out: SharedRows<'a>,
    ) -> Self {
        Self { attention, head, queries, keys, scratch, out }
    }
}

impl Kernel for AttendFully<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { attention, head, queries, keys, scratch, out } = self;
        let size = scratch.head_size();
        let columns = head * size..(head + 1) * size;
        let strips = queries.len().div_ceil(LANES);
        scratch.start(attention.queries, queries.clone(), columns.clone());

        for start in keys.clone().step_by(BLOCK_KEYS) {
            let block = start..keys.end.min(start + BLOCK_KEYS);
            for (index, row) in block.clone().enumerate() {
                scratch.keys[index * size..][..size]
                    .copy_from_slice(&attention.keys.row(row)[columns.clone()]);
                for (channel, &value) in
                    scratch.values.iter_mut().zip(&attention.values.row(row)[columns.clone()])
                {
                    channel[index] = value;
                }
            }
            let mut upcoming = block.end..keys.end.min(block.end + BLOCK_KEYS);
            let mut strip = 0;
            while strip < strips {
                let wide = const { S::HAS_32_VECTORS } && strips - strip >= 4;
                let taken = if wide { 4 } else { 1 };
                // A head's part of each row is a short run in a page of its own, which the processor cannot foresee.
                for row in upcoming.by_ref().take(taken * BLOCK_KEYS.div_ceil(strips)) {
                    prefetch(s, &attention.keys.row(row)[columns.clone()]);
                    prefetch(s, &attention.values.row(row)[columns.clone()]);
                }
                if wide {
                    scratch.attend_block::<S, 4>(s, strip, block.len());
                } else {
                    scratch.attend_block::<S, 1>(s, strip, block.len());
                }
                strip += taken;
            }
        }

        for (sums, softmax) in scratch.sums.chunks_exact_mut(size).zip(&scratch.softmaxes) {
            for sums in sums {
                s.store(s.div(s.load(&sums.0), s.load(&softmax.total_weight.0)), &mut sums.0);
            }
        }
        for (index, row) in queries.enumerate() {
            // SAFETY: the caller of `new` guaranteed exclusive use of this head of this row.
            let out = unsafe { out.part(row, columns.start, size) };
            for (out, sums) in out.iter_mut().zip(&scratch.sums[index / LANES * size..]) {
                *out = sums.0[index % LANES];
            }
        }
    }
}
