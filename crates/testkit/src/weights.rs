//! Random tensors of given shapes.

use std::collections::{BTreeMap, BTreeSet};

use shohin_formats::BlockType::{self, *};
use shohin_formats::Value;

use crate::{GgufFile, Random, pack_ternary, random_blocks};

pub type Shapes = BTreeMap<String, Vec<usize>>;

/// Adds a random tensor for each shape. Matrices take `types` in rotation, or F32 if their rows are not whole blocks.
pub fn fill(file: &mut GgufFile, shapes: Shapes, types: &[BlockType], seed: u64) {
    let mut random = Random::new(seed);
    let mut types = types.iter().copied().cycle();
    for (name, dims) in shapes {
        let (low, high) = match dims[..] {
            _ if name.contains("conv1d") || name.contains("conv_base") => (-0.8, 0.8),
            [columns, rows] => {
                let kind =
                    types.next().filter(|kind| columns.is_multiple_of(kind.block_weights())).unwrap_or(F32);
                file.add(&name, &dims, kind, matrix(kind, columns, rows, &mut random));
                continue;
            }
            _ if name.ends_with("ssm_a") => (-1.0, -0.05),
            _ if name.ends_with(".bias") => (-2.0, 0.5),
            _ => (0.7, 1.3),
        };
        let values = random.floats(dims.iter().product(), low, high);
        file.add(&name, &dims, F32, values.into_iter().flat_map(f32::to_le_bytes).collect());
    }
}

fn matrix(block_type: BlockType, columns: usize, rows: usize, random: &mut Random) -> Vec<u8> {
    let count = columns * rows;
    let size = 1.5 / (columns as f32).sqrt();
    if !matches!(block_type, Q2_0 | Q2_0_G128 | TQ2_0_G128 | PQ2_0 | PTQ1_0) {
        return random_blocks(block_type, count, size, random);
    }
    let weights: Vec<_> = (0..count).map(|_| random.below(3) as i8 - 1).collect();
    pack_ternary(block_type, &weights, &random.floats(count / 128, 0.5 * size, 1.5 * size), 128)
}

/// Adds the keys that declare the embedding, the head and the matrices of the first `layers` blocks to be rotated, as
/// in Bonsai 2.
pub fn rotate(file: &mut GgufFile, block: usize, layers: usize) {
    let is_plain = |name: &str| {
        ["ssm_alpha", "ssm_beta", "conv1d", "token_embd", &format!("blk.{layers}.")]
            .iter()
            .any(|part| name.contains(part))
    };
    let rotated = || file.tensors.iter().filter(|tensor| tensor.dims.len() == 2 && !is_plain(&tensor.name));
    let widths: BTreeSet<_> = rotated().map(|tensor| tensor.dims[0]).collect();
    let names: Vec<_> = rotated().map(|tensor| tensor.name.clone()).collect();
    let mut random = Random::new(block as u64);
    let tied = !names.iter().any(|name| name == "output.weight");
    let signs = (0..widths.iter().sum::<usize>()).map(|_| Value::Int(2 * random.below(2) as i64 - 1));
    let keys: [(&str, Value); _] = [
        ("version", (1 + usize::from(tied)).into()),
        ("tied_output", tied.into()),
        ("block_size", block.into()),
        ("transform", "normalized-sylvester-walsh-hadamard".into()),
        ("axis", "input-last-dimension".into()),
        ("sign_mode", "explicit".into()),
        ("sign_values", Value::Array(signs.collect())),
        ("sign_widths", Vec::from_iter(widths).into()),
        ("weight_names", names.into()),
        ("inverse_weight_names", vec!["token_embd.weight"].into()),
        ("gdn_v_grouped", true.into()),
    ];
    keys.into_iter()
        .for_each(|(key, value)| _ = file.metadata.insert(format!("prism.hadamard.{key}"), value));
}
