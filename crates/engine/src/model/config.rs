//! A model's shape, from its metadata. `llama`, `qwen3` and `qwen35` are settings of one design, and `bert` is an encoder.

use shohin_backend::{AttentionShape, KvTypes, RecurrenceShape, RotaryPairs};
use shohin_formats::{Error, ModelFile, Result};

use super::encoder::weights::{StackShape, Style};
use super::keys::MetadataKeys;
use super::kind;
use super::rope::Rope;
use crate::Pooling;

/// Unimplemented keys that would change the output, each with its neutral value.
const UNIMPLEMENTED_SETTINGS: [(&str, f32); 4] = [
    ("rope.scaling.yarn_attn_factor", 1.0),
    ("rope.scaling.yarn_beta_fast", 32.0),
    ("rope.scaling.yarn_beta_slow", 1.0),
    ("rope.scaling.yarn_log_multiplier", 0.0),
];
/// Far above any model, and low enough that no product of sizes overflows.
const MAX_RECURRENT_HEADS: usize = 1 << 16;

/// A model's shape.
#[derive(Clone, Debug)]
pub struct Config {
    /// Its `general.architecture`.
    pub architecture: String,
    /// The number of blocks, not counting an MTP block.
    pub blocks: usize,
    /// The width of the residual stream.
    pub width: usize,
    /// The inner width of the feed-forward networks.
    pub ffn_width: usize,
    /// The rows of the embedding, which may include padding that no token has.
    pub vocabulary: usize,
    /// The number and shape of the attention layers.
    pub attention: AttentionShape,
    /// The number and shape of the DeltaNet layers, if the model is a hybrid.
    pub recurrence: Option<RecurrenceShape>,
    /// The longest context it was made for.
    pub trained_context: usize,
    /// The longest context that it can run at all. Only a model with a table of positions has such a limit.
    pub max_context: usize,
    /// Set if it makes embeddings.
    pub pooling: Option<Pooling>,
    /// Whether the embedding is also the output head.
    pub tied_head: bool,
    pub(super) has_mtp_block: bool,
    pub(super) norm_epsilon: f32,
    pub(super) norms_heads: bool,
    pub(super) gates_attention: bool,
    /// The name of the feed-forward's norm.
    pub(super) ffn_norm: &'static str,
    pub(super) rope: Rope,
    /// Set if it is an encoder.
    pub(super) encoder: Option<StackShape>,
    pattern: LayerPattern,
}

/// Which blocks are attention blocks.
#[derive(Clone, Debug)]
enum LayerPattern {
    /// Every nth block.
    Every(usize),
    /// One flag for each block, true if it is recurrent.
    Listed(Vec<bool>),
}

impl Config {
    /// Reads the shape of a standalone model.
    pub(super) fn read(file: &ModelFile) -> Result<Self> {
        let keys = MetadataKeys::new(&file.metadata, kind::model_architecture(file)?);
        keys.refuse_unless_neutral(&[("attention.sliding_window", 0.0)])?;
        Self::of_blocks(file, None)
    }

    /// Reads the shape of a model or a drafter. A drafter takes its vocabulary, and by default its context, from
    /// `target`.
    pub(super) fn of_blocks(file: &ModelFile, target: Option<&Self>) -> Result<Self> {
        let architecture: &str = file.metadata.require("general.architecture")?;
        let keys = MetadataKeys::new(&file.metadata, architecture);
        if keys.get::<usize>("expert_count")?.is_some_and(|experts| experts > 0) {
            return Err(Error::Unsupported(
                "mixture-of-experts models are not supported; use a dense one".to_owned(),
            ));
        }
        keys.refuse_unless_neutral(&UNIMPLEMENTED_SETTINGS)?;

        let (blocks, has_mtp_block) = count_blocks(&keys)?;
        let is_hybrid = architecture == "qwen35";
        let pattern = if is_hybrid { LayerPattern::read(&keys, blocks)? } else { LayerPattern::Every(1) };
        let width = keys.positive("embedding_length", None)?;
        let encoder = (architecture == "bert").then(|| StackShape::read(&keys, Style::Bert)).transpose()?;
        let attention = attention_shape(&keys, width, pattern.count(blocks))?;
        let recurrent_blocks = blocks - attention.layers;
        let trained_context = keys.positive("context_length", target.map(|target| target.trained_context))?;
        let pairs = if architecture == "llama" { RotaryPairs::Adjacent } else { RotaryPairs::Halves };
        // If there is no embedding, checking the tensors will say so.
        let own_vocabulary = file.vocabulary().unwrap_or(0);
        Ok(Self {
            architecture: architecture.to_owned(),
            blocks,
            width,
            ffn_width: keys.positive("feed_forward_length", None)?,
            vocabulary: target.map_or(own_vocabulary, |target| target.vocabulary),
            attention,
            recurrence: (recurrent_blocks > 0)
                .then(|| recurrence_shape(&keys, recurrent_blocks))
                .transpose()?,
            trained_context: keys.positive("max_seq_length", Some(trained_context))?.min(trained_context),
            max_context: if encoder.is_some() { trained_context } else { usize::MAX },
            pooling: read_pooling(&keys)?,
            tied_head: !file.tensors.contains_key("output.weight"),
            has_mtp_block,
            norm_epsilon: keys
                .positive("attention.layer_norm_rms_epsilon", encoder.map(|shape| shape.epsilon))?,
            norms_heads: architecture != "llama",
            gates_attention: is_hybrid,
            ffn_norm: if is_hybrid { "post_attention_norm" } else { "ffn_norm" },
            rope: Rope::read(&keys, pairs, attention.head_size, trained_context)?,
            encoder,
            pattern,
        })
    }

