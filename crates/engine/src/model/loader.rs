//! Checks a model file, and loads it onto a back end.

use shohin_backend::{Backend, KvTypes};
use shohin_formats::{ModelFile, Tensor};

use super::attached::DrafterLoader;
use super::encoder::bert::{Bert, BertWeights};
use super::reader::{DeviceSink, DryRun, TensorReader, TensorSink};
use super::rotation::{Extent, Rotations};
use super::transformer::Transformer;
use super::weights::{Weights, take_angles};
use super::{Config, DrafterKind, KvMeter, Model, ModelInfo, is_attached_drafter};
use crate::{Error, Pooling, Result, Token};

/// The usual [`ModelInfo::logit_rows`]: enough for eight requests with drafts of five tokens. For the 27B, each takes 3 MiB.
const LOGIT_ROWS: usize = 48;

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
        match &config.encoder {
            Some(shape) => _ = BertWeights::take(&config, shape, &mut reader)?,
            None => _ = (Weights::take(&config, &mut reader)?, take_angles(&config, &mut reader)?),
        }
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

    /// Makes it an embedding model, with this pooling in place of any that the file states.
    pub fn set_pooling(&mut self, pooling: Pooling) {
        self.config.pooling = Some(pooling);
    }

    /// Chooses how keys and values are stored. An encoder stores none.
    pub fn set_kv_types(&mut self, types: KvTypes) -> Result<()> {
        if self.config.is_encoder() {
            return Ok(());
        }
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
        let context = context.min(config.max_context);
        // An encoder takes a whole text in one step.
        let step_rows = if config.is_encoder() { step_rows.max(context) } else { step_rows };
        let mut info = ModelInfo {
            config: config.clone(),
            device_name: backend.name(),
            device: backend.describe(),
            arithmetic: backend.arithmetic(),
            context,
            step_rows,
            logit_rows: logit_rows.min(step_rows),
            parameters: file.weights(),
            weight_bytes: 0,
            streamed_bytes: 0,
            drafter: None,
            kv_meter: KvMeter::default(),
            heartbeat: Default::default(),
        };
        let sink = DeviceSink::new(&mut backend, &rotations)?;
        let mut reader = TensorReader::new(file, &rotations, config.norm_epsilon, sink);
        if let Some(shape) = config.encoder {
            let weights = BertWeights::take(&config, &shape, &mut reader)?;
            (info.weight_bytes, info.streamed_bytes) = (reader.store.matrix_bytes, reader.store.matrix_bytes);
            drop(reader);
            return Ok(Box::new(Bert::new(backend, info, shape, weights)?));
        }

        let weights = Weights::take(&config, &mut reader)?;
        let angles = take_angles(&config, &mut reader)?;
        info.weight_bytes = reader.store.matrix_bytes;
        info.streamed_bytes = weights.streamed().into_iter().map(B::matrix_bytes).sum();
        drop(reader);
        let rows = [step_rows, info.logit_rows];
        let load_drafter =
            |loader: DrafterLoader<'_>| loader.load(&mut backend, &weights, config.attention.types, rows);
        let (drafter, drafter_info) = drafter.map(load_drafter).transpose()?.unzip();
        info.drafter = drafter_info;
        let recorded = recorded.or(config.pooling.map(|_| Vec::new()));
        Ok(Box::new(Transformer::new(backend, info, weights, angles, drafter, recorded)?))
    }
}
