//! The three kinds of layer, each with the buffers it needs. Models and drafters are made of these.

use shohin_backend::{
    Attention, AttentionShape, Backend, Entries, Input, Readout, Recurrence, RecurrenceShape, RotaryPairs,
    Run, Segment, Sight,
};

use super::Config;
use super::rope::Angles;
use super::weights::{DeltaNet, FeedForward, SelfAttention};
use crate::Result;

pub struct Attender<B: Backend> {
    shape: AttentionShape,
    pairs: RotaryPairs,
    angles: Angles,
    turns: B::Buffer,
    queries: B::Buffer,
    gates: B::Buffer,
    keys: B::Buffer,
    values: B::Buffer,
    attended: B::Buffer,
}

impl<B: Backend> Attender<B> {
    pub fn new(
        backend: &mut B,
        config: &Config,
        shape: AttentionShape,
        angles: Angles,
        rows: usize,
    ) -> Result<Self> {
        backend.prepare_attention(shape)?;
        let mut buffer = |width| backend.new_buffer(rows, width);
        let [query_width, kv_width] = [shape.heads, shape.kv_heads].map(|heads| heads * shape.head_size);
        Ok(Self {
            shape,
            pairs: config.rope.pairs,
            angles,
            turns: buffer(config.rope.dimensions)?,
            queries: buffer(query_width)?,
            gates: buffer(query_width)?,
            keys: buffer(kv_width)?,
            values: buffer(kv_width)?,
            attended: buffer(query_width)?,
        })
    }

