//! Recurrent states, and dividing Gated DeltaNet among the threads.

use std::io::{self, Read, Write};
use std::ops::Range;

use shohin_backend::{Persistent, Readout, Recurrence, RecurrenceShape, RecurrentSegment, Result};

use crate::Cpu;
use crate::isa::Tier;
use crate::kernels::delta::{Delta, GatedNorm, Gates, Head, HeadOutput, STRIPS_AT_ONCE, StateCopy};
use crate::kernels::short_convolution::ShortConvolution;
use crate::memory::{Block, Shared};
use crate::pool::Pool;
use crate::simd::LANES;

/// Fewer heads of output than this are not worth handing to another thread.
const MIN_CHUNK_OUTPUTS: usize = 64;

/// A sequence's recurrent state. Each layer has every value head's matrix, and then every head's convolution history.
/// Heads are numbered through the queries, the keys and the values.
pub struct State(Block);

impl State {
    pub(crate) fn new(shape: RecurrenceShape, original: Option<&Self>) -> Result<Self> {
        let mut state = Block::huge(shape.state_bytes())?;
        if let Some(Self(original)) = original {
            state.as_mut_slice::<u8>().copy_from_slice(original.as_slice());
        }
        Ok(Self(state))
    }
}

impl Persistent for State {
    fn write_to(&self, out: &mut dyn Write) -> io::Result<()> {
        out.write_all(self.0.as_slice())
    }

    fn read_from(&mut self, input: &mut dyn Read) -> io::Result<()> {
        input.read_exact(self.0.as_mut_slice())
    }
}

fn matrix_range(recurrence: &Recurrence<'_, Cpu>, value_head: usize) -> Range<usize> {
    let shape = recurrence.shape;
    let (layer_len, len) = (shape.state_bytes() / size_of::<f32>() / shape.layers, shape.head_size.pow(2));
    let start = recurrence.layer * layer_len + value_head * len;
    start..start + len
}

fn history_range(recurrence: &Recurrence<'_, Cpu>, head: usize) -> Range<usize> {
    let RecurrenceShape { value_heads, head_size, taps, .. } = recurrence.shape;
    let len = (taps - 1) * head_size;
    let start = matrix_range(recurrence, value_heads).start + head * len;
    start..start + len
}

/// The convolution's output and the gates, stored head by head because a thread runs one head over all its tokens.
#[derive(Default)]
pub struct Scratch {
    convolved: Vec<f32>,
    gates: Vec<Gates>,
}

