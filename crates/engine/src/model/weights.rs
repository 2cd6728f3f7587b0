//! The tensors of a model: their names, their shapes and their places. The list is written once, and
//! walked twice: to check a file, and to load it.

use super::Config;
use crate::Result;

/// Where tensors come from.
pub trait Source {
    type Matrix;
    type Norm;

    fn matrix(&mut self, name: &str, columns: usize, rows: usize) -> Result<Self::Matrix>;
    fn norm(&mut self, name: &str, width: usize) -> Result<Self::Norm>;
}

pub struct Weights<M, N> {
    pub embedding: M,
    pub blocks: Vec<Block<M, N>>,
    pub output_norm: N,
    own_head: Option<M>,
}

pub struct Block<M, N> {
    pub mixer: SelfAttention<M, N>,
    pub feed_forward: FeedForward<M, N>,
}

pub struct SelfAttention<M, N> {
    pub norm: N,
    pub query: M,
    pub key: M,
    pub value: M,
    pub query_norm: Option<N>,
    pub key_norm: Option<N>,
    pub output: M,
}

pub struct FeedForward<M, N> {
    pub norm: N,
    pub gate: M,
    pub up: M,
    pub down: M,
}

impl<M, N> Weights<M, N> {
    pub fn take(config: &Config, source: &mut impl Source<Matrix = M, Norm = N>) -> Result<Self> {
        let Config { width, vocabulary, .. } = *config;
        Ok(Self {
            embedding: source.matrix("token_embd.weight", width, vocabulary)?,
            blocks: (0..config.attention.layers)
                .map(|layer| Block::take(config, layer, source))
                .collect::<Result<_>>()?,
            output_norm: source.norm("output_norm.weight", width)?,
            own_head: (!config.tied_head)
                .then(|| source.matrix("output.weight", width, vocabulary))
                .transpose()?,
        })
    }

    pub fn head(&self) -> &M {
        self.own_head.as_ref().unwrap_or(&self.embedding)
    }

    /// The matrices that a step reads whole.
    pub fn streamed(&self) -> impl Iterator<Item = &M> {
        let of_blocks = self.blocks.iter().flat_map(|Block { mixer, feed_forward: ffn }| {
            [&mixer.query, &mixer.key, &mixer.value, &mixer.output, &ffn.gate, &ffn.up, &ffn.down]
        });
        of_blocks.chain([self.head()])
    }

    pub fn matrices(&self) -> impl Iterator<Item = &M> {
        self.streamed().chain(self.own_head.is_some().then_some(&self.embedding))
    }
}

impl<M, N> Block<M, N> {
    fn take(config: &Config, layer: usize, source: &mut impl Source<Matrix = M, Norm = N>) -> Result<Self> {
        let Config { width, ffn_width, attention, norms_heads, .. } = *config;
        let [query_width, kv_width] =
            [attention.heads, attention.kv_heads].map(|heads| heads * attention.head_size);
        let name = |part: &str| format!("blk.{layer}.{part}.weight");
        let mixer = SelfAttention {
            norm: source.norm(&name("attn_norm"), width)?,
            query: source.matrix(&name("attn_q"), width, query_width)?,
            key: source.matrix(&name("attn_k"), width, kv_width)?,
            value: source.matrix(&name("attn_v"), width, kv_width)?,
            query_norm: norms_heads
                .then(|| source.norm(&name("attn_q_norm"), attention.head_size))
                .transpose()?,
            key_norm: norms_heads
                .then(|| source.norm(&name("attn_k_norm"), attention.head_size))
                .transpose()?,
            output: source.matrix(&name("attn_output"), query_width, width)?,
        };
        let feed_forward = FeedForward {
            norm: source.norm(&name("ffn_norm"), width)?,
            gate: source.matrix(&name("ffn_gate"), width, ffn_width)?,
            up: source.matrix(&name("ffn_up"), width, ffn_width)?,
            down: source.matrix(&name("ffn_down"), ffn_width, width)?,
        };
        Ok(Self { mixer, feed_forward })
    }
}
