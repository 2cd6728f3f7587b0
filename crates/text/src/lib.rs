//! Text on its way into and out of a model: tokenizers, streamed output with its reasoning and tool calls, and grammars.

mod answer;
mod guide;
mod json;
mod stream;
mod tokenizer;
mod tools;

pub use answer::{AnswerParser, Part, Section, THINK_CLOSE, THINK_OPEN};
pub use guide::{Allowed, Calls, Format, Grammars, Guide, Interrupter, Rules};
pub use json::{json_bytes, leading_members, whole_number};
pub use stream::TextStream;
pub use tokenizer::{
    MemoryCheck, Scheme, SentencePieceConfig, Specials, TokenKind, TokenTable, Tokenizer, WordPieceConfig,
    byte_char, is_mask_char, unmask,
};
pub use tools::{CALL_CLOSE, CALL_OPEN, CallSyntax, Tool, ToolCall};

/// An index into a vocabulary.
pub type Token = u32;

/// A result whose error is about text.
pub type Result<T> = std::result::Result<T, Error>;

/// Why text could not be prepared.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The vocabulary names a pre-tokenizer that is not implemented.
    #[error(
        "the pre-tokenizer {0:?} is not supported; use a model with qwen2, qwen35, smollm, llama-bpe or gpt-2"
    )]
    UnknownSplit(String),
    /// The vocabulary contradicts itself.
    #[error("the vocabulary is damaged: {0}; download or convert the model again")]
    DamagedVocabulary(String),
    /// A grammar or a schema cannot be enforced.
    #[error("{0}")]
    Grammar(String),
}
