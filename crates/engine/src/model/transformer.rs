//! The forward pass. Prefill, decoding and verification are all this one, with more or fewer rows.

use shohin_backend::{AttentionMask, Backend, Candidate, Limits, RecurrentSegment, TimedOperation};

use super::attached::{Attached, Target};
use super::batch::{Batch, insert_images};
use super::layers::{AttentionLayer, DeltaNetLayer, FeedForwardLayer, project_head};
use super::rope::Angles;
use super::sequence::Pending;
use super::taps::Taps;
use super::weights::{Mixer, Weights};
use super::{DraftQuery, DraftScores, Model, ModelInfo, Sequence, Span, has_overflowed};
use crate::{Error, Result};

/// The tap index that stands for the input of the output head.
const FINAL_STATE: usize = usize::MAX;

/// How much of a block's output is used. The last block can skip the rest.
#[derive(Clone, Copy, PartialEq)]
enum Needed {
    /// Only its keys and values, or its recurrent state.
    KvOnly,
    /// Only the rows that need logits, so the feed-forward waits until those are gathered.
    SomeRows,
    AllRows,
}

pub struct Transformer<B: Backend> {
    info: ModelInfo,
    backend: B,
    weights: Weights<B::Matrix, B::Buffer>,
    drafter: Option<Attached<B>>,
    recorded: Option<Taps<B>>,
    attention_layer: AttentionLayer<B>,
    delta_net_layer: Option<DeltaNetLayer<B>>,
    ffn_layer: FeedForwardLayer<B>,
    residual: B::Buffer,
    selected: B::Buffer,
    logits: B::Buffer,
    /// The rows that `logits` has room for.
    logit_rows: usize,
}

impl<B: Backend> Transformer<B> {
    pub fn new(
        mut backend: B,
        info: ModelInfo,
        weights: Weights<B::Matrix, B::Buffer>,
        angles: Angles,
        drafter: Option<Attached<B>>,
        recorded: Option<Vec<usize>>,
    ) -> Result<Self> {
        let config = &info.config;
        let rows = info.step_rows;
        let taps = |blocks: Vec<usize>| {
            Taps::new(&mut backend, [blocks, vec![FINAL_STATE]].concat(), config.width, rows)
        };
        let transformer = Self {
            recorded: recorded.map(taps).transpose()?,
            attention_layer: AttentionLayer::new(&mut backend, config, config.attention, angles, rows)?,
            delta_net_layer: config
                .recurrence
                .map(|shape| DeltaNetLayer::new(&mut backend, shape, rows, info.logit_rows))
                .transpose()?,
            ffn_layer: FeedForwardLayer::new(&mut backend, config, rows)?,
            residual: backend.new_buffer(rows, config.width)?,
            selected: backend.new_buffer(rows, config.width)?,
            logits: backend.new_buffer(info.logit_rows, config.vocabulary)?,
            logit_rows: info.logit_rows,
            info,
            backend,
            weights,
            drafter,
        };
        transformer.backend.synchronize()?;
        Ok(transformer)
    }

