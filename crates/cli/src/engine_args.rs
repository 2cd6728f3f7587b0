//! The flags that `run`, `serve` and `draft` share.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use clap::Args;
use shohin_chat::{CHATML, ChatTemplate};
use shohin_engine::Generation;
use shohin_hub::Hub;
use shohin_runtime::{LoadedModel, ModelSpec, Options, Runtime};

use crate::media_args::MediaArgs;
use crate::model_args::{ModelArgs, SourceArgs};
use crate::sampling_args::SamplingArgs;
use crate::speculation_args::SpeculationArgs;
use crate::{model_name, text_input};

#[derive(Args)]
pub struct EngineArgs {
    /// Tokens of prompt and answer together, for each request; 0 is the model's own length. Memory is taken as used
    #[arg(short, long, value_name = "N", default_value_t = 0)]
    ctx_size: usize,
    /// Threads; -1 is one for each physical performance core
    #[arg(short, long, value_name = "N", default_value_t = -1)]
    threads: i64,
    /// [-np] Requests that run at once; -1 is the default
    #[arg(long, alias = "np", value_name = "N", default_value_t = Options::default().parallel as i64)]
    parallel: i64,
    /// Further requests that may wait; more are refused
    #[arg(long, value_name = "N", default_value_t = Options::default().queue)]
    max_queue: usize,
    /// [-cram] MiB for the KV of running and cached requests; -1 is no limit, and 0 caches nothing
    /// [default: 60% of the available memory, or all that a GPU has left]
    #[arg(long, alias = "cram", value_name = "MiB")]
    cache_ram: Option<i64>,
    /// A folder in which the prefix cache is kept too, so that it survives a restart
    #[arg(long, value_name = "DIR")]
    pub cache_dir: Option<PathBuf>,
    /// MiB that the folder may hold; -1 is no limit [default: 16384]
    #[arg(long, value_name = "MiB")]
    cache_disk: Option<i64>,
    /// Read every prompt from its start
    #[arg(long)]
    no_cache_prompt: bool,
    /// Undo --no-cache-prompt
    #[arg(long, overrides_with = "no_cache_prompt", hide = true)]
    cache_prompt: bool,
    /// A Jinja chat template, in place of the model's
    #[arg(long, value_name = "PATH")]
    chat_template_file: Option<PathBuf>,
    /// A Jinja chat template given as text, or chatml
    #[arg(long, value_name = "JINJA", conflicts_with = "chat_template_file")]
    chat_template: Option<String>,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    speculation: SpeculationArgs,
    #[command(flatten)]
    media: MediaArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
}

impl EngineArgs {
    /// What these flags ask for, with `name` as the model if they name none. The model and the drafter are fetched, if need be.
    pub fn resolve(&self, name: Option<&str>) -> Result<ModelSpec> {
        let Some(name) = name else {
            let source = self.model.source.resolve_as(self.speculation.model_role(), &self.hub())?;
            return Ok(ModelSpec { name: source.name, ..self.settings_for(&source.path)? });
        };
        let named = model_name::resolve(&self.hub(), name, self.speculation.wants_any_drafter())?;
        Ok(named.apply_to(self.settings_for(named.path())?))
    }

    /// These flags, as the settings of the model at `path`.
    pub fn settings_for(&self, path: &Path) -> Result<ModelSpec> {
        Ok(self.media.apply_to(ModelSpec {
            drafter_kind: self.speculation.wanted_kind(),
            defaults: Generation { drafts: self.speculation.limits(), ..self.sampling.generation() },
            sampling: self.sampling.overrides(),
            ..ModelSpec::new(path.to_owned(), self.options(path)?)
        }))
    }

    /// The hub that models are fetched from, each with its projector unless the flags name another or want none.
    pub fn hub(&self) -> Hub {
        self.model.source.hub.open().with_projectors(!self.media.no_mmproj && self.media.mmproj.is_none())
    }

    pub fn source(&self) -> &SourceArgs {
        &self.model.source
    }

    /// Whether some flag can suit only one model, as a drafter or a tokenizer does.
    pub fn is_for_one_model(&self) -> bool {
        let has_template = self.chat_template.is_some() || self.chat_template_file.is_some();
        has_template
            || self.media.mmproj.is_some()
            || self.speculation.names_drafter()
            || self.model.source.has_tokenizer()
    }

    /// Loads `spec`, and warns if it is not on the device that the flags ask for.
    pub fn load(&self, runtime: &Runtime, spec: &ModelSpec) -> Result<Arc<LoadedModel>> {
        let model = runtime.load(spec)?;
        self.model.device.warn_if_unmet(model.engine().info());
        Ok(model)
    }

    /// Sets a command's own defaults for the flags that were not given, and a seed of 0.
    pub fn default_to(&mut self, max_tokens: i64, temperature: Option<f32>) {
        self.sampling.default_to(max_tokens, temperature);
    }

    fn options(&self, model: &Path) -> Result<Options> {
        let mut options = self.model.options(self.threads, self.ctx_size)?;
        self.speculation.apply(&self.model.source, model, &mut options)?;
        options.parallel = self.parallel.try_into().unwrap_or(options.parallel);
        options.chat_template = match self.chat_template.as_deref() {
            None => self.chat_template_file.as_deref().map(read_template).transpose()?,
            Some("chatml") => Some(CHATML.to_owned()),
            Some(source) if source.contains('{') => Some(source.to_owned()),
            Some(name) => {
                bail!("there is no built-in template {name:?}; use chatml, or --chat-template-file")
            }
        };
        options.queue = self.max_queue;
        options.prefix_cache = !self.no_cache_prompt && self.cache_ram != Some(0);
        let bytes = |mebibytes: i64| {
            usize::try_from(mebibytes).map_or(usize::MAX, |count| count.saturating_mul(1 << 20))
        };
        options.cache_bytes = self.cache_ram.filter(|&mebibytes| mebibytes != 0).map(bytes);
        options.cache_dir = self.cache_dir.clone();
        options.cache_dir_bytes =
            self.cache_disk.map_or(options.cache_dir_bytes, |mebibytes| bytes(mebibytes) as u64);
        if self.cache_disk.is_some() && self.cache_dir.is_none() {
            log::warn!("--cache-disk has no effect without --cache-dir");
        }
        Ok(options)
    }
}

/// Reads a template, and refuses a file with no Jinja in it: such a template is valid, but drops every message.
fn read_template(path: &Path) -> Result<String> {
    let source = text_input::read(path)?;
    anyhow::ensure!(source.contains('{'), "{} has no Jinja in it, so it is no chat template", path.display());
    // Compile the template here, so that any error names the file.
    ChatTemplate::new(&source, "", "").with_context(|| path.display().to_string())?;
    Ok(source)
}
