//! The answers to one HTTP request, on their way from the engine. Dropping them, as happens when the client
//! goes away, cancels them.

use std::sync::Arc;

use axum::http::StatusCode;
use shohin_engine::{Error, Event, Finish, GeneratedToken, LogProbabilities, Request, Summary, Ticket};
use shohin_text::{AnswerParser, Call, Part, Start, THINK_OPEN, Tool};
use tokio::sync::{mpsc, watch};

use crate::blocks::{Blocks, Change};
use crate::error::{ApiError, Result};
use crate::state::Served;

/// Requests that have been checked, and how to read their answers.
pub struct Job {
    requests: Vec<Request>,
    start: Start,
    tools: Arc<[Tool]>,
    /// What goes before each answer's own text.
    opening: String,
}

impl Job {
    /// With so many `choices` for each of the `requests`.
    pub fn new(
        requests: impl IntoIterator<Item = Request>,
        choices: usize,
        start: Start,
        tools: Arc<[Tool]>,
    ) -> Self {
        let each = |request: Request| (0..choices).map(move |choice| Request { choice, ..request.clone() });
        Self { requests: requests.into_iter().flat_map(each).collect(), start, tools, opening: String::new() }
    }

    /// Has reasoning stay in the content, with both its tags.
    pub fn leave_reasoning(&mut self) {
        if std::mem::replace(&mut self.start, Start::InAnswer) == Start::InReasoning {
            self.opening = format!("{THINK_OPEN}\n");
        }
    }

    /// For requests that neither the client nor the server has limited.
    pub fn limit_by_default(&mut self, tokens: usize) {
        self.requests.iter_mut().for_each(|request| _ = request.max_tokens.get_or_insert(tokens));
    }
}

/// One answer, as far as it has come.
pub struct Choice {
    pub index: usize,
    /// Whether it is the first for its prompt.
    pub is_first: bool,
    pub prompt_tokens: usize,
    pub prompt_scores: Vec<LogProbabilities>,
    pub tokens: Vec<GeneratedToken>,
    pub blocks: Blocks,
    pub reasoning_tokens: usize,
    /// From when it starts.
    pub summary: Option<Summary>,
    pub is_done: bool,
    /// For each piece of a block: that block's number, and the tokens that had come by then.
    pieces: Vec<(usize, usize)>,
    parser: AnswerParser,
    opening: String,
}

impl Choice {
    /// Once it has been the subject of an update.
    pub fn summary(&self) -> &Summary {
        self.summary.as_ref().expect("progress is the first event")
    }

    pub fn was_cut(&self) -> bool {
        !matches!(self.summary().finish, Finish::End | Finish::Stop(_))
    }

    pub fn content(&self) -> String {
        self.blocks
            .all
            .iter()
            .filter_map(|part| if let Part::Content(text) = part { Some(text.as_str()) } else { None })
            .collect()
    }

    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.blocks.all.iter().filter_map(|part| if let Part::Call(call) = part { Some(call) } else { None })
    }

    /// The token that came last, as a list.
    pub fn last_token(&self) -> &[GeneratedToken] {
        &self.tokens[self.tokens.len().saturating_sub(1)..]
    }

    /// The tokens that made a block, or only its last piece. Tags count with what follows them.
    pub fn tokens_of(&self, block: usize, only_last: bool) -> &[GeneratedToken] {
        let end = self.pieces.partition_point(|piece| piece.0 <= block);
        let start = if only_last {
            end.saturating_sub(1)
        } else {
            self.pieces.partition_point(|piece| piece.0 < block)
        };
        let [start, end] =
            [start, end].map(|count| count.checked_sub(1).map_or(0, |last| self.pieces[last].1));
        &self.tokens[start..end]
    }

    fn add(&mut self, parts: Vec<Part>, changes: &mut Vec<Change>) {
        for part in parts {
            self.blocks.push(part, changes);
            self.pieces.push((self.blocks.all.len() - 1, self.tokens.len()));
        }
    }

    fn take(&mut self, event: Event) -> Result<Option<Update>> {
        let mut changes = Vec::new();
        Ok(Some(match event {
            Event::Failed(error) => return Err(error.into()),
            Event::States(_) => return Ok(None),
            Event::PromptScores(scores) => {
                self.prompt_scores.push(scores);
                return Ok(None);
            }
            Event::Progress(summary) => {
                self.summary = Some(summary);
                Update::Progress
            }
            Event::Token(token) => {
                self.reasoning_tokens += usize::from(self.parser.is_reasoning());
                let parts = self.parser.push(&(std::mem::take(&mut self.opening) + &token.text));
                self.tokens.push(token);
                self.add(parts, &mut changes);
                Update::Token(changes)
            }
            Event::Done(summary) => {
                (self.summary, self.is_done) = (Some(summary), true);
                let parts = self.parser.finish(self.was_cut());
                self.add(parts, &mut changes);
                self.blocks.close(&mut changes);
                Update::Done(changes)
            }
        }))
    }
}

