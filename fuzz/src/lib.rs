//! What the targets share.

pub mod folder;
mod saved_cache;
pub mod seeds;

use std::fs::File;
use std::io::Write;
use std::path::Path;

use shohin::{Device, Model, Options};
use shohin_testkit::TinyModel;

pub use self::saved_cache::SavedCache;

pub const ROUTES: [&str; 12] = [
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/v1/completions",
    "/completion",
    "/tokenize",
    "/detokenize",
    "/apply-template",
    "/api/chat",
    "/api/generate",
    "/api/show",
];

/// A hybrid with an MTP head: it has every kind of layer and of state.
pub fn tiny_model() -> TinyModel {
    TinyModel { mtp: true, ..TinyModel::narrow().hybrid() }
}

/// The cheapest options with which a model can run.
pub fn options() -> Options {
    let mut options = Options::default();
    options.device = Device::Cpu;
    options.threads = Some(1);
    options.context = Some(256);
    options.step_tokens = Some(8);
    options.cache_bytes = Some(64 << 20);
    options
}

/// Loads the model, and takes a short greedy answer.
pub fn answer(path: &Path, options: &Options, prompt: &str) -> shohin::Result<String> {
    let model = Model::load(path, options)?;
    let mut settings = model.settings();
    settings.sampling.temperature = 0.0;
    settings.max_tokens = Some(3);
    model.complete(prompt, &settings)?.collect()
}

/// Writes `start`, padded with zeros to `length`. Inputs omit the weights, so that mutations land in the parsed
/// bytes.
pub fn write_padded(path: &Path, start: &[u8], length: usize) {
    let mut file = File::create(path).unwrap();
    file.write_all(start).unwrap();
    file.set_len(length.max(start.len()) as u64).unwrap();
}

/// Asserts that any error's message is one line, and returns the value if there was no error.
pub fn check<T>(outcome: Result<T, impl ToString>) -> Option<T> {
    let message = |error: &dyn ToString| error.to_string();
    outcome.inspect_err(|error| assert!(!message(error).contains('\n'), "{}", message(error))).ok()
}
