//! A whole model with random weights, small enough to make in milliseconds.

use shohin_formats::BlockType::{self, *};
use shohin_formats::Metadata;
use shohin_standin::{Shape, declare_rotation};
use shohin_text::byte_char;

use crate::GgufFile;
use crate::weights::fill;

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

    /// Its dimensions.
    pub fn shape(&self) -> Shape {
        Shape {
            architecture: self.architecture,
            layers: self.layers,
            width: self.width,
            ffn_width: self.ffn_width,
            heads: self.heads,
            kv_heads: self.kv_heads,
            head_size: self.head_size,
            vocabulary: Self::VOCABULARY,
            context: Self::CONTEXT,
            tied_head: self.tied_head,
            recurrence: self.recurrence,
            attention_interval: 2,
            rotary_size: self.head_size / 2,
            rotation: self.rotation,
            mtp: self.mtp,
        }
    }

    /// The model's file.
    pub fn gguf(&self) -> GgufFile {
        let mut file = GgufFile { metadata: self.metadata(), ..GgufFile::default() };
        let shape = self.shape();
        fill(&mut file, shape.tensors(), &self.types, self.seed);
        declare_rotation(&mut file.metadata, &shape, &shape.tensors());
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

    pub(crate) fn metadata(&self) -> Metadata {
        let mut metadata = self.shape().metadata();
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
