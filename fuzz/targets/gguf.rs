//! The header of a GGUF file, as a model and as a drafter.

#![no_main]

use std::sync::LazyLock;

use shohin_fuzz::{answer, check, options, seeds, tiny_model, write_padded};
use tempfile::{NamedTempFile, TempPath};

static TARGET: LazyLock<TempPath> = LazyLock::new(|| tiny_model().gguf().temporary());

libfuzzer_sys::fuzz_target!(init: seeds::write_corpus("gguf", seeds::headers()), |header: &[u8]| {
    let file = NamedTempFile::new().unwrap();
    write_padded(file.path(), header, 1 << 20);
    let mut options = options();
    if check(answer(file.path(), &options, "hello")).is_none() {
        options.drafter = Some(file.path().to_owned());
        check(answer(&TARGET, &options, "hello"));
    }
});
