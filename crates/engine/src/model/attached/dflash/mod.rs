//! DFlash, DFlash 2 and DSpark: a small stack that drafts a block of tokens in one pass.
//!
//! The drafter's keys and values for the context come from the inputs of a few of the model's blocks (the *taps*),
//! projected to one row for each token. A draft block is the last sampled token followed by mask tokens. Its rows
//! attend to the context and to each other, and the model's next step overwrites their keys and values.

mod params;
mod rescorer;
mod weights;

use std::ops::Range;

use shohin_backend::{AttentionShape, Backend, Convolution, Input, Norm, Segment};

pub use self::params::DflashParams;
use self::rescorer::Rescorer;
pub use self::weights::DflashWeights;
use self::weights::{Block, Convolutions, Stack};
use super::head::{VocabLayers, prepare_to_read, read_best};
use super::{DraftQuery, DraftScores, Target, segments_of};
use crate::Result;
use crate::model::batch::Batch;
use crate::model::layers::{AttentionLayer, FeedForwardLayer};
use crate::model::rope::Angles;
use crate::model::sequence::DraftPosition;
use crate::model::taps::Taps;
use crate::model::{Config, Span};

pub struct Dflash<B: Backend> {
    params: DflashParams,
    stack: Stack<B::Matrix, B::Buffer>,
    pub vocab: VocabLayers<B>,
    rescorer: Option<Rescorer<B>>,
    width: usize,
    attention_layer: AttentionLayer<B>,
    ffn_layer: FeedForwardLayer<B>,
    pub taps: Taps<B>,
    stream: ResidualStream<B>,
}

/// The residual stream, and the buffers for DFlash 2's convolutions around each layer.
struct ResidualStream<B: Backend> {
    residual: B::Buffer,
    plain: B::Buffer,
    convolved: B::Buffer,
    shifts: [B::Buffer; 2],
    blocks: Vec<Range<usize>>,
}

impl<B: Backend> ResidualStream<B> {
    /// Returns a layer's input: the normalised residual, convolved if the layer has convolutions.
    fn layer_input<'a>(
        &'a mut self,
        backend: &mut B,
        norm: &'a Norm<B::Buffer>,
        convolutions: Option<&Convolutions<B::Matrix, B::Buffer>>,
    ) -> Input<'a, B::Buffer> {
        let Self { residual, plain, convolved, shifts: [before, after], blocks } = self;
        let Some(Convolutions { bases, shifts }) = convolutions else { return norm.of(residual) };
        backend.normalize(residual, norm, plain);
        backend.project((&*plain).into(), [(&shifts[0], before), (&shifts[1], after)]);
        backend.convolve(
            &Convolution { base: &bases[0], shifts: before, blocks, accumulates: false },
            plain,
            convolved,
        );
        (&*convolved).into()
    }

    /// Adds a layer's output, `matrix` times `inner`, to the residual. It is convolved first if the layer has
    /// convolutions.
    fn add_layer_output(
        &mut self,
        backend: &mut B,
        inner: &B::Buffer,
        matrix: &B::Matrix,
        convolutions: Option<&Convolutions<B::Matrix, B::Buffer>>,
    ) {
        let Self { residual, plain, shifts, blocks, .. } = self;
        let Some(Convolutions { bases, .. }) = convolutions else {
            return backend.project_add(inner, matrix, residual);
        };
        backend.project(inner.into(), [(matrix, plain)]);
        backend.convolve(
            &Convolution { base: &bases[1], shifts: &shifts[1], blocks, accumulates: true },
            plain,
            residual,
        );
    }
}

impl<B: Backend> Dflash<B> {
    pub fn new(
        backend: &mut B,
        DflashWeights { stack, vocab, tokens, rescorer }: DflashWeights<B::Matrix, B::Buffer>,
        params: DflashParams,
        (config, shape, angles): (&Config, AttentionShape, Angles),
        [rows, logit_rows]: [usize; 2],
    ) -> Result<Self> {
        let width = config.width;
        let vocab = VocabLayers::new(backend, vocab, tokens, config.vocabulary, logit_rows)?;
        let shifts =
            params.dflash2.map_or(1, |dflash2| dflash2.convolution_taps * dflash2.convolution_groups);
        let mut buffer = |width| backend.new_buffer(rows, width);
        let stream = ResidualStream {
            residual: buffer(width)?,
            plain: buffer(width)?,
            convolved: buffer(width)?,
            shifts: [buffer(shifts)?, buffer(shifts)?],
            blocks: Vec::new(),
        };
        Ok(Self {
            taps: Taps::new(backend, params.taps.clone(), width, rows)?,
            rescorer: rescorer
                .map(|rescorer| Rescorer::new(backend, rescorer, vocab.rows, rows))
                .transpose()?,
            attention_layer: AttentionLayer::new(backend, config, shape, angles, rows)?,
            ffn_layer: FeedForwardLayer::new(backend, config, rows)?,
            params,
            stack,
            vocab,
            width,
            stream,
        })
    }

