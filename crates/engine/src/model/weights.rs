//! The names and shapes of a model's tensors. `M` is a matrix and `V` a buffer.

use shohin_backend::{Norm, RecurrenceShape, RecurrenceWeights};

use super::Config;
use super::reader::{TensorReader, TensorSink};
use super::rope::Angles;
use crate::Result;

pub struct Weights<M, V> {
    pub embedding: M,
    pub blocks: Vec<Block<M, V>>,
    pub output_norm: Norm<V>,
    own_head: Option<M>,
}

pub struct Block<M, V> {
    pub mixer: Mixer<M, V>,
    pub feed_forward: FeedForward<M, V>,
}

pub enum Mixer<M, V> {
    Attention(SelfAttention<M, V>),
    DeltaNet(DeltaNet<M, V>),
}

pub struct SelfAttention<M, V> {
    pub norm: Norm<V>,
    pub query: M,
    pub gate: Option<M>,
    pub key: M,
    pub value: M,
    pub query_norm: Option<Norm<V>>,
    pub key_norm: Option<Norm<V>>,
    pub output: M,
}

pub struct DeltaNet<M, V> {
    pub norm: Norm<V>,
    pub qkv: M,
    pub gate: M,
    pub alpha: M,
    pub beta: M,
    pub recurrence: RecurrenceWeights<V>,
    pub head_norm: Norm<V>,
    pub groups_heads: bool,
    pub output: M,
}

pub struct FeedForward<M, V> {
    pub norm: Norm<V>,
    pub gate: M,
    pub up: M,
    pub down: M,
}

impl<M, V> Weights<M, V> {
    pub fn take(
        config: &Config,
        reader: &mut TensorReader<'_, impl TensorSink<Matrix = M, Buffer = V>>,
    ) -> Result<Self> {
        let Config { width, vocabulary, .. } = *config;
        let embedding = reader.matrix("token_embd.weight", width, vocabulary)?;
        let mut blocks = Vec::new();
        for block in 0..config.blocks {
            let mixer = match config.recurrence.filter(|_| !config.is_attention(block)) {
                Some(shape) => Mixer::DeltaNet(DeltaNet::take(config, shape, block, reader)?),
                None => Mixer::Attention(SelfAttention::take(config, block, reader)?),
            };
            blocks.push(Block { mixer, feed_forward: FeedForward::take(config, block, reader)? });
        }
        Ok(Self {
            embedding,
            blocks,
            output_norm: reader.norm("output_norm.weight", width)?,
            own_head: (!config.tied_head)
                .then(|| reader.matrix("output.weight", width, vocabulary))
                .transpose()?,
        })
    }

    pub fn head(&self) -> &M {
        self.own_head.as_ref().unwrap_or(&self.embedding)
    }

    /// The matrices that a step reads whole.
    pub fn streamed(&self) -> Vec<&M> {
        let mut matrices = Vec::new();
        for Block { mixer, feed_forward: FeedForward { gate, up, down, .. } } in &self.blocks {
            match mixer {
                Mixer::Attention(SelfAttention { query, gate, key, value, output, .. }) => {
                    matrices.extend([query].into_iter().chain(gate).chain([key, value, output]));
                }
                Mixer::DeltaNet(DeltaNet { qkv, gate, alpha, beta, output, .. }) => {
                    matrices.extend([qkv, gate, alpha, beta, output])
                }
            }
            matrices.extend([gate, up, down]);
        }
        matrices.push(self.head());
        matrices
    }

    /// The DeltaNet layers, in the order that a recurrent state has them.
    pub fn delta_nets(&self) -> impl Iterator<Item = &DeltaNet<M, V>> {
        self.blocks.iter().filter_map(|block| match &block.mixer {
            Mixer::DeltaNet(weights) => Some(weights),
            Mixer::Attention(_) => None,
        })
    }
}

pub fn take_angles(config: &Config, reader: &mut TensorReader<'_, impl TensorSink>) -> Result<Angles> {
    const DIVISORS: &str = "rope_freqs.weight";
    let tensor =
        reader.has(DIVISORS).then(|| reader.claim(DIVISORS, &[config.rope.dimensions / 2])).transpose()?;
    Ok(config.rope.angles(tensor.map(|tensor| tensor.read_values()).transpose()?.as_deref()))
}

pub fn in_block(block: usize, part: &str) -> String {
    format!("blk.{block}.{part}.weight")
}

