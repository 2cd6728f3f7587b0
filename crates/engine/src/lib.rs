//! Runs models: the forward pass, the KV cache, sampling, speculation and scheduling.
//!
//! [`Blueprint`] checks a model file and loads it onto a back end as a [`Model`], which knows only
//! tokens and logits. A [`Scheduler`] takes many [`Request`]s through it together, and turns each into a
//! stream of [`Event`]s. [`Engine`] puts that on a thread of its own.

mod clock;
mod disk;
mod engine;
mod error;
mod language;
mod memory;
mod model;
mod request;
mod sampler;
mod scheduler;
mod speculation;
mod vocabulary;
mod worker;

pub use clock::Clock;
pub use disk::{CacheFolder, DiskCache, Holdings, Identity};
pub use engine::{Engine, Standby};
pub use error::{Error, Result};
pub use language::Language;
pub use model::{
    Ask, AttachedInfo, Blueprint, Config, DrafterKind, KvMeter, Model, ModelInfo, Scores, Sequence, Span,
    check_lone_drafter, has_mtp_block, is_attached_drafter, upgrade_drafter,
};
pub use request::{Event, Finish, GeneratedToken, Request, Summary};
pub use sampler::{LogProbabilities, Overrides, Sampler, Sampling, log_sum_exp};
pub use scheduler::{Capacity, Intake, Scheduler, Ticket};
pub use shohin_text::Token;
pub use speculation::{DraftLimits, Drafters, check_drafter_vocabulary};
