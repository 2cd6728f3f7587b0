//! One [`Runtime`] owns what the models of a process share: the thread pool, the GPUs and the memory budget. It loads
//! models onto them, and holds each until it is unloaded. The server, the command line and the library are fronts on it.

mod devices;
mod disk;
pub mod error;
mod failover;
pub mod files;
#[cfg_attr(not(feature = "gpu"), path = "no_gpu.rs")]
pub mod gpu;
mod loading;
mod model;
mod options;
mod stream;
mod workload;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use self::devices::Devices;
pub use self::error::{Error, ErrorKind, FLAGS, Result};
pub use self::failover::{Failover, Standby};
pub use self::loading::{BareModel, ModelSpec};
pub use self::model::LoadedModel;
pub use self::options::{Device, Options, WeightType};
pub use self::stream::AnswerStream;
pub use self::workload::{ModelFiles, NamedFile, Workload};

/// The devices of a process, and the models that are loaded on them.
#[derive(Default)]
pub struct Runtime {
    devices: Arc<Devices>,
    models: Mutex<Vec<Arc<LoadedModel>>>,
}

impl Runtime {
    /// Loads a model and any drafter, and starts its engine.
    pub fn load(&self, spec: ModelSpec) -> Result<Arc<LoadedModel>> {
        Ok(self.add(loading::load(&self.devices, spec)?))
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

    /// The model for a request that names none: the first that was loaded.
    pub fn default_model(&self) -> Option<Arc<LoadedModel>> {
        self.models().first().cloned()
    }

    /// Cancels the model's requests, saves its cache and frees its memory, whoever else still refers to it.
    pub fn unload(&self, model: &Arc<LoadedModel>) {
        self.models().retain(|other| !Arc::ptr_eq(other, model));
        model.engines.stop();
    }

    /// [Unloads](Self::unload) every model.
    pub fn unload_all(&self) {
        while let Some(model) = self.default_model() {
            self.unload(&model);
        }
    }

    fn models(&self) -> MutexGuard<'_, Vec<Arc<LoadedModel>>> {
        self.models.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
