//! The product of binary or ternary weights with several tokens, on [AMX](crate::simd::amx).
//!
//! A tile's codes, unpacked to a byte each, fill two matrix registers, already in the order that AMX wants. So a span of
//! one strip and 16 tokens is two matrix products. Its sums are then stored, and scaled as in
//! [`int_dots`](super::int_dots).

use bytemuck::{Zeroable, cast_ref};
use shohin_tiles::{Layout, WORD_BYTES};

use super::PREFETCH_BYTES;
use super::int_dots::unpack;
use super::product::Product;
use crate::matrix::BAND_STRIPS;
use crate::memory::Aligned;
use crate::records::SPAN_COLUMNS;
use crate::simd::amx::{MatrixRegisters, REGISTER_ROWS, ROW_BYTES, Register};
use crate::simd::{self, Kernel, LANES, Simd};

/// The most tokens that share an unpacked band. Their totals, 16 KiB, stay in the L1 cache beside it.
pub const AMX_TOKENS: usize = 64;

/// Registers 0 to 3 hold the sums of a band's strips.
const INPUTS: usize = 4;
/// Two registers take turns to hold codes, so that one is loaded while the other is multiplied.
const CODES: [usize; 2] = [5, 6];

/// The first 64 columns of a span, and the second.
pub type Halves = [Register; 2];

/// An instruction set that can unpack tiles for AMX.
pub trait UnpackTile: Simd {
    /// Row `q` of `out` gets quad `q`: the codes of columns `4q` to `4q + 3`, for each row of the strip in turn.
    #[inline(always)]
    fn unpack_tile<const L: usize>(self, tile: &[u8], out: &mut Halves) {
        let fields = const { 8 / Layout::ALL[L].bits() };
        for (index, word) in tile.as_chunks::<WORD_BYTES>().0.iter().enumerate() {
            self.prefetch(word.as_ptr().wrapping_add(PREFETCH_BYTES));
            let packed = self.load_bytes(word);
            for field in 0..fields {
                self.store_bytes(
                    unpack::<Self, L>(self, packed, field),
                    quad_mut(out, index * fields + field),
                );
            }
        }
    }
}

impl UnpackTile for simd::Avx512<true> {}
#[cfg(test)]
impl UnpackTile for simd::Portable {}

#[inline(always)]
pub fn quad_mut(halves: &mut Halves, quad: usize) -> &mut [u8; ROW_BYTES] {
    &mut halves[quad / REGISTER_ROWS].0[quad % REGISTER_ROWS]
}

/// A product of at most [`AMX_TOKENS`] tokens with a matrix in layout number `L`, which has spans of 128 columns.
pub fn multiply<S: UnpackTile, const L: usize>(s: S, registers: impl MatrixRegisters, product: &Product<'_>) {
    assert!(product.packing() == Layout::ALL[L].into() && product.tokens.len() <= AMX_TOKENS);
    s.enter(Bands::<S, _, L> { simd: s, registers, product });
}

struct Bands<'a, S, M, const L: usize> {
    /// The instruction set that `run` is given, with its [`UnpackTile`] bound.
    simd: S,
    registers: M,
    product: &'a Product<'a>,
}

impl<S: UnpackTile, M: MatrixRegisters, const L: usize> Kernel for Bands<'_, S, M, L> {
    type Output = ();

    #[inline(always)]
    fn run<Same: Simd>(self, _: Same) {
        let Self { simd: s, mut registers, product } = self;
        let layout = const { Layout::ALL[L] };
        let tokens = &product.tokens;
        let mut codes = <[Halves; BAND_STRIPS]>::zeroed();
        let mut inputs = Halves::zeroed();
        let mut sums = <[Register; BAND_STRIPS]>::zeroed();
        let mut totals = Aligned([[[0.0; LANES]; BAND_STRIPS]; AMX_TOKENS]);
        let totals = &mut totals.0[..tokens.len()];
        for first in product.strips.clone().step_by(BAND_STRIPS) {
            totals.fill(Zeroable::zeroed());
            for span in 0..product.input.width() / SPAN_COLUMNS {
                let mut weight_scales = [s.splat(0.0); BAND_STRIPS];
                for r in 0..BAND_STRIPS {
                    let tile =
                        &product.target.tiles(first + r)[span * layout.tile_bytes()..][..layout.tile_bytes()];
                    s.unpack_tile::<L>(tile, &mut codes[r]);
                    let scales: &[u8; 2 * LANES] = &tile[layout.code_bytes()..].as_chunks().0[0];
                    s.prefetch(scales.as_ptr().wrapping_add(PREFETCH_BYTES));
                    weight_scales[r] = s.load_f16(cast_ref(scales));
                }
                for (totals, token) in
                    totals.chunks_mut(REGISTER_ROWS).zip(tokens.clone().step_by(REGISTER_ROWS))
                {
                    // Rows past the last token keep old inputs, and their sums are not read.
                    for n in 0..totals.len() {
                        let halves = product.record(token + n, span).codes.as_chunks().0;
                        (inputs[0].0[n], inputs[1].0[n]) = (halves[0], halves[1]);
                    }
                    span_sums(&mut registers, &inputs, &codes, &mut sums);
                    for (n, totals) in totals.iter_mut().enumerate() {
                        let record = product.record(token + n, span);
                        for r in 0..BAND_STRIPS {
                            // Whole numbers this small add up exactly.
                            let sum = s
                                .add(s.to_floats(s.load_bytes(&sums[r].0[n])), s.splat(record.offset as f32));
                            let scale = s.mul(weight_scales[r], s.splat(record.scale));
                            s.store(s.fma(sum, scale, s.load(&totals[r])), &mut totals[r]);
                        }
                    }
                }
            }
            for (totals, token) in totals.iter().zip(tokens.clone()) {
                for (total, strip) in totals.iter().zip(first..) {
                    product.epilogue(s, token, strip, s.load(total));
                }
            }
        }
    }
}

