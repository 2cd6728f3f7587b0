//! Multi-token prediction: one more block, of the model's own kind.
//!
//! The block's input for a position is that position's token and the model's normalised hidden state at the position
//! before. Its output predicts the next token. To draft further, the block takes its own output in place of the
//! model's hidden state. The model's next step overwrites the keys and values made that way.

use shohin_backend::{AttentionMask, AttentionShape, Backend, Norm};

use super::head::{VocabLayers, VocabWeights, prepare_to_read, read_best};
use super::{DraftQuery, DraftScores, Target, segments_of, token_map};
use crate::model::batch::{Batch, insert_images};
use crate::model::layers::{AttentionLayer, FeedForwardLayer};
use crate::model::reader::{TensorReader, TensorSink};
use crate::model::rope::Angles;
use crate::model::sequence::{DraftPosition, MtpCarry};
use crate::model::weights::{FeedForward, SelfAttention, in_block};
use crate::model::{Config, Sequence, Span};
use crate::{Result, Token};

pub struct MtpWeights<M, V> {
    block: Block<M, V>,
    vocab: VocabWeights<M>,
    /// The raw numbers from which [`token_map::identify`] works out a pruned head's tokens.
    token_map: Vec<i64>,
}

struct Block<M, V> {
    embedding_norm: Norm<V>,
    hidden_norm: Norm<V>,
    /// Projects the concatenated embedding and hidden state to the block's input (`eh_proj`).
    join: M,
    attention: SelfAttention<M, V>,
    feed_forward: FeedForward<M, V>,
    output_norm: Option<Norm<V>>,
}

impl<M, V> MtpWeights<M, V> {
    /// `has_own_file` is true if the block has a file of its own. Such a file may have its own copies of the model's
    /// embedding, final norm and head.
    pub fn take(
        config: &Config,
        has_own_file: bool,
        reader: &mut TensorReader<'_, impl TensorSink<Matrix = M, Buffer = V>>,
    ) -> Result<Self> {
        let width = config.width;
        let index = config.blocks;
        let name = |part: &str| in_block(index, &format!("nextn.{part}"));
        let [embedding, norm, head] = ["embed_tokens", "shared_head_norm", "shared_head_head"].map(name);
        let [embeddings, norms, heads] =
            [[&embedding, "token_embd.weight"], [&norm, "output_norm.weight"], [&head, "output.weight"]];
        let choices = if has_own_file { 2 } else { 1 };

        let output_norm = norms[..choices].iter().find(|name| reader.has(name));
        let block = Block {
            embedding_norm: reader.norm(&name("enorm"), width)?,
            hidden_norm: reader.norm(&name("hnorm"), width)?,
            join: reader.matrix(&name("eh_proj"), 2 * width, width)?,
            attention: SelfAttention::take(config, index, reader)?,
            feed_forward: FeedForward::take(config, index, reader)?,
            output_norm: output_norm.map(|name| reader.norm(name, width)).transpose()?,
        };
        let vocab = VocabWeights::take(config, &embeddings[..choices], &heads[..choices], reader)?;
        // The file may be a whole model, of which only this block is wanted.
        let number = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse::<usize>().ok();
        reader.skip(|name| {
            norms.contains(&name) || has_own_file && number(name).is_some_and(|block| block < index)
        });
        let is_pruned = vocab.head_rows < config.vocabulary;
        let token_map =
            if is_pruned { token_map::take_numbers(config, vocab.head_rows, reader)? } else { Vec::new() };
        Ok(Self { block, vocab, token_map })
    }
}

pub struct Mtp<B: Backend> {
    block: Block<B::Matrix, B::Buffer>,
    pub vocab: VocabLayers<B>,
    width: usize,
    attention_layer: AttentionLayer<B>,
    ffn_layer: FeedForwardLayer<B>,
    /// The model's normalised hidden state for each row of its last step.
    hidden: B::Buffer,
    /// For each row, the hidden state of the position before it.
    previous: B::Buffer,
    normed: B::Buffer,
    joined: B::Buffer,
    residual: B::Buffer,
}

