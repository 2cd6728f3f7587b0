//! A checkpoint's folder, with its tokenizer and any adapter.

#![no_main]

use shohin_engine::{ModelLoader, Vocabulary};
use shohin_formats::{Adapter, ModelFile, read_tokenizer};
use shohin_fuzz::{check, folder, seeds};
use shohin_text::Specials;

libfuzzer_sys::fuzz_target!(init: seeds::write_corpus("importers", seeds::checkpoints()), |input: &[u8]| {
    let scratch = tempfile::tempdir().unwrap();
    let path = &scratch.path().join("model");
    std::fs::create_dir(path).unwrap();
    folder::unpack(input, path);

    if let Some(file) = check(ModelFile::open_with(path, check(Adapter::open(path)).as_ref())) {
        check(ModelLoader::new(&file));
        for tensor in file.tensors.values().filter(|tensor| tensor.rows() > 0) {
            check(tensor.read_rows(tensor.rows() - 1..tensor.rows(), &mut Vec::new()));
        }
    }
    if let Some(keys) = check(read_tokenizer(path, 0)) {
        let tokens = keys.require::<Vec<&str>>("tokenizer.ggml.tokens").map_or(0, |tokens| tokens.len());
        if let Some(vocabulary) = check(Vocabulary::read(&keys, tokens)) {
            check(vocabulary.encode_prompt("Héllo  there,\n12 盆栽<|im_end|>", Specials::Parse));
        }
    }
});
