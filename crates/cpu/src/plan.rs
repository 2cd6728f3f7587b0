//! Every choice of how a matrix is multiplied: its packing, its kernel, and the blocking for caches and registers.
//!
//! [`packing`] is asked once, when a matrix is loaded, and [`Plan::new`] for each product. No choice made here
//! changes a bit of the result.

use shohin_tiles::{Layout, Packing};

use crate::isa::Tier;
use crate::kernels::int_dots::SpanSums;
use crate::kernels::product::Product;
use crate::kernels::token_tables::{self, TABLE_STRIPS, TABLE_TOKENS};
use crate::matrix::{BAND_STRIPS, Matrix};
use crate::records::{PANEL_TOKENS, RecordFormat};
use crate::simd;
#[cfg(target_arch = "x86_64")]
use crate::simd::Simd;

/// The weights that stay in the L2 cache while every token passes over them.
const CACHED_WEIGHT_BYTES: usize = 256 << 10;
/// Less work than this, in bytes of weights times tokens, is not worth handing to another thread.
const MIN_CHUNK_BYTES: usize = 16 << 10;
/// Up to this many tokens share a single pass over the weights, on every tier.
const SINGLE_PASS_TOKENS: usize = 4;
/// With this many units of work for each thread, it matters little if they do not divide evenly.
const AMPLE_UNITS_PER_THREAD: usize = 4;
/// The strips that share one span's look-up tables.
const LOOKUP_STRIPS: usize = 32;
/// Token tables cost the same for any number of tokens up to 32. From this many on, they beat the other kernels.
const MIN_TABLE_TOKENS: usize = 22;
/// Fewer strips than this do not repay the making of a token table.
const MIN_TABLE_STRIPS: usize = 8;

const BINARY: usize = Layout::Binary as usize;
const TERNARY: usize = Layout::Ternary as usize;

/// The fastest packing on `tier` for weights that `layout` can hold. If their values turn out not to fit it, the
/// loader falls back to the plain layout that the packer names.
pub fn packing(tier: Tier, layout: Layout) -> Packing {
    match (tier, layout) {
        // Without VNNI, looking sums up in a table beats multiplying by binary weights.
        #[cfg(target_arch = "x86_64")]
        (Tier::Avx512Bw(_) | Tier::Avx2(_), Layout::Binary) => Packing { layout, transposed: true },
        // With VBMI, five weights to a byte unpack quickly enough to be worth the memory traffic that they save.
        #[cfg(target_arch = "x86_64")]
        (Tier::Amx(_) | Tier::Avx512(_), Layout::Ternary) if simd::Avx512Vbmi::detect().is_some() => {
            Layout::Trits.into()
        }
        _ => layout.into(),
    }
}

/// How to multiply one matrix by some number of tokens.
pub struct Plan {
    /// The kernel for a few tokens, and for any part of the product that is too small for `wide`.
    narrow: MatmulKernel,
    wide: Option<WideKernel>,
    /// How the input is quantised. Float matrices read the input as it is.
    pub records: Option<RecordFormat>,
    /// Whether the kernel reads the records of each two tokens interleaved.
    pub interleaves_tokens: bool,
    pub blocking: Blocking,
}

