//! A loaded model, and the answers that are under way.

use std::collections::BTreeMap;
use std::num::{NonZeroU64, NonZeroUsize};

use serde::Deserialize;
use serde_json::json;
use shohin_backend::{KV_TYPES, KvTypes};
use shohin_chat::ChatProcessor;
use shohin_cpu::{Cpu, Isa};
use shohin_engine::{
    Budget, Capacity, Clock, Drafters, ModelLoader, Sampling, Scheduler, SchedulerHandle, Ticket, Vocabulary,
};
use shohin_formats::ModelFile;

use crate::answer::Question;
use crate::{Result, host};

const MEMORY_BYTES: u64 = 4 << 30;
/// For the tokenizer, the buffers and some KV.
const RESERVED_BYTES: u64 = 512 << 20;
/// A module's memory never shrinks, so the cache is not given all that there is.
const DEFAULT_CACHE_BYTES: u64 = 1 << 30;
/// Nothing else on the thread runs during a step, so steps are short.
const STEP_ROWS: usize = 16;

/// `LoadOptions` in `web/types.d.ts`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Options {
    context: Option<NonZeroUsize>,
    kv_type: Option<String>,
    cache_bytes: Option<NonZeroU64>,
    speculation: Option<bool>,
    prefix_cache: Option<bool>,
    isa: Option<String>,
}

pub struct Session {
    scheduler: Scheduler,
    handle: SchedulerHandle,
    processor: ChatProcessor,
    sampling: Sampling,
    tickets: BTreeMap<u32, Ticket>,
}

impl Session {
    pub fn load(bytes: u64, options: &Options) -> Result<Self> {
        let file = ModelFile::from_source(host::File { bytes }, bytes)?;
        let room = room_for_kv(&file)?;
        let mut loader = ModelLoader::new(&file)?;
        if let Some(name) = &options.kv_type {
            let found = KV_TYPES.into_iter().find(|(_, known, _)| known == name);
            let unknown =
                || format!("kvType: expected one of {}", KV_TYPES.map(|(_, name, _)| name).join(", "));
            loader.set_kv_types(KvTypes::both(found.ok_or_else(unknown)?.0))?;
        }
        let isa = options
            .isa
            .as_deref()
            .map(str::parse::<Isa>)
            .transpose()
            .map_err(|error| format!("isa: {error}"))?;
        let vocabulary = Vocabulary::read(&file.metadata, loader.config.vocabulary)?;
        let processor = ChatProcessor::new(vocabulary.clone(), &file.metadata, None)?;
        let sampling = Sampling::recommended_by(&file.metadata)?;
        let context = options.context.map_or(loader.config.trained_context, usize::from);
        let model = loader.load(Cpu::new(isa, 1)?, context, STEP_ROWS)?;

        let info = model.info();
        let kv_bytes = options.cache_bytes.map_or(DEFAULT_CACHE_BYTES, u64::from);
        if options.cache_bytes.is_some() && kv_bytes > room {
            log::warn!("cacheBytes is cut to {room}, which is all that the model leaves");
        }
        let capacity = Capacity {
            parallel: 4,
            queue: 128,
            budget: Budget::new(kv_bytes.min(room) as usize),
            prefix_caching: options.prefix_cache.unwrap_or(true),
            chat_snapshots: 4,
        };
        host::tell(&json!({"info": {
            "architecture": info.config.architecture,
            "weightType": file.main_type().map(|kind| kind.to_string()),
            "weightBytes": info.weight_bytes,
            "context": context.min(info.tokens_in(capacity.budget.limit())),
            "device": info.device,
        }}));
        let drafters = Drafters { lookup: options.speculation.unwrap_or(true), ..Drafters::default() };
        let (scheduler, handle) =
            Scheduler::new(model, vocabulary, drafters, capacity, Clock::new(shohin_platform::unix_time));
        Ok(Self { scheduler, handle, processor, sampling, tickets: BTreeMap::new() })
    }

    pub fn ask(&mut self, id: u32, question: Question) -> Result<()> {
        self.tickets.insert(id, question.submit(id, &self.processor, &self.handle, self.sampling.clone())?);
        Ok(())
    }

    pub fn forget(&mut self, id: u32) {
        self.tickets.remove(&id);
    }

    pub fn step(&mut self) {
        self.scheduler.step();
    }
}

fn room_for_kv(file: &ModelFile) -> Result<u64> {
    // A tensor that is itself too large has no packed size in 32 bits.
    let sizes = file.tensors.values().map(|tensor| tensor.bytes().max(Cpu::packed_bytes(tensor) as u64));
    let weights = sizes.sum();
    let limit = MEMORY_BYTES - RESERVED_BYTES;
    let gibibytes = |bytes| bytes as f64 / f64::from(1 << 30);
    match limit.checked_sub(weights) {
        Some(left) => Ok(left + RESERVED_BYTES / 4),
        None => Err(format!(
            "the model is too large for WebAssembly's 32-bit memory: its weights take {:.1} GiB, and there is room for {:.1}; use a smaller model or its Q1_0 file",
            gibibytes(weights),
            gibibytes(limit),
        )
        .into()),
    }
}
