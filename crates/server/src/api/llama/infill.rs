//! `POST /infill`: the text that belongs between a prefix and a suffix. Its other fields and its answer are those of
//! `/completion`.

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::Value;

use super::completion::{CompletionRequest, Encoder};
use crate::api::shared::CommonFields;
use crate::api::shared::fim::{ExtraFile, FimPrompt, NO_FIM_TOKENS};
use crate::caller::Context;
use crate::error::{ApiError, Result};
use crate::generation::Job;
use crate::parse::parse;
use crate::respond::Endpoint;

#[derive(Deserialize)]
pub struct InfillRequest {
    input_prefix: String,
    input_suffix: String,
    #[serde(default)]
    input_extra: Vec<ExtraFile>,
    /// Follows the prefix. Editors put the current line here, as far as the cursor.
    #[serde(default)]
    prompt: String,
    /// Parsed on its own, because serde's `flatten` would lose the names of its fields in errors.
    #[serde(skip)]
    completion: CompletionRequest,
}

impl Endpoint for InfillRequest {
    type Encoder = Encoder;
    const PROMPT_FIELD: &str = "input_prefix";

    fn parse(body: Value) -> Result<Self> {
        Ok(Self { completion: parse(&body)?, ..parse(body)? })
    }

    fn translate(self, context: &Context, common: CommonFields) -> Result<(Job, Encoder)> {
        let unable = || ApiError::new(StatusCode::NOT_IMPLEMENTED, NO_FIM_TOKENS);
        let markers = context.vocabulary().fim_tokens().ok_or_else(unable)?;
        let mut prompt = FimPrompt::new(context, markers);
        prompt.add_repository(&self.input_extra)?;
        let tokens = prompt.finish(&[&self.input_prefix, &self.prompt], &self.input_suffix)?;
        let (mut job, encoder) = self.completion.job_for(context, common, vec![tokens])?;
        job.generation.extra_end_tokens = markers.end_tokens().collect();
        Ok((job, encoder))
    }
}
