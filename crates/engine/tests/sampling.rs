//! The sampler's cuts, penalties and randomness.

use shohin_backend::Candidate;
use shohin_engine::{Overrides, Sampler, Sampling, Token, log_sum_exp};
use shohin_testkit::Random;

const PROBABILITIES: [f32; 6] = [0.05, 0.4, 0.02, 0.3, 0.08, 0.15];
const DRAWS: usize = 20_000;

fn settings(change: impl FnOnce(&mut Sampling)) -> Sampling {
    let mut sampling = Sampling::default();
    let plain = Overrides {
        temperature: Some(1.0),
        top_k: Some(0),
        top_p: Some(1.0),
        min_p: Some(0.0),
        seed: Some(1),
        ..Default::default()
    };
    plain.apply(&mut sampling);
    change(&mut sampling);
    sampling
}

/// Draws at many positions.
#[track_caller]
fn assert_draws(sampling: Sampling, weights: [f32; 6]) {
    let (mut sampler, history) = (Sampler::new(sampling), vec![0; DRAWS]);
    assert_counts(|position| sampler.sample(&PROBABILITIES.map(f32::ln), &history[..position]), weights);
}

/// Holds the counts of many draws to `weights`, by a chi-squared test.
#[track_caller]
fn assert_counts(draw: impl FnMut(usize) -> Token, weights: [f32; 6]) {
    let mut counts = [0.0; 6];
    (0..DRAWS).map(draw).for_each(|token| counts[token as usize] += 1.0);
    let expected = weights.map(|weight| DRAWS as f32 * weight / weights.iter().sum::<f32>());
    let chi_squared: f32 =
        counts.iter().zip(expected).map(|(count, due)| (count - due).powi(2) / due.max(1e-6)).sum();
    // Five degrees of freedom pass this once in a thousand.
    assert!(chi_squared < 20.5, "{counts:?} against {expected:?}");
}

#[test]
fn draws_follow_the_softmax_at_the_temperature() {
    assert_draws(settings(|_| {}), PROBABILITIES);
    assert_draws(settings(|s| s.temperature = 0.5), PROBABILITIES.map(|p| p * p));
}

#[test]
fn one_position_under_many_seeds_follows_the_penalised_softmax() {
    let draw = |seed: usize| {
        let sampling = settings(|s| (s.seed, s.presence_penalty) = (Some(seed as u64), 4f32.ln()));
        Sampler::new(sampling).sample(&PROBABILITIES.map(f32::ln), &[1, 4])
    };
    assert_counts(draw, [0.05, 0.1, 0.02, 0.3, 0.02, 0.15]);
}

#[test]
fn a_draw_says_nothing_of_the_next() {
    let (mut sampler, history) = (Sampler::new(settings(|_| {})), vec![0; 2 * DRAWS]);
    let pair = |index: usize| {
        3 * sampler.sample(&[0.0; 2], &history[..2 * index])
            + sampler.sample(&[0.0; 3], &history[..2 * index + 1])
    };
    assert_counts(pair, [1.0; 6]);
}

#[test]
fn each_cut_keeps_the_right_tokens() {
    assert_draws(settings(|s| s.top_k = 2), [0.0, 0.4, 0.0, 0.3, 0.0, 0.0]);
    assert_draws(settings(|s| s.top_p = 0.8), [0.0, 0.4, 0.0, 0.3, 0.0, 0.15]);
    assert_draws(settings(|s| s.min_p = 0.15), [0.0, 0.4, 0.0, 0.3, 0.08, 0.15]);
    assert_draws(settings(|s| s.top_p = 0.0), [0.0, 1.0, 0.0, 0.0, 0.0, 0.0]);
}

#[test]
fn top_p_sees_what_top_k_left_but_neither_min_p_nor_the_temperature() {
    assert_draws(settings(|s| (s.top_k, s.top_p) = (3, 0.8)), [0.0, 0.4, 0.0, 0.3, 0.0, 0.0]);
    assert_draws(settings(|s| (s.top_p, s.min_p) = (0.8, 0.3)), [0.0, 0.4, 0.0, 0.3, 0.0, 0.15]);
    assert_draws(settings(|s| (s.top_p, s.temperature) = (0.8, 0.5)), [0.0, 0.16, 0.0, 0.09, 0.0, 0.0225]);
}

