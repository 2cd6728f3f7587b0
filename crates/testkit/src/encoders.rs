//! Small encoders: a BERT model, and vision projectors.

use shohin_formats::BlockType::{F16, F32, Q8_0};
use shohin_formats::Value;
use shohin_standin::TensorShapes;

use crate::weights::fill;
use crate::{GgufFile, Random, TinyModel};

const WIDTH: usize = 96;
const FFN_WIDTH: usize = 80;
const BLOCKS: usize = 2;

#[derive(Default)]
struct Shapes(TensorShapes);

impl Shapes {
    fn norm(&mut self, name: &str) {
        self.with_bias(name, vec![WIDTH]);
    }

    fn with_bias(&mut self, name: &str, dims: Vec<usize>) {
        self.0.insert(format!("{name}.bias"), vec![dims[dims.len() - 1]]);
        self.0.insert(format!("{name}.weight"), dims);
    }

    /// `norms` and `square` are the names of a block's norms, and of its square matrices.
    fn blocks(&mut self, prefix: &str, norms: [&str; 2], square: &[&str]) {
        for block in 0..BLOCKS {
            let name = |part: &str| format!("{prefix}.{block}.{part}");
            norms.iter().for_each(|part| self.norm(&name(part)));
            square.iter().for_each(|part| self.with_bias(&name(part), vec![WIDTH, WIDTH]));
            self.with_bias(&name("ffn_up"), vec![WIDTH, FFN_WIDTH]);
            self.with_bias(&name("ffn_down"), vec![FFN_WIDTH, WIDTH]);
        }
    }

    /// Adds the keys that every encoder has under `prefix`, and random tensors.
    fn into_file(self, prefix: &str, heads: usize, seed: u64) -> GgufFile {
        let mut file = GgufFile::default();
        let counts = [
            ("block_count", BLOCKS),
            ("embedding_length", WIDTH),
            ("feed_forward_length", FFN_WIDTH),
            ("attention.head_count", heads),
        ];
        counts
            .into_iter()
            .for_each(|(key, count)| _ = file.metadata.insert(format!("{prefix}.{key}"), count));
        file.metadata.insert(format!("{prefix}.attention.layer_norm_epsilon"), 1e-6);
        fill(&mut file, self.0, &[Q8_0, F16], seed);
        file
    }
}

/// A `bert` model with mean pooling and a context of 300, whose tokens are the letters and a few words.
pub fn tiny_bert() -> GgufFile {
    let letters = ('a'..='z').flat_map(|letter| [format!("▁{letter}"), letter.to_string()]);
    let words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "▁tree", "▁small", "▁,", "ing"].map(str::to_owned);
    let tokens = Vec::from_iter(words.into_iter().chain(letters));
    let mut shapes = Shapes::default();
    shapes.blocks(
        "blk",
        ["attn_output_norm", "layer_output_norm"],
        &["attn_q", "attn_k", "attn_v", "attn_output"],
    );
    shapes.norm("token_embd_norm");
    for (table, rows) in [("token_embd", tokens.len()), ("position_embd", 300), ("token_types", 2)] {
        shapes.0.insert(format!("{table}.weight"), vec![WIDTH, rows]);
    }
    let mut file = shapes.into_file("bert", 3, 0);
    file.metadata.insert("general.architecture", "bert");
    file.metadata.insert("bert.context_length", 300);
    file.metadata.insert("bert.pooling_type", 1);
    file.metadata.insert("tokenizer.ggml.model", "bert");
    file.metadata.insert("tokenizer.ggml.token_type", [vec![3; 4], vec![1; tokens.len() - 4]].concat());
    file.metadata.insert("tokenizer.ggml.tokens", tokens);
    for (role, id) in [("unknown", 1), ("bos", 2), ("seperator", 3)] {
        file.metadata.insert(format!("tokenizer.ggml.{role}_token_id"), id);
    }
    file
}

impl TinyModel {
    /// The side of the square that becomes one token in [`projector`](Self::projector).
    pub const TOKEN_SIDE: usize = 8;

    /// The model's file, with Qwen's token for an image. A hybrid gets M-RoPE too.
    pub fn gguf_for_images(&self) -> GgufFile {
        let mut file = self.gguf();
        for (key, more) in [("tokens", Value::from("<|image_pad|>")), ("token_type", 3.into())] {
            let key = format!("tokenizer.ggml.{key}");
            let Some(Value::Array(list)) = file.metadata.remove(&key) else {
                unreachable!("it has a tokenizer")
            };
            file.metadata.insert(key, [list, vec![more]].concat());
        }
        if self.architecture == "qwen35" {
            file.metadata.insert("qwen35.rope.dimension_sections", vec![6, 5, 5, 0]);
        }
        file
    }

    /// A projector of Qwen's kind for this model, with heads of 24.
    pub fn projector(&self) -> GgufFile {
        let side = Self::TOKEN_SIDE / 2;
        let mut shapes = Shapes::default();
        shapes.blocks("v.blk", ["ln1", "ln2"], &["attn_out"]);
        (0..BLOCKS)
            .for_each(|block| shapes.with_bias(&format!("v.blk.{block}.attn_qkv"), vec![WIDTH, 3 * WIDTH]));
        shapes.norm("v.post_ln");
        shapes.with_bias("mm.0", vec![4 * WIDTH, 4 * WIDTH]);
        shapes.with_bias("mm.2", vec![4 * WIDTH, self.width]);
        shapes.0.insert("v.position_embd.weight".to_owned(), vec![WIDTH, 36]);
        shapes.0.insert("v.patch_embd.bias".to_owned(), vec![WIDTH]);
        let mut file = shapes.into_file("clip.vision", 4, self.seed);
        let mut random = Random::new(self.seed);
        for name in ["v.patch_embd.weight", "v.patch_embd.weight.1"] {
            let values = random.floats(side * side * 3 * WIDTH, -0.3, 0.3);
            file.add(
                name,
                &[side, side, 3, WIDTH],
                F32,
                values.into_iter().flat_map(f32::to_le_bytes).collect(),
            );
        }
        file.metadata.insert("general.architecture", "clip");
        file.metadata.insert("clip.projector_type", "qwen3vl_merger");
        file.metadata.insert("clip.use_gelu", true);
        for (key, count) in [("patch_size", side), ("image_size", 6 * side), ("projection_dim", self.width)] {
            file.metadata.insert(format!("clip.vision.{key}"), count);
        }
        for key in ["image_mean", "image_std"] {
            file.metadata.insert(format!("clip.vision.{key}"), vec![0.5; 3]);
        }
        file
    }
}
