//! Admission and preemption, when queue slots or memory run short.

use shohin_engine::{Error, Finish};
use shohin_formats::BlockType;
use shohin_testkit::TinyModel;

use crate::harness::{Harness, Setup, changed, generation, request, text};

#[test]
fn requests_beyond_the_queue_limit_are_refused() {
    let mut harness = Harness::new(Setup { parallel: 3, queue: 2, ..Setup::default() });
    let replies: Vec<_> = (0..5).map(|seed| harness.submit(request(&text(seed, 1), 10)).unwrap()).collect();
    assert!(matches!(harness.submit(request(&[1], 1)), Err(Error::Busy(5))));
    while harness.scheduler.step() {}
    assert!(replies.iter().all(|reply| reply.tokens().len() == 10));
    assert_eq!(harness.take_steps()[0].iter().max(), Some(&3));
    assert!(harness.submit(request(&[1], 1)).is_ok());
}

#[test]
fn long_prefill_does_not_block_decoding_or_short_prompts() {
    let mut harness = Harness::new(Setup::default());
    let chat = text(0, 1600);
    harness.run(request(&chat, 1));
    harness.take_steps();
    let stream = harness.submit(request(&[1], 100)).unwrap();
    harness.scheduler.step();
    let [long, short] = [1500, 50].map(|len| harness.submit(request(&text(len as u64, len), 1)).unwrap());
    let cached = harness.submit(request(&chat, 1)).unwrap();
    (0..10).for_each(|_| _ = harness.scheduler.step());
    assert_eq!((stream.tokens().len(), short.is_over(), long.is_over()), (11, true, false));
    assert!(cached.is_over() && harness.take_steps()[0].iter().all(|&rows| rows < 40));
}

#[test]
fn preempted_requests_get_the_same_answers() {
    let requests = || (0..4).map(|seed| request(&text(seed, 100), 250));
    let answers = |pages| {
        let mut harness = Harness::new(Setup { pages, ..Setup::default() });
        let replies = harness.run_all(requests());
        assert!(replies.iter().all(|reply| reply.summary().prompt_tokens() == 100));
        (
            replies.iter().map(|reply| reply.tokens()).collect::<Vec<_>>(),
            harness.take_steps()[0].iter().sum::<usize>(),
        )
    };
    let (roomy, least_rows) = answers(12);
    let (tight, rows) = answers(5);
    assert_eq!(tight, roomy);
    assert!(least_rows == 4 * 349 && (least_rows + 1..2 * least_rows).contains(&rows), "{rows}");
}

#[test]
fn cancelling_a_preempted_request_lets_others_start() {
    let mut harness = Harness::new(Setup { pages: 3, ..Setup::default() });
    let [first, second] = [0, 1].map(|seed| harness.submit(request(&text(seed, 120), 100)).unwrap());
    (0..20).for_each(|_| _ = harness.scheduler.step());
    assert!(second.tokens().len() < 10);
    drop(second);
    let third = harness.submit(request(&[1], 1)).unwrap();
    harness.scheduler.step();
    assert!(third.is_over() && !first.is_over());
}

#[test]
fn oversized_request_is_refused_and_open_ended_one_stops_at_the_kv_limit() {
    let mut harness = Harness::new(Setup { pages: 2, ..Setup::default() });
    for request in [request(&text(0, 257), 1), request(&text(0, 200), 58)] {
        let refusal = harness.submit(request).err().unwrap().to_string();
        assert!(
            refusal.contains("257 tokens need 0.2 MiB") && refusal.contains("limit is 0.1 MiB"),
            "{refusal}"
        );
    }
    let summary =
        harness.run(changed(request(&text(0, 200), 1), |generation| generation.max_tokens = None)).summary();
    assert_eq!((summary.finish, summary.generated_tokens), (Finish::MemoryFull, 57));
}

#[test]
fn an_overflow_fails_its_own_request_and_no_other() {
    let mut target = TinyModel { types: vec![BlockType::F32], ..TinyModel::narrow() }.gguf();
    let huge = 3e38f32.to_le_bytes().repeat(128);
    target.tensor("token_embd.weight").data[266 * huge.len()..].copy_from_slice(&huge);
    let mut sound = request(&[1], 10);
    generation(&mut sound).sampling.logit_bias = vec![(266, f32::NEG_INFINITY)];
    let replies = Harness::new(Setup { target, ..Setup::default() }).run_all([sound, request(&[266], 10)]);
    assert_eq!(replies[0].tokens().len(), 10);
    assert!(matches!(replies[1].output.lock().unwrap().end, Some(Err(Error::NotFinite))));
}
