//! Checks a model file, and loads it onto a back end.

use shohin_backend::{Backend, KvTypes};
use shohin_formats::{ModelFile, Tensor};

use super::attached::DrafterLoader;
use super::reader::{DeviceSink, DryRun, TensorReader, TensorSink};
use super::rotation::{Extent, Rotations};
use super::transformer::Transformer;
use super::weights::{Weights, take_angles};
use super::{Config, DrafterKind, KvMeter, Model, ModelInfo, is_attached_drafter};
use crate::{Error, Result, Token};

/// The usual [`ModelInfo::logit_rows`]: enough for eight requests with long drafts. For the 27B, each takes 3 MiB.
const LOGIT_ROWS: usize = 64;

/// A model file whose tensors match its metadata. Checking reads no matrix, so a bad file is refused at once, and every
/// size is validated before anything is allocated.
#[derive(Clone)]
pub struct ModelLoader<'a> {
    file: &'a ModelFile,
    /// In the order of loading.
    matrices: Vec<Tensor>,
    rotations: Rotations,
    drafter: Option<DrafterLoader<'a>>,
    recorded: Option<Vec<usize>>,
    logit_rows: usize,
    /// The model's shape.
    pub config: Config,
}

impl<'a> ModelLoader<'a> {
    /// Checks `file`. Any MTP block in it is checked and loaded only [on request](Self::attach_embedded_mtp).
    pub fn new(file: &'a ModelFile) -> Result<Self> {
        if is_attached_drafter(file) {
            return Err(Error::DrafterAsModel);
        }
        let config = Config::read(file)?;
        let rotations = Rotations::read(file, Extent::Whole)?;
        let mut reader = TensorReader::new(file, &rotations, config.norm_epsilon, DryRun::default());
        Weights::take(&config, &mut reader)?;
        take_angles(&config, &mut reader)?;
        reader.skip(|name| config.is_in_mtp_block(name));
        reader.finish(&format!("a {} model of {} blocks", config.architecture, config.blocks))?;
        let DryRun(matrices) = reader.store;
        Ok(Self { file, matrices, rotations, drafter: None, recorded: None, logit_rows: LOGIT_ROWS, config })
    }

    /// The matrices that will be loaded, those of an attached drafter included.
    pub fn matrices(&self) -> impl Iterator<Item = &Tensor> {
        self.matrices.iter().chain(self.drafter.iter().flat_map(|drafter| &drafter.matrices))
    }

    /// Sets memory aside for a step of this many requests, if that is more than the usual [`ModelInfo::logit_rows`].
    pub fn expect_requests(&mut self, requests: usize) {
        self.logit_rows = requests.max(LOGIT_ROWS);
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

    /// Uses the MTP block in the model's own file as its drafter. Returns false if there is none.
    pub fn attach_embedded_mtp(&mut self) -> Result<bool> {
        if self.config.has_mtp_block {
            self.drafter = Some(DrafterLoader::embedded(self.file, &self.config)?);
        }
        Ok(self.config.has_mtp_block)
    }

    /// Checks a drafter's file against this model. One that reads the model's hidden states will be loaded
    /// as a part of it; a [simple](DrafterKind::Simple) one is left to be loaded as a model of its own.
    pub fn attach(&mut self, file: &'a ModelFile) -> Result<DrafterKind> {
        let kind = DrafterKind::of(file, self.file)?;
        if kind == DrafterKind::Simple {
            ModelLoader::new(file)?;
        } else {
            self.drafter = Some(DrafterLoader::separate(file, kind, &self.config)?);
        }
        Ok(kind)
    }

    /// Makes the model keep its [hidden states](Model::states): the input of each block in `taps`, then the input of
    /// the output head. An index one past the last block means that block's output.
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
            DeviceSink::new(backend, &self.rotations)?.matrix(table, self.rotations.covers(&table.name))?;
        let mut buffer = backend.new_buffer(AT_ONCE, table.columns()).map_err(Error::from)?;
        for tokens in Vec::from_iter(0..table.rows() as Token).chunks(AT_ONCE) {
            backend.embed(&matrix, tokens, &mut buffer);
            (0..tokens.len()).try_for_each(|row| take(backend.read(&buffer, row)))?;
        }
        Ok(())
    }

    /// Loads the weights. A sequence may then hold `context` tokens, and a step `step_rows`.
    pub fn load<B: Backend>(
        self,
        mut backend: B,
        context: usize,
        step_rows: usize,
    ) -> Result<Box<dyn Model>> {
        backend.reserve_weights(self.matrices());
        let Self { file, rotations, drafter, recorded, logit_rows, config, .. } = self;
        let logit_rows = logit_rows.min(step_rows);
        let mut reader = TensorReader::new(
            file,
            &rotations,
            config.norm_epsilon,
            DeviceSink::new(&mut backend, &rotations)?,
        );
        let weights = Weights::take(&config, &mut reader)?;
        let angles = take_angles(&config, &mut reader)?;
        let weight_bytes = reader.store.matrix_bytes;
        drop(reader);
        let (drafter, drafter_info) = drafter
            .map(|loader| {
                loader.load(&mut backend, &weights, config.attention.types, [step_rows, logit_rows])
            })
            .transpose()?
            .unzip();
        let info = ModelInfo {
            config,
            device_name: backend.name(),
            device: backend.describe(),
            arithmetic: backend.arithmetic(),
            context,
            step_rows,
            logit_rows,
            parameters: file.weights(),
            weight_bytes,
            streamed_bytes: weights.streamed().into_iter().map(B::matrix_bytes).sum(),
            drafter: drafter_info,
            kv_meter: KvMeter::default(),
            heartbeat: Default::default(),
        };
        Ok(Box::new(Transformer::new(backend, info, weights, angles, drafter, recorded)?))
    }
}
