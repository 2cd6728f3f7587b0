//! Turns rows of logits into an answer's tokens and text, and decides when the answer ends.

use std::time::Duration;

use shohin_text::{Guide, TextStream};

use super::line_cutter::LineCutter;
use crate::guide_runner::{Constraint, GuideRunner};
use crate::{
    Clock, Finish, GeneratedToken, Generation, LogProbabilities, Model, Result, Sampler, Token, Vocabulary,
};

/// The most tokens that the context and the memory leave for an answer.
pub struct TokenLimit {
    pub tokens: usize,
    /// The reason to give if the answer uses them all.
    pub when_full: Finish,
}

/// The state of a request that generates tokens.
pub struct Generator {
    pub sampler: Sampler,
    /// Moved into `guide_runner` when the request first runs.
    guide: Option<Guide>,
    pub guide_runner: Option<GuideRunner>,
    stream: TextStream,
    line_cutter: Option<LineCutter>,
    end_tokens: Vec<Token>,
    /// How many of the likeliest tokens to report with each one, if log-probabilities are wanted.
    top_tokens: Option<usize>,
    /// The most tokens that may still come.
    pub remaining: usize,
    /// The reason to give when `remaining` reaches 0.
    pub at_limit: Finish,
}

impl Generator {
    pub fn new(generation: Generation, limit: TokenLimit, vocabulary: &Vocabulary, clock: &Clock) -> Self {
        let end_tokens = [vocabulary.end_tokens(), &generation.extra_end_tokens].concat();
        let mut sampling = generation.sampling;
        if generation.ignore_end {
            sampling.logit_bias.extend(end_tokens.iter().map(|&end| (end, f32::NEG_INFINITY)));
        }
        let (remaining, at_limit) = match generation.max_tokens {
            Some(tokens) if tokens <= limit.tokens => (tokens, Finish::Length),
            _ => (limit.tokens, limit.when_full),
        };
        Self {
            sampler: Sampler::new(sampling).with_vocabulary(vocabulary).for_choice(generation.choice),
            guide: generation.guide,
            guide_runner: None,
            stream: TextStream::new(generation.stop),
            line_cutter: LineCutter::new(generation.line_limits, clock),
            end_tokens,
            top_tokens: generation.log_probabilities,
            remaining,
            at_limit,
        }
    }

    /// See [`GuideRunner::start`].
    pub fn start_guide(&mut self, timeout: Option<Duration>) -> Result<()> {
        if let Some(guide) = self.guide.take() {
            self.guide_runner = Some(GuideRunner::start(guide, timeout)?);
        }
        Ok(())
    }

    /// Samples the token after `context` from logits row `row`, and returns it with the reason if it ends the answer.
    /// `draft_token` is the draft's token for that position.
    pub fn next_token(
        &mut self,
        model: &dyn Model,
        row: usize,
        context: &[Token],
        draft_token: Option<Token>,
        vocabulary: &Vocabulary,
    ) -> Result<(GeneratedToken, Option<Finish>)> {
        let (allowed, may_stop) =
            match self.guide_runner.as_mut().map(GuideRunner::take_constraint).transpose()? {
                Some(Constraint { allowed, may_stop, .. }) => (allowed, may_stop),
                None => (None, true),
            };
        // The device has picked out the best few logits, which are enough unless there is a mask or all are to be reported.
        let best = model.best_logits(row).filter(|_| allowed.is_none() && self.top_tokens.is_none());
        let (id, log_probabilities) = match best.and_then(|best| self.sampler.sample_from_best(best, context))
        {
            Some(id) => (id, None),
            None => {
                let logits = model.logits(row)?;
                let id = self.sampler.sample_among(logits, context, allowed.as_ref());
                (id, self.top_tokens.map(|count| LogProbabilities::new(logits, id, count)))
            }
        };
        self.remaining -= 1;

        let is_end = self.end_tokens.contains(&id);
        let mut text = if is_end { String::new() } else { self.stream.push(vocabulary.bytes(id), may_stop) };
        let mut finish = match self.stream.stop() {
            Some(stop) => Some(Finish::Stop(stop.to_owned())),
            None if is_end => Some(Finish::End),
            None => (self.remaining == 0).then(|| self.at_limit.clone()),
        };
        if finish.is_some() {
            text += &self.stream.flush();
        }
        if let Some(end) = self.line_cutter.as_mut().and_then(|cutter| cutter.find_end(&text)) {
            text.truncate(end);
            finish = Some(Finish::Length);
        }
        if let (None, Some(guide_runner)) = (&finish, &mut self.guide_runner) {
            guide_runner.advance(id);
        }
        Ok((GeneratedToken { id, text, drafted: draft_token == Some(id), log_probabilities }, finish))
    }
}
