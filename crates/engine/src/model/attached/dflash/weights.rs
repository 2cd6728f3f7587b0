//! The tensors of the DFlash family. `M` is a matrix and `V` a buffer.

use shohin_backend::Norm;
use shohin_formats::{Error as FileError, Tensor};

use super::params::{Dflash2Params, DflashParams};
use crate::model::attached::head::VocabWeights;
use crate::model::attached::token_map::as_tokens;
use crate::model::reader::{TensorReader, TensorSink};
use crate::model::weights::{FeedForward, SelfAttention, in_block};
use crate::model::{Config, DrafterKind};
use crate::{Result, Token};

pub struct DflashWeights<M, V> {
    pub stack: Stack<M, V>,
    pub vocab: VocabWeights<M>,
    /// The token of each of the head's rows, if it is pruned.
    pub tokens: Option<Vec<Token>>,
    pub rescorer: Option<RescorerWeights<M>>,
}

pub struct Stack<M, V> {
    /// Projects the concatenated taps to one row.
    pub fuse: M,
    pub fused_norm: Norm<V>,
    /// Two rows, or none: a bias for the embedding of a block's first token, then one for its mask tokens.
    pub row_biases: Vec<f32>,
    pub blocks: Vec<Block<M, V>>,
    pub output_norm: Norm<V>,
}

pub struct Block<M, V> {
    pub attention: SelfAttention<M, V>,
    pub feed_forward: FeedForward<M, V>,
    /// DFlash 2's convolutions around the attention, and around the feed-forward.
    pub convolutions: [Option<Convolutions<M, V>>; 2],
}

/// The convolutions before and after a layer. Each kernel is its base plus a shift projected from the layer's input.
pub struct Convolutions<M, V> {
    pub bases: [V; 2],
    pub shifts: [M; 2],
}

/// Conditions a draft token on the token before it, which the stack saw only as a mask.
pub enum RescorerWeights<M> {
    Selector(Selector<M>),
    Markov(Markov<M>),
}

/// DFlash 2's selector, which rescores the top candidates by a low-rank product with the previous token.
pub struct Selector<M> {
    pub predecessors: M,
    pub successors: M,
    pub hidden: M,
    pub rank: usize,
    pub candidates: usize,
}

/// DSpark's Markov head, which adds low-rank bigram logits.
pub struct Markov<M> {
    pub table: M,
    pub head: M,
    pub rank: usize,
    /// The confidence head: weights for the stack's output, any weights for the table's row, and the bias. Empty if
    /// there is no such head.
    pub confidence: Vec<f32>,
}

impl<M, V> DflashWeights<M, V> {
    pub fn take(
        config: &Config,
        params: &DflashParams,
        reader: &mut TensorReader<'_, impl TensorSink<Matrix = M, Buffer = V>>,
    ) -> Result<Self> {
        let width = config.width;
        let stack = Stack {
            fuse: reader.matrix("fc.weight", params.taps.len() * width, width)?,
            fused_norm: reader.norm("enc.output_norm.weight", width)?,
            row_biases: if params.has_log_snr { take_row_biases(width, reader)? } else { Vec::new() },
            blocks: (0..config.blocks)
                .map(|block| Block::take(config, params.dflash2, block, reader))
                .collect::<Result<_>>()?,
            output_norm: reader.norm("output_norm.weight", width)?,
        };
        let vocab = VocabWeights::take(config, &["token_embd.weight"], &["output.weight"], reader)?;
        let rescorer = match params.dflash2 {
            Some(dflash2) => Some(RescorerWeights::Selector(Selector::take(config, dflash2, reader)?)),
            None if params.kind == DrafterKind::Dspark => {
                Some(RescorerWeights::Markov(Markov::take(config, params, vocab.head_rows, reader)?))
            }
            None => None,
        };
        Ok(Self { stack, tokens: take_tokens(config, vocab.head_rows, reader)?, vocab, rescorer })
    }
}

impl<M, V> Block<M, V> {
    fn take(
        config: &Config,
        dflash2: Option<Dflash2Params>,
        block: usize,
        reader: &mut TensorReader<'_, impl TensorSink<Matrix = M, Buffer = V>>,
    ) -> Result<Self> {
        let mut convolutions = |layer| {
            dflash2.map(|dflash2| Convolutions::take(config.width, dflash2, block, layer, reader)).transpose()
        };
        Ok(Self {
            convolutions: [convolutions("attn")?, convolutions("ffn")?],
            attention: SelfAttention::take(config, block, reader)?,
            feed_forward: FeedForward::take(config, block, reader)?,
        })
    }
}

