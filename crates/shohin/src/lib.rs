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
//! [`pull`] fetches a model from the hub and gives its path. Notices, such as which kernels were chosen,
//! go to the [`log`] crate.

#[doc(hidden)]
pub mod cli;
mod device;
mod disk;
mod error;
mod hub;
mod loading;
mod model;
mod options;
mod progress;
mod reply;
mod starting;

pub use error::{Error, ErrorKind, Result};
pub use hub::pull;
pub use model::{Message, Model, Settings};
pub use options::{Device, Options, WeightType};
pub use reply::Reply;
pub use shohin_backend::KvType;
pub use shohin_cpu::Isa;
pub use shohin_engine::{DraftLimits, Finish, Sampling, Summary};
