//! The shapes of the published Bonsai models.

use crate::Shape;

const DENSE_1_7B: Shape = Shape {
    architecture: "qwen3",
    layers: 28,
    width: 2048,
    ffn_width: 6144,
    heads: 16,
    kv_heads: 8,
    head_size: 128,
    vocabulary: 151_669,
    context: 32_768,
    tied_head: true,
    recurrence: [0; 3],
    attention_interval: 1,
    rotary_size: 128,
    rotation: None,
    mtp: false,
};
const DENSE_4B: Shape = Shape { layers: 36, width: 2560, ffn_width: 9728, heads: 32, ..DENSE_1_7B };
const DENSE_8B: Shape =
    Shape { width: 4096, ffn_width: 12_288, context: 65_536, tied_head: false, ..DENSE_4B };

const HYBRID_2B: Shape = Shape {
    architecture: "qwen35",
    layers: 24,
    heads: 8,
    kv_heads: 2,
    head_size: 256,
    vocabulary: 248_320,
    context: 262_144,
    recurrence: [16, 16, 128],
    attention_interval: 4,
    rotary_size: 64,
    rotation: Some(512),
    ..DENSE_1_7B
};
const HYBRID_4B: Shape = Shape {
    layers: 32,
    width: 2560,
    ffn_width: 9216,
    heads: 16,
    kv_heads: 4,
    recurrence: [16, 32, 128],
    ..HYBRID_2B
};
const HYBRID_9B: Shape =
    Shape { width: 4096, ffn_width: 12_288, tied_head: false, rotation: Some(4096), ..HYBRID_4B };
const HYBRID_27B: Shape = Shape {
    layers: 64,
    width: 5120,
    ffn_width: 17_408,
    heads: 24,
    recurrence: [16, 48, 128],
    rotation: Some(1024),
    ..HYBRID_9B
};

/// Each shape by its name. The hybrids are rotated, as in Bonsai 2.
pub const BONSAI_SHAPES: [(&str, Shape); 7] = [
    ("1.7b", DENSE_1_7B),
    ("4b", DENSE_4B),
    ("8b", DENSE_8B),
    ("2b", HYBRID_2B),
    ("4b-hybrid", HYBRID_4B),
    ("9b", HYBRID_9B),
    ("27b", HYBRID_27B),
];

impl Shape {
    /// The Bonsai shape of that name.
    pub fn named(name: &str) -> Option<Self> {
        BONSAI_SHAPES.into_iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, shape)| shape)
    }
}
