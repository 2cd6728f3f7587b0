//! The tensors of an encoder's blocks. `M` is a matrix and `V` a buffer.

use shohin_backend::{Activation, LayerNorm, MAX_FULL_HEAD_SIZE};
use shohin_formats::Error;

use crate::Result;
use crate::model::keys::MetadataKeys;
use crate::model::reader::{TensorReader, TensorSink};

/// The shape of an encoder's blocks.
#[derive(Clone, Copy, Debug)]
pub struct StackShape {
    pub blocks: usize,
    pub width: usize,
    pub ffn_width: usize,
    pub head_size: usize,
    pub epsilon: f32,
    pub style: Style,
}

/// The two designs of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    /// A vision transformer's: each layer normalises its input.
    Vision,
    /// BERT's: the residual is normalised after each layer has been added to it.
    Bert,
}

impl StackShape {
    pub fn read(keys: &MetadataKeys<'_>, style: Style) -> shohin_formats::Result<Self> {
        let width: usize = keys.positive("embedding_length", None)?;
        let heads: usize = keys.positive("attention.head_count", None)?;
        let head_size = width / heads;
        if !width.is_multiple_of(16)
            || head_size * heads != width
            || !head_size.is_multiple_of(4)
            || head_size > MAX_FULL_HEAD_SIZE
        {
            return Err(Error::Unsupported(format!(
                "an encoder of width {width} with {heads} heads is not supported; the width must be a multiple of 16, and \
                 a head a multiple of 4, up to {MAX_FULL_HEAD_SIZE}"
            )));
        }
        Ok(Self {
            blocks: keys.positive("block_count", None)?,
            width,
            ffn_width: keys.positive("feed_forward_length", None)?,
            head_size,
            epsilon: keys.positive("attention.layer_norm_epsilon", None)?,
            style,
        })
    }

    pub fn activation(&self) -> Activation {
        if self.style == Style::Bert { Activation::Gelu } else { Activation::GeluTanh }
    }
}

/// A matrix and its bias.
pub struct Linear<M, V> {
    pub matrix: M,
    pub bias: V,
}

pub struct Block<M, V> {
    pub attention_norm: LayerNorm<V>,
    pub query: Linear<M, V>,
    pub key: Linear<M, V>,
    pub value: Linear<M, V>,
    pub output: Linear<M, V>,
    pub ffn_norm: LayerNorm<V>,
    pub up: Linear<M, V>,
    pub down: Linear<M, V>,
}

impl<M, V> Linear<M, V> {
    /// `name` lacks the final `.weight` or `.bias`.
    pub fn take(
        reader: &mut TensorReader<'_, impl TensorSink<Matrix = M, Buffer = V>>,
        name: &str,
        columns: usize,
        rows: usize,
    ) -> Result<Self> {
        Ok(Self {
            matrix: reader.matrix(&format!("{name}.weight"), columns, rows)?,
            bias: reader.vector(&format!("{name}.bias"), rows)?,
        })
    }

    /// The part number `index` of a tensor that stacks the query's, the key's and the value's.
    fn take_third(
        reader: &mut TensorReader<'_, impl TensorSink<Matrix = M, Buffer = V>>,
        name: &str,
        width: usize,
        index: usize,
    ) -> Result<Self> {
        let rows = index * width..(index + 1) * width;
        let matrices = reader.claim(&format!("{name}.weight"), &[width, 3 * width])?;
        let biases = reader.claim(&format!("{name}.bias"), &[3 * width])?;
        Ok(Self {
            matrix: reader.load(&matrices.pick_rows(rows.clone(), 3 * width))?,
            bias: reader.store.buffer(width, || Ok(biases.read_values()?[rows].to_vec()))?,
        })
    }
}

impl<M, V> Block<M, V> {
    pub fn take(
        shape: &StackShape,
        index: usize,
        reader: &mut TensorReader<'_, impl TensorSink<Matrix = M, Buffer = V>>,
    ) -> Result<Self> {
        let StackShape { width, ffn_width, .. } = *shape;
        let (prefix, [attention_norm, output, ffn_norm]) = match shape.style {
            Style::Vision => ("v.blk", ["ln1", "attn_out", "ln2"]),
            Style::Bert => ("blk", ["attn_output_norm", "attn_output", "layer_output_norm"]),
        };
        let name = |part: &str| format!("{prefix}.{index}.{part}");
        let is_stacked = reader.has(&name("attn_qkv.weight"));
        // Older projectors have these two names swapped.
        let is_swapped = width != ffn_width
            && reader.file.tensors.get(&name("ffn_up.bias")).is_some_and(|bias| bias.columns() == width);
        let [up, down] = if is_swapped { ["ffn_down", "ffn_up"] } else { ["ffn_up", "ffn_down"] };
        let mut input = |part: &str, third: usize| {
            if is_stacked {
                Linear::take_third(reader, &name("attn_qkv"), width, third)
            } else {
                Linear::take(reader, &name(part), width, width)
            }
        };
        Ok(Self {
            query: input("attn_q", 0)?,
            key: input("attn_k", 1)?,
            value: input("attn_v", 2)?,
            output: Linear::take(reader, &name(output), width, width)?,
            up: Linear::take(reader, &name(up), width, ffn_width)?,
            down: Linear::take(reader, &name(down), ffn_width, width)?,
            attention_norm: reader.layer_norm(&name(attention_norm), width)?,
            ffn_norm: reader.layer_norm(&name(ffn_norm), width)?,
        })
    }
}
