//! A checkpoint that is stored in a Hadamard basis, and the `prism.hadamard` keys that say so.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Deserialize;

use super::config::Config;
use super::names::{self, EMBEDDING, HEAD};
use crate::folder::read_json;
use crate::{Error, Metadata, Result, Tensor, Value};

const MANIFEST: &str = "hadamard_packing.json";

#[derive(Default)]
pub struct Rotation {
    pub block: usize,
    /// The sign vector for each matrix width; empty if every sign is +1.
    pub signs: BTreeMap<usize, Vec<f32>>,
    /// The [canonical names](names::canonical) of the rotated tensors.
    pub names: BTreeSet<String>,
}

#[derive(Deserialize)]
struct Manifest {
    kind: String,
    schema_version: usize,
    transform: Transform,
    #[serde(default)]
    signs: BTreeMap<usize, Vec<f32>>,
    tensors: Vec<RotatedTensor>,
}

#[derive(Deserialize)]
struct Transform {
    name: String,
    block_size: usize,
    sign_mode: String,
}

#[derive(Deserialize)]
struct RotatedTensor {
    name: String,
    axis: Option<i64>,
    role: Option<String>,
}

impl Rotation {
    /// Reads the manifest beside unpacked weights, if there is one. A misread rotation gives nonsense without any
    /// error, so anything unexpected is refused.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let Some(Manifest { kind, schema_version, transform, mut signs, tensors }) =
            read_json(folder, MANIFEST)?
        else {
            return Ok(None);
        };
        let unknown = |what: String| {
            Error::Unsupported(format!(
                "{MANIFEST} has {what}, which is not supported; look for a newer shohin"
            ))
        };
        if kind != "hadamard-weight-fold" || !(1..=3).contains(&schema_version) {
            return Err(unknown(format!("version {schema_version} of the kind {kind:?}")));
        }
        if transform.name != "normalized-signed-sylvester-walsh-hadamard" {
            return Err(unknown(format!("the transform {:?}", transform.name)));
        }
        match transform.sign_mode.as_str() {
            "identity" => signs.clear(),
            "explicit" if !signs.is_empty() => {}
            other => return Err(unknown(format!("the sign mode {other:?} with {} widths", signs.len()))),
        }
        let mut names = BTreeSet::new();
        for RotatedTensor { name, axis, role } in tensors {
            let Some(plain) =
                names::canonical(&format!("{}.weight", name.strip_suffix(".weight").unwrap_or(&name)))
            else {
                continue;
            };
            let expected = if plain == EMBEDDING { "inverse-after-lookup" } else { "fold-before-matmul" };
            if axis.is_some_and(|axis| axis != -1)
                || role.as_deref().unwrap_or("fold-before-matmul") != expected
            {
                return Err(unknown(format!("an unusual axis or role for {name:?}")));
            }
            names.insert(plain);
        }
        Ok(Some(Self { block: transform.block_size, signs, names }))
    }

    pub fn covers(&self, name: &str) -> bool {
        self.names.contains(name)
    }

    /// Adds the `prism.hadamard` keys to `metadata`. `tensors` have their GGUF names. The loader validates the keys
    /// further.
    pub fn describe(mut self, tensors: &[Tensor], config: &Config, metadata: &mut Metadata) -> Result<()> {
        if let Some((width, _)) = self
            .signs
            .iter()
            .find(|(width, signs)| signs.len() != **width || signs.iter().any(|sign| sign.abs() != 1.0))
        {
            return Err(Error::Malformed(format!(
                "the rotation's signs for the width {width} are not {width} values of +1 or -1"
            )));
        }
        let has_head = tensors.iter().any(|tensor| tensor.name == "output.weight");
        let rotates_embedding = self.names.remove(EMBEDDING);
        let is_tied = rotates_embedding && !has_head;
        self.names.retain(|name| name != HEAD || !is_tied);
        let names: Vec<_> =
            self.names.into_iter().map(|name| names::to_gguf(&name, config).unwrap_or(name)).collect();
        let leaves_groups = config.hybrid.as_ref().is_some_and(|hybrid| hybrid.has_groups())
            && names.iter().any(|name| name.contains("ssm_out"));
        let is_explicit = !self.signs.is_empty();
        let signs = self.signs.values().flatten().map(|&sign| Value::Int(sign as i64));
        let keys: [(&str, Option<Value>); 11] = [
            ("version", Some((1 + usize::from(is_tied)).into())),
            ("tied_output", is_tied.then(|| true.into())),
            ("block_size", Some(self.block.into())),
            ("transform", Some("normalized-sylvester-walsh-hadamard".into())),
            ("axis", Some("input-last-dimension".into())),
            ("sign_mode", Some(if is_explicit { "explicit" } else { "identity" }.into())),
            ("sign_widths", is_explicit.then(|| Vec::from_iter(self.signs.keys().copied()).into())),
            ("sign_values", is_explicit.then(|| Value::Array(signs.collect()))),
            ("weight_names", Some(names.into())),
            ("inverse_weight_names", rotates_embedding.then(|| vec!["token_embd.weight"].into())),
            ("gdn_v_grouped", leaves_groups.then(|| true.into())),
        ];
        for (key, value) in keys.into_iter().filter_map(|(key, value)| Some((key, value?))) {
            metadata.insert(format!("prism.hadamard.{key}"), value);
        }
        Ok(())
    }
}
