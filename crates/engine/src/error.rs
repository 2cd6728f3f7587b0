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
    /// The tokens would not fit in the KV cache even if they had it to themselves.
    #[error(
        "{tokens} tokens need {:.1} MiB of KV cache, and its limit is {:.1} MiB; shorten the request or raise --cache-ram",
        mebibytes(*needed),
        mebibytes(*limit)
    )]
    MemoryExceeded {
        /// How many there are.
        tokens: usize,
        /// The bytes they take.
        needed: usize,
        /// The bytes there are.
        limit: usize,
    },
    /// The queue is full.
    #[error("{0} requests are running or waiting already; try again shortly, or raise --max-queue")]
    Busy(usize),
    /// The drafter was not made for the model; the text says how they differ.
    #[error("{0}; use a drafter that was made for this model")]
    DrafterMismatch(String),
    /// Loading a model failed in its attached drafter's file.
    #[error(transparent)]
    InDrafter(Box<Self>),
    /// The arithmetic overflowed.
    #[error("the model's output is not finite; its weights are damaged, so download or convert it again")]
    NotFinite,
    /// A step failed for all the requests in it; the text says why.
    #[error("{0}")]
    Step(String),
    /// The device was lost; the text says how, and what is being done.
    #[error("{0}")]
    Interrupted(String),
    /// The engine's thread could not start, or has died.
    #[error("the engine is not running")]
    Stopped,
}

fn mebibytes(bytes: usize) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}
