//! Text from a file or a pipe.

use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use shohin_formats::decode_text;

/// The text of a file, or of standard input for `-`. Line breaks become `\n`, and as in llama.cpp a
/// final one is dropped.
pub fn read(path: &Path) -> Result<String> {
    let (bytes, name) = if path == "-" {
        let mut bytes = Vec::new();
        (io::stdin().read_to_end(&mut bytes).map(|_| bytes), "standard input".to_owned())
    } else {
        (std::fs::read(path), path.display().to_string())
    };
    let text =
        bytes.map_err(Into::into).and_then(|bytes| decode_text(&bytes).map_err(|fault| anyhow!(fault)));
    let text = text.with_context(|| format!("cannot read {name}"))?;
    Ok(text.strip_suffix('\n').unwrap_or(&text).to_owned())
}
