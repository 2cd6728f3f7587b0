//! The bytes of a [panel](Panels) of keys or values.
//!
//! Its codes come first, in *strips* of 16 lanes; then any term scales, term zeros and lane scales, as f16.
//! A strip of f16 codes is a vector for each term. In a strip of narrower ones each lane is a run of 32-bit
//! words, filled with its codes from the low bit up, and the words of the 16 lanes lie side by side.
//!
//! A narrow code is never shifted down. It is masked where it lies and converted, and its place value is
//! divided out of the factor instead. One that straddles two words is read as two *pieces*. A word converts as
//! a signed number, so its top bit is stored flipped, which takes a known amount off that code.

use std::ops::Range;

use shohin_backend::{PAGE_TOKENS, Panels};

use crate::simd::LANES;

/// The most terms in a panel of narrow codes.
pub const MAX_TERMS: usize = PAGE_TOKENS;
const MAX_STRADDLERS: usize = 16;
pub const MAX_PIECES: usize = MAX_TERMS + MAX_STRADDLERS;
const WORD_BITS: usize = 32;

pub const fn strip_bytes(panels: &Panels) -> usize {
    panels.terms * LANES * panels.bits / 8
}

/// The parts of a panel: its codes, term scales, term zeros and lane scales.
#[inline(always)]
pub fn parts<'a>(panels: &Panels, panel: &'a [u8]) -> (&'a [u8], [&'a [u16]; 3]) {
    let (codes, rest) = panel.split_at(panels.code_bytes());
    let [scales, zeros, _] = panels.scale_counts();
    let (scales, rest) = bytemuck::cast_slice(rest).split_at(scales);
    let (zeros, lane_scales) = rest.split_at(zeros);
    (codes, [scales, zeros, lane_scales])
}

#[inline(always)]
pub fn parts_mut<'a>(panels: &Panels, panel: &'a mut [u8]) -> (&'a mut [u8], [&'a mut [u16]; 3]) {
    let (codes, rest) = panel.split_at_mut(panels.code_bytes());
    let [scales, zeros, _] = panels.scale_counts();
    let (scales, rest) = bytemuck::cast_slice_mut(rest).split_at_mut(scales);
    let (zeros, lane_scales) = rest.split_at_mut(zeros);
    (codes, [scales, zeros, lane_scales])
}

/// The location of a code, or of one piece of a code that straddles two words.
#[derive(Clone, Copy)]
pub struct Piece {
    /// The word's offset in bytes from the start of the strip.
    pub offset: u32,
    pub mask: u32,
}

/// Tables for reading codes of one width. Piece number `term` is that term's first, and the second pieces follow from
/// [`MAX_TERMS`] on. A code is the sum of its converted pieces times their `units` (inverse place values), plus its
/// shortfall, which is what flipping a word's top bit took off.
pub struct CodePacking {
    bits: usize,
    pub pieces: [Piece; MAX_PIECES],
    pub units: [f32; MAX_PIECES],
    pub shortfalls: [f32; MAX_TERMS],
    /// The terms whose codes straddle two words.
    straddlers: [usize; MAX_STRADDLERS],
    straddler_count: usize,
}

static PACKINGS: [CodePacking; 6] = [
    CodePacking::new(2),
    CodePacking::new(3),
    CodePacking::new(4),
    CodePacking::new(5),
    CodePacking::new(6),
    CodePacking::new(8),
];

impl CodePacking {
    pub fn of(panels: &Panels) -> &'static Self {
        PACKINGS.iter().find(|packing| packing.bits == panels.bits).expect("the codes are narrow")
    }

    const fn new(bits: usize) -> Self {
        let mut packing = Self {
            bits,
            pieces: [Piece { offset: 0, mask: 0 }; MAX_PIECES],
            units: [0.0; MAX_PIECES],
            shortfalls: [0.0; MAX_TERMS],
            straddlers: [0; MAX_STRADDLERS],
            straddler_count: 0,
        };
        let mut term = 0;
        while term < MAX_TERMS {
            let (word, shift) = (term * bits / WORD_BITS, term * bits % WORD_BITS);
            let offset = (word * LANES * 4) as u32;
            let mask = ((1u64 << bits) - 1) << shift;
            packing.pieces[term] = Piece { offset, mask: mask as u32 };
            packing.units[term] = 1.0 / (1u32 << shift) as f32;
            if shift + bits >= WORD_BITS {
                packing.shortfalls[term] = (1u32 << (WORD_BITS - 1 - shift)) as f32;
            }
            if shift + bits > WORD_BITS {
                let piece = MAX_TERMS + packing.straddler_count;
                packing.pieces[piece] =
                    Piece { offset: offset + LANES as u32 * 4, mask: (mask >> WORD_BITS) as u32 };
                packing.units[piece] = (1u32 << (WORD_BITS - shift)) as f32;
                packing.straddlers[packing.straddler_count] = term;
                packing.straddler_count += 1;
            }
            term += 1;
        }
        packing
    }

    /// The straddling terms among the first `terms`, which is a multiple of 32.
    pub fn straddlers(&self, terms: usize) -> &[usize] {
        &self.straddlers[..self.straddler_count * terms / MAX_TERMS]
    }

    /// Writes the codes of one term in some `lanes` of a strip.
    #[inline(always)]
    pub fn put(&self, strip: &mut [u8], term: usize, lanes: Range<usize>, codes: &[u8]) {
        let words = bytemuck::cast_slice_mut::<u8, u32>(strip).as_chunks_mut::<LANES>().0;
        let (word, shift) = (term * self.bits / WORD_BITS, term * self.bits % WORD_BITS);
        let all = (1u32 << self.bits) - 1;
        let flip = self.shortfalls[term] as u32;
        for (word, &code) in words[word][lanes.clone()].iter_mut().zip(codes) {
            *word = *word & !(all << shift) | (u32::from(code) ^ flip) << shift;
        }
        if shift + self.bits > WORD_BITS {
            for (word, &code) in words[word + 1][lanes].iter_mut().zip(codes) {
                *word = *word & !(all >> (WORD_BITS - shift)) | u32::from(code) >> (WORD_BITS - shift);
            }
        }
    }
}
