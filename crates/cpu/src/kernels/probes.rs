//! Microbenchmarks of memory bandwidth and int8 throughput.

use std::hint::black_box;

use super::PREFETCH_BYTES;
use crate::simd::{Kernel, LANES, Simd};

/// Touches every cache line of `bytes`, as several streams side by side.
pub struct Read<'a> {
    pub bytes: &'a [u8],
    pub streams: usize,
    pub prefetch: bool,
}

impl Kernel for Read<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let lines = self.bytes.as_chunks::<64>().0;
        let apart = lines.len().div_ceil(self.streams);
        let mut seen = 0;
        for first in 0..apart {
            let mut index = first;
            while let Some(line) = lines.get(index) {
                if self.prefetch {
                    s.prefetch(line.as_ptr().wrapping_add(PREFETCH_BYTES));
                }
                seen ^= line[0];
                index += apart;
            }
        }
        black_box(seen);
    }
}

/// Runs byte dot products from registers, and returns how many multiply-adds that was.
pub struct MultiplyAdd {
    pub rounds: usize,
}

impl Kernel for MultiplyAdd {
    type Output = usize;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> usize {
        match size_of::<S::Sums>() / size_of::<S::Ints>() {
            _ if S::HAS_32_VECTORS => self.chains::<S, 16>(s),
            1 => self.chains::<S, 5>(s),
            _ => self.chains::<S, 3>(s),
        }
    }
}

impl MultiplyAdd {
    #[inline(always)]
    fn chains<S: Simd, const CHAINS: usize>(self, s: S) -> usize {
        let mut codes = s.splat_int(0x0102_0001);
        let inputs = black_box([0x0304_0506; 4]);
        let mut sums = [s.begin_dots(0, false); CHAINS];
        for _ in 0..self.rounds {
            for sum in &mut sums {
                codes = s.opaque(codes);
                *sum = s.dot(*sum, codes, &inputs, 0, false);
            }
        }
        for sum in sums {
            s.opaque(s.end_dots(sum, 0, false));
        }
        self.rounds * CHAINS * 4 * LANES
    }
}
