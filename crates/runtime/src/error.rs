//! The library's one error type. Its constructors are functions, so that they are no part of the library's interface.

use std::path::Path;

use shohin_engine::{Error as EngineError, SettingNames};
use shohin_formats::Error as FileError;

/// What the command line calls the engine's settings.
pub const FLAGS: SettingNames = SettingNames {
    context: "-c",
    kv_memory: "--cache-ram",
    queue: Some("--max-queue"),
    add_tokenizer: "put a tokenizer.json beside it, or name one with --tokenizer",
};

/// A result whose error comes from shohin.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure. Its message is one line, naming the cause and the fix.
#[derive(Clone, Debug, thiserror::Error)]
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
    /// What the error is about.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether it blames the file at `path`.
    pub(crate) fn is_about(&self, path: &Path) -> bool {
        self.message.starts_with(&format!("{}: ", path.display()))
    }
}

/// An error with this message.
pub fn new(kind: ErrorKind, message: impl ToString) -> Error {
    Error { kind, message: message.to_string() }
}

/// An error in answering. Its advice calls the settings by these `names`.
pub fn of_request(error: impl Into<shohin_chat::Error>, names: &SettingNames) -> Error {
    use shohin_chat::{Error as ChatError, TemplateError};
    let error = error.into();
    let kind = match &error {
        ChatError::Template(TemplateError::Stuck) => ErrorKind::Model,
        ChatError::Invalid(..) | ChatError::Image(_) | ChatError::Template(_) => ErrorKind::Request,
        ChatError::Engine(error) => kind_of(error),
    };
    new(kind, format!("{error}{}", error.advice(names)))
}

/// An error in loading the file at `path`, which is named if it is at fault.
pub fn of_loading(path: &Path, error: impl Into<EngineError>) -> Error {
    let error = error.into();
    let advice = file_advice(&error);
    match of_request(error, &FLAGS) {
        Error { kind: kind @ ErrorKind::Model, message } => {
            new(kind, format!("{}: {message}{advice}", path.display()))
        }
        other => other,
    }
}

/// Names the flag that would fix an error in a file, since the crates below know no flags.
fn file_advice(error: &EngineError) -> &'static str {
    match error {
        EngineError::File(error) | EngineError::Backend(shohin_backend::Error::File(error)) => match error {
            FileError::NotDownloaded(_) => ", or fetch it with -hf",
            FileError::NotATokenizer(_) => "; name another with --tokenizer",
            FileError::Lossy(_) => ", or convert with --force",
            _ => "",
        },
        EngineError::DrafterAsModel => ", and this one with -md",
        _ => "",
    }
}

fn kind_of(error: &EngineError) -> ErrorKind {
    match error {
        EngineError::InvalidRequest(_)
        | EngineError::NoTokenizer
        | EngineError::OnlyEmbeddings
        | EngineError::Text(shohin_text::Error::Grammar(_)) => ErrorKind::Request,
        EngineError::File(_)
        | EngineError::Backend(shohin_backend::Error::File(_))
        | EngineError::Text(_)
        | EngineError::DrafterAsModel
        | EngineError::DrafterMismatch(_)
        | EngineError::InDrafter(_)
        | EngineError::NotFinite => ErrorKind::Model,
        EngineError::Backend(_)
        | EngineError::Step(_)
        | EngineError::Interrupted(_)
        | EngineError::Stalled(_)
        | EngineError::Stopped => ErrorKind::Device,
        EngineError::ContextExceeded { .. } | EngineError::MemoryExceeded { .. } => {
            ErrorKind::ContextExceeded
        }
        EngineError::Busy(_) => ErrorKind::Busy,
    }
}

/// Names the device that failed, and the way to do without it.
pub(crate) fn unusable_device(name: &str, error: &shohin_backend::Error) -> shohin_backend::Error {
    shohin_backend::Error::Unavailable(format!("cannot use {name}: {error}; --device cpu does without it"))
}
