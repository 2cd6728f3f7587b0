//! Which models `serve` offers.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use shohin_catalog::{Catalog, Limits, Sources};
use shohin_runtime::{ModelSpec, Runtime};

use super::presets::Presets;
use crate::chat_args::ChatArgs;
use crate::engine_args::EngineArgs;
use crate::model_name;
use crate::models::existing_folder;

#[derive(clap::Args)]
#[command(next_help_heading = "Many models")]
pub struct CatalogArgs {
    /// Offer the models in this folder, and those that are downloaded. There is then no default model
    #[arg(long, value_name = "DIR")]
    models_dir: Option<PathBuf>,
    /// An INI file with a section of flags for each model, and [*] for all
    #[arg(long, value_name = "PATH")]
    models_preset: Option<PathBuf>,
    /// The most models that are loaded at once; 0 is as many as fit
    #[arg(long, value_name = "N", default_value_t = 4)]
    models_max: usize,
    /// Load a model only when POST /models/load asks for it
    #[arg(long)]
    no_models_autoload: bool,
    /// Undo --no-models-autoload
    #[arg(long, overrides_with = "no_models_autoload", hide = true)]
    models_autoload: bool,
    /// Unload a model that has been idle for so long, until it is asked for again; -1 is never
    #[arg(long, value_name = "N", default_value_t = -1)]
    sleep_idle_seconds: i64,
}

/// The flags that may differ from one model to another.
#[derive(clap::Parser)]
pub struct ModelSettings {
    #[command(flatten)]
    chat: ChatArgs,
    #[command(flatten)]
    pub engine: EngineArgs,
}

impl ModelSettings {
    /// The model that the flags or `name` ask for, or else the default one.
    pub fn resolve(&self, name: Option<&str>) -> Result<ModelSpec> {
        Ok(ModelSpec { chat: self.chat.clone().into(), ..self.engine.resolve(name)? })
    }

    /// The settings for a model that is yet to be named.
    pub fn template(&self) -> Result<ModelSpec> {
        Ok(ModelSpec { chat: self.chat.clone().into(), ..self.engine.settings_for(Path::new(""))? })
    }
}

impl CatalogArgs {
    pub fn autoloads(&self) -> bool {
        !self.no_models_autoload
    }

    pub fn read_presets(&self) -> Result<Presets> {
        self.models_preset.as_deref().map_or_else(|| Ok(Presets::default()), Presets::read)
    }

    /// `name` and `alias` are the server's `MODEL` and `--alias`.
    pub fn open(
        &self,
        settings: &ModelSettings,
        name: Option<&str>,
        alias: Option<String>,
        presets: Presets,
    ) -> Result<Arc<Catalog>> {
        let limits = Limits {
            max_loaded: Some(self.models_max).filter(|&most| most > 0),
            idle_time: u64::try_from(self.sleep_idle_seconds)
                .ok()
                .filter(|&seconds| seconds > 0)
                .map(Duration::from_secs),
        };
        let folder =
            self.models_dir.as_deref().map(|path| existing_folder("--models-dir", path)).transpose()?;
        let engine = &settings.engine;
        let has_own_list = self.models_dir.is_some() || self.models_preset.is_some();
        let names_model = name.is_some() || engine.source().names_model();
        ensure!(
            !has_own_list || !names_model && alias.is_none(),
            "a server offers one model that is named, or those of --models-dir and --models-preset; leave out one or the other"
        );
        if names_model || !has_own_list && (alias.is_some() || engine.is_for_one_model()) {
            let mut spec = settings.resolve(name)?;
            spec.name = alias.unwrap_or(spec.name);
            let runtime = Runtime::default();
            let model = engine.load(&runtime, &spec)?;
            return Ok(Catalog::of_one(runtime, spec, model, limits)?);
        }

        let (mut template, presets) = presets.resolve(settings)?;
        let default = if has_own_list { None } else { default_model(settings)? };
        // The limit that all models are given is one for all of them together.
        let kv_limit = template.options.cache_bytes.take();
        let mut sources = Sources { default, folder, template, presets, hub: engine.hub() };
        for spec in sources.presets.iter_mut().map(|preset| &mut preset.spec).chain(&mut sources.default) {
            spec.options.cache_bytes.take_if(|bytes| Some(*bytes) == kv_limit);
        }
        let catalog = Catalog::of_many(Runtime::with_kv_limit(kv_limit), sources, limits)?;
        let offers = catalog.offers();
        for fault in offers.iter().filter(|offer| offer.is_listed()).filter_map(|offer| offer.facts().err()) {
            log::warn!("{fault}");
        }
        log::info!("models to choose from: {}", offers.iter().filter(|offer| offer.facts().is_ok()).count());
        Ok(catalog)
    }
}

/// A user who is offline, and has other models, can do without it.
fn default_model(settings: &ModelSettings) -> Result<Option<ModelSpec>> {
    match settings.resolve(None) {
        Err(error) if model_name::offers(None).iter().any(|offer| offer.facts().is_ok()) => {
            log::warn!("there is no default model, so each request must name one: {error:#}");
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}
