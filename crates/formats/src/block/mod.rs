//! The block formats that weights are stored in, with plain decoders.

mod general;
mod low_bit;
mod quantize;
mod trits;

use half::{bf16, f16};

pub(crate) use self::trits::Trits;

/// How a tensor's weights are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(non_camel_case_types, reason = "the formats' published names")]
pub enum BlockType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`.
    BF16,
    /// 8-bit codes, a scale per 32.
    Q8_0,
    /// 4-bit codes, a scale per 32.
    Q4_0,
    /// 4-bit codes, a scale and a minimum per 32.
    Q4_1,
    /// 5-bit codes, a scale per 32.
    Q5_0,
    /// 5-bit codes, a scale and a minimum per 32.
    Q5_1,
    /// 2-bit codes in blocks of 256, a 4-bit scale and minimum per 16.
    Q2_K,
    /// 3-bit codes in blocks of 256, a 6-bit scale per 16.
    Q3_K,
    /// 4-bit indices into a fixed table of values, a scale per 32.
    IQ4_NL,
    /// The same indices in blocks of 256, a 6-bit scale per 32.
    IQ4_XS,
    /// 4-bit codes in blocks of 256, a 6-bit scale and minimum per 32.
    Q4_K,
    /// As `Q4_K`, with 5-bit codes.
    Q5_K,
    /// 6-bit codes in blocks of 256, an 8-bit scale per 16.
    Q6_K,
    /// Sign bits, a scale per 128.
    Q1_0,
    /// Type 42 as llama.cpp reads it: 2-bit codes, a scale per 64.
    Q2_0,
    /// Type 42 as first published: 2-bit codes, a scale per 128.
    Q2_0_G128,
    /// Type 42 as OxiBonsai writes it: the scale comes last, and code 3 is zero.
    TQ2_0_G128,
    /// The bytes of `Q2_0_G128` under an id of their own.
    PQ2_0,
    /// Five trits a byte, a scale per 128.
    PTQ1_0,
    /// Five trits a byte, a scale per 256.
    TQ1_0,
    /// Strided 2-bit codes, a scale per 256.
    TQ2_0,
}

/// Quantised weights with their packing undone: `weight = code * scale + minimum`.
#[derive(Debug, Default)]
pub struct Unpacked {
    /// One for each weight.
    pub codes: Vec<i8>,
    /// One for each [`BlockType::scale_span`] weights.
    pub scales: Vec<f32>,
    /// One for each scale, or none if the type has no minimum.
    pub minimums: Vec<f32>,
}

impl BlockType {
    /// Every type. Among the types that share id 42, llama.cpp's comes first.
    pub const ALL: [Self; 23] = [
        Self::Q1_0,
        Self::Q2_0,
        Self::Q2_0_G128,
        Self::TQ2_0_G128,
        Self::PQ2_0,
        Self::PTQ1_0,
        Self::TQ1_0,
        Self::TQ2_0,
        Self::F32,
        Self::F16,
        Self::BF16,
        Self::Q8_0,
        Self::Q4_0,
        Self::Q4_1,
        Self::Q4_K,
        Self::Q5_K,
        Self::Q6_K,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q2_K,
        Self::Q3_K,
        Self::IQ4_NL,
        Self::IQ4_XS,
    ];

    /// GGUF id, weights in a block, bytes in a block, weights that share a scale.
    const fn geometry(self) -> (u32, usize, usize, usize) {
        match self {
            Self::F32 => (0, 1, 4, 1),
            Self::F16 => (1, 1, 2, 1),
            Self::BF16 => (30, 1, 2, 1),
            Self::Q8_0 => (8, 32, 34, 32),
            Self::Q4_0 => (2, 32, 18, 32),
            Self::Q4_1 => (3, 32, 20, 32),
            Self::Q5_0 => (6, 32, 22, 32),
            Self::Q5_1 => (7, 32, 24, 32),
            Self::Q2_K => (10, 256, 84, 16),
            Self::Q3_K => (11, 256, 110, 16),
            Self::IQ4_NL => (20, 32, 18, 32),
            Self::IQ4_XS => (23, 256, 136, 32),
            Self::Q4_K => (12, 256, 144, 32),
            Self::Q5_K => (13, 256, 176, 32),
            Self::Q6_K => (14, 256, 210, 16),
            Self::Q1_0 => (41, 128, 18, 128),
            Self::Q2_0 => (42, 64, 18, 64),
            Self::Q2_0_G128 | Self::TQ2_0_G128 => (42, 128, 34, 128),
            Self::PQ2_0 => (142, 128, 34, 128),
            Self::PTQ1_0 => (143, 128, 28, 128),
            Self::TQ1_0 => (34, 256, 54, 256),
            Self::TQ2_0 => (35, 256, 66, 256),
        }
    }

    /// The type's id in a GGUF tensor table.
    pub const fn id(self) -> u32 {
        self.geometry().0
    }

    /// The weights in one block.
    pub const fn block_weights(self) -> usize {
        self.geometry().1
    }

    /// The size of one block.
    pub const fn block_bytes(self) -> usize {
        self.geometry().2
    }

    /// The number of consecutive weights that share one scale.
    pub const fn scale_span(self) -> usize {
        self.geometry().3
    }

    /// The size of `weights` weights, which must be whole blocks.
    pub const fn bytes(self, weights: usize) -> usize {
        weights / self.block_weights() * self.block_bytes()
    }

    /// Whether the weights are plain floating-point numbers.
    pub const fn is_float(self) -> bool {
        self.block_weights() == 1
    }

    /// Whether the weights are binary or ternary.
    pub const fn is_low_bit(self) -> bool {
        self.scale_span() >= 64
    }

    /// Replaces the contents of `out` with the codes and scales of whole blocks.
    ///
    /// # Panics
    /// For a float type, which has no codes.
    pub fn unpack(self, bytes: &[u8], out: &mut Unpacked) {
        let unpack_block = match self {
            Self::F32 | Self::F16 | Self::BF16 => panic!("{self} has no codes"),
            Self::Q8_0 => general::q8_0,
            Self::Q4_0 => general::q4_0,
            Self::Q4_1 => general::q4_1,
            Self::Q5_0 => general::q5_0,
            Self::Q5_1 => general::q5_1,
            Self::Q2_K => general::q2_k,
            Self::Q3_K => general::q3_k,
            Self::IQ4_NL => general::iq4_nl,
            Self::IQ4_XS => general::iq4_xs,
            Self::Q4_K => general::q4_k,
            Self::Q5_K => general::q5_k,
            Self::Q6_K => general::q6_k,
            Self::Q1_0 => low_bit::q1_0,
            Self::Q2_0 | Self::Q2_0_G128 | Self::PQ2_0 => low_bit::q2_0,
            Self::TQ2_0_G128 => low_bit::tq2_0_g128,
            Self::PTQ1_0 => low_bit::ptq1_0,
            Self::TQ1_0 => low_bit::tq1_0,
            Self::TQ2_0 => low_bit::tq2_0,
        };
        out.codes.clear();
        out.scales.clear();
        out.minimums.clear();
        for block in bytes.chunks_exact(self.block_bytes()) {
            unpack_block(block, out);
        }
    }

    /// The values of whole blocks.
    pub fn decode(self, bytes: &[u8]) -> Vec<f32> {
        match self {
            Self::F32 => bytes.as_chunks().0.iter().map(|&b| f32::from_le_bytes(b)).collect(),
            Self::F16 => bytes.as_chunks().0.iter().map(|&b| f16::from_le_bytes(b).to_f32()).collect(),
            Self::BF16 => bytes.as_chunks().0.iter().map(|&b| bf16::from_le_bytes(b).to_f32()).collect(),
            _ => {
                let mut unpacked = Unpacked::default();
                self.unpack(bytes, &mut unpacked);
                let Unpacked { codes, scales, minimums } = unpacked;
                let mut values = Vec::with_capacity(codes.len());
                for (span, (codes, scale)) in codes.chunks(self.scale_span()).zip(scales).enumerate() {
                    let minimum = minimums.get(span).unwrap_or(&0.0);
                    values.extend(codes.iter().map(|&code| f32::from(code) * scale + minimum));
                }
                values
            }
        }
    }
}

/// llama.cpp's name for a GGUF type that is not implemented here.
pub(crate) fn unsupported_type_name(id: u32) -> Option<&'static str> {
    Some(match id {
        9 => "Q8_1",
        15 => "Q8_K",
        16 => "IQ2_XXS",
        17 => "IQ2_XS",
        18 => "IQ3_XXS",
        19 => "IQ1_S",
        21 => "IQ3_S",
        22 => "IQ2_S",
        28 => "F64",
        29 => "IQ1_M",
        31 => "Q4_0_4_4",
        32 => "Q4_0_4_8",
        33 => "Q4_0_8_8",
        39 => "MXFP4",
        40 => "NVFP4",
        _ => return None,
    })
}

impl std::fmt::Display for BlockType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}

fn f16_at(block: &[u8], offset: usize) -> f32 {
    f16::from_le_bytes([block[offset], block[offset + 1]]).to_f32()
}
