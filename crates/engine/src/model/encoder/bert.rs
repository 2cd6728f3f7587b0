//! BERT, as a [`Model`] that has hidden states and no logits. Each span of a step is a whole text.

use shohin_backend::{Activation, Backend, LayerNorm, Limits};

use super::weights::{Block, StackShape};
use super::{Pass, Stack};
use crate::model::reader::{TensorReader, TensorSink};
use crate::model::sequence::Pending;
use crate::{Config, DraftQuery, DraftScores, Error, Model, ModelInfo, Result, Sequence, Span};

pub struct BertWeights<M, V> {
    embedding: M,
    /// For each position, its embedding plus that of the first token type, which every token of a lone text has.
    positions: Vec<f32>,
    embedding_norm: LayerNorm<V>,
    blocks: Vec<Block<M, V>>,
}

impl<M, V> BertWeights<M, V> {
    pub fn take(
        config: &Config,
        shape: &StackShape,
        reader: &mut TensorReader<'_, impl TensorSink<Matrix = M, Buffer = V>>,
    ) -> Result<Self> {
        let width = shape.width;
        let type_count = reader.file.metadata.get("tokenizer.ggml.token_type_count")?.unwrap_or(2);
        let positions = reader.claim("position_embd.weight", &[width, config.max_context])?;
        let types = reader.claim("token_types.weight", &[width, type_count])?;
        let summed = || {
            let types = types.read_values()?;
            Ok(positions
                .read_values()?
                .iter()
                .zip(types[..width].iter().cycle())
                .map(|(a, b)| a + b)
                .collect())
        };
        Ok(Self {
            positions: reader.store.values(summed)?,
            embedding: reader.matrix("token_embd.weight", width, config.vocabulary)?,
            embedding_norm: reader.layer_norm("token_embd_norm", width)?,
            blocks: (0..shape.blocks)
                .map(|index| Block::take(shape, index, reader))
                .collect::<Result<_>>()?,
        })
    }
}

pub struct Bert<B: Backend> {
    info: ModelInfo,
    backend: B,
    embedding: B::Matrix,
    positions: Vec<f32>,
    embedding_norm: LayerNorm<B::Buffer>,
    stack: Stack<B>,
    pass: Pass<B>,
}

impl<B: Backend> Bert<B> {
    pub fn new(
        mut backend: B,
        info: ModelInfo,
        shape: StackShape,
        weights: BertWeights<B::Matrix, B::Buffer>,
    ) -> Result<Self> {
        let BertWeights { embedding, positions, embedding_norm, blocks } = weights;
        let stack = Stack { blocks, ..Stack::new(&mut backend, shape)? };
        let pass = Pass::new(&mut backend, info.step_rows, shape.width)?;
        backend.synchronize()?;
        Ok(Self { info, backend, embedding, positions, embedding_norm, stack, pass })
    }

    fn embed(&mut self, spans: &[Span<'_>]) {
        let Self { backend, embedding, positions, embedding_norm, stack, pass, .. } = self;
        let width = stack.shape.width;
        let tokens = Vec::from_iter(spans.iter().flat_map(|span| span.tokens).copied());
        let positions =
            Vec::from_iter(spans.iter().map(|span| &positions[..span.tokens.len() * width])).concat();
        for index in 0..pass.chunks() {
            let chunk = pass.chunk(index);
            backend.embed(embedding, &tokens[chunk.clone()], &mut stack.rows);
            backend.write(&positions[chunk.start * width..chunk.end * width], &mut stack.normed);
            backend.add(&stack.normed, Activation::Identity, &mut stack.rows);
            backend.layer_norm(&stack.rows, embedding_norm, &mut stack.normed);
            backend.copy_rows(&stack.normed, chunk.start, &mut pass.residual);
        }
    }
}

impl<B: Backend> Model for Bert<B> {
    fn info(&self) -> &ModelInfo {
        &self.info
    }

    fn run_pruned(&mut self, spans: &mut [Span<'_>], _groups: Option<&[usize]>) -> Result<()> {
        for span in &*spans {
            self.info.check_tokens(span.tokens, span.tokens.len())?;
        }
        self.pass.start(spans.iter().map(|span| span.tokens.len()));
        for (span, rows) in spans.iter_mut().zip(&self.pass.sequences) {
            span.sequence.pending = Some(Pending { rows: rows.clone(), tentative: false });
        }
        self.embed(spans);
        while self.stack.advance(&mut self.backend, &mut self.pass) {
            self.info.heartbeat.beat();
        }
        self.backend.request_read(&mut self.pass.residual);
        Ok(self.backend.synchronize()?)
    }

    fn reserve(&mut self, _sequence: &mut Sequence, _count: usize) -> Result<()> {
        Ok(())
    }

    fn logits(&self, _row: usize) -> Result<&[f32]> {
        Err(Error::OnlyEmbeddings)
    }

    fn states(&self, sequence: &Sequence, offset: usize) -> &[f32] {
        self.backend
            .read(&self.pass.residual, sequence.pending.as_ref().expect("it was run").rows.start + offset)
    }

    fn health(&self) -> Result<()> {
        Ok(self.backend.health()?)
    }

    /// A text cannot be continued, so nothing is kept.
    fn accept(&mut self, sequence: &mut Sequence, _count: usize) {
        sequence.pending = None;
    }

    fn draft(
        &mut self,
        _queries: &mut [DraftQuery<'_>],
        _groups: Option<&[usize]>,
    ) -> Result<Vec<Option<DraftScores>>> {
        Err(Error::OnlyEmbeddings)
    }

    fn measure_limits(&mut self) -> Limits {
        self.backend.measure_limits(&[&self.embedding])
    }
}
