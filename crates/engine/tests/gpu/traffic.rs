//! What passes between the host and the device.

use shohin_backend::KvTypes;
use shohin_engine::{Model, Sequence, Span};
use shohin_gpu::{Gpu, Traffic};
use shohin_testkit::TinyModel;

use crate::common::device::open_gpu;
use crate::common::load_on;

fn during(gpu: &Gpu, work: impl FnOnce()) -> Traffic {
    let before = gpu.traffic();
    work();
    let after = gpu.traffic();
    Traffic {
        submissions: after.submissions - before.submissions,
        launches: after.launches - before.launches,
        uploads: after.uploads - before.uploads,
        uploaded_bytes: after.uploaded_bytes - before.uploaded_bytes,
        downloaded_bytes: after.downloaded_bytes - before.downloaded_bytes,
        allocations: after.allocations - before.allocations,
        plans: after.plans - before.plans,
    }
}

/// With more than one row, the last is rejected.
fn step(model: &mut dyn Model, sequence: &mut Sequence, rows: usize) {
    model
        .run(&mut [Span {
            sequence,
            tokens: &[5, 6, 7, 8][..rows],
            logits: rows,
            tentative: rows > 1,
            image: None,
        }])
        .unwrap();
    assert!((0..rows).all(|row| model.best_logits(row).unwrap().len() >= 96));
    model.accept(sequence, (rows - 1).max(1));
}

#[test]
#[ignore = "needs a GPU"]
fn a_step_is_one_small_upload_and_one_submission_and_brings_back_only_candidates() {
    let dense = TinyModel { layers: 4, rotation: Some(64), ..TinyModel::narrow() };
    for (tiny, rows) in
        [(dense.clone(), 1), (dense.clone(), 4), (dense.clone().hybrid(), 1), (dense.hybrid(), 4)]
    {
        let gpu = open_gpu();
        let mut sequence = Sequence::default();
        let model = &mut *load_on(gpu.sibling(), &tiny.gguf().open().unwrap(), KvTypes::default());
        (0..4).for_each(|_| step(model, &mut sequence, rows));
        for _ in 0..8 {
            let traffic = during(&gpu, || step(model, &mut sequence, rows));
            let expected = Traffic {
                submissions: 1,
                uploads: 1,
                downloaded_bytes: 2048 * rows,
                allocations: 0,
                plans: 0,
                ..traffic
            };
            assert!(traffic == expected && traffic.uploaded_bytes < 2048 * rows, "{traffic:?}");
        }
        let all_logits = during(&gpu, || _ = model.logits(0).unwrap());
        assert_eq!((all_logits.submissions, all_logits.downloaded_bytes), (1, 4 * TinyModel::VOCABULARY));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn weights_are_uploaded_once_and_packed() {
    let gpu = open_gpu();
    let tiny = TinyModel { width: 1024, ffn_width: 2048, ..TinyModel::narrow() };
    let file = tiny.gguf();
    let in_file: usize = file.tensors.iter().map(|tensor| tensor.data.len()).sum();
    let traffic = during(&gpu, || drop(load_on(gpu.sibling(), &file.open().unwrap(), KvTypes::default())));
    assert!((in_file * 9 / 10..=in_file).contains(&traffic.uploaded_bytes), "{traffic:?} for {in_file}");
}
