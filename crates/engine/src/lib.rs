//! Runs models: the forward pass, the KV cache, sampling, speculation and scheduling.
//!
//! [`ModelLoader`] checks a model file and loads it onto a back end as a [`Model`], which knows only
//! tokens and logits. A [`Scheduler`] takes many [`Request`]s through it together, and turns each into a
//! stream of [`Event`]s. [`Engine`] puts that on a thread of its own.

mod cache_key;
mod clock;
mod disk;
mod engine;
mod error;
mod event;
mod fim;
mod guide_runner;
mod heartbeat;
mod kv;
mod memory;
mod miss;
mod model;
mod picture;
mod pooling;
mod request;
mod sampler;
mod scheduler;
mod scope;
mod speculation;
mod token_table;
mod vocabulary;
mod worker;

pub use clock::Clock;
pub use disk::{CacheFolder, CacheUsage, DiskCache, DiskLimit, ModelIdentity};
pub use engine::Engine;
pub use error::{Error, Result, SettingNames};
pub use event::{Event, Finish, GeneratedToken, Summary};
pub use fim::FimTokens;
pub use heartbeat::Heartbeat;
pub use memory::{Budget, ParkedCache};
pub use miss::{CacheMiss, MissReason};
pub use model::{
    AttachedInfo, Config, DraftQuery, DraftScores, DrafterKind, ImageEncoder, ImageRows, KvMeter, Model,
    ModelInfo, ModelLoader, Projector, ProjectorKind, Sequence, Span, VisionConfig, check_lone_drafter,
    has_mtp_block, is_attached_drafter,
};
pub use picture::{Picture, PlacedPicture};
pub use pooling::{Pooler, Pooling, normalize};
pub use request::{Generation, Input, LineLimits, Output, Request};
pub use sampler::{LogProbabilities, Overrides, Sampler, SamplerKind, Sampling, log_sum_exp};
pub use scheduler::{Capacity, QueueSlot, Scheduler, SchedulerHandle, Ticket};
pub use scope::Scope;
pub use shohin_text::Token;
pub use speculation::{DraftLimits, Drafters, check_drafter_vocabulary};
pub use vocabulary::Vocabulary;
