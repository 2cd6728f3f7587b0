//! An answer as it is written.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::time::Duration;

use shohin_chat::Block;
use shohin_runtime::AnswerStream;

use crate::{Message, Model, Result, Summary, ToolCall, request_error};

/// An answer as it is written. Iterating gives the pieces of its text, each as soon as it is certain. Its reasoning and its
/// calls come apart from that, by [`events`](Self::events) or [`message`](Self::message). Dropping it stops the answer.
///
/// ```
/// # let path = shohin_testkit::TinyModel::narrow().gguf().temporary();
/// # let mut options = shohin::Options::default();
/// # options.device = shohin::Device::Cpu;
/// # let model = shohin::Model::load(&path, &options)?;
/// let mut settings = model.settings();
/// settings.max_tokens = Some(8);
/// let mut reply = model.complete("Once upon a", &settings)?;
/// for piece in &mut reply {
///     print!("{}", piece?);
/// }
/// let summary = reply.summary().expect("the answer has ended");
/// assert!(summary.generated_tokens <= 8);
/// # Ok::<(), shohin::Error>(())
/// ```
pub struct Reply<'model> {
    stream: AnswerStream,
    /// Pieces that have come and have not been given out yet.
    pending: VecDeque<Block>,
    model: PhantomData<&'model Model>,
}

/// A piece of an answer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// More of what the model thinks before it answers.
    Reasoning(String),
    /// More of the answer's text.
    Text(String),
    /// A whole call of one of the [tools](crate::Settings::tools).
    Call(ToolCall),
}

impl Reply<'_> {
    pub(crate) fn new(stream: AnswerStream) -> Self {
        Self { stream, pending: VecDeque::new(), model: PhantomData }
    }

    /// The rest of the answer, with its reasoning and its calls.
    pub fn events(&mut self) -> impl Iterator<Item = Result<Event>> {
        std::iter::from_fn(|| self.next_event())
    }

    /// Waits for the end, and gives the whole answer as the chat's next message: its text, reasoning and calls.
    pub fn message(&mut self) -> Result<Message> {
        self.events().try_for_each(|event| event.map(drop))?;
        Ok(self.stream.answer.message())
    }

    /// Why the answer ended, how many tokens it took and how fast it came, once the last piece has been taken.
    pub fn summary(&self) -> Option<&Summary> {
        let answer = &self.stream.answer;
        answer.summary.as_ref().filter(|_| answer.is_done)
    }

    /// How many of the tokens so far were reasoning.
    pub fn reasoning_tokens(&self) -> usize {
        self.stream.answer.reasoning_tokens
    }

    fn next_event(&mut self) -> Option<Result<Event>> {
        while self.pending.is_empty() {
            match self.stream.next_parts(Duration::MAX)? {
                Ok(parts) => self.pending.extend(parts),
                Err(error) => return Some(Err(request_error(error))),
            }
        }
        Some(Ok(match self.pending.pop_front()? {
            Block::Reasoning(text) => Event::Reasoning(text),
            Block::Content(text) => Event::Text(text),
            Block::Call(block) => Event::Call(block.call),
        }))
    }
}

impl Iterator for Reply<'_> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Result<String>> {
        self.events().find_map(|event| match event {
            Ok(Event::Text(text)) => Some(Ok(text)),
            Ok(Event::Reasoning(_) | Event::Call(_)) => None,
            Err(error) => Some(Err(error)),
        })
    }
}
