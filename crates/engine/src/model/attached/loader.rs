//! Checks a drafter's file against its model, and loads it.

use shohin_backend::{AttentionShape, Backend, KvTypes};
use shohin_formats::{Error as FileError, ModelFile, Tensor};

use super::dflash::{self, Dflash, DflashWeights};
use super::mtp::{Mtp, MtpWeights};
use super::{Attached, AttachedInfo, Target};
use crate::model::keys::MetadataKeys;
use crate::model::reader::{DeviceSink, DryRun, TensorReader, TensorSink};
use crate::model::rotation::{Extent, Rotations};
use crate::model::weights::{Weights, take_angles};
use crate::model::{Config, DrafterKind};
use crate::{Error, Result};

/// The drafter's tensors that have a row for each of the model's tokens.
const TOKEN_TABLES: [&str; 3] = ["token_embd.weight", "markov_w1.weight", "selector_successor.weight"];

/// A drafter that has been checked against its model.
#[derive(Clone)]
pub struct DrafterLoader<'a> {
    file: &'a ModelFile,
    kind: DrafterKind,
    config: Config,
    rotations: Rotations,
    /// Whether the drafter has a file of its own, rather than being part of the model's.
    has_own_file: bool,
    /// Set for the DFlash family, and `None` for MTP.
    params: Option<dflash::DflashParams>,
    /// In the order of loading.
    pub matrices: Vec<Tensor>,
}

/// Checks an attached drafter's tensors against its own metadata, when there is no model to check it against.
pub fn check_lone_drafter(file: &ModelFile) -> Result<()> {
    const UNBOUNDED: usize = 1 << 24;
    let kind = DrafterKind::of(file, file)?;
    // An MTP block's metadata describes its model, and may omit what the model's file supplies.
    if kind == DrafterKind::Mtp {
        return Ok(());
    }
    let mut target = Config::of_blocks(file, None)?;
    let declared = MetadataKeys::new(&file.metadata, &target.architecture).get("vocab_size")?;
    let rows = TOKEN_TABLES.into_iter().find_map(|name| Some(file.tensors.get(name)?.rows()));
    target.vocabulary = rows.or(declared).unwrap_or(UNBOUNDED);
    target.blocks = UNBOUNDED;
    DrafterLoader::separate(file, kind, &target).map(drop)
}

impl<'a> DrafterLoader<'a> {
    /// Checks the MTP block in a model's own file.
    pub fn embedded(file: &'a ModelFile, config: &Config) -> Result<Self> {
        let rotations = Rotations::read(file, Extent::Whole)?;
        let loader = Self {
            file,
            kind: DrafterKind::Mtp,
            config: config.clone(),
            rotations,
            has_own_file: false,
            params: None,
            matrices: Vec::new(),
        };
        let mut reader = TensorReader::new(file, &loader.rotations, config.norm_epsilon, DryRun::default());
        reader.skip(|name| !config.is_in_mtp_block(name));
        loader.check(&mut reader)?;
        reader.finish("an MTP block")?;
        let DryRun(matrices) = reader.store;
        Ok(Self { matrices, ..loader })
    }

    /// Checks a drafter that has a file of its own.
    pub fn separate(file: &'a ModelFile, kind: DrafterKind, target: &Config) -> Result<Self> {
        let config = Config::of_blocks(file, Some(target))?;
        check_made_for(target, file, kind, &config)?;
        let params = (kind != DrafterKind::Mtp)
            .then(|| dflash::DflashParams::read(file, kind, &config, target))
            .transpose()?;
        let loader = Self {
            file,
            kind,
            config,
            rotations: Rotations::read(file, Extent::Part)?,
            has_own_file: true,
            params,
            matrices: Vec::new(),
        };

        let mut reader =
            TensorReader::new(file, &loader.rotations, loader.config.norm_epsilon, DryRun::default());
        loader.check(&mut reader)?;
        take_angles(&loader.config, &mut reader)?;
        reader.finish(&format!("the {kind} that is implemented here"))?;
        let DryRun(matrices) = reader.store;
        Ok(Self { matrices, ..loader })
    }

    /// Checks that the drafter's tensors exist and have the right shapes.
    fn check(&self, reader: &mut TensorReader<'_, impl TensorSink>) -> Result<()> {
        match &self.params {
            None => MtpWeights::take(&self.config, self.has_own_file, reader).map(drop),
            Some(params) => DflashWeights::take(&self.config, params, reader).map(drop),
        }
    }

