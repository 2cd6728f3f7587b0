//! The three kinds of layer, each with the buffers it needs. Models and drafters are made of these.

use shohin_backend::{
    Attention, AttentionMask, AttentionShape, Backend, Input, KvEntries, Readout, Recurrence,
    RecurrenceShape, RecurrentSegment, RotaryPairs, Segment,
};

use super::Config;
use super::rope::{Angles, RopePosition};
use super::weights::{DeltaNet, FeedForward, SelfAttention};
use crate::Result;

pub struct AttentionLayer<B: Backend> {
    shape: AttentionShape,
    pairs: RotaryPairs,
    angles: Angles,
    cos_sin: B::Buffer,
    queries: B::Buffer,
    gates: B::Buffer,
    keys: B::Buffer,
    values: B::Buffer,
    attended: B::Buffer,
}

impl<B: Backend> AttentionLayer<B> {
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
            cos_sin: buffer(config.rope.dimensions)?,
            queries: buffer(query_width)?,
            gates: buffer(query_width)?,
            keys: buffer(kv_width)?,
            values: buffer(kv_width)?,
            attended: buffer(query_width)?,
        })
    }

    /// Sets the rotary position of each row of the next step.
    pub fn set_positions(&mut self, backend: &mut B, positions: &[RopePosition]) {
        let mut cos_sin = Vec::new();
        for &position in positions {
            self.angles.append_cos_sin(position, &mut cos_sin);
        }
        backend.write(&cos_sin, &mut self.cos_sin);
    }

    /// Computes `layer`, up to but not including its output projection.
    pub fn forward(
        &mut self,
        backend: &mut B,
        (layer, mask): (usize, AttentionMask),
        weights: &SelfAttention<B::Matrix, B::Buffer>,
        input: Input<'_, B::Buffer>,
        segments: &mut [Segment<'_, B>],
    ) -> &B::Buffer {
        let Self { queries, gates, keys, values, .. } = self;
        let query = (&weights.query, queries);
        let key = (&weights.key, keys);
        let value = (&weights.value, values);
        match &weights.gate {
            Some(gate) => backend.project(input, [query, (gate, gates), key, value]),
            None => backend.project(input, [query, key, value]),
        }
        self.rope_and_store(backend, layer, weights, segments);
        let Self { shape, pairs, cos_sin, queries, gates, attended, .. } = self;
        backend.rope(queries, shape.head_size, weights.query_norm.as_ref(), *pairs, cos_sin);
        let gates = weights.gate.is_some().then_some(&*gates);
        backend.attend(&Attention { shape: *shape, layer, queries, gates, mask }, segments, attended);
        attended
    }

    /// Only stores keys and values, for later rows to attend to.
    pub fn store_kv(
        &mut self,
        backend: &mut B,
        layer: usize,
        weights: &SelfAttention<B::Matrix, B::Buffer>,
        input: Input<'_, B::Buffer>,
        segments: &mut [Segment<'_, B>],
    ) {
        backend.project(input, [(&weights.key, &mut self.keys), (&weights.value, &mut self.values)]);
        self.rope_and_store(backend, layer, weights, segments);
    }

    fn rope_and_store(
        &mut self,
        backend: &mut B,
        layer: usize,
        weights: &SelfAttention<B::Matrix, B::Buffer>,
        segments: &mut [Segment<'_, B>],
    ) {
        let Self { shape, pairs, cos_sin, keys, values, .. } = self;
        backend.rope(keys, shape.head_size, weights.key_norm.as_ref(), *pairs, cos_sin);
        backend.store_kv(&KvEntries { shape: *shape, layer, keys, values }, segments);
    }
}

/// Gated DeltaNet. A recurrent state cannot be rolled back, so tentative rows leave it unchanged and their inputs are
/// kept. Accepting some of them replays those inputs into the state, which reads no weight matrix.
pub struct DeltaNetLayer<B: Backend> {
    shape: RecurrenceShape,
    /// For a step with no tentative rows, in which one set serves every layer.
    inputs: RecurrenceInputs<B>,
    /// For a step with some: a set for each layer, with room for `saved_rows`.
    saved_inputs: Vec<RecurrenceInputs<B>>,
    saved_rows: usize,
    gates: B::Buffer,
    outputs: B::Buffer,
}

/// The inputs of one layer's recurrence, kept for [`DeltaNetLayer::replay`].
struct RecurrenceInputs<B: Backend> {
    qkv: B::Buffer,
    alphas: B::Buffer,
    betas: B::Buffer,
}

impl<B: Backend> RecurrenceInputs<B> {
    fn new(backend: &mut B, shape: RecurrenceShape, rows: usize) -> Result<Self> {
        let mut buffer = |width| backend.new_buffer(rows, width);
        Ok(Self {
            qkv: buffer(shape.channels())?,
            alphas: buffer(shape.value_heads)?,
            betas: buffer(shape.value_heads)?,
        })
    }

    fn recurrence<'a>(
        &'a self,
        shape: RecurrenceShape,
        layer: usize,
        weights: &'a DeltaNet<B::Matrix, B::Buffer>,
    ) -> Recurrence<'a, B> {
        let Self { qkv, alphas, betas } = self;
        Recurrence { shape, layer, weights: &weights.recurrence, qkv, alphas, betas }
    }
}

