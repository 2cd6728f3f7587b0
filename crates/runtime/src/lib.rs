//! One [`Runtime`] owns what the models of a process share: the thread pool, the GPUs and the memory budget. It loads
//! models onto them, and holds each until it is unloaded. The server, the command line and the library are fronts on it.

mod devices;
mod disk;
mod embedding;
pub mod error;
mod failover;
pub mod files;
#[cfg_attr(not(feature = "gpu"), path = "no_gpu.rs")]
pub mod gpu;
mod loading;
mod model;
mod options;
mod spec;
mod stream;
pub mod vision;
mod workload;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use shohin_engine::{DrafterKind, has_mtp_block};

use self::devices::Devices;
pub use self::devices::Room;
pub use self::embedding::{EmbeddingBatch, Vectors};
pub use self::error::{Error, ErrorKind, FLAGS, Result};
pub use self::failover::{Failover, Standby};
pub use self::loading::BareModel;
pub use self::model::{KeptCache, LoadedModel};
pub use self::options::{Device, Options, WeightType};
pub use self::spec::{ByThinking, ModelSpec};
pub use self::stream::AnswerStream;
pub use self::workload::{ModelFiles, NamedFile, Workload};

/// The devices of a process, and the models that are loaded on them.
#[derive(Default)]
pub struct Runtime {
    devices: Arc<Devices>,
    models: Mutex<Vec<Arc<LoadedModel>>>,
}

impl Runtime {
    /// A runtime whose models share at most `bytes` of KV on each device, unless they have a limit of their own.
    pub fn with_kv_limit(bytes: Option<usize>) -> Self {
        Self { devices: Arc::new(Devices::new(bytes)), models: Mutex::default() }
    }

    /// Loads a model and any drafter, and starts its engine.
    pub fn load(&self, spec: &ModelSpec) -> Result<Arc<LoadedModel>> {
        self.load_from(spec, &mut self.open(spec)?, &mut None)
    }

    /// Reads the headers of a model and its drafter. A spare drafter is taken only if it costs the model no device.
    pub fn open(&self, spec: &ModelSpec) -> Result<ModelFiles> {
        let mut files = ModelFiles::open(&spec.path, &spec.options)?;
        let wants_mtp = spec.drafter_kind.is_none_or(|kind| kind == DrafterKind::Mtp);
        let has_drafter = files.drafter.is_some() || wants_mtp && has_mtp_block(&files.model.file);
        if has_drafter || spec.spare_drafters.is_empty() || !spec.options.own_drafter {
            return Ok(files);
        }
        let alone = self.room_for(spec, &files)?.max(Room::AfterUnloading);
        for path in &spec.spare_drafters {
            let room = NamedFile::open(path, None, None).and_then(|drafter| {
                files.drafter = Some(drafter);
                self.room_for(spec, &files)
            });
            match room {
                Ok(room) if room <= alone => return Ok(files),
                Ok(_) => log::info!("there is no room for the drafter {}", path.display()),
                Err(error) => log::info!("a drafter beside the model is not used: {error}"),
            }
        }
        Ok(ModelFiles { drafter: None, ..files })
    }

    /// Whether there is memory for a model that has been [opened](Self::open).
    pub fn room_for(&self, spec: &ModelSpec, files: &ModelFiles) -> Result<Room> {
        let workload = files.workload(&spec.options)?;
        let on_cpu = self
            .models()
            .iter()
            .filter(|model| model.is_on_cpu())
            .map(|model| model.engine().info().all_weight_bytes())
            .sum();
        let placement = self.devices.place(&spec.options, spec.stays_on_gpu);
        placement.map(|placement| placement.room_for(&workload, on_cpu)).map_err(|error| files.blame(error))
    }

    /// Loads a model that has been [opened](Self::open). It takes over `kept`, if that is the cache of the same model.
    pub fn load_from(
        &self,
        spec: &ModelSpec,
        files: &mut ModelFiles,
        kept: &mut Option<KeptCache>,
    ) -> Result<Arc<LoadedModel>> {
        Ok(self.add(loading::load(&self.devices, spec, files, kept)?))
    }

    /// Loads only a model's weights, for a caller that runs the steps itself.
    pub fn load_bare(&self, files: &ModelFiles, options: &Options) -> Result<BareModel> {
        loading::load_bare(&self.devices, files, options)
    }

    /// Holds a model whose engine is running already. Tests add their scripted models this way.
    pub fn add(&self, model: LoadedModel) -> Arc<LoadedModel> {
        let model = Arc::new(model);
        self.models().push(model.clone());
        model
    }

    /// Cancels the model's requests, saves its cache and frees its weights, whoever else still refers to it. Returns the
    /// cache in memory, for a caller that may load the model again.
    pub fn unload(&self, model: &Arc<LoadedModel>) -> Option<KeptCache> {
        let cache = model.engines.stop();
        self.models().retain(|other| !Arc::ptr_eq(other, model));
        self.devices.resize_host_budget(0);
        Some(KeptCache { cache: cache?, identity: model.cache_identity.clone() })
    }

    /// [Unloads](Self::unload) every model. They save their caches at the same time.
    pub fn unload_all(&self) {
        let models = self.models().clone();
        std::thread::scope(|scope| models.iter().for_each(|model| _ = scope.spawn(|| self.unload(model))));
    }

    fn models(&self) -> MutexGuard<'_, Vec<Arc<LoadedModel>>> {
        self.models.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
