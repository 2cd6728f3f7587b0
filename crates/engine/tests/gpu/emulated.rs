//! The CUDA back end with no card: its own source, on the CPU under AddressSanitizer.

use std::sync::atomic::Ordering;

use shohin_backend::{KvType, KvTypes};
use shohin_cpu::Cpu;
use shohin_engine::{Model, Sequence, Span};
use shohin_formats::BlockType::*;
use shohin_gpu::{FastPaths, Report};
use shohin_testkit::{Random, TinyModel, bits};

use crate::closeness::distance;
use crate::common::load_on;
use crate::emulator::{Emulator, Fault};

/// A prompt that nearly fills two pages, a draft over the edge of which some is rejected, and decoding. Then the logits of each
/// step, and those of the last from a single step.
fn talk(mut model: Box<dyn Model>) -> [Vec<f32>; 2] {
    let text = Random::new(0).tokens(262, TinyModel::VOCABULARY);
    let mut sequence = Sequence::default();
    let mut logits = Vec::new();
    let draft = [&text[253..255], &[1, 2, 3]].concat();
    for (tokens, right) in
        [(&text[..253], 253), (&draft, 2)].into_iter().chain(text[255..].chunks(1).map(|token| (token, 1)))
    {
        model
            .run(&mut [Span {
                sequence: &mut sequence,
                tokens,
                logits: 1,
                tentative: right < tokens.len(),
                image: None,
            }])
            .unwrap();
        logits.extend(model.logits(0).unwrap());
        model.accept(&mut sequence, right);
    }
    model.extend(&mut Sequence::default(), &text).unwrap();
    [logits, model.logits(0).unwrap().to_vec()]
}

#[test]
#[ignore = "needs g++"]
fn whole_models_agree_with_the_cpu_and_with_themselves_after_a_rejected_draft() {
    let hybrid =
        TinyModel { types: vec![Q2_0, Q1_0, BF16], rotation: Some(64), ..TinyModel::narrow().hybrid() };
    let odd = TinyModel {
        architecture: "llama",
        width: 96,
        ffn_width: 160,
        heads: 6,
        head_size: 48,
        ..TinyModel::new(Q8_0)
    };
    for (tiny, types) in [(hybrid, KvTypes::both(KvType::Kvarn8)), (odd, KvTypes::default())] {
        let file = tiny.gguf().open().unwrap();
        let emulator = Emulator::start(&[]);
        let replays = emulator.replays.clone();
        let [stepped, whole] = talk(load_on(emulator.open(), &file, types));
        let [expected, _] = talk(load_on(Cpu::new(None, 1).unwrap(), &file, types));
        assert!(distance(&stepped, &expected) < 0.02, "{}", distance(&stepped, &expected));
        assert!(bits(&stepped).ends_with(&bits(&whole)));
        assert!(replays.load(Ordering::Relaxed) >= 3);
    }
}

fn check(faults: &[Fault]) -> shohin_backend::Result<Report> {
    Report::make(|| Ok(Emulator::start(faults).open()), Cpu::reference()?).map(|(_, report)| report)
}

#[test]
#[ignore = "needs g++"]
fn every_kernel_passes_the_self_check() {
    assert_eq!(
        check(&[]).unwrap().paths,
        FastPaths { kernels_by_rows: true, tensor_cores: true, replays: true, float_sums: false }
    );
}

#[test]
#[ignore = "needs g++"]
fn fast_path_that_fails_the_self_check_is_dropped_with_a_reason() {
    let cases = [
        (&[Fault::Rounding("tensor_rows_ternary"), Fault::Graphs][..], [true, false, false]),
        (&[Fault::Rounding("few_rows_ternary_1")], [false, false, true]),
    ];
    for (faults, [kernels_by_rows, tensor_cores, replays]) in cases {
        let report = check(faults).unwrap();
        assert_eq!(report.paths, FastPaths { kernels_by_rows, tensor_cores, replays, float_sums: false });
        assert_eq!(
            report.findings.iter().filter(|finding| finding.disabled_fast_path).count(),
            faults.len(),
            "{report:#?}"
        );
    }
}

#[test]
#[ignore = "needs g++"]
fn wrong_results_and_overruns_fail_the_self_check() {
    for (fault, cause) in
        [(Fault::Idle("rope"), "attention over f16 is off the CPU's"), (Fault::Overrun, "AddressSanitizer")]
    {
        let error = check(&[fault]).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
