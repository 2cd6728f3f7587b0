//! What the routes for embeddings have in common: reading the texts, and running them.

use axum::http::StatusCode;
use axum::response::Response;
use serde_json::Value;
use shohin_engine::{Error, Pooling, Request, Token, normalize};
use shohin_runtime::{EmbeddingBatch, Vectors};
use shohin_text::Specials;
use tokio::sync::mpsc;

use super::{prompts, tokenizing};
use crate::body::Parsed;
use crate::caller::Context;
use crate::error::{ApiError, Result};
use crate::parse::{Int, each, parse};
use crate::state::off_thread;

/// Above OpenAI's 2,048. The memory for the answer usually runs out first.
const MAX_TEXTS: usize = 16_384;

/// What every route for embeddings translates its body to.
pub struct EmbeddingJob {
    /// A text, a list of token ids, or a list of either.
    pub input: Value,
    /// The name of that field.
    pub field: &'static str,
    /// Whether a text that is too long is cut, rather than refused.
    pub truncates: bool,
    pub dimensions: Option<Int<1>>,
    /// Whether the vectors are scaled to a length of 1.
    pub normalizes: bool,
    /// Whether the route can answer with a vector for each token.
    pub takes_unpooled: bool,
    /// How long the model is to stay loaded afterwards.
    pub keep_alive: Option<std::time::Duration>,
}

/// The answer to a job.
pub struct Embeddings {
    pub texts: Vec<Vectors>,
    pub tokens: usize,
}

impl EmbeddingJob {
    /// A job with the settings that every API has by default.
    pub fn new(field: &'static str, input: Value) -> Self {
        Self {
            input,
            field,
            truncates: false,
            dimensions: None,
            normalizes: true,
            takes_unpooled: false,
            keep_alive: None,
        }
    }

    /// Checks the job against the model, and tokenises its texts.
    fn requests(&mut self, context: &Context) -> Result<Vec<Request>> {
        let width = context.engine().info().config.width;
        if self.dimensions.and_then(Int::count) > Some(width) {
            return Err(ApiError::field("dimensions", format!("this model's embeddings have only {width}")));
        }
        let mut lease = context.connection().lease("its tokens");
        let mut request = |text: Value| {
            let request = Request {
                scope: context.caller.scope(None),
                ..Request::embedding(tokens(context, text, self.truncates)?)
            };
            lease.grow(size_of_val(&request.input.tokens[..]))?;
            let (count, most) = (request.input.tokens.len(), context.engine().window());
            if count > most {
                let fault = format!(
                    "the text has {count} tokens, and the model takes {most}; split it, or set \"truncate\": true"
                );
                return Err(ApiError::invalid(fault).with_code("context_length_exceeded"));
            }
            Ok(request)
        };
        match self.input.take() {
            Value::Array(texts) if texts.len() > MAX_TEXTS && !texts[0].is_number() => {
                Err(ApiError::field(self.field, format!("at most {MAX_TEXTS} texts can be given")))
            }
            Value::Array(texts) if !texts.iter().any(Value::is_number) => each(self.field, texts, request),
            Value::Null => Err(ApiError::required(self.field)),
            one => Ok(vec![request(one).map_err(|error| error.within(self.field))?]),
        }
    }
}

/// Control tokens that a text spells stay text. Token ids are taken as they are, as in llama-server.
fn tokens(context: &Context, text: Value, truncates: bool) -> Result<Vec<Token>> {
    let limit = truncates.then(|| context.engine().window());
    match text {
        Value::String(text) => {
            let mut tokens = Vec::new();
            tokenizing::encode(context, &text, Specials::Literal, &mut tokens)?;
            Ok(context.vocabulary().for_embedding(tokens, limit))
        }
        Value::Array(mut ids) => {
            ids.truncate(limit.unwrap_or(usize::MAX));
            each("", ids, |id| prompts::token(context, parse(id)?))
        }
        _ => Err(ApiError::invalid("expected a string, a list of token ids, or a list of either")),
    }
}

fn pooling(context: &Context, job: &EmbeddingJob) -> Result<Pooling> {
    match context.model.pooling() {
        Ok(Pooling::None) if !job.takes_unpooled => {
            Err(ApiError::invalid("with --pooling none, only /embedding can answer"))
        }
        Ok(pooling) => Ok(pooling),
        Err(error) => Err(ApiError::new(
            StatusCode::NOT_IMPLEMENTED,
            format!(
                "{}: {error}; name an embedding model, or start the server with --embeddings",
                context.model.name
            ),
        )),
    }
}

/// Runs a job once its model is loaded, and has `respond` write the answer on another thread. `T` is whatever else that needs.
pub async fn answer<T: Send + 'static>(
    parsed: Parsed<(EmbeddingJob, T)>,
    respond: impl FnOnce(&Context, T, Embeddings) -> Result<Response> + Send + 'static,
) -> Result<Response> {
    let keep_alive = parsed.request.0.keep_alive;
    let prepare = |context: Context, model_lease, (mut job, rest): (EmbeddingJob, T)| {
        let pooling = pooling(&context, &job)?;
        let requests = job.requests(&context)?;
        Ok((context, model_lease, job, rest, pooling, requests))
    };
    let (context, _model_lease, job, rest, pooling, requests) = parsed.run(keep_alive, prepare).await?;
    let _busy = context.connection().busy();
    let tokens: usize = requests.iter().map(|request| request.input.tokens.len()).sum();
    let vectors = if pooling == Pooling::None { tokens } else { requests.len() };
    let mut lease = context.connection().lease("its embeddings");
    lease.grow(size_of::<f32>() * (tokens + vectors * context.engine().info().config.width))?;

    let mut texts = run(&context, requests).await?;
    log::info!("embedded {} texts of {tokens} tokens in all", texts.len());
    off_thread(move || {
        let _lease = lease;
        for vector in texts.iter_mut().flatten() {
            vector.truncate(job.dimensions.and_then(Int::count).unwrap_or(usize::MAX));
            if job.normalizes && pooling != Pooling::None {
                normalize(vector);
            }
        }
        respond(&context, rest, Embeddings { texts, tokens })
    })
    .await
}

/// Dropping it, as happens when the client goes away, cancels the texts that are left.
async fn run(context: &Context, requests: Vec<Request>) -> Result<Vec<Vectors>> {
    let (sender, mut finished) = mpsc::unbounded_channel();
    let mut batch = EmbeddingBatch::start(&context.model, requests, move |text| _ = sender.send(text))?;
    let mut ending = context.caller.app.shutting_down.subscribe();
    while !batch.is_done() {
        let text = tokio::select! {
            _ = ending.wait_for(|ending| *ending) => {
                return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the server is shutting down"));
            }
            reason = context.connection().evicted() => return Err(reason),
            text = finished.recv() => text.ok_or(Error::Stopped)?,
        };
        batch.take(text)?;
    }
    Ok(batch.results)
}
