//! Presents a checkpoint's vision tower as the projector file (mmproj) that converting it gives.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value as Json;

use super::keys::{parse_key, unsupported};
use super::names::{rename, vision_name};
use super::safetensors;
use crate::folder::{read_json, require_json};
use crate::{BlockType, Container, Error, Metadata, ModelFile, Result, Tensor};

const PATCH_KERNEL: &str = "v.patch_embd.weight";
const NAMES: [(&str, &str); 23] = [
    // Qwen3.5.
    ("patch_embed.proj", "v.patch_embd"),
    ("pos_embed", "v.position_embd"),
    ("blocks.N.norm1", "v.blk.N.ln1"),
    ("blocks.N.norm2", "v.blk.N.ln2"),
    ("blocks.N.attn.qkv", "v.blk.N.attn_qkv"),
    ("blocks.N.attn.proj", "v.blk.N.attn_out"),
    ("blocks.N.mlp.linear_fc1", "v.blk.N.ffn_up"),
    ("blocks.N.mlp.linear_fc2", "v.blk.N.ffn_down"),
    ("merger.norm", "v.post_ln"),
    ("merger.linear_fc1", "mm.0"),
    ("merger.linear_fc2", "mm.2"),
    // Idefics3.
    ("embeddings.patch_embedding", "v.patch_embd"),
    ("embeddings.position_embedding", "v.position_embd"),
    ("encoder.layers.N.layer_norm1", "v.blk.N.ln1"),
    ("encoder.layers.N.layer_norm2", "v.blk.N.ln2"),
    ("encoder.layers.N.self_attn.q_proj", "v.blk.N.attn_q"),
    ("encoder.layers.N.self_attn.k_proj", "v.blk.N.attn_k"),
    ("encoder.layers.N.self_attn.v_proj", "v.blk.N.attn_v"),
    ("encoder.layers.N.self_attn.out_proj", "v.blk.N.attn_out"),
    ("encoder.layers.N.mlp.fc1", "v.blk.N.ffn_up"),
    ("encoder.layers.N.mlp.fc2", "v.blk.N.ffn_down"),
    ("post_layernorm", "v.post_ln"),
    ("modality_projection.proj", "mm.model.fc"),
];

/// The `vision_config` of either family.
#[derive(Deserialize)]
struct VisionConfig {
    hidden_size: usize,
    intermediate_size: Option<usize>,
    #[serde(alias = "depth")]
    num_hidden_layers: Option<usize>,
    #[serde(alias = "num_heads")]
    num_attention_heads: usize,
    patch_size: usize,
    image_size: Option<usize>,
    num_position_embeddings: Option<usize>,
    spatial_merge_size: Option<usize>,
    layer_norm_eps: Option<f64>,
    hidden_act: Option<String>,
}

#[derive(Default, Deserialize)]
struct PreprocessorConfig {
    image_mean: Option<Vec<f64>>,
    image_std: Option<Vec<f64>>,
    #[serde(default)]
    size: Json,
}

/// `None` if the checkpoint has no vision tower. `named` is the folder or one of its weight files.
pub fn open(folder: &Path, named: &Path) -> Result<Option<ModelFile>> {
    let json: Json = require_json(folder, "config.json")?;
    if !json["vision_config"].is_object() || super::onnx::find_graph(named).is_some() {
        return Ok(None);
    }
    let mut tensors = Vec::new();
    for raw in safetensors::read_folder(folder, named)? {
        let Some(name) = vision_name(&raw.name) else { continue };
        // Unknown names are kept, for the loader to refuse.
        let name = rename(name, &NAMES).unwrap_or(raw.name.clone());
        let mut tensor = raw.into_floats()?;
        tensor.name = name;
        match tensor.dims.len() {
            5 if tensor.name == PATCH_KERNEL => tensors.extend(time_slices(&tensor)?),
            _ => tensors.push(tensor),
        }
    }
    if tensors.is_empty() {
        return Ok(None);
    }
    let preprocessor = read_json(folder, "preprocessor_config.json")?.unwrap_or_default();
    ModelFile::new(Container::Checkpoint, metadata(&json, preprocessor, &tensors)?, tensors).map(Some)
}

