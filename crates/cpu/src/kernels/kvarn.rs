//! KVarN (arXiv 2606.03458): a tile is scaled until its terms and its lanes all have similar variance, and then each
//! term is quantised between its own minimum and maximum.
//!
//! The paper adds logarithms of scales. Multiplying the scales is the same, and needs only what IEEE 754 rounds
//! exactly. Unlike BeeLlama's, a scale may fall below 0.74, so that tiles of small numbers are balanced too. The bytes are
//! not BeeLlama's either.

use half::f16;
use shohin_backend::{PAGE_TOKENS, Panels};

use super::panel_dots::KvMatrix;
use crate::panel::{CodePacking, MAX_TERMS, parts_mut, strip_bytes};
use crate::simd::{Kernel, LANES, Simd};

const ROUNDS: usize = 16;
/// The range in which f16 holds a scale at full precision.
const MIN_SCALE: f32 = 1.0 / 1024.0;
const MAX_SCALE: f32 = 16384.0;
const MAX_STRIPS: usize = PAGE_TOKENS / LANES;

type Vector = [f32; LANES];
/// A number for each term, or for each lane.
type Scales = [f32; MAX_TERMS];

/// Encodes one side of a full page.
pub struct Seal<'a> {
    /// The open page's f16 keys or values.
    pub exact: KvMatrix<'a>,
    pub tiles: Panels,
    pub out: &'a mut [u8],
}

impl Kernel for Seal<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { exact, tiles, out } = self;
        let vectors = bytemuck::cast_slice::<u8, u16>(exact.bytes).as_chunks().0;
        let mut tile = Tile {
            values: [[[0.0; LANES]; MAX_STRIPS]; MAX_TERMS],
            terms: tiles.terms,
            strips: tiles.lanes / LANES,
        };
        for (index, out) in out.chunks_exact_mut(tiles.panel_bytes()).enumerate() {
            let (first_term, first_lane) = tiles.origin(index);
            for strip in 0..tile.strips {
                let vectors = &vectors[(first_lane / LANES + strip) * exact.panels.terms + first_term..];
                for term in 0..tile.terms {
                    s.store(s.load_f16(&vectors[term]), &mut tile.values[term][strip]);
                }
            }
            tile.round(s, &tile.balance(s), &tiles, out);
        }
    }
}

struct Tile {
    values: [[Vector; MAX_STRIPS]; MAX_TERMS],
    terms: usize,
    strips: usize,
}

impl Tile {
    /// The lane scales from the round whose standard deviations were closest to equal. The term scales are dropped,
    /// since quantising gives each term its own scale.
    #[inline(always)]
    fn balance<S: Simd>(&self, s: S) -> Scales {
        let (mut term_scales, mut lane_scales) = ([1.0; MAX_TERMS], [1.0; MAX_TERMS]);
        let mut term_deviations = self.term_deviations(s, &lane_scales);
        let mut best = lane_scales;
        let mut least_spread = f32::INFINITY;
        for round in 0..=ROUNDS {
            let lane_deviations = self.lane_deviations(s, &term_scales);
            let spread = spread(&term_deviations[..self.terms], &term_scales)
                + spread(&lane_deviations[..self.strips * LANES], &lane_scales);
            if spread <= least_spread {
                (best, least_spread) = (lane_scales, spread);
            }
            if round < ROUNDS {
                lane_scales = lane_deviations.map(|deviation| deviation.clamp(MIN_SCALE, MAX_SCALE));
                term_deviations = self.term_deviations(s, &lane_scales);
                term_scales = term_deviations.map(|deviation| deviation.clamp(MIN_SCALE, MAX_SCALE));
            }
        }
        best
    }

    /// Each lane's standard deviation, after dividing each term by its scale.
    #[inline(always)]
    fn lane_deviations<S: Simd>(&self, s: S, term_scales: &Scales) -> Scales {
        let inverses = term_scales.map(f32::recip);
        let mut sums = [0.0; MAX_TERMS];
        let mut squares = [0.0; MAX_TERMS];
        for pair in 0..self.strips / 2 {
            let (mut sum, mut square) = ([s.splat(0.0); 2], [s.splat(0.0); 2]);
            for (values, &inverse) in self.values[..self.terms].iter().zip(&inverses) {
                for half in 0..2 {
                    let value = s.mul(s.load(&values[2 * pair + half]), s.splat(inverse));
                    (sum[half], square[half]) = (s.add(sum[half], value), s.fma(value, value, square[half]));
                }
            }
            for half in 0..2 {
                s.store(sum[half], &mut sums.as_chunks_mut().0[2 * pair + half]);
                s.store(square[half], &mut squares.as_chunks_mut().0[2 * pair + half]);
            }
        }
        deviations(sums, squares, self.terms)
    }

