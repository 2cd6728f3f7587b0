//! How much is drafted. The clock is the rig's, so these are tests of decisions and not of speed.

use shohin_engine::{DraftLimits, Request};
use shohin_testkit::{Family, GgufFile, TinyModel};

use crate::rig::{Drafter, Rig, Setup, request, roofline, text};

const TOKENS: usize = 400;

/// A drafter whose step takes `size` of the target's, on a machine where `free_rows` cost what one does.
fn rig(file: GgufFile, size: f64, free_rows: usize) -> Rig {
    let drafter = Some(Drafter { file, cost: roofline(size, free_rows), size });
    Rig::new(Setup { cost: roofline(1.0, free_rows), drafter, ..Setup::default() })
}

fn always_wrong() -> GgufFile {
    TinyModel { seed: 5, ..TinyModel::narrow() }.gguf()
}

/// Only frequent tokens are chosen, which leaves the pruned head nothing to miss.
fn usual(seed: u64) -> Request {
    let mut request = request(&text(seed, 50), TOKENS);
    request.sampling.logit_bias =
        (80..TinyModel::VOCABULARY as u32).map(|rare| (rare, f32::NEG_INFINITY)).collect();
    request
}

fn greedy(seed: u64) -> Request {
    let mut request = request(&text(seed, 50), TOKENS);
    request.sampling.temperature = 0.0;
    request
}

/// A plain step takes a second.
fn speedup(rig: &mut Rig, request: Request) -> f64 {
    rig.run(request).summary().generation_rate()
}

#[test]
fn a_perfect_drafter_comes_near_the_best_depth_also_under_sampling_and_penalties() {
    // Three drafts a round give 4 tokens in 1.3 s, and deeper ones at most 1 in 0.35 s.
    let mut request = usual(0);
    (request.sampling.temperature, request.sampling.presence_penalty) = (1.5, 1.5);
    let speedup = speedup(&mut rig(TinyModel::narrow().gguf(), 0.1, 4), request);
    assert!(speedup > 2.8, "{speedup}");
}

#[test]
fn the_whole_head_is_used_for_text_that_the_pruned_one_misses() {
    let mut request = request(&[1], 100);
    request.sampling.temperature = 5.0;
    let summary = rig(TinyModel::narrow().gguf(), 0.1, 4).run(request).summary();
    assert!(summary.accepted_tokens > 60, "{summary}");
}

#[test]
fn a_drafter_that_is_always_wrong_or_as_slow_as_the_model_costs_next_to_nothing() {
    for free_rows in [1, 2, 4, 16] {
        for size in [0.02, 0.1, 0.3] {
            let speedup = speedup(&mut rig(always_wrong(), size, free_rows), greedy(0));
            assert!(speedup > 0.95, "{speedup} with {free_rows} free rows and a drafter of {size}");
        }
        let mut slow = rig(TinyModel::narrow().gguf(), 1.0, free_rows);
        assert!(speedup(&mut slow, usual(0)) > 0.999 && slow.take_steps()[1].is_empty());
    }
}

#[test]
fn a_drafter_that_is_slower_than_its_size_suggests_is_found_out() {
    let drafter = Some(Drafter { file: TinyModel::narrow().gguf(), cost: roofline(1.0, 16), size: 0.1 });
    let speedup = speedup(&mut Rig::new(Setup { drafter, ..Setup::default() }), usual(0));
    assert!(speedup > 0.95, "{speedup}");
}

#[test]
fn a_drafter_that_was_given_up_on_is_taken_up_again_when_it_becomes_right() {
    let mut rig = rig(always_wrong(), 0.1, 4);
    assert!(rig.run(greedy(0)).summary().drafted_tokens < TOKENS / 4);
    // A bias this strong decides the token for both models.
    let mut easy = greedy(1);
    easy.sampling.logit_bias = vec![(7, 100.0)];
    let speedup = speedup(&mut rig, easy);
    assert!(speedup > 1.8, "{speedup}");
}

