//! `POST /api/embed`, and its older form `/api/embeddings`.

use std::time::Instant;

use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::settings::KeepAlive;
use crate::api::shared::embeddings::{self, EmbeddingJob};
use crate::body::Body;
use crate::error::Result;
use crate::output::json_response;
use crate::parse::{Int, parse};

#[derive(Default, Deserialize)]
#[serde(default)]
struct EmbedRequest {
    input: Value,
    /// The one text of the older route.
    prompt: String,
    /// Ollama cuts a text unless this is false. Here nothing is cut unless it is true.
    truncate: bool,
    dimensions: Option<Int<1>>,
    keep_alive: Option<KeepAlive>,
}

#[derive(Serialize)]
struct Answer<'a> {
    model: &'a str,
    embeddings: Vec<&'a [f32]>,
    total_duration: u128,
    load_duration: u128,
    prompt_eval_count: usize,
}

#[derive(Serialize)]
struct OlderAnswer<'a> {
    embedding: &'a [f32],
}

impl EmbedRequest {
    fn into_job(self, is_older: bool) -> EmbeddingJob {
        let (field, input) = if is_older { ("prompt", self.prompt.into()) } else { ("input", self.input) };
        // A request with no text only loads the model.
        let input = if input.is_null() || input == "" { json!([]) } else { input };
        EmbeddingJob {
            truncates: self.truncate,
            dimensions: self.dimensions,
            normalizes: !is_older,
            keep_alive: self.keep_alive.map(|time| time.0),
            ..EmbeddingJob::new(field, input)
        }
    }
}

pub async fn embed(body: Body) -> Result<Response> {
    let start = Instant::now();
    let parsed = body.parse(|caller, body| {
        let is_older = caller.is_at("/api/embeddings");
        Ok((parse::<EmbedRequest>(body)?.into_job(is_older), is_older))
    });
    embeddings::answer(parsed.await?, move |context, is_older, answer| {
        let embeddings = Vec::from_iter(answer.texts.iter().map(|vectors| &vectors[0][..]));
        if is_older {
            return json_response(
                context.connection(),
                &OlderAnswer { embedding: embeddings.first().copied().unwrap_or_default() },
            );
        }
        let answer = Answer {
            model: &context.model.name,
            embeddings,
            total_duration: start.elapsed().as_nanos(),
            load_duration: context.load_time.as_nanos(),
            prompt_eval_count: answer.tokens,
        };
        json_response(context.connection(), &answer)
    })
    .await
}
