//! What the prefix cache keeps.

use shohin_engine::{Request, Token};
use shohin_testkit::TinyModel;

use crate::harness::{Drafter, Harness, Setup, request, roofline, text};

fn reused(harness: &mut Harness, prompt: &[Token]) -> usize {
    harness.run(request(prompt, 1)).summary().reused_tokens
}

#[test]
fn a_prompt_is_matched_to_the_token_against_prompts_and_replies() {
    let mut harness = Harness::new(Setup::default());
    let prompt = text(0, 300);
    let chat = [prompt.clone(), harness.run(request(&prompt, 20)).tokens(), text(1, 10)].concat();
    for len in [1, 127, 128, 129, 255, 256, 257, 310] {
        assert_eq!(reused(&mut harness, &[&chat[..len], &[260, 260]].concat()), len);
    }
    // The last token of a reply was never run, and that of a prompt must be.
    assert_eq!([reused(&mut harness, &chat), reused(&mut harness, &chat)], [319, 329]);
    assert_eq!(harness.run(Request { uses_cache: false, ..request(&chat, 1) }).summary().read_tokens, 330);
}

#[test]
fn concurrent_prompts_compute_and_store_a_common_prefix_once() {
    let mut harness = Harness::new(Setup { pages: 16, ..Setup::default() });
    let system = text(0, 1030);
    let replies = harness.run_all((0..8).map(|user| request(&[system.clone(), vec![user; 10]].concat(), 30)));
    assert_eq!(replies.iter().map(|reply| reply.summary().read_tokens).sum::<usize>(), 1030 + 8 * 10);
    // Each alone would take nine of the sixteen pages.
    assert!(harness.take_steps()[0].iter().filter(|&&rows| rows == 8).count() > 15);
}

#[test]
fn short_requests_do_not_evict_a_long_chat() {
    for (system, pages) in [(Vec::new(), 10), (text(99, 520), 14)] {
        let mut harness = Harness::new(Setup { pages, ..Setup::default() });
        let chat = text(0, 1000);
        harness.run(request(&[&system[..], &[0]].concat(), 1));
        harness.run(request(&chat, 1));
        for side in 1..40 {
            harness.run(request(&[system.clone(), text(side, 40)].concat(), 20));
        }
        assert_eq!(reused(&mut harness, &chat), 999);
    }
}

/// Each entry has one page of its own, of 64 KiB, and a list of tokens that is an eighth of that.
#[test]
fn cache_keys_count_towards_the_budget() {
    let mut harness = Harness::new(Setup { pages: 100, ..Setup::default() });
    let system = text(0, 1920);
    (0..120).for_each(|user| _ = reused(&mut harness, &[&system[..], &[user; 10]].concat()));
    let entries = harness.record.lock().unwrap().kv_bytes() / harness.page_bytes - 15;
    let lists = entries * 1930 * size_of::<Token>();
    assert!(entries > 60 && (15 + entries - 1) * harness.page_bytes + lists <= harness.kv_limit, "{entries}");
}

#[test]
fn a_drafter_that_cannot_fit_leaves_the_cache_alone() {
    let drafter = Some(Drafter { file: TinyModel::narrow().gguf(), cost: roofline(0.02, 16), size: 0.02 });
    let mut harness = Harness::new(Setup { drafter, pages: 10, ..Setup::default() });
    let chat = text(0, 200);
    harness.run(request(&chat, 1));
    harness.run(request(&text(1, 800), 50));
    assert!(harness.take_steps()[1].is_empty() && reused(&mut harness, &chat) == 199);
}

#[test]
fn new_chat_evicts_the_end_of_the_oldest() {
    let mut harness = Harness::new(Setup { pages: 20, ..Setup::default() });
    let chats = [0, 1, 2].map(|seed| text(seed, 1000));
    chats.iter().for_each(|chat| _ = harness.run(request(chat, 1)));
    assert_eq!(
        [2, 1, 0].map(|index| reused(&mut harness, &[&chats[index][..], &[0]].concat())),
        [1000, 1000, 512]
    );
}

#[test]
fn a_cancelled_prompt_keeps_what_was_read() {
    let mut harness = Harness::new(Setup { step_rows: 100, ..Setup::default() });
    let prompt = text(0, 1000);
    let reply = harness.submit(request(&prompt, 1)).unwrap();
    assert!(harness.scheduler.step() && harness.scheduler.step() && harness.scheduler.step());
    drop(reply);
    assert_eq!(reused(&mut harness, &prompt), 300);
}

#[test]
fn the_drafter_does_not_read_a_cached_prompt_again() {
    let drafter = Drafter { file: TinyModel::narrow().gguf(), cost: roofline(0.05, 16), size: 0.05 };
    let mut harness = Harness::new(Setup { drafter: Some(drafter), ..Setup::default() });
    let prompt = text(0, 500);
    let mut drafter_rows = || {
        assert!(harness.run(request(&prompt, 60)).summary().accepted_tokens > 10);
        harness.take_steps()[1].iter().sum::<usize>()
    };
    assert!(drafter_rows() > 500 && drafter_rows() < 200);
}

#[test]
fn with_the_cache_off_an_idle_engine_holds_nothing() {
    let mut harness = Harness::new(Setup { prefix_caching: false, ..Setup::default() });
    assert_eq!([(); 2].map(|()| reused(&mut harness, &text(0, 200))), [0, 0]);
    assert_eq!(harness.record.lock().unwrap().kv_bytes(), 0);
}
