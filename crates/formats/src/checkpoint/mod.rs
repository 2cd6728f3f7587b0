//! Presents a Hugging Face folder as the GGUF file that converting it gives.
//!
//! Safetensors, MLX and ONNX are each read into tensors under transformers' names. The rest of the conversion is
//! shared.

mod bert;
mod config;
mod dflash;
mod hybrid;
mod keys;
mod lora;
mod mlx;
mod names;
mod onnx;
mod pooling;
pub mod projector;
mod rotation;
mod safetensors;
mod sampling;
mod weights;

use std::path::{Path, PathBuf};

use serde_json::{Map, Value as Json};

use self::config::{Architecture, Config};
pub use self::lora::Adapter;
use self::names::{EMBEDDING, HEAD};
pub use self::onnx::ONNX_GRAPHS;
use self::rotation::Rotation;
use self::weights::Weights;
use crate::{Container, Error, ModelFile, Result, Tensor, folder};

pub fn open(path: &Path, adapter: Option<&Adapter>) -> Result<ModelFile> {
    let folder = &find_folder(path)?;
    let fields: Map<String, Json> = folder::require_json(folder, "config.json")?;
    let mut file = match adapter {
        _ if fields.get("model_type").is_none_or(|kind| kind != "bert") => {
            open_decoder(folder, path, &Config::new(fields)?, adapter)?
        }
        None => bert::open(folder, path, &fields.into())?,
        Some(_) => {
            return Err(Error::Unsupported("an adapter cannot be merged into a BERT model".to_owned()));
        }
    };
    sampling::add_keys(folder, &mut file.metadata)?;
    pooling::add_keys(folder, &mut file.metadata)?;
    Ok(file)
}

fn open_decoder(folder: &Path, path: &Path, config: &Config, adapter: Option<&Adapter>) -> Result<ModelFile> {
    let mut weights = match onnx::find_graph(path) {
        Some(graph) => onnx::read(&graph)?,
        None => mlx::assemble(safetensors::read_folder(folder, path)?, config)?,
    };
    weights.rotation = weights.rotation.take().or(Rotation::read(folder)?);
    match config.is_tied {
        Some(true) => match weights.tensors.get(HEAD).zip(weights.tensors.get(EMBEDDING)) {
            Some((head, table)) if !head.is_copy_of(table)? => {
                log::warn!(
                    "config.json ties the output head to the embedding, but they differ, so both are kept"
                )
            }
            _ => _ = weights.tensors.remove(HEAD),
        },
        Some(false) if !weights.tensors.contains_key(HEAD) && config.architecture != Architecture::Dflash => {
            return Err(Error::Malformed(format!(
                "config.json says that the output head is not tied, and there is no {HEAD}"
            )));
        }
        _ => {}
    }
    if let Some((size, table)) =
        config.vocabulary.zip(weights.tensors.get(EMBEDDING)).filter(|(size, table)| *size != table.rows())
    {
        return Err(Error::Malformed(format!(
            "config.json has a vocab_size of {size}, and the embedding has {} rows",
            table.rows()
        )));
    }
    if let Some(adapter) = adapter {
        adapter.merge_into(&mut weights)?;
    }
    to_gguf(weights, config)
}

/// The folder that has `config.json`. An ONNX graph is usually one level below it.
pub fn find_folder(path: &Path) -> Result<PathBuf> {
    let own = if path.is_dir() { path } else { folder::of(path) };
    let above = Some(if own.file_name().is_some() { folder::of(own).to_owned() } else { own.join("..") })
        .filter(|_| onnx::find_graph(path).is_some());
    let found = [own.to_owned()].into_iter().chain(above).find(|folder| folder.join("config.json").exists());
    let fault =
        "the folder has no config.json; name a .gguf file, or a folder with config.json and the weights";
    found.ok_or_else(|| Error::NotAModel(fault.to_owned()))
}

fn to_gguf(
    Weights { tensors, integers, rotation, is_rounded }: Weights,
    config: &Config,
) -> Result<ModelFile> {
    let has_mtp_block = tensors.keys().any(|name| name.starts_with("mtp."));
    let mut metadata = config.metadata(has_mtp_block)?;
    let hybrid = config.hybrid.as_ref().map(|hybrid| hybrid.converter(&tensors));
    let mut list = Vec::new();
    for (name, mut tensor) in tensors {
        // Unknown names are kept, for the model loader to refuse.
        tensor.name = names::to_gguf(&name, config).unwrap_or(name.clone());
        let is_rotated = rotation.as_ref().is_some_and(|rotation| rotation.covers(&name));
        list.push(match &hybrid {
            Some(converter) => converter.convert(tensor, is_rotated)?,
            None if config.architecture == Architecture::Llama => {
                pair_rotary_rows(tensor, config.head_size())
            }
            None => tensor,
        });
    }
    if let Some(rotation) = rotation {
        rotation.describe(&list, config, &mut metadata)?;
    }
    ModelFile { is_rounded, ..ModelFile::new(Container::Checkpoint, metadata, list)? }.with_integers(integers)
}

/// Reorders the query and key rows for RoPE. transformers pairs the two halves of a head, and a `llama` GGUF pairs
/// adjacent rows.
fn pair_rotary_rows(tensor: Tensor, size: usize) -> Tensor {
    let has_rope = tensor.name.ends_with("attn_q.weight") || tensor.name.ends_with("attn_k.weight");
    if !has_rope || tensor.dims.len() != 2 || size == 0 {
        return tensor;
    }
    tensor.with_rows(tensor.rows(), move |row| row - row % size + row % size / 2 + row % 2 * (size / 2))
}
