//! OpenAI's three APIs.

mod chat;
mod completions;
pub mod embeddings;
mod envelope;
pub mod responses;
mod settings;

pub use self::chat::ChatRequest;
pub use self::completions::CompletionsRequest;
pub use self::responses::ResponsesRequest;
