//! A whole model with random weights, small enough to make in milliseconds.

use shohin_formats::BlockType::{self, *};
use shohin_formats::{Metadata, Value};
use shohin_text::byte_char;

use crate::GgufFile;
use crate::weights::{Shapes, fill, rotate};

const MERGES: [&str; 5] = ["h e", "Ġ t", "Ġt he", "l l", "he ll"];
const CONTROL_TOKENS: [&str; 3] = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"];

/// The shape and types of a test model. All ternary types with a scale per 128 get the same weights from the same
/// seed.
#[derive(Clone)]
#[expect(missing_docs, reason = "the usual dimensions")]
pub struct TinyModel {
    /// `qwen3`, which gets YaRN; `llama`; or `qwen35`, whose every second block attends.
    pub architecture: &'static str,
    /// The types of the matrices, used in rotation.
    pub types: Vec<BlockType>,
    pub layers: usize,
    pub width: usize,
    pub ffn_width: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub tied_head: bool,
    /// For `qwen35`: key heads, value heads, and their size.
    pub recurrence: [usize; 3],
    /// The Hadamard block size, if the matrices are to be stored rotated.
    pub rotation: Option<usize>,
    /// Whether an MTP block follows the others.
    pub mtp: bool,
    pub seed: u64,
}

impl TinyModel {
    /// A template that opens a block of reasoning, as Bonsai 2's does, and refuses a chat that has reasoning as speech.
    pub const THINKING_TEMPLATE: &str = "{{ tools | default('') }}{% for m in messages %}\
        {% if m.role == 'assistant' and not m.tool_calls and ('think>' in m.content or not m.reasoning_content) %}\
        {{ raise_exception('the reasoning was not kept apart') }}{% endif %}\
        {{ m.role }}: {{ m.reasoning_content }}|{{ m.content }}\n{% endfor %}\
        <think>\n{% if enable_thinking is false %}</think>\n\n{% endif %}";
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
            recurrence: [2, 4, 32],
            rotation: None,
            mtp: false,
            seed: 0,
        }
    }

    /// The quickest ternary model. Its head is not tied, so that it does not just repeat its input.
    pub fn narrow() -> Self {
        Self { width: 128, ffn_width: 128, heads: 2, kv_heads: 1, tied_head: false, ..Self::new(Q2_0) }
    }

    /// Changes the architecture to `qwen35`, whose first block is a DeltaNet.
    pub fn hybrid(self) -> Self {
        Self { architecture: "qwen35", ..self }
    }

    /// Whether the architecture is `qwen35`.
    pub fn is_hybrid(&self) -> bool {
        self.architecture == "qwen35"
    }

    /// Whether it has YaRN.
    pub fn has_yarn(&self) -> bool {
        !["llama", "qwen35"].contains(&self.architecture)
    }

    /// The model's file.
    pub fn gguf(&self) -> GgufFile {
        let mut file = GgufFile { metadata: self.metadata(), ..GgufFile::default() };
        fill(&mut file, self.shapes(), &self.types, self.seed);
        if let Some(block) = self.rotation {
            rotate(&mut file, block, self.layers);
        }
        file
    }

    /// A target model whose later layers are scaled down, and its first layer alone as a drafter. That drafter is
    /// often right, and often wrong.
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

    fn shapes(&self) -> Shapes {
        let width = self.width;
        let mut shapes = Shapes::from([("output_norm.weight".to_owned(), vec![width])]);
        for table in if self.tied_head { &["token_embd"][..] } else { &["token_embd", "output"] } {
            shapes.insert(format!("{table}.weight"), vec![width, Self::VOCABULARY]);
        }
        (0..self.layers + usize::from(self.mtp)).for_each(|layer| shapes.extend(self.block_shapes(layer)));
        shapes
    }

    pub(crate) fn block_shapes(&self, layer: usize) -> Shapes {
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
        if self.is_hybrid() && layer.is_multiple_of(2) && layer < self.layers {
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

    pub(crate) fn metadata(&self) -> Metadata {
        let mut keys: Vec<(&str, Value)> = vec![
            ("block_count", (self.layers + usize::from(self.mtp)).into()),
            ("context_length", Self::CONTEXT.into()),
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
                ("full_attention_interval", 2),
                ("rope.dimension_count", self.head_size / 2),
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
        metadata.insert("tokenizer.chat_template", include_str!("../../chat/src/template/chatml.jinja"));
        metadata
    }
}