impl<M, V> SelfAttention<M, V> {
    pub fn take(
        config: &Config,
        block: usize,
        reader: &mut TensorReader<'_, impl TensorSink<Matrix = M, Buffer = V>>,
    ) -> Result<Self> {
        let Config { width, attention, norms_heads, .. } = config;
        let name = |part| in_block(block, part);
        let size = attention.head_size;
        let [query_width, kv_width] = [attention.heads, attention.kv_heads].map(|heads| heads * size);
        let norm = reader.norm(&name("attn_norm"), *width)?;
        let (query, gate) = if config.gates_attention {
            // Each head's query is followed by its gate.
            let both = reader.claim(&name("attn_q"), &[*width, 2 * query_width])?;
            (
                reader.load(&both.pick_rows(0..size, 2 * size))?,
                Some(reader.load(&both.pick_rows(size..2 * size, 2 * size))?),
            )
        } else {
            (reader.matrix(&name("attn_q"), *width, query_width)?, None)
        };
        Ok(Self {
            norm,
            query,
            gate,
            key: reader.matrix(&name("attn_k"), *width, kv_width)?,
            value: reader.matrix(&name("attn_v"), *width, kv_width)?,
            query_norm: norms_heads.then(|| reader.norm(&name("attn_q_norm"), size)).transpose()?,
            key_norm: norms_heads.then(|| reader.norm(&name("attn_k_norm"), size)).transpose()?,
            output: reader.matrix(&name("attn_output"), query_width, *width)?,
        })
    }
}

impl<M, V> DeltaNet<M, V> {
    fn take(
        config: &Config,
        shape: RecurrenceShape,
        block: usize,
        reader: &mut TensorReader<'_, impl TensorSink<Matrix = M, Buffer = V>>,
    ) -> Result<Self> {
        let width = config.width;
        let name = |part| in_block(block, part);
        let channels = shape.channels();
        let heads = shape.value_heads;
        let taps = shape.taps;
        let norm = reader.norm(&name("attn_norm"), width)?;
        // Some converters stack each pair as one matrix.
        let mut pair = |stacked, [first, second]: [_; 2], [split, more]: [usize; 2]| -> Result<_> {
            if !reader.has(&name(stacked)) {
                return Ok((
                    reader.matrix(&name(first), width, split)?,
                    reader.matrix(&name(second), width, more)?,
                ));
            }
            let rows = split + more;
            let both = reader.claim(&name(stacked), &[width, rows])?;
            Ok((
                reader.load(&both.pick_rows(0..split, rows))?,
                reader.load(&both.pick_rows(split..rows, rows))?,
            ))
        };
        let (qkv, gate) = pair("attn_qkv_gate", ["attn_qkv", "attn_gate"], [channels, shape.value_width()])?;
        let (beta, alpha) = pair("ssm_beta_alpha", ["ssm_beta", "ssm_alpha"], [heads, heads])?;

        let by_channel = reader.claim(&name("ssm_conv1d"), &[taps, channels])?;
        let by_tap = || {
            let values = by_channel.read_values()?;
            Ok((0..taps).flat_map(|tap| values[tap..].iter().step_by(taps).copied()).collect())
        };
        let recurrence = RecurrenceWeights {
            convolution: reader.store.buffer(channels, by_tap)?,
            decay_rates: reader.vector(&format!("blk.{block}.ssm_a"), heads)?,
            decay_biases: reader.vector(&format!("blk.{block}.ssm_dt.bias"), heads)?,
            epsilon: config.norm_epsilon,
        };
        Ok(Self {
            norm,
            qkv,
            gate,
            alpha,
            beta,
            recurrence,
            head_norm: reader.norm(&name("ssm_norm"), shape.head_size)?,
            groups_heads: reader.rotations.groups_heads(&name("ssm_out")),
            output: reader.matrix(&name("ssm_out"), shape.value_width(), width)?,
        })
    }
}

impl<M, V> FeedForward<M, V> {
    pub fn take(
        config: &Config,
        block: usize,
        reader: &mut TensorReader<'_, impl TensorSink<Matrix = M, Buffer = V>>,
    ) -> Result<Self> {
        let Config { width, ffn_width, .. } = config;
        let name = |part| in_block(block, part);
        Ok(Self {
            norm: reader.norm(&name(config.ffn_norm), *width)?,
            gate: reader.matrix(&name("ffn_gate"), *width, *ffn_width)?,
            up: reader.matrix(&name("ffn_up"), *width, *ffn_width)?,
            down: reader.matrix(&name("ffn_down"), *ffn_width, *width)?,
        })
    }
}
