//! What several APIs have in common, in their requests and in their answers.

pub mod content;
pub mod embeddings;
mod fields;
pub mod fim;
mod format;
pub mod images;
mod logit_bias;
mod offers;
pub mod prompts;
pub mod report;
mod sampling;
pub mod tokenizing;
pub mod tools;
mod unsupported;

pub use self::fields::{Choices, CommonFields, MAX_CHOICES, TopTokens};
pub use self::offers::{capability_names, model_name};
