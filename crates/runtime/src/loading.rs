//! From paths and options to a running model. The weights are read last, so that every other fault shows at once.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use indicatif::HumanBytes;
use shohin_chat::ChatProcessor;
use shohin_engine::{
    Budget, Capacity, Clock, DrafterKind, Drafters, Error as EngineError, Generation, Model, ModelInfo,
    ModelLoader, Overrides, Sampling, Scheduler, SchedulerHandle, Vocabulary, check_drafter_vocabulary,
};
use shohin_formats::ModelFile;

use crate::devices::{Devices, Placement};
use crate::disk::{CachedModel, Disk};
use crate::{Device, Error, ErrorKind, FLAGS, Failover, LoadedModel, Options, Result, Standby, error, files};

/// Enough tokens to hide reading the weights, and few enough for their activations to stay cached.
const DEFAULT_STEP_TOKENS: usize = 256;
const MAX_STEP_TOKENS: usize = 8192;
/// The memory that one chat's snapshots of a recurrent state may take.
const CHAT_SNAPSHOT_BYTES: usize = 1 << 30;
/// A chat may keep so many snapshots however large they are.
const LEAST_CHAT_SNAPSHOTS: usize = 4;

/// What to load, and how its requests are to start out.
#[derive(Clone)]
pub struct ModelSpec {
    /// A GGUF file, or a checkpoint's folder.
    pub path: PathBuf,
    /// The model's name in answers.
    pub name: String,
    /// How to load and run it.
    pub options: Options,
    /// The kind of drafter that the user has asked for, if any. Finding none is then an error.
    pub drafter_kind: Option<DrafterKind>,
    /// Set to record hidden states: the last block's output, and the inputs of these blocks.
    pub taps: Option<Vec<usize>>,
    /// The default settings of its requests, apart from their sampling.
    pub defaults: Generation,
    /// Changes to the sampling that the model's file recommends.
    pub sampling: Overrides,
}

impl ModelSpec {
    /// A model that is named after its path, with the default settings.
    pub fn new(path: PathBuf, options: Options) -> Self {
        Self {
            name: path.display().to_string(),
            path,
            options,
            drafter_kind: None,
            taps: None,
            defaults: Generation::default(),
            sampling: Overrides::default(),
        }
    }

    /// Names the file that is at fault: the model's, or the drafter's.
    fn blame(&self, error: EngineError) -> Error {
        match (error, &self.options.drafter) {
            (EngineError::InDrafter(error), Some(drafter)) => error::of_loading(drafter, *error),
            (error, _) => error::of_loading(&self.path, error),
        }
    }
}

/// A model on its device, with no scheduler.
pub struct BareModel {
    /// Runs steps.
    pub model: Box<dyn Model>,
    /// Its tokenizer and special tokens.
    pub vocabulary: Arc<Vocabulary>,
    /// The type that most of its weights have.
    pub packing: String,
}

pub fn load_bare(devices: &Devices, path: &Path, options: &Options) -> Result<BareModel> {
    let spec = ModelSpec::new(path.to_owned(), options.clone());
    let blame = |error| spec.blame(error);
    let file = files::open(path, options.weight_type, options.tokenizer.as_deref())?;
    let loader = ModelLoader::new(&file).map_err(blame)?;
    let vocabulary = Vocabulary::read(&file.metadata, loader.config.vocabulary).map_err(blame)?;
    let (model, _) = load_weights(devices, &file, loader, &spec).map_err(blame)?;
    Ok(BareModel { model, vocabulary, packing: files::packing(&file) })
}

pub fn load(devices: &Arc<Devices>, spec: ModelSpec) -> Result<LoadedModel> {
    let Prepared { scheduler, processor, mut sampling, has_standby } = prepare(devices, &spec)?;
    let standby = has_standby.then(|| standby(devices.clone(), spec.clone()));
    let engines = Failover::start(scheduler, standby).map_err(|error| spec.blame(error))?;
    spec.sampling.apply(&mut sampling);
    let defaults = Generation { sampling, ..spec.defaults };
    engines.current().check_generation(&defaults).map_err(|error| error::of_request(error, &FLAGS))?;
    Ok(LoadedModel { name: spec.name, path: spec.path, processor, defaults, engines })
}

fn standby(devices: Arc<Devices>, mut spec: ModelSpec) -> Standby {
    spec.options.device = Device::Cpu;
    Box::new(move || {
        let prepared = prepare(&devices, &spec).inspect_err(|error| log::error!("{error}"));
        Some(prepared.ok()?.scheduler)
    })
}

/// A loaded model whose thread has not been started.
struct Prepared {
    scheduler: (Scheduler, SchedulerHandle),
    processor: ChatProcessor,
    sampling: Sampling,
    has_standby: bool,
}

