//! The product of binary or ternary weights with many tokens, by looking sums up in tables.
//!
//! Here each of 32 tokens owns 16 bits of a vector. A few neighbouring weights can make only so many sums of their
//! inputs: 81 for four ternary ones. Those sums are tabulated once, and then for each of up to a thousand rows the
//! weights' bits are an index into the table. So one addition does the work of 128 to 192 multiplications.
//! The integers are those of [`int_dots`](super::int_dots), and are scaled in the same way.

use std::array::from_fn;
use std::cell::RefCell;

use bytemuck::{Zeroable, cast, cast_ref, zeroed_box};
use shohin_tiles::{Layout, WORD_BYTES};

use super::int_dots::unrolled;
use super::prefetch;
use super::product::Product;
use crate::isa::Tier;
use crate::matrix::BAND_STRIPS;
use crate::memory::Aligned;
use crate::records::{Record, SPAN_COLUMNS};
use crate::simd::{Kernel, LANES, Simd};

/// The tokens that share a vector. Lane `i` has token `i` in its low half, and token `LANES + i` in its high half.
pub const TABLE_TOKENS: usize = 2 * LANES;
/// The most strips that share a table. Their sums and totals, 230 KiB, must stay in the L2 cache.
pub const TABLE_STRIPS: usize = 64;
const UNROLLED_ROWS: usize = 4;
/// The most words in a tile.
const MAX_WORDS: usize = Layout::Ternary.code_bytes() / WORD_BYTES;

/// A 16-bit number for each token.
type Line = Aligned<[u8; WORD_BYTES]>;

/// The weights in each of the indices that a row's 32 bits of a word are cut into. Their tables take up to 21 KiB, which
/// leaves room in the L1 cache for the sums that stream through it.
const fn index_weights(layout: Layout) -> &'static [usize] {
    if layout.bits() == 1 { &[6, 6, 5, 5, 5, 5] } else { &[4, 4, 4, 4] }
}

/// The distance between tables. A ternary index is at most 0b10101010, and most below that hold a code 3 and never
/// come. An odd distance spreads the lines that are used over the cache's sets.
const fn table_stride(layout: Layout) -> usize {
    if layout.bits() == 1 { 64 } else { 179 }
}

/// The indices that three ternary weights can make, in rising order.
const TERNARY_INDICES: [usize; 27] = {
    let (mut indices, mut number) = ([0; 27], 0);
    while number < indices.len() {
        indices[number] = (number % 3) | (number / 3 % 3) << 2 | (number / 9) << 4;
        number += 1;
    }
    indices
};

/// With room for any byte as an index into the last table, which spares a bounds check.
type Tables = [Line; 3 * table_stride(Layout::Ternary) + 256];

/// One thread's memory. All but the totals are for the current span.
#[derive(Zeroable)]
struct Scratch {
    tables: Tables,
    inputs: Inputs,
    /// Each word of each strip's tile, as 32 bits for each row.
    words: Aligned<[[[u32; LANES]; TABLE_STRIPS]; MAX_WORDS]>,
    weight_scales: Aligned<[[f32; LANES]; TABLE_STRIPS]>,
    sums: [[Line; LANES]; TABLE_STRIPS],
    totals: Aligned<[[[[f32; LANES]; 2]; LANES]; TABLE_STRIPS]>,
}

/// The tokens' records for one span, transposed.
#[derive(Zeroable)]
struct Inputs {
    columns: [Line; SPAN_COLUMNS],
    offsets: Line,
    scales: [[f32; LANES]; 2],
}

thread_local!(static SCRATCH: RefCell<Box<Scratch>> = RefCell::new(zeroed_box()));

/// A product of at most [`TABLE_STRIPS`] strips and [`TABLE_TOKENS`] tokens. `L` is the number of [`Layout::Binary`], or
/// of [`Layout::Ternary`] for a matrix with no weight of +2.
pub fn multiply<const L: usize>(tier: Tier, product: &Product<'_>) {
    assert!(product.packing().layout == Layout::ALL[L] && !product.target.matrix.has_twos);
    assert!(product.strips.len() <= TABLE_STRIPS && product.tokens.len() <= TABLE_TOKENS);
    SCRATCH.with_borrow_mut(|scratch| tier.run(TokenTables::<L> { product, scratch }));
}

