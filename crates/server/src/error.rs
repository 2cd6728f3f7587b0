//! Errors, in the shape that OpenAI's and llama-server's clients read.

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use shohin_engine::Error;

pub type Result<T> = std::result::Result<T, ApiError>;

pub struct ApiError {
    status: StatusCode,
    pub body: Box<Value>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        let kind = match status {
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::SERVICE_UNAVAILABLE => "unavailable_error",
            _ if status.is_client_error() => "invalid_request_error",
            _ => "server_error",
        };
        let body = json!({"error": {"code": status.as_u16(), "message": message.to_string(), "type": kind}});
        Self { status, body: Box::new(body) }
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        match error {
            Error::ContextExceeded { tokens, context } => {
                let mut refusal = Self::invalid(error);
                let fields = &mut refusal.body["error"];
                fields["type"] = "exceed_context_size_error".into();
                fields["n_prompt_tokens"] = tokens.into();
                fields["n_ctx"] = context.into();
                refusal
            }
            Error::InvalidRequest(_) | Error::Text(_) | Error::MemoryExceeded { .. } => Self::invalid(error),
            Error::Busy(_) => Self::new(StatusCode::SERVICE_UNAVAILABLE, error),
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
        (self.status, retry, Json(self.body)).into_response()
    }
}
