//! What the prefix cache keeps.

use shohin_engine::{Request, Token};
use shohin_testkit::TinyModel;

use crate::rig::{Drafter, Rig, Setup, request, roofline, text};

fn reused(rig: &mut Rig, prompt: &[Token]) -> usize {
    rig.run(request(prompt, 1)).summary().reused_tokens
}

#[test]
fn a_prompt_is_matched_to_the_token_against_prompts_and_replies() {
    let (mut rig, prompt) = (Rig::new(Setup::default()), text(0, 300));
    let chat = [prompt.clone(), rig.run(request(&prompt, 20)).tokens(), text(1, 10)].concat();
    for len in [1, 127, 128, 129, 255, 256, 257, 310] {
        assert_eq!(reused(&mut rig, &[&chat[..len], &[260, 260]].concat()), len);
    }
    // The last token of a reply was never run, and that of a prompt must be.
    assert_eq!([reused(&mut rig, &chat), reused(&mut rig, &chat)], [319, 329]);
    assert_eq!(rig.run(Request { reuse_prefix: false, ..request(&chat, 1) }).summary().read_tokens, 330);
}

#[test]
fn prompts_with_a_common_prefix_share_its_pages_and_read_it_once_even_when_they_come_together() {
    let (mut rig, system) = (Rig::new(Setup { pages: 16, ..Setup::default() }), text(0, 1030));
    let replies = rig.run_all((0..8).map(|user| request(&[system.clone(), vec![user; 10]].concat(), 30)));
    assert_eq!(replies.iter().map(|reply| reply.summary().read_tokens).sum::<usize>(), 1030 + 8 * 10);
    // Each alone would take nine of the sixteen pages.
    assert!(rig.take_steps()[0].iter().filter(|&&rows| rows == 8).count() > 15);
}

#[test]
fn short_requests_push_out_each_other_and_not_a_long_chat() {
    for (system, pages) in [(Vec::new(), 10), (text(99, 520), 14)] {
        let (mut rig, chat) = (Rig::new(Setup { pages, ..Setup::default() }), text(0, 1000));
        rig.run(request(&[&system[..], &[0]].concat(), 1));
        rig.run(request(&chat, 1));
        for side in 1..40 {
            rig.run(request(&[system.clone(), text(side, 40)].concat(), 20));
        }
        assert_eq!(reused(&mut rig, &chat), 999);
    }
}

#[test]
fn a_drafter_that_cannot_fit_leaves_the_cache_alone() {
    let drafter = Some(Drafter { file: TinyModel::narrow().gguf(), cost: roofline(0.02, 16), size: 0.02 });
    let (mut rig, chat) = (Rig::new(Setup { drafter, pages: 10, ..Setup::default() }), text(0, 200));
    rig.run(request(&chat, 1));
    rig.run(request(&text(1, 800), 50));
    assert!(rig.take_steps()[1].is_empty() && reused(&mut rig, &chat) == 199);
}

#[test]
fn a_new_chat_does_push_out_an_old_one_from_its_end() {
    let (mut rig, chats) =
        (Rig::new(Setup { pages: 20, ..Setup::default() }), [0, 1, 2].map(|seed| text(seed, 1000)));
    chats.iter().for_each(|chat| _ = rig.run(request(chat, 1)));
    assert_eq!(
        [2, 1, 0].map(|index| reused(&mut rig, &[&chats[index][..], &[0]].concat())),
        [1000, 1000, 512]
    );
}

#[test]
fn a_cancelled_prompt_keeps_what_was_read() {
    let (mut rig, prompt) = (Rig::new(Setup { step_rows: 100, ..Setup::default() }), text(0, 1000));
    let reply = rig.submit(request(&prompt, 1)).unwrap();
    assert!(rig.scheduler.step() && rig.scheduler.step() && rig.scheduler.step());
    drop(reply);
    assert_eq!(reused(&mut rig, &prompt), 300);
}

#[test]
fn the_drafter_does_not_read_a_cached_prompt_again() {
    let drafter = Drafter { file: TinyModel::narrow().gguf(), cost: roofline(0.05, 16), size: 0.05 };
    let (mut rig, prompt) = (Rig::new(Setup { drafter: Some(drafter), ..Setup::default() }), text(0, 500));
    let mut drafter_rows = || {
        assert!(rig.run(request(&prompt, 60)).summary().accepted_tokens > 10);
        rig.take_steps()[1].iter().sum::<usize>()
    };
    assert!(drafter_rows() > 500 && drafter_rows() < 200);
}

#[test]
fn with_the_cache_off_an_idle_engine_holds_nothing() {
    let mut rig = Rig::new(Setup { keeps_prefixes: false, ..Setup::default() });
    assert_eq!([(); 2].map(|()| reused(&mut rig, &text(0, 200))), [0, 0]);
    assert_eq!(rig.record.lock().unwrap().kv_bytes(), 0);
}
