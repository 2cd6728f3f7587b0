//! A command line, with a word on each line. It is parsed and not run.

#![no_main]

use shohin_fuzz::seeds;

libfuzzer_sys::fuzz_target!(init: seeds::write_corpus("flags", seeds::flags()), |line: &str| {
    let words: Vec<_> = ["shohin"].into_iter().chain(line.lines()).collect();
    if let Err(error) = shohin_cli::parse(&words) {
        assert!(!error.to_string().is_empty());
    }
});