impl<B: Backend> DeltaNetLayer<B> {
    pub fn new(backend: &mut B, shape: RecurrenceShape, rows: usize, tentative_rows: usize) -> Result<Self> {
        let mut layer = Self {
            shape,
            inputs: RecurrenceInputs::new(backend, shape, rows)?,
            saved_inputs: Vec::new(),
            saved_rows: 0,
            gates: backend.new_buffer(rows, shape.value_width())?,
            outputs: backend.new_buffer(rows, shape.value_width())?,
        };
        layer.reserve_tentative(backend, tentative_rows).map(|()| layer)
    }

    /// Makes room for a step of `rows` rows that has a tentative span.
    pub fn reserve_tentative(&mut self, backend: &mut B, rows: usize) -> Result<()> {
        if rows > self.saved_rows {
            let inputs = (0..self.shape.layers).map(|_| RecurrenceInputs::new(backend, self.shape, rows));
            (self.saved_inputs, self.saved_rows) = (inputs.collect::<Result<_>>()?, rows);
        }
        Ok(())
    }

    /// Computes `layer`, up to but not including its output projection.
    pub fn forward(
        &mut self,
        backend: &mut B,
        layer: usize,
        weights: &DeltaNet<B::Matrix, B::Buffer>,
        input: Input<'_, B::Buffer>,
        recurrent_segments: &mut [RecurrentSegment<'_, B>],
    ) -> &B::Buffer {
        let Self { shape, inputs, saved_inputs, gates, outputs, .. } = self;
        let is_tentative = recurrent_segments.iter().any(|segment| segment.tentative);
        let inputs = if is_tentative { &mut saved_inputs[layer] } else { inputs };
        let RecurrenceInputs { qkv, alphas, betas } = inputs;
        backend.project(
            input,
            [(&weights.qkv, qkv), (&weights.gate, gates), (&weights.alpha, alphas), (&weights.beta, betas)],
        );
        let readout =
            Readout { norm: &weights.head_norm, gates, grouped: weights.groups_heads, out: outputs };
        backend.delta_net(&inputs.recurrence(*shape, layer, weights), recurrent_segments, Some(readout));
        outputs
    }

    /// Advances a state through rows that the last step ran tentatively.
    pub fn replay<'a>(
        &self,
        backend: &mut B,
        layers: impl Iterator<Item = &'a DeltaNet<B::Matrix, B::Buffer>>,
        mut segment: RecurrentSegment<'_, B>,
    ) {
        for (layer, (inputs, weights)) in self.saved_inputs.iter().zip(layers).enumerate() {
            backend.delta_net(
                &inputs.recurrence(self.shape, layer, weights),
                std::slice::from_mut(&mut segment),
                None,
            );
        }
    }
}

/// The feed-forward network.
pub struct FeedForwardLayer<B: Backend> {
    inner: B::Buffer,
}

impl<B: Backend> FeedForwardLayer<B> {
    pub fn new(backend: &mut B, config: &Config, rows: usize) -> Result<Self> {
        Ok(Self { inner: backend.new_buffer(rows, config.ffn_width)? })
    }

    /// Computes the gated activations, which are the input of the `down` projection.
    pub fn activations(
        &mut self,
        backend: &mut B,
        weights: &FeedForward<B::Matrix, B::Buffer>,
        input: Input<'_, B::Buffer>,
    ) -> &B::Buffer {
        backend.project_gated(input, &weights.gate, &weights.up, &mut self.inner);
        &self.inner
    }

    /// Runs the whole layer, and adds its output to `residual`.
    pub fn add_to(
        &mut self,
        backend: &mut B,
        weights: &FeedForward<B::Matrix, B::Buffer>,
        residual: &mut B::Buffer,
    ) {
        let inner = self.activations(backend, weights, weights.norm.of(residual));
        backend.project_add(inner, &weights.down, residual);
    }
}

/// Computes logits for every token, or only for some `groups` of tokens.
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
