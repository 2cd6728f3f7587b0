//! Runs the 1-bit and ternary Bonsai language models, near the hardware's limit.
//!
//! Speculation, the prefix cache and batching are on by default. For one model and prompt the logits are
//! the same bits with them or without, on every instruction set and number of threads, and with a
//! [seed](Sampling::seed) so is the text. A [GPU](Device) has bits of its own, and keeps them likewise.
//!
//! ```
//! # let path = shohin_testkit::TinyModel::narrow().gguf().temporary();
//! use shohin::{Message, Model, Options};
//!
//! let mut options = Options::default();
//! options.context = Some(4096);
//! # options.device = shohin::Device::Cpu;
//! let model = Model::load(&path, &options)?;
//!
//! let mut settings = model.settings();
//! settings.max_tokens = Some(64);
//! settings.sampling.seed = Some(7);
//! for text in model.chat(&[Message::user("Why are bonsai small?")], &settings)? {
//!     print!("{}", text?);
//! }
//! # Ok::<(), shohin::Error>(())
//! ```
//!
//! [`Settings`] has reasoning, tools and schemas. A [`Message`] may have an [`Image`], and [`Model::embed`] makes
//! embeddings. [`pull`] fetches a model from the hub and gives its path. Notices, such as
//! which kernels were chosen, go to the `log` crate.
//!
//! # Features
//!
//! `gpu` adds CUDA, Vulkan and Metal, and `cli` the `shohin` binary. Both are on by default. With
//! `default-features = false`, models run on the CPU, and no GPU, server or command-line crate is compiled.

mod model;
mod reply;

use std::path::PathBuf;

pub use model::{Model, Settings};
pub use reply::{Event, Reply};
pub use shohin_backend::KvType;
pub use shohin_chat::{Effort, Format, Image, Message, Reasoning, Role, Tool, ToolCall, ToolChoice};
pub use shohin_cpu::Isa;
use shohin_engine::SettingNames;
pub use shohin_engine::{
    CacheMiss, DraftLimits, Finish, MissReason, Pooling, SamplerKind, Sampling, Summary,
};
use shohin_hub::{Hub, RepoSpec};
/// ```
/// use shohin::{ErrorKind, Model, Options};
///
/// let error = Model::load("nowhere.gguf", &Options::default()).err().expect("there is no such file");
/// assert_eq!(error.kind(), ErrorKind::Model);
/// assert!(error.to_string().contains("nowhere.gguf"));
/// ```
pub use shohin_runtime::Error;
pub use shohin_runtime::{Device, ErrorKind, Options, Result, WeightType};

/// Fetches `OWNER/REPO[:TAG]`, a hub address or a short name such as `bonsai-2:9b` from the Hugging Face hub, unless it is in the hub cache
/// already, and returns the path to give to [`Model::load`]. A vision projector is fetched with its model.
///
/// It honours `HF_TOKEN`, `HF_ENDPOINT`, `HF_HUB_OFFLINE`, the cache's variables and the proxy's, and shows its
/// progress if standard error is a terminal.
///
/// ```no_run
/// let path = shohin::pull("prism-ml/Ternary-Bonsai-1.7B-gguf")?;
/// # Ok::<(), shohin::Error>(())
/// ```
pub fn pull(name: &str) -> Result<PathBuf> {
    let fetch = || Hub::new(None, false).with_projectors(true).fetch(&RepoSpec::parse(name)?);
    fetch().map_err(|error| shohin_runtime::error::new(ErrorKind::Hub, error))
}

/// The library's error for a request that failed. Its advice names the fields of [`Options`].
fn request_error(error: shohin_chat::Error) -> Error {
    let names = SettingNames {
        context: "`Options::context`",
        kv_memory: "`Options::cache_bytes`",
        queue: Some("`Options::queue`"),
        add_tokenizer: "set `Options::tokenizer`",
    };
    shohin_runtime::error::of_request(error, &names)
}
