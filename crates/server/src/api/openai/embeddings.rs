//! `POST /v1/embeddings`.

use axum::response::Response;
use base64::Engine;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::api::shared::embeddings::{self, EmbeddingJob};
use crate::body::Body;
use crate::error::{ApiError, Result};
use crate::output::{List, json_response};
use crate::parse::{Int, parse};

#[derive(Default, Deserialize)]
#[serde(default)]
struct EmbeddingsRequest {
    input: Value,
    encoding_format: Format,
    dimensions: Option<Int<1>>,
    /// Not OpenAI's. It is Ollama's field, so that a client of this route can ask for the same.
    truncate: bool,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Format {
    #[default]
    Float,
    Base64,
}

#[derive(Serialize)]
#[serde(tag = "object", rename = "list")]
struct Answer<'a, D> {
    model: &'a str,
    data: D,
    usage: Value,
}

#[derive(Serialize)]
#[serde(tag = "object", rename = "embedding")]
struct Entry<'a> {
    index: usize,
    embedding: Vector<'a>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector<'a> {
    Floats(&'a [f32]),
    /// Of the floats' little-endian bytes.
    Base64(String),
}

pub async fn embeddings(body: Body) -> Result<Response> {
    let translate = |_: &_, body| {
        let EmbeddingsRequest { input, encoding_format, dimensions, truncate } = parse(body)?;
        if input.as_array().is_some_and(Vec::is_empty) {
            return Err(ApiError::field("input", "at least one text is required"));
        }
        Ok((
            EmbeddingJob { dimensions, truncates: truncate, ..EmbeddingJob::new("input", input) },
            encoding_format,
        ))
    };
    embeddings::answer(body.parse(translate).await?, |context, format, embeddings| {
        let entries = embeddings
            .texts
            .iter()
            .enumerate()
            .map(|(index, vectors)| Entry { index, embedding: format.encode(&vectors[0]) });
        let usage = json!({"prompt_tokens": embeddings.tokens, "total_tokens": embeddings.tokens});
        json_response(
            context.connection(),
            &Answer { model: &context.model.name, data: List(entries), usage },
        )
    })
    .await
}

impl Format {
    fn encode(self, vector: &[f32]) -> Vector<'_> {
        let bytes = || Vec::from_iter(vector.iter().flat_map(|value| value.to_le_bytes()));
        match self {
            Self::Float => Vector::Floats(vector),
            Self::Base64 => Vector::Base64(base64::prelude::BASE64_STANDARD.encode(bytes())),
        }
    }
}
