//! An answer, put together from the engine's events.
//!
//! An answer is a list of blocks: runs of reasoning or of content, and calls. Each block starts, grows and ends. Every API's
//! stream is a translation of those three changes.

use serde_json::Map;
use shohin_engine::{Event, Finish, GeneratedToken, LogProbabilities, Summary};
use shohin_text::{AnswerParser, Part, Section, ToolCall, leading_members};

use crate::{Message, Result};

/// What one of the engine's events has done to an [`Answer`].
pub enum Update {
    /// Its [summary](Answer::summary) has new counts.
    Progress,
    /// It has one more token. There may be no changes, since text that could begin a tag is held back.
    Token(Vec<Change>),
    /// It is complete.
    Done(Vec<Change>),
}

impl Update {
    /// The changes to the answer's blocks, in order.
    pub fn changes(&self) -> &[Change] {
        match self {
            Self::Progress => &[],
            Self::Token(changes) | Self::Done(changes) => changes,
        }
    }
}

/// A change to the block at this index of [`Answer::blocks`].
pub enum Change {
    /// The block has begun. Its first text follows as a `Delta`.
    Start(usize),
    /// It has more text. For a call, that is the JSON of its arguments.
    Delta(usize, String),
    /// It is complete.
    End(usize),
}

impl Change {
    /// The index of the block that it changes.
    pub fn block(&self) -> usize {
        let (Self::Start(index) | Self::Delta(index, _) | Self::End(index)) = *self;
        index
    }
}

/// A run of an answer's text, or one of its calls.
#[derive(Clone)]
pub enum Block {
    /// Text from between the think tags.
    Reasoning(String),
    /// Text that is meant for the user.
    Content(String),
    /// A call, as far as it has come.
    Call(CallBlock),
}

/// A call that may be unfinished.
#[derive(Clone)]
pub struct CallBlock {
    /// The call. Until its block ends it has no arguments, and if it was cut off only those that were whole.
    pub call: ToolCall,
    /// The JSON of its arguments, as the model spelled them. It is valid only if the call is complete.
    pub json: String,
    /// Whether the model has ended it.
    pub is_complete: bool,
}

/// One answer, as far as it has come.
#[derive(Clone)]
pub struct Answer {
    /// Its reasoning, content and calls, in order. Neighbouring text of one kind is one block.
    pub blocks: Vec<Block>,
    /// The tokens that it was made from.
    pub tokens: Vec<GeneratedToken>,
    /// How many of them were reasoning.
    pub reasoning_tokens: usize,
    /// The scores of the prompt's tokens from the second on, if they were asked for.
    pub prompt_scores: Vec<LogProbabilities>,
    /// Its counts and times, from when the request starts to run.
    pub summary: Option<Summary>,
    /// Whether the last event has come.
    pub is_done: bool,
    parser: AnswerParser,
    /// Text that goes before the first token's.
    prefix: String,
    is_block_open: bool,
    deltas: Vec<DeltaEnd>,
}

/// How many tokens had come when a block last grew.
#[derive(Clone, Copy)]
struct DeltaEnd {
    block: usize,
    tokens: usize,
}

impl Answer {
    pub(crate) fn new(parser: AnswerParser, prefix: String) -> Self {
        Self {
            blocks: Vec::new(),
            tokens: Vec::new(),
            reasoning_tokens: 0,
            prompt_scores: Vec::new(),
            summary: None,
            is_done: false,
            parser,
            prefix,
            is_block_open: false,
            deltas: Vec::new(),
        }
    }

    /// Takes the request's next event. `None` if there is nothing to tell.
    pub fn push(&mut self, event: Event) -> Result<Option<Update>> {
        Ok(Some(match event {
            Event::Failed(error) => return Err(error.into()),
            Event::States(_) | Event::Preempted => return Ok(None),
            Event::PromptScores(scores) => {
                self.prompt_scores.push(scores);
                return Ok(None);
            }
            Event::Progress(summary) => {
                self.summary = Some(summary);
                Update::Progress
            }
            Event::Token(token) => {
                self.reasoning_tokens += usize::from(self.parser.section() == Section::Reasoning);
                let parts = self.parser.push(&(std::mem::take(&mut self.prefix) + &token.text));
                self.tokens.push(token);
                Update::Token(self.add(parts))
            }
            Event::Done(summary) => {
                self.summary = Some(summary);
                self.is_done = true;
                let parts = self.parser.finish(self.was_cut());
                let mut changes = self.add(parts);
                changes.extend(self.end_block());
                Update::Done(changes)
            }
        }))
    }

