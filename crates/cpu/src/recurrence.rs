//! Recurrent states, and sharing Gated DeltaNet out among the threads.

use std::io::{self, Read, Write};
use std::ops::Range;

use shohin_backend::{Readout, Recurrence, RecurrenceShape, Result, Run, Stored};

use crate::Cpu;
use crate::isa::Tier;
use crate::kernels::delta::{Delta, Gates, Head, Outlet, Spare};
use crate::kernels::short_convolution::ShortConvolution;
use crate::memory::{Block, Shared};
use crate::pool::Pool;

/// Layer by layer: each value head's matrix, and then each head's earlier inputs. Heads are numbered
/// through the queries, the keys and the values.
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

impl Stored for State {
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

/// What passes between the two halves. It lies head by head, since a head goes through all its tokens.
#[derive(Default)]
pub struct Scratch {
    convolved: Vec<f32>,
    gates: Vec<Gates>,
}

impl Scratch {
    /// Convolves every head.
    pub fn convolve(
        &mut self,
        tier: Tier,
        pool: &mut Pool,
        recurrence: &Recurrence<'_, Cpu>,
        runs: &mut [Run<'_, Cpu>],
    ) {
        let Recurrence { shape, weights, mixed, .. } = *recurrence;
        let (size, runs) = (shape.head_size, &*runs);
        assert!(
            runs.is_sorted_by(|a, b| a.rows.end <= b.rows.start) && weights.convolution.rows() == shape.taps
        );
        self.convolved.resize(self.convolved.len().max(mixed.rows() * shape.channels()), 0.0);
        let convolved = Shared::new(&mut self.convolved);
        let lengths = [1.0 / (size as f32).sqrt(), 1.0];
        pool.split(shape.channels() / size, 2, |heads| {
            for (head, run) in heads.flat_map(|head| runs.iter().map(move |run| (head, run))) {
                assert!(run.rows.end <= mixed.rows());
                // SAFETY: we hold the states exclusively, and the pool gives each head to one thread.
                let (history, out) = unsafe {
                    (
                        run.state.0.part_mut(history_range(recurrence, head)),
                        convolved.part((head * mixed.rows() + run.rows.start) * size, run.rows.len() * size),
                    )
                };
                tier.run(ShortConvolution {
                    mixed,
                    rows: run.rows.clone(),
                    channels: head * size..(head + 1) * size,
                    weights: &weights.convolution,
                    history,
                    advances: !run.tentative,
                    length: lengths.get(head / shape.key_heads).map(|&length| (length, weights.epsilon)),
                    out,
                });
            }
        });
    }

    /// Takes every value head through what was convolved.
    pub fn advance(
        &mut self,
        tier: Tier,
        pool: &mut Pool,
        recurrence: &Recurrence<'_, Cpu>,
        runs: &mut [Run<'_, Cpu>],
        readout: Option<Readout<'_, Cpu>>,
    ) {
        let Recurrence { shape, weights, mixed, alphas, betas, .. } = *recurrence;
        let RecurrenceShape { key_heads, value_heads, head_size: size, .. } = shape;
        let (rows, runs) = (mixed.rows(), &*runs);
        self.gates.resize(self.gates.len().max(rows * value_heads), Gates::default());
        let (all_gates, convolved) = (Shared::new(&mut self.gates), &self.convolved);
        let readout = readout.map(|Readout { norm, gates, grouped, out }| {
            assert_eq!(out.width(), shape.value_width());
            (Outlet { norm, gates, gate_column: 0, out: out.share(rows), first_row: 0, column: 0 }, grouped)
        });
        pool.split(value_heads, 1, |heads| {
            let mut spare = runs.iter().any(|run| run.tentative).then(Spare::default);
            for (head, run) in heads.flat_map(|head| runs.iter().map(move |run| (head, run))) {
                // SAFETY: we hold the states exclusively, and the pool gives each head to one thread.
                let (matrix, gates) = unsafe {
                    (
                        run.state.0.part_mut(matrix_range(recurrence, head)),
                        all_gates.part(head * rows + run.rows.start, run.rows.len()),
                    )
                };
                let (rate, bias) = (weights.decay_rates.row(0)[head], weights.decay_biases.row(0)[head]);
                for (gates, row) in gates.iter_mut().zip(run.rows.clone()) {
                    *gates = Gates::new(rate, alphas.row(row)[head] + bias, betas.row(row)[head]);
                }
                let key_head = head % key_heads;
                let [queries, keys, values] = [key_head, key_heads + key_head, 2 * key_heads + head]
                    .map(|head| &convolved[(head * rows + run.rows.start) * size..][..run.rows.len() * size]);
                let outlet = readout.map(|(outlet, grouped)| {
                    let place =
                        if grouped { key_head * (value_heads / key_heads) + head / key_heads } else { head };
                    Outlet {
                        gate_column: head * size,
                        first_row: run.rows.start,
                        column: place * size,
                        ..outlet
                    }
                });
                let (head, spare) =
                    (Head { size, queries, keys, values, gates }, spare.as_mut().filter(|_| run.tentative));
                // SAFETY: each head has a place of its own in the output.
                tier.run(unsafe { Delta::new(head, matrix, spare, outlet) });
            }
        });
    }
}