impl Scratch {
    /// Runs the short convolution of every head, and computes the value heads' gates.
    pub fn convolve(
        &mut self,
        tier: Tier,
        pool: &mut Pool,
        recurrence: &Recurrence<'_, Cpu>,
        segments: &mut [RecurrentSegment<'_, Cpu>],
    ) {
        let Recurrence { shape, weights, qkv, alphas, betas, .. } = *recurrence;
        let size = shape.head_size;
        let segments = &*segments;
        assert!(
            segments.is_sorted_by(|a, b| a.rows.end <= b.rows.start)
                && weights.convolution.rows() == shape.taps
        );
        self.convolved.resize(self.convolved.len().max(qkv.rows() * shape.channels()), 0.0);
        let convolved = Shared::new(&mut self.convolved);
        self.gates.resize(self.gates.len().max(qkv.rows() * shape.value_heads), Gates::default());
        let all_gates = Shared::new(&mut self.gates);
        let lengths = [1.0 / (size as f32).sqrt(), 1.0];
        pool.split(shape.channels() / size, 1, |heads| {
            for (head, segment) in heads.flat_map(|head| segments.iter().map(move |segment| (head, segment)))
            {
                assert!(segment.rows.end <= qkv.rows());
                // SAFETY: we hold the states exclusively, and the pool gives each head to one thread.
                let (history, out) = unsafe {
                    (
                        segment.state.0.part_mut(history_range(recurrence, head)),
                        convolved
                            .part((head * qkv.rows() + segment.rows.start) * size, segment.rows.len() * size),
                    )
                };
                tier.run(ShortConvolution {
                    qkv,
                    rows: segment.rows.clone(),
                    channels: head * size..(head + 1) * size,
                    weights: &weights.convolution,
                    history,
                    advances: !segment.tentative,
                    length: lengths.get(head / shape.key_heads).map(|&length| (length, weights.epsilon)),
                    out,
                });
                let Some(head) = head.checked_sub(2 * shape.key_heads) else { continue };
                // SAFETY: the pool gives each head to one thread.
                let gates =
                    unsafe { all_gates.part(head * qkv.rows() + segment.rows.start, segment.rows.len()) };
                let (rate, bias) = (weights.decay_rates.row(0)[head], weights.decay_biases.row(0)[head]);
                for (gates, row) in gates.iter_mut().zip(segment.rows.clone()) {
                    *gates = Gates::new(rate, alphas.row(row)[head] + bias, betas.row(row)[head]);
                }
            }
        });
    }

    /// Runs the delta rule of every value head over the output of `convolve`.
    pub fn advance(
        &mut self,
        tier: Tier,
        pool: &mut Pool,
        recurrence: &Recurrence<'_, Cpu>,
        segments: &mut [RecurrentSegment<'_, Cpu>],
        readout: Option<Readout<'_, Cpu>>,
    ) {
        let RecurrenceShape { key_heads, value_heads, head_size: size, .. } = recurrence.shape;
        let rows = recurrence.qkv.rows();
        let segments = &*segments;
        let readout = readout.map(|Readout { norm, gates, grouped, out }| {
            assert_eq!(out.width(), recurrence.shape.value_width());
            (out.share(rows), norm, gates, grouped)
        });
        let column = |head: usize| match readout {
            Some((.., true)) => (head % key_heads * (value_heads / key_heads) + head / key_heads) * size,
            _ => head * size,
        };

        // A head's strips do not affect one another, so threads can share a head.
        let piece_len = STRIPS_AT_ONCE * LANES * size;
        let pieces = (size * size).div_ceil(piece_len);
        pool.split(value_heads * pieces, 1, |units| {
            let mut copy = segments.iter().any(|segment| segment.tentative).then(StateCopy::default);
            for (unit, segment) in units.flat_map(|unit| segments.iter().map(move |segment| (unit, segment)))
            {
                let (head, piece) = (unit / pieces, unit % pieces);
                let matrix = matrix_range(recurrence, head);
                let start = matrix.start + piece * piece_len;
                // SAFETY: we hold the states exclusively, and the pool gives each piece of a head to one thread.
                let strips = unsafe { segment.state.0.part_mut(start..matrix.end.min(start + piece_len)) };
                let first_row = segment.rows.start;
                let key_head = head % key_heads;
                let [queries, keys, values] =
                    [key_head, key_heads + key_head, 2 * key_heads + head].map(|head| {
                        &self.convolved[(head * rows + first_row) * size..][..segment.rows.len() * size]
                    });
                let gates = &self.gates[head * rows..][segment.rows.clone()];
                let output = readout.map(|(out, ..)| HeadOutput { out, first_row, column: column(head) });
                let head = Head { size, queries, keys, values, gates };
                let copy = copy.as_mut().filter(|_| segment.tentative);
                // SAFETY: each piece has a place of its own in the output.
                tier.run(unsafe { Delta::new(head, piece * STRIPS_AT_ONCE, strips, copy, output) });
            }
        });

        let Some((out, norm, gates, _)) = readout else { return };
        pool.split(rows * value_heads, MIN_CHUNK_OUTPUTS, |units| {
            for (row, head) in units.map(|unit| (unit / value_heads, unit % value_heads)) {
                // SAFETY: the pool gives each head of each row to one thread.
                let values = unsafe { out.part(row, column(head), size) };
                tier.run(GatedNorm { values, norm, gates: &gates.row(row)[head * size..] });
            }
        });
    }
}
