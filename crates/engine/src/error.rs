//! What can go wrong in loading or running a model.

/// A result whose error comes from the engine.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a model could not be loaded, or a request not served.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The model file is at fault.
    #[error(transparent)]
    File(#[from] shohin_formats::Error),
    /// The device is.
    #[error(transparent)]
    Backend(#[from] shohin_backend::Error),
    /// The vocabulary or the chat template is, or the messages given to it.
    #[error(transparent)]
    Text(#[from] shohin_text::Error),
    /// The request is; the text says how.
    #[error("{0}")]
    InvalidRequest(String),
    /// The tokens do not fit.
    #[error("{tokens} tokens do not fit in the context of {context}; shorten the prompt or raise -c")]
    ContextExceeded {
        /// How many there are.
        tokens: usize,
        /// How many fit.
        context: usize,
    },
    /// The arithmetic overflowed.
    #[error("the model's output is not finite; its weights are damaged, so download or convert it again")]
    NotFinite,
    /// The engine's thread could not start, or has died.
    #[error("the engine is not running")]
    Stopped,
}
