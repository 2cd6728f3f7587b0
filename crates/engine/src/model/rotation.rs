//! The `prism.hadamard` keys, which say that some matrices are stored in a rotated basis.
//!
//! A file that is misread here still loads, and talks nonsense. So anything unexpected is refused.

use std::collections::{BTreeMap, BTreeSet};

use shohin_formats::{Error, ModelFile, Result, Tensor};

use super::keys::MetadataKeys;

const PREFIX: &str = "prism.hadamard";
const EMBEDDING: &str = "token_embd.weight";
const HEAD: &str = "output.weight";
/// The matrices of a block that may be rotated.
const PARTS: [&str; 12] = [
    "attn_q",
    "attn_k",
    "attn_v",
    "attn_output",
    "attn_qkv",
    "attn_gate",
    "ssm_out",
    "ffn_gate",
    "ffn_up",
    "ffn_down",
    "nextn.eh_proj",
    "nextn.shared_head_head",
];

/// Whether a file holds a whole model, or only a drafter's tensors. A drafter's file may have copied its model's keys
/// without the tensors that they name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extent {
    Whole,
    Part,
}

/// One file's rotations. The default has none.
#[derive(Clone, Default)]
pub struct Rotations {
    pub block: usize,
    /// The sign vector for each input width that a rotated matrix has.
    pub signs: BTreeMap<usize, Vec<f32>>,
    rotated: BTreeSet<String>,
    grouped: bool,
}

impl Rotations {
    pub fn read(file: &ModelFile, extent: Extent) -> Result<Self> {
        let keys = MetadataKeys::new(&file.metadata, PREFIX);
        let Some(version) = keys.get::<i64>("version")? else {
            return match file.metadata.iter().find(|(key, _)| key.starts_with(PREFIX)) {
                Some((key, _)) => {
                    Err(keys.malformed("version", &format!("is missing, though there is {key}")))
                }
                None => Ok(Self::default()),
            };
        };
        if !(1..=2).contains(&version) {
            return Err(unknown("version", &version.to_string()));
        }
        for (key, known) in
            [("transform", "normalized-sylvester-walsh-hadamard"), ("axis", "input-last-dimension")]
        {
            let found: &str = keys.require(key)?;
            if found != known {
                return Err(unknown(key, found));
            }
        }
        let block: usize = keys.require("block_size")?;
        if !block.is_power_of_two() {
            return Err(keys.malformed("block_size", &format!("is {block}, not a power of two")));
        }
        let names = rotated_names(&keys)?;
        let explicit = explicit_signs(&keys, block)?;
        check_tying(&keys, file, extent, version == 2, names.contains(EMBEDDING))?;

        let mut rotations =
            Self { block, grouped: keys.get("gdn_v_grouped")?.unwrap_or(false), ..Self::default() };
        for name in names {
            match file.tensors.get(name) {
                Some(tensor) => rotations.add(tensor, explicit.as_ref())?,
                None if extent == Extent::Part => {}
                None => {
                    return Err(Error::Malformed(format!(
                        "{PREFIX} lists {name:.80?}, but there is no such tensor"
                    )));
                }
            }
        }
        Ok(rotations)
    }

    fn add(&mut self, tensor: &Tensor, explicit: Option<&BTreeMap<usize, Vec<f32>>>) -> Result<()> {
        let name = &tensor.name;
        let width = tensor.columns();
        if !width.is_multiple_of(self.block) {
            return Err(Error::Malformed(format!(
                "{PREFIX}.block_size is {}, which does not divide the {width} columns of {name}",
                self.block
            )));
        }
        let signs = explicit.map_or_else(|| Some(vec![1.0; width]), |explicit| explicit.get(&width).cloned());
        let missing = || Error::Malformed(format!("{PREFIX}.sign_widths lacks {width}, the width of {name}"));
        self.signs.insert(width, signs.ok_or_else(missing)?);
        self.rotated.insert(name.clone());
        Ok(())
    }

    /// Whether a tensor of that name is stored rotated.
    pub fn covers(&self, name: &str) -> bool {
        self.rotated.contains(name)
    }