/// What has just happened to a choice.
pub enum Update {
    Progress,
    Token(Vec<Change>),
    Done(Vec<Change>),
}

pub struct Generation {
    pub choices: Vec<Choice>,
    unfinished: usize,
    /// Unbounded, so that a slow reader never holds the engine up. The context bounds it.
    events: mpsc::UnboundedReceiver<(usize, Event)>,
    ending: watch::Receiver<bool>,
    _tickets: Vec<Ticket>,
}

impl Generation {
    pub fn start(served: &Served, Job { requests, start, tools, opening }: Job) -> Result<Self> {
        let places = served.engine().capacity().parallel.saturating_add(served.engine().capacity().queue);
        if requests.len() > places {
            return Err(ApiError::invalid(format!(
                "n: {} answers are more than the {places} that can run and wait",
                requests.len()
            )));
        }
        let ((sender, events), mut choices, mut tickets) =
            (mpsc::unbounded_channel(), Vec::new(), Vec::new());
        for (index, request) in requests.into_iter().enumerate() {
            choices.push(Choice {
                index,
                is_first: request.choice == 0,
                prompt_tokens: request.prompt.len(),
                prompt_scores: Vec::new(),
                tokens: Vec::new(),
                blocks: Blocks::default(),
                reasoning_tokens: 0,
                summary: None,
                is_done: false,
                pieces: Vec::new(),
                parser: AnswerParser::new(start, tools.clone()),
                opening: opening.clone(),
            });
            let (sender, mut watch) = (sender.clone(), served.monitor.watch(&request));
            let ticket = served.engine().submit(request, move |event| {
                watch.note(&event);
                // Nobody listens to a cancelled request.
                let _ = sender.send((index, event));
            });
            tickets.push(ticket.map_err(|error| match error {
                Error::MemoryExceeded { tokens, .. } => {
                    ApiError::invalid(error).overflowing(tokens, served.engine().window())
                }
                other => other.into(),
            })?);
        }
        Ok(Self {
            unfinished: choices.len(),
            choices,
            events,
            ending: served.ending.clone(),
            _tickets: tickets,
        })
    }

    /// The next update and the index of its choice, until all are done. Nothing is lost if the wait is given up.
    pub async fn next(&mut self) -> Result<Option<(usize, Update)>> {
        while self.unfinished > 0 {
            let (index, event) = tokio::select! {
                biased;
                _ = self.ending.wait_for(|ending| *ending) => {
                    return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the server is shutting down"));
                }
                event = self.events.recv() => event.ok_or(Error::Stopped)?,
            };
            if let Some(update) = self.choices[index].take(event)? {
                self.unfinished -= usize::from(matches!(update, Update::Done(_)));
                return Ok(Some((index, update)));
            }
        }
        Ok(None)
    }
}
