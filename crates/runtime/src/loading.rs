//! From paths and options to a running model. The weights are read last, so that every other fault shows at once.

use std::sync::Arc;
use std::time::Instant;

use indicatif::HumanBytes;
use shohin_chat::ChatProcessor;
use shohin_engine::{
    Budget, Capacity, Clock, DrafterKind, Drafters, Model, ModelInfo, Pooling, Sampling, Scheduler,
    SchedulerHandle, Vocabulary,
};
use shohin_formats::ModelFile;

use crate::devices::{Devices, Placed, Placement, Weights};
use crate::disk::{CachedModel, Disk};
use crate::vision::Vision;
use crate::{
    Device, ErrorKind, FLAGS, Failover, KeptCache, LoadedModel, ModelFiles, ModelSpec, NamedFile, Options,
    Result, Standby, Workload, error, files,
};

/// The memory that one chat's snapshots of a recurrent state may take.
const CHAT_SNAPSHOT_BYTES: usize = 1 << 30;
/// A chat may keep so many snapshots however large they are.
const LEAST_CHAT_SNAPSHOTS: usize = 4;

/// A model on its device, with no scheduler.
pub struct BareModel {
    /// Runs steps.
    pub model: Box<dyn Model>,
    /// Its tokenizer and special tokens.
    pub vocabulary: Arc<Vocabulary>,
    /// The type that most of its weights have.
    pub packing: String,
}

pub fn load_bare(devices: &Devices, files: &ModelFiles, options: &Options) -> Result<BareModel> {
    let workload = files.workload(options)?;
    let vocabulary = read_vocabulary(files, &workload)?;
    if workload.model.config.is_encoder() {
        return Err(files.blame(shohin_engine::Error::OnlyEmbeddings));
    }
    let placement = devices.place(options, false).map_err(|error| files.blame(error))?;
    let model = load_weights(&placement, files, &workload)?.weights.model;
    Ok(BareModel { model, vocabulary, packing: files::packing(&files.model.file) })
}

pub fn load(
    devices: &Arc<Devices>,
    spec: &ModelSpec,
    files: &mut ModelFiles,
    kept: &mut Option<KeptCache>,
) -> Result<LoadedModel> {
    let prepared = prepare(devices, spec, files).or_else(|error| {
        // Nobody asked for a spare drafter, so its faults must not fail the model.
        let is_to_blame =
            |drafter: &mut NamedFile| spec.options.drafter.is_none() && error.is_about(&drafter.path);
        files.drafter.take_if(is_to_blame).ok_or_else(|| error.clone())?;
        log::warn!("the drafter is not used: {error}");
        prepare(devices, spec, files)
    });
    let Prepared { mut scheduler, processor, sampling, has_standby, cache_identity } = prepared?;
    if let Some(kept) = kept.take().filter(|kept| kept.identity == cache_identity) {
        scheduler.0.adopt_cache(kept.cache);
    }
    let standby = has_standby.then(|| standby(devices.clone(), spec.clone()));
    let engines =
        Failover::start(scheduler, standby).map_err(|error| error::of_loading(&spec.path, error))?;
    let defaults = spec.defaults(&sampling);
    engines.current().check_generation(&defaults.direct).map_err(|error| error::of_request(error, &FLAGS))?;
    let ModelSpec { name, path, chat, .. } = spec.clone();
    Ok(LoadedModel { name, path, processor, defaults, chat, engines, cache_identity })
}

fn standby(devices: Arc<Devices>, mut spec: ModelSpec) -> Standby {
    spec.options.device = Device::Cpu;
    Box::new(move || {
        let prepared =
            ModelFiles::open(&spec.path, &spec.options).and_then(|files| prepare(&devices, &spec, &files));
        Some(prepared.inspect_err(|error| log::error!("{error}")).ok()?.scheduler)
    })
}

