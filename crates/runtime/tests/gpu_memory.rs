//! The plan for a GPU's memory: what it gives for real cards, and that an emulated card is asked for no more.
#![cfg(feature = "gpu")]

#[path = "../../engine/tests/gpu/emulator/mod.rs"]
mod emulator;

use shohin_backend::Backend;
use shohin_engine::{Error, Model, Sequence, Span};
use shohin_formats::BlockType::{self, *};
use shohin_formats::ModelFile;
use shohin_gpu::Gpu;
use shohin_runtime::gpu::{GpuMemory, MemoryPlan, load_planned};
use shohin_runtime::{ModelFiles, NamedFile, Options};
use shohin_standin::Shape;
use shohin_testkit::{Family, TinyModel, bits};

use self::emulator::Emulator;

const MIB: usize = 1 << 20;

fn files(model: ModelFile, drafter: Option<ModelFile>) -> ModelFiles {
    let named = |file| NamedFile::in_memory("model", file);
    ModelFiles { model: named(model), drafter: drafter.map(named) }
}

fn options(context: Option<usize>) -> Options {
    let mut options = Options::default();
    options.context = context;
    options
}

fn plan_27b(packing: BlockType, has_mtp: bool, options: &Options, memory: GpuMemory) -> MemoryPlan {
    let shape = Shape::named("27b").unwrap();
    let files = files(shape.random_model(packing), has_mtp.then(|| shape.random_mtp_head(packing)));
    let plan = MemoryPlan::new(&files.workload(options).unwrap(), memory).unwrap();
    println!("{plan}");
    assert!(
        !plan.fits() || plan.weights + plan.buffers + plan.margin + plan.kv <= memory.free + memory.held_kv
    );
    plan
}

#[test]
fn the_27b_has_8k_on_an_8_gb_card_and_its_wider_layout_on_a_larger_one() {
    for packing in [PQ2_0, PTQ1_0, Q2_0] {
        let plan = plan_27b(packing, false, &options(None), GpuMemory::of_card(7096 * MIB));
        assert!(plan.fits() && plan.packs_trits && plan.tokens >= 8192);
    }
    let plan = plan_27b(PTQ1_0, false, &options(None), GpuMemory::of_card(11_000 * MIB));
    assert!(!plan.packs_trits && (6800..6900).contains(&(plan.weights / MIB)));
}

#[test]
fn the_27b_with_its_mtp_head_has_32k_on_an_11_gb_card() {
    let head = Shape::named("27b").unwrap().random_mtp_head(PQ2_0).tensor_bytes() as usize;
    let mut options = options(Some(32_768));
    options.parallel = 1;
    // The card has 11,264 MiB, and a desktop and the driver take some. The published head's file has 1,006 MiB.
    let free = 10_500 * MIB - (1006 * MIB - head);
    assert!(head > 990 * MIB && plan_27b(PQ2_0, true, &options, GpuMemory::of_card(free)).tokens >= 32_768);
}

/// docs/performance.md estimates a card's speed from these counts.
#[test]
fn a_decoding_step_of_the_27b_is_one_submission_of_few_launches() {
    let files = files(Shape::named("27b").unwrap().random_model(BlockType::PQ2_0), None);
    let gpu = Gpu::dry_run(usize::MAX).unwrap();
    let loader = files.workload(&options(None)).unwrap().model;
    let (mut model, mut sequence) = (loader.load(gpu.sibling(), 4096, 256).unwrap(), Sequence::default());
    let mut decode = || {
        let before = gpu.traffic();
        let span = Span { sequence: &mut sequence, tokens: &[7], logits: 1, tentative: false, image: None };
        model.run(&mut [span]).unwrap();
        model.accept(&mut sequence, 1);
        let after = gpu.traffic();
        (after.submissions - before.submissions, after.launches - before.launches)
    };
    decode();
    let (submissions, launches) = decode();
    println!("{launches} launches, and {} bytes of weights", model.info().all_weight_bytes());
    assert!(submissions == 1 && launches < 800, "{submissions} submissions of {launches} launches");
}

#[test]
fn a_card_is_too_small_under_4096_tokens_or_the_context_if_that_is_less() {
    let fits = |context, mebibytes| {
        plan_27b(PQ2_0, false, &options(context), GpuMemory::of_card(mebibytes * MIB)).fits()
    };
    let at_the_edge = plan_27b(PQ2_0, false, &options(None), GpuMemory::of_card(7096 * MIB));
    let tight = 7096 - (at_the_edge.tokens - 2048) * 68 / 1024;
    assert!(!fits(None, tight) && !fits(Some(8192), tight) && fits(Some(1024), tight));
    assert!(fits(Some(200_000), 7096) && !fits(Some(1), 4096));
}

#[test]
fn shared_memory_small_buffers_and_other_models_each_bound_the_kv() {
    let card = GpuMemory::of_card(24_000 * MIB);
    let plan = |memory| plan_27b(PQ2_0, false, &options(None), memory);
    assert!(plan(GpuMemory { is_shared: true, ..card }).kv < plan(card).kv * 4 / 5);
    assert_eq!(plan(GpuMemory { max_buffer: 128 * MIB, ..card }).kv, 16 * 128 * MIB);
    assert_eq!(plan(GpuMemory { free: 20_000 * MIB, held_kv: 4000 * MIB, ..card }).kv, plan(card).kv);
    assert!(!plan(GpuMemory { free: 4000 * MIB, held_kv: 20_000 * MIB, ..card }).fits());
}

