//! Errors, in the shapes that each API's clients read.

use std::fmt::Display;

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use shohin_engine::Error;
use shohin_runtime::FLAGS;

use crate::api::Dialect;

const UNKNOWN_MODEL: &str = "model_not_found";

pub type Result<T> = std::result::Result<T, ApiError>;

#[derive(Clone, Debug)]
pub struct ApiError {
    status: StatusCode,
    pub message: String,
    /// The path of the field at fault. The message starts with it, unless the prompt was too long.
    param: Option<String>,
    /// OpenAI's name for the error, where clients act on one. Otherwise the code is the status, as in llama-server.
    code: Option<&'static str>,
    /// The sizes of the prompt and of the context, if the prompt is too long.
    overflow: Option<(usize, usize)>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), param: None, code: None, overflow: None }
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// A 400 that blames the field `name`.
    pub fn field(name: &str, fault: impl ToString) -> Self {
        Self::invalid(format!("{:.300}", fault.to_string())).within(name)
    }

    pub fn required(name: &str) -> Self {
        Self::field(name, "this field is required")
    }

    pub fn unsupported(name: &str) -> Self {
        Self::field(name, "this is not supported; leave it out")
    }

    /// A 400, as from llama-server.
    pub fn unknown_model(message: impl ToString) -> Self {
        Self { param: Some("model".to_owned()), ..Self::invalid(message).with_code(UNKNOWN_MODEL) }
    }

    pub fn is_unknown_model(&self) -> bool {
        self.code == Some(UNKNOWN_MODEL)
    }

    /// Whether the request itself is at fault, in a way that trying again would not mend.
    pub fn is_mistake(&self) -> bool {
        self.status == StatusCode::BAD_REQUEST
    }

    /// Puts `parent` before the path of the field that it blames. Other errors than a client's mistakes have no field.
    pub fn within(self, parent: impl Display) -> Self {
        if !self.is_mistake() || self.is_overflow() {
            return self;
        }
        let (separator, param) = match &self.param {
            None => (": ", parent.to_string()),
            Some(inner) if inner.starts_with('[') => ("", format!("{parent}{inner}")),
            Some(inner) => (".", format!("{parent}.{inner}")),
        };
        Self { message: format!("{parent}{separator}{}", self.message), param: Some(param), ..self }
    }

    /// The wording is llama-server's, which clients look for to know when to shorten a chat.
    pub fn too_long(tokens: usize, is_exact: bool, context: usize) -> Self {
        let bound = if is_exact { "" } else { "at least " };
        let message = format!(
            "the request ({bound}{tokens} tokens) exceeds the available context size ({context} tokens); shorten it or raise -c"
        );
        Self::invalid(message).overflowing(tokens, context)
    }

    /// Marks it as an error that a shorter prompt would mend.
    pub fn overflowing(self, tokens: usize, window: usize) -> Self {
        Self { overflow: Some((tokens, window)), ..self.with_code("context_length_exceeded") }
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn is_overflow(&self) -> bool {
        self.overflow.is_some()
    }

    /// If the prompt was too long, blames the route's `field` for that.
    pub fn blaming_overflow_on(mut self, field: &str) -> Self {
        if self.is_overflow() {
            self.param = Some(field.to_owned());
        }
        self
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

    /// The error in the shape of OpenAI and llama-server.
    pub fn body(&self) -> Value {
        let code = self.code.map_or(self.status.as_u16().into(), Value::from);
        let mut error =
            json!({"code": code, "message": self.message, "type": self.kind(), "param": self.param});
        if let Some((tokens, context)) = self.overflow {
            error["type"] = "exceed_context_size_error".into();
            error["n_prompt_tokens"] = tokens.into();
            error["n_ctx"] = context.into();
        }
        json!({"error": error})
    }

    pub fn ollama_body(&self) -> Value {
        json!({"error": self.message})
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
        let status = match error {
            Error::ContextExceeded { tokens, context } => return Self::too_long(tokens, true, context),
            Error::InvalidRequest(_)
            | Error::OnlyEmbeddings
            | Error::NoTokenizer
            | Error::Text(_)
            | Error::MemoryExceeded { .. } => StatusCode::BAD_REQUEST,
            Error::Busy(_) | Error::Interrupted(_) | Error::Stalled(_) => StatusCode::SERVICE_UNAVAILABLE,
            _ => {
                log::error!("{error}");
                StatusCode::INTERNAL_SERVER_ERROR
            }
        };
        Self::new(status, format!("{error}{}", error.advice(&FLAGS)))
    }
}

impl From<shohin_chat::Error> for ApiError {
    fn from(error: shohin_chat::Error) -> Self {
        match error {
            shohin_chat::Error::Engine(error) => error.into(),
            shohin_chat::Error::Invalid(field, fault) => Self::invalid(fault).within(field),
            other => Self::invalid(other),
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

/// Gives an error the shape that a `dialect` has for it, and leaves any other response as it is.
pub fn reword(mut response: Response, dialect: Dialect) -> Response {
    let Some(error) = response.extensions_mut().remove::<ApiError>() else { return response };
    let body = match dialect {
        Dialect::OpenAi => return response,
        Dialect::Anthropic => error.anthropic_body(),
        Dialect::Ollama => error.ollama_body(),
    };
    if dialect == Dialect::Ollama && error.is_unknown_model() {
        *response.status_mut() = StatusCode::NOT_FOUND;
    }
    response.headers_mut().remove(header::CONTENT_LENGTH);
    *response.body_mut() = body.to_string().into();
    response
}
