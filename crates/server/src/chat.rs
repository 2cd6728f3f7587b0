//! `POST /v1/chat/completions`, OpenAI's chat route.

use std::hash::{BuildHasher, RandomState};

use axum::extract::State;
use axum::response::Response;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use shohin_engine::{Finish, GeneratedToken, Summary};

use crate::answer::{Answer, Wording};
use crate::body::Body;
use crate::error::{ApiError, Result};
use crate::{App, report, unix_time};

#[derive(Deserialize)]
struct Fields {
    messages: Vec<Message>,
    #[serde(default)]
    chat_template_kwargs: Map<String, Value>,
    #[serde(default)]
    stream: bool,
    #[serde(default)]
    stream_options: Value,
    #[serde(default)]
    logprobs: bool,
    #[serde(default)]
    top_logprobs: usize,
}

#[derive(Deserialize)]
struct Message {
    role: Role,
    content: Option<Content>,
    /// Passed on, for the templates that read them.
    #[serde(flatten)]
    others: Map<String, Value>,
}

/// Checked here, because a template may skip a role it does not know without a word.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Role {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of text parts")]
enum Content {
    Text(String),
    Parts(Vec<TextPart>),
}

#[derive(Deserialize)]
struct TextPart {
    text: String,
}

impl Message {
    /// Parts are joined, because the dense Bonsai template renders a list as nothing.
    fn for_template(self) -> Value {
        let mut message = Value::Object(self.others);
        message["role"] = match self.role {
            Role::System | Role::Developer => "system",
            Role::User => "user",
            Role::Assistant => "assistant",
            Role::Tool => "tool",
        }
        .into();
        message["content"] = match self.content {
            Some(Content::Text(text)) => text,
            Some(Content::Parts(parts)) => {
                parts.into_iter().map(|part| part.text).collect::<Vec<_>>().join("\n")
            }
            None => String::new(),
        }
        .into();
        message
    }
}

pub async fn handle(State(app): State<App>, body: Body) -> Result<Response> {
    let Fields { messages, chat_template_kwargs, stream, stream_options, logprobs, top_logprobs } =
        body.fields()?;
    let is_empty = |message: &Message| message.content.is_none() && !matches!(message.role, Role::Assistant);
    if let Some(index) = messages.iter().position(is_empty) {
        return Err(ApiError::invalid(format!(
            "messages[{index}].content: only the assistant may leave it out"
        )));
    }
    let answer = Answer::start(app.clone(), move |engine| {
        let messages = messages.into_iter().map(Message::for_template).collect();
        let prompt = engine.language().encode_chat(messages, chat_template_kwargs)?;
        body.request(engine, prompt, logprobs.then_some(top_logprobs))
    });
    let id = format!("chatcmpl-{:016x}", RandomState::new().hash_one(()));
    let chat = Chat { app, id, created: unix_time(), streams_usage: stream_options["include_usage"] == true };
    answer.await?.respond(chat, stream).await
}

struct Chat {
    app: App,
    id: String,
    created: u64,
    streams_usage: bool,
}

impl Chat {
    fn envelope(&self, object: &str, choices: Value) -> Value {
        json!({"id": self.id, "object": object, "created": self.created, "model": self.app.name, "choices": choices})
    }

    fn chunk(&self, delta: Value, tokens: &[GeneratedToken], finish: Option<&Finish>) -> Value {
        let choice = json!({"index": 0, "delta": delta, "logprobs": self.logprobs(tokens), "finish_reason": finish.map(finish_reason)});
        self.envelope("chat.completion.chunk", json!([choice]))
    }

    fn logprobs(&self, tokens: &[GeneratedToken]) -> Option<Value> {
        report::probabilities(self.app.engine.language(), tokens).map(|content| json!({"content": content}))
    }
}

impl Wording for Chat {
    const TERMINATOR: Option<&str> = Some("[DONE]");

    fn whole(&self, tokens: &[GeneratedToken], summary: &Summary) -> Value {
        let choice = json!({
            "index": 0,
            "message": {"role": "assistant", "content": report::text(tokens)},
            "logprobs": self.logprobs(tokens),
            "finish_reason": finish_reason(&summary.finish),
        });
        let mut json = self.envelope("chat.completion", json!([choice]));
        json["usage"] = usage(summary);
        json["timings"] = report::timings(summary);
        json
    }

    fn opening(&self) -> Option<Value> {
        Some(self.chunk(json!({"role": "assistant", "content": ""}), &[], None))
    }

    fn piece(&self, token: GeneratedToken) -> Option<Value> {
        let says_something = !token.text.is_empty() || token.log_probabilities.is_some();
        says_something.then(|| self.chunk(json!({"content": token.text}), &[token], None))
    }

    fn closing(&self, summary: &Summary) -> Vec<Value> {
        let mut last = self.chunk(json!({}), &[], Some(&summary.finish));
        let mut chunks = Vec::new();
        if self.streams_usage {
            chunks.push(std::mem::replace(&mut last, self.envelope("chat.completion.chunk", json!([]))));
            last["usage"] = usage(summary);
        }
        last["timings"] = report::timings(summary);
        chunks.push(last);
        chunks
    }
}

fn finish_reason(finish: &Finish) -> &'static str {
    if matches!(finish, Finish::End | Finish::Stop(_)) { "stop" } else { "length" }
}

fn usage(summary: &Summary) -> Value {
    json!({
        "prompt_tokens": summary.prompt_tokens(),
        "completion_tokens": summary.generated_tokens,
        "total_tokens": summary.prompt_tokens() + summary.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": summary.reused_tokens},
    })
}
