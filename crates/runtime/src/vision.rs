//! Finding a model's vision projector, and checking it. No weights are read.

use std::path::Path;
use std::sync::Arc;

use shohin_engine::{Config, Projector, Vocabulary};
use shohin_formats::{Container, ModelFile, Packing};
use shohin_image::Preprocessor;

use crate::{FLAGS, ModelSpec, Result, error, files};

/// A projector, and what prepares images for it.
pub(crate) struct Vision {
    pub projector: Projector,
    pub preprocessor: Arc<Preprocessor>,
    /// The most memory that it takes on a device.
    pub peak_bytes: usize,
}

impl Vision {
    /// `None` if the model is to read only text.
    pub fn open(spec: &ModelSpec, model: &Config, vocabulary: &Vocabulary) -> Result<Option<Self>> {
        let limits = spec.options.image_tokens();
        let Some(projector) = unless_spare(spec, projector(spec, model))? else { return Ok(None) };
        let tokens = limits.resolve(&projector).map_err(|error| error::of_request(error, &FLAGS))?;
        let preprocessor = vocabulary
            .tokenizer()
            .and_then(|tokenizer| Preprocessor::new(projector.clone(), tokenizer.clone(), limits));
        let preprocessor = preprocessor.map(Some).map_err(|error| error::of_loading(source(spec), error));
        let peak_bytes = projector.peak_bytes(*tokens.end());
        Ok(unless_spare(spec, preprocessor)?.map(|preprocessor| Self {
            projector,
            preprocessor: Arc::new(preprocessor),
            peak_bytes,
        }))
    }
}

/// The fault of a projector that nobody asked for must not fail the model.
fn unless_spare<T>(spec: &ModelSpec, outcome: Result<Option<T>>) -> Result<Option<T>> {
    match outcome {
        Err(error) if spec.options.projector.is_none() => {
            log::warn!("images cannot be read: {error}");
            Ok(None)
        }
        outcome => outcome,
    }
}

/// The projector's file, or the checkpoint that may hold it.
fn source(spec: &ModelSpec) -> &Path {
    spec.options.projector.as_ref().or(spec.spare_projector.as_ref()).unwrap_or(&spec.path)
}

/// The projector that `spec` would use with a model of this shape, if any.
pub fn projector(spec: &ModelSpec, model: &Config) -> Result<Option<Projector>> {
    let path = source(spec);
    let open = || -> shohin_engine::Result<_> {
        let mut file = match ModelFile::open_own_projector(path)? {
            Some(own) => own,
            None if path == spec.path && spec.options.projector.is_none() => return Ok(None),
            None => ModelFile::open(path)?,
        };
        if file.container == Container::Checkpoint {
            file.pack(Packing {
                wanted: Some(files::projector_type(spec.options.weight_type.map(files::block_type))),
                ..Packing::default()
            })?;
        }
        Projector::new(file, model).map(Some)
    };
    if spec.options.reads_images { open().map_err(|error| error::of_loading(path, error)) } else { Ok(None) }
}