struct TokenTables<'a, const L: usize> {
    product: &'a Product<'a>,
    scratch: &'a mut Scratch,
}

impl<const L: usize> Kernel for TokenTables<'_, L> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { product, scratch } = self;
        let strips = product.strips.len();
        let last_word = const { Layout::ALL[L].code_bytes() / WORD_BYTES - 1 };
        scratch.totals.0[..strips].fill(Zeroable::zeroed());
        for span in 0..product.input.width() / SPAN_COLUMNS {
            scratch.inputs.transpose(s, product, span);
            scratch.gather_tiles::<S, L>(s, product, span);
            scratch.add_word::<S, L, true, false>(s, product, span, 0);
            for word in 1..last_word {
                scratch.add_word::<S, L, false, false>(s, product, span, word);
            }
            scratch.add_word::<S, L, false, true>(s, product, span, last_word);
        }
        let bands = scratch.totals.0[..strips].chunks(BAND_STRIPS);
        for (band, first) in bands.zip(product.strips.clone().step_by(BAND_STRIPS)) {
            for (n, token) in product.tokens.clone().enumerate() {
                for (rows, strip) in band.iter().zip(first..) {
                    product.prefetch_output(s, token, strip + BAND_STRIPS);
                    let totals = from_fn(|row| rows[row].as_flattened()[n % TABLE_TOKENS]);
                    product.epilogue(s, token, strip, s.load(&totals));
                }
            }
        }
    }
}

impl Inputs {
    /// The lanes of any missing tokens get zeros.
    #[inline(always)]
    fn transpose<S: Simd>(&mut self, s: S, product: &Product<'_>, span: usize) {
        let next_span = (span + 1) % (product.input.width() / SPAN_COLUMNS);
        let mut quads = Aligned([[0; TABLE_TOKENS]; SPAN_COLUMNS / 4]);
        let mut offsets = [[0; 2]; LANES];
        for (n, token) in (0..TABLE_TOKENS).zip(product.tokens.clone()) {
            let Record { codes, offset, scale } = product.record(token, span);
            prefetch(s, product.record(token, next_span));
            for (quads, &quad) in quads.0.iter_mut().zip(codes.as_chunks().0) {
                quads[n] = i32::from_le_bytes(quad);
            }
            offsets[n % LANES][n / LANES] = *offset as i16;
            self.scales[n / LANES][n % LANES] = *scale;
        }
        self.offsets = Aligned(cast(offsets));
        for (columns, quads) in self.columns.as_chunks_mut::<4>().0.iter_mut().zip(&quads.0) {
            // Left to itself the optimiser vectorises across the quads, with gathers that are ten times slower.
            let quads = std::hint::black_box(quads);
            for (byte, column) in columns.iter_mut().enumerate() {
                let code = |token: usize| quads[token] << (24 - 8 * byte) >> 24;
                let lanes: [i32; LANES] = from_fn(|lane| code(lane) & 0xffff | code(LANES + lane) << 16);
                *column = Aligned(cast(lanes));
            }
        }
    }
}

impl Scratch {
    /// Copies every strip's tile for `span`, so that each word of them all is one run of memory.
    #[inline(always)]
    fn gather_tiles<S: Simd, const L: usize>(&mut self, s: S, product: &Product<'_>, span: usize) {
        let layout = const { Layout::ALL[L] };
        for (index, strip) in (0..TABLE_STRIPS).zip(product.strips.clone()) {
            let tile = &product.target.tiles(strip)[span * layout.tile_bytes()..][..layout.tile_bytes()];
            let (words, scales) = tile.as_chunks::<WORD_BYTES>();
            for (word, gathered) in words.iter().zip(&mut self.words.0) {
                gathered[index] = if product.packing().transposed {
                    from_fn(|row| (0..4).map(|byte| u32::from(word[byte * LANES + row]) << (8 * byte)).sum())
                } else {
                    cast(*word)
                };
            }
            let scales: &[u8; 2 * LANES] = &scales.as_chunks().0[0];
            s.store(s.load_f16(cast_ref(scales)), &mut self.weight_scales.0[index]);
        }
    }

