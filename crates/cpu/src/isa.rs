//! Choosing an instruction set at run time.

use std::fmt;
use std::str::FromStr;

use crate::simd::{self, Kernel, Simd};

/// An instruction set for the CPU kernels. All give the same bits, except in WebAssembly, which has no fused
/// multiply-add.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Isa {
    /// AMX: Intel servers since Sapphire Rapids. It is never the default, since it has not yet run on such a processor.
    Amx,
    /// AVX-512 with VNNI: Intel servers since Cascade Lake, AMD since Zen 4.
    Avx512,
    /// AVX2 with AVX-VNNI: Intel Core since Alder Lake.
    AvxVnni,
    /// AVX-512 without VNNI: Skylake servers.
    Avx512Bw,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// NEON with int8 matrix products: Apple since M2, Graviton since 3, Snapdragon since 8 Gen 1.
    I8mm,
    /// NEON with dot products: Apple M1, Graviton 2, Raspberry Pi 5.
    Dotprod,
    /// NEON alone: any 64-bit Arm.
    Neon,
    /// WebAssembly's 128-bit vectors.
    Simd128,
    /// Plain Rust, for any processor.
    Portable,
}

impl Isa {
    /// Each instruction set with its `--isa` name and its name in the log, fastest first.
    const NAMES: [(Self, &str, &str); 10] = [
        (Self::Amx, "amx", "AMX"),
        (Self::Avx512, "avx512", "AVX-512 VNNI"),
        (Self::AvxVnni, "avxvnni", "AVX-VNNI"),
        (Self::Avx512Bw, "avx512bw", "AVX-512 BW"),
        (Self::Avx2, "avx2", "AVX2"),
        (Self::I8mm, "i8mm", "NEON i8mm"),
        (Self::Dotprod, "dotprod", "NEON dotprod"),
        (Self::Neon, "neon", "NEON"),
        (Self::Simd128, "simd128", "WebAssembly SIMD"),
        (Self::Portable, "portable", "portable"),
    ];

    /// The instruction sets that this processor supports, fastest first.
    pub fn available() -> Vec<Self> {
        Self::NAMES.into_iter().map(|(isa, ..)| isa).filter(|isa| isa.is_supported()).collect()
    }

    /// The instruction set that is used unless another is asked for.
    pub fn preferred() -> Self {
        Self::available().into_iter().find(|&isa| isa != Self::Amx).unwrap_or(Self::Portable)
    }

    fn is_supported(self) -> bool {
        match self {
            // Making its tier would change the process's signal frames.
            #[cfg(target_arch = "x86_64")]
            Self::Amx => simd::Amx::is_present(),
            _ => Tier::new(self).is_some(),
        }
    }

    pub(crate) fn title(self) -> &'static str {
        Self::NAMES[self as usize].2
    }
}

/// The name that `--isa` takes.
impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMES[*self as usize].1)
    }
}

impl FromStr for Isa {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::NAMES.into_iter().find(|(_, name, _)| name.eq_ignore_ascii_case(text));
        let names = || Self::NAMES.map(|(_, name, _)| name).join(", ");
        found.map(|(isa, ..)| isa).ok_or_else(|| format!("expected one of {}", names()))
    }
}

/// Defines [`Tier`], with a variant for each instruction set of the build's target.
macro_rules! tiers {
    ($($(#[$built:meta])? $isa:ident($simd:ty),)*) => {
        /// An instruction set that was detected on this processor, and so is safe to run.
        #[derive(Clone, Copy)]
        pub enum Tier {
            $($(#[$built])? $isa($simd),)*
        }

        impl Tier {
            pub fn new(isa: Isa) -> Option<Self> {
                match isa {
                    $($(#[$built])? Isa::$isa => <$simd>::detect().map(Self::$isa),)*
                    _ => None,
                }
            }

            /// Runs a kernel that does no int8 dot products. Tiers that differ only in those share one copy of it.
            pub fn run<K: Kernel>(self, kernel: K) -> K::Output {
                match self {
                    $($(#[$built])? Self::$isa(simd) => simd.float_tier().enter(kernel),)*
                }
            }

            /// Runs a kernel with all of this tier's features, including its int8 dot products.
            pub fn run_int8<K: Kernel>(self, kernel: K) -> K::Output {
                match self {
                    $($(#[$built])? Self::$isa(simd) => simd.enter(kernel),)*
                }
            }
        }
    };
}

tiers! {
    #[cfg(target_arch = "x86_64")] Amx(simd::Amx),
    #[cfg(target_arch = "x86_64")] Avx512(simd::Avx512<true>),
    #[cfg(target_arch = "x86_64")] AvxVnni(simd::Avx2<true>),
    #[cfg(target_arch = "x86_64")] Avx512Bw(simd::Avx512<false>),
    #[cfg(target_arch = "x86_64")] Avx2(simd::Avx2<false>),
    #[cfg(target_arch = "aarch64")] I8mm(simd::Neon<true, true>),
    #[cfg(target_arch = "aarch64")] Dotprod(simd::Neon<true, false>),
    #[cfg(target_arch = "aarch64")] Neon(simd::Neon<false, false>),
    #[cfg(target_feature = "simd128")] Simd128(simd::Simd128),
    Portable(simd::Portable),
}
