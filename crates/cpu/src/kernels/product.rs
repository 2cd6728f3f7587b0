//! Some bands of a matrix times some rows of an input, cut into blocks that fit the registers.

use std::array::from_fn;
use std::hint::black_box;
use std::ops::Range;

use shohin_tiles::{Layout, Packing};

use super::PREFETCH_BYTES;
use super::float_dots::float_dots;
use super::int_dots::{SpanSums, int_dots};
use super::math::silu;
use crate::buffer::{Buffer, SharedRows};
use crate::matrix::{BAND_STRIPS, Matrix};
use crate::memory::Aligned;
use crate::records::{PANEL_TOKENS, Record, RecordFormat};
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
    /// The strips to compute, in rising order, or `None` for all.
    pub strips: Option<&'a [usize]>,
    pub out: SharedRows<'a>,
    pub epilogue: Epilogue,
}

impl Target<'_> {
    #[inline(always)]
    fn strip_count(&self) -> usize {
        self.strips.map_or(self.matrix.strips(), <[usize]>::len)
    }

    #[inline(always)]
    pub fn bands(&self) -> usize {
        self.strip_count().div_ceil(BAND_STRIPS)
    }

    /// The matrix's number for a strip, which kernels count band by band. `None` if it only pads a band.
    ///
    /// A band has one strip from each quarter of the matrix. So a thread that takes one band after another reads four
    /// long streams, which memory delivers faster than one.
    #[inline(always)]
    fn number(&self, strip: usize) -> Option<usize> {
        let index = strip % BAND_STRIPS * self.bands() + strip / BAND_STRIPS;
        (index < self.strip_count()).then(|| self.strips.map_or(index, |chosen| chosen[index]))
    }

    /// A strip's tiles. Padding reads those of the matrix's first strip, and its product is dropped.
    #[inline(always)]
    pub(super) fn tiles(&self, strip: usize) -> &[u8] {
        let strip_bytes = self.matrix.strip_bytes;
        &self.matrix.tiles.as_slice()[self.number(strip).unwrap_or(0) * strip_bytes..][..strip_bytes]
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

    pub fn bands(&self) -> usize {
        self.strips.len() / BAND_STRIPS
    }

    /// This product, cut into parts of up to so many bands and tokens. The tokens must be whole panels.
    pub fn in_parts(&self, bands: usize, tokens: usize) -> impl Iterator<Item = Self> {
        assert!(tokens.is_multiple_of(PANEL_TOKENS));
        let cut = |range: &Range<usize>, size: usize| {
            let end = range.end;
            range.clone().step_by(size).map(move |first| first..end.min(first + size))
        };
        cut(&self.strips, bands * BAND_STRIPS).flat_map(move |strips| {
            cut(&self.tokens, tokens).map(move |tokens| Self { strips: strips.clone(), tokens, ..*self })
        })
    }

    /// A token's record for one span of a binary or ternary matrix.
    #[inline(always)]
    pub(super) fn record(&self, token: usize, span: usize) -> &'a Record {
        let format = RecordFormat::of(Layout::Ternary);
        let start = format.token_offset(token, self.input.width()) + span * format.span_stride();
        bytemuck::from_bytes(&self.records[start..][..size_of::<Record>()])
    }

    /// Asks for the part of the output that [`epilogue`](Self::epilogue) will need. A prompt's outgrows the L2 cache.
    #[inline(always)]
    pub(super) fn prefetch_output<S: Simd>(&self, s: S, token: usize, strip: usize) {
        if let Some(number) = self.target.number(strip) {
            s.prefetch(self.target.out.address(token, number * LANES));
        }
    }

    /// Combines one token's `product` with one strip into the output.
    #[inline(always)]
    pub(super) fn epilogue<S: Simd>(&self, s: S, token: usize, strip: usize, product: S::Floats) {
        assert!(self.strips.contains(&strip) && self.tokens.contains(&token));
        let Some(number) = self.target.number(strip) else { return };
        // SAFETY: the caller of `new` guaranteed exclusive use of this strip for this token.
        let out = unsafe { self.target.out.part(token, number * LANES, LANES) };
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
        let layout = const { Layout::ALL[L] };
        let columns = target.matrix.columns;
        for first in strips.clone().step_by(R) {
            if target.number(first).is_none() {
                continue;
            }
            let mut tiles = [std::ptr::null(); R];
            for r in 0..R {
                tiles[r] = target.tiles(first + r).as_ptr();
                for n in 0..N {
                    self.product.prefetch_output(s, self.first_token + n, first + r);
                }
            }
            let mut totals = [[s.splat(0.0); R]; N];
            if const { Layout::ALL[L].is_float() } {
                let rows = from_fn(|n| input.row(self.first_token + n).as_ptr());
                // SAFETY: strips and rows both have `columns` terms, as `Product::new` checked.
                unsafe {
                    float_dots::<S, L, R, N>(
                        s,
                        &mut totals,
                        tiles,
                        Some(PREFETCH_BYTES as isize),
                        rows,
                        0..columns,
                    )
                };
            } else {
                let records =
                    records[RecordFormat::of(layout).token_offset(self.first_token, columns)..].as_ptr();
                // SAFETY: `Product::new` checked the records, and `pass` that the tokens are in one panel.
                totals = unsafe { int_dots::<S, L, R, N>(s, tiles, records, columns / layout.span()) };
            }
            // Spill to memory, so that the epilogue is compiled once and not for every register. Aligning this aligns
            // the stack, and so the compiler's own spills too.
            let mut products = Aligned([[[0.0; LANES]; R]; N]);
            let Aligned(products) = black_box(&mut products);
            for n in 0..N {
                for r in 0..R {
                    s.store(totals[n][r], &mut products[n][r]);
                }
            }
            for (index, product) in products.as_flattened().iter().enumerate() {
                self.product.epilogue(s, self.first_token + index / R, first + index % R, s.load(product));
            }
        }
    }
}