    /// Makes the tables for one word, and adds what each row finds in them to its sum. After the span's `LAST` word,
    /// the sum is scaled into the row's total.
    #[inline(always)]
    fn add_word<S: Simd, const L: usize, const FIRST: bool, const LAST: bool>(
        &mut self,
        s: S,
        product: &Product<'_>,
        span: usize,
        word: usize,
    ) {
        let Self { tables, inputs, words, weight_scales, sums, totals } = self;
        let layout = const { Layout::ALL[L] };
        tabulate::<S, L>(s, tables, &inputs.columns[word * 32 / layout.bits()..]);
        let offsets = s.load_bytes(&inputs.offsets.0);
        let input_scales = [s.load(&inputs.scales[0]), s.load(&inputs.scales[1])];
        for (index, strip) in (0..TABLE_STRIPS).zip(product.strips.clone()) {
            let next_tile =
                product.target.tiles(strip).as_ptr().wrapping_add((span + 1) * layout.tile_bytes());
            s.prefetch(next_tile.wrapping_add(word * WORD_BYTES));
            if LAST {
                s.prefetch(next_tile.wrapping_add(layout.code_bytes()));
            }
            for first_row in (0..LANES).step_by(UNROLLED_ROWS) {
                unrolled!(offset below UNROLLED_ROWS => {
                    let row = first_row + offset;
                    let stored = &mut sums[index][row].0;
                    let start = if FIRST { offsets } else { s.load_bytes(stored) };
                    let sum = look_up::<S, L>(s, tables, words.0[word][index][row], start);
                    if LAST {
                        let sums = s.split_halves(sum);
                        let weight_scale = s.splat(weight_scales.0[index][row]);
                        for half in 0..2 {
                            let total = &mut totals.0[index][row][half];
                            let scale = s.mul(weight_scale, input_scales[half]);
                            s.store(s.fma(s.to_floats(sums[half]), scale, s.load(total)), total);
                        }
                    } else {
                        s.store_bytes(sum, stored);
                    }
                });
            }
        }
    }
}

/// Fills the tables for a word whose inputs start at `columns`. A table grows by one weight at a time, each new
/// entry being an earlier one plus that weight's input.
#[inline(always)]
fn tabulate<S: Simd, const L: usize>(s: S, tables: &mut Tables, columns: &[Line]) {
    let layout = const { Layout::ALL[L] };
    let bits = layout.bits();
    let (codes, byte_weights) = (bits + 1, 8 / bits);
    let mut first_weight = 0;
    for (number, &weights) in index_weights(layout).iter().enumerate() {
        let table = &mut tables[number * table_stride(layout)..][..256];
        table[0] = Zeroable::zeroed();
        unrolled!(place below 6 => {
            if place < weights {
                let weight = first_weight + place;
                let mut input = s.load_bytes(&columns[weight % byte_weights * 4 + weight / byte_weights].0);
                if bits == 1 {
                    // A stored 1 is the code 2.
                    input = s.add_halves(input, input);
                }
                for earlier in 0..codes.pow(place as u32) {
                    let earlier = if bits == 1 { earlier } else { TERNARY_INDICES[earlier] };
                    let mut sum = s.load_bytes(&table[earlier].0);
                    for code in 1..codes {
                        sum = s.add_halves(sum, input);
                        s.store_bytes(sum, &mut table[code << (place * bits) | earlier].0);
                    }
                }
            }
        });
        first_weight += weights;
    }
}

/// Adds to `sum` the entries that one row's 32 bits of a word pick out.
#[inline(always)]
fn look_up<S: Simd, const L: usize>(s: S, tables: &Tables, codes: u32, mut sum: S::Ints) -> S::Ints {
    let layout = const { Layout::ALL[L] };
    let mut shift = 0;
    for (number, weights) in index_weights(layout).iter().enumerate() {
        let bits = weights * layout.bits();
        let index = (codes >> shift) as usize % (1 << bits);
        sum = s.add_halves(sum, s.load_bytes(&tables[number * table_stride(layout) + index].0));
        shift += bits;
    }
    sum
}
