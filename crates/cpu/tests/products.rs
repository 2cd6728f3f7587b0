//! Every matrix kernel, on every tier the host has, against the plain formula and to the bit.

use shohin_backend::{Backend, GROUP_ROWS};
use shohin_cpu::{Cpu, Isa};
use shohin_formats::BlockType::{self, *};
use shohin_formats::{Tensor, Unpacked};
use shohin_testkit::{GgufFile, Random, bits, pack_ternary, random_blocks};

const COLUMNS: usize = 512;
/// More than two bands, and not whole strips.
const ROWS: usize = 147;

/// The reference for the product kernels: one row of a file times one token. Integer sums run over `span` columns.
fn reference_product(block_type: BlockType, row: &[u8], input: &[f32], span: usize) -> f32 {
    if block_type.is_float() {
        return block_type
            .decode(row)
            .iter()
            .zip(input)
            .fold(0.0, |total, (weight, x)| weight.mul_add(*x, total));
    }
    let mut weights = Unpacked::default();
    block_type.unpack(row, &mut weights);
    let group = if block_type.scale_span() >= 64 { 128 } else { 32 };
    let (mut total, mut column) = (0.0f32, 0);
    for inputs in input.chunks(group) {
        let largest = inputs.iter().fold(0.0f32, |largest, x| largest.max(x.abs()));
        let (scale, inverse) = if largest < 1e-30 { (0.0, 0.0) } else { (largest / 127.0, 127.0 / largest) };
        for inputs in inputs.chunks(span) {
            let codes: Vec<_> = inputs.iter().map(|x| (x * inverse).round_ties_even() as i32).collect();
            let sum: i32 =
                codes.iter().zip(&weights.codes[column..]).map(|(x, &weight)| x * i32::from(weight)).sum();
            let index = column / block_type.scale_span();
            total = (sum as f32).mul_add(weights.scales[index] * scale, total);
            if let Some(minimum) = weights.minimums.get(index) {
                total = minimum.mul_add(codes.iter().sum::<i32>() as f32 * scale, total);
            }
            column += span;
        }
    }
    total
}

/// The columns that are summed as integers before a scale is applied. IQ4_XS shares the tiles of types that have a scale for 16.
fn sum_span(block_type: BlockType) -> usize {
    if block_type == BlockType::IQ4_XS { 16 } else { block_type.scale_span().min(128) }
}

fn tensor(block_type: BlockType, columns: usize, data: &[u8]) -> Tensor {
    let mut file = GgufFile::default();
    if block_type == TQ2_0_G128 {
        file.metadata.insert("oxibonsai.quant_format", "TQ2_0_G128");
    }
    file.add("matrix", &[columns, data.len() / block_type.bytes(columns)], block_type, data.to_vec());
    file.open().unwrap().tensors.remove("matrix").unwrap()
}

/// Random tokens, mixed with edge cases.
fn inputs(columns: usize, random: &mut Random) -> Vec<f32> {
    let mut tokens: Vec<_> = (0..15).map(|_| random.floats(columns, -3.0, 3.0)).collect();
    tokens[1][..128].fill(0.0);
    tokens[2][64..].fill(1e-41);
    tokens[3][7] = 1e6;
    tokens.extend([vec![1.0; columns], vec![-1.0; columns], vec![0.0; columns]]);
    // Exact halves, which must round to even.
    tokens.push((0..columns).map(|i| if i % 32 == 0 { 127.0 } else { i as f32 % 64.0 - 31.5 }).collect());
    tokens.rotate_right(random.below(19));
    tokens.concat()
}

