//! The flags for images and embeddings.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use shohin_engine::Pooling;
use shohin_runtime::ModelSpec;

#[derive(Args)]
#[command(next_help_heading = "Images and embeddings")]
pub struct MediaArgs {
    /// [-mm] The vision projector [default: the one beside the model, which -hf downloads too]
    #[arg(long, alias = "mm", value_name = "PATH")]
    pub mmproj: Option<PathBuf>,
    /// Read only text, and download no projector
    #[arg(long, alias = "no-mmproj-auto")]
    pub no_mmproj: bool,
    /// Encode images on the CPU, even if the model is on a GPU
    #[arg(long)]
    no_mmproj_offload: bool,
    /// The fewest tokens that an image becomes [default: 8]
    #[arg(long, value_name = "N")]
    image_min_tokens: Option<i64>,
    /// The most tokens that an image becomes; small print needs 2048 or more [default: 1024]
    #[arg(long, value_name = "N")]
    image_max_tokens: Option<i64>,
    /// Make embeddings with a chat model too. An embedding model needs no flag
    #[arg(long, alias = "embedding")]
    embeddings: bool,
    /// How the tokens of a text become its embedding [default: what the model's file states]
    #[arg(long, value_name = "HOW")]
    pooling: Option<PoolingName>,
}

#[derive(Clone, Copy, ValueEnum)]
enum PoolingName {
    None,
    Mean,
    Cls,
    Last,
}

impl MediaArgs {
    pub fn apply_to(&self, mut spec: ModelSpec) -> ModelSpec {
        // As in llama.cpp, -1 is the default.
        let count = |flag: Option<i64>| flag.and_then(|count| count.try_into().ok());
        spec.options.projector = self.mmproj.clone();
        spec.options.reads_images = !self.no_mmproj;
        spec.options.projector_on_cpu = self.no_mmproj_offload;
        spec.options.image_min_tokens = count(self.image_min_tokens);
        spec.options.image_max_tokens = count(self.image_max_tokens);
        spec.options.pooling = self.pooling.map(|name| match name {
            PoolingName::None => Pooling::None,
            PoolingName::Mean => Pooling::Mean,
            PoolingName::Cls => Pooling::Cls,
            PoolingName::Last => Pooling::Last,
        });
        ModelSpec {
            embeds: self.embeddings,
            spare_projector: shohin_hub::projector_beside(&spec.path),
            ..spec
        }
    }
}
