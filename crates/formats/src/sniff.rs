//! Opening a weights file, and recognising what failed downloads leave under its name.

use std::fs::File;
use std::io::Seek;
use std::path::Path;

use crate::{Error, Result, Source};

/// An open file with its length and its first bytes.
pub struct Opened {
    pub file: File,
    pub length: u64,
    pub start: Vec<u8>,
}

impl Opened {
    /// The file, to be read from its start.
    pub fn rewound(mut self) -> Result<File> {
        self.file.rewind().map(|()| self.file).map_err(|error| Error::Io("the file".to_owned(), error))
    }
}

pub fn open(path: &Path) -> Result<Opened> {
    let refused = |error: std::io::Error| match error.kind() {
        std::io::ErrorKind::NotFound => Error::NotDownloaded(format!(
            "there is no file {}; check the path",
            path.file_name().unwrap_or_default().display()
        )),
        _ => Error::Io(path.display().to_string(), error),
    };
    let file = File::open(path).map_err(refused)?;
    let length = file.metadata().map_err(refused)?.len();
    Ok(Opened { start: first_bytes(&file, length, refused)?, file, length })
}

/// Reads the first bytes of a file, and refuses the file if they show a failed download.
pub fn first_bytes(
    source: &dyn Source,
    length: u64,
    refused: impl FnOnce(std::io::Error) -> Error,
) -> Result<Vec<u8>> {
    let mut start = vec![0; length.min(256) as usize];
    source.read_at(0, &mut start).map_err(refused)?;
    failed_download(&start).map_or(Ok(start), |message| Err(Error::NotDownloaded(message.to_owned())))
}

fn failed_download(start: &[u8]) -> Option<&'static str> {
    const HTML_STARTS: [&[u8]; 5] = [b"<!doctype", b"<html", b"<head", b"<?xml", b"<!--"];
    let text = start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(start).trim_ascii_start().to_ascii_lowercase();
    if start.is_empty() {
        Some("the file is empty; download it again")
    } else if text.starts_with(b"version https://git-lfs") {
        Some("the file is a Git LFS pointer, not the model; run `git lfs pull`")
    } else if HTML_STARTS.iter().any(|tag| text.starts_with(tag)) {
        Some("the file is an HTML page, not a model; download the link with /resolve/ in it, not /blob/")
    } else {
        None
    }
}
