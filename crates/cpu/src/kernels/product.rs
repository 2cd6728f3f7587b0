//! Some bands of a matrix times some rows of an input, cut into blocks that fit the registers.

use std::array::from_fn;
use std::ops::Range;

use super::PREFETCH_BYTES;
use super::float_dots::float_dots;
use super::int_dots::int_dots;
use super::math::silu;
use crate::buffer::{Buffer, SharedRows};
use crate::isa::Tier;
use crate::layout::{BAND_STRIPS, Layout, PANEL_TOKENS};
use crate::matrix::Matrix;
use crate::simd::{Kernel, LANES, Simd};

/// What becomes of a product.
#[derive(Clone, Copy)]
pub enum Finish {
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
    /// The strips that make up the bands, if not all of the matrix's. None is in two bands.
    pub strips: Option<&'a [usize]>,
    pub out: SharedRows<'a>,
    pub finish: Finish,
}

impl Target<'_> {
    pub fn bands(&self) -> usize {
        self.strips.map_or(self.matrix.bands(), |strips| strips.len() / BAND_STRIPS)
    }

    /// Which of the matrix's strips is at this place in the bands.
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
    /// `records` is `input` quantised for the matrix, unless that is a float one. `tokens` are whole panels, but for the input's last.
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
        let Matrix { layout, columns, .. } = *target.matrix;
        assert!(
            input.width() == columns
                && tokens.start.is_multiple_of(PANEL_TOKENS)
                && tokens.end <= input.rows()
        );
        assert!(layout.is_float() || records.len() >= layout.records().bytes(input.rows(), columns));
        assert!(records.as_ptr().cast::<f32>().is_aligned());
        Self { target, strips: bands.start * BAND_STRIPS..bands.end * BAND_STRIPS, tokens, input, records }
    }

    /// By whichever kernel the matrix is laid out for.
    pub fn multiply(self, tier: Tier) {
        match tier {
            #[cfg(target_arch = "x86_64")]
            Tier::Avx512Bw(s) if self.target.matrix.transposed => s.enter(super::lookups::Lookups(s, self)),
            #[cfg(target_arch = "x86_64")]
            Tier::Avx2(s) if self.target.matrix.transposed => s.enter(super::lookups::Lookups(s, self)),
            #[cfg(target_arch = "x86_64")]
            Tier::Avx512(_) if self.target.matrix.layout == Layout::Trits => {
                let s =
                    crate::simd::Avx512Vbmi::detect().expect("trits are made only where they can be read");
                self.passes::<_, { Layout::Trits as usize }>(s);
            }
            _ => tier.run(self),
        }
    }

    /// Takes a token's `product` with one of the strips to the output.
    #[inline(always)]
    pub(super) fn finish<S: Simd>(&self, s: S, token: usize, strip: usize, product: S::Floats) {
        assert!(self.strips.contains(&strip) && self.tokens.contains(&token));
        // SAFETY: the strip and the token are among those that `new` was promised.
        let out = unsafe { self.target.out.part(token, self.target.number(strip) * LANES, LANES) };
        let out = &mut out.as_chunks_mut().0[0];
        let result = match self.target.finish {
            Finish::Store => product,
            Finish::Add => s.add(s.load(out), product),
            Finish::Gate => s.mul(silu(s, s.load(out)), product),
        };
        s.store(result, out);
    }

    /// Takes as many tokens at a time as the registers hold, since they share the unpacking. The
    /// wide passes come first, so that none straddles two panels.
    #[inline(always)]
    fn passes<S: Simd, const L: usize>(&self, s: S) {
        let mut token = self.tokens.start;
        while token < self.tokens.end {
            let left = self.tokens.end - token;
            token += if S::ROOMY {
                match left {
                    1 => self.pass::<S, L, 4, 1>(s, token),
                    2 => self.pass::<S, L, 4, 2>(s, token),
                    3 => self.pass::<S, L, 4, 3>(s, token),
                    4 => self.pass::<S, L, 4, 4>(s, token),
                    5 => self.pass::<S, L, 2, 5>(s, token),
                    6 => self.pass::<S, L, 2, 6>(s, token),
                    7 => self.pass::<S, L, 2, 7>(s, token),
                    _ => self.pass::<S, L, 2, 8>(s, token),
                }
            } else {
                match left {
                    1 => self.pass::<S, L, 2, 1>(s, token),
                    2 => self.pass::<S, L, 1, 2>(s, token),
                    3 => self.pass::<S, L, 1, 3>(s, token),
                    _ if const { Layout::ALL[L].bits() > S::EIGHT_TOKEN_BITS } => {
                        self.pass::<S, L, 1, 4>(s, token)
                    }
                    4 => self.pass::<S, L, 1, 4>(s, token),
                    5 => self.pass::<S, L, 1, 5>(s, token),
                    6 => self.pass::<S, L, 1, 6>(s, token),
                    7 => self.pass::<S, L, 1, 7>(s, token),
                    _ => self.pass::<S, L, 1, 8>(s, token),
                }
            };
        }
    }

    #[inline(always)]
    fn pass<S: Simd, const L: usize, const R: usize, const N: usize>(
        &self,
        s: S,
        first_token: usize,
    ) -> usize {
        s.enter(Pass::<L, R, N> { product: self, first_token });
        N
    }
}

impl Kernel for Product<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        macro_rules! by_layout {
            ($($layout:ident),*) => {
                match self.target.matrix.layout {
                    $(Layout::$layout => self.passes::<S, { Layout::$layout as usize }>(s),)*
                    Layout::Trits => unreachable!("`multiply` takes them elsewhere"),
                }
            };
        }
        by_layout!(
            Binary,
            Ternary,
            Ternary64,
            Nibble,
            NibbleWithMinimum,
            Byte,
            ByteWithMinimum,
            Byte16,
            F32,
            F16,
            Bf16
        )
    }
}

/// `N` tokens through all the strips of a product, `R` strips at a time.
struct Pass<'a, const L: usize, const R: usize, const N: usize> {
    product: &'a Product<'a>,
    first_token: usize,
}

impl<const L: usize, const R: usize, const N: usize> Kernel for Pass<'_, L, R, N> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Product { ref target, ref strips, input, records, .. } = *self.product;
        let Target { matrix, strips: chosen, .. } = *target;
        let (layout, columns) = (const { Layout::ALL[L] }, matrix.columns);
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
                let records = records[layout.records().token_offset(self.first_token, columns)..].as_ptr();
                // SAFETY: `Product::new` checked the records, and `passes` keeps the tokens in one panel.
                totals = unsafe { int_dots::<S, L, R, N>(s, tiles, records, columns / layout.span()) };
            }
            // Through memory, so that the finishing code is not repeated for every register.
            let mut products = [[[0.0; LANES]; R]; N];
            for n in 0..N {
                for r in 0..R {
                    s.store(totals[n][r], &mut products[n][r]);
                }
            }
            for (index, product) in products.as_flattened().iter().enumerate() {
                self.product.finish(
                    s,
                    self.first_token + index / R,
                    first + index % R * apart,
                    s.load(product),
                );
            }
        }
    }
}
