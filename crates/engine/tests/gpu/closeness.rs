//! A GPU sums in its own order, and must stay near the CPU.

use shohin_backend::{KV_TYPES, KvTypes};
use shohin_cpu::Cpu;
use shohin_engine::Model;
use shohin_formats::BlockType::{self, *};
use shohin_gpu::{FastPaths, Report};
use shohin_testkit::{Random, TinyModel, bits};

use crate::common::device::open_gpu;
use crate::common::{load_on, load_with, logits_in_steps};

/// The length of their difference over that of `expected`.
pub fn distance(found: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(found.len(), expected.len());
    let squares: f32 = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    (squares / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
}

fn logits(mut model: Box<dyn Model>, count: usize) -> Vec<f32> {
    let tokens = Random::new(0).tokens(count, TinyModel::VOCABULARY);
    logits_in_steps(&mut *model, &tokens, [1, 3, 8, 64].into_iter().cycle()).concat()
}

fn distance_from_cpu(tiny: &TinyModel, types: KvTypes, count: usize) -> f32 {
    let file = tiny.gguf().open().unwrap();
    let on_cpu = load_on(Cpu::new(None, 1).unwrap(), &file, types);
    distance(&logits(load_with(&file, types, None, 1), count), &logits(on_cpu, count))
}

#[test]
#[ignore = "needs a GPU"]
fn self_check_keeps_every_fast_path() {
    let (gpu, report) = Report::make(|| Ok(open_gpu()), Cpu::reference().unwrap()).unwrap();
    // The timing chooses between sums in floats and in integers.
    assert_eq!(FastPaths { float_sums: false, ..gpu.paths() }, open_gpu().paths(), "{report:#?}");
    assert!(report.findings.iter().all(|finding| !finding.disabled_fast_path), "{report:#?}");
}

/// A code that rounds the other way moves everything after it, so quantised models are as far apart as their rounding is coarse.
#[test]
#[ignore = "needs a GPU"]
fn logits_are_close_for_every_type_of_weights() {
    for block_type in BlockType::ALL {
        let distance = distance_from_cpu(&TinyModel::new(block_type), KvTypes::default(), 76);
        println!("{block_type}: {distance}");
        assert!(
            distance < if matches!(block_type, F32 | F16 | BF16) { 0.001 } else { 0.02 },
            "{block_type}: {distance}"
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn logits_are_close_for_every_kv_type_in_a_rotated_hybrid() {
    let tiny = TinyModel { types: vec![F32], rotation: Some(64), ..TinyModel::narrow().hybrid() };
    for (kind, ..) in KV_TYPES {
        let distance = distance_from_cpu(&tiny, KvTypes::both(kind), 450);
        println!("{kind}: {distance}");
        assert!(distance < 0.01, "{kind}: {distance}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn matrices_that_are_split_to_fit_give_the_same_bits() {
    let file =
        TinyModel { width: 1024, ffn_width: 1280, layers: 1, ..TinyModel::new(F16) }.gguf().open().unwrap();
    let run = |most_bytes| {
        let gpu = open_gpu();
        gpu.limit_buffers(most_bytes);
        let model = shohin_engine::ModelLoader::new(&file).unwrap().load(gpu.sibling(), 128, 64).unwrap();
        (bits(&logits(model, 76)), gpu.traffic().launches)
    };
    let whole = run(usize::MAX);
    let split = run(2 << 20);
    assert!(whole.0 == split.0 && split.1 > whole.1);
}

#[test]
#[ignore = "needs a GPU"]
fn weights_at_five_trits_a_byte_and_sums_in_floats_give_the_same_bits() {
    let file = TinyModel { types: vec![PQ2_0, Q1_0, PTQ1_0], ..TinyModel::narrow() }.gguf().open().unwrap();
    let run = |packs_trits, float_sums| {
        let mut gpu = open_gpu().packing_trits(packs_trits);
        gpu.set_paths(FastPaths { float_sums, ..gpu.paths() });
        let model = load_on(gpu, &file, KvTypes::default());
        (model.info().weight_bytes, bits(&logits(model, 76)))
    };
    let (roomy_bytes, expected) = run(false, false);
    let (tight_bytes, found) = run(true, false);
    assert!(found == expected && tight_bytes < roomy_bytes);
    // CUDA has no kernels that sum in floats.
    if std::env::var("SHOHIN_TEST_DEVICE").unwrap() != "cuda" {
        assert!(run(false, true).1 == expected && run(true, true).1 == expected);
    }
}
