//! A whole model with random weights, small enough to make in milliseconds.

use std::collections::BTreeMap;

use shohin_formats::BlockType::{self, *};
use shohin_formats::{Metadata, Value};
use shohin_text::{ChatTemplate, byte_char};

use crate::{GgufFile, Random, pack_ternary, random_blocks};

const MERGES: [&str; 5] = ["h e", "Ġ t", "Ġt he", "l l", "he ll"];
const CONTROL_TOKENS: [&str; 3] = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"];

/// What to make. The ternary types with a scale per 128 get the same weights from the same seed.
#[derive(Clone)]
#[expect(missing_docs, reason = "the usual dimensions")]
pub struct TinyModel {
    /// `qwen3`, which gets YaRN, or `llama`.
    pub architecture: &'static str,
    /// The matrices take these types in turn.
    pub types: Vec<BlockType>,
    pub layers: usize,
    pub width: usize,
    pub ffn_width: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub tied_head: bool,
    pub seed: u64,
}

impl TinyModel {
    /// The 256 bytes, the merges, three control tokens, `<think>`, and two rows of padding.
    pub const VOCABULARY: usize = 267;
    /// The id of `<|im_end|>`.
    pub const END_TOKEN: u32 = 263;
    /// Its trained context.
    pub const CONTEXT: usize = 512;

    /// A two-layer `qwen3`.
    pub fn new(block_type: BlockType) -> Self {
        Self {
            architecture: "qwen3",
            types: vec![block_type],
            layers: 2,
            width: 256,
            ffn_width: 512,
            heads: 4,
            kv_heads: 2,
            head_size: 64,
            tied_head: true,
            seed: 0,
        }
    }

    /// The quickest ternary model, with a head of its own so that it does not just repeat its input.
    pub fn narrow() -> Self {
        Self { width: 128, ffn_width: 128, heads: 2, kv_heads: 1, tied_head: false, ..Self::new(Q2_0) }
    }

    /// The model's file.
    pub fn gguf(&self) -> GgufFile {
        let mut file = GgufFile { metadata: self.metadata(), ..GgufFile::default() };
        let (mut random, mut types) = (Random::new(self.seed), self.types.iter().copied().cycle());
        for (name, dims) in self.shapes() {
            let (block_type, data) = match dims[..] {
                [columns, rows] => types
                    .next()
                    .map(|kind| (kind, matrix(kind, columns, rows, &mut random)))
                    .expect("no types"),
                _ => (F32, random.floats(dims[0], 0.7, 1.3).into_iter().flat_map(f32::to_le_bytes).collect()),
            };
            file.add(&format!("{name}.weight"), &dims, block_type, data);
        }
        file
    }

    /// The model with its later layers turned down, and its first layer alone: a drafter that is often
    /// right, and often not.
    pub fn gguf_and_drafter(&self) -> (GgufFile, GgufFile) {
        let is_later = |name: &str| name.starts_with("blk.") && !name.starts_with("blk.0.");
        let mut target = self.gguf();
        for tensor in &mut target.tensors {
            if is_later(&tensor.name)
                && ["attn_norm", "ffn_norm"].iter().any(|part| tensor.name.contains(part))
            {
                tensor.data = (0.3 / (self.layers as f32).sqrt()).to_le_bytes().repeat(self.width);
            }
        }
        let mut drafter = target.clone();
        drafter.tensors.retain(|tensor| !is_later(&tensor.name));
        drafter.metadata.insert(format!("{}.block_count", self.architecture), 1);
        (target, drafter)
    }

    fn shapes(&self) -> BTreeMap<String, Vec<usize>> {
        let Self { width, ffn_width, head_size, .. } = *self;
        let (query_width, kv_width) = (self.heads * head_size, self.kv_heads * head_size);
        let mut block = vec![
            ("attn_norm", vec![width]),
            ("attn_q", vec![width, query_width]),
            ("attn_k", vec![width, kv_width]),
            ("attn_v", vec![width, kv_width]),
            ("attn_output", vec![query_width, width]),
            ("ffn_norm", vec![width]),
            ("ffn_gate", vec![width, ffn_width]),
            ("ffn_up", vec![width, ffn_width]),
            ("ffn_down", vec![ffn_width, width]),
        ];
        if self.architecture == "qwen3" {
            block.extend([("attn_q_norm", vec![head_size]), ("attn_k_norm", vec![head_size])]);
        }
        let mut shapes = BTreeMap::from([("output_norm".to_owned(), vec![width])]);
        for table in if self.tied_head { &["token_embd"][..] } else { &["token_embd", "output"] } {
            shapes.insert((*table).to_owned(), vec![width, Self::VOCABULARY]);
        }
        for layer in 0..self.layers {
            shapes.extend(block.iter().map(|(name, dims)| (format!("blk.{layer}.{name}"), dims.clone())));
        }
        shapes
    }

    fn metadata(&self) -> Metadata {
        let mut keys: Vec<(&str, Value)> = vec![
            ("block_count", self.layers.into()),
            ("context_length", Self::CONTEXT.into()),
            ("embedding_length", self.width.into()),
            ("feed_forward_length", self.ffn_width.into()),
            ("attention.head_count", self.heads.into()),
            ("attention.head_count_kv", self.kv_heads.into()),
            ("attention.key_length", self.head_size.into()),
            ("attention.layer_norm_rms_epsilon", 1e-6.into()),
            ("rope.freq_base", 1e4.into()),
        ];
        if self.architecture == "qwen3" {
            keys.push(("rope.scaling.type", "yarn".into()));
            keys.push(("rope.scaling.factor", 4.0.into()));
            keys.push(("rope.scaling.original_context_length", (Self::CONTEXT / 4).into()));
        }
        let mut metadata = Metadata::default();
        metadata.insert("general.architecture", self.architecture);
        for (key, value) in keys {
            metadata.insert(format!("{}.{key}", self.architecture), value);
        }

        let normal = (0..=255)
            .map(|byte| byte_char(byte).to_string())
            .chain(MERGES.map(|merge| merge.replace(' ', "")));
        let special =
            CONTROL_TOKENS.map(|text| (text.to_owned(), 3)).into_iter().chain([("<think>".to_owned(), 4)]);
        let (tokens, types): (Vec<_>, Vec<usize>) = normal.map(|text| (text, 1)).chain(special).unzip();
        metadata.insert("tokenizer.ggml.model", "gpt2");
        metadata.insert("tokenizer.ggml.pre", "qwen2");
        metadata.insert("tokenizer.ggml.tokens", tokens);
        metadata.insert("tokenizer.ggml.token_type", types);
        metadata.insert("tokenizer.ggml.merges", MERGES.to_vec());
        metadata.insert("tokenizer.ggml.eos_token_id", Self::END_TOKEN as usize);
        metadata.insert("tokenizer.chat_template", ChatTemplate::CHATML);
        metadata
    }
}

fn matrix(block_type: BlockType, columns: usize, rows: usize, random: &mut Random) -> Vec<u8> {
    let (count, size) = (columns * rows, 1.5 / (columns as f32).sqrt());
    if !matches!(block_type, Q2_0 | Q2_0_G128 | TQ2_0_G128 | PQ2_0 | PTQ1_0) {
        return random_blocks(block_type, count, size, random);
    }
    let weights: Vec<_> = (0..count).map(|_| random.below(3) as i8 - 1).collect();
    pack_ternary(block_type, &weights, &random.floats(count / 128, 0.5 * size, 1.5 * size), 128)
}
