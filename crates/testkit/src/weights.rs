//! Random tensors of given shapes.

use shohin_formats::BlockType::{self, *};
use shohin_standin::{TensorShapes, plain_range};

use crate::{GgufFile, Random, pack_ternary, random_blocks};

/// Adds a random tensor for each shape. Matrices take `types` in rotation, or F32 if their rows are not whole blocks.
pub fn fill(file: &mut GgufFile, shapes: TensorShapes, types: &[BlockType], seed: u64) {
    let mut random = Random::new(seed);
    let mut types = types.iter().copied().cycle();
    for (name, dims) in shapes {
        if let Some((low, high)) = plain_range(&name, &dims) {
            let values = random.floats(dims.iter().product(), low, high);
            file.add(&name, &dims, F32, values.into_iter().flat_map(f32::to_le_bytes).collect());
        } else {
            let kind =
                types.next().filter(|kind| dims[0].is_multiple_of(kind.block_weights())).unwrap_or(F32);
            file.add(&name, &dims, kind, matrix(kind, dims[0], dims[1], &mut random));
        }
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
