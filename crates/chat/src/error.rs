//! Why a chat could not be turned into a prompt, or answered.

use shohin_engine::SettingNames;

/// A result whose error is about a chat.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a chat could not be answered.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The chat contradicts itself, or passes a limit. The first part is the field at fault.
    #[error("{0}: {1}")]
    Invalid(&'static str, String),
    /// An image cannot be read; the text says why.
    #[error("{0}")]
    Image(String),
    /// The template is broken, or refused the chat.
    #[error(transparent)]
    Template(#[from] TemplateError),
    /// The engine refused the request, or failed.
    #[error(transparent)]
    Engine(#[from] shohin_engine::Error),
}

impl Error {
    /// See [`shohin_engine::Error::advice`].
    pub fn advice(&self, names: &SettingNames) -> String {
        if let Self::Engine(error) = self { error.advice(names) } else { String::new() }
    }
}

/// Why a chat template gave no prompt.
#[derive(Clone, Debug, thiserror::Error)]
pub enum TemplateError {
    /// It is not valid Jinja, or it refused the messages.
    #[error("the chat template failed: {0}")]
    Failed(String),
    /// It used up its allowance of work and memory, which was so many steps.
    #[error(
        "the chat template needs more than {0} steps for this chat: it loops, or builds a huge list or text; send fewer messages, or use another template"
    )]
    Runaway(u64),
    /// It did not finish its sample chats in time, and its thread is still running.
    #[error(
        "the chat template does not finish a chat of a few words: it builds a huge list; use another template"
    )]
    Stuck,
}