    /// Whether an `ssm_out` takes its heads in the order of their key heads. Its columns could not be
    /// reordered like those of the other matrices, once they had been rotated.
    pub fn groups_heads(&self, name: &str) -> bool {
        self.grouped && self.covers(name)
    }
}

fn unknown(key: &str, value: &str) -> Error {
    Error::Unsupported(format!(
        "{PREFIX}.{key} is {value:.60?}, a rotation that is not supported; look for a newer shohin"
    ))
}

/// The names in the forward and the inverse list. The embedding is stored like the others; only its use is inverted.
fn rotated_names<'a>(keys: &MetadataKeys<'a>) -> Result<BTreeSet<&'a str>> {
    let forward: Vec<&str> = keys.require("weight_names")?;
    let inverse: Vec<&str> = keys.get("inverse_weight_names")?.unwrap_or_default();
    if forward.is_empty() {
        return Err(keys.malformed("weight_names", "is empty"));
    }
    let mut names = BTreeSet::new();
    if let Some(name) = forward.iter().chain(&inverse).find(|&&name| !names.insert(name)) {
        return Err(Error::Malformed(format!("{PREFIX} lists {name:.80?} twice")));
    }
    let may_be_rotated = |name: &str| {
        let in_block =
            name.strip_prefix("blk.").and_then(|name| name.strip_suffix(".weight")?.split_once('.'));
        name == HEAD || in_block.is_some_and(|(_, part)| PARTS.contains(&part))
    };
    if let Some(name) = forward.iter().find(|name| !may_be_rotated(name)) {
        return Err(keys.malformed("weight_names", &format!("has {name:.80?}, which cannot be rotated")));
    }
    if let Some(name) = inverse.iter().find(|&&name| name != EMBEDDING) {
        return Err(keys
            .malformed("inverse_weight_names", &format!("has {name:.80?}, but may have only {EMBEDDING}")));
    }
    Ok(names)
}

/// The sign vector for each width; `None` if every sign is +1.
fn explicit_signs(keys: &MetadataKeys<'_>, block: usize) -> Result<Option<BTreeMap<usize, Vec<f32>>>> {
    match keys.require("sign_mode")? {
        "identity" => return Ok(None),
        "explicit" => {}
        other => return Err(unknown("sign_mode", other)),
    }
    let (widths, values): (Vec<usize>, Vec<i64>) =
        (keys.require("sign_widths")?, keys.require("sign_values")?);
    if widths.is_empty() {
        return Err(keys.malformed("sign_widths", "is empty"));
    }
    if let Some(value) = values.iter().find(|value| ![-1, 1].contains(*value)) {
        return Err(keys.malformed("sign_values", &format!("has {value}, which is not a sign")));
    }
    let total: u64 = widths.iter().map(|&width| width as u64).sum();
    if values.len() as u64 != total {
        return Err(keys
            .malformed("sign_values", &format!("has {} signs for widths of {total} in all", values.len())));
    }
    let mut signs = BTreeMap::new();
    let mut values = values.into_iter().map(|sign| sign as f32);
    for width in widths {
        if width == 0 || !width.is_multiple_of(block) {
            return Err(
                keys.malformed("sign_widths", &format!("has {width}, which is not whole blocks of {block}"))
            );
        }
        if signs.insert(width, values.by_ref().take(width).collect()).is_some() {
            return Err(keys.malformed("sign_widths", &format!("has {width} twice")));
        }
    }
    Ok(Some(signs))
}

fn check_tying(
    keys: &MetadataKeys<'_>,
    file: &ModelFile,
    extent: Extent,
    is_version_2: bool,
    rotates_embedding: bool,
) -> Result<()> {
    let tied = keys.get("tied_output")?.unwrap_or(false);
    let has_head = file.tensors.contains_key(HEAD);
    let fault = match (tied, has_head, rotates_embedding) {
        _ if tied != is_version_2 => "must be true in version 2, and only there",
        _ if extent == Extent::Part => return Ok(()),
        (true, true, _) => "is true, but there is an output.weight",
        (true, _, false) => "is true, but token_embd.weight is not listed as rotated",
        (false, false, true) => "is not true, but the rotated token_embd.weight is the only head",
        _ => return Ok(()),
    };
    Err(keys.malformed("tied_output", fault))
}