/// Random blocks, with some rows of the most extreme codes.
fn weights(block_type: BlockType, random: &mut Random) -> Vec<u8> {
    let mut data = random_blocks(block_type, ROWS * COLUMNS, 0.05, random);
    let codes = match block_type {
        F32 | F16 | BF16 => return data,
        Q2_K => 0..block_type.block_bytes() - 4,
        Q4_1 | Q5_1 | Q4_K | Q5_K => 4..block_type.block_bytes(),
        Q8_0 | Q4_0 | Q5_0 | IQ4_NL | IQ4_XS | Q1_0 | Q2_0 | Q2_0_G128 | PQ2_0 => 2..block_type.block_bytes(),
        _ => 0..block_type.block_bytes() - 2,
    };
    for (row, byte) in
        data.chunks_mut(block_type.bytes(COLUMNS)).step_by(9).zip([0x00, 0xff, 0x80, 0x7f, 0x55])
    {
        row.chunks_mut(block_type.block_bytes()).for_each(|block| block[codes.clone()].fill(byte));
    }
    data
}

fn check(block_type: BlockType, columns: usize, data: &[u8], span: usize, random: &mut Random) {
    let tensor = tensor(block_type, columns, data);
    let inputs = inputs(columns, random);
    assert_eq!(tensor.block_type, block_type);
    let rows = || data.chunks(tensor.row_bytes());
    let expected: Vec<Vec<_>> = inputs
        .chunks(columns)
        .map(|input| rows().map(|row| reference_product(block_type, row, input, span)).collect())
        .collect();

    for isa in Isa::available() {
        let mut cpu = Cpu::new(Some(isa), 1 + random.below(3)).unwrap();
        let matrix = cpu.load_matrix(&tensor, None).unwrap();
        let mut input = cpu.new_buffer(ROWS, columns).unwrap();
        let mut out = cpu.new_buffer(19, ROWS).unwrap();
        for tokens in [1, 2, 3, 4, 6, 7, 8, 9, 13, 19] {
            cpu.write(&inputs[..tokens * columns], &mut input);
            cpu.project((&input).into(), [(&matrix, &mut out)]);
            for (token, expected) in expected[..tokens].iter().enumerate() {
                assert_eq!(
                    bits(cpu.read(&out, token)),
                    bits(expected),
                    "{block_type} on {isa}, token {token} of {tokens}"
                );
            }
        }
        let groups = [0, 2, 3, 7, 9];
        cpu.write(&inputs[..columns], &mut input);
        cpu.project_groups((&input).into(), &matrix, &groups, &mut out);
        let kept = |row: usize| {
            if groups.contains(&(row / GROUP_ROWS)) { expected[0][row] } else { f32::NEG_INFINITY }
        };
        assert_eq!(
            bits(cpu.read(&out, 0)),
            bits(&Vec::from_iter((0..ROWS).map(kept))),
            "{block_type} on {isa}"
        );

        cpu.embed(&matrix, &Vec::from_iter(0..ROWS as u32), &mut input);
        for (index, row) in rows().enumerate() {
            assert_eq!(
                cpu.read(&input, index),
                block_type.decode(row),
                "{block_type}, looking up row {index}"
            );
        }
    }
}

#[test]
fn every_type_follows_its_formula() {
    println!("tiers on this host: {:?}", Isa::available());
    for (block_type, seed) in BlockType::ALL.into_iter().zip(0..) {
        let mut random = Random::new(seed);
        // Random group-64 blocks have scales that differ, and so stay apart.
        let span = sum_span(block_type);
        check(block_type, COLUMNS, &weights(block_type, &mut random), span, &mut random);
    }
}

#[test]
fn group_64_blocks_merge_only_if_every_pair_of_scales_is_equal() {
    let mut random = Random::new(7);
    let codes: Vec<_> = (0..ROWS * COLUMNS).map(|_| random.below(4) as i8 - 1).collect();
    let mut data = pack_ternary(Q2_0, &codes, &random.floats(codes.len() / 128, 0.01, 0.04), 128);
    check(Q2_0, COLUMNS, &data, 128, &mut random);

    let last_scale = data.len() - Q2_0.block_bytes();
    data[last_scale] ^= 1;
    check(Q2_0, COLUMNS, &data, 64, &mut random);
}