#[test]
fn a_bias_raises_or_bans_a_token() {
    let biases = vec![(1, f32::NEG_INFINITY), (2, 10f32.ln())];
    assert_draws(settings(|s| s.logit_bias = biases), [0.05, 0.0, 0.2, 0.3, 0.08, 0.15]);
}

fn greedy(change: impl FnOnce(&mut Sampling), logits: &[f32], history: &[Token]) -> Token {
    let mut sampling = settings(change);
    sampling.temperature = 0.0;
    Sampler::new(sampling).sample(logits, history)
}

#[test]
fn ties_go_to_the_lowest_id() {
    assert_eq!(greedy(|_| {}, &[-1.0, -0.0, 0.0, 0.0], &[]), 1);
}

#[test]
fn penalties_count_the_tokens_in_the_window() {
    assert_eq!(greedy(|s| s.repeat_penalty = 1.6, &[3.0, 2.0], &[0, 0]), 1);
    assert_eq!(greedy(|s| s.repeat_penalty = 1.4, &[3.0, 2.0], &[0, 0]), 0);
    assert_eq!(greedy(|s| s.repeat_penalty = 1.6, &[-2.0, -3.0], &[0]), 1);
    assert_eq!(greedy(|s| s.presence_penalty = 0.6, &[3.0, 2.0], &[0, 0]), 0);
    assert_eq!(greedy(|s| s.presence_penalty = 1.1, &[3.0, 2.0], &[0, 0]), 1);
    assert_eq!(greedy(|s| s.frequency_penalty = 0.6, &[3.0, 2.0], &[0, 0]), 1);
    assert_eq!(
        greedy(|s| (s.presence_penalty, s.penalty_window) = (5.0, 2), &[3.0, 2.0, 0.0], &[0, 2, 2]),
        0
    );
}

#[test]
fn a_draw_depends_on_the_seed_and_position_and_not_on_earlier_draws() {
    let draws = |seed, positions: Vec<usize>| {
        let mut sampler = Sampler::new(settings(|s| s.seed = seed));
        positions
            .into_iter()
            .map(|position| sampler.sample(&[0.0; 1000], &vec![0; position]))
            .collect::<Vec<_>>()
    };
    let forwards = draws(Some(7), vec![0, 1, 2, 3]);
    assert_eq!(draws(Some(7), vec![3, 3, 1]), [forwards[3], forwards[3], forwards[1]]);
    assert_ne!(draws(Some(8), vec![0, 1, 2, 3]), forwards);
    assert_ne!(draws(None, vec![0, 1, 2, 3]), draws(None, vec![0, 1, 2, 3]));
}

#[test]
fn the_best_logits_give_the_same_token_or_none() {
    let (mut random, mut answered) = (Random::new(0), 0);
    for seed in 0..2000 {
        let logits = Vec::from_iter((0..200).map(|_| random.between(-3.0, 3.0)));
        let mut best = Vec::from_iter(Candidate::all(&logits));
        best.sort_unstable();
        best.truncate(24);
        let history = random.tokens(60, 200);
        let mut sampler = Sampler::new(settings(|s| {
            (s.seed, s.temperature) = (Some(seed), [0.0, 1.5][random.below(2)]);
            s.top_k = [0, 5, 20, 30][random.below(4)];
            s.repeat_penalty = [1.0, 1.0, 1.5, 0.5][random.below(4)];
            s.presence_penalty = [0.0, 0.0, 2.0, -2.0][random.below(4)];
            s.logit_bias = vec![(random.below(200) as Token, [0.0, -9.0, 9.0][random.below(3)])];
        }));
        if let Some(token) = sampler.sample_from_best(&best, &history) {
            assert_eq!(token, sampler.sample(&logits, &history), "seed {seed}");
            answered += 1;
        }
    }
    assert!((300..1000).contains(&answered), "{answered}");
}

#[test]
fn the_normaliser_of_log_probabilities_is_that_of_the_formula() {
    let mut random = Random::new(0);
    for (len, spread) in [(1, 1.0), (15, 3.0), (267, 0.1), (5000, 10.0), (5000, 200.0)] {
        let mut logits = Vec::from_iter((0..len).map(|_| random.between(-spread, spread)));
        logits.insert(0, f32::NEG_INFINITY);
        let expected = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        assert!((log_sum_exp(&logits) - expected).abs() < 1e-6, "{len} logits within {spread}");
    }
}
