//! Taking an answer apart into reasoning, content and tool calls, as it is written.
//!
//! The parts are the same however the text is cut into pieces. A call that a grammar holds is given out as it is written.
//! Any other may still turn out to be text, so it is held back until it is whole.
//!
//! Nothing else tracks the tags: a [`Guide`](crate::Guide) asks a parser of its own where the answer stands.

use std::sync::Arc;

use serde_json::json;

use crate::tools::{CALL_OPEN, CallStream, Mismatch, begun_len, read_call};
use crate::{Tool, ToolCall};

/// The tag that opens a block of reasoning.
pub const THINK_OPEN: &str = "<think>";
/// The tag that closes it.
pub const THINK_CLOSE: &str = "</think>";

/// Where in an answer the model is writing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Section {
    /// At the start, where it may still open a block of reasoning.
    Undecided,
    /// Between the think tags.
    Reasoning,
    /// Past any reasoning.
    Content,
}

/// A piece of an answer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    /// Text from between the think tags.
    Reasoning(String),
    /// Text that is meant for the user.
    Content(String),
    /// The start of a call of the tool with this name.
    CallStart(String),
    /// More of the JSON of its arguments. The closing brace comes only with the call's end.
    Arguments(String),
    /// Its end, with the whole call. A call that is cut off has none.
    Call(ToolCall),
}

/// How much more text there will be.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Rest {
    More,
    /// The model ended its turn.
    Nothing,
    /// It was cut off.
    Lost,
}

/// Holds back whatever may turn out to be a tag or a call, and the whitespace before it.
#[derive(Clone)]
pub struct AnswerParser {
    section: Section,
    tools: Arc<[Tool]>,
    /// Whether a grammar holds the calls outside the reasoning, so that they can be given out as they are written.
    pub streams_calls: bool,
    /// Whether the reasoning is given as content, tags and all.
    pub inlines_reasoning: bool,
    held: String,
    /// The call that is being given out, and the JSON between its braces so far.
    streamed_call: Option<(CallStream, String)>,
    /// Whether whitespace is still being skipped after a tag.
    skips_whitespace: bool,
    has_called: bool,
    /// Whether the held text is a call that has not ended yet.
    has_open_call: bool,
    /// Calls made while reasoning. They count only if the answer then has nothing else.
    reasoned_calls: Vec<ToolCall>,
    /// The text of those calls. It is given as reasoning once anything else follows it.
    reasoned_call_text: String,
    parts: Vec<Part>,
}

impl AnswerParser {
    /// With no `tools`, a call is only text.
    pub fn new(section: Section, tools: Arc<[Tool]>) -> Self {
        Self {
            section,
            tools,
            streams_calls: false,
            inlines_reasoning: false,
            held: String::new(),
            streamed_call: None,
            skips_whitespace: section == Section::Reasoning,
            has_called: false,
            has_open_call: false,
            reasoned_calls: Vec::new(),
            reasoned_call_text: String::new(),
            parts: Vec::new(),
        }
    }

    /// For an answer that goes on in the middle of a text, where a leading space belongs to that text.
    pub fn keep_leading_whitespace(&mut self) {
        self.skips_whitespace = false;
    }

    /// The section that the next token will be in.
    pub fn section(&self) -> Section {
        self.section
    }

    /// Whether a call has been opened in the content, and has not ended yet.
    pub fn is_in_call(&self) -> bool {
        self.has_open_call && self.section == Section::Content
    }

    fn is_reasoning(&self) -> bool {
        self.section == Section::Reasoning
    }

    /// Takes more text, and returns the parts that are now certain.
    pub fn push(&mut self, text: &str) -> Vec<Part> {
        self.held += text;
        while self.advance(Rest::More) {}
        std::mem::take(&mut self.parts)
    }

    /// The last parts. If the answer `was_cut` short, a call that is under way gets no end.
    pub fn finish(&mut self, was_cut: bool) -> Vec<Part> {
        while self.advance(if was_cut { Rest::Lost } else { Rest::Nothing }) {}
        if was_cut {
            self.demote_reasoned_calls();
        }
        for call in std::mem::take(&mut self.reasoned_calls) {
            self.give_whole_call(call);
        }
        std::mem::take(&mut self.parts)
    }