    /// Each term's standard deviation, after dividing each lane by its scale.
    #[inline(always)]
    fn term_deviations<S: Simd>(&self, s: S, lane_scales: &Scales) -> Scales {
        let inverses = lane_scales.map(f32::recip);
        let mut sums = [0.0; MAX_TERMS];
        let mut squares = [0.0; MAX_TERMS];
        for term in 0..self.terms {
            let (mut sum, mut square) = (s.splat(0.0), s.splat(0.0));
            for (values, inverses) in self.values[term][..self.strips].iter().zip(inverses.as_chunks().0) {
                let value = s.mul(s.load(values), s.load(inverses));
                (sum, square) = (s.add(sum, value), s.fma(value, value, square));
            }
            (sums[term], squares[term]) = (s.sum_lanes(sum), s.sum_lanes(square));
        }
        deviations(sums, squares, self.strips * LANES)
    }

    /// Quantises the tile. It uses the scales after rounding to f16, since those are what attention reads.
    #[inline(always)]
    fn round<S: Simd>(&self, s: S, lane_scales: &Scales, tiles: &Panels, out: &mut [u8]) {
        let (strips, [steps, zeros, stored_scales]) = parts_mut(tiles, out);
        let packing = CodePacking::of(tiles);
        let top = ((1 << tiles.bits) - 1) as f32;
        let mut inverses = [0.0; MAX_TERMS];
        for ((stored, inverse), &scale) in stored_scales.iter_mut().zip(&mut inverses).zip(lane_scales) {
            *inverse = store_as_f16(scale, stored).recip();
        }
        for term in 0..self.terms {
            let mut balanced = [s.splat(0.0); MAX_STRIPS];
            let mut lowest = s.splat(f32::INFINITY);
            let mut highest = s.splat(f32::NEG_INFINITY);
            for strip in 0..self.strips {
                balanced[strip] =
                    s.mul(s.load(&self.values[term][strip]), s.load(&inverses.as_chunks().0[strip]));
                (lowest, highest) = (s.min(lowest, balanced[strip]), s.max(highest, balanced[strip]));
            }
            let zero = store_as_f16(-s.max_lane(s.sub(s.splat(0.0), lowest)), &mut zeros[term]);
            let step = store_as_f16((s.max_lane(highest) - zero) / top, &mut steps[term]);
            let inverse = s.splat(if step > 0.0 { step.recip() } else { 0.0 });
            for (&balanced, strip) in balanced.iter().zip(strips.chunks_exact_mut(strip_bytes(tiles))) {
                let mut codes = [0.0; LANES];
                s.store(
                    s.min(s.splat(top), s.round(s.mul(s.sub(balanced, s.splat(zero)), inverse))),
                    &mut codes,
                );
                packing.put(strip, term, 0..LANES, &codes.map(|code| code as u8));
            }
        }
    }
}

/// Stores `value` as f16, and returns what that reads back as.
#[inline(always)]
fn store_as_f16(value: f32, out: &mut u16) -> f32 {
    let narrowed = f16::from_f32(value.clamp(f16::MIN.to_f32(), f16::MAX.to_f32()));
    *out = narrowed.to_bits();
    narrowed.to_f32()
}

#[inline(always)]
fn deviations(sums: Scales, squares: Scales, count: usize) -> Scales {
    let count = count as f32;
    std::array::from_fn(|i| ((squares[i] - sums[i] * sums[i] / count).max(0.0) / (count - 1.0)).sqrt())
}

/// The ratio of the largest scaled deviation to the smallest.
#[inline(always)]
fn spread(deviations: &[f32], scales: &Scales) -> f32 {
    let scaled = deviations.iter().zip(scales).map(|(deviation, scale)| deviation / scale);
    scaled.clone().fold(0.0, f32::max) / scaled.fold(f32::INFINITY, f32::min).max(1e-8)
}
