//! Anthropic's Messages API.

mod request;
mod response;

use axum::Json;
use serde_json::{Value, json};

pub use self::request::MessagesRequest;
use self::response::Encoder;
use super::shared::{CommonFields, tokenizing};
use crate::body::Body;
use crate::caller::Context;
use crate::error::Result;
use crate::generation::Job;
use crate::respond::{Endpoint, parse_endpoint};
use crate::state::fresh_id;

const DEFAULT_MAX_TOKENS: usize = 4096;

impl Endpoint for MessagesRequest {
    type Encoder = Encoder;

    fn translate(self, context: &Context, common: CommonFields) -> Result<(Job, Encoder)> {
        let mut job = common.chat_job(context, self.into_chat(context)?)?;
        job.generation.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
        Ok((job, Encoder { id: fresh_id(), model: context.model.name.clone() }))
    }
}

pub async fn count_tokens(body: Body) -> Result<Json<Value>> {
    body.answer(parse_endpoint::<MessagesRequest>, |context, (request, mut common)| {
        let chat = common.complete_chat(context, request.into_chat(context)?)?;
        let tokens = tokenizing::chat_prompt(context, chat)?.input.tokens;
        Ok(Json(json!({"input_tokens": tokens.len()})))
    })
    .await
}
