//! The library's one error type.

use std::path::Path;

use shohin_engine::Error as EngineError;

/// A result whose error comes from shohin.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure. Its message is one line, naming the cause and the fix.
///
/// ```
/// use shohin::{ErrorKind, Model, Options};
///
/// let error = Model::load("nowhere.gguf", &Options::default()).err().expect("there is no such file");
/// assert_eq!(error.kind(), ErrorKind::Model);
/// assert!(error.to_string().contains("nowhere.gguf"));
/// # Ok::<(), shohin::Error>(())
/// ```
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// What an [`Error`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The model could not be fetched.
    Hub,
    /// The model's file is unreadable, damaged or not supported.
    Model,
    /// The machine lacks the memory, disk, threads, instructions or GPU asked for, or the GPU has failed.
    Device,
    /// The prompt or a setting is not valid.
    Request,
    /// The prompt is longer than the context, or than the KV cache can hold.
    ContextExceeded,
    /// Too many requests are running and waiting.
    Busy,
}

impl Error {
    /// What it is about.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(kind: ErrorKind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string() }
    }

    /// Not a `From`, which would make the engine's types part of the public interface.
    pub(crate) fn of_engine(error: EngineError) -> Self {
        let kind = match &error {
            EngineError::File(_)
            | EngineError::Backend(shohin_backend::Error::File(_))
            | EngineError::DrafterMismatch(_)
            | EngineError::InDrafter(_)
            | EngineError::NotFinite => ErrorKind::Model,
            EngineError::Backend(_)
            | EngineError::Step(_)
            | EngineError::Interrupted(_)
            | EngineError::Stopped => ErrorKind::Device,
            EngineError::InvalidRequest(_) | EngineError::Text(shohin_text::Error::Template(_)) => {
                ErrorKind::Request
            }
            EngineError::Text(_) => ErrorKind::Model,
            EngineError::ContextExceeded { .. } | EngineError::MemoryExceeded { .. } => {
                ErrorKind::ContextExceeded
            }
            EngineError::Busy(_) => ErrorKind::Busy,
        };
        Self::new(kind, error)
    }

    /// As [`of_engine`](Self::of_engine), naming the file if it is at fault.
    pub(crate) fn of_loading(path: &Path, error: impl Into<EngineError>) -> Self {
        match Self::of_engine(error.into()) {
            Self { kind: kind @ ErrorKind::Model, message } => {
                Self::new(kind, format!("{}: {message}", path.display()))
            }
            other => other,
        }
    }
}