/// A loaded model whose thread has not been started.
struct Prepared {
    scheduler: (Scheduler, SchedulerHandle),
    processor: ChatProcessor,
    sampling: Sampling,
    has_standby: bool,
    cache_identity: String,
}

fn prepare(devices: &Devices, spec: &ModelSpec, files: &ModelFiles) -> Result<Prepared> {
    let ModelSpec { path, options, .. } = spec;
    let file = &files.model.file;
    let sampling =
        Sampling::recommended_by(&file.metadata).map_err(|error| error::of_loading(path, error))?;
    let mut workload = files.workload(options)?;
    check_drafter_kind(spec.drafter_kind, workload.drafter_kind)?;
    if let Some(taps) = &spec.taps {
        workload.model.record_states(taps).map_err(|error| files.blame(error))?;
    }
    let config = &workload.model.config;
    if config.pooling.is_none() && (spec.embeds || config.is_encoder()) {
        let (pooling, by) = if config.is_encoder() {
            (Pooling::Mean, "the mean of the tokens")
        } else {
            (Pooling::Last, "the last token")
        };
        log::warn!(
            "the file states no pooling, so embeddings are made from {by}; --pooling chooses another way"
        );
        workload.model.set_pooling(pooling);
    }
    let vocabulary = read_vocabulary(files, &workload)?;
    let vision = Vision::open(spec, &workload.model.config, &vocabulary)?;
    workload.projector_bytes =
        vision.as_ref().filter(|_| !options.projector_on_cpu).map(|vision| vision.peak_bytes);
    let mut processor = chat_processor(file, vocabulary.clone(), spec)?;
    let disk = Disk::open(options)?;

    let placement = devices.place(options, spec.stays_on_gpu).map_err(|error| files.blame(error))?;
    let placed = load_weights(&placement, files, &workload)?;
    let mut image_encoder = None;
    if let Some(Vision { projector, preprocessor, .. }) = vision {
        log::info!(
            "images can be read; the projector's {} are loaded when the first comes",
            HumanBytes(projector.file.tensor_bytes())
        );
        image_encoder =
            Some(placement.image_encoder(projector, &placed).map_err(|error| files.blame(error))?);
        processor = processor.with_images(preprocessor);
    }
    let Placed { weights: Weights { model, small_model }, budget, is_on_gpu, .. } = placed;
    let info = model.info();
    if options.drafter_on_cpu && is_on_gpu && info.drafter.is_some() {
        log::warn!(
            "this drafter shares the model's hidden states, pages and head, so it stays on the GPU despite -ngld 0"
        );
    }
    let capacity = capacity(options, info, budget, is_on_gpu);
    let drafters = Drafters {
        lookup: options.lookup,
        lookup_history: options.lookup_history,
        model: small_model,
        memory_setting: Some(FLAGS.kv_memory),
    };
    if !info.config.is_encoder() {
        announce(&drafters, &capacity, info);
    }

    // A small model has pages of its own on disk. An attached drafter's KV is part of the model's.
    let mut cached = vec![CachedModel { info, files: vec![&files.model] }];
    match &drafters.model {
        Some(model) => cached.push(CachedModel { info: model.info(), files: files.drafter.iter().collect() }),
        None => cached[0].files.extend(&files.drafter),
    }
    let cache_identity = String::from_iter(cached.iter().map(CachedModel::identity_in_memory));
    let disk = disk.map(|disk| disk.start(&cached)).transpose()?;
    let (mut scheduler, handle) = Scheduler::new(model, vocabulary, drafters, capacity, Clock::default());
    if let Some(disk) = disk {
        scheduler.use_disk(disk);
    }
    if let Some(encoder) = image_encoder {
        scheduler.use_image_encoder(encoder);
    }
    let has_standby = is_on_gpu && options.device == Device::Auto;
    Ok(Prepared { scheduler: (scheduler, handle), processor, sampling, has_standby, cache_identity })
}

