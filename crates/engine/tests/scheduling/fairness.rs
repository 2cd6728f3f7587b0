//! No request or owner can take all the queue slots, or delay the others.

use std::time::Duration;

use shohin_engine::{Error, Request};
use shohin_text::{Format, Rules, Section};

use crate::harness::{Harness, Reply, Setup, changed, key, request, text};

fn with_grammar(harness: &Harness, grammar: &str, tokens: usize) -> Request {
    let format = Some((Format::Gbnf(grammar.to_owned()), "grammar"));
    let rules = Rules { start: Section::Content, reasoning_budget: None, format, calls: None };
    changed(request(&[1], tokens), |generation| {
        generation.guide = Some(harness.handle.vocabulary().guide(rules).unwrap())
    })
}

#[test]
fn choices_share_one_queue_slot_and_yield_to_other_requests() {
    for uses_cache in [true, false] {
        let choice = |choice| Request {
            uses_cache,
            ..changed(request(&text(0, 20), 60), |generation| generation.choice = choice)
        };
        let mut harness = Harness::new(Setup { parallel: 4, queue: 0, ..Setup::default() });
        let slot = harness.handle.reserve_slot(0).unwrap();
        let many: Vec<_> =
            (0..12).map(|index| harness.submit_in(slot.clone(), choice(index)).unwrap()).collect();
        (0..10).for_each(|_| _ = harness.scheduler.step());
        assert_eq!(many.iter().filter(|reply| !reply.tokens().is_empty()).count(), 4);

        let later = [1, 2, 3].map(|seed| harness.submit(request(&text(seed, 5), 2)).unwrap());
        (0..5).for_each(|_| _ = harness.scheduler.step());
        assert!(later.iter().all(Reply::is_over) && !many.iter().any(Reply::is_over));

        while harness.scheduler.step() {}
        for (index, reply) in many.iter().enumerate() {
            assert_eq!(reply.tokens(), harness.run(choice(index)).tokens());
        }
    }
}

#[test]
fn full_queue_still_admits_another_owner() {
    let mut harness = Harness::new(Setup { parallel: 2, queue: 3, ..Setup::default() });
    let of = |owner, tokens| Request { scope: key(owner), ..request(&[1], tokens) };
    let flood = [(); 5].map(|()| harness.submit(of(0, 100)).unwrap());
    (0..3).for_each(|_| _ = harness.scheduler.step());
    let other = harness.submit(of(1, 2)).unwrap();
    assert!([0, 1].iter().all(|&owner| matches!(harness.submit(of(owner, 1)), Err(Error::Busy(_)))));
    (0..2).for_each(|_| _ = harness.scheduler.step());
    assert!(other.is_over() && !flood.iter().any(Reply::is_over));
}

/// Each token of this grammar takes longer than the one before, and all of them would take minutes.
#[test]
fn a_slow_grammar_holds_up_only_its_own_request() {
    let mut harness = Harness::new(Setup::default());
    harness.scheduler.use_guide_threads(Duration::from_millis(10));
    let slow = harness.submit(with_grammar(&harness, r#"root ::= root root | "a""#, 1500)).unwrap();
    let stream = harness.submit(request(&[2], 1500)).unwrap();
    let mut steps = 0;
    while !stream.is_over() {
        harness.scheduler.step();
        steps += 1;
    }
    assert!(steps <= 1501 && (1..1000).contains(&slow.tokens().len()), "{steps}, {}", slow.tokens().len());
    slow.ticket.cancel();
    assert!(!harness.scheduler.step());
}

#[test]
fn a_grammar_that_forces_text_without_end_stops_at_the_token_limit() {
    let mut harness = Harness::new(Setup::default());
    for grammar in ["root ::= \"a\"* t\nt ::= \"a\" | \"a\" t", r#"root ::= "a" root"#] {
        let request = with_grammar(&harness, grammar, 8);
        assert_eq!(harness.run(request).tokens(), [97; 8]);
    }
}
