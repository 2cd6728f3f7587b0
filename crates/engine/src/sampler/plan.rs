//! From a list of samplers to the least work that has the same effect.

use super::kind::distinct;
use super::{SamplerKind, Sampling};

/// A sampler that changes the logits of a few tokens, which it finds in the history.
#[derive(Clone, Copy, PartialEq)]
pub enum Penalty {
    /// The repeat, presence and frequency penalties.
    Recent,
    Dry,
}

/// A sampler that is on.
#[derive(Clone, Copy, PartialEq)]
pub enum Step {
    Penalty(Penalty),
    TopNSigma,
    TopK(usize),
    Typical,
    TopPMinP { top_p: f32, min_p: f32 },
    Xtc,
    Temperature,
}

/// A request's samplers, in the order in which they run.
pub struct Plan {
    /// The penalties that come before any other sampler. They change the row of logits in place.
    pub penalties: Vec<Penalty>,
    /// The top-k that comes straight after them, if one does. No other logits then matter.
    pub top_k: Option<usize>,
    /// The rest, which work on a list of candidates.
    pub steps: Vec<Step>,
    /// The temperature, or 1 if it is not listed.
    pub temperature: f32,
    /// Scales the noise of the draw. That is how a temperature that comes last is applied.
    pub noise_scale: f32,
}

impl Plan {
    pub fn new(settings: &Sampling) -> Self {
        let mut steps = Vec::new();
        for kind in distinct(&settings.samplers) {
            let Some(step) = step_for(kind, settings) else { continue };
            match (steps.last_mut(), step) {
                (Some(Step::TopPMinP { min_p: merged, .. }), Step::TopPMinP { min_p, .. })
                    if kind == SamplerKind::MinP =>
                {
                    *merged = min_p
                }
                (_, Step::TopK(1)) => {
                    // Only the best is wanted. Cuts that never remove it make no difference, nor does anything after.
                    let keeps_best = |step: &mut Step| {
                        matches!(step, Step::TopNSigma | Step::TopK(_) | Step::TopPMinP { .. })
                    };
                    while steps.pop_if(keeps_best).is_some() {}
                    steps.push(step);
                    break;
                }
                _ => steps.push(step),
            }
        }
        let is_listed = settings.samplers.contains(&SamplerKind::Temperature);
        let temperature = if is_listed { settings.temperature } else { 1.0 };
        steps.pop_if(|step| *step == Step::Temperature);
        let noise_scale = if steps.contains(&Step::Temperature) { 1.0 } else { temperature };

        let mut penalties = Vec::new();
        while let Some(&Step::Penalty(penalty)) = steps.first() {
            penalties.push(penalty);
            steps.remove(0);
        }
        let mut top_k = None;
        if let Some(&Step::TopK(count)) = steps.first() {
            top_k = Some(count);
            steps.remove(0);
        }
        Self { penalties, top_k, steps, temperature, noise_scale }
    }
}

/// `None` if the settings turn that sampler off.
fn step_for(kind: SamplerKind, settings: &Sampling) -> Option<Step> {
    let &Sampling { top_k, top_p, min_p, repeat_penalty, presence_penalty, frequency_penalty, .. } = settings;
    match kind {
        SamplerKind::Penalties => ((repeat_penalty, presence_penalty, frequency_penalty) != (1.0, 0.0, 0.0))
            .then_some(Step::Penalty(Penalty::Recent)),
        SamplerKind::Dry => (settings.dry_multiplier > 0.0).then_some(Step::Penalty(Penalty::Dry)),
        SamplerKind::TopNSigma => (settings.top_n_sigma > 0.0).then_some(Step::TopNSigma),
        SamplerKind::TopK => (top_k > 0).then_some(Step::TopK(top_k)),
        SamplerKind::TypicalP => (settings.typical_p < 1.0).then_some(Step::Typical),
        SamplerKind::TopP => (top_p < 1.0).then_some(Step::TopPMinP { top_p, min_p: 0.0 }),
        SamplerKind::MinP => (min_p > 0.0).then_some(Step::TopPMinP { top_p: 1.0, min_p }),
        // Two tokens cannot both have more than half of the probability.
        SamplerKind::Xtc => {
            (settings.xtc_probability > 0.0 && settings.xtc_threshold <= 0.5).then_some(Step::Xtc)
        }
        SamplerKind::Temperature if settings.temperature == 0.0 => Some(Step::TopK(1)),
        SamplerKind::Temperature => (settings.temperature != 1.0).then_some(Step::Temperature),
        SamplerKind::Infill => Some(Step::TopK(1)),
    }
}
