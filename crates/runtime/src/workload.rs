//! A model and its drafter, checked against each other and ready for a device. No weights have been read.

use std::path::{Path, PathBuf};

use shohin_cpu::Cpu;
use shohin_engine::{DrafterKind, Error as EngineError, ModelLoader, check_drafter_vocabulary};
use shohin_formats::ModelFile;

use crate::{Error, ErrorKind, Options, Result, WeightType, error, files};

/// Enough tokens to hide reading the weights, and few enough for their activations to stay cached.
const DEFAULT_STEP_TOKENS: usize = 256;
const MAX_STEP_TOKENS: usize = 8192;
const LEAST_TOKENS: usize = 4096;

/// An open file, and the path that names it in errors.
pub struct NamedFile {
    /// Where it came from.
    pub path: PathBuf,
    /// Its keys and tensors.
    pub file: ModelFile,
    /// The [version](files::version) that it had just before it was opened.
    pub(crate) version: String,
}

impl NamedFile {
    /// A model that no file holds.
    pub fn in_memory(name: &str, file: ModelFile) -> Self {
        Self { path: name.into(), file, version: String::new() }
    }

    pub(crate) fn open(
        path: &Path,
        weight_type: Option<WeightType>,
        tokenizer: Option<&Path>,
    ) -> Result<Self> {
        let version = files::version(path);
        Ok(Self { path: path.to_owned(), file: files::open(path, weight_type, tokenizer)?, version })
    }
}

/// The files of a model and its drafter.
pub struct ModelFiles {
    /// The model's.
    pub model: NamedFile,
    /// The drafter's, if it has one of its own.
    pub drafter: Option<NamedFile>,
}

/// What a device is asked to hold.
#[derive(Clone)]
pub struct Workload<'a> {
    /// The model, with any drafter that is a part of it.
    pub model: ModelLoader<'a>,
    /// A smaller model that drafts.
    pub small_model: Option<ModelLoader<'a>>,
    /// The kind of drafter, if there is one.
    pub drafter_kind: Option<DrafterKind>,
    /// The context that the user asked for, if any.
    pub wanted_context: Option<usize>,
    /// The most tokens in a step.
    pub step_rows: usize,
    /// The memory that a vision projector will take, if it is to run beside the model.
    pub projector_bytes: Option<usize>,
}

impl Workload<'_> {
    /// The most tokens in a sequence, if there is memory for them.
    pub fn context(&self) -> usize {
        let config = &self.model.config;
        self.wanted_context.unwrap_or(config.trained_context).min(config.max_context)
    }

    /// A device that holds fewer tokens than this is too small.
    pub fn least_tokens(&self) -> usize {
        LEAST_TOKENS.min(self.context())
    }

    /// Roughly the least memory that it needs on the CPU: its weights, and the KV of [a short context](Self::least_tokens).
    pub fn host_bytes(&self) -> usize {
        let loaders = [&self.model].into_iter().chain(&self.small_model);
        let config = &self.model.config;
        loaders.flat_map(ModelLoader::matrices).map(Cpu::packed_bytes).sum::<usize>()
            + config.state_bytes()
            + self.least_tokens() * config.attention.kv_bytes_per_token()
    }
}

impl ModelFiles {
    /// Reads the headers of the model at `path`, and of any drafter that `options` name.
    pub fn open(path: &Path, options: &Options) -> Result<Self> {
        Ok(Self {
            model: NamedFile::open(path, options.weight_type, options.tokenizer.as_deref())?,
            drafter: options.drafter.as_ref().map(|path| NamedFile::open(path, None, None)).transpose()?,
        })
    }

    /// Checks the files against each other and against `options`.
    pub fn workload(&self, options: &Options) -> Result<Workload<'_>> {
        let step_rows = options.step_tokens.unwrap_or(DEFAULT_STEP_TOKENS);
        if !(1..=MAX_STEP_TOKENS).contains(&step_rows) || options.context == Some(0) {
            let bounds =
                format!("a step must have 1 to {MAX_STEP_TOKENS} tokens, and the context at least 1");
            return Err(error::new(ErrorKind::Request, bounds));
        }
        if options.parallel == 0 {
            return Err(error::new(ErrorKind::Request, "at least one request must be able to run"));
        }
        self.check(options, step_rows).map_err(|error| self.blame(error))
    }

    /// Names the file that is at fault: the model's, or the drafter's.
    pub(crate) fn blame(&self, error: EngineError) -> Error {
        match (error, &self.drafter) {
            (EngineError::InDrafter(error), Some(drafter)) => error::of_loading(&drafter.path, *error),
            (error, _) => error::of_loading(&self.model.path, error),
        }
    }

    fn check(&self, options: &Options, step_rows: usize) -> shohin_engine::Result<Workload<'_>> {
        let mut model = ModelLoader::new(&self.model.file)?;
        let drafter_kind = self.attach_drafter(&mut model, options)?;
        model.set_kv_types(options.kv_types())?;
        model.expect_requests(options.parallel);
        options.pooling.into_iter().for_each(|pooling| model.set_pooling(pooling));
        let check_small_model = |file| {
            let mut loader = ModelLoader::new(file)?;
            loader.set_kv_types(options.kv_types().for_drafter(loader.config.attention.head_size))?;
            loader.expect_requests(options.parallel);
            Ok(loader)
        };
        let small_file = self.drafter.as_ref().filter(|_| drafter_kind == Some(DrafterKind::Simple));
        let small_model =
            small_file.map(|small| check_small_model(&small.file)).transpose().map_err(in_drafter)?;
        Ok(Workload {
            model,
            small_model,
            drafter_kind,
            wanted_context: options.context,
            step_rows,
            projector_bytes: None,
        })
    }

    /// Adds the drafter's file, or else an MTP head in the model's own, and says what kind it is.
    fn attach_drafter<'a>(
        &'a self,
        loader: &mut ModelLoader<'a>,
        options: &Options,
    ) -> shohin_engine::Result<Option<DrafterKind>> {
        if let Some(NamedFile { file, .. }) = &self.drafter {
            let kind = loader.attach(file).map_err(in_drafter)?;
            check_drafter_vocabulary(&self.model.file.metadata, &file.metadata).map_err(in_drafter)?;
            return Ok(Some(kind));
        }
        let has_head = options.own_drafter
            && loader.attach_embedded_mtp().unwrap_or_else(|error| {
                log::warn!("the model's MTP head is not used: {error}");
                false
            });
        Ok(has_head.then_some(DrafterKind::Mtp))
    }
}

pub fn in_drafter(error: EngineError) -> EngineError {
    EngineError::InDrafter(Box::new(error))
}