    /// Stores the drafter's keys and values for the tokens of the model's last step.
    pub fn record(&mut self, backend: &mut B, spans: &mut [Span<'_>], batch: &Batch) {
        let Self { stack, attention_layer, taps, stream, .. } = self;
        let mut segments = segments_of(spans);
        backend.project((&taps.rows).into(), [(&stack.fuse, &mut stream.plain)]);
        attention_layer.set_positions(backend, &batch.positions);
        for (layer, block) in stack.blocks.iter().enumerate() {
            attention_layer.store_kv(
                backend,
                layer,
                &block.attention,
                stack.fused_norm.of(&stream.plain),
                &mut segments,
            );
        }
    }

    /// Scores the next draft token of each query. A block is run only for the first query after a step.
    pub fn draft(
        &mut self,
        mut target: Target<'_, B>,
        queries: &mut [DraftQuery<'_>],
        groups: Option<&[usize]>,
    ) -> Vec<Option<DraftScores>> {
        let mut new: Vec<_> = queries
            .iter_mut()
            .filter(|query| query.sequence.draft_positions.is_empty() && query.width > 0)
            .collect();
        if !new.is_empty() {
            self.run_blocks(&mut target, &mut new, groups);
        }
        let answer = |query: &DraftQuery<'_>| {
            let position = query.sequence.draft_positions.get(query.tokens.len() - 1)?;
            let &previous = query.tokens.last()?;
            Some(match &mut self.rescorer {
                Some(rescorer) => rescorer.score(target.backend, &self.vocab, position, previous, groups),
                None => {
                    DraftScores { logits: self.vocab.by_token_id(position.logits.clone()), confidence: None }
                }
            })
        };
        queries.iter().map(answer).collect()
    }

    /// Runs a draft block for each query, and stores each position's hidden row and logits in the query's sequence.
    fn run_blocks(
        &mut self,
        target: &mut Target<'_, B>,
        queries: &mut [&mut DraftQuery<'_>],
        groups: Option<&[usize]>,
    ) {
        let mut batch = Batch::default();
        let mut segments = Vec::new();
        let mut draft_rows = Vec::new();
        for query in &mut *queries {
            assert!(query.width <= self.params.max_draft_len());
            let mut block = vec![self.params.mask_token; self.params.first_draft_row + query.width];
            block[0] = query.tokens[0];
            let rows = batch.push(query.sequence, 0, &block);
            draft_rows.extend(rows.end - query.width..rows.end);
            segments.push(query.sequence.drafter_segment(0, rows));
        }
        self.run_stack(target, &batch, &mut segments);

        let Self { stack, vocab, rescorer, stream, .. } = self;
        let backend = &mut *target.backend;
        backend.gather(draft_rows.into_iter().map(|row| (&stream.residual, row)), 0, &mut stream.convolved);
        backend.normalize(&stream.convolved, &stack.output_norm, &mut stream.plain);
        let len = vocab.rows;
        let needs_all = rescorer.as_ref().is_some_and(Rescorer::needs_all_logits);
        let logits = vocab.project(backend, target.weights, (&stream.plain).into(), groups);
        if !needs_all {
            prepare_to_read(backend, logits);
        }
        let hidden = match rescorer {
            Some(rescorer) => rescorer.project_hidden(backend, &mut stream.plain),
            None => &mut stream.plain,
        };
        backend.request_read(hidden);
        let mut positions = (0..).map(|row| DraftPosition {
            hidden: backend.read(hidden, row).to_vec(),
            logits: read_best(backend, logits, row, len),
        });
        queries
            .iter_mut()
            .for_each(|query| query.sequence.draft_positions.extend(positions.by_ref().take(query.width)));
    }

    fn run_stack(&mut self, target: &mut Target<'_, B>, batch: &Batch, segments: &mut [Segment<'_, B>]) {
        let Self { params, stack, vocab, width, attention_layer, ffn_layer, stream, .. } = self;
        let backend = &mut *target.backend;
        stream.blocks = segments.iter().map(|segment| segment.rows.clone()).collect();
        backend.embed(vocab.embedding(target.weights), &batch.tokens, &mut stream.residual);
        if !stack.row_biases.is_empty() {
            let mut biased = Vec::new();
            for (offset, row) in stream.blocks.iter().flat_map(|rows| rows.clone().enumerate()) {
                let bias = &stack.row_biases[offset.min(1) * *width..];
                biased.extend(backend.read(&stream.residual, row).iter().zip(bias).map(|(a, b)| a + b));
            }
            backend.write(&biased, &mut stream.residual);
        }
        attention_layer.set_positions(backend, &batch.positions);
        for (layer, Block { attention, feed_forward, convolutions: [first, second] }) in
            stack.blocks.iter().enumerate()
        {
            let input = stream.layer_input(backend, &attention.norm, first.as_ref());
            let attended = attention_layer.forward(
                backend,
                (layer, params.attention_mask(layer)),
                attention,
                input,
                segments,
            );
            stream.add_layer_output(backend, attended, &attention.output, first.as_ref());
            let input = stream.layer_input(backend, &feed_forward.norm, second.as_ref());
            let inner = ffn_layer.activations(backend, feed_forward, input);
            stream.add_layer_output(backend, inner, &feed_forward.down, second.as_ref());
        }
    }
}
