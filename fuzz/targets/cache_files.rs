//! A damaged file in the disk cache. Whatever it holds, the answer must equal the answer without a cache.

#![no_main]

use std::sync::LazyLock;

use shohin_engine::CacheFolder;
use shohin_fuzz::{SavedCache, seeds};

static SAVED: LazyLock<SavedCache> = LazyLock::new(SavedCache::make);

libfuzzer_sys::fuzz_target!(init: seeds::write_corpus("cache_files", seeds::cache_files()), |input: &[u8]| {
    let Some((&which, bytes)) = input.split_first() else { return };
    let folder = tempfile::tempdir().unwrap();
    let cache = CacheFolder::create(folder.path()).unwrap();
    for (index, (name, valid)) in SAVED.files.iter().enumerate() {
        let path = folder.path().join(name);
        // The input overwrites the start of one file, which it also cuts short if `which` says so.
        let rest = valid.get(bytes.len()..).filter(|_| which < 128).unwrap_or_default();
        let is_chosen = index == usize::from(which) % SAVED.files.len();
        std::fs::write(path, if is_chosen { [bytes, rest].concat() } else { valid.clone() }).unwrap();
    }
    cache.usage().unwrap();
    SAVED.check_answer(folder.path());
});
