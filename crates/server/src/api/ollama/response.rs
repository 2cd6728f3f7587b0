//! From an answer to Ollama's lines of JSON.

use std::time::{Duration, Instant, SystemTime};

use serde::Serialize;
use serde_json::{Map, Value};
use shohin_chat::{Answer, Block, Change, Update};
use shohin_engine::{GeneratedToken, Token};

use super::{NDJSON, timestamp};
use crate::api::shared::report::Probabilities;
use crate::caller::Context;
use crate::error::ApiError;
use crate::generation::Choice;
use crate::output::Output;
use crate::respond::ResponseEncoder;
use crate::state::fresh_id;

/// Which of the two routes is answered.
#[derive(Clone, Copy)]
pub enum Route {
    Chat,
    Generate,
}

pub struct Encoder {
    context: Context,
    route: Route,
    /// The prompt, if the answer is to give it back with its own tokens as `context`.
    prompt: Option<Vec<Token>>,
    id: String,
    start: Instant,
}

#[derive(Serialize)]
struct Line<'a> {
    model: &'a str,
    created_at: String,
    #[serde(flatten)]
    body: Body<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    logprobs: Option<Probabilities<'a>>,
    done: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    done_reason: Option<&'static str>,
    #[serde(flatten)]
    totals: Option<Totals>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Body<'a> {
    Chat {
        message: Piece<'a>,
    },
    Generate {
        response: String,
        #[serde(skip_serializing_if = "String::is_empty")]
        thinking: String,
    },
}

/// Some of an answer, or all of it.
#[derive(Default, Serialize)]
#[serde(tag = "role", rename = "assistant")]
struct Piece<'a> {
    content: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    thinking: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<OutputCall<'a>>,
}

#[derive(Serialize)]
struct OutputCall<'a> {
    id: String,
    function: CalledFunction<'a>,
}

#[derive(Serialize)]
struct CalledFunction<'a> {
    index: usize,
    name: &'a str,
    arguments: &'a Map<String, Value>,
}

/// The times are in nanoseconds.
#[derive(Serialize)]
struct Totals {
    #[serde(skip_serializing_if = "Option::is_none")]
    context: Option<Vec<Token>>,
    total_duration: u64,
    load_duration: u64,
    prompt_eval_count: usize,
    prompt_eval_duration: u64,
    eval_count: usize,
    eval_duration: u64,
}

impl<'a> Line<'a> {
    fn new(route: Route, model: &'a str, piece: Piece<'a>) -> Self {
        let body = match route {
            Route::Chat => Body::Chat { message: piece },
            Route::Generate => Body::Generate { response: piece.content, thinking: piece.thinking },
        };
        Self {
            model,
            created_at: timestamp(SystemTime::now()),
            body,
            logprobs: None,
            done: false,
            done_reason: None,
            totals: None,
        }
    }
}

/// The response to a request that only loads or unloads a model.
pub fn without_answer(route: Route, model: &str, reason: &'static str) -> impl Serialize {
    Line { done: true, done_reason: Some(reason), ..Line::new(route, model, Piece::default()) }
}

impl Encoder {
    pub fn new(context: &Context, route: Route, prompt: Option<Vec<Token>>) -> Self {
        Self { context: context.clone(), route, prompt, id: fresh_id(), start: Instant::now() }
    }

    fn line<'a>(&'a self, piece: Piece<'a>, tokens: &'a [GeneratedToken]) -> Line<'a> {
        let logprobs = Some(Probabilities::without_end(self.context.vocabulary(), tokens))
            .filter(|list| !list.is_empty());
        Line { logprobs, ..Line::new(self.route, &self.context.model.name, piece) }
    }

    fn last_line<'a>(&'a self, choice: &Choice, line: Line<'a>) -> Line<'a> {
        let answer = &choice.answer;
        let summary = answer.summary();
        // Clients divide by these, so none is zero.
        let nanoseconds = |time: Duration| (time.as_nanos() as u64).max(1);
        let totals = Totals {
            context: self.prompt.as_ref().map(|prompt| {
                prompt.iter().copied().chain(answer.tokens.iter().map(|token| token.id)).collect()
            }),
            total_duration: nanoseconds(self.context.load_time + self.start.elapsed()),
            load_duration: nanoseconds(self.context.load_time),
            prompt_eval_count: choice.prompt_tokens,
            prompt_eval_duration: nanoseconds(summary.prompt_time),
            eval_count: summary.generated_tokens,
            eval_duration: nanoseconds(summary.generation_time),
        };
        Line {
            done: true,
            done_reason: Some(if answer.was_cut() { "length" } else { "stop" }),
            totals: Some(totals),
            ..line
        }
    }

    /// The complete calls among the blocks that `is_wanted`. A call that was cut off is left out, since it can only be sent whole.
    fn calls<'a>(&self, answer: &'a Answer, is_wanted: impl Fn(usize) -> bool) -> Vec<OutputCall<'a>> {
        let complete = answer.calls().filter(|(_, block)| block.is_complete).enumerate();
        let wanted = complete.filter(|(_, (block, _))| is_wanted(*block));
        Vec::from_iter(wanted.map(|(index, (_, block))| OutputCall {
            id: format!("call_{}_{index}", self.id),
            function: CalledFunction { index, name: &block.call.name, arguments: &block.call.arguments },
        }))
    }
}

impl ResponseEncoder for Encoder {
    const STREAM_TYPE: &str = NDJSON;

    fn whole<'a>(&'a self, choices: &'a [Choice]) -> impl Serialize {
        let answer = &choices[0].answer;
        let message = answer.message();
        let piece = Piece {
            content: message.content,
            thinking: message.reasoning.unwrap_or_default(),
            tool_calls: self.calls(answer, |_| true),
        };
        self.last_line(&choices[0], self.line(piece, &answer.tokens))
    }

    fn update(&mut self, choice: &Choice, update: &Update, out: &mut Output) {
        let answer = &choice.answer;
        let has_ended = |block: usize| {
            update.changes().iter().any(|change| matches!(change, Change::End(ended) if *ended == block))
        };
        let mut piece = Piece { tool_calls: self.calls(answer, has_ended), ..Piece::default() };
        for change in update.changes() {
            match (change, &answer.blocks[change.block()]) {
                (Change::Delta(_, text), Block::Reasoning(_)) => piece.thinking += text,
                (Change::Delta(_, text), Block::Content(_)) => piece.content += text,
                _ => {}
            }
        }
        let has_news =
            !(piece.content.is_empty() && piece.thinking.is_empty() && piece.tool_calls.is_empty());
        let line =
            self.line(piece, if matches!(update, Update::Token(_)) { answer.last_token() } else { &[] });
        if has_news || line.logprobs.is_some() {
            out.line(&line);
        }
    }

    fn closing(&mut self, choices: &[Choice], out: &mut Output) {
        out.line(&self.last_line(&choices[0], self.line(Piece::default(), &[])));
    }

    fn failure(&mut self, error: &ApiError, out: &mut Output) {
        out.line(&error.ollama_body());
    }

    /// Clients parse every line, so a blank one would break them.
    fn ping(&mut self, out: &mut Output) {
        out.line(&self.line(Piece::default(), &[]));
    }
}
