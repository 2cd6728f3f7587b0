//! The flags for speculation.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::{Args, ValueEnum};

use super::model_args::SourceArgs;
use crate::{DraftLimits, Options};

#[derive(Args)]
#[command(next_help_heading = "Speculation (changes the speed and nothing else)")]
pub struct SpeculationArgs {
    /// [-md] A smaller model with the same tokens, to guess ahead
    #[arg(long, aliases = ["md", "spec-draft-model"], value_name = "PATH", conflicts_with = "hf_repo_draft")]
    model_draft: Option<PathBuf>,
    /// [-hfd] The same, from the hub
    #[arg(long, aliases = ["hfd", "hfrd", "spec-draft-hf"], value_name = "REPO[:TAG]")]
    hf_repo_draft: Option<String>,
    /// Lookup is on unless this is none, and so is any drafter that is named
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
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum SpecType {
    None,
    DraftSimple,
    #[value(aliases = ["ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache"])]
    Lookup,
    #[value(hide = true, name = "draft-mtp", aliases = ["draft-eagle3", "draft-dflash", "draft-dflash2", "draft-dspark"])]
    Unsupported,
}

impl SpeculationArgs {
    /// Fetches the drafter if need be, with the hub settings of `source`.
    pub fn apply(&self, source: &SourceArgs, options: &mut Options) -> Result<()> {
        let is_named = self.model_draft.is_some() || self.hf_repo_draft.is_some();
        if self.spec_type.contains(&SpecType::Unsupported) {
            bail!(
                "MTP, DFlash, DSpark and EAGLE drafters are not supported; --spec-type can be none, draft-simple or lookup"
            );
        }
        if self.spec_type.last() == Some(&SpecType::None) {
            if is_named {
                log::warn!("--spec-type is none, so the drafter is not loaded");
            }
            options.lookup = false;
            return Ok(());
        }
        ensure!(
            is_named || !self.spec_type.contains(&SpecType::DraftSimple),
            "--spec-type draft-simple needs a drafter; name one with -md or -hfd"
        );
        options.drafter = match &self.hf_repo_draft {
            Some(name) => Some(source.fetch_beside(name)?),
            None => self.model_draft.clone(),
        };
        Ok(())
    }

    pub fn limit(&self, limits: &mut DraftLimits) {
        limits.max_tokens = self.spec_draft_n_max;
        limits.min_tokens = self.spec_draft_n_min;
        limits.min_confidence = self.spec_draft_p_min;
    }
}