impl<M, V> Convolutions<M, V> {
    fn take(
        width: usize,
        dflash2: Dflash2Params,
        block: usize,
        layer: &str,
        reader: &mut TensorReader<'_, impl TensorSink<Matrix = M, Buffer = V>>,
    ) -> Result<Self> {
        let taps = dflash2.convolution_taps;
        let each = dflash2.convolution_taps * dflash2.convolution_groups;
        let bases = reader.claim(&format!("blk.{block}.{layer}_conv_base"), &[width, taps, 2])?;
        let shifts = reader.claim(&in_block(block, &format!("{layer}_conv_proj")), &[width, 2 * each])?;
        let half = |tensor: &Tensor, side: usize, rows: usize| {
            tensor.pick_rows(side * rows..(side + 1) * rows, 2 * rows)
        };
        let mut base = |side| reader.store.buffer(width, || Ok(half(bases, side, taps).read_values()?));
        Ok(Self {
            bases: [base(0)?, base(1)?],
            shifts: [reader.load(&half(shifts, 0, each))?, reader.load(&half(shifts, 1, each))?],
        })
    }
}

impl<M> Selector<M> {
    fn take(
        config: &Config,
        dflash2: Dflash2Params,
        reader: &mut TensorReader<'_, impl TensorSink<Matrix = M>>,
    ) -> Result<Self> {
        let rank = dflash2.selector_rank;
        Ok(Self {
            predecessors: reader.matrix("selector_predecessor.weight", rank, config.vocabulary)?,
            successors: reader.matrix("selector_successor.weight", rank, config.vocabulary)?,
            hidden: reader.matrix("selector_hidden.weight", config.width, rank)?,
            rank,
            candidates: dflash2.candidates.min(config.vocabulary),
        })
    }
}

impl<M> Markov<M> {
    fn take(
        config: &Config,
        params: &DflashParams,
        head_rows: usize,
        reader: &mut TensorReader<'_, impl TensorSink<Matrix = M>>,
    ) -> Result<Self> {
        const TABLE: &str = "markov_w1.weight";
        const CONFIDENCE: &str = "conf_proj.weight";
        const BIAS: &str = "conf_proj.bias";
        let rank = reader.file.tensors.get(TABLE).map_or(1, Tensor::columns);
        let mut confidence = Vec::new();
        if reader.has(CONFIDENCE) {
            let inputs = config.width + if params.confidence_reads_markov { rank } else { 0 };
            confidence = reader.claim(CONFIDENCE, &[inputs, 1])?.read_values()?;
            confidence.push(if reader.has(BIAS) { reader.claim(BIAS, &[1])?.read_values()?[0] } else { 0.0 });
        }
        Ok(Self {
            table: reader.matrix(TABLE, rank, config.vocabulary)?,
            head: reader.matrix("markov_w2.weight", rank, head_rows)?,
            rank,
            confidence,
        })
    }
}

/// Reads the token map of a pruned head. These heads are trained, so the map cannot be checked against the model's
/// rows as an MTP head's can.
fn take_tokens(
    config: &Config,
    head_rows: usize,
    reader: &mut TensorReader<'_, impl TensorSink>,
) -> Result<Option<Vec<Token>>> {
    const MAP: &str = "d2t";
    let fault = || {
        FileError::Malformed(format!(
            "the head has {head_rows} rows, and no tensor {MAP} gives a different token for each"
        ))
    };
    let Some(map) = reader.file.integers.get(MAP) else {
        return if head_rows == config.vocabulary { Ok(None) } else { Err(fault().into()) };
    };
    reader.skip(|name| name == MAP);
    let ids = if map.dims == [head_rows] { map.read_values()? } else { Vec::new() };
    Ok(Some(as_tokens(ids.into_iter(), head_rows, config.vocabulary).ok_or_else(fault)?))
}

/// Computes [`Stack::row_biases`]. PrismML's drafters embed a noise level, which at inference is one of two
/// constants.
fn take_row_biases(width: usize, reader: &mut TensorReader<'_, impl TensorSink>) -> Result<Vec<f32>> {
    const FREQUENCIES: usize = 64;
    const LEVELS: [f64; 2] = [1000.0, 0.0];
    let mut claim = |name: &str, columns: usize| -> Result<_> {
        Ok((
            reader.claim(&format!("{name}.weight"), &[columns, width])?,
            reader.claim(&format!("{name}.bias"), &[width])?,
        ))
    };
    let first = claim("log_snr_fc1", 2 * FREQUENCIES)?;
    let second = claim("log_snr_fc2", width)?;
    let linear = |(matrix, bias): (&Tensor, &Tensor), input: Vec<f32>| -> Result<Vec<f32>> {
        let mut sums = bias.read_values()?;
        for (row, sum) in sums.iter_mut().enumerate() {
            let weights = matrix.pick_rows(row..row + 1, width).read_values()?;
            *sum += weights.iter().zip(&input).map(|(weight, x)| weight * x).sum::<f32>();
        }
        Ok(sums)
    };
    let bias_at = |level: f64| {
        let angles =
            (0..FREQUENCIES).map(|index| level * libm::pow(10_000.0, -(index as f64) / FREQUENCIES as f64));
        let waves = angles.clone().map(libm::sin).chain(angles.map(libm::cos)).map(|wave| wave as f32);
        linear(
            second,
            linear(first, waves.collect())?.into_iter().map(|x| x / (1.0 + libm::expf(-x))).collect(),
        )
    };
    reader.store.values(|| Ok([bias_at(LEVELS[0])?, bias_at(LEVELS[1])?].concat()))
}
