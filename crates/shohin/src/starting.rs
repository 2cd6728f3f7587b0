//! From paths and options to a running engine.

use std::path::Path;

use indicatif::HumanBytes;
use shohin_engine::{
    Blueprint, Capacity, Clock, DrafterKind, Drafters, Engine, Error as EngineError, Intake, Model,
    ModelInfo, Sampling, Scheduler, Standby, check_drafter_vocabulary,
};
use shohin_formats::ModelFile;

use crate::device::Devices;
use crate::disk::{Disk, Tenant};
use crate::loading::{self, Loaded};
use crate::{Device, Error, ErrorKind, Options, Result};

/// Of the memory that is available, by default. The rest is for the buffers, and for other programs.
const CACHE_SHARE: f64 = 0.6;
/// Where the system does not say what is available.
const FALLBACK_CACHE_BYTES: usize = 4 << 30;
/// The snapshots of one chat take about this much, and there are at least so many.
const CHAT_SNAPSHOT_BYTES: usize = 1 << 30;
const LEAST_CHAT_SNAPSHOTS: usize = 4;

pub fn start(path: &Path, options: &Options) -> Result<Engine> {
    start_if(path, options, |_| Ok(()))
}

/// `approve` is told what kind of drafter there will be, before any weights are read.
pub fn start_if(
    path: &Path,
    options: &Options,
    approve: impl FnOnce(Option<DrafterKind>) -> Result<()>,
) -> Result<Engine> {
    let Prepared { scheduler, sampling, has_standby } = prepare(path, options, approve)?;
    let (path, options) = (path.to_owned(), Options { device: Device::Cpu, ..options.clone() });
    let load_on_cpu = move || {
        let prepared = prepare(&path, &options, |_| Ok(()));
        prepared.inspect_err(|error| log::error!("{error}")).ok().map(|prepared| prepared.scheduler)
    };
    Engine::start(scheduler, sampling, has_standby.then(|| Box::new(load_on_cpu) as Standby))
        .map_err(Error::of_engine)
}

struct Prepared {
    scheduler: (Scheduler, Intake),
    sampling: Sampling,
    has_standby: bool,
}

fn prepare(
    path: &Path,
    options: &Options,
    approve: impl FnOnce(Option<DrafterKind>) -> Result<()>,
) -> Result<Prepared> {
    if options.parallel == 0 {
        return Err(Error::new(ErrorKind::Request, "at least one request must be able to run"));
    }
    let explain = |error| match (error, &options.drafter) {
        (EngineError::InDrafter(error), Some(drafter)) => Error::of_loading(drafter, *error),
        (error, _) => Error::of_loading(path, error),
    };
    let in_drafter = |error| explain(EngineError::InDrafter(Box::new(error)));

    let file = loading::open(path, options.weight_type, options.tokenizer.as_deref())?;
    let sampling =
        Sampling::recommended_by(&file.metadata).map_err(|error| Error::of_loading(path, error))?;
    let drafter_file = options.drafter.as_deref().map(|path| loading::open(path, None, None)).transpose()?;
    let mut blueprint = Blueprint::new(&file).map_err(explain)?;
    let kind = match &drafter_file {
        Some(drafter) => {
            let kind = blueprint.attach(drafter).map_err(in_drafter)?;
            check_drafter_vocabulary(&file.metadata, &drafter.metadata).map_err(in_drafter)?;
            Some(kind)
        }
        None if options.own_drafter => {
            let has_head = blueprint
                .attach_own_head()
                .inspect_err(|error| log::warn!("the model's MTP head is not used: {error}"));
            has_head.unwrap_or(false).then_some(DrafterKind::Mtp)
        }
        None => None,
    };
    approve(kind)?;
    let disk = Disk::open(options)?;

    let loaded = loading::load_checked(&file, blueprint, options, explain)?;
    let small_file = drafter_file.as_ref().filter(|_| kind == Some(DrafterKind::Simple));
    let model =
        small_file.map(|file| load_small_model(file, &loaded, options)).transpose().map_err(in_drafter)?;
    if options.drafter_on_cpu && loaded.devices.has_gpu() && loaded.model.info().drafter.is_some() {
        log::warn!(
            "this drafter shares the model's hidden states, pages and head, so it stays on the GPU despite -ngld 0"
        );
    }
    let capacity = capacity(options, &loaded);
    let drafters = Drafters { lookup: options.lookup, lookup_history: options.lookup_history, model };
    announce(&drafters, &capacity, loaded.model.info());
    let fitting = loaded.model.info().tokens_in(capacity.kv_bytes);
    if options.context > Some(fitting) {
        log::warn!(
            "the KV cache holds {fitting} tokens, which is less than -c; raise --cache-ram, or use a smaller -ctk, -ctv or -ub"
        );
    }

    let mut tenants = vec![Tenant { info: loaded.model.info(), files: vec![(path, &file)] }];
    let drafter_file = options.drafter.as_deref().zip(drafter_file.as_ref());
    match &drafters.model {
        Some(model) => tenants.push(Tenant { info: model.info(), files: drafter_file.into_iter().collect() }),
        None => tenants[0].files.extend(drafter_file),
    }
    let disk = disk.map(|disk| disk.start(&tenants)).transpose()?;
    let (mut scheduler, intake) =
        Scheduler::new(loaded.model, loaded.language, drafters, capacity, Clock::default());
    disk.into_iter().for_each(|disk| scheduler.use_disk(disk));
    Ok(Prepared { scheduler: (scheduler, intake), sampling, has_standby: loaded.devices.has_standby() })
}