    /// Its counts and times. There must have been an update.
    pub fn summary(&self) -> &Summary {
        self.summary.as_ref().expect("the first update has a summary")
    }

    /// Whether it is done, and was ended by a limit or a cancellation.
    pub fn was_cut(&self) -> bool {
        self.is_done && !matches!(self.summary().finish, Finish::End | Finish::Stop(_))
    }

    /// Why a complete answer ended, in OpenAI's words.
    pub fn finish_reason(&self) -> &'static str {
        match self.was_cut() {
            true => "length",
            false if self.has_called() => "tool_calls",
            false => "stop",
        }
    }

    /// Whether it has a complete call.
    pub fn has_called(&self) -> bool {
        self.calls().any(|(_, block)| block.is_complete)
    }

    /// The answer as the assistant's turn in a chat, without a call that was cut off.
    pub fn message(&self) -> Message {
        let mut message = Message::assistant("");
        for block in &self.blocks {
            match block {
                Block::Reasoning(text) => *message.reasoning.get_or_insert_default() += text,
                Block::Content(text) => message.content += text,
                Block::Call(block) if block.is_complete => message.tool_calls.push(block.call.clone()),
                Block::Call(_) => {}
            }
        }
        message
    }

    /// Its calls, each with the index of its block.
    pub fn calls(&self) -> impl Iterator<Item = (usize, &CallBlock)> {
        self.blocks.iter().enumerate().filter_map(|(index, block)| match block {
            Block::Call(call) => Some((index, call)),
            Block::Reasoning(_) | Block::Content(_) => None,
        })
    }

    /// The token that came last, as a list of one.
    pub fn last_token(&self) -> &[GeneratedToken] {
        &self.tokens[self.tokens.len().saturating_sub(1)..]
    }

    /// The tokens that made a block. A tag counts with what follows it.
    pub fn block_tokens(&self, block: usize) -> &[GeneratedToken] {
        let first = self.deltas.partition_point(|delta| delta.block < block);
        self.tokens_of_deltas(first, self.deltas.partition_point(|delta| delta.block <= block))
    }

    /// The tokens that made the latest [`Change::Delta`] of a block.
    pub fn last_delta_tokens(&self, block: usize) -> &[GeneratedToken] {
        let end = self.deltas.partition_point(|delta| delta.block <= block);
        self.tokens_of_deltas(end.saturating_sub(1), end)
    }

    fn tokens_of_deltas(&self, first: usize, end: usize) -> &[GeneratedToken] {
        let tokens_before = |delta: usize| self.deltas[..delta].last().map_or(0, |last| last.tokens);
        &self.tokens[tokens_before(first)..tokens_before(end)]
    }

    fn add(&mut self, parts: Vec<Part>) -> Vec<Change> {
        let mut changes = Vec::new();
        for part in parts {
            let new_block = match (self.blocks.last(), &part) {
                (Some(Block::Reasoning(_)), Part::Reasoning(_))
                | (Some(Block::Content(_)), Part::Content(_)) => None,
                (_, Part::Reasoning(_)) => Some(Block::Reasoning(String::new())),
                (_, Part::Content(_)) => Some(Block::Content(String::new())),
                (_, Part::CallStart(name)) => {
                    let call = ToolCall::new(name, Map::new());
                    Some(Block::Call(CallBlock { call, json: String::new(), is_complete: false }))
                }
                (_, Part::Arguments(_) | Part::Call(_)) => None,
            };
            if let Some(block) = new_block {
                changes.extend(self.end_block());
                changes.push(Change::Start(self.blocks.len()));
                self.blocks.push(block);
                self.is_block_open = true;
            }
            let index = self.blocks.len() - 1;
            match (&mut self.blocks[index], part) {
                (Block::Call(block), Part::Call(call)) => {
                    block.call = call;
                    block.is_complete = true;
                    changes.extend(self.end_block());
                }
                (
                    Block::Reasoning(text) | Block::Content(text) | Block::Call(CallBlock { json: text, .. }),
                    Part::Reasoning(more) | Part::Content(more) | Part::Arguments(more),
                ) => {
                    *text += &more;
                    self.deltas.push(DeltaEnd { block: index, tokens: self.tokens.len() });
                    changes.push(Change::Delta(index, more));
                }
                _ => {}
            }
        }
        changes
    }

    fn end_block(&mut self) -> Option<Change> {
        if !std::mem::take(&mut self.is_block_open) {
            return None;
        }
        if let Some(Block::Call(block)) = self.blocks.last_mut()
            && !block.is_complete
        {
            block.call.arguments = leading_members(&block.json);
        }
        Some(Change::End(self.blocks.len() - 1))
    }
}