/// Row `n` of `sums[r]` becomes token `n` times the codes of strip `r`. A product takes three times as long to finish as
/// to issue, so the strips take turns.
#[inline(always)]
fn span_sums(
    registers: &mut impl MatrixRegisters,
    inputs: &Halves,
    codes: &[Halves; BAND_STRIPS],
    sums: &mut [Register; BAND_STRIPS],
) {
    /// A register's number must be a constant.
    macro_rules! each_strip {
        ($strip:ident => $body:block) => { each_strip!($strip, $body, 0 1 2 3) };
        ($strip:ident, $body:block, $($value:literal)*) => {$({
            const $strip: usize = $value;
            $body
        })*};
    }
    each_strip!(R => { registers.zero::<R>() });
    for half in 0..2 {
        registers.load::<INPUTS>(&inputs[half]);
        each_strip!(R => {
            registers.load::<{ CODES[R % 2] }>(&codes[R][half]);
            registers.multiply::<R, INPUTS, { CODES[R % 2] }>();
        });
    }
    each_strip!(R => { registers.store::<R>(&mut sums[R]) });
}

#[cfg(test)]
mod tests {
    use shohin_backend::Backend;
    use shohin_formats::BlockType::{self, Q1_0, Q2_0};
    use shohin_testkit::{GgufFile, Random, bits, pack_ternary, random_blocks};

    use super::*;
    use crate::kernels::product::{Epilogue, Target};
    use crate::kernels::quantize::Quantize;
    use crate::memory::{Block, Shared};
    use crate::records::RecordFormat;
    use crate::simd::amx::ModelRegisters;
    use crate::{Cpu, Isa};

    const COLUMNS: usize = 384;
    const ROWS: usize = 83;

    /// Runs the kernel on the model of the registers, with the packing that `isa` has, against the portable dot products.
    fn check<S: UnpackTile, const L: usize>(s: S, isa: Isa, block_type: BlockType, data: Vec<u8>) {
        let mut file = GgufFile::default();
        file.add("matrix", &[COLUMNS, ROWS], block_type, data);
        let tensor = &file.open().unwrap().tensors["matrix"];
        let matrix = Cpu::new(Some(isa), 1).unwrap().load_matrix(tensor, None).unwrap();
        let mut cpu = Cpu::new(Some(Isa::Portable), 1).unwrap();
        let plain = cpu.load_matrix(tensor, None).unwrap();
        for tokens in [4, 16, 21, AMX_TOKENS + 9] {
            let [mut input, mut expected, mut out] =
                [COLUMNS, ROWS, ROWS].map(|width| cpu.new_buffer(tokens, width).unwrap());
            let mut values = Random::new(tokens as u64).floats(tokens * COLUMNS, -3.0, 3.0);
            values[..COLUMNS].fill(-1.0);
            cpu.write(&values, &mut input);
            cpu.project((&input).into(), [(&plain, &mut expected)]);

            let format = RecordFormat::of(Layout::ALL[L]);
            let mut records = Block::new(format.bytes(tokens, COLUMNS)).unwrap();
            for token in 0..tokens {
                // SAFETY: nothing else uses the records.
                s.enter(unsafe {
                    Quantize::new(input.row(token), token, format, Shared::new(records.as_mut_slice()))
                });
            }
            let target =
                Target { matrix: &matrix, strips: None, out: out.share(tokens), epilogue: Epilogue::Store };
            // SAFETY: nothing else uses the output.
            let product =
                unsafe { Product::new(target, 0..target.bands(), 0..tokens, &input, records.as_slice()) };
            for part in product.in_parts(target.bands(), AMX_TOKENS) {
                multiply::<S, L>(s, ModelRegisters([Aligned([[0x5a; _]; _]); _]), &part);
            }
            for token in 0..tokens {
                assert_eq!(
                    bits(out.row(token)),
                    bits(expected.row(token)),
                    "{block_type}, token {token} of {tokens}"
                );
            }
        }
    }

    #[test]
    fn amx_on_a_model_of_its_registers_matches_the_dot_products() {
        let mut random = Random::new(1);
        let mut ternary = |values: usize| {
            let codes = Vec::from_iter((0..ROWS * COLUMNS).map(|_| random.below(values) as i8 - 1));
            pack_ternary(Q2_0, &codes, &random.floats(codes.len() / 128, 0.01, 0.04), 128)
        };
        check::<_, { Layout::Ternary as usize }>(simd::Portable, Isa::Portable, Q2_0, ternary(4));
        if let Some(s) = simd::Avx512Vbmi::detect() {
            check::<_, { Layout::Trits as usize }>(s, Isa::Avx512, Q2_0, ternary(3));
        }
        let binary = random_blocks(Q1_0, ROWS * COLUMNS, 0.05, &mut random);
        check::<_, { Layout::Binary as usize }>(simd::Portable, Isa::Portable, Q1_0, binary);
    }
}
