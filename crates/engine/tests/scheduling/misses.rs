//! How a request that reads much of its prompt is told why.

use shohin_engine::{MissReason, Output, Request, Scope, Token};

use crate::harness::{Harness, Setup, key, request, text};
use crate::snapshots::{ask, hybrid, turn};

fn miss_of(harness: &mut Harness, request: Request) -> Option<(MissReason, usize)> {
    harness.run(request).summary().cache_miss.map(|miss| (miss.reason, miss.tokens))
}

fn miss(harness: &mut Harness, prompt: &[Token]) -> Option<(MissReason, usize)> {
    miss_of(harness, request(prompt, 1))
}

#[test]
fn new_prompt_is_a_miss_only_above_256_tokens() {
    for setup in [Setup::default(), hybrid()] {
        let mut harness = Harness::new(setup);
        assert_eq!(miss(&mut harness, &text(0, 256)), None);
        assert_eq!(miss(&mut harness, &text(1, 257)), Some((MissReason::NewPrompt, 257)));
        assert_eq!(miss(&mut harness, &text(1, 257)), None);
    }
}

#[test]
fn follow_up_with_new_text_is_no_miss() {
    for setup in [Setup::default(), hybrid()] {
        let mut harness = Harness::new(setup);
        let mut history = turn("user", &text(0, 20));
        for round in 1..4 {
            // The reply is long, and does not come back, as when its reasoning is stripped.
            assert_eq!(miss_of(&mut harness, request(&ask(&history), 300)), None);
            history.extend([turn("assistant", &[1]), turn("user", &text(round, 400))].concat());
        }
        assert_eq!(miss(&mut harness, &text(9, 100)), None);
        assert_eq!(miss(&mut harness, &[text(9, 100), text(10, 400)].concat()), None);
    }
}

#[test]
fn early_change_misses_the_text_that_is_repeated_after_it() {
    let mut harness = Harness::new(Setup::default());
    let prompt = text(0, 900);
    miss(&mut harness, &prompt);
    let changed = [&prompt[..100], &[260; 7], &prompt[100..], &text(1, 500)].concat();
    assert_eq!(miss(&mut harness, &changed), Some((MissReason::Diverged { at: 100 }, 800)));
}

#[test]
fn hybrid_that_matches_between_snapshots_says_so() {
    let mut harness = Harness::new(hybrid());
    let prompt = text(0, 1600);
    miss(&mut harness, &prompt);
    let branch = [&prompt[..1500], &[260; 50]].concat();
    assert_eq!(miss(&mut harness, &branch), Some((MissReason::NoSnapshot { matched: 1500 }, 1500 - 1024)));
}

#[test]
fn eviction_is_reported_only_to_the_scope_that_suffered_it() {
    let salted = Scope::new(0, Some("key 0"), Some("salt"));
    for (scope, expected) in
        [(key(0), MissReason::Evicted), (key(1), MissReason::NewPrompt), (salted, MissReason::NewPrompt)]
    {
        for setup in [Setup::default(), hybrid()] {
            let mut harness = Harness::new(Setup { pages: 8, states: 2, ..setup });
            let chat = text(0, 600);
            for prompt in [&chat, &text(1, 1000), &text(2, 1000)] {
                harness.run(Request { scope: key(0), ..request(prompt, 1) });
            }
            let follow_up = Request { scope, ..request(&[&chat[..], &[260; 100]].concat(), 1) };
            let tokens = if scope == key(0) { 600 } else { 700 };
            assert_eq!(miss_of(&mut harness, follow_up), Some((expected, tokens)));
        }
    }
}

#[test]
fn prefix_that_comes_back_from_disk_is_no_miss() {
    let folder = tempfile::tempdir().unwrap();
    let setup = || Setup { pages: 8, disk: Some((folder.path().to_owned(), u64::MAX)), ..Setup::default() };
    let mut harness = Harness::new(setup());
    miss(&mut harness, &text(0, 600));
    miss(&mut harness, &text(1, 1000));
    assert_eq!(miss(&mut harness, &text(0, 600)), None);
    drop(harness);
    assert_eq!(miss(&mut Harness::new(setup()), &text(1, 1000)), None);
}

#[test]
fn request_that_bypasses_the_cache_says_why() {
    let prompt = text(0, 300);
    let mut harness = Harness::new(Setup { prefix_caching: false, ..Setup::default() });
    assert_eq!(miss(&mut harness, &prompt), Some((MissReason::Disabled, 300)));

    let mut harness = Harness::new(Setup::default());
    let opted_out = Request { uses_cache: false, ..request(&prompt, 1) };
    assert_eq!(miss_of(&mut harness, opted_out), Some((MissReason::OptedOut, 300)));
    let scored = Request::new(prompt, Output { prompt_scores: Some(0), ..Output::default() });
    assert_eq!(miss_of(&mut harness, scored), Some((MissReason::PromptOutputs, 300)));
}

#[test]
fn preempted_request_counts_what_it_reads_again() {
    let mut harness = Harness::new(Setup { pages: 8, ..Setup::default() });
    let replies = harness.run_all([0, 1].map(|seed| request(&text(seed, 10), 1000)));
    let misses: Vec<_> = replies.iter().filter_map(|reply| reply.summary().cache_miss).collect();
    let rows: usize = harness.take_steps()[0].iter().sum();
    assert_eq!(misses.len(), 1);
    assert_eq!((misses[0].reason, misses[0].tokens), (MissReason::Preempted, rows - 2 * 1009));
}
