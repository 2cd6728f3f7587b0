//! The forward pass. Prefill, decoding and verification are all this one, with more or fewer rows.

use shohin_backend::{Backend, Candidate, Limits, Run, Sight};

use super::attached::{Attached, Trunk};
use super::layers::{Attender, Expander, Recurrer, project_head};
use super::rope::Angles;
use super::sequence::Pending;
use super::taps::Taps;
use super::weights::{Mixer, Weights};
use super::{Ask, Model, ModelInfo, Scores, Sequence, Span, has_overflowed};
use crate::{Error, Result, Token};

/// As a tap: what the output head multiplies.
const FINAL_STATE: usize = usize::MAX;

/// How much of a block's work something will read.
#[derive(Clone, Copy, PartialEq)]
enum Needed {
    /// Only its keys and values, or its recurrent state.
    Memory,
    /// Its feed-forward can wait until those rows are picked out.
    SomeRows,
    AllRows,
}

pub struct Transformer<B: Backend> {
    info: ModelInfo,
    backend: B,
    weights: Weights<B::Matrix, B::Buffer>,
    drafter: Option<Attached<B>>,
    recorded: Option<Taps<B>>,
    attender: Attender<B>,
    recurrer: Option<Recurrer<B>>,
    expander: Expander<B>,
    residual: B::Buffer,
    selected: B::Buffer,
    logits: B::Buffer,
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
        let (config, rows) = (&info.config, info.step_rows);
        let taps = |blocks: Vec<usize>| {
            Taps::new(&mut backend, [blocks, vec![FINAL_STATE]].concat(), config.width, rows)
        };
        let transformer = Self {
            recorded: recorded.map(taps).transpose()?,
            attender: Attender::new(&mut backend, config, config.attention, angles, rows)?,
            recurrer: config.recurrence.map(|shape| Recurrer::new(&mut backend, shape, rows)).transpose()?,
            expander: Expander::new(&mut backend, config, rows)?,
            residual: backend.new_buffer(rows, config.width)?,
            selected: backend.new_buffer(rows, config.width)?,
            logits: backend.new_buffer(rows, config.vocabulary)?,
            info,
            backend,
            weights,
            drafter,
        };
        transformer.backend.finish()?;
        Ok(transformer)
    }

    /// Gives each span its rows, and returns all their tokens. If this fails, no sequence has changed.
    fn lay_out(&mut self, spans: &mut [Span<'_>]) -> Result<Vec<Token>> {
        for Span { sequence, tokens, logits, .. } in &mut *spans {
            assert!(*logits <= tokens.len());
            assert!(
                sequence.pending.as_ref().is_none_or(|pending| pending.tentative),
                "a span was not accepted"
            );
            self.info.check_tokens(tokens, sequence.accepted + tokens.len())?;
            self.reserve(sequence, tokens.len())?;
        }
        let mut all = Vec::new();
        for Span { sequence, tokens, tentative, .. } in spans {
            sequence.pending =
                Some(Pending { rows: all.len()..all.len() + tokens.len(), tentative: *tentative });
            sequence.sketch.clear();
            all.extend_from_slice(tokens);
        }
        assert!(all.len() <= self.info.step_rows);
        Ok(all)
    }

    /// Leaves the last block's output in `residual`, or stops short where no more of it is `needed`.
    fn run_blocks(&mut self, spans: &mut [Span<'_>], tokens: &[Token], needed: Needed) {
        let Self { backend, weights, drafter, recorded, attender, recurrer, expander, residual, .. } = self;
        let mut tap = |backend: &mut B, block: usize, input: &B::Buffer| {
            drafter.iter_mut().for_each(|drafter| drafter.tap(backend, block, input, tokens.len()));
            recorded.iter_mut().for_each(|taps| taps.offer(backend, block, input, tokens.len()));
        };
        let (mut segments, runs): (Vec<_>, Vec<_>) =
            spans.iter_mut().map(|span| span.sequence.lend()).unzip();
        let mut runs: Vec<_> = runs.into_iter().flatten().collect();
        attender.place(backend, &segments);
        backend.embed(&weights.embedding, tokens, residual);

        let mut attention_layers = 0;
        for (index, block) in weights.blocks.iter().enumerate() {
            tap(backend, index, residual);
            let needed = if index + 1 == weights.blocks.len() { needed } else { Needed::AllRows };
            let (mixed, output) = match &block.mixer {
                Mixer::Attention(weights) if needed == Needed::Memory => {
                    let input = weights.norm.of(residual);
                    return attender.remember(backend, attention_layers, weights, input, &mut segments);
                }
                Mixer::Attention(weights) => {
                    let layer = (attention_layers, Sight::default());
                    attention_layers += 1;
                    (
                        attender.attend(backend, layer, weights, weights.norm.of(residual), &mut segments),
                        &weights.output,
                    )
                }
                Mixer::DeltaNet(weights) => {
                    let (recurrer, layer) =
                        (recurrer.as_mut().expect("it is a hybrid"), index - attention_layers);
                    (
                        recurrer.recur(backend, layer, weights, weights.norm.of(residual), &mut runs),
                        &weights.output,
                    )
                }
            };
            backend.project_add(mixed, output, residual);
            if needed != Needed::AllRows {
                return;
            }
            expander.add_to(backend, &block.feed_forward, residual);
        }
        tap(backend, weights.blocks.len(), residual);
    }
}

impl<B: Backend> Model for Transformer<B> {
    fn info(&self) -> &ModelInfo {
        &self.info
    }

    fn run_pruned(&mut self, spans: &mut [Span<'_>], groups: Option<&[usize]>) -> Result<()> {
        let tokens = self.lay_out(spans)?;
        let (mut logit_rows, mut end) = (Vec::new(), 0);
        for span in &*spans {
            end += span.tokens.len();
            logit_rows.extend(end - span.logits..end);
        }
        let needed = match logit_rows.len() {
            rows if rows == tokens.len() || self.drafter.is_some() || self.recorded.is_some() => {
                Needed::AllRows
            }
            0 => Needed::Memory,
            _ => Needed::SomeRows,
        };
        self.run_blocks(spans, &tokens, needed);

        let Self { backend, weights, drafter, recorded, expander, residual, selected, logits, .. } = self;
        if let Some(taps) = recorded {
            backend.normalize(residual, &weights.output_norm, selected);
            taps.offer(backend, FINAL_STATE, selected, tokens.len());
            backend.will_read(&mut taps.rows);
        }
        backend.gather(logit_rows.into_iter().map(|row| (&*residual, row)), 0, selected);
        if let (Needed::SomeRows, Some(last)) = (needed, weights.blocks.last()) {
            expander.add_to(backend, &last.feed_forward, selected);
        }
        project_head(backend, weights.output_norm.of(selected), weights.head(), groups, logits);
        backend.rank(logits);
        if let Some(drafter) = drafter {
            drafter.record(Trunk { backend, weights }, residual, spans, &tokens);
        }
        Ok(backend.finish()?)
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
            .best(&self.logits, row)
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
        if tentative && let Some((recurrer, state)) = self.recurrer.as_ref().zip(sequence.state_mut::<B>()) {
            recurrer.replay(
                &mut self.backend,
                self.weights.delta_nets(),
                Run { rows, state, tentative: false },
            );
        }
    }

    fn draft(&mut self, asks: &mut [Ask<'_>], groups: Option<&[usize]>) -> Result<Vec<Option<Scores>>> {
        let Some((drafter, info)) = self.drafter.as_mut().zip(self.info.drafter.as_ref()) else {
            return Ok(asks.iter().map(|_| None).collect());
        };
        for ask in &mut *asks {
            self.info.check_tokens(ask.tokens, 0)?;
            ask.sequence.reserve(&mut self.backend, &self.info, info.reach(ask.tokens.len(), ask.width))?;
        }
        let answers =
            drafter.draft(Trunk { backend: &mut self.backend, weights: &self.weights }, asks, groups);
        self.health().map(|()| answers)
    }

    fn measure_limits(&mut self) -> Limits {
        self.backend.measure_limits(&self.weights.streamed())
    }
}
