//! Weights in any block format.

use half::f16;
use shohin_formats::BlockType::{self, *};

use crate::Random;

/// Packs weights of -1, 0 and 1 (or 2, in the 2-bit types). Each scale covers `span` weights.
pub fn pack_ternary(block_type: BlockType, weights: &[i8], scales: &[f32], span: usize) -> Vec<u8> {
    let codes: Vec<u8> = weights.iter().map(|weight| (weight + 1) as u8).collect();
    let pack_block = |(index, codes): (usize, &[u8])| {
        let scale = f16::from_f32(scales[index * codes.len() / span]).to_le_bytes().to_vec();
        let neighbours =
            || codes.chunks(4).map(|four| four.iter().rfold(0, |byte, code| byte << 2 | code)).collect();
        let parts: [Vec<u8>; 2] = match block_type {
            Q2_0 | Q2_0_G128 | PQ2_0 => [scale, neighbours()],
            TQ2_0_G128 => [neighbours(), scale],
            TQ2_0 => [
                codes
                    .chunks(128)
                    .flat_map(|half| strided(half, 4, |c| c[0] | c[1] << 2 | c[2] << 4 | c[3] << 6))
                    .collect(),
                scale,
            ],
            PTQ1_0 | TQ1_0 => {
                let (long, rest) = codes.split_at(codes.len() * 5 / 8);
                let (short, last) = rest.split_at(long.len() / 2);
                [[strided(long, 5, base3), strided(short, 5, base3), strided(last, 4, base3)].concat(), scale]
            }
            _ => panic!("{block_type} is not ternary"),
        };
        parts.concat()
    };
    codes.chunks(block_type.block_weights()).enumerate().flat_map(pack_block).collect()
}

/// Packs each byte from `digits` codes that are evenly spaced across `codes`.
fn strided(codes: &[u8], digits: usize, pack: fn(&[u8]) -> u8) -> Vec<u8> {
    let bytes = codes.len() / digits;
    (0..bytes).map(|first| pack(&codes[first..].iter().step_by(bytes).copied().collect::<Vec<_>>())).collect()
}

fn base3(digits: &[u8]) -> u8 {
    let value = (0..5).fold(0, |value, index| 3 * value + u32::from(*digits.get(index).unwrap_or(&0)));
    (256 * value).div_ceil(243) as u8
}

/// Blocks of random codes, with scales that give the weights a magnitude of about `size`.
pub fn random_blocks(block_type: BlockType, weights: usize, size: f32, random: &mut Random) -> Vec<u8> {
    let mut bytes = vec![0; block_type.bytes(weights)];
    if block_type.is_float() {
        block_type.encode(&random.floats(weights, -1.7 * size, 1.7 * size), &mut bytes);
        return bytes;
    }
    // The offset of each f16 scale in the block, and the typical code that it multiplies.
    let factors: &[(usize, f32)] = match block_type {
        Q8_0 => &[(0, 74.0)],
        Q4_0 => &[(0, 4.6)],
        Q4_1 => &[(0, 4.6), (2, -0.6)],
        Q5_0 => &[(0, 9.2)],
        Q5_1 => &[(0, 9.2), (2, -0.6)],
        Q2_K => &[(80, 12.0), (82, 8.0)],
        Q3_K => &[(108, 43.0)],
        IQ4_NL => &[(0, 67.0)],
        IQ4_XS => &[(0, 1240.0)],
        Q4_K => &[(0, 300.0), (2, 40.0)],
        Q5_K => &[(0, 600.0), (2, 40.0)],
        Q6_K => &[(208, 1400.0)],
        Q1_0 | Q2_0 | Q2_0_G128 | PQ2_0 => &[(0, 1.0)],
        _ => &[(block_type.block_bytes() - 2, 1.0)],
    };
    for block in bytes.chunks_mut(block_type.block_bytes()) {
        block.fill_with(|| random.below(256) as u8);
        for &(offset, multiplier) in factors {
            let factor = f16::from_f32(random.between(0.5, 1.5) * size / multiplier);
            block[offset..offset + 2].copy_from_slice(&factor.to_le_bytes());
        }
    }
    bytes
}
