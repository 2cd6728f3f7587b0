//! The encoders' operations follow their formulas, with the same bits on every tier and however rows are grouped.

use shohin_backend::{Activation, Backend, FullAttention, FullSegment, LayerNorm};
use shohin_cpu::{Cpu, Isa};
use shohin_testkit::{Random, bits};

type Buffer = <Cpu as Backend>::Buffer;

fn buffer(cpu: &mut Cpu, values: &[f32], width: usize) -> Buffer {
    let mut buffer = cpu.new_buffer(values.len() / width, width).unwrap();
    cpu.write(values, &mut buffer);
    buffer
}

fn read(cpu: &Cpu, buffer: &Buffer, rows: usize) -> Vec<f32> {
    (0..rows).flat_map(|row| cpu.read(buffer, row).to_vec()).collect()
}

/// Runs `operation` on every tier, with a different number of threads each time.
#[track_caller]
fn assert_follows(expected: &[f64], mut operation: impl FnMut(&mut Cpu) -> Vec<f32>) {
    let results = Vec::from_iter(
        Isa::available()
            .into_iter()
            .zip(1..)
            .map(|(isa, threads)| operation(&mut Cpu::new(Some(isa), threads).unwrap())),
    );
    assert!(results.iter().all(|result| bits(result) == bits(&results[0])));
    assert_eq!(results[0].len(), expected.len());
    for (&found, expected) in results[0].iter().zip(expected) {
        assert!(
            (f64::from(found) - expected).abs() < 1e-5 * (1.0 + expected.abs()),
            "{found} is not {expected}"
        );
    }
}

#[test]
fn layer_norm_follows_its_formula() {
    let (width, random) = (80, &mut Random::new(1));
    let [input, weight, bias] = [5 * width, width, width].map(|count| random.floats(count, -1.0, 3.0));
    let mut expected = Vec::new();
    for row in input.chunks(width) {
        let mean = row.iter().map(|&x| f64::from(x)).sum::<f64>() / width as f64;
        let variance = row.iter().map(|&x| (f64::from(x) - mean).powi(2)).sum::<f64>() / width as f64;
        let normed = |i: usize| {
            (f64::from(row[i]) - mean) / (variance + 0.01).sqrt() * f64::from(weight[i]) + f64::from(bias[i])
        };
        expected.extend((0..width).map(normed));
    }
    assert_follows(&expected, |cpu| {
        let norm =
            LayerNorm { weight: buffer(cpu, &weight, width), bias: buffer(cpu, &bias, width), epsilon: 0.01 };
        let (input, mut out) = (buffer(cpu, &input, width), cpu.new_buffer(5, width).unwrap());
        cpu.layer_norm(&input, &norm, &mut out);
        read(cpu, &out, 5)
    });
}

#[test]
fn activations_follow_their_formulas() {
    let mut values = Random::new(2).floats(400, -9.0, 9.0);
    values[..3].copy_from_slice(&[-0.5, 1e4, -1e4]);
    let exact: fn(f64) -> f64 = |x| x * (1.0 + libm::erf(x / 2f64.sqrt())) / 2.0;
    let by_tanh: fn(f64) -> f64 =
        |x| x * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh()) / 2.0;
    for (activation, formula) in [(Activation::Gelu, exact), (Activation::GeluTanh, by_tanh)] {
        let expected = Vec::from_iter(values.iter().map(|&x| formula(f64::from(x) + 0.5)));
        assert_follows(&expected, |cpu| {
            let (bias, mut sums) = (buffer(cpu, &[0.5; 40], 40), buffer(cpu, &values, 40));
            cpu.add(&bias, activation, &mut sums);
            read(cpu, &sums, 10)
        });
    }
}

#[test]
fn attention_follows_its_formula_however_the_queries_are_grouped() {
    let (head_size, width, rows, random) = (72, 144, 155, &mut Random::new(3));
    let sequences = [0..3, 3..rows];
    let [queries, keys, values] = [(); 3].map(|()| random.floats(rows * width, -2.0, 2.0));
    let mut expected = Vec::new();
    for (row, column) in (0..rows).flat_map(|row| [(row, 0), (row, head_size)]) {
        let head = |all: &[f32], row: usize| {
            Vec::from_iter(all[row * width + column..][..head_size].iter().map(|&x| f64::from(x)))
        };
        let score = |key| {
            head(&queries, row).iter().zip(head(&keys, key)).map(|(a, b)| a * b).sum::<f64>()
                / (head_size as f64).sqrt()
        };
        let (mut sums, mut total) = (vec![0.0; head_size], 0.0);
        for key in sequences[usize::from(row >= 3)].clone() {
            let weight = score(key).exp();
            sums.iter_mut().zip(head(&values, key)).for_each(|(sum, value)| *sum += weight * value);
            total += weight;
        }
        expected.extend(sums.iter().map(|sum| sum / total));
    }
    let mut group_sizes = [rows, 1, 17, 70].into_iter().cycle();
    assert_follows(&expected, |cpu| {
        let (keys, values) = (&buffer(cpu, &keys, width), &buffer(cpu, &values, width));
        let (size, mut all) = (group_sizes.next().unwrap(), Vec::new());
        for (start, group) in (0..).step_by(size).zip(queries.chunks(size * width)) {
            let count = group.len() / width;
            let within = |row: usize| row.clamp(start, start + count) - start;
            let segments = &sequences
                .clone()
                .map(|keys| FullSegment { queries: within(keys.start)..within(keys.end), keys });
            let (queries, mut out) = (&buffer(cpu, group, width), cpu.new_buffer(count, width).unwrap());
            cpu.attend_fully(&FullAttention { head_size, queries, keys, values, segments }, &mut out);
            all.extend(read(cpu, &out, count));
        }
        all
    });
}
