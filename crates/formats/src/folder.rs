//! The small files beside a model.

use std::path::{Component, Path, PathBuf};

use serde::de::DeserializeOwned;

use crate::{Error, Result, decode_text, json};

/// The folder that `file` is in.
pub fn of(file: &Path) -> &Path {
    file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The path of the file `name`, which the file `referrer` mentions. It must exist, inside `folder`.
pub fn inside(folder: &Path, name: &str, referrer: &str) -> Result<PathBuf> {
    let stays_inside =
        Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    let path = folder.join(name);
    if !stays_inside {
        Err(Error::Malformed(format!("{referrer} names {name:?}, which is outside the folder")))
    } else if !path.is_file() {
        Err(Error::NotAModel(format!(
            "{referrer} names {name:?}, which is missing; download it into the same folder"
        )))
    } else {
        Ok(path)
    }
}

/// Reads a text file in `folder`. `None` if there is no such file.
pub fn read_text(folder: &Path, name: &str) -> Result<Option<String>> {
    let bytes = match std::fs::read(folder.join(name)) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
        other => other.map_err(|error| Error::Io(name.to_owned(), error))?,
    };
    decode_text(&bytes).map(Some).map_err(|fault| Error::NotAModel(format!("cannot read {name}: {fault}")))
}

pub fn read_json<T: DeserializeOwned>(folder: &Path, name: &str) -> Result<Option<T>> {
    read_text(folder, name)?.map(|text| json::from_text(name, &text)).transpose()
}

pub fn require_json<T: DeserializeOwned>(folder: &Path, name: &str) -> Result<T> {
    read_json(folder, name)?.ok_or_else(|| {
        Error::NotAModel(format!("the folder has no {name}; download it from the model's repository"))
    })
}
