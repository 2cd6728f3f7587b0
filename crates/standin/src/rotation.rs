//! The `prism.hadamard` keys.

use std::collections::BTreeSet;

use shohin_formats::{Metadata, Value};

use crate::{Random, Shape, TensorShapes};

/// If `shape` has a rotation, declares that it applies to the head and the blocks' large matrices among `tensors`, as in
/// Bonsai 2. The embedding is rotated too, unless these are only the tensors of a drafter.
pub fn declare_rotation(metadata: &mut Metadata, shape: &Shape, tensors: &TensorShapes) {
    let Some(block) = shape.rotation else { return };
    let plain = ["ssm_alpha", "ssm_beta", "conv1d", "token_embd", &format!("blk.{}.", shape.layers)];
    let is_rotated = |name: &str| !plain.iter().any(|part| name.contains(part));
    let rotated = || tensors.iter().filter(|(name, dims)| dims.len() == 2 && is_rotated(name));
    let names: Vec<_> = rotated().map(|(name, _)| name.clone()).collect();
    // The narrowest comes first, so a drafter's head has the signs of its model's.
    let widths: BTreeSet<_> = rotated().map(|(_, dims)| dims[0]).collect();
    let mut random = Random::new(block as u64);
    let signs = (0..widths.iter().sum::<usize>()).map(|_| Value::Int(2 * random.below(2) as i64 - 1));
    let is_tied = !tensors.contains_key("output.weight");
    let is_whole_model = tensors.contains_key("blk.0.attn_norm.weight");
    let keys: [(&str, Value); _] = [
        ("version", (1 + usize::from(is_tied)).into()),
        ("tied_output", is_tied.into()),
        ("block_size", block.into()),
        ("transform", "normalized-sylvester-walsh-hadamard".into()),
        ("axis", "input-last-dimension".into()),
        ("sign_mode", "explicit".into()),
        ("sign_values", Value::Array(signs.collect())),
        ("sign_widths", Vec::from_iter(widths).into()),
        ("weight_names", names.into()),
        ("inverse_weight_names", Vec::from_iter(is_whole_model.then_some("token_embd.weight")).into()),
        ("gdn_v_grouped", true.into()),
    ];
    for (key, value) in keys {
        metadata.insert(format!("prism.hadamard.{key}"), value);
    }
}
