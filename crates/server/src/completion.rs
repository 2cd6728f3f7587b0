//! `POST /completion`, llama-server's own route: a bare prompt, with no template.

use axum::extract::State;
use axum::response::Response;
use serde::Deserialize;
use serde_json::{Value, json};
use shohin_engine::{Finish, GeneratedToken, Summary, Token};
use shohin_text::Specials;

use crate::answer::{Answer, Wording};
use crate::body::Body;
use crate::error::Result;
use crate::{App, report};

#[derive(Deserialize)]
struct Fields {
    prompt: Prompt,
    #[serde(default)]
    stream: bool,
    #[serde(default)]
    n_probs: usize,
    #[serde(default)]
    return_tokens: bool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of token ids")]
enum Prompt {
    Text(String),
    Tokens(Vec<Token>),
}

pub async fn handle(State(app): State<App>, body: Body) -> Result<Response> {
    let Fields { prompt, stream, n_probs, return_tokens } = body.fields()?;
    let answer = Answer::start(app.clone(), move |engine| {
        let prompt = match prompt {
            Prompt::Text(text) => engine.language().encode_prompt(&text, Specials::Parse)?,
            Prompt::Tokens(tokens) => tokens,
        };
        body.request(engine, prompt, (n_probs > 0).then_some(n_probs))
    });
    // As in llama-server, a stream always has the ids.
    answer.await?.respond(Completion { app, with_ids: return_tokens || stream }, stream).await
}

struct Completion {
    app: App,
    with_ids: bool,
}

impl Completion {
    fn content(&self, tokens: &[GeneratedToken], is_last: bool) -> Value {
        let ids: Vec<_> = tokens.iter().map(|token| token.id).filter(|_| self.with_ids).collect();
        let mut json = json!({"index": 0, "content": report::text(tokens), "tokens": ids, "stop": is_last});
        if let Some(probabilities) = report::probabilities(self.app.engine.language(), tokens) {
            json["completion_probabilities"] = probabilities.into();
        }
        json
    }
}

impl Wording for Completion {
    const TERMINATOR: Option<&str> = None;

    fn whole(&self, tokens: &[GeneratedToken], summary: &Summary) -> Value {
        let (stop_type, stopping_word) = match &summary.finish {
            Finish::End => ("eos", ""),
            Finish::Stop(word) => ("word", word.as_str()),
            _ => ("limit", ""),
        };
        let mut json = self.content(tokens, true);
        json["model"] = self.app.name.as_str().into();
        json["stop_type"] = stop_type.into();
        json["stopping_word"] = stopping_word.into();
        json["truncated"] = matches!(summary.finish, Finish::ContextFull | Finish::MemoryFull).into();
        json["tokens_evaluated"] = summary.prompt_tokens().into();
        json["tokens_predicted"] = summary.generated_tokens.into();
        json["generation_settings"] = json!({"seed": summary.seed.cast_signed()});
        json["timings"] = report::timings(summary);
        json
    }

    fn opening(&self) -> Option<Value> {
        None
    }

    fn piece(&self, token: GeneratedToken) -> Option<Value> {
        Some(self.content(&[token], false))
    }

    fn closing(&self, summary: &Summary) -> Vec<Value> {
        vec![self.whole(&[], summary)]
    }
}
