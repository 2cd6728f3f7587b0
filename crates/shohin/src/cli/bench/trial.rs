//! Timing a model.

use std::time::Instant;

use anyhow::{Result, ensure};
use shohin_backend::PAGE_TOKENS;
use shohin_engine::{Model, ModelInfo, Sequence, Span, Token};

use crate::cli::statistics::Samples;

/// A prompt to read, or some steps to take, after `depth` tokens.
#[derive(Clone, Copy)]
pub struct Trial {
    pub prompt: usize,
    pub steps: usize,
    pub rows: usize,
    pub depth: usize,
}

/// One sample of each for every repetition.
#[derive(Default)]
pub struct Timings {
    pub seconds: Samples,
    pub bytes_per_second: Samples,
    pub multiply_adds_per_second: Samples,
}

impl Trial {
    pub fn tokens(self) -> usize {
        self.prompt + self.steps * self.rows
    }

    /// The least it must read: the weights, the KV cache and any state, once for a prompt and once for each step.
    pub fn bytes(self, info: &ModelInfo) -> f64 {
        let kv_bytes = (self.depth + self.steps / 2) * info.config.attention.kv_bytes_per_token();
        (info.streamed_bytes + kv_bytes + info.config.state_bytes()) as f64 * self.steps.max(1) as f64
    }

    /// Those in the weight matrices. A prompt needs the last feed-forward and the output head for its last token only.
    pub fn multiply_adds(self, info: &ModelInfo) -> f64 {
        let config = &info.config;
        let (feed_forward, head) = (3 * config.width * config.ffn_width, config.width * config.vocabulary);
        (config.block_weights() - feed_forward) as f64 * self.tokens() as f64
            + (feed_forward + head) as f64 * (self.steps * self.rows).max(1) as f64
    }

    /// A step accepts one row however many it runs, so that all trials see the same depths.
    fn run(self, model: &mut dyn Model, sequence: &mut Sequence, tokens: &[Token]) -> Result<()> {
        model.extend(sequence, &tokens[..self.prompt])?;
        for tokens in tokens.windows(self.rows).take(self.steps) {
            model.run(&mut [Span { sequence, tokens, logits: self.rows, tentative: self.rows > 1 }])?;
            model.accept(sequence, 1);
        }
        Ok(())
    }
}

/// A sequence as long as `tokens`. Reading them all could take hours, and their values do not matter to speed.
fn fill(model: &mut dyn Model, tokens: &[Token]) -> Result<Sequence> {
    let mut sequence = Sequence::default();
    if let Some(copies) = (tokens.len() / PAGE_TOKENS).checked_sub(2) {
        model.extend(&mut sequence, &tokens[..2 * PAGE_TOKENS])?;
        sequence.repeat_last_page(model, copies)?;
    }
    let rest = &tokens[sequence.len()..];
    model.extend(&mut sequence, rest)?;
    Ok(sequence)
}

/// The trials at one depth take turns with each other and with the measurement of the limits, so that
/// a machine whose speed drifts treats them alike.
pub fn time_all(model: &mut dyn Model, trials: &[Trial], repetitions: u32) -> Result<Vec<Timings>> {
    let ModelInfo { context, step_rows, ref config, .. } = *model.info();
    let longest = trials
        .iter()
        .map(|trial| trial.depth + trial.prompt + trial.steps + trial.rows - 1)
        .max()
        .unwrap_or(0);
    ensure!(
        longest <= context,
        "the tests need {longest} tokens and the model's context is {context}; make them shorter"
    );
    ensure!(
        trials.iter().all(|trial| trial.rows <= step_rows),
        "a step has at most {step_rows} rows; raise -ub"
    );
    let tokens: Vec<_> = (1..=longest).map(|index| (index * 7919 % config.vocabulary) as Token).collect();

    let mut all = Vec::new();
    for trials in trials.chunk_by(|a, b| a.depth == b.depth) {
        let context = fill(model, &tokens[..trials[0].depth])?;
        // A warm-up.
        model.extend(&mut context.fork(context.len()), &tokens[..1])?;
        let mut timings: Vec<Timings> = trials.iter().map(|_| Timings::default()).collect();
        for _ in 0..repetitions {
            for (trial, timings) in trials.iter().zip(&mut timings) {
                let limits = model.measure_limits();
                timings.bytes_per_second.0.push(limits.bytes_per_second);
                timings.multiply_adds_per_second.0.push(limits.multiply_adds_per_second);
                let mut sequence = context.fork(context.len());
                model.reserve(&mut sequence, 1)?;
                let start = Instant::now();
                trial.run(model, &mut sequence, &tokens)?;
                timings.seconds.0.push(start.elapsed().as_secs_f64());
            }
        }
        all.extend(timings);
    }
    Ok(all)
}
