//! The forward pass. Prefill, decoding and verification are all this one, with more or fewer rows.

use shohin_backend::{Attention, Backend, Limits, Norm, Segment};

use super::rope::Angles;
use super::weights::{FeedForward, SelfAttention, Weights};
use super::{Config, Model, ModelInfo, Sequence, Span};
use crate::{Error, Result, Token};

pub struct Transformer<B: Backend> {
    info: ModelInfo,
    weights: Weights<B::Matrix, Norm<B>>,
    angles: Angles,
    work: Workspace<B>,
}

/// A step's spans, laid out as rows.
struct Step<'a, B: Backend> {
    tokens: Vec<Token>,
    segments: Vec<Segment<'a, B>>,
    turns: Vec<f32>,
    logit_rows: Vec<usize>,
}

/// The device, and every buffer that a step needs on it.
struct Workspace<B: Backend> {
    backend: B,
    residual: B::Buffer,
    normed: B::Buffer,
    turns: B::Buffer,
    queries: B::Buffer,
    keys: B::Buffer,
    values: B::Buffer,
    attended: B::Buffer,
    inner: B::Buffer,
    selected: B::Buffer,
    logits: B::Buffer,
}

impl<B: Backend> Transformer<B> {
    pub fn new(
        backend: B,
        info: ModelInfo,
        weights: Weights<B::Matrix, Norm<B>>,
        angles: Angles,
    ) -> Result<Self> {
        let work = Workspace::new(backend, &info.config, info.step_rows)?;
        Ok(Self { info, weights, angles, work })
    }

    fn lay_out<'a>(&mut self, spans: &'a mut [Span<'_>]) -> Result<Step<'a, B>> {
        let mut step = Step { tokens: vec![], segments: vec![], turns: vec![], logit_rows: vec![] };
        for Span { sequence, tokens, logits } in spans {
            assert!(*logits <= tokens.len());
            let (position, end) = (sequence.accepted, sequence.accepted + tokens.len());
            self.info.check_tokens(tokens, end)?;
            self.reserve(sequence, tokens.len())?;

            let rows = step.tokens.len()..step.tokens.len() + tokens.len();
            step.tokens.extend_from_slice(tokens);
            step.logit_rows.extend(rows.end - *logits..rows.end);
            step.segments.push(sequence.lend(rows));
            (position..end).for_each(|position| self.angles.append_turns(position, &mut step.turns));
        }
        assert!(step.tokens.len() <= self.info.step_rows);
        Ok(step)
    }

    fn forward(&mut self, mut step: Step<'_, B>, groups: Option<&[usize]>) {
        let Self { info, weights, work, .. } = self;
        work.backend.write(&step.turns, &mut work.turns);
        work.backend.embed(&weights.embedding, &step.tokens, &mut work.residual);
        for (layer, block) in weights.blocks.iter().enumerate() {
            work.self_attention(&info.config, layer, &block.mixer, &mut step.segments);
            work.feed_forward(&block.feed_forward);
        }
        work.backend.select(&work.residual, &step.logit_rows, &mut work.selected);
        work.backend.normalize(&work.selected, &weights.output_norm, &mut work.normed);
        match groups {
            None => work.backend.project(&work.normed, [(weights.head(), &mut work.logits)]),
            Some(groups) => {
                work.backend.project_groups(&work.normed, weights.head(), groups, &mut work.logits)
            }
        }
    }
}

impl<B: Backend> Workspace<B> {
    fn new(mut backend: B, config: &Config, rows: usize) -> Result<Self> {
        let mut buffer = |width| backend.new_buffer(rows, width);
        let [query_width, kv_width] =
            [config.attention.heads, config.attention.kv_heads].map(|n| n * config.attention.head_size);
        Ok(Self {
            residual: buffer(config.width)?,
            normed: buffer(config.width)?,
            turns: buffer(config.rope.dimensions)?,
            queries: buffer(query_width)?,
            keys: buffer(kv_width)?,
            values: buffer(kv_width)?,
            attended: buffer(query_width)?,
            inner: buffer(config.ffn_width)?,
            selected: buffer(config.width)?,
            logits: buffer(config.vocabulary)?,
            backend,
        })
    }

    fn self_attention(
        &mut self,
        config: &Config,
        layer: usize,
        weights: &SelfAttention<B::Matrix, Norm<B>>,
        segments: &mut [Segment<'_, B>],
    ) {
        let Self { backend, residual, normed, turns, queries, keys, values, attended, .. } = self;
        let shape = config.attention;
        backend.normalize(residual, &weights.norm, normed);
        backend.project(
            normed,
            [(&weights.query, &mut *queries), (&weights.key, keys), (&weights.value, values)],
        );
        backend.rotate(queries, shape.head_size, weights.query_norm.as_ref(), config.rope.pairs, turns);
        backend.rotate(keys, shape.head_size, weights.key_norm.as_ref(), config.rope.pairs, turns);
        backend.attend(&Attention { shape, layer, queries, keys, values }, segments, attended);
        backend.project_add(attended, &weights.output, residual);
    }

    fn feed_forward(&mut self, weights: &FeedForward<B::Matrix, Norm<B>>) {
        let Self { backend, residual, normed, inner, .. } = self;
        backend.normalize(residual, &weights.norm, normed);
        backend.project_gated(normed, &weights.gate, &weights.up, inner);
        backend.project_add(inner, &weights.down, residual);
    }
}

impl<B: Backend> Model for Transformer<B> {
    fn info(&self) -> &ModelInfo {
        &self.info
    }

    fn run_pruned(&mut self, spans: &mut [Span<'_>], groups: Option<&[usize]>) -> Result<()> {
        let step = self.lay_out(spans)?;
        self.forward(step, groups);
        Ok(())
    }

    fn reserve(&mut self, sequence: &mut Sequence, count: usize) -> Result<()> {
        Ok(sequence.reserve(&mut self.work.backend, &self.info, count)?)
    }

    fn logits(&self, row: usize) -> Result<&[f32]> {
        let logits = self.work.backend.read(&self.work.logits, row);
        // An overflow anywhere spreads through the last norm to every logit of its row.
        if logits[0].is_finite() { Ok(logits) } else { Err(Error::NotFinite) }
    }

    fn accept(&mut self, sequence: &mut Sequence, count: usize) {
        assert!(count <= sequence.pending, "cannot accept {count} of {} tokens", sequence.pending);
        // The rest stay in their page, unread, until they are overwritten.
        sequence.accepted += count;
        sequence.pending = 0;
    }

    fn measure_limits(&mut self) -> Limits {
        self.work.backend.measure_limits(&self.weights.streamed().collect::<Vec<_>>())
    }
}
