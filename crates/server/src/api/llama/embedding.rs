//! `POST /embedding`, which can also give a vector for each token.

use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use shohin_runtime::Vectors;

use crate::api::shared::embeddings::{self, EmbeddingJob};
use crate::body::Body;
use crate::error::{ApiError, Result};
use crate::output::{List, json_response};
use crate::parse::{Int, parse};

#[derive(Default, Deserialize)]
#[serde(default)]
struct EmbeddingRequest {
    content: Value,
    input: Value,
    /// -1 for no scaling, and 2 for a Euclidean length of 1.
    embd_normalize: Option<Int<-1>>,
    truncate: bool,
}

#[derive(Serialize)]
struct Entry<'a> {
    index: usize,
    embedding: &'a Vectors,
}

pub async fn embedding(body: Body) -> Result<Response> {
    let translate = |_: &_, body| {
        let EmbeddingRequest { content, input, embd_normalize, truncate } = parse(body)?;
        let normalizes = match embd_normalize {
            None | Some(Int(2)) => true,
            Some(Int(-1)) => false,
            Some(_) => {
                return Err(ApiError::field(
                    "embd_normalize",
                    "expected 2 for the Euclidean norm, or -1 for none",
                ));
            }
        };
        let job = if input.is_null() {
            EmbeddingJob::new("content", content)
        } else {
            EmbeddingJob::new("input", input)
        };
        Ok((EmbeddingJob { normalizes, truncates: truncate, takes_unpooled: true, ..job }, ()))
    };
    embeddings::answer(body.parse(translate).await?, |context, (), embeddings| {
        let entries =
            embeddings.texts.iter().enumerate().map(|(index, embedding)| Entry { index, embedding });
        json_response(context.connection(), &List(entries))
    })
    .await
}
