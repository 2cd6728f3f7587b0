//! From paths and options to a running engine.

use std::path::Path;

use indicatif::HumanBytes;
use shohin_engine::{
    Blueprint, Capacity, Clock, Drafters, Engine, Model, ModelInfo, Sampling, Scheduler,
    check_drafter_vocabulary,
};
use shohin_formats::ModelFile;

use crate::loading::{self, Loaded};
use crate::{Error, ErrorKind, Options, Result};

/// Of the memory that is available, by default. The rest is for the buffers, and for other programs.
const CACHE_SHARE: f64 = 0.6;
/// Where the system does not say what is available.
const FALLBACK_CACHE_BYTES: usize = 4 << 30;

pub fn start(path: &Path, options: &Options) -> Result<Engine> {
    if options.parallel == 0 {
        return Err(Error::new(ErrorKind::Request, "at least one request must be able to run"));
    }
    // Both files are checked before the weights of either are read.
    let file = loading::open(path, options.weight_type)?;
    let sampling =
        Sampling::recommended_by(&file.metadata).map_err(|error| Error::of_loading(path, error))?;
    let drafter = options.drafter.as_deref().map(|path| open_drafter(path, &file)).transpose()?;

    let loaded = loading::load_opened(path, file, options)?;
    let drafter = drafter.map(|(path, file)| load_drafter(path, &file, &loaded)).transpose()?;
    let capacity = capacity(options, loaded.model.info());
    let drafters = Drafters { lookup: options.lookup, model: drafter };
    announce(&drafters, &capacity, loaded.model.info());
    let scheduler = Scheduler::new(loaded.model, loaded.language, drafters, capacity, Clock::default());
    Engine::start(scheduler, sampling).map_err(Error::of_engine)
}

fn open_drafter<'a>(path: &'a Path, target: &ModelFile) -> Result<(&'a Path, ModelFile)> {
    let file = loading::open(path, None)?;
    Blueprint::for_drafter(&file)
        .and_then(|_| check_drafter_vocabulary(&target.metadata, &file.metadata))
        .map_err(|error| Error::of_loading(path, error))?;
    Ok((path, file))
}

fn load_drafter(path: &Path, file: &ModelFile, target: &Loaded) -> Result<Box<dyn Model>> {
    let ModelInfo { context, step_rows, .. } = *target.model.info();
    let load = || Blueprint::for_drafter(file)?.load(target.cpu.sibling()?, context, step_rows);
    let model = load().map_err(|error| Error::of_loading(path, error))?;
    log::info!("loaded the drafter, {}", loading::describe(file, model.info()));
    Ok(model)
}

fn capacity(options: &Options, info: &ModelInfo) -> Capacity {
    if options.parallel > info.step_rows {
        log::info!("a step has {0} rows (-ub), so at most {0} requests will run at once", info.step_rows);
    }
    let fitting = || {
        shohin_cpu::available_memory()
            .map_or(FALLBACK_CACHE_BYTES, |bytes| (bytes as f64 * CACHE_SHARE) as usize)
    };
    Capacity {
        parallel: options.parallel.min(info.step_rows),
        queue: options.queue,
        kv_bytes: options.cache_bytes.unwrap_or_else(fitting),
        keeps_prefixes: options.prefix_cache,
    }
}

fn announce(drafters: &Drafters, capacity: &Capacity, info: &ModelInfo) {
    let speculation = match (drafters.model.is_some(), drafters.lookup) {
        (true, true) => "drafter and lookup",
        (true, false) => "drafter",
        (false, true) => "lookup",
        (false, false) => "off",
    };
    let limit = match capacity.kv_bytes {
        usize::MAX => "with no limit".to_owned(),
        bytes => format!("up to {} ({} tokens)", HumanBytes(bytes as u64), info.tokens_in(bytes)),
    };
    log::info!(
        "speculation: {speculation}; prefix cache: {}; KV {limit}, taken as used; {} at once",
        if capacity.keeps_prefixes { "on" } else { "off" },
        capacity.parallel
    );
}
