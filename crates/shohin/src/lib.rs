//! Runs the 1-bit and ternary Bonsai language models, near the hardware's limit.
//!
//! For one model and prompt the logits are the same bits on every instruction set and number of
//! threads, and with a [seed](Sampling::seed) so is the text.
//!
//! ```no_run
//! use shohin::{Message, Model, Options};
//!
//! let path = shohin::pull("prism-ml/Ternary-Bonsai-1.7B-gguf")?;
//! let model = Model::load(path, &Options::default())?;
//!
//! let mut settings = model.settings();
//! settings.sampling.seed = Some(7);
//! for text in model.chat(&[Message::user("Why are bonsai small?")], &settings)? {
//!     print!("{}", text?);
//! }
//! # Ok::<(), shohin::Error>(())
//! ```
//!
//! Notices, such as which kernels were chosen, go to the [`log`] crate.

#[doc(hidden)]
pub mod cli;
mod error;
mod hub;
mod loading;
mod model;
mod reply;

pub use error::{Error, ErrorKind, Result};
pub use hub::pull;
pub use loading::{Options, WeightType};
pub use model::{Message, Model, Settings};
pub use reply::Reply;
pub use shohin_cpu::Isa;
pub use shohin_engine::{Finish, Sampling, Summary};
