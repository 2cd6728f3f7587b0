//! The flags for speculation.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{Args, ValueEnum};
use shohin_engine::{DraftLimits, DrafterKind, has_mtp_block};
use shohin_formats::ModelFile;
use shohin_hub::Role;
use shohin_runtime::Options;

use crate::model_args::SourceArgs;

#[derive(Args)]
#[command(next_help_heading = "Speculation (changes the speed and nothing else)")]
pub struct SpeculationArgs {
    /// [-md] What guesses ahead: an MTP head, a DFlash or DSpark drafter, or a smaller model with the same tokens
    #[arg(long, aliases = ["md", "spec-draft-model"], value_name = "PATH", conflicts_with = "hf_repo_draft")]
    model_draft: Option<PathBuf>,
    /// [-hfd] The same, from the hub
    #[arg(long, aliases = ["hfd", "hfrd", "spec-draft-hf"], value_name = "REPO[:TAG]")]
    hf_repo_draft: Option<String>,
    /// Lookup is on unless this is none, and so is a drafter that is named or in the model's file. With -hf alone, a kind of drafter is fetched from the model's repository
    #[arg(long, value_name = "TYPES", value_delimiter = ',')]
    spec_type: Vec<SpecType>,
    /// The most tokens in a draft. The length is chosen for each step, so none of these three is needed
    #[arg(long, aliases = ["draft", "draft-n", "draft-max"], value_name = "N", default_value_t = DraftLimits::default().max_tokens)]
    spec_draft_n_max: usize,
    /// The fewest, drafted whether or not they pay
    #[arg(long, aliases = ["draft-min", "draft-n-min"], value_name = "N", default_value_t = 0)]
    spec_draft_n_min: usize,
    /// End a draft before a token that its drafter is less sure of
    #[arg(long, alias = "draft-p-min", value_name = "P", default_value_t = 0.0)]
    spec_draft_p_min: f32,
    /// Let the lookup search the last N tokens of earlier requests with the same API key. Clients that share a key
    /// could work out each other's text
    #[arg(long, value_name = "N", default_value_t = 0)]
    spec_lookup_history: usize,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum SpecType {
    None,
    DraftSimple,
    DraftMtp,
    /// DFlash, DFlash 2 or DSpark
    DraftDflash,
    DraftDflash2,
    DraftDspark,
    #[value(aliases = ["ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache"])]
    Lookup,
    #[value(hide = true)]
    DraftEagle3,
}

impl SpecType {
    fn drafter(self) -> Option<DrafterKind> {
        match self {
            Self::DraftSimple => Some(DrafterKind::Simple),
            Self::DraftMtp => Some(DrafterKind::Mtp),
            Self::DraftDflash => Some(DrafterKind::Dflash),
            Self::DraftDflash2 => Some(DrafterKind::Dflash2),
            Self::DraftDspark => Some(DrafterKind::Dspark),
            Self::None | Self::Lookup | Self::DraftEagle3 => None,
        }
    }
}

impl SpeculationArgs {
    fn is_off(&self) -> bool {
        self.spec_type.last() == Some(&SpecType::None)
    }

    /// The kind of drafter that `--spec-type` insists on.
    pub fn wanted_kind(&self) -> Option<DrafterKind> {
        self.spec_type.iter().rev().find_map(|kind| kind.drafter()).filter(|_| !self.is_off())
    }

    pub fn names_drafter(&self) -> bool {
        self.model_draft.is_some() || self.hf_repo_draft.is_some()
    }

    /// Whether a drafter that comes with the model would be used.
    pub fn wants_any_drafter(&self) -> bool {
        !self.names_drafter() && (self.spec_type.is_empty() || self.wanted_kind().is_some())
    }

    /// What to look for in the model's repository.
    pub fn model_role(&self) -> Role {
        if self.wanted_kind() == Some(DrafterKind::Mtp) && !self.names_drafter() {
            Role::ModelWithHead
        } else {
            Role::Model
        }
    }

    /// Sets the speculation options, and fetches the drafter if necessary. `model` is the path that `source` resolved
    /// to.
    pub fn apply(&self, source: &SourceArgs, model: &Path, options: &mut Options) -> Result<()> {
        if self.spec_type.contains(&SpecType::DraftEagle3) {
            log::warn!("EAGLE-3 drafters are not supported, so --spec-type draft-eagle3 has no effect");
        }
        if self.is_off() {
            if self.names_drafter() {
                log::warn!("--spec-type is none, so the drafter is not loaded");
            }
            options.lookup = false;
            options.own_drafter = false;
            return Ok(());
        }
        let wanted = self.wanted_kind();
        options.lookup_history = self.spec_lookup_history;
        options.own_drafter = self.spec_type.is_empty() || wanted.is_some();
        options.drafter = match (&self.model_draft, &self.hf_repo_draft, wanted) {
            (Some(path), ..) => Some(path.clone()),
            (_, Some(name), _) => Some(source.fetch_other(name, Role::Drafter(wanted))?),
            (.., None | Some(DrafterKind::Simple)) => None,
            (.., Some(DrafterKind::Mtp)) if has_own_mtp_block(model) => None,
            (.., Some(kind)) => source.fetch_companion(kind)?,
        };
        Ok(())
    }

    pub fn limits(&self) -> DraftLimits {
        let mut limits = DraftLimits::default();
        limits.max_tokens = self.spec_draft_n_max;
        limits.min_tokens = self.spec_draft_n_min;
        limits.min_confidence = self.spec_draft_p_min;
        limits
    }
}

/// Whether the model's file has an MTP block. A file that cannot be opened is reported later, when it is loaded.
fn has_own_mtp_block(model: &Path) -> bool {
    ModelFile::open(model).is_ok_and(|file| has_mtp_block(&file))
}