/// With AVX-512 VBMI these weights are stored five to a byte, unless one of them is +2.
#[test]
fn weights_that_are_all_trits_follow_the_formula() {
    let mut random = Random::new(12);
    let mut codes: Vec<_> = (0..ROWS * COLUMNS).map(|_| random.below(3) as i8 - 1).collect();
    let scales = random.floats(codes.len() / 128, 0.01, 0.04);
    let mut bytes = |codes: &[i8]| {
        let data = pack_ternary(Q2_0, codes, &scales, 128);
        check(Q2_0, COLUMNS, &data, 128, &mut random);
        let mut cpu = Cpu::new(None, 1).unwrap();
        Cpu::matrix_bytes(&cpu.load_matrix(&tensor(Q2_0, COLUMNS, &data), None).unwrap())
    };
    let of_trits = bytes(&codes);
    *codes.last_mut().unwrap() = 2;
    #[cfg(target_arch = "x86_64")]
    let uses_trits = Isa::preferred() == Isa::Avx512 && is_x86_feature_detected!("avx512vbmi");
    #[cfg(not(target_arch = "x86_64"))]
    let uses_trits = false;
    assert_eq!(of_trits * 34, bytes(&codes) * if uses_trits { 28 } else { 34 });
}

#[test]
fn rows_need_not_be_whole_groups() {
    let mut random = Random::new(8);
    for (block_type, columns) in [(Q2_0, 192), (Q8_0, 160), (F16, 131)] {
        let data = random_blocks(block_type, ROWS * columns, 0.05, &mut random);
        check(block_type, columns, &data, block_type.scale_span(), &mut random);
    }
}

/// Large enough for several blocks of every kernel. The token counts give whole groups of each, and remainders on both
/// sides of what the token tables take.
fn check_many_rows_and_tokens(block_type: BlockType, data: &[u8], random: &mut Random) {
    const TOKENS: [usize; 8] = [1, 3, 11, 22, 32, 45, 60, 75];
    let tensor = tensor(block_type, COLUMNS, data);
    let mut inputs = [inputs(COLUMNS, random), random.floats(56 * COLUMNS, -3.0, 3.0)].concat();
    inputs.rotate_right(9 * COLUMNS);
    let products = |input| {
        data.chunks(tensor.row_bytes()).map(move |row| reference_product(block_type, row, input, 128))
    };
    let expected = Vec::from_iter(inputs.chunks(COLUMNS).map(|input| Vec::from_iter(products(input))));
    for (isa, threads) in Isa::available().into_iter().flat_map(|isa| [(isa, 1), (isa, 3)]) {
        let mut cpu = Cpu::new(Some(isa), threads).unwrap();
        let matrix = cpu.load_matrix(&tensor, None).unwrap();
        let [mut input, mut first, mut second] =
            [COLUMNS, tensor.rows(), tensor.rows()].map(|width| cpu.new_buffer(75, width).unwrap());
        for tokens in TOKENS {
            cpu.write(&inputs[..tokens * COLUMNS], &mut input);
            // Some blocks span both matrices.
            cpu.project((&input).into(), [(&matrix, &mut first), (&matrix, &mut second)]);
            cpu.project_add(&input, &matrix, &mut second);
            for (token, expected) in expected[..tokens].iter().enumerate() {
                let doubled = Vec::from_iter(expected.iter().map(|product| product + product));
                assert!(
                    bits(cpu.read(&first, token)) == bits(expected)
                        && bits(cpu.read(&second, token)) == bits(&doubled),
                    "{block_type} on {isa} and {threads} threads, token {token} of {tokens}"
                );
            }
        }
    }
}

const MANY_ROWS: usize = 1100;

#[test]
fn binary_matrices_follow_the_formula_over_many_rows_and_tokens() {
    let mut random = Random::new(11);
    let mut data = random_blocks(Q1_0, MANY_ROWS * COLUMNS, 0.05, &mut random);
    for (row, byte) in data.chunks_mut(Q1_0.bytes(COLUMNS)).zip([0x00, 0xff]) {
        row.chunks_mut(Q1_0.block_bytes()).for_each(|block| block[2..].fill(byte));
    }
    check_many_rows_and_tokens(Q1_0, &data, &mut random);
}

