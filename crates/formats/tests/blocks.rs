//! The block formats, checked against known bytes.

use shohin_formats::BlockType::{self, *};
use shohin_testkit::pack_ternary;

/// A pattern of weights. Its period of 7 exposes any wrong order of bits, bytes or lanes.
const PATTERN: [i8; 7] = [1, -1, 0, 0, 1, 1, -1];

const Q2_CODES: &str = "528a9422a54829528a9422a54829528a9422a54829528a9422a54829528a9422";

fn hex(text: &str) -> Vec<u8> {
    let digits = text.replace([' ', '\n'], "");
    (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap()).collect()
}

fn pattern(count: usize) -> Vec<i8> {
    PATTERN.into_iter().cycle().take(count).collect()
}

#[test]
fn ternary_blocks_hold_the_pattern_at_half_scale() {
    let worked = [
        (Q2_0, format!("0038 {}", &Q2_CODES[..32])),
        (Q2_0_G128, format!("0038 {Q2_CODES}")),
        (PQ2_0, format!("0038 {Q2_CODES}")),
        (TQ2_0_G128, format!("{Q2_CODES} 0038")),
        (PTQ1_0, "db3790a7b0f412db3790a7b0f412db37 a4eabf3eba2f8ca4 368f 0038".into()),
        (
            TQ1_0,
            "eb4468a4c1cd36eb4468a4c1cd36eb4468a4c1cd36eb4468a4c1cd36eb4468a4
             12db3790a7b0f412db3790a7b0f412db 66a2c1cb 0038"
                .into(),
        ),
        (
            TQ2_0,
            "8a1891296246a48a1891296246a48a1891296246a48a1891296246a48a189129
             91296246a48a1891296246a48a1891296246a48a1891296246a48a1891296246 0038"
                .into(),
        ),
    ];
    for (block_type, bytes) in worked {
        let weights = pattern(block_type.block_weights());
        let expected: Vec<_> = weights.iter().map(|&weight| 0.5 * f32::from(weight)).collect();
        assert_eq!(block_type.decode(&hex(&bytes)), expected, "{block_type}");
        assert_eq!(pack_ternary(block_type, &weights, &[0.5], 256), hex(&bytes), "{block_type}");
    }
}

#[test]
fn a_binary_block_has_no_zero() {
    let expected: Vec<_> =
        pattern(128).into_iter().map(|weight| if weight == 1 { 0.5 } else { -0.5 }).collect();
    assert_eq!(Q1_0.decode(&hex("0038 b1582c168bc562b1582c168bc562b158")), expected);
}

#[test]
fn code_three_is_two_except_to_oxibonsai() {
    let codes = "e4".repeat(32);
    assert_eq!(PQ2_0.decode(&hex(&format!("0038{codes}")))[..4], [-0.5, 0.0, 0.5, 1.0]);
    assert_eq!(TQ2_0_G128.decode(&hex(&format!("{codes}0038")))[..4], [-0.5, 0.0, 0.5, 0.0]);
    assert_eq!(TQ2_0.decode(&hex(&format!("{codes}{codes}0038")))[96], 1.0);
}

#[test]
fn base_three_bytes_fill_the_whole_range() {
    for (five, four, weight) in [("00", "00", -1.0), ("80", "7f", 0.0), ("ff", "fd", 1.0)] {
        assert_eq!(PTQ1_0.decode(&hex(&format!("{}{}003c", five.repeat(24), four.repeat(2)))), [weight; 128]);
    }
}

#[test]
fn the_first_bytes_of_a_published_file() {
    let codes: [i8; 24] = [0, 0, -1, -1, 1, 0, 0, 1, 1, 1, -1, -1, 1, 1, 1, 1, -1, -1, 1, 0, -1, 0, 0, 0];
    let decoded = PQ2_0.decode(&hex(&format!("bb22 05960aaa6054 {}", "55".repeat(26))));
    assert_eq!(decoded[..24], codes.map(|code| (f64::from(code) * 0.013_145_446_777_343_75) as f32));
}

/// The expected sums are from `gguf.dequantize` in llama.cpp's Python package.
#[test]
fn general_blocks_decode_as_llama_cpp_decodes_them() {
    let cases: [(BlockType, &[usize], f64); 12] = [
        (Q8_0, &[0], -3264.0),
        (Q4_0, &[0], 26.5),
        (Q4_1, &[0, 2], 2239.0),
        (Q5_0, &[0], 333.5),
        (Q5_1, &[0, 2], 4598.0),
        (Q2_K, &[80, 82], 162042.0),
        (Q3_K, &[108], 15532.0),
        (IQ4_NL, &[0], 1280.0),
        (IQ4_XS, &[0], 1647982.0),
        (Q4_K, &[0, 2], 4243744.0),
        (Q5_K, &[0, 2], 8818544.0),
        (Q6_K, &[208], -1289552.0),
    ];
    for (block_type, factors, expected) in cases {
        let mut block: Vec<_> =
            (0..block_type.block_bytes()).map(|index| (index * index * 7 + index * 37 + 11) as u8).collect();
        for (&offset, factor) in factors.iter().zip([[0x00, 0x38], [0x00, 0x34]]) {
            block[offset..offset + 2].copy_from_slice(&factor);
        }
        let weighted = block_type
            .decode(&block)
            .into_iter()
            .zip(1..)
            .map(|(value, place)| f64::from(value) * f64::from(place));
        assert_eq!(weighted.sum::<f64>(), expected, "{block_type}");
    }
}

#[test]
fn quantisation_error_is_within_the_step_of_the_type() {
    let values: Vec<_> = (0..64).map(|index| (index as f32 * 0.37).sin()).collect();
    for (block_type, step) in
        [(Q8_0, 0.005), (Q4_0, 0.126), (Q4_1, 0.068), (Q2_0, 0.501), (F16, 0.0005), (BF16, 0.004), (F32, 0.0)]
    {
        let mut bytes = vec![0; block_type.bytes(values.len())];
        block_type.encode(&values, &mut bytes);
        let worst =
            block_type.decode(&bytes).iter().zip(&values).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
        assert!(worst <= step, "{block_type} is off by {worst}");
    }
}
