//! Both products of attention, read straight from the [panels](crate::panel) of any type.

use std::array::from_fn;

use shohin_backend::{Panels, Scaling};
use shohin_tiles::Layout;

use super::float_dots::float_dots;
use crate::panel::{CodePacking, MAX_PIECES, MAX_TERMS, parts, strip_bytes};
use crate::simd::{Kernel, LANES, Simd};

const F16: usize = Layout::F16 as usize;

/// The keys or the values of one head in one page.
#[derive(Clone, Copy)]
pub struct KvMatrix<'a> {
    pub panels: &'a Panels,
    pub bytes: &'a [u8],
}

/// For each of `N` queries, adds to each lane's sum the terms of that lane times their factors, in order.
pub struct PanelDots<'a, const N: usize> {
    pub matrix: KvMatrix<'a>,
    /// The matrix that will be read next, to prefetch.
    pub next: *const u8,
    pub factors: [&'a [f32]; N],
    /// How many terms count for each query, in rising order. The others may hold anything.
    pub terms: [usize; N],
    /// How many lanes are needed. It is rounded up to whole strips.
    pub lanes: usize,
    pub sums: [&'a mut [f32]; N],
}

impl<const N: usize> Kernel for PanelDots<'_, N> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(mut self, s: S) {
        let KvMatrix { panels, bytes } = self.matrix;
        let ahead = self.next.addr().wrapping_sub(bytes.as_ptr().addr()) as isize;
        if panels.scaling == Scaling::None {
            assert!(
                bytes.len() == panels.bytes() && self.terms.is_sorted() && self.terms[N - 1] <= panels.terms
            );
            let factors = from_fn(|n| &self.factors[n][..self.terms[n]]);
            return in_blocks(
                s,
                &Floats { matrix: self.matrix, ahead, factors },
                0,
                self.lanes,
                &mut self.sums,
            );
        }
        let strip_share = panels.panel_bytes() * LANES / panels.lanes;
        let mut packed = Packed {
            panels,
            packing: CodePacking::of(panels),
            codes: &[],
            lane_scales: &[],
            ahead,
            strip_share,
            pair_share: strip_share.div_ceil(panels.terms / 2),
            factors: [[0.0; MAX_PIECES]; N],
            offsets: [0.0; N],
        };
        for (index, panel) in bytes.chunks_exact(panels.panel_bytes()).enumerate() {
            let (first_term, first_lane) = panels.origin(index);
            let (codes, [scales, zeros, lane_scales]) = parts(panels, panel);
            (packed.codes, packed.lane_scales) = (codes, lane_scales.as_chunks().0);
            for n in 0..N {
                let factors = &self.factors[n][first_term..][..panels.terms];
                packed.fold(s, n, factors, self.terms[n] - first_term, [scales, zeros]);
            }
            in_blocks(s, &packed, first_lane, panels.lanes.min(self.lanes), &mut self.sums);
        }
    }
}

/// A panel that is ready to be multiplied.
trait Strips<const N: usize> {
    /// Adds the products of `R` strips from number `first` on to `sums`, which start with those strips.
    fn add_to<S: Simd, const R: usize>(&self, s: S, first: usize, sums: [&mut [[f32; LANES]]; N]);
}

/// Takes as many strips at a time as the registers hold.
#[inline(always)]
fn in_blocks<S: Simd, const N: usize>(
    s: S,
    panel: &impl Strips<N>,
    first_lane: usize,
    lanes: usize,
    sums: &mut [&mut [f32]; N],
) {
    let mut strip = 0;
    let strips = lanes.div_ceil(LANES);
    while strip < strips {
        let sums = sums.each_mut().map(|sums| sums[first_lane + strip * LANES..].as_chunks_mut().0);
        strip += if const { S::HAS_32_VECTORS || N == 1 } && strips - strip >= 4 {
            panel.add_to::<S, 4>(s, strip, sums);
            4
        } else if const { S::HAS_32_VECTORS || N <= 2 } && strips - strip >= 2 {
            panel.add_to::<S, 2>(s, strip, sums);
            2
        } else {
            panel.add_to::<S, 1>(s, strip, sums);
            1
        };
    }
}

struct Floats<'a, const N: usize> {
    matrix: KvMatrix<'a>,
    ahead: isize,
    /// In rising order of length, and no longer than a strip.
    factors: [&'a [f32]; N],
}

impl<const N: usize> Strips<N> for Floats<'_, N> {
    #[inline(always)]
    fn add_to<S: Simd, const R: usize>(&self, s: S, first: usize, sums: [&mut [[f32; LANES]]; N]) {
        let size = strip_bytes(self.matrix.panels);
        let common = self.factors[0].len();
        let strips = from_fn(|r| self.matrix.bytes[(first + r) * size..][..size].as_ptr());
        let factors = self.factors.map(<[f32]>::as_ptr);
        let mut totals = [[s.splat(0.0); R]; N];
        for n in 0..N {
            for r in 0..R {
                totals[n][r] = s.load(&sums[n][r]);
            }
        }
        // SAFETY: each query takes as many terms as it has factors, and a strip has at least that many.
        unsafe {
            float_dots::<S, F16, R, N>(s, &mut totals, strips, Some(self.ahead), factors, 0..common);
            // Terms that count only for the later queries are skipped by the others, not weighted by zero.
            for n in 1..N {
                let own = std::array::from_mut(&mut totals[n]);
                float_dots::<S, F16, R, 1>(s, own, strips, None, [factors[n]], common..self.factors[n].len());
            }
        }
        for n in 0..N {
            for r in 0..R {
                s.store(totals[n][r], &mut sums[n][r]);
            }
        }
    }
}