    /// Whether it only makes embeddings, each of a whole text at once.
    pub fn is_encoder(&self) -> bool {
        self.encoder.is_some()
    }

    /// Whether the tokens of a picture have rotary positions in two dimensions.
    pub(crate) fn has_multimodal_rope(&self) -> bool {
        self.rope.is_multimodal()
    }

    pub(super) fn is_in_mtp_block(&self, tensor: &str) -> bool {
        self.has_mtp_block && tensor.starts_with(&format!("blk.{}.", self.blocks))
    }

    pub(super) fn is_attention(&self, block: usize) -> bool {
        match &self.pattern {
            LayerPattern::Every(interval) => (block + 1).is_multiple_of(*interval),
            LayerPattern::Listed(is_recurrent) => !is_recurrent[block],
        }
    }

    /// The size of a sequence's recurrent state, whatever its length.
    pub fn state_bytes(&self) -> usize {
        self.recurrence.map_or(0, |shape| shape.state_bytes())
    }

    /// The multiply-adds of one token in the blocks' matrices.
    pub fn block_weights(&self) -> usize {
        let AttentionShape { layers, heads, kv_heads, head_size, .. } = self.attention;
        let attention = layers * ((2 + usize::from(self.gates_attention)) * heads + 2 * kv_heads) * head_size;
        let recurrence = self.recurrence.map_or(0, |shape| {
            shape.layers * (shape.channels() + 2 * shape.value_width() + 2 * shape.value_heads)
        });
        self.width * (attention + recurrence + self.blocks * 3 * self.ffn_width)
    }
}

impl LayerPattern {
    fn read(keys: &MetadataKeys<'_>, blocks: usize) -> Result<Self> {
        const LIST: &str = "attention.recurrent_layers";
        let pattern = match keys.get::<Vec<bool>>(LIST)? {
            Some(list) if list.len() < blocks => {
                return Err(keys.malformed(LIST, "does not cover every block"));
            }
            Some(list) => Self::Listed(list),
            None => Self::Every(keys.positive("full_attention_interval", Some(4))?),
        };
        if pattern.count(blocks) == 0 {
            return Err(Error::Unsupported("a hybrid with no attention block is not supported".to_owned()));
        }
        Ok(pattern)
    }

    fn count(&self, blocks: usize) -> usize {
        match self {
            Self::Every(interval) => blocks / interval,
            Self::Listed(is_recurrent) => is_recurrent[..blocks].iter().filter(|&&flag| !flag).count(),
        }
    }
}

fn read_pooling(keys: &MetadataKeys<'_>) -> Result<Option<Pooling>> {
    // Converters write -1 for a pooling that they do not know.
    let number = keys.get::<i64>("pooling_type")?.and_then(|number| usize::try_from(number).ok());
    let fault = || {
        Error::Unsupported("the file's pooling_type is that of a reranker, which is not supported".to_owned())
    };
    number.map(|number| Pooling::ALL.get(number).copied().ok_or_else(fault)).transpose()
}

/// The model's own blocks, and whether an MTP block follows them.
fn count_blocks(keys: &MetadataKeys<'_>) -> Result<(usize, bool)> {
    const MTP_BLOCKS: &str = "nextn_predict_layers";
    match (keys.positive::<usize>("block_count", None)?, keys.get::<usize>(MTP_BLOCKS)?.unwrap_or(0)) {
        (all, 0) => Ok((all, false)),
        (1, 1) => Err(keys.malformed("block_count", "counts only the MTP block")),
        (all, 1) => Ok((all - 1, true)),
        (_, more) => Err(keys.unsupported(MTP_BLOCKS, more)),
    }
}

fn attention_shape(keys: &MetadataKeys<'_>, width: usize, layers: usize) -> Result<AttentionShape> {
    let heads: usize = keys.positive("attention.head_count", None)?;
    let kv_heads = keys.positive("attention.head_count_kv", Some(heads))?;
    let head_size = keys.positive("attention.key_length", Some(width / heads))?;
    let value_size = keys.positive("attention.value_length", Some(head_size))?;
    if !heads.is_multiple_of(kv_heads) {
        return Err(Error::Malformed(format!("{heads} attention heads cannot share {kv_heads} KV heads")));
    }
    if value_size != head_size || !head_size.is_multiple_of(16) {
        return Err(Error::Unsupported(format!(
            "keys of {head_size} and values of {value_size} are not supported; \
             use a model where both are the same multiple of 16"
        )));
    }
    Ok(AttentionShape { layers, heads, kv_heads, head_size, types: KvTypes::default() })
}

fn recurrence_shape(keys: &MetadataKeys<'_>, layers: usize) -> Result<RecurrenceShape> {
    let size = |key: &str| keys.positive::<usize>(key, None);
    let key_heads = size("ssm.group_count")?;
    let value_heads = size("ssm.time_step_rank")?;
    let head_size = size("ssm.state_size")?;
    if !value_heads.is_multiple_of(key_heads) || value_heads > MAX_RECURRENT_HEADS {
        return Err(Error::Malformed(format!(
            "{value_heads} DeltaNet value heads cannot share {key_heads} key heads"
        )));
    }
    let inner = size("ssm.inner_size")?;
    if head_size > RecurrenceShape::MAX_HEAD_SIZE
        || !head_size.is_multiple_of(16)
        || inner != value_heads * head_size
    {
        return Err(Error::Unsupported(format!(
            "DeltaNet keys of {head_size} with {value_heads} values of {inner} in all are not supported; \
             use a model where both are the same multiple of 16, up to {}",
            RecurrenceShape::MAX_HEAD_SIZE
        )));
    }
    Ok(RecurrenceShape { layers, key_heads, value_heads, head_size, taps: size("ssm.conv_kernel")? })
}