/// The token tables have no entry for a weight of +2, so one such weight must keep the whole matrix from them.
#[test]
fn ternary_matrices_follow_the_formula_over_many_rows_and_tokens_with_or_without_a_two() {
    let mut random = Random::new(13);
    let mut codes: Vec<_> = (0..MANY_ROWS * COLUMNS).map(|_| random.below(3) as i8 - 1).collect();
    codes[..COLUMNS].fill(1);
    codes[COLUMNS..2 * COLUMNS].fill(-1);
    let scales = random.floats(codes.len() / 128, 0.01, 0.04);
    check_many_rows_and_tokens(Q2_0, &pack_ternary(Q2_0, &codes, &scales, 128), &mut random);
    codes[700 * COLUMNS + 301] = 2;
    check_many_rows_and_tokens(Q2_0, &pack_ternary(Q2_0, &codes, &scales, 128), &mut random);
}

#[test]
fn a_scale_or_weight_that_is_not_finite_is_refused() {
    for block_type in BlockType::ALL {
        let mut data = weights(block_type, &mut Random::new(9));
        let last_block = data.len() - block_type.block_bytes();
        data[last_block..].fill(0xff);
        let refusal = Cpu::new(None, 2).unwrap().load_matrix(&tensor(block_type, COLUMNS, &data), None).err();
        assert!(
            refusal.is_some_and(|error| error.to_string().contains("tensor matrix has a NaN")),
            "{block_type}"
        );
    }
}

/// The reference for the Hadamard kernel.
fn butterflies(mut values: Vec<f32>, block: usize) -> Vec<f32> {
    for apart in (0..block.ilog2()).map(|step| 1 << step) {
        for low in (0..values.len()).filter(|index| index & apart == 0) {
            (values[low], values[low + apart]) =
                (values[low] + values[low + apart], values[low] - values[low + apart]);
        }
    }
    values
}

#[test]
fn a_rotated_matrix_rotates_its_input_and_unrotates_embedded_rows() {
    assert_eq!(butterflies(vec![0.5, -1.0, 1.5, 2.0], 4), [3.0, 1.0, -4.0, 2.0]);
    let mut random = Random::new(10);
    for (block_type, block, columns) in [
        (F32, 1, 7),
        (F32, 4, 24),
        (F16, 16, 48),
        (Q8_0, 32, 96),
        (PQ2_0, 64, 384),
        (Q1_0, 512, 1024),
        (PTQ1_0, 1024, 1024),
    ] {
        let data = random_blocks(block_type, 20 * columns, 0.05, &mut random);
        let signs: Vec<_> = (0..columns).map(|_| [-1.0, 1.0][random.below(2)]).collect();
        let scaled = |values: &[f32]| {
            Vec::from_iter(values.iter().zip(&signs).map(|(x, sign)| x * (sign / (block as f32).sqrt())))
        };
        let tensor = tensor(block_type, columns, &data);
        let inputs = random.floats(11 * columns, -3.0, 3.0);
        for isa in Isa::available() {
            let mut cpu = Cpu::new(Some(isa), 2).unwrap();
            let rotation = cpu.new_rotation(block, &signs).unwrap();
            let [rotated, plain] =
                [Some(&rotation), None].map(|rotation| cpu.load_matrix(&tensor, rotation).unwrap());
            let [mut input, mut first, mut second] =
                [columns, 20, 20].map(|width| cpu.new_buffer(11, width).unwrap());
            cpu.write(&inputs, &mut input);
            cpu.project((&input).into(), [(&rotated, &mut first), (&plain, &mut second)]);
            for (token, input) in inputs.chunks(columns).enumerate() {
                for (out, input) in [(&first, &butterflies(scaled(input), block)[..]), (&second, input)] {
                    let product = |row| reference_product(block_type, row, input, sum_span(block_type));
                    let expected: Vec<_> = data.chunks(tensor.row_bytes()).map(product).collect();
                    assert_eq!(bits(cpu.read(out, token)), bits(&expected), "blocks of {block} on {isa}");
                }
            }
            cpu.embed(&rotated, &[0], &mut input);
            assert_eq!(
                cpu.read(&input, 0),
                scaled(&butterflies(block_type.decode(&data[..tensor.row_bytes()]), block))
            );
        }
    }
}
