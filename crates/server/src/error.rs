//! Errors, in the shapes that each API's clients read.

use axum::Json;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use shohin_engine::Error;

pub type Result<T> = std::result::Result<T, ApiError>;

#[derive(Clone, Debug)]
pub struct ApiError {
    status: StatusCode,
    pub message: String,
    /// The prompt's tokens and the context's, if the one is too long for the other.
    overflow: Option<(usize, usize)>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), overflow: None }
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// The wording is llama-server's, which clients look for to know when to shorten a chat.
    pub fn too_long(tokens: usize, is_exact: bool, context: usize) -> Self {
        let bound = if is_exact { "" } else { "at least " };
        let message = format!(
            "the request ({bound}{tokens} tokens) exceeds the available context size ({context} tokens); shorten it or raise -c"
        );
        Self::invalid(message).overflowing(tokens, context)
    }

    /// Marks it as one that a shorter prompt would mend.
    pub fn overflowing(self, tokens: usize, window: usize) -> Self {
        Self { overflow: Some((tokens, window)), ..self }
    }

    fn kind(&self) -> &'static str {
        match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::NOT_IMPLEMENTED => "not_supported_error",
            StatusCode::SERVICE_UNAVAILABLE => "unavailable_error",
            status if status.is_client_error() => "invalid_request_error",
            _ => "server_error",
        }
    }

    /// As OpenAI and llama-server give it.
    pub fn body(&self) -> Value {
        let mut error = json!({"code": self.status.as_u16(), "message": self.message, "type": self.kind()});
        if let Some((tokens, context)) = self.overflow {
            error["type"] = "exceed_context_size_error".into();
            error["n_prompt_tokens"] = tokens.into();
            error["n_ctx"] = context.into();
        }
        json!({"error": error})
    }

    pub fn anthropic_body(&self) -> Value {
        let kind = match self.status {
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
            status if status.is_server_error() => "api_error",
            _ => self.kind(),
        };
        // Claude Code compacts its chat when it reads this.
        let too_long = self
            .overflow
            .map(|(tokens, context)| format!("prompt is too long: {tokens} tokens > {context} maximum"));
        json!({"type": "error", "error": {"type": kind, "message": too_long.as_ref().unwrap_or(&self.message)}})
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        match error {
            Error::ContextExceeded { tokens, context } => Self::too_long(tokens, true, context),
            Error::InvalidRequest(_) | Error::Text(_) | Error::MemoryExceeded { .. } => Self::invalid(error),
            Error::Busy(_) | Error::Interrupted(_) => Self::new(StatusCode::SERVICE_UNAVAILABLE, error),
            _ => {
                log::error!("{error}");
                Self::new(StatusCode::INTERNAL_SERVER_ERROR, error)
            }
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let retry = (self.status == StatusCode::SERVICE_UNAVAILABLE).then_some([(header::RETRY_AFTER, "1")]);
        let mut response = (self.status, retry, Json(self.body())).into_response();
        response.extensions_mut().insert(self);
        response
    }
}

/// Gives every error on Anthropic's routes Anthropic's shape, wherever it arose.
pub async fn reword(request: Request, next: Next) -> Response {
    let is_anthropic = request.uri().path().starts_with("/v1/messages");
    let mut response = next.run(request).await;
    if let Some(error) = response.extensions_mut().remove::<ApiError>().filter(|_| is_anthropic) {
        response.headers_mut().remove(header::CONTENT_LENGTH);
        *response.body_mut() = error.anthropic_body().to_string().into();
    }
    response
}