    /// Loads the drafter. `weights` and `types` are the model's, and `rows` is the most in a step, and of those the most with logits.
    pub fn load<B: Backend>(
        mut self,
        backend: &mut B,
        weights: &Weights<B::Matrix, B::Buffer>,
        types: KvTypes,
        rows: [usize; 2],
    ) -> Result<(Attached<B>, AttachedInfo)> {
        self.config.attention.types = types.for_drafter(self.config.attention.head_size);
        let has_own_file = self.has_own_file;
        self.build(Target { backend, weights }, rows)
            .map_err(|error| if has_own_file { Error::InDrafter(Box::new(error)) } else { error })
    }

    fn build<B: Backend>(
        self,
        target: Target<'_, B>,
        rows: [usize; 2],
    ) -> Result<(Attached<B>, AttachedInfo)> {
        let Self { file, kind, config, rotations, has_own_file, params, .. } = self;
        let Target { backend, weights } = target;
        let mut reader =
            TensorReader::new(file, &rotations, config.norm_epsilon, DeviceSink::new(backend, &rotations)?);
        let angles = take_angles(&config, &mut reader)?;
        let block = params.as_ref().map(dflash::DflashParams::max_draft_len);
        let attention = AttentionShape { layers: block.map_or(1, |_| config.blocks), ..config.attention };
        let drafter = match params {
            None => {
                let own = MtpWeights::take(&config, has_own_file, &mut reader)?;
                let target = Target { backend: &mut *reader.store.backend, weights };
                Attached::Mtp(Box::new(Mtp::new(target, own, (&config, attention, angles), rows)?))
            }
            Some(params) => {
                let own = DflashWeights::take(&config, &params, &mut reader)?;
                Attached::Dflash(Box::new(Dflash::new(
                    reader.store.backend,
                    own,
                    params,
                    (&config, attention, angles),
                    rows,
                )?))
            }
        };
        let vocab = match &drafter {
            Attached::Mtp(drafter) => &drafter.vocab,
            Attached::Dflash(drafter) => &drafter.vocab,
        };
        let weight_bytes = reader.store.matrix_bytes;
        let head_bytes = B::matrix_bytes(vocab.head(weights));
        let streamed_bytes = weight_bytes - vocab.own_bytes + head_bytes;
        let info = AttachedInfo {
            kind,
            attention,
            block,
            head_rows: vocab.rows,
            weight_bytes,
            streamed_bytes,
            head_bytes,
        };
        Ok((drafter, info))
    }
}

/// Checks that the drafter's shapes match the model's. A drafter for another model of the same shape passes, and only
/// has fewer tokens accepted.
fn check_made_for(target: &Config, file: &ModelFile, kind: DrafterKind, drafter: &Config) -> Result<()> {
    let compare = |what: &str, theirs: &dyn ToString, ours: &dyn ToString| {
        let theirs = theirs.to_string();
        let ours = ours.to_string();
        if theirs == ours {
            return Ok(());
        }
        Err(Error::DrafterMismatch(format!(
            "this {kind} is for a model whose {what} is {theirs:.60}, and the model's is {ours}"
        )))
    };
    compare("width", &drafter.width, &target.width)?;
    for table in TOKEN_TABLES.into_iter().filter_map(|name| file.tensors.get(name)) {
        compare("vocabulary", &table.rows(), &target.vocabulary)?;
    }
    if let Some(vocabulary) =
        MetadataKeys::new(&file.metadata, &drafter.architecture).get::<usize>("vocab_size")?
    {
        // A pruned head's file may give the head's size.
        if !file.integers.contains_key("d2t") && kind != DrafterKind::Mtp {
            compare("vocabulary", &vocabulary, &target.vocabulary)?;
        }
    }
    if kind == DrafterKind::Mtp {
        compare("architecture", &drafter.architecture, &target.architecture)?;
        if !drafter.has_mtp_block {
            return Err(FileError::Malformed(format!(
                "the key {}.nextn_predict_layers is not 1",
                drafter.architecture
            ))
            .into());
        }
        compare("number of blocks", &drafter.blocks, &target.blocks)?;
    }
    Ok(())
}
