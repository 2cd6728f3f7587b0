//! A PEFT LoRA adapter, merged as the rows are read: `weight + scale * B·A`.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value as Json};

use super::names::{self, EMBEDDING, HEAD};
use super::safetensors;
use super::weights::Weights;
use crate::packing::converted;
use crate::{BlockType, Error, Result, Tensor, folder};

const CONFIG: &str = "adapter_config.json";
/// Settings that make an adapter more than a plain low-rank update. They are refused.
const VARIANTS: [&str; 8] = [
    "use_dora",
    "fan_in_fan_out",
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
];
/// The values of `init_lora_weights` that are known to leave the base model as it is.
const NEUTRAL_INITS: [&str; 4] = ["", "gaussian", "eva", "orthogonal"];

/// A LoRA adapter, as PEFT saves it.
pub struct Adapter {
    config: AdapterConfig,
    /// Keyed by the tensor names of the checkpoint.
    tensors: BTreeMap<String, Tensor>,
}

#[derive(Deserialize)]
struct AdapterConfig {
    peft_type: String,
    lora_alpha: Option<f32>,
    use_rslora: Option<bool>,
    /// Overrides `lora_alpha` for some modules. The first matching pattern applies.
    alpha_pattern: Option<Map<String, Json>>,
    init_lora_weights: Option<Json>,
    #[serde(flatten)]
    others: Map<String, Json>,
}

impl Adapter {
    /// Opens its folder, or its safetensors file.
    pub fn open(path: &Path) -> Result<Self> {
        let (folder, file) = if path.is_dir() {
            (path, path.join("adapter_model.safetensors"))
        } else {
            (folder::of(path), path.to_owned())
        };
        let (raws, config): (_, AdapterConfig) =
            (safetensors::read(&file)?, folder::require_json(folder, CONFIG)?);
        let start = config.init_lora_weights.as_ref().and_then(|start| start.as_str()).unwrap_or_default();
        let is_plain =
            |pattern: &String| pattern.chars().all(|char| char.is_alphanumeric() || "._".contains(char));
        let faults = [
            (config.peft_type != "LORA", "a peft_type other than LORA"),
            (!NEUTRAL_INITS.contains(&start), "an init_lora_weights that may change the base model"),
            (
                !config.alpha_pattern.iter().flatten().all(|(pattern, _)| is_plain(pattern)),
                "a regular expression in alpha_pattern",
            ),
        ];
        let is_set = |key| config.others.get(key).is_some_and(|value| !value.is_null() && value != false);
        if let Some((_, fault)) =
            faults.into_iter().chain(VARIANTS.map(|key| (is_set(key), key))).find(|fault| fault.0)
        {
            return Err(Error::Unsupported(format!(
                "{CONFIG} has {fault}, which is not supported; merge the adapter with PEFT"
            )));
        }
        let mut tensors = BTreeMap::new();
        for raw in raws {
            let name =
                raw.name.strip_prefix("base_model.model.").unwrap_or(&raw.name).replace(".base_layer.", ".");
            tensors.extend(names::canonical(&name).zip(Some(raw.into_floats()?)));
        }
        Ok(Self { config, tensors })
    }

    pub(super) fn merge_into(&self, weights: &mut Weights) -> Result<()> {
        if weights.rotation.is_some() {
            return Err(Error::Unsupported(
                "an adapter cannot be merged into rotated weights; use the unrotated model".to_owned(),
            ));
        }
        // An adapter changes the embedding and the head separately, so a tied head is untied first.
        let touches_tables =
            self.tensors.keys().any(|name| name.starts_with("lm_head.") || name.contains("embed_tokens."));
        if let Some(table) = weights.tensors.get(EMBEDDING).cloned().filter(|_| touches_tables) {
            weights.tensors.entry(HEAD.to_owned()).or_insert(table);
        }
        let (factors, replacements): (Vec<_>, Vec<_>) =
            self.tensors.iter().partition(|(name, _)| name.contains(".lora_"));
        for (name, tensor) in replacements {
            *base(weights, name)? = tensor.clone();
        }
        for (name, tensor) in factors {
            let (module, kind) = name.split_once(".lora_").unwrap_or_default();
            let other_factor = |kind: &str| {
                self.tensors
                    .get(&format!("{module}.lora_{kind}"))
                    .ok_or_else(|| mismatch(format!("it has no {module}.lora_{kind}")))
            };
            let (down, up) = match kind {
                "A.weight" => (tensor.clone(), other_factor("B.weight")?.clone()),
                "embedding_A" => (transposed(other_factor("embedding_B")?)?, transposed(tensor)?),
                "B.weight" | "embedding_B" => {
                    other_factor(&kind.replace('B', "A"))?;
                    continue;
                }
                _ => {
                    return Err(Error::Unsupported(format!(
                        "the adapter's tensor {name} is not supported; merge it with PEFT"
                    )));
                }
            };
            let scale = self.scale(module, down.rows());
            let weight = base(weights, &format!("{module}.weight"))?;
            *weight = merged(weight, down, up, scale)?;
        }
        Ok(())
    }

    fn scale(&self, module: &str, rank: usize) -> f32 {
        let patterns = self.config.alpha_pattern.iter().flatten();
        let own =
            patterns.into_iter().find(|(pattern, _)| format!(".{module}").ends_with(&format!(".{pattern}")));
        let alpha =
            own.and_then(|(_, alpha)| Some(alpha.as_f64()? as f32)).or(self.config.lora_alpha).unwrap_or(8.0);
        alpha / if self.config.use_rslora == Some(true) { (rank as f32).sqrt() } else { rank as f32 }
    }
}

fn mismatch(fault: String) -> Error {
    Error::NotAModel(format!("the adapter does not fit: {fault}; use the model that it was trained on"))
}

fn base<'a>(weights: &'a mut Weights, name: &str) -> Result<&'a mut Tensor> {
    weights.tensors.get_mut(name).ok_or_else(|| mismatch(format!("the model has no {name}")))
}

/// Returns `base + scale * up·down`, in the type of `base` if that is a float type, as PEFT's own merge does.
fn merged(base: &Tensor, down: Tensor, up: Tensor, scale: f32) -> Result<Tensor> {
    let columns = base.columns();
    let rank = down.rows();
    if down.dims != [columns, rank] || up.dims != [rank, base.rows()] {
        return Err(mismatch(format!(
            "{} has the shape {:?}, and its factors {:?} and {:?}",
            base.name, base.dims, down.dims, up.dims
        )));
    }
    let sum = base.with_values(move |rows, values| {
        let down = down.read_values()?;
        let mut change = vec![0.0; columns];
        for (row, factors) in values.chunks_mut(columns).zip(up.values_of(rows)?.chunks(rank)) {
            change.fill(0.0);
            for (factor, down) in factors.iter().zip(down.chunks(columns)) {
                change.iter_mut().zip(down).for_each(|(change, down)| *change += factor * down);
            }
            row.iter_mut().zip(&change).for_each(|(weight, change)| *weight += scale * change);
        }
        Ok(())
    });
    Ok(converted(&sum, if base.block_type.is_float() { base.block_type } else { BlockType::F16 }, false))
}

fn transposed(tensor: &Tensor) -> Result<Tensor> {
    let values = tensor.read_values()?;
    let columns = tensor.columns();
    let rows = tensor.rows();
    Ok(Tensor::new(&tensor.name, vec![rows, columns], BlockType::F32, move |wanted, out| {
        let transposed: Vec<_> =
            wanted.flat_map(|column| values[column..].iter().step_by(columns).copied()).collect();
        BlockType::F32.encode(&transposed, out);
        Ok(())
    }))
}
