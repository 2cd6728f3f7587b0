//! What can be wrong with a model file. Each message is one line: the cause, then the fix. Messages name no
//! command-line flags: a front end adds those.

/// A result whose error is a fault of a model file.
pub type Result<T> = std::result::Result<T, Error>;

/// A fault of a model file.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The operating system refused a read.
    #[error("cannot read {0}: {1}")]
    Io(String, std::io::Error),
    /// The operating system refused a write.
    #[error("cannot write the output: {0}")]
    Output(std::io::Error),
    /// The file ends before its contents do.
    #[error("the file is cut short: {0}; download it again")]
    Truncated(String),
    /// The file is not a model; the text says what it is, and what to do.
    #[error("{0}")]
    NotAModel(String),
    /// The file is missing, or is what a failed download leaves; the text says which, and what to do.
    #[error("{0}")]
    NotDownloaded(String),
    /// The named file is in no tokenizer format.
    #[error("{0} is neither a tokenizer.json nor a whole SentencePiece model")]
    NotATokenizer(String),
    /// The file contradicts itself or its format.
    #[error("{0}; the file is damaged or was badly converted, so download or convert it again")]
    Malformed(String),
    /// Weights cannot be packed in a low-bit type without loss.
    #[error("{0}")]
    Lossy(String),
    /// The file is valid but needs something that shohin lacks; the text says what to use instead.
    #[error("{0}")]
    Unsupported(String),
}
