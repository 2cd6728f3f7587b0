//! Answering one request after another.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use shohin_text::TextStream;

use crate::{
    Finish, GeneratedToken, Language, LogProbabilities, Model, Request, Result, Sampler, Sequence, Span,
    Summary, Token,
};

/// A model and the tokens it last saw. A chat's next prompt starts with most of them.
pub struct Generator {
    model: Box<dyn Model>,
    sequence: Sequence,
    /// The prompt and the answer so far. The sequence has accepted some prefix of them.
    tokens: Vec<Token>,
}

impl Generator {
    pub fn new(model: Box<dyn Model>) -> Self {
        Self { model, sequence: Sequence::default(), tokens: Vec::new() }
    }

    /// `request` must have been checked. `cancelled` is looked at between steps.
    pub fn generate(
        &mut self,
        mut request: Request,
        language: &Language,
        cancelled: &AtomicBool,
        mut emit: impl FnMut(GeneratedToken),
    ) -> Result<Summary> {
        let start = Instant::now();
        let prompt_len = request.prompt.len();
        let reused_tokens = self.restart_with(request.prompt, request.reuse_prefix);
        if request.ignore_end {
            request
                .sampling
                .logit_bias
                .extend(language.end_tokens().iter().map(|&end| (end, f32::NEG_INFINITY)));
        }
        let (mut sampler, mut stream) = (Sampler::new(request.sampling), TextStream::new(request.stop));

        let mut first_token_at = None;
        let finish = loop {
            if cancelled.load(Ordering::Relaxed) {
                break Finish::Cancelled;
            }
            if !self.step()? {
                continue;
            }
            if request.max_tokens == Some(0) {
                break Finish::Length;
            }
            let logits = self.model.logits(0);
            let id = sampler.sample(logits, &self.tokens);
            let log_probabilities =
                request.log_probabilities.map(|count| LogProbabilities::new(logits, id, count));
            self.tokens.push(id);
            first_token_at.get_or_insert_with(Instant::now);

            let is_end = language.end_tokens().contains(&id);
            let mut text = if is_end { String::new() } else { stream.push(language.bytes(id)) };
            let finish = match stream.stop() {
                Some(stop) => Some(Finish::Stop(stop.to_owned())),
                None if is_end => Some(Finish::End),
                None if request.max_tokens == Some(self.tokens.len() - prompt_len) => Some(Finish::Length),
                None => (self.tokens.len() >= self.model.info().context).then_some(Finish::ContextFull),
            };
            if finish.is_some() {
                text += &stream.flush();
            }
            emit(GeneratedToken { id, text, log_probabilities });
            if let Some(finish) = finish {
                break finish;
            }
        };
        Ok(Summary {
            finish,
            seed: sampler.seed(),
            reused_tokens,
            read_tokens: self.sequence.len().min(prompt_len) - reused_tokens,
            prompt_time: first_token_at.unwrap_or_else(Instant::now) - start,
            generated_tokens: self.tokens.len() - prompt_len,
            generation_time: first_token_at.map_or(Duration::ZERO, |first| first.elapsed()),
        })
    }

    /// Returns how many tokens of `prompt` are in place already. The last never is: its logits are needed.
    fn restart_with(&mut self, prompt: Vec<Token>, reuse: bool) -> usize {
        let common =
            self.tokens.iter().zip(&prompt[..prompt.len() - 1]).take_while(|(old, new)| reuse && old == new);
        self.model.truncate(&mut self.sequence, common.count());
        self.tokens = prompt;
        self.sequence.len()
    }

    /// Runs as many of the outstanding tokens as a step holds, and says whether that was all of them.
    fn step(&mut self) -> Result<bool> {
        let outstanding = &self.tokens[self.sequence.len()..];
        let tokens = &outstanding[..outstanding.len().min(self.model.info().step_rows)];
        let caught_up = tokens.len() == outstanding.len();
        self.model.run(&mut [Span { sequence: &mut self.sequence, tokens, logits: caught_up.into() }])?;
        self.model.accept(&mut self.sequence, tokens.len());
        Ok(caught_up)
    }
}
