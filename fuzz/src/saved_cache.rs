//! A valid disk cache, for a fuzz target to damage.

use std::ffi::OsString;
use std::fs;
use std::path::Path;

use tempfile::TempPath;

use crate::{answer, options, tiny_model};

pub struct SavedCache {
    /// The names and contents of its pages and states.
    pub files: Vec<(OsString, Vec<u8>)>,
    model: TempPath,
    cold_answer: String,
}

impl SavedCache {
    pub fn make() -> Self {
        let model = tiny_model().gguf().temporary();
        let folder = tempfile::tempdir().unwrap();
        let cold_answer = answer_with(&model, folder.path());
        let entries = fs::read_dir(&folder).unwrap().map(Result::unwrap);
        let mut files: Vec<_> =
            entries.map(|entry| (entry.file_name(), fs::read(entry.path()).unwrap())).collect();
        files.sort();
        Self { files, model, cold_answer }
    }

    pub fn check_answer(&self, folder: &Path) {
        assert_eq!(answer_with(&self.model, folder), self.cold_answer);
    }
}

fn answer_with(model: &Path, folder: &Path) -> String {
    let mut options = options();
    options.cache_dir = Some(folder.to_owned());
    // The prompt is longer than a KV page, so that a whole page is saved.
    answer(model, &options, &"0123456789".repeat(14)).unwrap()
}