fn read_vocabulary(files: &ModelFiles, workload: &Workload<'_>) -> Result<Arc<Vocabulary>> {
    Vocabulary::read(&files.model.file.metadata, workload.model.config.vocabulary)
        .map_err(|error| files.blame(error))
}

fn check_drafter_kind(wanted: Option<DrafterKind>, found: Option<DrafterKind>) -> Result<()> {
    use DrafterKind::{Dflash, Dflash2, Dspark};
    match (wanted, found) {
        (Some(wanted), None) => {
            let fault =
                format!("--spec-type needs a drafter, and there is no {wanted}; name one with -md or -hfd");
            return Err(error::new(ErrorKind::Request, fault));
        }
        (Some(Dflash), Some(Dflash2 | Dspark)) => {}
        (Some(wanted), Some(found)) if wanted != found => log::warn!(
            "the drafter is not the {wanted} that --spec-type asks for, so it runs as the {found} that it is"
        ),
        _ => {}
    }
    Ok(())
}

fn chat_processor(file: &ModelFile, vocabulary: Arc<Vocabulary>, spec: &ModelSpec) -> Result<ChatProcessor> {
    let replacement = spec.options.chat_template.as_deref();
    let is_encoder = file.metadata.has("bert.block_count");
    if replacement.is_none() && !file.metadata.has("tokenizer.chat_template") && !is_encoder {
        log::info!("the model has no chat template, so chats will use ChatML");
    }
    ChatProcessor::new(vocabulary, &file.metadata, replacement).map_err(|error| match replacement {
        Some(_) => error::of_request(error, &FLAGS),
        None => error::new(ErrorKind::Model, format!("{}: {error}", spec.path.display())),
    })
}

fn load_weights(placement: &Placement<'_>, files: &ModelFiles, workload: &Workload<'_>) -> Result<Placed> {
    let start = Instant::now();
    let placed = placement.load(workload).map_err(|error| files.blame(error))?;

    let info = placed.weights.model.info();
    let seconds = start.elapsed().as_secs_f64();
    let description = files::describe(&files.model.file, info);
    log::info!("loaded in {seconds:.1} s, {description}, context {}; {}", info.context, info.device);
    if let Some((model, drafter)) = placed.weights.small_model.as_ref().zip(files.drafter.as_ref()) {
        log::info!(
            "loaded the drafter, {}; {}",
            files::describe(&drafter.file, model.info()),
            model.info().device
        );
    }
    if info.context > info.config.trained_context {
        log::warn!(
            "the model was made for {} tokens, and will get worse beyond them",
            info.config.trained_context
        );
    }
    Ok(placed)
}

fn capacity(options: &Options, info: &ModelInfo, budget: Budget, is_on_gpu: bool) -> Capacity {
    if options.parallel > info.step_rows {
        log::info!("a step has {0} rows (-ub), so at most {0} requests will run at once", info.step_rows);
    }
    let fitting = info.tokens_in(budget.limit());
    if options.context > Some(fitting) {
        let is_gpu_full = is_on_gpu && options.cache_bytes != Some(budget.limit());
        let raise = if is_gpu_full { "" } else { "raise --cache-ram, or " };
        log::warn!(
            "the KV cache holds {fitting} tokens, which is less than -c; {raise}use a smaller -ctk, -ctv or -ub"
        );
    }
    Capacity {
        parallel: options.parallel.min(info.step_rows),
        queue: options.queue,
        budget,
        prefix_caching: options.prefix_cache,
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
    let limit = match capacity.budget.limit() {
        usize::MAX => "with no limit".to_owned(),
        bytes => format!("up to {} ({} tokens)", HumanBytes(bytes as u64), info.tokens_in(bytes)),
    };
    log::info!(
        "speculation: {speculation}; prefix cache: {}; KV {limit}, taken as used; {} at once",
        if capacity.prefix_caching { "on" } else { "off" },
        capacity.parallel
    );
}