#[test]
fn lookup_alone_speeds_up_a_repetitive_answer_and_hardly_slows_another() {
    for (free_rows, least) in [(2, 1.8), (4, 3.5)] {
        let mut rig = Rig::new(Setup { lookup: true, cost: roofline(1.0, free_rows), ..Setup::default() });
        let (mut varied, mut repetitive) = (usual(0), greedy(1));
        varied.sampling.temperature = 5.0;
        repetitive.sampling.logit_bias = vec![(7, 100.0)];
        let speedups = [varied, repetitive].map(|request| speedup(&mut rig, request));
        assert!(speedups[0] > 0.98 && speedups[1] > least, "{speedups:?}");
    }
}

#[test]
fn a_history_speeds_up_an_answer_that_was_given_before_and_does_not_change_it() {
    let speedups = [0, 1000].map(|lookup_history| {
        let mut rig = Rig::new(Setup { lookup: true, lookup_history, ..Setup::default() });
        let [first, second] = [(); 2].map(|()| {
            let mut varied = usual(0);
            varied.sampling.temperature = 5.0;
            rig.run(varied)
        });
        assert_eq!(first.tokens(), second.tokens());
        second.summary().generation_rate()
    });
    assert!(speedups[0] < 1.2 && speedups[1] > 3.5, "{speedups:?}");
}

#[test]
fn drafts_give_way_as_the_batch_fills() {
    let drafted_share = |requests: u64| {
        let (target, file) = TinyModel::narrow().gguf_and_drafter();
        let drafter = Some(Drafter { file, cost: roofline(0.05, 8), size: 0.05 });
        let replies =
            Rig::new(Setup { target, drafter, ..Setup::default() }).run_all((0..requests).map(usual));
        replies.iter().map(|reply| reply.summary().drafted_tokens).sum::<usize>() as f64
            / (requests as f64 * TOKENS as f64)
    };
    let [alone, paired, crowded] = [1, 2, 8].map(drafted_share);
    assert!(alone > paired && paired > 0.3 && crowded < 0.05, "{alone} {paired} {crowded}");
}

#[test]
fn the_limits_are_kept() {
    let drafted_rows = |change: fn(&mut DraftLimits)| {
        let (mut rig, mut request) = (rig(TinyModel::narrow().gguf(), 0.02, 4), usual(0));
        change(&mut request.drafts);
        rig.run(request);
        rig.take_steps()[0][1..].iter().map(|rows| rows - 1).filter(|&rows| rows > 0).collect::<Vec<_>>()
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
    let (mut rig, mut request) =
        (Rig::new(Setup { target, attached, cost: roofline(1.0, free_rows), ..Setup::default() }), greedy(0));
    request.sampling.logit_bias = vec![(7, bias)];
    (speedup(&mut rig, request), rig.take_steps()[1].clone())
}

#[test]
fn attached_drafters_are_used_as_far_as_they_pay() {
    let tiny = TinyModel { mtp: true, ..TinyModel::narrow().hybrid() };
    let [dflash, dspark] = [Family::Dflash, Family::Dspark].map(|family| tiny.dflash(family));
    for (file, least) in [(tiny.mtp_block(), 2.4), (dflash.clone(), 3.0), (dspark, 3.0)] {
        let speedups = [100.0, 0.0].map(|bias| attached_speedup(file.clone(), 4, bias).0);
        assert!(speedups[0] > least && speedups[1] > 0.95, "{speedups:?}");
    }
    // A block is one pass for a round, and no wider than the rows that are worth checking.
    let (wide, narrow) =
        (attached_speedup(dflash.clone(), 16, 100.0).1, attached_speedup(dflash, 3, 100.0).1);
    assert!(wide.len() < TOKENS / 4 && wide[wide.len() / 2] == Family::BLOCK, "{wide:?}");
    assert!(narrow[narrow.len() / 2] < Family::BLOCK, "{narrow:?}");
}
