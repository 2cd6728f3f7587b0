//! Quantisation of floats. The output is byte for byte what llama.cpp writes.

use half::{bf16, f16};

use super::{BlockType, Trits};

impl BlockType {
    /// The types that [`encode`](Self::encode) can write.
    pub const ENCODABLE: [Self; 10] = [
        Self::Q2_0,
        Self::PQ2_0,
        Self::PTQ1_0,
        Self::Q1_0,
        Self::Q8_0,
        Self::Q4_0,
        Self::Q4_1,
        Self::F16,
        Self::BF16,
        Self::F32,
    ];

    /// Fills `out` with the blocks nearest to `values`.
    ///
    /// # Panics
    /// If the type is not [`ENCODABLE`](Self::ENCODABLE).
    pub fn encode(self, values: &[f32], out: &mut [u8]) {
        let blocks = values.chunks_exact(self.block_weights()).zip(out.chunks_exact_mut(self.block_bytes()));
        match self {
            Self::F32 => blocks.for_each(|(v, out)| out.copy_from_slice(&v[0].to_le_bytes())),
            Self::F16 => blocks.for_each(|(v, out)| out.copy_from_slice(&f16::from_f32(v[0]).to_le_bytes())),
            Self::BF16 => {
                blocks.for_each(|(v, out)| out.copy_from_slice(&bf16::from_f32(v[0]).to_le_bytes()))
            }
            Self::Q8_0 => blocks.for_each(|(v, out)| q8_0(v, out)),
            Self::Q4_0 => blocks.for_each(|(v, out)| q4_0(v, out)),
            Self::Q4_1 => blocks.for_each(|(v, out)| q4_1(v, out)),
            _ => Trits::nearest(values, self).pack(self, out),
        }
    }
}

fn q8_0(values: &[f32], block: &mut [u8]) {
    let inverse = write_scale(largest_signed(values).abs() / 127.0, block);
    for (code, value) in block[2..].iter_mut().zip(values) {
        // Rounds halves away from zero. `f32::round` would be a library call on baseline x86-64.
        let scaled = value * inverse;
        *code = (scaled + 0.5f32.next_down().copysign(scaled)) as i8 as u8;
    }
}

fn q4_0(values: &[f32], block: &mut [u8]) {
    let inverse = write_scale(largest_signed(values) / -8.0, block);
    write_nibbles(values, |value| value * inverse + 8.5, &mut block[2..]);
}

fn q4_1(values: &[f32], block: &mut [u8]) {
    let (least, most) =
        values.iter().fold((f32::MAX, f32::MIN), |(least, most), &value| (least.min(value), most.max(value)));
    let inverse = write_scale((most - least) / 15.0, block);
    block[2..4].copy_from_slice(&f16::from_f32(least).to_le_bytes());
    write_nibbles(values, |value| (value - least) * inverse + 0.5, &mut block[4..]);
}

fn write_nibbles(values: &[f32], scale: impl Fn(f32) -> f32, bytes: &mut [u8]) {
    let code = |value: f32| (scale(value) as u8).min(15);
    for (i, byte) in bytes.iter_mut().enumerate() {
        *byte = code(values[i]) | code(values[i + 16]) << 4;
    }
}

/// The first value with the largest magnitude. A NaN wins, so that it shows up in the scale.
fn largest_signed(values: &[f32]) -> f32 {
    values
        .iter()
        .fold(0.0, |best: f32, &value| if value.abs() > best.abs() || value.is_nan() { value } else { best })
}

/// Stores `scale` at the start of the block, and returns its inverse, which turns values into codes.
fn write_scale(scale: f32, block: &mut [u8]) -> f32 {
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}
