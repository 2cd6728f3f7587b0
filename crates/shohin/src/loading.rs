//! From a path to a model on its device.

use std::path::Path;
use std::time::Instant;

use indicatif::HumanBytes;
use shohin_engine::{Blueprint, Language, Model, ModelInfo, is_attached_drafter};
use shohin_formats::{BlockType, Container, ModelFile, Packing, read_tokenizer};

use crate::device::Devices;
use crate::{Error, ErrorKind, Options, Result, WeightType};

/// Enough tokens to hide reading the weights, and few enough for their activations to stay cached.
pub const DEFAULT_STEP_TOKENS: usize = 256;
const MAX_STEP_TOKENS: usize = 8192;

/// A model that is ready to run, with what else its file held.
pub struct Loaded {
    pub model: Box<dyn Model>,
    pub language: Language,
    /// The type that most of its weights have.
    pub packing: String,
    /// For a drafter to share.
    pub devices: Devices,
}

/// The file as it is to be run.
pub fn open(path: &Path, weight_type: Option<WeightType>, tokenizer: Option<&Path>) -> Result<ModelFile> {
    let wanted = weight_type.map(|kind| match kind {
        WeightType::Q8_0 => BlockType::Q8_0,
        WeightType::Q4_0 => BlockType::Q4_0,
        WeightType::F16 => BlockType::F16,
        WeightType::Bf16 => BlockType::BF16,
        WeightType::F32 => BlockType::F32,
    });
    let mut file = ModelFile::open(path).map_err(|error| Error::of_loading(path, error))?;
    match file.container {
        Container::Checkpoint => {
            let packing = Packing { wanted, otherwise: Some(BlockType::Q8_0), ..Packing::default() };
            file.pack(packing).map_err(|error| Error::of_loading(path, error))?;
            log::info!(
                "reading the checkpoint as {} (--weight-type chooses another type)",
                self::packing(&file)
            )
        }
        Container::Gguf if weight_type.is_some() => log::warn!("--weight-type has no effect on a GGUF file"),
        Container::Gguf => {}
    }
    find_tokenizer(&mut file, path, tokenizer)?;
    Ok(file)
}

/// Gives `file` the tokenizer that is `named`, or if it has none, any that lies beside its `path`.
pub fn find_tokenizer(file: &mut ModelFile, path: &Path, named: Option<&Path>) -> Result<()> {
    let beside =
        || file.tokenizer_beside(path).filter(|_| !file.has_tokenizer() && !is_attached_drafter(file));
    let Some(source) = named.map(Path::to_owned).or_else(beside) else { return Ok(()) };
    let keys = read_tokenizer(&source, file.vocabulary().unwrap_or(0))
        .map_err(|error| Error::of_loading(&source, error))?;
    let tokens =
        keys.get::<Vec<&str>>("tokenizer.ggml.tokens").ok().flatten().map_or(0, |tokens| tokens.len());
    if let Some(rows) = file.vocabulary().filter(|&rows| tokens > rows) {
        let fault = format!(
            "{} has {tokens} tokens, and the model only {rows}; name the model's own with --tokenizer",
            source.display()
        );
        return Err(Error::new(ErrorKind::Model, fault));
    }
    if named.is_none() && file.container == Container::Gguf {
        log::info!("the file has no tokenizer, so {} is used", source.display());
    }
    file.set_tokenizer(&keys);
    Ok(())
}

/// The model alone, with no drafter.
pub fn load(path: &Path, options: &Options) -> Result<Loaded> {
    let file = open(path, options.weight_type, options.tokenizer.as_deref())?;
    let blueprint = Blueprint::new(&file).map_err(|error| Error::of_loading(path, error))?;
    load_checked(&file, blueprint, options, |error| Error::of_loading(path, error))
}

/// `explain` names the file that is at fault.
pub fn load_checked(
    file: &ModelFile,
    blueprint: Blueprint<'_>,
    options: &Options,
    explain: impl FnOnce(shohin_engine::Error) -> Error,
) -> Result<Loaded> {
    let start = Instant::now();
    let step_tokens = options.step_tokens.unwrap_or(DEFAULT_STEP_TOKENS);
    if !(1..=MAX_STEP_TOKENS).contains(&step_tokens) || options.context == Some(0) {
        let bounds = format!("a step must have 1 to {MAX_STEP_TOKENS} tokens, and the context at least 1");
        return Err(Error::new(ErrorKind::Request, bounds));
    }
    let loaded = build(file, blueprint, options, step_tokens).map_err(explain)?;

    let info = loaded.model.info();
    log::info!(
        "loaded in {:.1} s, {}, context {}; {}",
        start.elapsed().as_secs_f64(),
        describe(file, info),
        info.context,
        info.device
    );
    if info.context > info.config.trained_context {
        log::warn!(
            "the model was made for {} tokens, and will get worse beyond them",
            info.config.trained_context
        );
    }
    Ok(loaded)
}

pub fn describe(file: &ModelFile, info: &ModelInfo) -> String {
    let state = match info.config.state_bytes() {
        0 => String::new(),
        bytes => format!(" and {} of state a request", HumanBytes(bytes as u64)),
    };
    format!(
        "{} {}: {} of weights, {} of {} KV a token{state}",
        info.config.architecture,
        packing(file),
        HumanBytes(info.weight_bytes as u64),
        HumanBytes(info.config.attention.kv_bytes_per_token() as u64),
        info.config.attention.types,
    )
}

pub fn packing(file: &ModelFile) -> String {
    file.main_type().map_or_else(String::new, |block_type| block_type.to_string())
}

/// The weights come last, so that every other fault shows at once.
fn build(
    file: &ModelFile,
    mut blueprint: Blueprint<'_>,
    options: &Options,
    step_tokens: usize,
) -> shohin_engine::Result<Loaded> {
    blueprint.set_kv_types(options.kv_types())?;
    options.taps.iter().try_for_each(|taps| blueprint.record_states(taps))?;
    let mut language = Language::read(&file.metadata, blueprint.config.vocabulary)?;
    if options.chat_template.is_none() && !file.metadata.has("tokenizer.chat_template") {
        log::info!("the model has no chat template, so chats will use ChatML");
    }
    options.chat_template.iter().try_for_each(|source| language.set_template(source))?;
    let mut devices = Devices::open(options)?;
    let context = options.context.unwrap_or(blueprint.config.trained_context);
    Ok(Loaded {
        model: devices.load_model(blueprint, context, step_tokens)?,
        language,
        packing: packing(file),
        devices,
    })
}