impl<B: Backend> Mtp<B> {
    pub fn new(
        Target { backend, weights: model }: Target<'_, B>,
        MtpWeights { block, vocab, token_map }: MtpWeights<B::Matrix, B::Buffer>,
        (config, shape, angles): (&Config, AttentionShape, Angles),
        [rows, logit_rows]: [usize; 2],
    ) -> Result<Self> {
        let tokens = match vocab.head.as_ref().filter(|_| vocab.head_rows < config.vocabulary) {
            Some(_) if backend.is_dry_run() => Some((0..vocab.head_rows as Token).collect()),
            Some(head) => {
                token_map::identify(backend, config, (head, vocab.head_rows), model.head(), &token_map)?
            }
            None => None,
        };
        let width = config.width;
        Ok(Self {
            block,
            vocab: VocabLayers::new(backend, vocab, tokens, config.vocabulary, logit_rows)?,
            width,
            attention_layer: AttentionLayer::new(backend, config, shape, angles, rows)?,
            ffn_layer: FeedForwardLayer::new(backend, config, rows)?,
            hidden: backend.new_buffer(rows, width)?,
            previous: backend.new_buffer(rows, width)?,
            normed: backend.new_buffer(rows, width)?,
            joined: backend.new_buffer(rows, 2 * width)?,
            residual: backend.new_buffer(rows, width)?,
        })
    }

