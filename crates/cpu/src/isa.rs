//! Choosing an instruction set at run time.

use std::fmt;
use std::str::FromStr;

#[cfg(target_arch = "x86_64")]
use crate::simd::{Avx2, Avx512};
use crate::simd::{Kernel, Portable, Simd};

/// A set of kernels. All give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Isa {
    /// AVX-512 with VNNI: Intel servers since Cascade Lake, AMD since Zen 4.
    Avx512,
    /// AVX2 with AVX-VNNI: Intel Core since Alder Lake.
    AvxVnni,
    /// AVX-512 without VNNI: Skylake servers.
    Avx512Bw,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// Plain Rust, for any processor.
    Portable,
}

impl Isa {
    /// Each with its name on the command line and in the log, fastest first.
    const NAMES: [(Self, &str, &str); 5] = [
        (Self::Avx512, "avx512", "AVX-512 VNNI"),
        (Self::AvxVnni, "avxvnni", "AVX-VNNI"),
        (Self::Avx512Bw, "avx512bw", "AVX-512 BW"),
        (Self::Avx2, "avx2", "AVX2"),
        (Self::Portable, "portable", "portable"),
    ];

    /// Those this processor can run, fastest first.
    pub fn available() -> Vec<Self> {
        Self::NAMES.into_iter().map(|(isa, ..)| isa).filter(|&isa| Tier::new(isa).is_some()).collect()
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

/// An instruction set that this processor was seen to have.
#[derive(Clone, Copy)]
pub enum Tier {
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512<true>),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(Avx2<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512Bw(Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2<false>),
    Portable,
}

impl Tier {
    pub fn new(isa: Isa) -> Option<Self> {
        match isa {
            Isa::Portable => Some(Self::Portable),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            Isa::AvxVnni => Avx2::detect().map(Self::AvxVnni),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Bw => Avx512::detect().map(Self::Avx512Bw),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => Avx2::detect().map(Self::Avx2),
            #[cfg(not(target_arch = "x86_64"))]
            _ => None,
        }
    }

    pub fn run<K: Kernel>(self, kernel: K) -> K::Output {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(simd) => simd.enter(kernel),
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni(simd) => simd.enter(kernel),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bw(simd) => simd.enter(kernel),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(simd) => simd.enter(kernel),
            Self::Portable => Portable.enter(kernel),
        }
    }
}
