//! Text on its way into and out of a model: tokenizers, chat templates, streamed output with its reasoning
//! and tool calls, and grammars.

mod answer;
mod chat;
mod guide;
mod stream;
mod tokenizer;
mod tools;

pub use answer::{AnswerParser, Part, Start, THINK_OPEN};
pub use chat::{Chat, ChatFormat, ChatTemplate, Effort, Prompt};
pub use guide::{Allowed, Calls, Format, Grammars, Guide, Rules};
pub use stream::TextStream;
pub use tokenizer::{Pieces, Scheme, Specials, TokenKind, Tokenizer, Vocabulary, byte_char, unmask};
pub use tools::{Call, CallSyntax, Tool};

/// An index into a vocabulary.
pub type Token = u32;

/// A result whose error is about text.
pub type Result<T> = std::result::Result<T, Error>;

/// Why text could not be prepared.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The vocabulary names a way of cutting text into words that we lack.
    #[error(
        "the pre-tokenizer {0:?} is not supported; use a model with qwen2, qwen35, smollm, llama-bpe or gpt-2"
    )]
    UnknownSplit(String),
    /// The vocabulary contradicts itself.
    #[error("the vocabulary is damaged: {0}; download or convert the model again")]
    Vocabulary(String),
    /// The template is not valid Jinja, or it refused the messages.
    #[error("the chat template failed: {0}")]
    Template(String),
    /// A grammar or a schema cannot be enforced.
    #[error("{0}")]
    Grammar(String),
}
