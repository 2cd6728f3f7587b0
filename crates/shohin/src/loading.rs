//! From a path to a model on the CPU.

use std::path::Path;
use std::time::Instant;

use indicatif::HumanBytes;
use shohin_cpu::{Cpu, Isa};
use shohin_engine::{Blueprint, Engine, Language, Model};
use shohin_formats::{BlockType, Container, ModelFile};

use crate::{Error, ErrorKind, Result};

/// Enough tokens to hide reading the weights, and few enough for their activations to stay cached.
pub const DEFAULT_STEP_TOKENS: usize = 256;
const MAX_STEP_TOKENS: usize = 8192;

/// How to load a model. Only `weight_type` has any effect on its output.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The most tokens of prompt and answer together. By default, as many as the model was made for:
    /// memory is taken only as they are used.
    pub context: Option<usize>,
    /// By default, one for each physical performance core that the process may use.
    pub threads: Option<usize>,
    /// By default, the fastest that the processor has.
    pub isa: Option<Isa>,
    /// The most prompt tokens to read in one step.
    pub step_tokens: Option<usize>,
    /// What to turn safetensors matrices into; by default `Q8_0`. A GGUF file is used as it is.
    pub weight_type: Option<WeightType>,
}

/// A type that safetensors can be loaded as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WeightType {
    /// 8.5 bits a weight.
    Q8_0,
    /// 4.5 bits a weight.
    Q4_0,
    /// Half precision.
    F16,
    /// Brain floating point.
    Bf16,
    /// Single precision.
    F32,
}

/// A model that is ready to run, with what else its file held.
pub struct Loaded {
    pub file: ModelFile,
    pub model: Box<dyn Model>,
    pub language: Language,
}

impl Loaded {
    pub fn start(self) -> Result<Engine> {
        Engine::start(self.model, self.language, &self.file.metadata).map_err(Error::of_engine)
    }
}

pub fn open(path: &Path, weight_type: Option<WeightType>) -> Result<ModelFile> {
    let import_as = match weight_type {
        None | Some(WeightType::Q8_0) => BlockType::Q8_0,
        Some(WeightType::Q4_0) => BlockType::Q4_0,
        Some(WeightType::F16) => BlockType::F16,
        Some(WeightType::Bf16) => BlockType::BF16,
        Some(WeightType::F32) => BlockType::F32,
    };
    let file = ModelFile::open(path, import_as).map_err(|error| Error::of_loading(path, error))?;
    match file.container {
        Container::Safetensors => {
            log::info!("reading safetensors as {import_as} (--weight-type chooses another type)")
        }
        Container::Gguf if weight_type.is_some() => log::warn!("--weight-type has no effect on a GGUF file"),
        Container::Gguf => {}
    }
    Ok(file)
}

pub fn load(path: &Path, options: &Options) -> Result<Loaded> {
    let start = Instant::now();
    let step_tokens = options.step_tokens.unwrap_or(DEFAULT_STEP_TOKENS);
    if !(1..=MAX_STEP_TOKENS).contains(&step_tokens) || options.context == Some(0) {
        let bounds = format!("a step must have 1 to {MAX_STEP_TOKENS} tokens, and the context at least 1");
        return Err(Error::new(ErrorKind::Request, bounds));
    }
    let file = open(path, options.weight_type)?;
    let (model, language) =
        build(&file, options, step_tokens).map_err(|error| Error::of_loading(path, error))?;

    let info = model.info();
    log::info!(
        "loaded {} {} in {:.1} s: {} of weights, {} of KV a token, context {}; {}",
        info.config.architecture,
        packing(&file),
        start.elapsed().as_secs_f64(),
        HumanBytes(info.weight_bytes as u64),
        HumanBytes(info.config.attention.kv_bytes_per_token() as u64),
        info.context,
        info.device,
    );
    if info.context > info.config.trained_context {
        log::warn!(
            "the model was made for {} tokens, and will get worse beyond them",
            info.config.trained_context
        );
    }
    Ok(Loaded { file, model, language })
}

/// The type that most of the weights have.
pub fn packing(file: &ModelFile) -> String {
    file.tensors_by_type().first().map_or_else(String::new, |(block_type, _)| block_type.to_string())
}

/// The weights come last, so that every other fault shows at once.
fn build(
    file: &ModelFile,
    options: &Options,
    step_tokens: usize,
) -> shohin_engine::Result<(Box<dyn Model>, Language)> {
    let blueprint = Blueprint::new(file)?;
    let language = Language::read(&file.metadata, blueprint.config.vocabulary)?;
    let cpu = Cpu::new(options.isa, options.threads.unwrap_or_else(shohin_cpu::default_threads))?;
    if options.isa.is_none() && cpu.isa() == Isa::Portable {
        log::warn!("there are no fast kernels for this processor, so the much slower portable ones will run");
    }
    let context = options.context.unwrap_or(blueprint.config.trained_context);
    Ok((blueprint.load(cpu, context, step_tokens)?, language))
}
