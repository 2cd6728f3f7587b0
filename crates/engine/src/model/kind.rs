//! What a file is: a model that we can run, a drafter for one, or something to refuse by name.

use std::fmt;

use shohin_formats::{Error, ModelFile, Result};

const ARCHITECTURES: [&str; 4] = ["llama", "qwen3", "qwen35", "bert"];

/// The method that a drafter uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DrafterKind {
    /// An ordinary model, which knows nothing of its target.
    Simple,
    /// Multi-token prediction: one more block, which drafts a token at a time from the target's last hidden state.
    Mtp,
    /// A few blocks that attend to the target's hidden states, and draft several tokens in one pass.
    Dflash,
    /// DFlash with convolutions, and a selector that conditions each draft token on the one before.
    Dflash2,
    /// DFlash with a bigram term for the same purpose, and a confidence of its own.
    Dspark,
}

impl DrafterKind {
    /// What `file` would be as a drafter for `target`.
    pub fn of(file: &ModelFile, target: &ModelFile) -> Result<Self> {
        let has = |name: &str| file.tensors.contains_key(name);
        Ok(match file.metadata.require("general.architecture")? {
            "dflash" if has("markov_w1.weight") => Self::Dspark,
            "dflash" if has("selector_hidden.weight") => Self::Dflash2,
            "dflash" => Self::Dflash,
            "eagle3" => {
                let fault =
                    "EAGLE-3 drafters are not supported; use an MTP, DFlash or DSpark one, or a small model";
                return Err(Error::Unsupported(fault.to_owned()));
            }
            own if own == "bert" || model_architecture(target).is_ok_and(|name| name == "bert") => {
                return Err(Error::Unsupported(
                    "an embedding model can neither draft nor have a drafter".to_owned(),
                ));
            }
            other if !ARCHITECTURES.contains(&other) => return Err(unknown_architecture(other)),
            // A whole model of another size is a plain draft model, even if it has an MTP block.
            _ if is_lone_mtp_block(file) || has_mtp_block(file) && size(file) == size(target) => Self::Mtp,
            _ => Self::Simple,
        })
    }
}

impl fmt::Display for DrafterKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Simple => "small model",
            Self::Mtp => "MTP head",
            Self::Dflash => "DFlash drafter",
            Self::Dflash2 => "DFlash 2 drafter",
            Self::Dspark => "DSpark drafter",
        })
    }
}

/// Whether a file has an MTP block, with or without its model.
pub fn has_mtp_block(file: &ModelFile) -> bool {
    file.tensors.keys().any(|name| name.contains(".nextn."))
}

fn is_lone_mtp_block(file: &ModelFile) -> bool {
    has_mtp_block(file) && !file.tensors.contains_key("blk.0.ffn_down.weight")
}

fn size(file: &ModelFile) -> Option<&[usize]> {
    file.tensors.get("blk.0.ffn_down.weight").map(|tensor| &tensor.dims[..])
}

/// Whether this is a drafter that reads its target's hidden states, and so cannot run alone.
pub fn is_attached_drafter(file: &ModelFile) -> bool {
    let architecture = file.metadata.get("general.architecture");
    matches!(architecture, Ok(Some("dflash" | "eagle3"))) || is_lone_mtp_block(file)
}

/// The file's architecture, if it is one that we can run.
pub fn model_architecture(file: &ModelFile) -> Result<&str> {
    let architecture: &str = file.metadata.require("general.architecture")?;
    if architecture == "clip" {
        let fault = "this file is a vision projector (mmproj), not a model; name the model's own file instead, and this one with --mmproj";
        Err(Error::NotAModel(fault.to_owned()))
    } else if !ARCHITECTURES.contains(&architecture) {
        Err(unknown_architecture(architecture))
    } else {
        Ok(architecture)
    }
}

fn unknown_architecture(name: &str) -> Error {
    Error::Unsupported(format!(
        "the architecture {name:.60?} is not supported; use a qwen35, qwen3, llama or bert model"
    ))
}
