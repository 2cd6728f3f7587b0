//! An answer as it is written: its text, its figures, and why it ends.

use std::time::Duration;

use shohin_text::TextStream;

use super::intake::Place;
use crate::{
    Clock, Event, Finish, GeneratedToken, Language, LogProbabilities, Request, Result, Summary, Token,
};

/// The most tokens of prompt and answer that a request can have, and what sets that bound.
#[derive(Clone)]
pub struct Window {
    pub tokens: usize,
    pub when_full: Finish,
}

/// How a token came.
pub struct Circumstances {
    pub drafted: bool,
    /// Whether a stop string counts in it.
    pub may_stop: bool,
}

pub struct Answer {
    /// The counts so far. The rest is filled in at the end.
    pub summary: Summary,
    listener: Box<dyn FnMut(Event) + Send>,
    place: Place,
    clock: Clock,
    stream: TextStream,
    top_tokens: Option<usize>,
    /// The most tokens it may have, and what to say if it gets there.
    limit: (usize, Finish),
    started_at: Option<Duration>,
    first_token_at: Option<Duration>,
}

impl Answer {
    pub fn new(
        request: &Request,
        seed: u64,
        window: Window,
        listener: Box<dyn FnMut(Event) + Send>,
        place: Place,
        clock: Clock,
    ) -> Self {
        let room = window.tokens - request.prompt.len();
        let limit = match request.max_tokens {
            Some(tokens) if tokens <= room => (tokens, Finish::Length),
            _ => (room, window.when_full),
        };
        let summary = Summary {
            finish: Finish::Cancelled,
            seed,
            reused_tokens: 0,
            diverged_at: None,
            read_tokens: 0,
            prompt_time: Duration::ZERO,
            generated_tokens: 0,
            generation_time: Duration::ZERO,
            drafted_tokens: 0,
            accepted_tokens: 0,
        };
        let (stream, top_tokens) = (TextStream::new(request.stop.clone()), request.log_probabilities);
        Self {
            summary,
            listener,
            place,
            clock,
            stream,
            top_tokens,
            limit,
            started_at: None,
            first_token_at: None,
        }
    }

    /// Time in the queue does not count.
    pub fn start(&mut self) {
        self.started_at.get_or_insert_with(|| self.clock.now());
    }

    pub fn report_progress(&mut self) {
        let figures = self.figures();
        (self.listener)(Event::Progress(figures));
    }

    /// `logits` are those before the prompt's `token`.
    pub fn report_scores(&mut self, token: Token, logits: &[f32]) {
        (self.listener)(Event::PromptScores(LogProbabilities::new(
            logits,
            token,
            self.top_tokens.unwrap_or(0),
        )));
    }

    pub fn report_states(&mut self, states: &[f32]) {
        (self.listener)(Event::States(states.to_vec()));
    }

    fn figures(&self) -> Summary {
        let now = self.clock.now();
        let first_token_at = self.first_token_at.unwrap_or(now);
        let prompt_time = first_token_at - self.started_at.unwrap_or(now);
        Summary { prompt_time, generation_time: now - first_token_at, ..self.summary.clone() }
    }

    /// The most tokens that may still come.
    pub fn remaining(&self) -> usize {
        self.limit.0 - self.summary.generated_tokens
    }

    pub fn limit_reached(&self) -> Option<Finish> {
        (self.remaining() == 0).then(|| self.limit.1.clone())
    }

    pub fn wants_log_probabilities(&self) -> bool {
        self.top_tokens.is_some()
    }

    /// Sends a token, and says if it was the last. The `logits` that it was chosen from are for its log-probabilities.
    pub fn push(
        &mut self,
        id: Token,
        Circumstances { drafted, may_stop }: Circumstances,
        logits: &[f32],
        language: &Language,
    ) -> Option<Finish> {
        self.summary.generated_tokens += 1;
        self.first_token_at.get_or_insert_with(|| self.clock.now());
        let is_end = language.end_tokens().contains(&id);
        let mut text = if is_end { String::new() } else { self.stream.push(language.bytes(id), may_stop) };
        let finish = match self.stream.stop() {
            Some(stop) => Some(Finish::Stop(stop.to_owned())),
            None if is_end => Some(Finish::End),
            None => self.limit_reached(),
        };
        if finish.is_some() {
            text += &self.stream.flush();
        }
        let log_probabilities = self.top_tokens.map(|count| LogProbabilities::new(logits, id, count));
        (self.listener)(Event::Token(GeneratedToken { id, text, drafted, log_probabilities }));
        finish
    }

    pub fn close(mut self, outcome: Result<Finish>) {
        let figures = self.figures();
        // First, since the listener may ask again at once.
        drop(self.place);
        (self.listener)(
            outcome.map_or_else(Event::Failed, |finish| Event::Done(Summary { finish, ..figures })),
        );
    }
}
