//! The sampler's cuts, penalties and randomness.

use std::sync::Arc;

use shohin_backend::Candidate;
use shohin_engine::{Overrides, Sampler, SamplerKind, Sampling, Token, Vocabulary, log_sum_exp};
use shohin_testkit::{Random, TinyModel};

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
    let mut sampler = Sampler::new(sampling);
    let history = vec![0; DRAWS];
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
fn consecutive_draws_are_independent() {
    let mut sampler = Sampler::new(settings(|_| {}));
    let history = vec![0; 2 * DRAWS];
    let pair = |index: usize| {
        3 * sampler.sample(&[0.0; 2], &history[..2 * index])
            + sampler.sample(&[0.0; 3], &history[..2 * index + 1])
    };
    assert_counts(pair, [1.0; 6]);
}

#[test]
fn top_k_top_p_and_min_p_keep_the_right_tokens() {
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
fn sampling_from_top_logits_matches_the_full_row_or_declines() {
    let mut random = Random::new(0);
    let mut answered = 0;
    for seed in 0..2000 {
        let logits = Vec::from_iter((0..200).map(|_| random.between(-3.0, 3.0)));
        let mut best = Vec::from_iter(Candidate::all(&logits));
        best.sort_unstable();
        best.truncate(24);
        let history = random.tokens(60, 200);
        let mut sampler = Sampler::new(settings(|s| {
            s.seed = Some(seed);
            s.temperature = [0.0, 1.5][random.below(2)];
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
fn typical_p_keeps_the_tokens_nearest_the_entropy() {
    // The entropy is 1.44. The surprises nearest to it are those of 0.3, 0.15 and 0.4, in that order.
    assert_draws(settings(|s| s.typical_p = 0.4), [0.0, 0.0, 0.0, 0.3, 0.0, 0.15]);
    assert_draws(settings(|s| s.typical_p = 0.5), [0.0, 0.4, 0.0, 0.3, 0.0, 0.15]);
}

#[test]
fn top_n_sigma_keeps_the_logits_near_the_highest() {
    // The standard deviation of the logits is 1.04.
    assert_draws(settings(|s| s.top_n_sigma = 0.5), [0.0, 0.4, 0.0, 0.3, 0.0, 0.0]);
    assert_draws(settings(|s| s.top_n_sigma = 1.0), [0.0, 0.4, 0.0, 0.3, 0.0, 0.15]);
}

#[test]
fn xtc_removes_the_top_choices_as_often_as_asked() {
    let without_top = [0.05, 0.0, 0.02, 0.0, 0.08, 0.15].map(|p| p / 0.3);
    assert_draws(settings(|s| s.xtc_probability = 1.0), without_top);
    let mixed = std::array::from_fn(|token| 0.25 * without_top[token] + 0.75 * PROBABILITIES[token]);
    assert_draws(settings(|s| s.xtc_probability = 0.25), mixed);
    assert_draws(settings(|s| (s.xtc_probability, s.min_keep) = (1.0, 5)), PROBABILITIES);
}

#[test]
fn xtc_never_leaves_only_banned_tokens() {
    let logits = [f32::NEG_INFINITY, 2.0, 1.0, f32::NEG_INFINITY];
    assert_eq!(greedy(|s| (s.xtc_probability, s.xtc_threshold) = (1.0, 0.0), &logits, &[]), 2);
}

fn vocabulary() -> Arc<Vocabulary> {
    Vocabulary::read(&TinyModel::narrow().gguf().metadata, TinyModel::VOCABULARY).unwrap()
}

/// DRY's penalty for `next`, by comparing the end of the history with every earlier place.
fn plain_dry(settings: &Sampling, vocabulary: &Vocabulary, history: &[Token], next: Token) -> f64 {
    let window = &history[history.len().saturating_sub(settings.dry_window)..];
    let text = |tokens: &[Token]| String::from_utf8(vocabulary.tokenizer().unwrap().decode(tokens)).unwrap();
    let breakers = &settings.dry_sequence_breakers;
    let breaker_ends = Vec::from_iter(
        (1..=text(window).len())
            .filter(|&end| breakers.iter().any(|breaker| text(window)[..end].ends_with(breaker))),
    );
    let is_repeat = |place: usize, length: usize| {
        let (before, suffix) = window.split_at(window.len() - length);
        window[..place].ends_with(suffix) && breaker_ends.iter().all(|&end| end <= text(before).len())
    };
    let places = (1..window.len()).filter(|&place| window[place] == next);
    let lengths = places.filter_map(|place| (0..=place).rfind(|&length| is_repeat(place, length)));
    let is_breaker = breakers.iter().any(|breaker| text(&[next]).contains(breaker));
    match lengths.max().and_then(|length| length.checked_sub(settings.dry_allowed_length)) {
        Some(excess) if !is_breaker => {
            f64::from(settings.dry_multiplier) * f64::from(settings.dry_base).powi(excess as i32)
        }
        _ => 0.0,
    }
}

#[test]
fn dry_matches_the_formula_with_breakers_in_and_across_tokens() {
    /// `a`, `b`, `he`, `ll` and `<|im_end|>`.
    const TOKENS: [Token; 5] = [97, 98, 256, 259, TinyModel::END_TOKEN];
    let vocabulary = vocabulary();
    let mut random = Random::new(0);
    let mut penalised = 0;
    for case in 0..600 {
        let mut history = Vec::from_iter((0..random.below(25)).map(|_| TOKENS[random.below(2 + case % 4)]));
        history.extend_from_within(..random.below(history.len() + 1));
        let sampling = settings(|s| {
            s.temperature = 0.0;
            s.dry_multiplier = random.between(0.1, 2.0);
            s.dry_base = random.between(1.0, 2.0);
            s.dry_allowed_length = random.below(4);
            s.dry_window = [0, 7, 20, usize::MAX, usize::MAX][random.below(5)];
            let breakers = ["h", "el", "aba", "bhel", "im_"].into_iter().filter(|_| random.below(3) == 0);
            s.dry_sequence_breakers = breakers.map(String::from).collect();
        });
        let mut sampler = Sampler::new(sampling.clone()).with_vocabulary(&vocabulary);
        for next in TOKENS {
            let penalty = plain_dry(&sampling, &vocabulary, &history, next) as f32;
            // Token 0 is never in the history, so `next` wins only if it leads by more than its penalty.
            for (margin, winner) in [(1e-3, next), (-1e-3, 0)] {
                let mut logits = [f32::NEG_INFINITY; TinyModel::VOCABULARY];
                logits[0] = 0.0;
                logits[next as usize] = penalty + margin * (1.0 + penalty);
                assert_eq!(
                    sampler.sample(&logits, &history),
                    winner,
                    "{next} after {history:?}: {sampling:?}"
                );
            }
            penalised += usize::from(penalty > 0.0);
        }
    }
    assert!(penalised > 300, "{penalised}");
}

/// A quadratic search would take hours here.
#[test]
fn dry_handles_a_million_equal_tokens_and_does_not_ban_them() {
    let sampling = settings(|s| {
        s.dry_multiplier = 1.0;
        s.dry_sequence_breakers = (0..256).map(|index| format!("{index}{}", "a".repeat(100))).collect();
    });
    let mut sampler = Sampler::new(sampling).with_vocabulary(&vocabulary());
    let history = vec![97; 1 << 20];
    let mut logits = [f32::NEG_INFINITY; 100];
    logits[97] = 1e6;
    assert_eq!(sampler.sample(&logits, &history), 97);
    logits[98] = 0.0;
    assert_eq!(sampler.sample(&logits, &history), 98);
}

/// One sampler by its formula, on logits in which a removed token has negative infinity.
fn plain_step(
    kind: SamplerKind,
    s: &Sampling,
    vocabulary: &Vocabulary,
    history: &[Token],
    logits: &mut [f64],
) {
    let mut ranked = Vec::from_iter((0..logits.len()).filter(|&token| logits[token].is_finite()));
    ranked.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    let top = logits[ranked[0]];
    let total: f64 = logits.iter().map(|logit| (logit - top).exp()).sum();
    let p = Vec::from_iter(logits.iter().map(|logit| (logit - top).exp() / total));
    let count_for_mass = |order: &[usize], mass: f32| {
        let is_enough =
            |&count: &usize| order[..count].iter().map(|&token| p[token]).sum::<f64>() > mass.into();
        (1..order.len()).find(is_enough).unwrap_or(order.len()).max(s.min_keep)
    };
    match kind {
        SamplerKind::Penalties => {
            for (token, logit) in (0..).zip(logits.iter_mut()) {
                if history.contains(&token) {
                    *logit *= f64::from(s.repeat_penalty).powf(-logit.signum());
                }
            }
        }
        SamplerKind::Dry => {
            for (token, logit) in (0..).zip(logits.iter_mut()).filter(|(token, _)| history.contains(token)) {
                *logit -= plain_dry(s, vocabulary, history, token);
            }
        }
        SamplerKind::TopNSigma if s.top_n_sigma > 0.0 => {
            let mean = |value: &dyn Fn(f64) -> f64| {
                ranked.iter().map(|&token| value(logits[token])).sum::<f64>() / ranked.len() as f64
            };
            let centre = mean(&|logit| logit);
            let sigma = mean(&|logit| (logit - centre).powi(2)).sqrt();
            ranked.retain(|&token| logits[token] >= top - f64::from(s.top_n_sigma) * sigma);
        }
        SamplerKind::TopK if s.top_k > 0 => ranked.truncate(s.top_k),
        SamplerKind::TypicalP if s.typical_p < 1.0 => {
            let entropy: f64 = ranked.iter().map(|&token| -p[token] * p[token].ln()).sum();
            let distance = |token: usize| (-p[token].ln() - entropy).abs();
            ranked.sort_by(|&a, &b| distance(a).total_cmp(&distance(b)));
            ranked.truncate(count_for_mass(&ranked, s.typical_p));
        }
        SamplerKind::TopP if s.top_p < 1.0 => ranked.truncate(count_for_mass(&ranked, s.top_p)),
        SamplerKind::MinP => {
            let count = ranked.iter().filter(|&&token| p[token] >= f64::from(s.min_p) * p[ranked[0]]).count();
            ranked.truncate(count.max(s.min_keep));
        }
        SamplerKind::Xtc if s.xtc_probability == 1.0 => {
            let removed =
                ranked.iter().filter(|&&token| p[token] >= s.xtc_threshold.into()).count().saturating_sub(1);
            if ranked.len() - removed >= s.min_keep {
                ranked.drain(..removed);
            }
        }
        SamplerKind::Temperature if s.temperature > 0.0 => {
            logits.iter_mut().for_each(|logit| *logit /= f64::from(s.temperature))
        }
        SamplerKind::Temperature | SamplerKind::Infill => ranked.truncate(1),
        _ => {}
    }
    for token in (0..logits.len()).filter(|token| !ranked.contains(token)) {
        logits[token] = f64::NEG_INFINITY;
    }
}

#[test]
fn samplers_in_any_order_match_their_formulas_from_the_row_and_from_the_top_logits() {
    let vocabulary = vocabulary();
    let mut random = Random::new(0);
    let mut answered = 0;
    for seed in 0..3000 {
        let mut logits = random.floats(30, -3.0, 3.0);
        logits[random.below(30)] = f32::NEG_INFINITY;
        let history = random.tokens(12, 4);
        let sampling = settings(|s| {
            s.seed = Some(seed);
            s.temperature = [0.0, 0.6, 1.0, 2.0][random.below(4)];
            s.top_k = [0, 1, 4, 12][random.below(4)];
            s.top_p = [1.0, 0.7][random.below(2)];
            s.min_p = [0.0, 0.3][random.below(2)];
            s.typical_p = [1.0, 0.6][random.below(2)];
            s.top_n_sigma = [-1.0, 1.3][random.below(2)];
            s.xtc_probability = [0.0, 1.0][random.below(2)];
            s.min_keep = [0, 0, 3, 50][random.below(4)];
            s.repeat_penalty = [1.0, 1.5, 0.7][random.below(3)];
            s.dry_multiplier = [0.0, 0.8][random.below(2)];
            s.dry_allowed_length = 1;
            for _ in 0..random.below(3) * 4 {
                s.samplers.swap(random.below(9), random.below(9));
            }
            s.samplers.retain(|_| random.below(8) > 0);
            s.samplers.extend((random.below(10) == 0).then_some(SamplerKind::Infill));
        });
        let mut left = Vec::from_iter(logits.iter().map(|&logit| f64::from(logit)));
        for &kind in &sampling.samplers {
            plain_step(kind, &sampling, &vocabulary, &history, &mut left);
        }
        let left = Vec::from_iter(left.into_iter().map(|logit| logit as f32));
        let expected = Sampler::new(settings(|s| s.seed = Some(seed))).sample(&left, &history);
        let mut sampler = Sampler::new(sampling.clone()).with_vocabulary(&vocabulary);
        assert_eq!(sampler.sample(&logits, &history), expected, "{sampling:?}");

        let mut best = Vec::from_iter(Candidate::all(&logits));
        best.sort_unstable();
        if let Some(token) = sampler.sample_from_best(&best[..13], &history) {
            assert_eq!(token, expected, "{sampling:?}");
            answered += 1;
        }
    }
    assert!(answered > 500, "{answered}");
}

#[test]
fn log_sum_exp_matches_the_formula() {
    let mut random = Random::new(0);
    for (len, spread) in [(1, 1.0), (15, 3.0), (267, 0.1), (5000, 10.0), (5000, 200.0)] {
        let mut logits = Vec::from_iter((0..len).map(|_| random.between(-spread, spread)));
        logits.insert(0, f32::NEG_INFINITY);
        let expected = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        assert!((log_sum_exp(&logits) - expected).abs() < 1e-6, "{len} logits within {spread}");
    }
}
