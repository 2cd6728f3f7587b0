//! Who runs when, and what happens when places or memory run short.

use shohin_engine::{Error, Finish, Request};
use shohin_formats::BlockType;
use shohin_testkit::TinyModel;

use crate::rig::{Rig, Setup, request, text};

#[test]
fn so_many_run_so_many_wait_and_the_rest_are_refused() {
    let mut rig = Rig::new(Setup { parallel: 3, queue: 2, ..Setup::default() });
    let replies: Vec<_> = (0..5).map(|seed| rig.submit(request(&text(seed, 1), 10)).unwrap()).collect();
    assert!(matches!(rig.submit(request(&[1], 1)), Err(Error::Busy(5))));
    while rig.scheduler.step() {}
    assert!(replies.iter().all(|reply| reply.tokens().len() == 10));
    assert_eq!(rig.take_steps()[0].iter().max(), Some(&3));
    assert!(rig.submit(request(&[1], 1)).is_ok());
}

#[test]
fn a_long_prompt_holds_up_neither_a_stream_nor_a_short_or_cached_prompt() {
    let (mut rig, chat) = (Rig::new(Setup::default()), text(0, 1600));
    rig.run(request(&chat, 1));
    rig.take_steps();
    let stream = rig.submit(request(&[1], 100)).unwrap();
    rig.scheduler.step();
    let [long, short] = [1500, 50].map(|len| rig.submit(request(&text(len as u64, len), 1)).unwrap());
    let cached = rig.submit(request(&chat, 1)).unwrap();
    (0..10).for_each(|_| _ = rig.scheduler.step());
    assert_eq!((stream.tokens().len(), short.is_over(), long.is_over()), (11, true, false));
    assert!(cached.is_over() && rig.take_steps()[0].iter().all(|&rows| rows < 40));
}

#[test]
fn requests_that_outgrow_the_memory_take_turns_and_get_the_same_answers() {
    let requests = || (0..4).map(|seed| request(&text(seed, 100), 250));
    let answers = |pages| {
        let mut rig = Rig::new(Setup { pages, ..Setup::default() });
        let replies = rig.run_all(requests());
        assert!(replies.iter().all(|reply| reply.summary().prompt_tokens() == 100));
        (
            replies.iter().map(|reply| reply.tokens()).collect::<Vec<_>>(),
            rig.take_steps()[0].iter().sum::<usize>(),
        )
    };
    let ((roomy, least_rows), (tight, rows)) = (answers(12), answers(5));
    assert_eq!(tight, roomy);
    assert!(least_rows == 4 * 349 && (least_rows + 1..2 * least_rows).contains(&rows), "{rows}");
}

#[test]
fn cancelling_a_request_that_was_set_aside_lets_others_start() {
    let mut rig = Rig::new(Setup { pages: 3, ..Setup::default() });
    let [first, second] = [0, 1].map(|seed| rig.submit(request(&text(seed, 120), 100)).unwrap());
    (0..20).for_each(|_| _ = rig.scheduler.step());
    assert!(second.tokens().len() < 10);
    drop(second);
    let third = rig.submit(request(&[1], 1)).unwrap();
    rig.scheduler.step();
    assert!(third.is_over() && !first.is_over());
}

#[test]
fn what_can_never_fit_is_refused_and_what_may_is_cut_off_if_it_does_not() {
    let mut rig = Rig::new(Setup { pages: 2, ..Setup::default() });
    for request in [request(&text(0, 257), 1), request(&text(0, 200), 58)] {
        let refusal = rig.submit(request).err().unwrap().to_string();
        assert!(
            refusal.contains("257 tokens need 0.2 MiB") && refusal.contains("limit is 0.1 MiB"),
            "{refusal}"
        );
    }
    let summary = rig.run(Request { max_tokens: None, ..request(&text(0, 200), 0) }).summary();
    assert_eq!((summary.finish, summary.generated_tokens), (Finish::MemoryFull, 57));
}

#[test]
fn an_overflow_fails_its_own_request_and_no_other() {
    let mut target = TinyModel { types: vec![BlockType::F32], ..TinyModel::narrow() }.gguf();
    let huge = 3e38f32.to_le_bytes().repeat(128);
    target.tensor("token_embd.weight").data[266 * huge.len()..].copy_from_slice(&huge);
    let mut sound = request(&[1], 10);
    sound.sampling.logit_bias = vec![(266, f32::NEG_INFINITY)];
    let replies = Rig::new(Setup { target, ..Setup::default() }).run_all([sound, request(&[266], 10)]);
    assert_eq!(replies[0].tokens().len(), 10);
    assert!(matches!(replies[1].output.lock().unwrap().end, Some(Err(Error::NotFinite))));
}
