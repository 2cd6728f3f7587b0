//! A file of the cache on disk. Whatever it holds, the answer must be the one that no cache gives.

#![no_main]

use std::sync::LazyLock;

use shohin_engine::CacheFolder;
use shohin_fuzz::{SavedCache, seeds};

static SAVED: LazyLock<SavedCache> = LazyLock::new(SavedCache::make);

libfuzzer_sys::fuzz_target!(init: seeds::plant("cache_files", seeds::cache_files()), |input: &[u8]| {
    let Some((&which, bytes)) = input.split_first() else { return };
    let folder = tempfile::tempdir().unwrap();
    let cache = CacheFolder::create(folder.path()).unwrap();
    for (index, (name, sound)) in SAVED.files.iter().enumerate() {
        let path = folder.path().join(name);
        // The input overwrites the start of one file, which it also cuts short if `which` says so.
        let rest = sound.get(bytes.len()..).filter(|_| which < 128).unwrap_or_default();
        let is_chosen = index == usize::from(which) % SAVED.files.len();
        std::fs::write(path, if is_chosen { [bytes, rest].concat() } else { sound.clone() }).unwrap();
    }
    cache.holdings().unwrap();
    SAVED.check_answer(folder.path());
});
