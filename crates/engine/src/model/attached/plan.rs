//! From a file to an attached drafter.

use shohin_backend::{AttentionShape, Backend, KvTypes};
use shohin_formats::{Error as FileError, ModelFile};

use super::dflash::{self, Dflash, DflashWeights};
use super::mtp::{Mtp, MtpWeights};
use super::{Attached, AttachedInfo, Trunk};
use crate::model::keys::Keys;
use crate::model::reader::{Device, Nowhere, Reader, Store};
use crate::model::rotation::{Extent, Rotations};
use crate::model::weights::{Weights, take_angles};
use crate::model::{Config, DrafterKind};
use crate::{Error, Result};

/// Those of a drafter's tensors that have a row for each of the model's tokens.
const TABLES: [&str; 4] =
    ["token_embd.weight", "markov_w1.weight", "dspark.markov_head_a.weight", "selector_successor.weight"];

/// A drafter that has been checked against its model.
#[derive(Clone)]
pub struct Plan<'a> {
    file: &'a ModelFile,
    kind: DrafterKind,
    config: Config,
    rotations: Rotations,
    /// Whether the file is the drafter's own, and not the model's.
    is_beside: bool,
    /// For the DFlash family.
    settings: Option<dflash::Settings>,
}

/// Holds an attached drafter's tensors against its own metadata, as if its model were whichever it asks for.
pub fn check_lone_drafter(file: &ModelFile) -> Result<()> {
    const ENOUGH: usize = 1 << 24;
    let kind = DrafterKind::of(file, file)?;
    // An MTP block's keys are its model's, and may leave out what that would supply.
    if kind == DrafterKind::Mtp {
        return Ok(());
    }
    let mut target = Config::of_blocks(file, None)?;
    let declared = Keys::new(&file.metadata, &target.architecture).get("vocab_size")?;
    let rows = TABLES.into_iter().find_map(|name| Some(file.tensors.get(name)?.rows()));
    target.vocabulary = rows.or(declared).unwrap_or(ENOUGH);
    target.blocks = ENOUGH;
    Plan::beside_model(file, kind, &target).map(drop)
}

impl<'a> Plan<'a> {
    pub fn file(&self) -> &'a ModelFile {
        self.file
    }

    /// The MTP block in a model's own file.
    pub fn in_model(file: &'a ModelFile, config: &Config) -> Result<Self> {
        let rotations = Rotations::read(file, Extent::Whole)?;
        let plan = Self {
            file,
            kind: DrafterKind::Mtp,
            config: config.clone(),
            rotations,
            is_beside: false,
            settings: None,
        };
        let mut reader = Reader::new(file, &plan.rotations, config.norm_epsilon, Nowhere);
        reader.skip(|name| !config.is_in_mtp_block(name));
        plan.check(&mut reader)?;
        reader.finish("an MTP block")?;
        Ok(plan)
    }

    pub fn beside_model(file: &'a ModelFile, kind: DrafterKind, target: &Config) -> Result<Self> {
        let config = Config::of_blocks(file, Some(target))?;
        check_made_for(target, file, kind, &config)?;
        let settings = (kind != DrafterKind::Mtp)
            .then(|| dflash::Settings::read(file, kind, &config, target))
            .transpose()?;
        let plan = Self {
            file,
            kind,
            config,
            rotations: Rotations::read(file, Extent::Part)?,
            is_beside: true,
            settings,
        };

        let mut reader = Reader::new(file, &plan.rotations, plan.config.norm_epsilon, Nowhere);
        plan.check(&mut reader)?;
        take_angles(&plan.config, &mut reader)?;
        reader.finish(&format!("the {kind} that is implemented here"))?;
        Ok(plan)
    }

    /// Claims the drafter's tensors.
    fn check(&self, reader: &mut Reader<'_, impl Store>) -> Result<()> {
        match &self.settings {
            None => MtpWeights::take(&self.config, self.is_beside, reader).map(drop),
            Some(settings) => DflashWeights::take(&self.config, settings, reader).map(drop),
        }
    }

    /// `types` are the model's.
    pub fn load<B: Backend>(
        mut self,
        backend: &mut B,
        weights: &Weights<B::Matrix, B::Buffer>,
        types: KvTypes,
        rows: usize,
    ) -> Result<(Attached<B>, AttachedInfo)> {
        self.config.attention.types = types.for_drafter(self.config.attention.head_size);
        let is_beside = self.is_beside;
        self.build(Trunk { backend, weights }, rows)
            .map_err(|error| if is_beside { Error::InDrafter(Box::new(error)) } else { error })
    }

    fn build<B: Backend>(self, trunk: Trunk<'_, B>, rows: usize) -> Result<(Attached<B>, AttachedInfo)> {
        let (Self { file, kind, config, rotations, is_beside, settings }, Trunk { backend, weights }) =
            (self, trunk);
        let mut reader =
            Reader::new(file, &rotations, config.norm_epsilon, Device::new(backend, &rotations)?);
        let angles = take_angles(&config, &mut reader)?;
        let block = settings.as_ref().map(dflash::Settings::most_guesses);
        let attention = AttentionShape { layers: block.map_or(1, |_| config.blocks), ..config.attention };
        let drafter = match settings {
            None => {
                let own = MtpWeights::take(&config, is_beside, &mut reader)?;
                let trunk = Trunk { backend: &mut *reader.store.backend, weights };
                Attached::Mtp(Box::new(Mtp::new(trunk, own, (&config, attention, angles), rows)?))
            }
            Some(settings) => {
                let own = DflashWeights::take(&config, &settings, &mut reader)?;
                Attached::Dflash(Box::new(Dflash::new(
                    reader.store.backend,
                    own,
                    settings,
                    (&config, attention, angles),
                    rows,
                )?))
            }
        };
        let ends = match &drafter {
            Attached::Mtp(drafter) => &drafter.ends,
            Attached::Dflash(drafter) => &drafter.ends,
        };
        let (weight_bytes, head_bytes) = (reader.store.matrix_bytes, B::matrix_bytes(ends.head(weights)));
        let streamed_bytes = weight_bytes - ends.own_bytes + head_bytes;
        let info = AttachedInfo {
            kind,
            attention,
            block,
            head_rows: ends.rows,
            weight_bytes,
            streamed_bytes,
            head_bytes,
        };
        Ok((drafter, info))
    }
}

/// As far as shapes can tell. Two models of one shape differ only in how often their drafters are right.
fn check_made_for(target: &Config, file: &ModelFile, kind: DrafterKind, drafter: &Config) -> Result<()> {
    let compare = |what: &str, theirs: &dyn ToString, ours: &dyn ToString| {
        let (theirs, ours) = (theirs.to_string(), ours.to_string());
        if theirs == ours {
            return Ok(());
        }
        Err(Error::DrafterMismatch(format!(
            "this {kind} is for a model whose {what} is {theirs:.60}, and the model's is {ours}"
        )))
    };
    compare("width", &drafter.width, &target.width)?;
    for table in TABLES.into_iter().filter_map(|name| file.tensors.get(name)) {
        compare("vocabulary", &table.rows(), &target.vocabulary)?;
    }
    if let Some(vocabulary) = Keys::new(&file.metadata, &drafter.architecture).get::<usize>("vocab_size")? {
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
