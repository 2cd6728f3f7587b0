//! Writes one token's key or value into a page.

use half::f16;
use shohin_backend::{KvSide, KvTypes, Panels, Scaling};

use super::hadamard::{Hadamard, Rotation};
use super::prefetch;
use crate::panel::{CodePacking, parts_mut, strip_bytes};
use crate::simd::{Kernel, LANES, Simd};

const F16_MAX: f32 = 65504.0;
const MAX_ROTATED: usize = KvTypes::HEAD_SIZES[KvTypes::HEAD_SIZES.len() - 1];
/// A block whose magnitudes are all below this becomes zeros: its scale would round to that anyway.
const NEGLIGIBLE: f32 = 1e-10;
/// The scales to try: each maps a block's extreme value this far past the lowest code. The best fit wins.
const SCALE_OFFSETS: [f32; 5] = [-1.0, -0.5, 0.0, 0.5, 1.0];

/// The 32 channels that share a scale.
type Block<T> = [[T; LANES]; 2];

pub struct Encode<'a> {
    pub head: &'a [f32],
    pub rotation: Option<&'a Rotation>,
    pub slot: usize,
    /// Never a tiled (KVarN) layout: those are encoded a whole page at a time.
    pub panels: Panels,
    pub bytes: &'a mut [u8],
}

impl Kernel for Encode<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { rotation, slot, panels, bytes, .. } = self;
        let mut head = self.head;
        let mut rotated = [0.0; MAX_ROTATED];
        if let Some(rotation) = rotation {
            rotated[..head.len()].copy_from_slice(head);
            s.enter(Hadamard { values: &mut rotated, rotation, inverse: false });
            head = &rotated[..head.len()];
        }
        let vectors = head.as_chunks().0;
        let strip = strip_bytes(&panels);
        let lane = slot % LANES;
        if panels.scaling == Scaling::None {
            let out = bytemuck::cast_slice_mut::<u8, u16>(bytes).as_chunks_mut::<LANES>().0;
            if panels.side == KvSide::Keys {
                prefetch(s, &out[slot / LANES * panels.terms..][..panels.terms]);
            }
            for (index, vector) in vectors.iter().enumerate() {
                let mut bits = [0; LANES];
                s.store_f16(saturate(s, s.load(vector)), &mut bits);
                match panels.side {
                    KvSide::Values => out[index * panels.terms + slot] = bits,
                    KvSide::Keys => {
                        let terms = &mut out[slot / LANES * panels.terms + index * LANES..];
                        terms.iter_mut().zip(bits).for_each(|(term, bits)| term[lane] = bits);
                    }
                }
            }
            return;
        }
        let packing = CodePacking::of(&panels);
        for (block, panel) in vectors.as_chunks().0.iter().zip(bytes.chunks_exact_mut(panels.panel_bytes())) {
            let (scale, codes) = round_block(s, block, panels.bits);
            let (strips, [term_scales, _, lane_scales]) = parts_mut(&panels, panel);
            match panels.side {
                KvSide::Values => {
                    term_scales[slot] = scale.to_bits();
                    for (strip, codes) in strips.chunks_exact_mut(strip).zip(&codes) {
                        packing.put(strip, slot, 0..LANES, codes);
                    }
                }
                KvSide::Keys => {
                    lane_scales[slot] = scale.to_bits();
                    let strip = &mut strips[slot / LANES * strip..][..strip];
                    for (term, &code) in codes.as_flattened().iter().enumerate() {
                        packing.put(strip, term, lane..lane + 1, &[code]);
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn saturate<S: Simd>(s: S, values: S::Floats) -> S::Floats {
    s.min(s.splat(F16_MAX), s.max(s.splat(-F16_MAX), values))
}

/// Quantises one block. The scale may be negative, so that the extreme value gets the lowest code, which has the
/// largest magnitude.
#[inline(always)]
fn round_block<S: Simd>(s: S, block: &Block<f32>, bits: usize) -> (f16, Block<u8>) {
    let values = [saturate(s, s.load(&block[0])), saturate(s, s.load(&block[1]))];
    let middle = (1 << (bits - 1)) as f32;
    let highest = s.max_lane(s.max(values[0], values[1]));
    let lowest = -s.max_lane(s.sub(s.splat(0.0), s.min(values[0], values[1])));
    let extreme = if highest > -lowest { highest } else { lowest };

    let mut best_fit = 0.0;
    let mut best_scale = 0.0;
    let mut best = [s.splat(0.0); 2];
    for offset in SCALE_OFFSETS.iter().filter(|_| extreme.abs() >= NEGLIGIBLE) {
        let inverse = s.splat(-(middle + offset) / extreme);
        let mut codes = values;
        for codes in &mut codes {
            *codes = s.min(s.splat(middle - 1.0), s.max(s.splat(-middle), s.round(s.mul(*codes, inverse))));
        }
        // The least-squares scale for these codes.
        let overlap = s.sum_lanes(s.fma(codes[0], values[0], s.mul(codes[1], values[1])));
        let scale = overlap / s.sum_lanes(s.fma(codes[0], codes[0], s.mul(codes[1], codes[1])));
        if overlap * scale > best_fit {
            (best_fit, best_scale, best) = (overlap * scale, scale, codes);
        }
    }
    let mut codes = [[0.0; LANES]; 2];
    for (codes, best) in codes.iter_mut().zip(best) {
        s.store(s.add(best, s.splat(middle)), codes);
    }
    (f16::from_f32(best_scale), codes.map(|codes| codes.map(|code| code as u8)))
}