fn prepare(devices: &Devices, spec: &ModelSpec) -> Result<Prepared> {
    let ModelSpec { path, options, .. } = spec;
    if options.parallel == 0 {
        return Err(error::new(ErrorKind::Request, "at least one request must be able to run"));
    }
    let blame = |error| spec.blame(error);
    let file = files::open(path, options.weight_type, options.tokenizer.as_deref())?;
    let sampling =
        Sampling::recommended_by(&file.metadata).map_err(|error| error::of_loading(path, error))?;
    let drafter_file = options.drafter.as_deref().map(|path| files::open(path, None, None)).transpose()?;
    let mut loader = ModelLoader::new(&file).map_err(blame)?;
    let kind = attach_drafter(&mut loader, &file, drafter_file.as_ref(), options).map_err(blame)?;
    check_drafter_kind(spec.drafter_kind, kind)?;
    let vocabulary = Vocabulary::read(&file.metadata, loader.config.vocabulary).map_err(blame)?;
    let processor = chat_processor(&file, vocabulary.clone(), spec)?;
    let disk = Disk::open(options)?;

    let (model, placement) = load_weights(devices, &file, loader, spec).map_err(blame)?;
    let info = model.info();
    let small_file = drafter_file.as_ref().filter(|_| kind == Some(DrafterKind::Simple));
    let small_model = small_file.map(|file| load_small_model(file, info, &placement, options)).transpose();
    let small_model = small_model.map_err(|error| blame(in_drafter(error)))?;
    if options.drafter_on_cpu && placement.has_gpu() && info.drafter.is_some() {
        log::warn!(
            "this drafter shares the model's hidden states, pages and head, so it stays on the GPU despite -ngld 0"
        );
    }
    let capacity = capacity(options, info, &placement);
    let drafters = Drafters {
        lookup: options.lookup,
        lookup_history: options.lookup_history,
        model: small_model,
        memory_setting: Some(FLAGS.kv_memory),
    };
    announce(&drafters, &capacity, info);

    // A small model has pages of its own on disk. An attached drafter's KV is part of the model's.
    let mut cached = vec![CachedModel { info, files: vec![(path, &file)] }];
    let drafter_file = options.drafter.as_deref().zip(drafter_file.as_ref());
    match &drafters.model {
        Some(model) => {
            cached.push(CachedModel { info: model.info(), files: drafter_file.into_iter().collect() })
        }
        None => cached[0].files.extend(drafter_file),
    }
    let disk = disk.map(|disk| disk.start(&cached)).transpose()?;
    let (mut scheduler, handle) = Scheduler::new(model, vocabulary, drafters, capacity, Clock::default());
    if let Some(disk) = disk {
        scheduler.use_disk(disk);
    }
    Ok(Prepared { scheduler: (scheduler, handle), processor, sampling, has_standby: placement.has_standby() })
}

fn in_drafter(error: EngineError) -> EngineError {
    EngineError::InDrafter(Box::new(error))
}

/// Adds the drafter in `drafter`, or else an MTP head in the model's own file, and says what kind it is.
fn attach_drafter<'a>(
    loader: &mut ModelLoader<'a>,
    file: &ModelFile,
    drafter: Option<&'a ModelFile>,
    options: &Options,
) -> shohin_engine::Result<Option<DrafterKind>> {
    if let Some(drafter) = drafter {
        let kind = loader.attach(drafter).map_err(in_drafter)?;
        check_drafter_vocabulary(&file.metadata, &drafter.metadata).map_err(in_drafter)?;
        return Ok(Some(kind));
    }
    let has_head = options.own_drafter
        && loader.attach_embedded_mtp().unwrap_or_else(|error| {
            log::warn!("the model's MTP head is not used: {error}");
            false
        });
    Ok(has_head.then_some(DrafterKind::Mtp))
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
    if replacement.is_none() && !file.metadata.has("tokenizer.chat_template") {
        log::info!("the model has no chat template, so chats will use ChatML");
    }
    ChatProcessor::new(vocabulary, &file.metadata, replacement).map_err(|error| match replacement {
        Some(_) => error::of_request(error, &FLAGS),
        None => error::new(ErrorKind::Model, format!("{}: {error}", spec.path.display())),
    })
}

fn load_weights(
    devices: &Devices,
    file: &ModelFile,
    mut loader: ModelLoader<'_>,
    ModelSpec { options, taps, .. }: &ModelSpec,
) -> shohin_engine::Result<(Box<dyn Model>, Placement)> {
    let start = Instant::now();
    let step_tokens = options.step_tokens.unwrap_or(DEFAULT_STEP_TOKENS);
    if !(1..=MAX_STEP_TOKENS).contains(&step_tokens) || options.context == Some(0) {
        let bounds = format!("a step must have 1 to {MAX_STEP_TOKENS} tokens, and the context at least 1");
        return Err(EngineError::InvalidRequest(bounds));
    }
    loader.set_kv_types(options.kv_types())?;
    if let Some(taps) = taps {
        loader.record_states(taps)?;
    }
    let trained_context = loader.config.trained_context;
    let context = options.context.unwrap_or(trained_context);
    let mut placement = devices.place(options)?;
    let model = placement.load_model(loader, context, step_tokens)?;

    let info = model.info();
    let seconds = start.elapsed().as_secs_f64();
    log::info!(
        "loaded in {seconds:.1} s, {}, context {context}; {}",
        files::describe(file, info),
        info.device
    );
    if context > trained_context {
        log::warn!("the model was made for {trained_context} tokens, and will get worse beyond them");
    }
    Ok((model, placement))
}

fn load_small_model(
    file: &ModelFile,
    target: &ModelInfo,
    placement: &Placement,
    options: &Options,
) -> shohin_engine::Result<Box<dyn Model>> {
    let mut loader = ModelLoader::new(file)?;
    loader.set_kv_types(target.config.attention.types.for_drafter(loader.config.attention.head_size))?;
    let load = if options.drafter_on_cpu { Placement::load_on_cpu } else { Placement::load_drafter };
    let model = load(placement, loader, target.context, target.step_rows)?;
    log::info!("loaded the drafter, {}; {}", files::describe(file, model.info()), model.info().device);
    Ok(model)
}

fn capacity(options: &Options, info: &ModelInfo, placement: &Placement) -> Capacity {
    if options.parallel > info.step_rows {
        log::info!("a step has {0} rows (-ub), so at most {0} requests will run at once", info.step_rows);
    }
    let budget = options.cache_bytes.map_or_else(|| placement.budget(), Budget::new);
    let fitting = info.tokens_in(budget.limit());
    if options.context > Some(fitting) {
        log::warn!(
            "the KV cache holds {fitting} tokens, which is less than -c; raise --cache-ram, or use a smaller -ctk, -ctv or -ub"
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
