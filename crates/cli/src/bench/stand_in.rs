//! The flags for timing random weights in the shape of a Bonsai model.

use anyhow::{Result, ensure};
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use shohin_formats::BlockType;
use shohin_runtime::{ModelFiles, NamedFile};
use shohin_standin::{BONSAI_SHAPES, PACKINGS, Shape};

const MODEL_FLAGS: [&str; 3] = ["model", "hf_repo", "hf_file"];

#[derive(Args)]
#[command(next_help_heading = "Random weights, in place of a model")]
pub struct StandInArgs {
    /// The shape of a Bonsai model. 2b, 4b-hybrid, 9b and 27b are Bonsai 2's
    #[arg(long, ignore_case = true, value_parser = BONSAI_SHAPES.map(|(name, _)| name), conflicts_with_all = MODEL_FLAGS)]
    shape: Option<String>,
    /// Its packing [default: pq2_0]
    #[arg(long = "type", value_name = "TYPE", ignore_case = true, value_parser = packing_parser(), requires = "shape", conflicts_with_all = MODEL_FLAGS)]
    packing: Option<BlockType>,
    /// Add an MTP head, which drafts all but the first of each step's --rows
    #[arg(long, requires = "shape", conflicts_with_all = MODEL_FLAGS)]
    mtp: bool,
}

impl StandInArgs {
    /// `None` if no shape was asked for.
    pub fn files(&self) -> Result<Option<ModelFiles>> {
        let Some((name, shape)) = self.shape.as_ref().and_then(|name| Some((name, Shape::named(name)?)))
        else {
            return Ok(None);
        };
        ensure!(
            shape.is_hybrid() || !self.mtp,
            "only the hybrids have MTP heads; use --shape 2b, 4b-hybrid, 9b or 27b"
        );
        let packing = self.packing.unwrap_or(BlockType::PQ2_0);
        let named = |what: &str, file| NamedFile::in_memory(&format!("random {name} {what}"), file);
        Ok(Some(ModelFiles {
            model: named("weights", shape.random_model(packing)),
            drafter: self.mtp.then(|| named("MTP head", shape.random_mtp_head(packing))),
        }))
    }
}

fn packing_parser() -> impl TypedValueParser<Value = BlockType> {
    PossibleValuesParser::new(PACKINGS.map(|packing| packing.to_string().to_lowercase())).try_map(|given| {
        PACKINGS
            .into_iter()
            .find(|packing| packing.to_string().eq_ignore_ascii_case(&given))
            .ok_or("unknown type")
    })
}
