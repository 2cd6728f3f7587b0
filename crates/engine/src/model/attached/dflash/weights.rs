//! The tensors of the DFlash family. `M` is a matrix and `V` a buffer.

use shohin_backend::Norm;
use shohin_formats::{Error as FileError, Tensor};

use super::settings::{Dflash2Settings, Settings};
use crate::model::attached::head::OwnEnds;
use crate::model::attached::token_map::as_tokens;
use crate::model::reader::{Reader, Store};
use crate::model::weights::{FeedForward, SelfAttention, in_block};
use crate::model::{Config, DrafterKind};
use crate::{Result, Token};

pub struct DflashWeights<M, V> {
    pub stack: Stack<M, V>,
    pub ends: OwnEnds<M>,
    /// The token of each of the head's rows, if it is pruned.
    pub tokens: Option<Vec<Token>>,
    pub link: Option<Link<M>>,
}

pub struct Stack<M, V> {
    pub fuse: M,
    pub fused_norm: Norm<V>,
    /// Added to the embedding of a block's first row, and then to those of the others. Often empty.
    pub row_biases: Vec<f32>,
    pub blocks: Vec<Block<M, V>>,
    pub output_norm: Norm<V>,
}

pub struct Block<M, V> {
    pub attention: SelfAttention<M, V>,
    pub feed_forward: FeedForward<M, V>,
    /// Around the attention, and around the feed-forward.
    pub convolutions: [Option<Convolutions<M, V>>; 2],
}

/// One before a layer and one after it. The weights of both are shifted by what the layer's input gives.
pub struct Convolutions<M, V> {
    pub bases: [V; 2],
    pub shifts: [M; 2],
}

/// What ties a guess to the token before it, which the stack never saw.
pub enum Link<M> {
    Selector(Selector<M>),
    Markov(Markov<M>),
}

pub struct Selector<M> {
    pub predecessors: M,
    pub successors: M,
    pub hidden: M,
    pub rank: usize,
    pub candidates: usize,
}

pub struct Markov<M> {
    pub table: M,
    pub head: M,
    pub rank: usize,
    /// The weights for the stack's output and then any for the table's row, and last the bias. Or nothing.
    pub confidence: Vec<f32>,
}

fn weight(name: &str) -> String {
    format!("{name}.weight")
}

impl<M, V> DflashWeights<M, V> {
    pub fn take(
        config: &Config,
        settings: &Settings,
        reader: &mut Reader<'_, impl Store<Matrix = M, Buffer = V>>,
    ) -> Result<Self> {
        let (width, schema) = (config.width, settings.schema);
        let stack = Stack {
            fuse: reader.matrix(&weight(schema.fuse), settings.taps.len() * width, width)?,
            fused_norm: reader.norm(&weight(schema.fused_norm), width)?,
            row_biases: if settings.has_log_snr {
                take_row_biases(width, schema.log_snr, reader)?
            } else {
                Vec::new()
            },
            blocks: (0..config.blocks)
                .map(|block| Block::take(config, settings.dflash2, block, reader))
                .collect::<Result<_>>()?,
            output_norm: reader.norm("output_norm.weight", width)?,
        };
        let [embedding, head] = ["token_embd.weight", "output.weight"];
        let ends = if schema.copies_ends {
            reader.skip(|name| name == embedding || name == head);
            OwnEnds::take(config, &[], &[], reader)?
        } else {
            OwnEnds::take(config, &[embedding], &[head], reader)?
        };
        let link = match settings.dflash2 {
            Some(dflash2) => Some(Link::Selector(Selector::take(config, dflash2, reader)?)),
            None if settings.kind == DrafterKind::Dspark => {
                Some(Link::Markov(Markov::take(config, settings, ends.head_rows, reader)?))
            }
            None => None,
        };
        Ok(Self { stack, tokens: take_tokens(config, ends.head_rows, reader)?, ends, link })
    }
}

impl<M, V> Block<M, V> {
    fn take(
        config: &Config,
        dflash2: Option<Dflash2Settings>,
        block: usize,
        reader: &mut Reader<'_, impl Store<Matrix = M, Buffer = V>>,
    ) -> Result<Self> {
        let mut around = |layer| {
            dflash2.map(|dflash2| Convolutions::take(config.width, dflash2, block, layer, reader)).transpose()
        };
        Ok(Self {
            convolutions: [around("attn")?, around("ffn")?],
            attention: SelfAttention::take(config, block, reader)?,
            feed_forward: FeedForward::take(config, block, reader)?,
        })
    }
}

impl<M, V> Convolutions<M, V> {
    fn take(
        width: usize,
        dflash2: Dflash2Settings,
        block: usize,
        layer: &str,
        reader: &mut Reader<'_, impl Store<Matrix = M, Buffer = V>>,
    ) -> Result<Self> {
        let (taps, each) = (dflash2.convolution_taps, dflash2.convolution_taps * dflash2.convolution_groups);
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
        dflash2: Dflash2Settings,
        reader: &mut Reader<'_, impl Store<Matrix = M>>,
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
        settings: &Settings,
        head_rows: usize,
        reader: &mut Reader<'_, impl Store<Matrix = M>>,
    ) -> Result<Self> {
        let ([table, head], confidence) = (settings.schema.markov.map(weight), settings.schema.confidence);
        let rank = reader.file.tensors.get(&table).map_or(1, Tensor::columns);
        let (mut values, bias) = (Vec::new(), format!("{confidence}.bias"));
        if reader.has(&weight(confidence)) {
            let inputs = config.width + if settings.confidence_reads_markov { rank } else { 0 };
            values = reader.claim(&weight(confidence), &[inputs, 1])?.read_values()?;
            values.push(if reader.has(&bias) { reader.claim(&bias, &[1])?.read_values()?[0] } else { 0.0 });
        }
        Ok(Self {
            table: reader.matrix(&table, rank, config.vocabulary)?,
            head: reader.matrix(&head, rank, head_rows)?,
            rank,
            confidence: values,
        })
    }
}

/// These heads are trained, so their rows cannot vouch for the map as an MTP head's do.
fn take_tokens(
    config: &Config,
    head_rows: usize,
    reader: &mut Reader<'_, impl Store>,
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

/// PrismML's drafters embed a noise level, which at inference is one of two constants.
fn take_row_biases(width: usize, names: [&str; 2], reader: &mut Reader<'_, impl Store>) -> Result<Vec<f32>> {
    const FREQUENCIES: usize = 64;
    const LEVELS: [f64; 2] = [1000.0, 0.0];
    let mut claim = |name: &str, columns: usize| -> Result<_> {
        Ok((
            reader.claim(&weight(name), &[columns, width])?,
            reader.claim(&format!("{name}.bias"), &[width])?,
        ))
    };
    let (first, second) = (claim(names[0], 2 * FREQUENCIES)?, claim(names[1], width)?);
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