    /// Sets the positions of the rows to come.
    pub fn place(&mut self, backend: &mut B, segments: &[Segment<'_, B>]) {
        let mut turns = Vec::new();
        for segment in segments {
            (segment.position..)
                .take(segment.rows.len())
                .for_each(|position| self.angles.append_turns(position, &mut turns));
        }
        backend.write(&turns, &mut self.turns);
    }

    /// Gives what the layer's output matrix is to multiply.
    pub fn attend(
        &mut self,
        backend: &mut B,
        (layer, sight): (usize, Sight),
        weights: &SelfAttention<B::Matrix, B::Buffer>,
        input: Input<'_, B::Buffer>,
        segments: &mut [Segment<'_, B>],
    ) -> &B::Buffer {
        let Self { queries, gates, keys, values, .. } = self;
        let (query, key, value) = ((&weights.query, queries), (&weights.key, keys), (&weights.value, values));
        match &weights.gate {
            Some(gate) => backend.project(input, [query, (gate, gates), key, value]),
            None => backend.project(input, [query, key, value]),
        }
        self.store(backend, layer, weights, segments);
        let Self { shape, pairs, turns, queries, gates, attended, .. } = self;
        backend.rotate(queries, shape.head_size, weights.query_norm.as_ref(), *pairs, turns);
        let gates = weights.gate.is_some().then_some(&*gates);
        backend.attend(&Attention { shape: *shape, layer, queries, gates, sight }, segments, attended);
        attended
    }

    /// Only stores keys and values, for later rows to attend to.
    pub fn remember(
        &mut self,
        backend: &mut B,
        layer: usize,
        weights: &SelfAttention<B::Matrix, B::Buffer>,
        input: Input<'_, B::Buffer>,
        segments: &mut [Segment<'_, B>],
    ) {
        backend.project(input, [(&weights.key, &mut self.keys), (&weights.value, &mut self.values)]);
        self.store(backend, layer, weights, segments);
    }

    fn store(
        &mut self,
        backend: &mut B,
        layer: usize,
        weights: &SelfAttention<B::Matrix, B::Buffer>,
        segments: &mut [Segment<'_, B>],
    ) {
        let Self { shape, pairs, turns, keys, values, .. } = self;
        backend.rotate(keys, shape.head_size, weights.key_norm.as_ref(), *pairs, turns);
        backend.store(&Entries { shape: *shape, layer, keys, values }, segments);
    }
}

/// Gated DeltaNet. A state cannot be cut back, so tentative rows leave it alone, and their inputs are
/// kept. Accepting some of them takes the state through those inputs again, and reads no matrix.
pub struct Recurrer<B: Backend> {
    shape: RecurrenceShape,
    /// One for each layer. A step with nothing tentative uses the first for all, which keeps it cached.
    tapes: Vec<Tape<B>>,
    gates: B::Buffer,
    outputs: B::Buffer,
}

/// One layer's inputs.
struct Tape<B: Backend> {
    mixed: B::Buffer,
    alphas: B::Buffer,
    betas: B::Buffer,
}

impl<B: Backend> Tape<B> {
    fn recurrence<'a>(
        &'a self,
        shape: RecurrenceShape,
        layer: usize,
        weights: &'a DeltaNet<B::Matrix, B::Buffer>,
    ) -> Recurrence<'a, B> {
        let Self { mixed, alphas, betas } = self;
        Recurrence { shape, layer, weights: &weights.recurrence, mixed, alphas, betas }
    }
}

impl<B: Backend> Recurrer<B> {
    pub fn new(backend: &mut B, shape: RecurrenceShape, rows: usize) -> Result<Self> {
        let mut buffer = |width| backend.new_buffer(rows, width);
        let tape = |_| {
            Ok(Tape {
                mixed: buffer(shape.channels())?,
                alphas: buffer(shape.value_heads)?,
                betas: buffer(shape.value_heads)?,
            })
        };
        let tapes = (0..shape.layers).map(tape).collect::<Result<_>>()?;
        Ok(Self { shape, tapes, gates: buffer(shape.value_width())?, outputs: buffer(shape.value_width())? })
    }

    /// Gives what the layer's output matrix is to multiply.
    pub fn recur(
        &mut self,
        backend: &mut B,
        layer: usize,
        weights: &DeltaNet<B::Matrix, B::Buffer>,
        input: Input<'_, B::Buffer>,
        runs: &mut [Run<'_, B>],
    ) -> &B::Buffer {
        let Self { shape, tapes, gates, outputs } = self;
        let tape = &mut tapes[if runs.iter().any(|run| run.tentative) { layer } else { 0 }];
        let Tape { mixed, alphas, betas } = tape;
        backend.project(
            input,
            [(&weights.mix, mixed), (&weights.gate, gates), (&weights.alpha, alphas), (&weights.beta, betas)],
        );
        let readout =
            Readout { norm: &weights.head_norm, gates, grouped: weights.groups_heads, out: outputs };
        backend.recur(&tape.recurrence(*shape, layer, weights), runs, Some(readout));
        outputs
    }

    /// Takes a state through rows that the last step ran tentatively.
    pub fn replay<'a>(
        &self,
        backend: &mut B,
        layers: impl Iterator<Item = &'a DeltaNet<B::Matrix, B::Buffer>>,
        mut run: Run<'_, B>,
    ) {
        for (layer, (tape, weights)) in self.tapes.iter().zip(layers).enumerate() {
            backend.recur(&tape.recurrence(self.shape, layer, weights), std::slice::from_mut(&mut run), None);
        }
    }
}

/// The feed-forward network.
pub struct Expander<B: Backend> {
    inner: B::Buffer,
}

impl<B: Backend> Expander<B> {
    pub fn new(backend: &mut B, config: &Config, rows: usize) -> Result<Self> {
        Ok(Self { inner: backend.new_buffer(rows, config.ffn_width)? })
    }

    /// Gives what the `down` matrix is to multiply.
    pub fn expand(
        &mut self,
        backend: &mut B,
        weights: &FeedForward<B::Matrix, B::Buffer>,
        input: Input<'_, B::Buffer>,
    ) -> &B::Buffer {
        backend.project_gated(input, &weights.gate, &weights.up, &mut self.inner);
        &self.inner
    }

    /// The whole layer, from its norm to the residual stream.
    pub fn add_to(
        &mut self,
        backend: &mut B,
        weights: &FeedForward<B::Matrix, B::Buffer>,
        residual: &mut B::Buffer,
    ) {
        let inner = self.expand(backend, weights, weights.norm.of(residual));
        backend.project_add(inner, &weights.down, residual);
    }
}

/// An output head: all its rows, or some `groups` of them.
pub fn project_head<B: Backend>(
    backend: &mut B,
    input: Input<'_, B::Buffer>,
    head: &B::Matrix,
    groups: Option<&[usize]>,
    logits: &mut B::Buffer,
) {
    match groups {
        None => backend.project(input, [(head, logits)]),
        Some(groups) => backend.project_groups(input, head, groups, logits),
    }
}
