//! A model's dimensions, and the tensors and keys that follow from them.

use std::collections::BTreeMap;

use shohin_formats::{Metadata, Value};

/// The dimensions of some tensors, innermost first, by name.
pub type TensorShapes = BTreeMap<String, Vec<usize>>;

/// A model's dimensions.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the usual dimensions")]
pub struct Shape {
    /// `qwen3`, which gets YaRN; `llama`; or the hybrid `qwen35`.
    pub architecture: &'static str,
    pub layers: usize,
    pub width: usize,
    pub ffn_width: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub vocabulary: usize,
    pub context: usize,
    pub tied_head: bool,
    /// For a hybrid: DeltaNet's key heads, its value heads, and their size.
    pub recurrence: [usize; 3],
    /// For a hybrid: one block in this many attends.
    pub attention_interval: usize,
    /// For a hybrid: the part of each head that turns with the position.
    pub rotary_size: usize,
    /// The Hadamard block size, if the matrices are stored rotated.
    pub rotation: Option<usize>,
    /// Whether an MTP block follows the others.
    pub mtp: bool,
}

impl Shape {
    /// Whether the architecture is `qwen35`.
    pub fn is_hybrid(&self) -> bool {
        self.architecture == "qwen35"
    }

    /// Whether it has YaRN.
    pub fn has_yarn(&self) -> bool {
        !["llama", "qwen35"].contains(&self.architecture)
    }

    /// The name and dimensions of every tensor.
    pub fn tensors(&self) -> TensorShapes {
        let width = self.width;
        let mut shapes = TensorShapes::from([("output_norm.weight".to_owned(), vec![width])]);
        for table in if self.tied_head { &["token_embd"][..] } else { &["token_embd", "output"] } {
            shapes.insert(format!("{table}.weight"), vec![width, self.vocabulary]);
        }
        (0..self.layers + usize::from(self.mtp)).for_each(|layer| shapes.extend(self.block_tensors(layer)));
        shapes
    }

    /// The tensors of one block. The one after the last is an MTP block.
    pub fn block_tensors(&self, layer: usize) -> TensorShapes {
        let Self { width, ffn_width, head_size, recurrence: [key_heads, value_heads, size], .. } = *self;
        let query_width = self.heads * head_size;
        let kv_width = self.kv_heads * head_size;
        let mut block = vec![
            ("attn_norm.weight", vec![width]),
            (if self.is_hybrid() { "post_attention_norm.weight" } else { "ffn_norm.weight" }, vec![width]),
            ("ffn_gate.weight", vec![width, ffn_width]),
            ("ffn_up.weight", vec![width, ffn_width]),
            ("ffn_down.weight", vec![ffn_width, width]),
        ];
        if self.is_hybrid() && !(layer + 1).is_multiple_of(self.attention_interval) && layer < self.layers {
            let channels = (2 * key_heads + value_heads) * size;
            block.extend([
                ("attn_qkv.weight", vec![width, channels]),
                ("attn_gate.weight", vec![width, value_heads * size]),
                ("ssm_alpha.weight", vec![width, value_heads]),
                ("ssm_beta.weight", vec![width, value_heads]),
                ("ssm_conv1d.weight", vec![4, channels]),
                ("ssm_a", vec![value_heads]),
                ("ssm_dt.bias", vec![value_heads]),
                ("ssm_norm.weight", vec![size]),
                ("ssm_out.weight", vec![value_heads * size, width]),
            ]);
        } else {
            block.extend([
                ("attn_q.weight", vec![width, query_width * if self.is_hybrid() { 2 } else { 1 }]),
                ("attn_k.weight", vec![width, kv_width]),
                ("attn_v.weight", vec![width, kv_width]),
                ("attn_output.weight", vec![query_width, width]),
            ]);
            if self.architecture != "llama" {
                block.extend([
                    ("attn_q_norm.weight", vec![head_size]),
                    ("attn_k_norm.weight", vec![head_size]),
                ]);
            }
        }
        if layer == self.layers {
            block.push(("nextn.eh_proj.weight", vec![2 * width, width]));
            block.extend(
                ["nextn.enorm.weight", "nextn.hnorm.weight", "nextn.shared_head_norm.weight"]
                    .map(|name| (name, vec![width])),
            );
        }
        block.into_iter().map(|(name, dims)| (format!("blk.{layer}.{name}"), dims)).collect()
    }

    /// The keys that describe the shape. They have no tokenizer.
    pub fn metadata(&self) -> Metadata {
        let mut keys: Vec<(&str, Value)> = vec![
            ("block_count", (self.layers + usize::from(self.mtp)).into()),
            ("context_length", self.context.into()),
            ("embedding_length", self.width.into()),
            ("feed_forward_length", self.ffn_width.into()),
            ("attention.head_count", self.heads.into()),
            ("attention.head_count_kv", self.kv_heads.into()),
            ("attention.key_length", self.head_size.into()),
            ("attention.layer_norm_rms_epsilon", 1e-6.into()),
            ("rope.freq_base", 1e4.into()),
        ];
        keys.extend(self.mtp.then(|| ("nextn_predict_layers", 1.into())));
        if self.is_hybrid() {
            let [key_heads, value_heads, size] = self.recurrence;
            let sizes = [
                ("full_attention_interval", self.attention_interval),
                ("rope.dimension_count", self.rotary_size),
                ("ssm.conv_kernel", 4),
                ("ssm.group_count", key_heads),
                ("ssm.time_step_rank", value_heads),
                ("ssm.state_size", size),
                ("ssm.inner_size", value_heads * size),
            ];
            keys.extend(sizes.map(|(key, size)| (key, size.into())));
        }
        if self.has_yarn() {
            keys.push(("rope.scaling.type", "yarn".into()));
            keys.push(("rope.scaling.factor", 4.0.into()));
            keys.push(("rope.scaling.original_context_length", (self.context / 4).into()));
        }
        let mut metadata = Metadata::default();
        metadata.insert("general.architecture", self.architecture);
        for (key, value) in keys {
            metadata.insert(format!("{}.{key}", self.architecture), value);
        }
        metadata
    }
}
