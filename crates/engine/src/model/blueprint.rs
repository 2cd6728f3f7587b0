//! From a file to a model.

use shohin_backend::{Backend, KvTypes};
use shohin_formats::{ModelFile, Tensor};

use super::attached::Plan;
use super::reader::{Device, Nowhere, Reader};
use super::rotation::{Extent, Rotations};
use super::transformer::Transformer;
use super::weights::{Weights, take_angles};
use super::{Config, DrafterKind, KvMeter, Model, ModelInfo};
use crate::{Error, Result};

/// A file that holds exactly the tensors its metadata calls for. Making one reads no matrix, so a bad
/// file is refused at once, and every size has been borne out before anything is allocated.
#[derive(Clone)]
pub struct Blueprint<'a> {
    file: &'a ModelFile,
    rotations: Rotations,
    drafter: Option<Plan<'a>>,
    /// The model's shape.
    pub config: Config,
}

impl<'a> Blueprint<'a> {
    /// Checks `file`. Any MTP block in it is checked and loaded only [on request](Self::attach_own_head).
    pub fn new(file: &'a ModelFile) -> Result<Self> {
        let (config, rotations) = (Config::read(file)?, Rotations::read(file, Extent::Whole)?);
        let mut reader = Reader::new(file, &rotations, config.norm_epsilon, Nowhere);
        Weights::take(&config, &mut reader)?;
        take_angles(&config, &mut reader)?;
        reader.skip(|name| config.is_in_mtp_block(name));
        reader.finish(&format!("a {} model of {} blocks", config.architecture, config.blocks))?;
        Ok(Self { file, rotations, drafter: None, config })
    }

    /// Chooses how keys and values are stored.
    pub fn set_kv_types(&mut self, types: KvTypes) -> Result<()> {
        let size = self.config.attention.head_size;
        if types != KvTypes::default() && !KvTypes::HEAD_SIZES.contains(&size) {
            return Err(Error::InvalidRequest(format!(
                "a {types} KV cache needs heads of 64, 128 or 256, and this model's are of {size}; use f16"
            )));
        }
        self.config.attention.types = types;
        Ok(())
    }

    /// Makes the file's own MTP block the model's drafter, and says whether it has one.
    pub fn attach_own_head(&mut self) -> Result<bool> {
        if self.config.has_mtp_block {
            self.drafter = Some(Plan::in_model(self.file, &self.config)?);
        }
        Ok(self.config.has_mtp_block)
    }

    /// Checks a drafter's file against this model. One that reads the model's hidden states will be loaded
    /// as a part of it; a [simple](DrafterKind::Simple) one is left to be loaded as a model of its own.
    pub fn attach(&mut self, file: &'a ModelFile) -> Result<DrafterKind> {
        let kind = DrafterKind::of(file, self.file)?;
        if kind == DrafterKind::Simple {
            Blueprint::new(file)?;
        } else {
            self.drafter = Some(Plan::beside_model(file, kind, &self.config)?);
        }
        Ok(kind)
    }

    /// Those of the files that it will load from.
    fn tensors(&self) -> impl Iterator<Item = &'a Tensor> {
        let drafter = self.drafter.as_ref().map(Plan::file).filter(|file| !std::ptr::eq(*file, self.file));
        [self.file].into_iter().chain(drafter).flat_map(|file| file.tensors.values())
    }

    /// Loads the weights. A sequence may then hold `context` tokens, and a step `step_rows`.
    pub fn load<B: Backend>(
        self,
        mut backend: B,
        context: usize,
        step_rows: usize,
    ) -> Result<Box<dyn Model>> {
        backend.expect(self.tensors())?;
        let Self { file, rotations, drafter, config } = self;
        let mut reader =
            Reader::new(file, &rotations, config.norm_epsilon, Device::new(&mut backend, &rotations)?);
        let (weights, angles) = (Weights::take(&config, &mut reader)?, take_angles(&config, &mut reader)?);
        let weight_bytes = reader.store.matrix_bytes;
        drop(reader);
        let (drafter, drafter_info) = drafter
            .map(|plan| plan.load(&mut backend, &weights, config.attention.types, step_rows))
            .transpose()?
            .unzip();
        let info = ModelInfo {
            config,
            device_name: backend.name(),
            device: backend.describe(),
            arithmetic: backend.arithmetic(),
            context,
            step_rows,
            parameters: file.weights(),
            weight_bytes,
            streamed_bytes: weights.streamed().into_iter().map(B::matrix_bytes).sum(),
            drafter: drafter_info,
            kv_meter: KvMeter::default(),
        };
        Ok(Box::new(Transformer::new(backend, info, weights, angles, drafter)?))
    }
}
