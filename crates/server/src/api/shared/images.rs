//! Gets the images that a request holds or names, within the memory that requests may hold.

use std::cell::{Cell, RefCell};
use std::io::Read;

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use shohin_chat::Image;
use url::Url;

use crate::caller::Context;
use crate::connections::Lease;
use crate::error::{ApiError, Result};

/// Above what any client sends. Each may take seconds to decode, however few bytes it has.
const MAX_IMAGES: usize = 256;
/// For an image that is fetched or opened. It is the limit of a whole body.
const MAX_FILE_BYTES: usize = 32 << 20;
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// Reads the images of one request.
pub struct ImageReader<'a> {
    context: &'a Context,
    count: Cell<usize>,
    lease: RefCell<Lease>,
}

impl<'a> ImageReader<'a> {
    pub fn new(context: &'a Context) -> Self {
        Self { context, count: Cell::new(0), lease: context.connection().lease("its images").into() }
    }

    pub fn is_possible(&self) -> bool {
        self.context.model.processor.reads_images()
    }

    /// `source` is a `data:` URL, bare base64, or an address that the server's flags allow. The image is decoded here, so
    /// that any fault can be blamed on its field.
    pub fn read(&self, source: &str) -> Result<Image> {
        self.context.connection().check_open()?;
        if self.count.replace(self.count.get() + 1) >= MAX_IMAGES {
            let fault = format!("a request can have at most {MAX_IMAGES} images");
            return Err(ApiError::new(axum::http::StatusCode::PAYLOAD_TOO_LARGE, fault));
        }
        let image = Image::from_bytes(self.bytes(source.trim())?);
        let prepared = self.context.model.processor.prepare_image(&image)?;
        self.lease.borrow_mut().grow(image.bytes().len() + prepared.picture_bytes())?;
        Ok(image)
    }

    fn bytes(&self, source: &str) -> Result<Vec<u8>> {
        let Some((scheme, rest)) = source.split_once(':') else { return from_base64(source) };
        match scheme.to_lowercase().as_str() {
            "data" => from_base64(
                rest.split_once(";base64,")
                    .ok_or_else(|| ApiError::invalid("a data URL must be in base64"))?
                    .1,
            ),
            "file" => self.open(rest.trim_start_matches("//")),
            "http" | "https" => self.fetch(source),
            _ => Err(ApiError::invalid("expected an image as a data URL or in base64")),
        }
    }

    fn open(&self, name: &str) -> Result<Vec<u8>> {
        let refusal =
            "the server opens no files; send the image as a data URL, or start it with --media-path";
        let folder = self.context.config().media_path.as_ref().ok_or_else(|| ApiError::invalid(refusal))?;
        // Links are followed first. One message for every failure tells nothing of what lies outside the folder.
        let path =
            folder.join(name).canonicalize().ok().filter(|path| path.starts_with(folder) && path.is_file());
        let file = path.and_then(|path| std::fs::File::open(path).ok());
        read_all(
            file.ok_or_else(|| ApiError::invalid(format!("there is no file {name:.100?} in --media-path")))?,
        )
    }

    fn fetch(&self, address: &str) -> Result<Vec<u8>> {
        let url = Url::parse(address)
            .map_err(|error| ApiError::invalid(format!("the image's address is not valid: {error}")))?;
        let origin = url.origin().ascii_serialization();
        if !self.context.config().media_origins.iter().any(|allowed| allowed.matches(&origin)) {
            return Err(ApiError::invalid(format!(
                "the server fetches nothing from {origin:.100}; send the image as a data URL, or start it with --media-origin"
            )));
        }
        let failed = |cause: &dyn std::fmt::Display| {
            ApiError::invalid(format!("the image could not be fetched: {cause}"))
        };
        let agent = shohin_hub::agent_for(&url).map_err(|error| failed(&error))?;
        // A redirect could lead to a site that is not allowed.
        let response = agent
            .get(url.as_str())
            .config()
            .max_redirects(0)
            .build()
            .call()
            .map_err(|error| failed(&error))?;
        if !response.status().is_success() {
            return Err(failed(&format_args!("the answer was HTTP {}", response.status().as_u16())));
        }
        read_all(response.into_body().into_reader())
    }
}

/// Tools such as `base64` break their output into lines.
fn from_base64(text: &str) -> Result<Vec<u8>> {
    let joined = String::from_iter(text.split_ascii_whitespace());
    BASE64
        .decode(joined)
        .map_err(|error| ApiError::invalid(format!("the image is not valid base64: {error}")))
}

fn read_all(source: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match source.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes) {
        Ok(..=MAX_FILE_BYTES) => Ok(bytes),
        Ok(_) => {
            Err(ApiError::invalid(format!("the image is over the limit of {} MiB", MAX_FILE_BYTES >> 20)))
        }
        Err(error) => Err(ApiError::invalid(format!("the image could not be read: {error}"))),
    }
}
