//! Every choice of how a matrix is multiplied: its packing, its kernel, and the blocking for caches and registers.
//!
//! [`packing`] is asked once, when a matrix is loaded, and [`Plan::new`] for each product. No choice made here
//! changes a bit of the result.

use shohin_tiles::{Layout, Packing};

use crate::isa::Tier;
use crate::kernels::int_dots::SpanSums;
use crate::kernels::product::Product;
use crate::matrix::{BAND_STRIPS, Matrix};
use crate::records::{PANEL_TOKENS, RecordFormat};
use crate::simd;

/// The weights that stay in the L2 cache while every token passes over them.
const CACHED_WEIGHT_BYTES: usize = 256 << 10;
/// Less work than this, in bytes of weights times tokens, is not worth handing to another thread.
const MIN_CHUNK_BYTES: usize = 32 << 10;
/// Up to this many tokens share a single pass over the weights, on every tier.
const SINGLE_PASS_TOKENS: usize = 4;
/// Each thread gets at least this many units of prefill work, so that a slow one delays the others little.
const MIN_UNITS_PER_THREAD: usize = 4;
/// The strips that share one span's look-up tables.
const LOOKUP_STRIPS: usize = 32;

/// The fastest packing on `tier` for weights that `layout` can hold. If their values turn out not to fit it, the
/// loader falls back to the plain layout that the packer names.
pub fn packing(tier: Tier, layout: Layout) -> Packing {
    match (tier, layout) {
        // Without VNNI, looking sums up in a table beats multiplying by binary weights.
        #[cfg(target_arch = "x86_64")]
        (Tier::Avx512Bw(_) | Tier::Avx2(_), Layout::Binary) => Packing { layout, transposed: true },
        // With VBMI, five weights to a byte unpack quickly enough to be worth the memory traffic that they save.
        #[cfg(target_arch = "x86_64")]
        (Tier::Avx512(_), Layout::Ternary) if <simd::Avx512Vbmi as simd::Simd>::detect().is_some() => {
            Layout::Trits.into()
        }
        _ => layout.into(),
    }
}

/// How to multiply one matrix by some number of tokens.
pub struct Plan {
    pub kernel: MatmulKernel,
    /// How the input is quantised. Float matrices read the input as it is.
    pub records: Option<RecordFormat>,
    /// Whether the kernel reads the records of each two tokens interleaved.
    pub interleaves_tokens: bool,
    pub blocking: Blocking,
}

pub type MatmulKernel = fn(Product<'_>);

/// How a product is divided among the threads. Sizes are in bands of rows.
pub enum Blocking {
    /// For decoding: a thread takes at least `min_chunk` bands, and runs all the tokens over `block` at a time.
    ByRows { min_chunk: usize, block: usize },
    /// For prefill: a thread takes a block of up to `max_block` bands, for one or more panels of tokens.
    ByRowsAndTokens { max_block: usize },
}

impl Plan {
    #[inline]
    pub fn new(tier: Tier, matrix: &Matrix, tokens: usize) -> Self {
        let Packing { layout, transposed } = matrix.packing;
        let cached_bands = (CACHED_WEIGHT_BYTES / matrix.band_bytes()).max(1);
        let min_chunk = MIN_CHUNK_BYTES.div_ceil(matrix.band_bytes() * tokens.max(1));
        let blocking = match (transposed, tokens) {
            (true, _) => Blocking::ByRowsAndTokens { max_block: LOOKUP_STRIPS / BAND_STRIPS },
            // Each weight is read once, so nothing is gained from the cache, and long streams prefetch best.
            (_, ..=SINGLE_PASS_TOKENS) => Blocking::ByRows { min_chunk, block: usize::MAX },
            (_, ..=PANEL_TOKENS) => Blocking::ByRows { min_chunk, block: cached_bands },
            _ => Blocking::ByRowsAndTokens { max_block: cached_bands },
        };
        let (kernel, interleaves_tokens) = kernel(tier, layout);
        let records = (!layout.is_float()).then(|| RecordFormat::of(layout));
        Self { kernel, records, interleaves_tokens, blocking }
    }
}

/// The bands of a block under [`Blocking::ByRowsAndTokens`]. Small matrices get smaller blocks, to occupy every thread.
pub fn prefill_block(max_block: usize, bands: usize, panels: usize, threads: usize) -> usize {
    (bands * panels / (MIN_UNITS_PER_THREAD * threads)).clamp(1, max_block)
}

/// The kernel for a layout, and whether it reads tokens interleaved. Only the kernels named here are compiled.
fn kernel(tier: Tier, layout: Layout) -> (MatmulKernel, bool) {
    const BINARY: usize = Layout::Binary as usize;
    match tier {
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

/// One row of the table in [`kernel`]: `binary` for binary weights, and dot products for all others.
fn by_layout<S: SpanSums<FloatTier: SpanSums>>(
    _: S,
    layout: Layout,
    binary: MatmulKernel,
) -> (MatmulKernel, bool) {
    use Layout::*;
    let kernel = match layout {
        Binary => binary,
        Ternary => dots::<S, { Ternary as usize }>,
        Ternary64 => dots::<S, { Ternary64 as usize }>,
        Nibble => dots::<S, { Nibble as usize }>,
        NibbleWithMinimum => dots::<S, { NibbleWithMinimum as usize }>,
        Byte => dots::<S, { Byte as usize }>,
        ByteWithMinimum => dots::<S, { ByteWithMinimum as usize }>,
        Byte16 => dots::<S, { Byte16 as usize }>,
        F32 => dots::<S::FloatTier, { F32 as usize }>,
        F16 => dots::<S::FloatTier, { F16 as usize }>,
        Bf16 => dots::<S::FloatTier, { Bf16 as usize }>,
        Trits => unreachable!("only AVX-512 VBMI packs trits"),
    };
    (kernel, S::INTERLEAVES_TOKENS)
}

/// The blocking of the look-up kernel. One token is bound by memory, which is slower with more streams, so it takes
/// half as many strips.
#[cfg(target_arch = "x86_64")]
fn lookups<S: simd::ByteShuffle>(product: Product<'_>) {
    crate::kernels::lookups::multiply::<S, { LOOKUP_STRIPS / 2 }, LOOKUP_STRIPS>(product);
}

/// The register blocking of the dot-product kernels. Each pass takes `R` strips by `N` tokens, with as many tokens
/// as the registers hold, since they share the unpacking. Wide passes come first, so that none straddles two panels.
fn dots<S: SpanSums, const L: usize>(product: Product<'_>) {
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