fn load_small_model(
    file: &ModelFile,
    target: &Loaded,
    options: &Options,
) -> shohin_engine::Result<Box<dyn Model>> {
    let ModelInfo { context, step_rows, .. } = *target.model.info();
    let mut blueprint = Blueprint::new(file)?;
    let types = target.model.info().config.attention.types;
    blueprint.set_kv_types(types.for_drafter(blueprint.config.attention.head_size))?;
    let load = if options.drafter_on_cpu { Devices::load_on_cpu } else { Devices::load_drafter };
    let model = load(&target.devices, blueprint, context, step_rows)?;
    log::info!("loaded the drafter, {}; {}", loading::describe(file, model.info()), model.info().device);
    Ok(model)
}

fn capacity(options: &Options, loaded: &Loaded) -> Capacity {
    let info = loaded.model.info();
    if options.parallel > info.step_rows {
        log::info!("a step has {0} rows (-ub), so at most {0} requests will run at once", info.step_rows);
    }
    let fitting = || {
        (loaded.devices.free_bytes().or_else(shohin_platform::available_memory))
            .map_or(FALLBACK_CACHE_BYTES, |bytes| (bytes as f64 * CACHE_SHARE) as usize)
    };
    Capacity {
        parallel: options.parallel.min(info.step_rows),
        queue: options.queue,
        kv_bytes: options.cache_bytes.unwrap_or_else(fitting),
        keeps_prefixes: options.prefix_cache,
        chat_snapshots: (CHAT_SNAPSHOT_BYTES / info.config.state_bytes().max(1)).max(LEAST_CHAT_SNAPSHOTS),
    }
}

fn announce(drafters: &Drafters, capacity: &Capacity, info: &ModelInfo) {
    if let Some(drafter) = &info.drafter {
        let pruned = (drafter.head_rows < info.config.vocabulary)
            .then(|| format!(", a head of {} tokens", drafter.head_rows));
        log::info!(
            "loaded the {}: {} of weights, {} of {} KV a token{}",
            drafter.kind,
            HumanBytes(drafter.weight_bytes as u64),
            HumanBytes(drafter.attention.kv_bytes_per_token() as u64),
            drafter.attention.types,
            pruned.unwrap_or_default(),
        );
    }
    let speculation = match (drafters.model.is_some() || info.drafter.is_some(), drafters.lookup) {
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
