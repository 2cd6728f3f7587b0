//! Runs models: the forward pass, the KV cache, sampling and generation.
//!
//! [`Blueprint`] checks a model file and loads it onto a back end as a [`Model`], which knows only
//! tokens and logits. [`Engine`] puts a model on a thread of its own and turns [`Request`]s into
//! streams of [`Event`]s.

mod engine;
mod error;
mod generation;
mod language;
mod model;
mod request;
mod sampler;

pub use engine::{Engine, Ticket};
pub use error::{Error, Result};
pub use language::Language;
pub use model::{Blueprint, Config, Model, ModelInfo, Sequence, Span};
pub use request::{Event, Finish, GeneratedToken, Request, Summary};
pub use sampler::{LogProbabilities, Overrides, Sampler, Sampling, log_sum_exp};
pub use shohin_text::Token;