    /// Reserves KV for the spans and joins them into one batch. If this fails, no sequence has changed.
    fn build_batch(&mut self, spans: &mut [Span<'_>]) -> Result<Batch> {
        for Span { sequence, tokens, logits, .. } in &mut *spans {
            assert!(*logits <= tokens.len());
            assert!(
                sequence.pending.as_ref().is_none_or(|pending| pending.tentative),
                "a span was not accepted"
            );
            self.info.check_tokens(tokens, sequence.accepted + tokens.len())?;
            self.reserve(sequence, tokens.len())?;
        }
        self.reserve_buffers(spans)?;
        let mut batch = Batch::default();
        for Span { sequence, tokens, tentative, .. } in spans {
            sequence.pending = Some(Pending { rows: batch.push(sequence, 0, tokens), tentative: *tentative });
            sequence.draft_positions.clear();
        }
        assert!(batch.tokens.len() <= self.info.step_rows);
        Ok(batch)
    }

    /// Grows the buffers that are made for [few rows](ModelInfo::logit_rows), if this step has more.
    fn reserve_buffers(&mut self, spans: &[Span<'_>]) -> Result<()> {
        let logit_rows: usize = spans.iter().map(|span| span.logits).sum();
        if logit_rows > self.logit_rows {
            self.logits = self.backend.new_buffer(logit_rows, self.info.config.vocabulary)?;
            self.logit_rows = logit_rows;
        }
        match &mut self.delta_net_layer {
            Some(layer) if spans.iter().any(|span| span.tentative) => {
                layer.reserve_tentative(&mut self.backend, spans.iter().map(|span| span.tokens.len()).sum())
            }
            _ => Ok(()),
        }
    }

    /// Leaves the last block's output in `residual`, or stops short where no more of it is `needed`.
    fn run_blocks(&mut self, spans: &mut [Span<'_>], batch: &Batch, needed: Needed) {
        let Batch { tokens, positions } = batch;
        let Self {
            info,
            backend,
            weights,
            drafter,
            recorded,
            attention_layer,
            delta_net_layer,
            ffn_layer,
            residual,
            selected,
            ..
        } = self;
        let mut tap = |backend: &mut B, block: usize, input: &B::Buffer| {
            if let Some(drafter) = drafter {
                drafter.tap(backend, block, input, tokens.len());
            }
            if let Some(taps) = recorded {
                taps.capture(backend, block, input, tokens.len());
            }
        };
        attention_layer.set_positions(backend, positions);
        backend.embed(&weights.embedding, tokens, residual);
        insert_images(backend, spans, selected, residual);
        let (mut segments, recurrent_segments): (Vec<_>, Vec<_>) =
            spans.iter_mut().map(|span| span.sequence.segment()).unzip();
        let mut recurrent_segments: Vec<_> = recurrent_segments.into_iter().flatten().collect();

        let mut attention_index = 0;
        for (index, block) in weights.blocks.iter().enumerate() {
            info.heartbeat.beat();
            tap(backend, index, residual);
            let needed = if index + 1 == weights.blocks.len() { needed } else { Needed::AllRows };
            let (mixed, output) = match &block.mixer {
                Mixer::Attention(weights) if needed == Needed::KvOnly => {
                    let input = weights.norm.of(residual);
                    return attention_layer.store_kv(backend, attention_index, weights, input, &mut segments);
                }
                Mixer::Attention(weights) => {
                    let layer = (attention_index, AttentionMask::default());
                    attention_index += 1;
                    (
                        attention_layer.forward(
                            backend,
                            layer,
                            weights,
                            weights.norm.of(residual),
                            &mut segments,
                        ),
                        &weights.output,
                    )
                }
                Mixer::DeltaNet(weights) => {
                    let delta_net_layer = delta_net_layer.as_mut().expect("it is a hybrid");
                    let layer = index - attention_index;
                    (
                        delta_net_layer.forward(
                            backend,
                            layer,
                            weights,
                            weights.norm.of(residual),
                            &mut recurrent_segments,
                        ),
                        &weights.output,
                    )
                }
            };
            backend.project_add(mixed, output, residual);
            if needed != Needed::AllRows {
                return;
            }
            ffn_layer.add_to(backend, &block.feed_forward, residual);
        }
        tap(backend, weights.blocks.len(), residual);
    }
}

impl<B: Backend> Model for Transformer<B> {
    fn info(&self) -> &ModelInfo {
        &self.info
    }

    fn run_pruned(&mut self, spans: &mut [Span<'_>], groups: Option<&[usize]>) -> Result<()> {
        let batch = self.build_batch(spans)?;
        let mut logit_rows = Vec::new();
        let mut end = 0;
        for span in &*spans {
            end += span.tokens.len();
            logit_rows.extend(end - span.logits..end);
        }
        let needed = match logit_rows.len() {
            rows if rows == batch.tokens.len() || self.drafter.is_some() || self.recorded.is_some() => {
                Needed::AllRows
            }
            0 => Needed::KvOnly,
            _ => Needed::SomeRows,
        };
        self.run_blocks(spans, &batch, needed);

        let Self { backend, weights, drafter, recorded, ffn_layer, residual, selected, logits, .. } = self;
        if let Some(taps) = recorded {
            backend.normalize(residual, &weights.output_norm, selected);
            taps.capture(backend, FINAL_STATE, selected, batch.tokens.len());
            backend.request_read(&mut taps.rows);
        }
        backend.gather(logit_rows.into_iter().map(|row| (&*residual, row)), 0, selected);
        if let (Needed::SomeRows, Some(last)) = (needed, weights.blocks.last()) {
            ffn_layer.add_to(backend, &last.feed_forward, selected);
        }
        project_head(backend, weights.output_norm.of(selected), weights.head(), groups, logits);
        backend.select_top_logits(logits);
        if let Some(drafter) = drafter {
            drafter.record(Target { backend, weights }, residual, spans, &batch);
        }
        Ok(backend.synchronize()?)
    }

    fn reserve(&mut self, sequence: &mut Sequence, count: usize) -> Result<()> {
        Ok(sequence.reserve(&mut self.backend, &self.info, count)?)
    }

    fn logits(&self, row: usize) -> Result<&[f32]> {
        let logits = self.backend.read(&self.logits, row);
        self.health()?;
        // The first logit is never pruned.
        if logits[0].is_finite() && !has_overflowed(logits) { Ok(logits) } else { Err(Error::NotFinite) }
    }

    fn best_logits(&self, row: usize) -> Option<&[Candidate]> {
        self.backend
            .top_logits(&self.logits, row)
            .filter(|best| best.iter().all(|candidate| candidate.logit.is_finite()))
    }

    fn states(&self, sequence: &Sequence, offset: usize) -> &[f32] {
        let row = sequence.pending.as_ref().expect("it was run").rows.start + offset;
        self.recorded.as_ref().map_or(&[], |taps| self.backend.read(&taps.rows, row))
    }

    fn health(&self) -> Result<()> {
        Ok(self.backend.health()?)
    }

    fn accept(&mut self, sequence: &mut Sequence, count: usize) {
        let Pending { rows, tentative } = sequence.pending.take().expect("nothing was run");
        assert!(
            count == rows.len() || tentative && count < rows.len(),
            "cannot accept {count} of {} tokens",
            rows.len()
        );
        sequence.advance(count);
        if count == 0 {
            return;
        }
        let rows = rows.start..rows.start + count;
        if let Some(drafter) = &self.drafter {
            drafter.accept(&self.backend, sequence, rows.end - 1);
        }
        if tentative
            && let Some((delta_net_layer, state)) =
                self.delta_net_layer.as_ref().zip(sequence.state_mut::<B>())
        {
            delta_net_layer.replay(
                &mut self.backend,
                self.weights.delta_nets(),
                RecurrentSegment { rows, state, tentative: false },
            );
        }
    }

    fn draft(
        &mut self,
        queries: &mut [DraftQuery<'_>],
        groups: Option<&[usize]>,
    ) -> Result<Vec<Option<DraftScores>>> {
        let Some((drafter, info)) = self.drafter.as_mut().zip(self.info.drafter.as_ref()) else {
            return Ok(queries.iter().map(|_| None).collect());
        };
        for query in &mut *queries {
            self.info.check_tokens(query.tokens, 0)?;
            query.sequence.reserve(
                &mut self.backend,
                &self.info,
                info.kv_rows(query.tokens.len(), query.width),
            )?;
        }
        let answers =
            drafter.draft(Target { backend: &mut self.backend, weights: &self.weights }, queries, groups);
        self.health().map(|()| answers)
    }

    fn measure_limits(&mut self) -> Limits {
        self.backend.measure_limits(&self.weights.streamed())
    }

    fn start_profile(&mut self, threads: usize) {
        self.backend.start_profile(threads);
    }

    fn take_profile(&mut self) -> Vec<TimedOperation> {
        self.backend.take_profile()
    }
}
