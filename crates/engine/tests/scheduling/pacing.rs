//! How much is drafted. The clock is fake, so these test decisions and not speed.

use shohin_engine::{DraftLimits, Request};
use shohin_testkit::{Family, GgufFile, TinyModel};

use crate::harness::{Drafter, Harness, Setup, generation, request, roofline, text};

const TOKENS: usize = 400;

/// A drafter whose step takes `size` of the target's, on a machine where `free_rows` cost what one does.
fn harness(file: GgufFile, size: f64, free_rows: usize) -> Harness {
    let drafter = Some(Drafter { file, cost: roofline(size, free_rows), size });
    Harness::new(Setup { cost: roofline(1.0, free_rows), drafter, ..Setup::default() })
}

fn always_wrong() -> GgufFile {
    TinyModel { seed: 5, ..TinyModel::narrow() }.gguf()
}

/// Only frequent tokens are chosen, which leaves the pruned head nothing to miss.
fn usual(seed: u64) -> Request {
    let mut request = request(&text(seed, 50), TOKENS);
    generation(&mut request).sampling.logit_bias =
        (80..TinyModel::VOCABULARY as u32).map(|rare| (rare, f32::NEG_INFINITY)).collect();
    request
}

fn greedy(seed: u64) -> Request {
    let mut request = request(&text(seed, 50), TOKENS);
    generation(&mut request).sampling.temperature = 0.0;
    request
}

/// A plain step takes a second.
fn speedup(harness: &mut Harness, request: Request) -> f64 {
    harness.run(request).summary().generation_rate()
}

#[test]
fn a_perfect_drafter_comes_near_the_best_depth_also_under_sampling_and_penalties() {
    // Three drafts a round give 4 tokens in 1.3 s, and deeper ones at most 1 in 0.35 s.
    let mut request = usual(0);
    generation(&mut request).sampling.temperature = 1.5;
    generation(&mut request).sampling.presence_penalty = 1.5;
    let speedup = speedup(&mut harness(TinyModel::narrow().gguf(), 0.1, 4), request);
    assert!(speedup > 2.8, "{speedup}");
}

#[test]
fn the_whole_head_is_used_for_text_that_the_pruned_one_misses() {
    let mut request = request(&[1], 100);
    generation(&mut request).sampling.temperature = 5.0;
    let summary = harness(TinyModel::narrow().gguf(), 0.1, 4).run(request).summary();
    assert!(summary.accepted_tokens > 60, "{summary}");
}

#[test]
fn a_drafter_that_is_always_wrong_or_as_slow_as_the_model_costs_next_to_nothing() {
    for free_rows in [1, 2, 4, 16] {
        for size in [0.02, 0.1, 0.3] {
            let speedup = speedup(&mut harness(always_wrong(), size, free_rows), greedy(0));
            assert!(speedup > 0.95, "{speedup} with {free_rows} free rows and a drafter of {size}");
        }
        let mut slow = harness(TinyModel::narrow().gguf(), 1.0, free_rows);
        assert!(speedup(&mut slow, usual(0)) > 0.999 && slow.take_steps()[1].is_empty());
    }
}

#[test]
fn unexpectedly_slow_drafter_stops_being_used() {
    let drafter = Some(Drafter { file: TinyModel::narrow().gguf(), cost: roofline(1.0, 16), size: 0.1 });
    let speedup = speedup(&mut Harness::new(Setup { drafter, ..Setup::default() }), usual(0));
    assert!(speedup > 0.95, "{speedup}");
}

#[test]
fn idle_drafter_is_used_again_once_it_is_right() {
    let mut harness = harness(always_wrong(), 0.1, 4);
    assert!(harness.run(greedy(0)).summary().drafted_tokens < TOKENS / 4);
    // A bias this strong decides the token for both models.
    let mut easy = greedy(1);
    generation(&mut easy).sampling.logit_bias = vec![(7, 100.0)];
    let speedup = speedup(&mut harness, easy);
    assert!(speedup > 1.8, "{speedup}");
}

#[test]
fn lookup_alone_speeds_up_a_repetitive_answer_and_hardly_slows_another() {
    for (free_rows, least) in [(2, 1.8), (4, 3.5)] {
        let mut harness =
            Harness::new(Setup { lookup: true, cost: roofline(1.0, free_rows), ..Setup::default() });
        let mut varied = usual(0);
        let mut repetitive = greedy(1);
        generation(&mut varied).sampling.temperature = 5.0;
        generation(&mut repetitive).sampling.logit_bias = vec![(7, 100.0)];
        let speedups = [varied, repetitive].map(|request| speedup(&mut harness, request));
        assert!(speedups[0] > 0.98 && speedups[1] > least, "{speedups:?}");
    }
}