type MatmulKernel = fn(&Product<'_>);

/// A kernel that first does some work for many rows or tokens to share.
#[derive(Clone, Copy)]
struct WideKernel {
    kernel: fn(Tier, &Product<'_>),
    /// The tokens that it takes at a time: the fewest for which it pays, and the most.
    tokens: [usize; 2],
    /// Likewise for bands.
    bands: [usize; 2],
}

/// How a product is divided among the threads. Sizes are in bands of rows.
pub enum Blocking {
    /// For decoding: a thread takes at least `min_chunk` bands, and runs all the tokens over `block` at a time.
    ByRows { min_chunk: usize, block: usize },
    /// For prefill.
    ByRowsAndTokens(Grid),
}

/// A unit of work is a block of bands times a group of tokens.
pub struct Grid {
    pub group_tokens: usize,
    /// The fewest bands in a block, and the most.
    block: [usize; 2],
    /// More units let a fast thread make up for a slow one, but mean smaller blocks.
    min_units_per_thread: usize,
}

impl Grid {
    /// How many blocks to cut `bands` into. Large ones are the most efficient, so it is the fewest that keep every thread
    /// equally busy.
    pub fn blocks(&self, bands: usize, groups: usize, threads: usize) -> usize {
        let [smallest, largest] = self.block;
        let fewest = bands.div_ceil(largest);
        let most = (bands / smallest).max(fewest);
        let is_enough = |units: usize| {
            let per_thread = if units.is_multiple_of(threads) {
                self.min_units_per_thread
            } else {
                AMPLE_UNITS_PER_THREAD
            };
            units >= per_thread * threads
        };
        (fewest..most).find(|blocks| is_enough(blocks * groups)).unwrap_or(most)
    }
}

impl Plan {
    #[inline]
    pub fn new(tier: Tier, matrix: &Matrix, tokens: usize) -> Self {
        let Packing { layout, transposed } = matrix.packing;
        let wide = wide_kernel(tier, matrix).filter(|wide| tokens >= wide.tokens[0]);
        let cached_bands = (CACHED_WEIGHT_BYTES / matrix.band_bytes()).max(1);
        let min_chunk = MIN_CHUNK_BYTES.div_ceil(matrix.band_bytes() * tokens.max(1));
        let by_panels = |bands| {
            Blocking::ByRowsAndTokens(Grid {
                group_tokens: PANEL_TOKENS,
                block: [1, bands],
                min_units_per_thread: AMPLE_UNITS_PER_THREAD,
            })
        };
        let blocking = match (wide, tokens) {
            (Some(wide), _) => Blocking::ByRowsAndTokens(Grid {
                group_tokens: wide.tokens[1],
                block: wide.bands,
                min_units_per_thread: 1,
            }),
            _ if transposed => by_panels(LOOKUP_STRIPS / BAND_STRIPS),
            // Each weight is read once, so nothing is gained from the cache.
            (_, ..=SINGLE_PASS_TOKENS) => Blocking::ByRows { min_chunk, block: usize::MAX },
            (_, ..=PANEL_TOKENS) => Blocking::ByRows { min_chunk, block: cached_bands },
            _ => by_panels(cached_bands),
        };
        let (narrow, interleaves_tokens) = narrow_kernel(tier, layout);
        let records = (!layout.is_float()).then(|| RecordFormat::of(layout));
        Self { narrow, wide, records, interleaves_tokens, blocking }
    }

    pub fn run(&self, tier: Tier, product: &Product<'_>) {
        let Some(WideKernel { kernel, tokens, bands }) = self.wide else { return (self.narrow)(product) };
        for part in product.in_parts(bands[1], tokens[1]) {
            if part.tokens().len() >= tokens[0] && part.bands() >= bands[0] {
                kernel(tier, &part);
            } else {
                (self.narrow)(&part);
            }
        }
    }
}

/// The kernel for many tokens, if the tier has one for this matrix that is faster than its dot products.
fn wide_kernel(tier: Tier, matrix: &Matrix) -> Option<WideKernel> {
    let layout = matrix.packing.layout;
    let kernel = match (tier, layout) {
        #[cfg(target_arch = "x86_64")]
        (Tier::Amx(_), _) => return amx::kernel(layout),
        // A table has no entry for a weight of +2.
        _ if matrix.has_twos => return None,
        // These multiply, or shuffle bytes, at least as fast as they can load table entries.
        #[cfg(target_arch = "x86_64")]
        (Tier::Avx512(_) | Tier::AvxVnni(_), Layout::Ternary) | (Tier::Avx512Bw(_), _) => return None,
        #[cfg(target_arch = "aarch64")]
        (Tier::I8mm(_), _) => return None,
        // The reference stays plain.
        (Tier::Portable(_), _) => return None,
        (_, Layout::Binary) => token_tables::multiply::<BINARY>,
        (_, Layout::Ternary) => token_tables::multiply::<TERNARY>,
        _ => return None,
    };
    let bands = [MIN_TABLE_STRIPS, TABLE_STRIPS].map(|strips| strips / BAND_STRIPS);
    Some(WideKernel { kernel, tokens: [MIN_TABLE_TOKENS, TABLE_TOKENS], bands })
}

#[cfg(target_arch = "x86_64")]
mod amx {
    use super::*;
    use crate::kernels::amx_product::{AMX_TOKENS, UnpackTile, multiply};

    /// AMX takes as long for one token as for 16, and needs the weights stored as bytes. With fewer than four tokens,
    /// VNNI is quicker.
    const TOKENS: [usize; 2] = [4, AMX_TOKENS];

    pub(super) fn kernel(layout: Layout) -> Option<WideKernel> {
        let kernel = match layout {
            Layout::Binary => run::<simd::Avx512<true>, BINARY>,
            Layout::Ternary => run::<simd::Avx512<true>, TERNARY>,
            Layout::Trits => run::<simd::Avx512Vbmi, { Layout::Trits as usize }>,
            _ => return None,
        };
        Some(WideKernel { kernel, tokens: TOKENS, bands: [1, 1] })
    }

    fn run<S: UnpackTile, const L: usize>(tier: Tier, product: &Product<'_>) {
        let (Tier::Amx(amx), Some(s)) = (tier, S::detect()) else { unreachable!("the plan is for AMX") };
        multiply::<S, L>(s, amx.registers(), product);
    }
}

/// The kernel for a few tokens, and whether it reads them interleaved. Only the kernels named here are compiled.
fn narrow_kernel(tier: Tier, layout: Layout) -> (MatmulKernel, bool) {
    match tier {
        #[cfg(target_arch = "x86_64")]
        Tier::Amx(amx) => narrow_kernel(Tier::Avx512(amx.vectors()), layout),
        #[cfg(target_arch = "x86_64")]
        Tier::Avx512(_) if layout == Layout::Trits => {
            (dots::<simd::Avx512Vbmi, { Layout::Trits as usize }>, false)
        }
        #[cfg(target_arch = "x86_64")]
        Tier::Avx512(s) => by_layout(s, layout, dots::<simd::Avx512<true>, BINARY>),
        #[cfg(target_arch = "x86_64")]
        Tier::AvxVnni(s) => by_layout(s, layout, dots::<simd::Avx2<true>, BINARY>),
        #[cfg(target_arch = "x86_64")]
        Tier::Avx512Bw(s) => by_layout(s, layout, lookups::<simd::Avx512<false>>),
        #[cfg(target_arch = "x86_64")]
        Tier::Avx2(s) => by_layout(s, layout, lookups::<simd::Avx2<false>>),
        #[cfg(target_arch = "aarch64")]
        Tier::I8mm(s) => by_layout(s, layout, dots::<simd::Neon<true, true>, BINARY>),
        #[cfg(target_arch = "aarch64")]
        Tier::Dotprod(s) => by_layout(s, layout, dots::<simd::Neon<true, false>, BINARY>),
        #[cfg(target_arch = "aarch64")]
        Tier::Neon(s) => by_layout(s, layout, dots::<simd::Neon<false, false>, BINARY>),
        #[cfg(target_feature = "simd128")]
        Tier::Simd128(s) => by_layout(s, layout, dots::<simd::Simd128, BINARY>),
        Tier::Portable(s) => by_layout(s, layout, dots::<simd::Portable, BINARY>),
    }
}

/// One row of the table in [`narrow_kernel`]: `binary` for binary weights, and dot products for all others.
fn by_layout<S: SpanSums<FloatTier: SpanSums>>(
    _: S,
    layout: Layout,
    binary: MatmulKernel,
) -> (MatmulKernel, bool) {
    use Layout::*;
    let kernel = match layout {
        Binary => binary,
        Ternary => dots::<S, TERNARY>,
        Ternary64 => dots::<S, { Ternary64 as usize }>,
        Nibble => dots::<S, { Nibble as usize }>,
        NibbleWithMinimum => dots::<S, { NibbleWithMinimum as usize }>,
        Byte => dots::<S, { Byte as usize }>,
        ByteWithMinimum => dots::<S, { ByteWithMinimum as usize }>,
        Byte16 => dots::<S, { Byte16 as usize }>,
        Byte16WithMinimum => dots::<S, { Byte16WithMinimum as usize }>,
        F32 => dots::<S::FloatTier, { F32 as usize }>,
        F16 => dots::<S::FloatTier, { F16 as usize }>,
        Bf16 => dots::<S::FloatTier, { Bf16 as usize }>,
        Trits | Base3 => unreachable!("this tier does not pack five weights to a byte"),
    };
    (kernel, S::INTERLEAVES_TOKENS)
}

/// The blocking of the look-up kernel. One token is bound by memory, which is slower with more streams, so it takes
/// half as many strips.
#[cfg(target_arch = "x86_64")]
fn lookups<S: simd::ByteShuffle>(product: &Product<'_>) {
    crate::kernels::lookups::multiply::<S, { LOOKUP_STRIPS / 2 }, LOOKUP_STRIPS>(product);
}

/// The register blocking of the dot-product kernels. Each pass takes `R` strips by `N` tokens, with as many tokens
/// as the registers hold, since they share the unpacking. Wide passes come first, so that none straddles two panels.
fn dots<S: SpanSums, const L: usize>(product: &Product<'_>) {
    let s = S::detect().expect("the plan is for this processor");
    let mut token = product.tokens().start;
    while token < product.tokens().end {
        let left = product.tokens().end - token;
        token += if S::HAS_32_VECTORS {
            match left {
                1 => product.pass::<S, L, 4, 1>(s, token),
                2 => product.pass::<S, L, 4, 2>(s, token),
                3 => product.pass::<S, L, 4, 3>(s, token),
                4 => product.pass::<S, L, 4, 4>(s, token),
                5 => product.pass::<S, L, 2, 5>(s, token),
                6 => product.pass::<S, L, 2, 6>(s, token),
                7 => product.pass::<S, L, 2, 7>(s, token),
                _ => product.pass::<S, L, 2, 8>(s, token),
            }
        } else {
            match left {
                1 => product.pass::<S, L, 2, 1>(s, token),
                2 => product.pass::<S, L, 1, 2>(s, token),
                3 => product.pass::<S, L, 1, 3>(s, token),
                _ if const { Layout::ALL[L].bits() > S::EIGHT_TOKEN_BITS } => {
                    product.pass::<S, L, 1, 4>(s, token)
                }
                4 => product.pass::<S, L, 1, 4>(s, token),
                5 => product.pass::<S, L, 1, 5>(s, token),
                6 => product.pass::<S, L, 1, 6>(s, token),
                7 => product.pass::<S, L, 1, 7>(s, token),
                _ => product.pass::<S, L, 1, 8>(s, token),
            }
        };
    }
}
