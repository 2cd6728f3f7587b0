//! The samplers that remove candidates. Each leaves at least one.
//!
//! Sums run over the candidates in their order, so no function here may leave them in an order that depends on the
//! standard library's choice of algorithm.

use shohin_backend::Candidate;

pub fn top_k(candidates: &mut Vec<Candidate>, count: usize) {
    if count < candidates.len() {
        candidates.select_nth_unstable(count);
        candidates.truncate(count);
    }
    candidates.sort_unstable();
}

/// Top-p and then min-p. Each keeps some number of the best candidates, so min-p can go first and spare
/// the sort, as long as top-p still measures against the mass of them all.
pub fn top_p_min_p(candidates: &mut Vec<Candidate>, top_p: f32, min_p: f32, min_keep: usize) {
    const FIRST_SORTED: usize = 256;
    let Some(&top) = candidates.iter().min() else { return };
    let wanted_mass = (top_p < 1.0).then(|| f64::from(top_p) * total_weight(candidates, top));

    let floor = top.logit + libm::logf(min_p);
    let passes = |candidate: &Candidate| candidate.logit >= floor || candidate.token == top.token;
    if min_keep > 1 && candidates.iter().copied().filter(passes).count() < min_keep {
        return top_k(candidates, min_keep);
    }
    candidates.retain(passes);
    let Some(wanted_mass) = wanted_mass else { return };
    // The mass is most often in the first few, so they are sorted in runs of growing length.
    let mut sorted = 0;
    let mut mass = 0.0;
    while sorted < candidates.len() {
        let rest = &mut candidates[sorted..];
        let len = rest.len().min(FIRST_SORTED + 8 * sorted);
        rest.select_nth_unstable(len - 1);
        rest[..len].sort_unstable();
        let last = rest[..len].iter().zip(sorted + 1..).position(|(candidate, count)| {
            mass += weight(candidate, top);
            mass >= wanted_mass && count >= min_keep
        });
        if let Some(last) = last {
            return candidates.truncate(sorted + last + 1);
        }
        sorted += len;
    }
}

/// Keeps the logits that are at most `sigmas` standard deviations below the highest.
pub fn top_n_sigma(candidates: &mut Vec<Candidate>, sigmas: f32) {
    let Some(top) = drop_banned(candidates) else { return };
    let count = candidates.len() as f64;
    let logits = candidates.iter().map(|candidate| f64::from(candidate.logit));
    let mean = logits.clone().sum::<f64>() / count;
    let variance = logits.map(|logit| (logit - mean) * (logit - mean)).sum::<f64>() / count;
    let floor = f64::from(top.logit) - f64::from(sigmas) * libm::sqrt(variance);
    candidates.retain(|candidate| f64::from(candidate.logit) >= floor);
}

/// Keeps the candidates whose surprise is closest to the entropy, until they have more than `typical_p` of the mass.
pub fn typical(candidates: &mut Vec<Candidate>, typical_p: f32, min_keep: usize) {
    let Some(top) = drop_banned(candidates) else { return };
    let total = total_weight(candidates, top);
    // Surprise minus entropy is the expected logit minus the candidate's, which needs no logarithm.
    let weighted = candidates.iter().map(|candidate| weight(candidate, top) * f64::from(candidate.logit));
    let expected_logit = weighted.sum::<f64>() / total;
    let distance = |candidate: &Candidate| (f64::from(candidate.logit) - expected_logit).abs();
    candidates.sort_unstable_by(|a, b| distance(a).total_cmp(&distance(b)).then(a.cmp(b)));
    let mut mass = 0.0;
    let last = candidates.iter().position(|candidate| {
        mass += weight(candidate, top);
        mass > f64::from(typical_p) * total
    });
    if let Some(last) = last {
        candidates.truncate(min_keep.max(last + 1));
    }
}

/// XTC: of the candidates whose probability reaches `threshold`, keeps only the least likely.
pub fn exclude_top_choices(candidates: &mut Vec<Candidate>, threshold: f32, min_keep: usize) {
    let Some(top) = drop_banned(candidates) else { return };
    let least_weight = f64::from(threshold) * total_weight(candidates, top);
    let likely = candidates.iter().filter(|candidate| weight(candidate, top) >= least_weight);
    let Some(&kept) = likely.max() else { return };
    if candidates.iter().filter(|&&candidate| candidate >= kept).count() >= min_keep {
        candidates.retain(|&candidate| candidate >= kept);
    }
}

/// Removes the candidates that a bias or a grammar has banned, and returns the best. If even its logit is not finite,
/// there are no probabilities to work with, and nothing changes.
pub fn drop_banned(candidates: &mut Vec<Candidate>) -> Option<Candidate> {
    let top = candidates.iter().copied().min().filter(|top| top.logit.is_finite())?;
    candidates.retain(|candidate| candidate.logit.is_finite());
    Some(top)
}

/// A candidate's probability relative to that of the best.
fn weight(candidate: &Candidate, top: Candidate) -> f64 {
    f64::from(libm::expf(candidate.logit - top.logit))
}

fn total_weight(candidates: &[Candidate], top: Candidate) -> f64 {
    candidates.iter().map(|candidate| weight(candidate, top)).sum()
}