/// Splits a kernel for two frames of a video into one for each. transformers stores a kernel's values by channel and
/// then by frame, and MLX with the channels innermost.
fn time_slices(kernel: &Tensor) -> Result<[Tensor; 2]> {
    let (side, width, has_channels_last) = match kernel.dims[..] {
        [x, y, 2, 3, width] if x == y => (x, width, false),
        [3, x, y, 2, width] if x == y => (x, width, true),
        _ => return Err(Error::Malformed(format!("tensor {PATCH_KERNEL} has the shape {:?}", kernel.dims))),
    };
    let area = side * side;
    Ok([(0, ""), (1, ".1")].map(|(frame, suffix)| {
        let whole = kernel.clone();
        let source = move |index: usize| {
            let (output, channel, pixel) = (index / (3 * area), index / area % 3, index % area);
            let within = if has_channels_last {
                (frame * area + pixel) * 3 + channel
            } else {
                (channel * 2 + frame) * area + pixel
            };
            output * 6 * area + within
        };
        Tensor::new(
            &format!("{PATCH_KERNEL}{suffix}"),
            vec![side, side, 3, width],
            BlockType::F32,
            move |rows, out| {
                let values = whole.read_values()?;
                BlockType::F32.encode(
                    &Vec::from_iter((rows.start * side..rows.end * side).map(|index| values[source(index)])),
                    out,
                );
                Ok(())
            },
        )
    }))
}

fn metadata(json: &Json, preprocessor: PreprocessorConfig, tensors: &[Tensor]) -> Result<Metadata> {
    let config: VisionConfig = parse_key("vision_config", &json["vision_config"])?;
    if let Some(activation) = config.hidden_act.filter(|activation| activation != "gelu_pytorch_tanh") {
        return Err(unsupported(&format!("the vision activation {activation:.40?}")));
    }
    // Checkpoints leave out whatever has transformers' default, and the tensors say it too.
    let rows_of = |name: &str| tensors.iter().find(|tensor| tensor.name == name).map(Tensor::rows);
    let blocks = (0..).take_while(|block| rows_of(&format!("v.blk.{block}.ln1.weight")).is_some()).count();
    let table_side =
        config.num_position_embeddings.map(|entries| entries.isqrt().saturating_mul(config.patch_size));

    let mut metadata = Metadata::default();
    metadata.insert("general.architecture", "clip");
    metadata.insert("general.type", "mmproj");
    metadata.insert("clip.has_vision_encoder", true);
    metadata.insert("clip.use_gelu", true);
    let mut counts = vec![
        ("block_count", config.num_hidden_layers.or(Some(blocks))),
        ("embedding_length", Some(config.hidden_size)),
        ("feed_forward_length", config.intermediate_size.or(rows_of("v.blk.0.ffn_up.weight"))),
        ("attention.head_count", Some(config.num_attention_heads)),
        ("patch_size", Some(config.patch_size)),
        ("image_size", table_side.or(config.image_size)),
        ("projection_dim", rows_of("mm.2.weight").or(rows_of("mm.model.fc.weight"))),
    ];
    if json["model_type"] == "idefics3" {
        metadata.insert("clip.projector_type", "idefics3");
        counts.push(("projector.scale_factor", parse_key("scale_factor", &json["scale_factor"])?));
        counts.push((
            "preproc_image_size",
            preprocessor.size["longest_edge"].as_u64().map(|side| side as usize),
        ));
    } else {
        metadata.insert("clip.projector_type", "qwen3vl_merger");
        counts.push(("spatial_merge_size", config.spatial_merge_size));
    }
    for (key, count) in counts.into_iter().filter_map(|(key, count)| Some((key, count?))) {
        metadata.insert(format!("clip.vision.{key}"), count);
    }
    metadata.insert("clip.vision.attention.layer_norm_epsilon", config.layer_norm_eps.unwrap_or(1e-6));
    metadata.insert("clip.vision.image_mean", preprocessor.image_mean.unwrap_or(vec![0.5; 3]));
    metadata.insert("clip.vision.image_std", preprocessor.image_std.unwrap_or(vec![0.5; 3]));
    Ok(metadata)
}
