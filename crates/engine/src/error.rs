//! What can go wrong in loading or running a model.

/// A result whose error comes from the engine.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a model could not be loaded, or a request not served.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The model file is at fault.
    #[error(transparent)]
    File(#[from] shohin_formats::Error),
    /// The device is at fault.
    #[error(transparent)]
    Backend(#[from] shohin_backend::Error),
    /// The vocabulary or a grammar is at fault.
    #[error(transparent)]
    Text(#[from] shohin_text::Error),
    /// The file given as the model is a drafter that cannot run alone.
    #[error(
        "this file is a drafter for speculative decoding, not a model; name the model's own file instead"
    )]
    DrafterAsModel,
    /// A model that has no logits was asked to generate.
    #[error("this model only makes embeddings; use another model to chat or to complete text")]
    OnlyEmbeddings,
    /// Text was given to a model that only takes token ids.
    #[error("the model file has no tokenizer; give token ids")]
    NoTokenizer,
    /// The request is not valid; the text says why.
    #[error("{0}")]
    InvalidRequest(String),
    /// The tokens do not fit in the context.
    #[error("{tokens} tokens do not fit in the context of {context}; shorten the prompt")]
    ContextExceeded {
        /// The request's tokens.
        tokens: usize,
        /// The most that fit.
        context: usize,
    },
    /// The tokens would not fit in the KV cache even if they had it to themselves.
    #[error(
        "{tokens} tokens need {:.1} MiB of KV cache, and its limit is {:.1} MiB; shorten the request",
        mebibytes(*needed),
        mebibytes(*limit)
    )]
    MemoryExceeded {
        /// The request's tokens.
        tokens: usize,
        /// The bytes that their KV takes.
        needed: usize,
        /// The bytes that all KV may take.
        limit: usize,
    },
    /// The queue is full.
    #[error("{0} requests are running or waiting already; try again shortly")]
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
    /// The engine has work, and has made no progress for this many seconds.
    #[error("the engine has work and has not advanced for {0} seconds")]
    Stalled(u64),
    /// The engine's thread could not start, or has died.
    #[error("the engine is not running")]
    Stopped,
}

/// What a front end calls the settings that can fix an [`Error`]. The engine itself knows no flags or options.
pub struct SettingNames {
    /// The length of the context.
    pub context: &'static str,
    /// The memory for KV.
    pub kv_memory: &'static str,
    /// The length of the queue, if it can be set.
    pub queue: Option<&'static str>,
    /// How to give a model a tokenizer.
    pub add_tokenizer: &'static str,
}

impl Error {
    /// A suffix for the message that names the setting to change; empty if no setting would help.
    pub fn advice(&self, names: &SettingNames) -> String {
        match (self, names.queue) {
            (Self::ContextExceeded { .. }, _) => format!(" or raise {}", names.context),
            (Self::MemoryExceeded { .. }, _) => format!(" or raise {}", names.kv_memory),
            (Self::Busy(_), Some(queue)) => format!(", or raise {queue}"),
            (Self::NoTokenizer, _) => format!(", or {}", names.add_tokenizer),
            _ => String::new(),
        }
    }
}

fn mebibytes(bytes: usize) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}
