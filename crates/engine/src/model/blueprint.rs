//! From a file to a model.

use shohin_backend::{Backend, KvTypes};
use shohin_formats::{ModelFile, Tensor};

use super::attached::Plan;
use super::reader::{Device, Nowhere, Reader, Store};
use super::rotation::{Extent, Rotations};
use super::transformer::Transformer;
use super::weights::{Weights, take_angles};
use super::{Config, DrafterKind, KvMeter, Model, ModelInfo};
use crate::{Error, Result, Token};

/// A file that holds exactly the tensors its metadata calls for. Making one reads no matrix, so a bad
/// file is refused at once, and every size has been borne out before anything is allocated.
#[derive(Clone)]
pub struct Blueprint<'a> {
    file: &'a ModelFile,
    rotations: Rotations,
    drafter: Option<Plan<'a>>,
    recorded: Option<Vec<usize>>,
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
        Ok(Self { file, rotations, drafter: None, recorded: None, config })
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

    /// Has the model keep its [states](Model::states): the input of each of these blocks, and then what the output head
    /// multiplies. One past the last block stands for that one's output.
    pub fn record_states(&mut self, taps: &[usize]) -> Result<()> {
        if let Some(tap) = taps.iter().find(|&&tap| tap > self.config.blocks) {
            return Err(Error::InvalidRequest(format!(
                "the model has {} blocks, so there is no tap {tap}",
                self.config.blocks
            )));
        }
        self.recorded = Some(taps.to_vec());
        Ok(())
    }

    /// Gives each row of the embedding or the output head to `take`, with any rotation undone.
    pub fn read_table<B: Backend, E: From<Error>>(
        &self,
        backend: &mut B,
        table: &Tensor,
        mut take: impl FnMut(&[f32]) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        const AT_ONCE: usize = 64;
        let matrix =
            Device::new(backend, &self.rotations)?.matrix(table, self.rotations.covers(&table.name))?;
        let mut buffer = backend.new_buffer(AT_ONCE, table.columns()).map_err(Error::from)?;
        for tokens in Vec::from_iter(0..table.rows() as Token).chunks(AT_ONCE) {
            backend.embed(&matrix, tokens, &mut buffer);
            (0..tokens.len()).try_for_each(|row| take(backend.read(&buffer, row)))?;
        }
        Ok(())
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
        let Self { file, rotations, drafter, recorded, config } = self;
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
        Ok(Box::new(Transformer::new(backend, info, weights, angles, drafter, recorded)?))
    }
}