    /// Computes the block's input from `tokens`, any pictures in their `spans`, and `self.previous`, into `self.residual`.
    fn join(
        &mut self,
        Target { backend, weights: model }: &mut Target<'_, B>,
        tokens: &[Token],
        spans: &[Span<'_>],
    ) {
        let Self { block, vocab, width, previous, normed, joined, residual, .. } = self;
        backend.embed(vocab.embedding(model), tokens, residual);
        insert_images(*backend, spans, normed, residual);
        for (half, norm, column) in
            [(&*residual, &block.embedding_norm, 0), (previous, &block.hidden_norm, *width)]
        {
            backend.normalize(half, norm, normed);
            backend.gather((0..tokens.len()).map(|row| (&*normed, row)), column, joined);
        }
        backend.project((&*joined).into(), [(&block.join, residual)]);
    }

    /// Stores the block's keys and values for the model's last step, whose final residual is `output`.
    pub fn record(
        &mut self,
        mut target: Target<'_, B>,
        output: &B::Buffer,
        spans: &mut [Span<'_>],
        batch: &Batch,
    ) {
        target.backend.normalize(output, &target.weights.output_norm, &mut self.hidden);
        target.backend.request_read(&mut self.hidden);
        let filled = || spans.iter().filter(|span| !span.tokens.is_empty());
        let mut carried = Vec::new();
        let mut sources = Vec::new();
        filled().for_each(|span| append_carried(span.sequence, self.width, &mut carried));
        target.backend.write(&carried, &mut self.normed);
        for (index, span) in filled().enumerate() {
            let first = sources.len();
            sources.push((&self.normed, index));
            sources.extend((first..first + span.tokens.len() - 1).map(|row| (&self.hidden, row)));
        }
        target.backend.gather(sources.into_iter(), 0, &mut self.previous);
        self.join(&mut target, &batch.tokens, spans);

        // After a truncation, the keys and values of a span's first row are still in the page, and are kept.
        let has_first_row: Vec<_> =
            spans.iter().map(|span| matches!(span.sequence.carry, MtpCarry::NextRow)).collect();
        let mut segments = segments_of(spans);
        self.attention_layer.set_positions(target.backend, &batch.positions);
        for (segment, _) in
            segments.iter_mut().zip(has_first_row).filter(|(segment, have)| *have && !segment.rows.is_empty())
        {
            segment.rows.start += 1;
            segment.position += 1;
        }
        let attention = &self.block.attention;
        self.attention_layer.store_kv(
            target.backend,
            0,
            attention,
            attention.norm.of(&self.residual),
            &mut segments,
        );
    }

    pub fn accept(&self, backend: &B, sequence: &mut Sequence, last_row: usize) {
        sequence.carry = MtpCarry::Hidden(backend.read(&self.hidden, last_row).into());
    }

    pub fn draft(
        &mut self,
        mut target: Target<'_, B>,
        queries: &mut [DraftQuery<'_>],
        groups: Option<&[usize]>,
    ) -> Vec<Option<DraftScores>> {
        // This takes more than one pass if another drafter supplied some of the draft tokens.
        while self.advance(&mut target, queries) {}
        let last_outputs =
            queries.iter().flat_map(|query| &query.sequence.draft_positions[query.tokens.len() - 1].hidden);
        target.backend.write(&last_outputs.copied().collect::<Vec<_>>(), &mut self.normed);
        let len = self.vocab.rows;
        let logits = self.vocab.project(target.backend, target.weights, (&self.normed).into(), groups);
        prepare_to_read(target.backend, logits);
        let logits: Vec<_> =
            (0..queries.len()).map(|row| read_best(target.backend, logits, row, len)).collect();
        logits
            .into_iter()
            .map(|logits| Some(DraftScores { logits: self.vocab.by_token_id(logits), confidence: None }))
            .collect()
    }

    /// Runs the block on the next unprocessed token of each query. Returns false if there was none.
    fn advance(&mut self, target: &mut Target<'_, B>, queries: &mut [DraftQuery<'_>]) -> bool {
        let mut behind: Vec<_> = queries
            .iter_mut()
            .filter(|query| query.sequence.draft_positions.len() < query.tokens.len())
            .collect();
        if behind.is_empty() {
            return false;
        }
        let mut batch = Batch::default();
        let mut previous = Vec::new();
        let mut segments = Vec::new();
        for DraftQuery { sequence, tokens, .. } in &mut behind {
            assert!(
                !matches!(sequence.carry, MtpCarry::NextRow),
                "the sequence has not run since it was cut"
            );
            match sequence.draft_positions.last() {
                Some(last) => previous.extend(&last.hidden),
                None => append_carried(sequence, self.width, &mut previous),
            }
            let offset = sequence.draft_positions.len();
            let rows = batch.push(sequence, offset, &tokens[offset..=offset]);
            segments.push(sequence.drafter_segment(offset, rows));
        }
        target.backend.write(&previous, &mut self.previous);
        self.join(target, &batch.tokens, &[]);

        let Self { block, attention_layer, ffn_layer, normed, residual, .. } = self;
        let backend = &mut *target.backend;
        attention_layer.set_positions(backend, &batch.positions);
        let input = block.attention.norm.of(residual);
        let attended = attention_layer.forward(
            backend,
            (0, AttentionMask::default()),
            &block.attention,
            input,
            &mut segments,
        );
        backend.project_add(attended, &block.attention.output, residual);
        ffn_layer.add_to(backend, &block.feed_forward, residual);
        backend.normalize(
            residual,
            block.output_norm.as_ref().unwrap_or(&target.weights.output_norm),
            normed,
        );
        backend.request_read(normed);
        for (row, query) in behind.into_iter().enumerate() {
            query
                .sequence
                .draft_positions
                .push(DraftPosition { hidden: backend.read(normed, row).to_vec(), logits: Vec::new() });
        }
        true
    }
}

/// Appends the hidden state that precedes the sequence's next token, or zeros if there is none.
fn append_carried(sequence: &Sequence, width: usize, out: &mut Vec<f32>) {
    match &sequence.carry {
        MtpCarry::Hidden(hidden) => out.extend_from_slice(hidden),
        MtpCarry::Nothing | MtpCarry::NextRow => out.resize(out.len() + width, 0.0),
    }
}