    /// Gives out text up to the next tag, and says whether it got past one.
    fn advance(&mut self, rest: Rest) -> bool {
        if self.streamed_call.is_some() {
            return self.advance_call();
        }
        if self.section == Section::Undecided {
            let text = self.held.trim_start();
            if let Some(after) = text.strip_prefix(THINK_OPEN) {
                self.skip(self.held.len() - after.len());
                self.enter(Section::Reasoning);
            } else if rest == Rest::More && THINK_OPEN.starts_with(text) {
                return false;
            } else {
                self.section = Section::Content;
            }
        }
        self.has_open_call = false;
        if self.skips_whitespace {
            self.skip(self.held.len() - self.held.trim_start().len());
        }
        let tags = || {
            [self.is_reasoning().then_some(THINK_CLOSE), (!self.tools.is_empty()).then_some(CALL_OPEN)]
                .into_iter()
                .flatten()
        };
        let Some((start, tag)) = tags().filter_map(|tag| Some((self.held.find(tag)?, tag))).min() else {
            let certain = match tags().map(|tag| begun_len(&self.held, tag)).max() {
                Some(len) if rest == Rest::More => self.held[..self.held.len() - len].trim_end().len(),
                _ if self.is_reasoning() && !self.inlines_reasoning || self.has_called => {
                    self.held.trim_end().len()
                }
                _ => self.held.len(),
            };
            self.give_text(certain);
            return false;
        };
        let before = self.held[..start].trim_end().len();
        self.give_text(before);
        let end = start - before + tag.len();
        if tag == THINK_CLOSE {
            self.skip(end);
            self.enter(Section::Content);
            return true;
        }
        let after_tag = &self.held[end..];
        let streams = self.streams_calls && !self.is_reasoning();
        let started = if streams { CallStream::start(after_tag, &self.tools) } else { Err(Mismatch::Wrong) };
        let outcome = match started.map(|(stream, rest)| (stream, rest.len())) {
            // Even under a grammar, a call whose name comes last can only be given out whole.
            Err(Mismatch::Wrong) => read_call(after_tag, &self.tools, rest != Rest::More)
                .map(|(call, len)| self.give_call(call, end + len)),
            started => started.map(|(stream, unread)| self.start_call(stream, self.held.len() - unread)),
        };
        match outcome {
            Ok(()) => {}
            Err(Mismatch::Unfinished) if rest == Rest::More => {
                self.has_open_call = true;
                return false;
            }
            Err(Mismatch::Unfinished) if rest == Rest::Lost && !self.is_reasoning() => self.held.clear(),
            Err(_) => self.give_text(end),
        }
        true
    }

    /// Starts to give out a call, of which `len` bytes have been read.
    fn start_call(&mut self, stream: CallStream, len: usize) {
        self.held.drain(..len);
        self.demote_reasoned_calls();
        self.has_called = true;
        // With no text at all, the arguments of a call that is cut off here would pass for none.
        let name = self.tools[stream.tool].name.clone();
        self.parts.extend([Part::CallStart(name), Part::Arguments("{".to_owned())]);
        self.streamed_call = Some((stream, String::new()));
    }

    /// Gives out more of the call that is under way, and says whether it got past its end.
    fn advance_call(&mut self) -> bool {
        let Some((mut stream, mut members)) = self.streamed_call.take() else { return true };
        let given = members.len();
        let mut unread = self.held.as_str();
        let outcome = stream.read(&self.tools, &mut unread, &mut members);
        self.held.drain(..self.held.len() - unread.len());
        if members.len() > given {
            self.parts.push(Part::Arguments(members[given..].to_owned()));
        }
        match outcome.map(|()| serde_json::from_str(&format!("{{{members}}}"))) {
            Ok(Ok(arguments)) => {
                let call = ToolCall::new(&self.tools[stream.tool].name, arguments);
                self.parts.extend([Part::Arguments("}".to_owned()), Part::Call(call)]);
            }
            Err(Mismatch::Unfinished) => self.streamed_call = Some((stream, members)),
            // A grammar allows some JSON that cannot be read, such as 200 nested arrays. That call gets no end.
            Ok(Err(_)) | Err(Mismatch::Wrong) => {}
        }
        self.streamed_call.is_none()
    }

    /// Passes over a think tag or the whitespace beside it.
    fn skip(&mut self, len: usize) {
        let text: String = self.held.drain(..len).collect();
        if !self.inlines_reasoning || text.is_empty() {
            return;
        }
        if self.reasoned_call_text.is_empty() {
            self.parts.push(Part::Content(text));
        } else {
            self.reasoned_call_text += &text;
        }
    }

    /// Moves past a think tag.
    fn enter(&mut self, section: Section) {
        self.section = section;
        self.skips_whitespace = true;
    }

    fn give_text(&mut self, len: usize) {
        if len == 0 {
            return;
        }
        let text: String = self.held.drain(..len).collect();
        self.skips_whitespace = false;
        if self.is_reasoning() {
            self.reasoned_call_text += &text;
            self.give_reasoning();
        } else {
            self.demote_reasoned_calls();
            self.parts.push(Part::Content(text));
        }
    }

    fn give_call(&mut self, call: ToolCall, len: usize) {
        let text: String = self.held.drain(..len).collect();
        if self.is_reasoning() {
            self.skips_whitespace = false;
            self.reasoned_call_text += &text;
            self.reasoned_calls.push(call);
        } else {
            self.demote_reasoned_calls();
            self.has_called = true;
            self.give_whole_call(call);
        }
    }

    fn give_whole_call(&mut self, call: ToolCall) {
        let arguments = Part::Arguments(json!(call.arguments).to_string());
        self.parts.extend([Part::CallStart(call.name.clone()), arguments, Part::Call(call)]);
    }

    /// Decides that the calls made while reasoning were only thoughts.
    fn demote_reasoned_calls(&mut self) {
        self.reasoned_calls.clear();
        self.give_reasoning();
    }

    fn give_reasoning(&mut self) {
        let text = std::mem::take(&mut self.reasoned_call_text);
        if !text.is_empty() {
            self.parts.push(if self.inlines_reasoning { Part::Content(text) } else { Part::Reasoning(text) });
        }
    }
}
