//! What one scope can learn of another, and what a request that wants no cache leaves.

use std::path::Path;

use shohin_engine::{CacheFolder, Request, Scope, Token};
use shohin_testkit::TinyModel;

use crate::harness::{Harness, Setup, key, request, text};

fn setups(folder: &Path) -> [impl Fn() -> Setup; 2] {
    [TinyModel::narrow(), TinyModel::narrow().hybrid()].map(|tiny| {
        move || Setup { target: tiny.gguf(), disk: Some((folder.to_owned(), u64::MAX)), ..Setup::default() }
    })
}

/// The tokens reused, and where the prompt was reported to diverge from a known one.
fn hit(harness: &mut Harness, scope: Scope, prompt: &[Token]) -> (usize, Option<usize>) {
    let reply = harness.submit(Request { scope, ..request(prompt, 1) }).unwrap();
    while !reply.is_over() {
        harness.scheduler.step();
    }
    (reply.summary().reused_tokens, reply.summary().diverged_at)
}

#[test]
fn scopes_share_no_running_cached_or_saved_kv() {
    let folder = tempfile::tempdir().unwrap();
    let secret = text(0, 300);
    let guess = [&secret[..200], &[256]].concat();
    for setup in setups(folder.path()) {
        let mut harness = Harness::new(setup());
        let running = harness.submit(Request { scope: key(0), ..request(&secret, 1000) }).unwrap();
        while running.tokens().is_empty() {
            harness.scheduler.step();
        }
        assert_eq!(hit(&mut harness, key(1), &guess), (0, None));
        drop(running);
        harness.scheduler.step();
        assert_eq!(hit(&mut harness, key(2), &guess), (0, None));
        assert_eq!(hit(&mut harness, Scope::new(0, Some("key 0"), Some("salt")), &secret), (0, None));
        assert_eq!(hit(&mut harness, key(0), &secret).0, 299);
        drop(harness);

        let mut restarted = Harness::new(setup());
        assert_eq!([key(3), Scope::default()].map(|scope| hit(&mut restarted, scope, &secret).0), [0, 0]);
        // A key keeps its files when the list of keys changes.
        assert_eq!(hit(&mut restarted, Scope::new(7, Some("key 0"), None), &secret).0, 299);
    }
}

#[test]
fn uncached_request_leaves_nothing_even_after_preemption() {
    let folder = tempfile::tempdir().unwrap();
    for setup in setups(folder.path()) {
        let mut harness = Harness::new(Setup { pages: 3, states: 2, ..setup() });
        let private = |seed| Request { uses_cache: false, ..request(&text(seed, 120), 200) };
        let replies = harness.run_all([private(0), private(1)]);
        assert!(harness.take_steps()[0].iter().sum::<usize>() > 2 * 319, "neither was set aside");
        assert!(replies.iter().all(|reply| reply.tokens().len() == 200));
        assert_eq!(harness.record.lock().unwrap().kv_bytes(), 0);
        drop(harness);
        assert!(CacheFolder::at(folder.path()).usage().unwrap().is_empty());
    }
}

#[test]
fn lookup_history_excludes_other_scopes_and_uncached_requests() {
    let accepted = |first: Request, scope| {
        let mut harness = Harness::new(Setup { lookup: true, lookup_history: 1000, ..Setup::default() });
        harness.run(first);
        harness.run(Request { scope, ..request(&text(0, 10), 100) }).summary().accepted_tokens
    };
    let first = Request { scope: key(0), ..request(&text(0, 10), 100) };
    assert!(accepted(first.clone(), key(0)) > 50);
    assert!(accepted(first.clone(), key(1)) < 10);
    assert!(accepted(Request { uses_cache: false, ..first }, key(0)) < 10);
}

#[test]
fn owner_that_floods_the_cache_evicts_only_its_own_entries() {
    let mut harness = Harness::new(Setup { pages: 12, ..Setup::default() });
    let chat = text(0, 400);
    hit(&mut harness, key(0), &chat);
    (1..20).for_each(|seed| _ = hit(&mut harness, key(1), &text(seed, 500)));
    assert_eq!(hit(&mut harness, key(0), &chat).0, 399);
}