#[test]
fn a_history_speeds_up_an_answer_that_was_given_before_and_does_not_change_it() {
    let speedups = [0, 1000].map(|lookup_history| {
        let mut harness = Harness::new(Setup { lookup: true, lookup_history, ..Setup::default() });
        let [first, second] = [(); 2].map(|()| {
            let mut varied = usual(0);
            generation(&mut varied).sampling.temperature = 5.0;
            harness.run(varied)
        });
        assert_eq!(first.tokens(), second.tokens());
        second.summary().generation_rate()
    });
    assert!(speedups[0] < 1.2 && speedups[1] > 3.5, "{speedups:?}");
}

#[test]
fn drafts_shrink_as_the_batch_fills() {
    let drafted_share = |requests: u64| {
        let (target, file) = TinyModel::narrow().gguf_and_drafter();
        let drafter = Some(Drafter { file, cost: roofline(0.05, 8), size: 0.05 });
        let replies =
            Harness::new(Setup { target, drafter, ..Setup::default() }).run_all((0..requests).map(usual));
        replies.iter().map(|reply| reply.summary().drafted_tokens).sum::<usize>() as f64
            / (requests as f64 * TOKENS as f64)
    };
    let [alone, paired, crowded] = [1, 2, 8].map(drafted_share);
    assert!(alone > paired && paired > 0.3 && crowded < 0.05, "{alone} {paired} {crowded}");
}

#[test]
fn drafts_respect_their_limits() {
    let drafted_rows = |change: fn(&mut DraftLimits)| {
        let mut harness = harness(TinyModel::narrow().gguf(), 0.02, 4);
        let mut request = usual(0);
        change(&mut generation(&mut request).drafts);
        harness.run(request);
        harness.take_steps()[0][1..].iter().map(|rows| rows - 1).filter(|&rows| rows > 0).collect::<Vec<_>>()
    };
    assert!(drafted_rows(|limits| limits.max_tokens = 0).is_empty());
    assert_eq!(drafted_rows(|limits| limits.max_tokens = 2).iter().max(), Some(&2));
    assert_eq!(drafted_rows(|limits| limits.min_tokens = 6).iter().min(), Some(&6));
    assert_eq!(drafted_rows(|limits| (limits.min_tokens, limits.max_tokens) = (6, 2)).iter().min(), Some(&2));
    let [all, sure] = [drafted_rows(|_| {}), drafted_rows(|limits| limits.min_confidence = 0.6)]
        .map(|rows| rows.iter().sum::<usize>());
    assert!(sure > 0 && sure < all / 2, "{sure} of {all}");
}

/// A drafter with random weights, which a strong bias makes always right.
fn attached_speedup(file: GgufFile, free_rows: usize, bias: f32) -> (f64, Vec<usize>) {
    let attached = Some(Drafter { file, cost: roofline(0.15, free_rows), size: 0.15 });
    let target = TinyModel::narrow().hybrid().gguf();
    let mut harness =
        Harness::new(Setup { target, attached, cost: roofline(1.0, free_rows), ..Setup::default() });
    let mut request = greedy(0);
    generation(&mut request).sampling.logit_bias = vec![(7, bias)];
    (speedup(&mut harness, request), harness.take_steps()[1].clone())
}

#[test]
fn attached_drafters_are_used_only_when_they_speed_up_decoding() {
    let tiny = TinyModel { mtp: true, ..TinyModel::narrow().hybrid() };
    let [dflash, dspark] = [Family::Dflash, Family::Dspark].map(|family| tiny.dflash(family));
    for (file, least) in [(tiny.mtp_block(), 2.4), (dflash.clone(), 3.0), (dspark, 3.0)] {
        let speedups = [100.0, 0.0].map(|bias| attached_speedup(file.clone(), 4, bias).0);
        assert!(speedups[0] > least && speedups[1] > 0.95, "{speedups:?}");
    }
    // A block is one pass for a round, and no wider than the rows that are worth checking.
    let wide = attached_speedup(dflash.clone(), 16, 100.0).1;
    let narrow = attached_speedup(dflash, 3, 100.0).1;
    assert!(wide.len() < TOKENS / 4 && wide[wide.len() / 2] == Family::BLOCK, "{wide:?}");
    assert!(narrow[narrow.len() / 2] < Family::BLOCK, "{narrow:?}");
}
