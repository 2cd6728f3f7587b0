//! Some bands of a matrix times some rows of an input, cut into blocks that fit the registers.

use std::array::from_fn;
use std::ops::Range;

use shohin_tiles::{Layout, Packing};

use super::PREFETCH_BYTES;
use super::float_dots::float_dots;
use super::int_dots::{SpanSums, int_dots};
use super::math::silu;
use crate::buffer::{Buffer, SharedRows};
use crate::matrix::{BAND_STRIPS, Matrix};
use crate::records::{PANEL_TOKENS, RecordFormat};
use crate::simd::{Kernel, LANES, Simd};

/// How a product is combined with the output.
#[derive(Clone, Copy)]
pub enum Epilogue {
    /// `out = product`
    Store,
    /// `out += product`
    Add,
    /// `out = silu(out) * product`
    Gate,
}

/// A matrix, and where its product goes.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub matrix: &'a Matrix,
    /// The strips to compute, or `None` for all. No strip may appear in two bands.
    pub strips: Option<&'a [usize]>,
    pub out: SharedRows<'a>,
    pub epilogue: Epilogue,
}

impl Target<'_> {
    pub fn bands(&self) -> usize {
        self.strips.map_or(self.matrix.bands(), |strips| strips.len() / BAND_STRIPS)
    }

    /// Maps an index among the selected strips to the matrix's strip number.
    #[inline(always)]
    fn number(&self, strip: usize) -> usize {
        self.strips.map_or(strip, |chosen| chosen[strip])
    }

    #[inline(always)]
    pub(super) fn tiles(&self, strip: usize) -> &[u8] {
        let strip_bytes = self.matrix.strip_bytes;
        &self.matrix.tiles.as_slice()[self.number(strip) * strip_bytes..][..strip_bytes]
    }
}

pub struct Product<'a> {
    pub(super) target: Target<'a>,
    pub(super) strips: Range<usize>,
    pub(super) tokens: Range<usize>,
    pub(super) input: &'a Buffer,
    pub(super) records: &'a [u8],
}

impl<'a> Product<'a> {
    /// `records` is `input` quantised for the matrix, and is unused for a float matrix. `tokens` must start on a panel
    /// boundary.
    ///
    /// # Safety
    /// Nothing else may use these bands of these rows of the output until the kernel has run.
    pub unsafe fn new(
        target: Target<'a>,
        bands: Range<usize>,
        tokens: Range<usize>,
        input: &'a Buffer,
        records: &'a [u8],
    ) -> Self {
        let Matrix { packing: Packing { layout, .. }, columns, .. } = *target.matrix;
        assert!(
            input.width() == columns
                && tokens.start.is_multiple_of(PANEL_TOKENS)
                && tokens.end <= input.rows()
        );
        assert!(layout.is_float() || records.len() >= RecordFormat::of(layout).bytes(input.rows(), columns));
        assert!(records.as_ptr().cast::<f32>().is_aligned());
        Self { target, strips: bands.start * BAND_STRIPS..bands.end * BAND_STRIPS, tokens, input, records }
    }

    pub fn packing(&self) -> Packing {
        self.target.matrix.packing
    }

    pub fn tokens(&self) -> &Range<usize> {
        &self.tokens
    }

    /// Combines one token's `product` with one strip into the output.
    #[inline(always)]
    pub(super) fn epilogue<S: Simd>(&self, s: S, token: usize, strip: usize, product: S::Floats) {
        assert!(self.strips.contains(&strip) && self.tokens.contains(&token));
        // SAFETY: the caller of `new` guaranteed exclusive use of this strip for this token.
        let out = unsafe { self.target.out.part(token, self.target.number(strip) * LANES, LANES) };
        let out = &mut out.as_chunks_mut().0[0];
        let result = match self.target.epilogue {
            Epilogue::Store => product,
            Epilogue::Add => s.add(s.load(out), product),
            Epilogue::Gate => s.mul(silu(s, s.load(out)), product),
        };
        s.store(result, out);
    }

    /// Multiplies the `N` tokens from `first_token` on, which must be in one panel, and returns `N`.
    #[inline(always)]
    pub fn pass<S: SpanSums, const L: usize, const R: usize, const N: usize>(
        &self,
        s: S,
        first_token: usize,
    ) -> usize {
        assert!(first_token % PANEL_TOKENS + N <= PANEL_TOKENS && first_token + N <= self.tokens.end);
        assert_eq!(self.packing(), Layout::ALL[L].into());
        s.enter(Pass::<S, L, R, N> { simd: s, product: self, first_token });
        N
    }
}

/// `N` tokens times all the strips of a product, `R` strips at a time. `tools/estimate_arm.py` finds it by name.
struct Pass<'a, S, const L: usize, const R: usize, const N: usize> {
    /// The instruction set that `run` is given, with its [`SpanSums`] bound.
    simd: S,
    product: &'a Product<'a>,
    first_token: usize,
}

impl<S: SpanSums, const L: usize, const R: usize, const N: usize> Kernel for Pass<'_, S, L, R, N> {
    type Output = ();

    #[inline(always)]
    fn run<Same: Simd>(self, _: Same) {
        let s = self.simd;
        let Product { ref target, ref strips, input, records, .. } = *self.product;
        let Target { matrix, strips: chosen, .. } = *target;
        let layout = const { Layout::ALL[L] };
        let columns = matrix.columns;
        let end =
            if chosen.is_some() { strips.end } else { strips.end.min(matrix.strips().next_multiple_of(R)) };
        // The `R` strips lie far apart, so that each is part of one long stream for the prefetcher.
        let apart = end.saturating_sub(strips.start) / R;
        for first in strips.start..strips.start + apart {
            let mut tiles = [std::ptr::null(); R];
            for r in 0..R {
                tiles[r] = target.tiles(first + r * apart).as_ptr();
            }
            let mut totals = [[s.splat(0.0); R]; N];
            if const { Layout::ALL[L].is_float() } {
                let rows = from_fn(|n| input.row(self.first_token + n).as_ptr());
                // SAFETY: strips and rows both have `columns` terms, as `Product::new` checked.
                unsafe {
                    float_dots::<S, L, R, N>(s, &mut totals, tiles, PREFETCH_BYTES as isize, rows, 0..columns)
                };
            } else {
                let records =
                    records[RecordFormat::of(layout).token_offset(self.first_token, columns)..].as_ptr();
                // SAFETY: `Product::new` checked the records, and `pass` that the tokens are in one panel.
                totals = unsafe { int_dots::<S, L, R, N>(s, tiles, records, columns / layout.span()) };
            }
            // Spill to memory, so that the epilogue is compiled once and not for every register.
            let mut products = [[[0.0; LANES]; R]; N];
            for n in 0..N {
                for r in 0..R {
                    s.store(totals[n][r], &mut products[n][r]);
                }
            }
            for (index, product) in products.as_flattened().iter().enumerate() {
                self.product.epilogue(
                    s,
                    self.first_token + index / R,
                    first + index % R * apart,
                    s.load(product),
                );
            }
        }
    }
}
