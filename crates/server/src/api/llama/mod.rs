//! llama-server's own routes.

mod completion;
pub mod embedding;
mod infill;
pub mod models;
pub mod status;
pub mod text;

pub use self::completion::CompletionRequest;
pub use self::infill::InfillRequest;
