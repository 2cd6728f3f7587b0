//! From a question in JSON to a request, and from its answer to the messages that JavaScript gets.

use serde::Deserialize;
use serde_json::{Value, json};
use shohin_chat::{Answer, Block, Change, Chat, ChatProcessor, Prompt, Role, Update};
use shohin_engine::{
    Event, Finish, Generation, Overrides, Sampling, SchedulerHandle, Summary, Ticket, Token,
};

use crate::{Result, explain, host};

#[derive(Deserialize)]
pub struct Question {
    prompt: Input,
    settings: AnswerSettings,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Input {
    Messages(Vec<Message>),
    Text(String),
    Tokens(Vec<Token>),
}

#[derive(Deserialize)]
struct Message {
    role: Role,
    content: String,
    reasoning: Option<String>,
}

/// `Settings` in `web/types.d.ts`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct AnswerSettings {
    max_tokens: Option<usize>,
    temperature: Option<f32>,
    top_k: Option<i64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repeat_penalty: Option<f32>,
    /// The module has no randomness of its own.
    seed: u64,
    #[serde(default)]
    stop: Vec<String>,
    thinking: Option<bool>,
    #[serde(default)]
    logprobs: bool,
}

impl Question {
    /// `sampling` is what the model's file recommends.
    pub fn submit(
        self,
        id: u32,
        processor: &ChatProcessor,
        handle: &SchedulerHandle,
        mut sampling: Sampling,
    ) -> Result<Ticket> {
        let AnswerSettings {
            max_tokens,
            temperature,
            top_k,
            top_p,
            min_p,
            repeat_penalty,
            seed,
            stop,
            thinking,
            logprobs,
        } = self.settings;
        Overrides { temperature, top_k, top_p, min_p, repeat_penalty, ..Overrides::default() }
            .apply(&mut sampling);
        sampling.seed = Some(seed);
        let prompt = match self.prompt {
            Input::Tokens(tokens) => Prompt { input: tokens.into(), plan: processor.plan_text(None)? },
            Input::Text(text) => processor.text(&text, None)?,
            Input::Messages(messages) => {
                let mut chat = Chat::new(messages.into_iter().map(Into::into).collect());
                chat.reasoning.enabled = thinking;
                processor.chat(chat)?
            }
        };
        let log_probabilities = logprobs.then_some(0);
        let generation =
            Generation { max_tokens, sampling, stop, log_probabilities, ..Generation::default() };
        let (request, mut answer) = prompt.into_request(generation);
        Ok(handle.submit(request, move |event| report(id, &mut answer, event))?)
    }
}

impl From<Message> for shohin_chat::Message {
    fn from(given: Message) -> Self {
        let mut message = Self::new(given.role, given.content);
        message.reasoning = given.reasoning;
        message
    }
}

/// Sends JavaScript what `event` adds to the answer with this `id`.
fn report(id: u32, answer: &mut Answer, event: Event) {
    match answer.push(event) {
        Ok(Some(Update::Token(changes))) => {
            let token = &answer.last_token()[0];
            let mut piece = piece(answer, &changes);
            piece["token"] = token.id.into();
            piece["drafted"] = token.drafted.into();
            if let Some(scores) = &token.log_probabilities {
                piece["logprob"] = scores.chosen.into();
            }
            host::tell(&json!({"id": id, "piece": piece}));
        }
        Ok(Some(Update::Done(changes))) => {
            if changes.iter().any(|change| matches!(change, Change::Delta(..))) {
                host::tell(&json!({"id": id, "piece": piece(answer, &changes)}));
            }
            host::tell(&json!({"id": id, "summary": describe(answer.summary())}));
        }
        Ok(Some(Update::Progress) | None) => {}
        Err(error) => host::tell(&json!({"id": id, "failure": explain(&error)})),
    }
}

fn piece(answer: &Answer, changes: &[Change]) -> Value {
    let mut text = String::new();
    let mut reasoning = String::new();
    for change in changes {
        if let Change::Delta(block, more) = change {
            *if matches!(answer.blocks[*block], Block::Reasoning(_)) { &mut reasoning } else { &mut text } +=
                more;
        }
    }
    json!({"text": text, "reasoning": reasoning, "drafted": false})
}

fn describe(summary: &Summary) -> Value {
    json!({
        "finish": match summary.finish {
            Finish::End => "end",
            Finish::Stop(_) => "stop",
            Finish::Length => "length",
            _ => "context",
        },
        "seed": summary.seed,
        "reusedTokens": summary.reused_tokens,
        "readTokens": summary.read_tokens,
        "generatedTokens": summary.generated_tokens,
        "draftedTokens": summary.drafted_tokens,
        "acceptedTokens": summary.accepted_tokens,
        "promptRate": summary.prompt_rate(),
        "generationRate": summary.generation_rate(),
    })
}
