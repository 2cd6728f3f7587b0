//! An ONNX export of a dense model, whose matrices are `MatMulNBits` nodes. The graph is not run: its nodes' names say
//! which matrix each one is.

mod graph;
mod quantised;

use std::path::{Path, PathBuf};

use self::graph::Graph;
use self::quantised::QuantisedMatrix;
use super::names::{EMBEDDING, HEAD};
use super::weights::Weights;
use crate::{Error, Result};

/// The file names of low-bit graphs in published repositories, in order of preference.
pub const ONNX_GRAPHS: [&str; 5] =
    ["model_q2f16.onnx", "model_q2.onnx", "model_q1f16.onnx", "model_q1.onnx", "model.onnx"];

/// The graph at `path`, or the graph in that folder if the folder has no safetensors.
pub fn find_graph(path: &Path) -> Option<PathBuf> {
    if !path.is_dir() {
        return path.extension().is_some_and(|extension| extension == "onnx").then(|| path.to_owned());
    }
    let has_safetensors =
        ["model.safetensors", "model.safetensors.index.json"].iter().any(|name| path.join(name).exists());
    let mut graphs = ONNX_GRAPHS.iter().flat_map(|name| [path.join("onnx").join(name), path.join(name)]);
    graphs.find(|graph| !has_safetensors && graph.is_file())
}

pub fn read(path: &Path) -> Result<Weights> {
    let graph = Graph::read(path)?;
    let mut weights = Weights::default();
    let mut width = None;
    for name in graph.initialiser_names() {
        if let Some(plain) = float_name(name, &graph) {
            let mut tensor = graph.floats(name, None)?;
            if name.contains("input_layernorm") {
                width.get_or_insert(tensor.columns());
            }
            tensor.name = plain;
            weights.add(tensor)?;
        }
    }
    for node in &graph.nodes {
        let quantised = match node.op_type.as_deref() {
            Some("MatMulNBits") => QuantisedMatrix::of_matmul(
                &graph,
                node,
                &matrix_name(node.name.as_deref().unwrap_or_default())?,
            )?,
            Some("GatherBlockQuantized") => {
                QuantisedMatrix::of_gather(&graph, node, EMBEDDING, width.unwrap_or(0))?
            }
            _ => continue,
        };
        weights.is_rounded = weights.is_rounded || quantised.has_rounded_scales()?;
        weights.add(quantised.into_tensor())?;
    }
    if !weights.tensors.values().any(|tensor| tensor.block_type.is_low_bit()) {
        return Err(Error::Unsupported(
            "the graph has no MatMulNBits node; use the export named model_q2 or model_q1".to_owned(),
        ));
    }
    if weights.is_rounded {
        log::warn!("some of the graph's scales have more than half precision, and are rounded to it");
    }
    Ok(weights)
}

/// The tensor name for a node name such as `/model/layers.3/attn/q_proj/MatMul_Quant`.
fn matrix_name(node: &str) -> Result<String> {
    match Vec::from_iter(node.split('/').filter(|part| !part.is_empty()))[..] {
        ["lm_head", _] => Ok(HEAD.to_owned()),
        ["model", layer, "attn" | "self_attn", matrix, _] => {
            Ok(format!("model.{layer}.self_attn.{matrix}.weight"))
        }
        ["model", layer, "mlp", matrix, _] => Ok(format!("model.{layer}.mlp.{matrix}.weight")),
        _ => Err(Error::Unsupported(format!(
            "the node {node:.80?} is not a matrix of a qwen3 or llama model; convert the unpacked model"
        ))),
    }
}

/// The tensor name of an initialiser that is a norm or an unquantised embedding. `None` for any other.
fn float_name(name: &str, graph: &Graph) -> Option<String> {
    if name.ends_with(".final_norm_layernorm.weight") {
        return Some("model.norm.weight".to_owned());
    }
    let is_looked_up = || {
        graph.nodes.iter().any(|node| {
            node.op_type.as_deref() == Some("Gather") && node.input.first().is_some_and(|input| input == name)
        })
    };
    let is_weight =
        name.starts_with("model.") && name.ends_with("norm.weight") || name == EMBEDDING && is_looked_up();
    is_weight.then(|| name.replace(".attn.", ".self_attn.").replace("_norm.layernorm.", "_norm."))
}
