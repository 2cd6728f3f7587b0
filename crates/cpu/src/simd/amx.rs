//! Intel's Advanced Matrix Extensions: eight registers that each hold a matrix, and an instruction that multiplies two.
//!
//! Intel calls the registers tiles. Here that word is taken, so they are **matrix registers**. Rust has no stable
//! intrinsics for them, hence the assembly.

use std::arch::asm;
use std::arch::x86_64::{__cpuid_count, _xgetbv};
use std::marker::PhantomData;

use super::{Avx512, Avx512Vbmi, Kernel, Simd};
use crate::memory::Aligned;

/// The rows of a matrix register.
pub const REGISTER_ROWS: usize = 16;
/// The bytes in each of those rows.
pub const ROW_BYTES: usize = 64;

/// The contents of a matrix register.
pub type Register = Aligned<[[u8; ROW_BYTES]; REGISTER_ROWS]>;

/// The four AMX instructions that a product needs. Registers are numbered from 0 to 7.
pub trait MatrixRegisters {
    fn zero<const TO: usize>(&mut self);
    fn load<const TO: usize>(&mut self, from: &Register);
    fn store<const FROM: usize>(&mut self, to: &mut Register);
    /// Adds to `i32` number `n` of row `m` of `SUMS` the products of signed byte `4k + b` in row `m` of `INPUTS` and
    /// unsigned byte `4n + b` in row `k` of `CODES`, for every `k` and `b`.
    fn multiply<const SUMS: usize, const INPUTS: usize, const CODES: usize>(&mut self);
}

/// AMX, with AVX-512 for all but the products. Every processor that has AMX has VNNI and VBMI too.
#[derive(Clone, Copy)]
pub struct Amx(Avx512<true>);

impl Amx {
    /// Whether the processor has AMX, and the system saves its registers when it switches threads.
    pub fn is_present() -> bool {
        /// AMX-TILE and AMX-INT8, in EDX of CPUID leaf 7.
        const FEATURES: u32 = 1 << 24 | 1 << 25;
        /// The registers' configuration and their contents, in XCR0.
        const SAVED_STATE: u64 = 1 << 17 | 1 << 18;
        Avx512Vbmi::detect().is_some()
            && __cpuid_count(7, 0).edx & FEATURES == FEATURES
            // SAFETY: AVX-512 is usable, so the system has enabled XSAVE.
            && unsafe { _xgetbv(0) } & SAVED_STATE == SAVED_STATE
    }

    /// Asks the system's leave to use AMX. That enlarges every signal frame of the process, so call it only to use AMX.
    pub fn detect() -> Option<Self> {
        Avx512::detect().filter(|_| Self::is_present() && shohin_platform::request_amx()).map(Self)
    }

    pub fn vectors(self) -> Avx512<true> {
        self.0
    }

    pub fn float_tier(self) -> Avx512<false> {
        self.0.float_tier()
    }

    pub fn enter<K: Kernel>(self, kernel: K) -> K::Output {
        self.0.enter(kernel)
    }

    /// Gives all eight of this thread's registers their full size.
    pub fn registers(self) -> AmxRegisters {
        #[repr(C, align(64))]
        struct Configuration {
            palette: u8,
            reserved: [u8; 15],
            row_bytes: [u16; 16],
            rows: [u8; 16],
        }
        let mut configuration =
            Configuration { palette: 1, reserved: [0; 15], row_bytes: [0; 16], rows: [0; 16] };
        configuration.row_bytes[..8].fill(ROW_BYTES as u16);
        configuration.rows[..8].fill(REGISTER_ROWS as u8);
        // SAFETY: `detect` saw AMX and got leave to use it, and these 64 bytes are a valid configuration.
        unsafe {
            asm!("ldtilecfg [{}]", in(reg) &configuration, options(readonly, nostack, preserves_flags))
        };
        AmxRegisters(PhantomData)
    }
}

/// One thread's configured registers. The compiler never uses them itself, so they keep their contents between calls.
pub struct AmxRegisters(PhantomData<*const ()>);

impl MatrixRegisters for AmxRegisters {
    #[inline(always)]
    fn zero<const TO: usize>(&mut self) {
        // SAFETY: the registers are configured.
        unsafe { asm!("tilezero tmm{}", const TO, options(nomem, nostack, preserves_flags)) }
    }

    #[inline(always)]
    fn load<const TO: usize>(&mut self, from: &Register) {
        // SAFETY: the registers are configured to the size of `from`.
        unsafe {
            asm!(
                "tileloadd tmm{}, [{} + {}]", const TO, in(reg) from, in(reg) ROW_BYTES,
                options(readonly, nostack, preserves_flags),
            );
        }
    }

    #[inline(always)]
    fn store<const FROM: usize>(&mut self, to: &mut Register) {
        // SAFETY: the registers are configured to the size of `to`.
        unsafe {
            asm!(
                "tilestored [{} + {}], tmm{}", in(reg) to, in(reg) ROW_BYTES, const FROM,
                options(nostack, preserves_flags),
            );
        }
    }

    #[inline(always)]
    fn multiply<const SUMS: usize, const INPUTS: usize, const CODES: usize>(&mut self) {
        // SAFETY: the registers are configured, all to one size.
        unsafe {
            asm!(
                "tdpbsud tmm{}, tmm{}, tmm{}", const SUMS, const INPUTS, const CODES,
                options(nomem, nostack, preserves_flags),
            );
        }
    }
}

/// Releases the registers. While they are in use the system saves 8 KiB more at each switch, and the core cannot sleep
/// deeply.
impl Drop for AmxRegisters {
    fn drop(&mut self) {
        // SAFETY: the registers were configured, so the processor has the instruction.
        unsafe { asm!("tilerelease", options(nomem, nostack, preserves_flags)) }
    }
}

/// The instructions in plain Rust, so that the kernel is tested on processors that lack them.
#[cfg(test)]
pub struct ModelRegisters(pub [Register; 8]);

#[cfg(test)]
impl MatrixRegisters for ModelRegisters {
    fn zero<const TO: usize>(&mut self) {
        self.0[TO] = Aligned([[0; _]; _]);
    }

    fn load<const TO: usize>(&mut self, from: &Register) {
        self.0[TO] = *from;
    }

    fn store<const FROM: usize>(&mut self, to: &mut Register) {
        *to = self.0[FROM];
    }

    fn multiply<const SUMS: usize, const INPUTS: usize, const CODES: usize>(&mut self) {
        // As on the processor, it is an error to name a register twice.
        let [sums, inputs, codes] = self.0.get_disjoint_mut([SUMS, INPUTS, CODES]).unwrap();
        for (sums, inputs) in sums.0.iter_mut().zip(inputs.0) {
            for (n, sum) in sums.as_chunks_mut().0.iter_mut().enumerate() {
                let product =
                    |i: usize| i32::from(inputs[i] as i8) * i32::from(codes.0[i / 4][4 * n + i % 4]);
                *sum = (i32::from_le_bytes(*sum) + (0..ROW_BYTES).map(product).sum::<i32>()).to_le_bytes();
            }
        }
    }
}
