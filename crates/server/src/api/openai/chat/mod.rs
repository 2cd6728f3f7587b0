//! `POST /v1/chat/completions`: from an answer to its message, or to its chunks.

mod request;

use serde::Serialize;
use shohin_chat::{Block, CallBlock, Change, Update};
use shohin_engine::GeneratedToken;

pub use self::request::ChatRequest;
use super::envelope::{Completion, Envelope};
use crate::api::shared::report::{self, Probabilities};
use crate::caller::Context;
use crate::generation::Choice;
use crate::output::Output;
use crate::respond::ResponseEncoder;

const CHUNK: &str = "chat.completion.chunk";

pub struct Encoder {
    context: Context,
    envelope: Envelope,
    logprobs: bool,
    return_progress: bool,
    timings_per_token: bool,
    return_drafted: bool,
}

#[derive(Serialize)]
struct OutputChoice<'a> {
    index: usize,
    #[serde(flatten)]
    body: Body<'a>,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Body<'a> {
    Message {
        role: &'static str,
        content: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        reasoning_content: Option<String>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        tool_calls: Vec<OutputCall<'a>>,
    },
    Delta(Delta<'a>),
}

#[derive(Serialize)]
#[serde(untagged)]
enum Delta<'a> {
    Opening { role: &'static str, content: &'static str },
    Reasoning { reasoning_content: &'a str },
    Content { content: &'a str },
    Call { tool_calls: [OutputCall<'a>; 1] },
    Arguments { tool_calls: [MoreArguments<'a>; 1] },
    Empty {},
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "function")]
struct OutputCall<'a> {
    /// In a stream, how many calls came before it.
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    id: String,
    function: CalledFunction<'a>,
}

#[derive(Serialize)]
struct CalledFunction<'a> {
    name: &'a str,
    arguments: &'a str,
}

/// A later piece of a call. Clients join whatever it has to the earlier ones, so it repeats neither the id nor the name.
#[derive(Serialize)]
struct MoreArguments<'a> {
    index: usize,
    function: Arguments<'a>,
}

#[derive(Serialize)]
struct Arguments<'a> {
    arguments: &'a str,
}

#[derive(Serialize)]
struct Logprobs<'a> {
    content: Probabilities<'a>,
    refusal: (),
}

impl Encoder {
    fn logprobs<'a>(&'a self, tokens: &'a [GeneratedToken]) -> Option<Logprobs<'a>> {
        let content = Probabilities::without_end(self.context.vocabulary(), tokens);
        self.logprobs.then_some(Logprobs { content, refusal: () })
    }

    /// The call that is block number `block` of `choice`.
    fn call<'a>(
        &self,
        choice: &Choice,
        block: usize,
        CallBlock { call, json, .. }: &'a CallBlock,
    ) -> OutputCall<'a> {
        let unique = self.envelope.id.trim_start_matches("chatcmpl-");
        OutputCall {
            index: None,
            id: format!("call_{unique}{:x}_{block}", choice.index),
            function: CalledFunction { name: &call.name, arguments: json },
        }
    }

    fn delta<'a>(&self, choice: &'a Choice, change: &'a Change) -> Option<Delta<'a>> {
        let block = change.block();
        let earlier_calls = || choice.answer.calls().take_while(|&(other, _)| other < block).count();
        Some(match (change, &choice.answer.blocks[block]) {
            (Change::Delta(_, text), Block::Reasoning(_)) => Delta::Reasoning { reasoning_content: text },
            (Change::Delta(_, text), Block::Content(_)) => Delta::Content { content: text },
            (Change::Start(_), Block::Call(call)) => {
                let mut opening = self.call(choice, block, call);
                opening.index = Some(earlier_calls());
                opening.function.arguments = "";
                Delta::Call { tool_calls: [opening] }
            }
            (Change::Delta(_, arguments), Block::Call(_)) => Delta::Arguments {
                tool_calls: [MoreArguments { index: earlier_calls(), function: Arguments { arguments } }],
            },
            (Change::Start(_) | Change::End(_), _) => return None,
        })
    }

    fn message<'a>(&'a self, choice: &'a Choice) -> OutputChoice<'a> {
        let answer = &choice.answer;
        let message = answer.message();
        let tool_calls: Vec<_> = answer.calls().map(|(block, call)| self.call(choice, block, call)).collect();
        let content = Some(message.content).filter(|content| !content.is_empty() || tool_calls.is_empty());
        OutputChoice {
            index: choice.index,
            body: Body::Message {
                role: "assistant",
                content,
                reasoning_content: message.reasoning,
                tool_calls,
            },
            logprobs: self.logprobs(&answer.tokens),
            finish_reason: Some(answer.finish_reason()),
        }
    }

    fn chunk<'a>(&'a self, choice: &Choice, delta: Delta<'a>) -> Completion<'a, OutputChoice<'a>> {
        let only = OutputChoice {
            index: choice.index,
            body: Body::Delta(delta),
            logprobs: None,
            finish_reason: None,
        };
        self.envelope.chunk(CHUNK, vec![only])
    }
}

impl ResponseEncoder for Encoder {
    const ENDS_WITH_DONE: bool = true;

    fn whole<'a>(&'a self, choices: &'a [Choice]) -> impl Serialize {
        let messages = choices.iter().map(|choice| self.message(choice)).collect();
        self.envelope.with_usage("chat.completion", messages, choices)
    }

    fn opening(&mut self, choices: &[Choice], out: &mut Output) {
        for choice in choices {
            out.event(&self.chunk(choice, Delta::Opening { role: "assistant", content: "" }));
        }
    }

    fn update(&mut self, choice: &Choice, update: &Update, out: &mut Output) {
        let answer = &choice.answer;
        let mut deltas: Vec<_> =
            update.changes().iter().filter_map(|change| self.delta(choice, change)).collect();
        match update {
            Update::Progress if self.return_progress && answer.tokens.is_empty() => {
                let mut chunk = self.chunk(choice, Delta::Empty {});
                chunk.prompt_progress = report::progress(choice);
                out.event(&chunk);
            }
            Update::Progress => {}
            Update::Token(_) => {
                // The token's probabilities go with its first chunk, so it needs one even if its text is held back.
                let mut logprobs = self.logprobs(answer.last_token());
                if deltas.is_empty() && logprobs.is_some() {
                    deltas.push(Delta::Empty {});
                }
                for delta in deltas {
                    let mut chunk = self.chunk(choice, delta);
                    chunk.choices[0].logprobs = logprobs.take();
                    chunk.timings = self.timings_per_token.then(|| report::timings(answer.summary()));
                    chunk.drafted = self.return_drafted.then(|| answer.last_token()[0].drafted);
                    out.event(&chunk);
                }
            }
            Update::Done(_) => {
                for delta in deltas {
                    out.event(&self.chunk(choice, delta));
                }
                let mut last = self.chunk(choice, Delta::Empty {});
                last.choices[0].finish_reason = Some(answer.finish_reason());
                last.timings = Some(report::timings(answer.summary()));
                out.event(&last);
            }
        }
    }

    fn closing(&mut self, choices: &[Choice], out: &mut Output) {
        self.envelope.send_usage(CHUNK, choices, out);
    }
}