fn step(
    model: &mut dyn Model,
    sequence: &mut Sequence,
    rows: usize,
    tentative: bool,
) -> shohin_engine::Result<Vec<u32>> {
    model.run(&mut [Span {
        sequence,
        tokens: &vec![7; rows],
        logits: rows.min(4),
        tentative,
        image: None,
    }])?;
    let logits = bits(model.logits(0)?);
    model.accept(sequence, rows);
    Ok(logits)
}

#[test]
#[ignore = "needs g++"]
fn an_emulated_card_allocates_exactly_what_was_planned() {
    let hybrid = TinyModel { rotation: Some(64), mtp: true, ..TinyModel::narrow().hybrid() };
    let dense = TinyModel::narrow();
    let (target, small) = dense.gguf_and_drafter();
    let pairs =
        [(hybrid.gguf(), None), (dense.gguf(), Some(dense.dflash(Family::Dflash2))), (target, Some(small))];
    for (model, drafter) in pairs {
        let files = files(model.open().unwrap(), drafter.map(|file| file.open().unwrap()));
        let mut options = options(None);
        options.step_tokens = Some(40);
        let workload = files.workload(&options).unwrap();
        let emulator = Emulator::start(&[]);
        let card = emulator.memory.clone();
        let gpu = emulator.open();
        let memory = GpuMemory::of_card(1024 * MIB);
        let planned = MemoryPlan::new(&workload, memory).unwrap().usage;

        let mut weights = load_planned(&gpu, &workload, memory).unwrap().weights;
        for model in [&mut weights.model].into_iter().chain(&mut weights.small_model) {
            let sequence = &mut Sequence::default();
            for (rows, tentative) in [(40, false), (4, true), (1, false)] {
                step(&mut **model, sequence, rows, tentative).unwrap();
            }
        }
        let kv = gpu.usage().unwrap().kv;
        assert_eq!(card.lock().unwrap().used() - kv, planned.total - planned.kv);
    }
}

#[test]
#[ignore = "needs g++"]
fn an_emulated_card_that_is_too_small_is_refused_before_loading_and_one_that_fills_up_goes_on() {
    let files = files(TinyModel::narrow().hybrid().gguf().open().unwrap(), None);
    let workload = files.workload(&options(None)).unwrap();
    let emulator = Emulator::start(&[]);
    let card = emulator.memory.clone();
    let gpu = emulator.open();

    let refusal = load_planned(&gpu, &workload, GpuMemory::of_card(200 * MIB)).err().unwrap().to_string();
    assert!(refusal.contains("no room for 512 tokens") && gpu.traffic().uploads == 0, "{refusal}");

    let model = &mut *load_planned(&gpu, &workload, GpuMemory::of_card(1024 * MIB)).unwrap().weights.model;
    let kept = &mut Sequence::default();
    step(model, kept, 3, false).unwrap();
    let expected = step(model, &mut kept.fork(3), 1, false).unwrap();
    // Another program takes the rest of the card.
    let used = card.lock().unwrap().used();
    card.lock().unwrap().capacity = Some(used + MIB);
    let mut others = Vec::new();
    let error = loop {
        others.push(Sequence::default());
        if let Err(error) = model.reserve(others.last_mut().unwrap(), 256) {
            break error;
        }
    };
    assert!(
        matches!(error, Error::Backend(shohin_backend::Error::OutOfMemory(_))) && others.len() > 2,
        "{error}"
    );
    others.clear();
    assert!(gpu.health().is_ok() && step(model, &mut kept.fork(3), 1, false).unwrap() == expected);
}

#[test]
#[ignore = "needs g++"]
fn on_an_emulated_card_the_memory_of_states_is_reused_for_pages() {
    let files = files(TinyModel::narrow().hybrid().gguf().open().unwrap(), None);
    let workload = files.workload(&options(Some(1 << 16))).unwrap();
    let gpu = Emulator::start(&[]).open();
    let model = &mut *load_planned(&gpu, &workload, GpuMemory::of_card(1024 * MIB)).unwrap().weights.model;
    gpu.limit_kv(2 * MIB);
    let new_sequence = |model: &mut dyn Model| {
        let mut sequence = Sequence::default();
        model.reserve(&mut sequence, 1).ok().map(|()| sequence)
    };
    let mut short: Vec<_> = std::iter::from_fn(|| new_sequence(model)).collect();
    // The last one's state lies at the end of its pool, so it must move.
    let last = &mut short.pop().unwrap();
    step(model, last, 3, false).unwrap();
    short.clear();
    let expected = step(model, &mut last.fork(3), 1, false).unwrap();

    let tokens = model.info().tokens_in(2 * MIB - model.info().bytes_for(1));
    model.reserve(&mut Sequence::default(), tokens).unwrap();
    assert!(gpu.usage().unwrap().kv <= 2 * MIB && step(model, last, 1, false).unwrap() == expected);
}
