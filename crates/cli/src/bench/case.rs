//! Timing a model.

use std::time::Instant;

use anyhow::{Result, ensure};
use shohin_backend::PAGE_TOKENS;
use shohin_engine::{DraftQuery, Model, ModelInfo, Sequence, Span, Token};

use super::profile::{Machine, Profile, profile};
use crate::statistics::Samples;

/// One test: a prefill of `prompt` tokens, or `steps` decoding steps of `rows` rows, after `depth` tokens of context.
#[derive(Clone, Copy)]
pub struct TestCase {
    pub prompt: usize,
    pub steps: usize,
    pub rows: usize,
    pub depth: usize,
}

/// What was measured, with a sample for each repetition.
#[derive(Default)]
pub struct Timings {
    pub seconds: Samples,
    pub bytes_per_second: Samples,
    pub multiply_adds_per_second: Samples,
    pub profile: Option<Profile>,
}

impl TestCase {
    pub fn tokens(self) -> usize {
        self.prompt + self.steps * self.rows
    }

    /// The length that its sequence may reach.
    pub fn context(self) -> usize {
        self.depth + self.prompt + self.steps + self.rows
    }

    /// The least number of bytes that the test must read: the weights, the KV cache and any recurrent state, once for
    /// a prompt and once for each decoding step.
    pub fn bytes(self, info: &ModelInfo) -> f64 {
        let kv_bytes = (self.depth + self.steps / 2) * info.config.attention.kv_bytes_per_token();
        let drafts = info.drafter.as_ref().map_or(0, |drafter| (self.rows - 1) * drafter.streamed_bytes);
        (info.streamed_bytes + drafts + kv_bytes + info.config.state_bytes()) as f64
            * self.steps.max(1) as f64
    }

    /// The multiply-adds in the weight matrices. A prompt needs the last feed-forward and the output head for its
    /// last token only.
    pub fn multiply_adds(self, info: &ModelInfo) -> f64 {
        let config = &info.config;
        let feed_forward = 3 * config.width * config.ffn_width;
        let head = config.width * config.vocabulary;
        (config.block_weights() - feed_forward) as f64 * self.tokens() as f64
            + (feed_forward + head) as f64 * (self.steps * self.rows).max(1) as f64
    }

    /// Each step accepts only one of its rows, so that all tests see the same context lengths. If the model has a drafter,
    /// that is first asked for each row but the first, and its guesses are ignored.
    pub fn run(
        self,
        model: &mut dyn Model,
        sequence: &mut Sequence,
        tokens: &[Token],
        mut after_step: impl FnMut(&dyn Model) -> Result<()>,
    ) -> Result<()> {
        let has_drafter = model.info().drafter.is_some();
        model.extend(sequence, &tokens[..self.prompt])?;
        for tokens in tokens.windows(self.rows).take(self.steps) {
            for drafted in (1..self.rows).filter(|_| has_drafter) {
                model.draft(
                    &mut [DraftQuery { sequence, tokens: &tokens[..drafted], width: self.rows - 1 }],
                    None,
                )?;
            }
            model.run(&mut [Span {
                sequence,
                tokens,
                logits: self.rows,
                tentative: self.rows > 1,
                image: None,
            }])?;
            after_step(model)?;
            model.accept(sequence, 1);
        }
        Ok(())
    }
}

/// Builds a sequence as long as `tokens`, by repeating a KV page. A real prefill could take hours, and the contents
/// of the cache do not affect speed.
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

/// Times every test. The tests at one depth are interleaved with each other and with the measurement of the limits,
/// so that drift in the machine's speed affects all of them alike. With a `machine` to project for, each is then profiled.
pub fn time_all(
    model: &mut dyn Model,
    cases: &[TestCase],
    repetitions: u32,
    machine: Option<Machine>,
) -> Result<Vec<Timings>> {
    let ModelInfo { context, step_rows, logit_rows, ref config, ref drafter, .. } = *model.info();
    ensure!(
        cases.iter().all(|case| case.rows <= step_rows),
        "a step has at most {step_rows} rows; raise -ub"
    );
    ensure!(
        drafter.is_none() || cases.iter().all(|case| case.rows <= logit_rows),
        "with --mtp a step has at most {logit_rows} rows"
    );
    let tokens: Vec<_> = (1..=context).map(|index| (index * 7919 % config.vocabulary) as Token).collect();

    let mut all = Vec::new();
    for cases in cases.chunk_by(|a, b| a.depth == b.depth) {
        let context = fill(model, &tokens[..cases[0].depth])?;
        // A warm-up.
        model.extend(&mut context.fork(context.len()), &tokens[..1])?;
        let mut timings: Vec<Timings> = cases.iter().map(|_| Timings::default()).collect();
        for _ in 0..repetitions {
            for (case, timings) in cases.iter().zip(&mut timings) {
                let limits = model.measure_limits();
                timings.bytes_per_second.0.push(limits.bytes_per_second);
                timings.multiply_adds_per_second.0.push(limits.multiply_adds_per_second);
                let mut sequence = context.fork(context.len());
                model.reserve(&mut sequence, 1)?;
                let start = Instant::now();
                case.run(model, &mut sequence, &tokens, |_| Ok(()))?;
                timings.seconds.0.push(start.elapsed().as_secs_f64());
            }
        }
        for (&case, mut timings) in cases.iter().zip(timings) {
            let profile =
                machine.map(|machine| profile(model, (case, &timings), (&context, &tokens), machine));
            timings.profile = profile.transpose()?;
            all.push(timings);
        }
    }
    Ok(all)
}