struct Packed<'a, const N: usize> {
    panels: &'a Panels,
    packing: &'static CodePacking,
    codes: &'a [u8],
    lane_scales: &'a [[u16; LANES]],
    ahead: isize,
    /// The panel's bytes per strip. Prefetching advances at this rate, so that it covers the scales too.
    strip_share: usize,
    /// `strip_share` per pair of terms.
    pair_share: usize,
    /// Each query's factor for each piece, with the piece's unit and its term's scale folded in.
    factors: [[f32; MAX_PIECES]; N],
    /// Each query's constant term, which is added to every lane.
    offsets: [f32; N],
}

impl<const N: usize> Packed<'_, N> {
    /// Computes a query's factors and offset. Factors past the first `count` become zero: any code is finite, but a
    /// stale scale may not be.
    #[inline(always)]
    fn fold<S: Simd>(&mut self, s: S, n: usize, factors: &[f32], count: usize, [scales, zeros]: [&[u16]; 2]) {
        let packing = self.packing;
        let out = &mut self.factors[n];
        let middle = s.splat(if zeros.is_empty() { (1 << (self.panels.bits - 1)) as f32 } else { 0.0 });
        let mut offset = s.splat(0.0);
        for (index, factors) in factors.as_chunks().0.iter().enumerate() {
            let mut factors = s.load(factors);
            let out = &mut out.as_chunks_mut().0[index];
            if let Some(zeros) = zeros.as_chunks().0.get(index) {
                offset = s.fma(factors, s.load_f16(zeros), offset);
            }
            if let Some(scales) = scales.as_chunks().0.get(index) {
                factors = s.mul(factors, s.load_f16(scales));
            }
            if count < (index + 1) * LANES {
                s.store(factors, out);
                out[count.saturating_sub(index * LANES)..].fill(0.0);
                factors = s.load(out);
            }
            offset = s.fma(factors, s.sub(s.load(&packing.shortfalls.as_chunks().0[index]), middle), offset);
            s.store(s.mul(factors, s.load(&packing.units.as_chunks().0[index])), out);
        }
        for (&term, piece) in packing.straddlers(factors.len()).iter().zip(MAX_TERMS..) {
            out[piece] = out[term] / packing.units[term] * packing.units[piece];
        }
        self.offsets[n] = s.sum_lanes(offset);
    }

    /// # Safety
    /// The piece must be of a term that the strips have.
    #[inline(always)]
    unsafe fn add_piece<S: Simd, const R: usize>(
        &self,
        s: S,
        totals: &mut [[S::Floats; R]; N],
        strips: [*const u8; R],
        index: usize,
    ) {
        let piece = self.packing.pieces[index];
        let (mask, mut codes) = (s.splat_int(piece.mask as i32), [s.splat(0.0); R]);
        for r in 0..R {
            // SAFETY: the piece's word is in the strip.
            let words = s.load_bytes(unsafe { &*strips[r].add(piece.offset as usize).cast() });
            codes[r] = s.to_floats(s.and(words, mask));
        }
        for n in 0..N {
            let factor = s.splat(self.factors[n][index]);
            for r in 0..R {
                totals[n][r] = s.fma(codes[r], factor, totals[n][r]);
            }
        }
    }
}

impl<const N: usize> Strips<N> for Packed<'_, N> {
    #[inline(always)]
    fn add_to<S: Simd, const R: usize>(&self, s: S, first: usize, sums: [&mut [[f32; LANES]]; N]) {
        let size = strip_bytes(self.panels);
        let terms = self.panels.terms;
        let strips = from_fn(|r| self.codes[(first + r) * size..][..size].as_ptr());
        let mut totals = [[s.splat(0.0); R]; N];
        for n in 0..N {
            totals[n] = [s.splat(self.offsets[n]); R];
        }
        let mut ahead =
            self.codes.as_ptr().wrapping_offset(self.ahead).wrapping_add(first * self.strip_share);
        let step = self.pair_share;
        for pair in 0..terms.min(MAX_TERMS) / 2 {
            for r in (0..R).step_by(2) {
                s.prefetch(ahead.wrapping_add(r * step));
            }
            ahead = ahead.wrapping_add(R * step);
            // SAFETY: these are the first pieces of two of the panel's terms.
            unsafe {
                self.add_piece(s, &mut totals, strips, 2 * pair);
                self.add_piece(s, &mut totals, strips, 2 * pair + 1);
            }
        }
        for index in (MAX_TERMS..MAX_PIECES).take(self.packing.straddlers(terms).len()) {
            // SAFETY: this is the second piece of one of the panel's terms.
            unsafe { self.add_piece(s, &mut totals, strips, index) };
        }
        for r in 0..R {
            let scales = match self.lane_scales.get(first + r) {
                Some(scales) => s.load_f16(scales),
                None => s.splat(1.0),
            };
            for n in 0..N {
                s.store(s.fma(totals[n][r], scales, s.load(&sums[n][r])), &mut sums[n][r]);
            }
        }
    }
}
