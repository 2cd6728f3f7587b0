//! Images in a chat, and what turns them into a model's input.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use shohin_engine::{Input, Token};

/// A PNG, JPEG, WebP or GIF file. Clones share it.
#[derive(Clone)]
pub struct Image(Arc<Contents>);

struct Contents {
    bytes: Vec<u8>,
    /// What it last became, so that a chat does not decode it again for every turn.
    prepared: Mutex<Option<Prepared>>,
}

struct Prepared {
    by: Weak<dyn ImageProcessor>,
    input: Arc<Input>,
}

impl Image {
    /// The image in these bytes. They are decoded, and any fault is reported, when a model is first asked about it.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Self {
        Self(Arc::new(Contents { bytes: bytes.into(), prepared: Mutex::default() }))
    }

    /// Reads a file.
    pub fn open(path: impl AsRef<std::path::Path>) -> std::io::Result<Self> {
        std::fs::read(path).map(Self::from_bytes)
    }

    /// The file's contents.
    pub fn bytes(&self) -> &[u8] {
        &self.0.bytes
    }

    pub(crate) fn prepare(&self, processor: &Arc<dyn ImageProcessor>) -> Result<Arc<Input>, String> {
        let by = Arc::downgrade(processor);
        let mut prepared = self.0.prepared.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = prepared.as_ref().filter(|known| known.by.ptr_eq(&by)) {
            return Ok(known.input.clone());
        }
        let input = Arc::new(processor.prepare(self.bytes())?);
        Ok(prepared.insert(Prepared { by, input }).input.clone())
    }
}

impl PartialEq for Image {
    fn eq(&self, other: &Self) -> bool {
        self.bytes() == other.bytes()
    }
}

impl Eq for Image {}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Image({} bytes)", self.bytes().len())
    }
}

/// What a model's chat template writes for an image.
pub struct Placeholder {
    /// The whole text.
    pub text: &'static str,
    /// The control token in that text which the image's own tokens replace.
    pub token: Token,
}

/// Decodes an image, and sizes it for one model's projector.
pub trait ImageProcessor: Send + Sync {
    /// How the model's prompts mark an image.
    fn placeholder(&self) -> &Placeholder;

    /// The tokens and the pictures that replace the placeholder's token, or what is wrong with the file.
    fn prepare(&self, bytes: &[u8]) -> Result<Input, String>;
}
