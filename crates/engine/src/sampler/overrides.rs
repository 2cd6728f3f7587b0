//! Sampling settings as llama.cpp spells them, in files, flags and requests alike.

use super::kind::distinct;
use super::{SamplerKind, Sampling};
use crate::Token;

/// Changes to [`Sampling`], under the names and conventions of llama-server's request fields.
#[derive(Clone, Debug, Default)]
#[expect(missing_docs, reason = "the fields are those of `Sampling`")]
pub struct Overrides {
    /// Below 0 means 0.
    pub temperature: Option<f32>,
    /// Below 1 keeps all.
    pub top_k: Option<i64>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repeat_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    /// Below 0 means the whole context.
    pub repeat_last_n: Option<i64>,
    pub typical_p: Option<f32>,
    pub top_n_sigma: Option<f32>,
    pub xtc_probability: Option<f32>,
    pub xtc_threshold: Option<f32>,
    pub min_keep: Option<usize>,
    pub dry_multiplier: Option<f32>,
    /// Below 1 changes nothing.
    pub dry_base: Option<f32>,
    pub dry_allowed_length: Option<usize>,
    /// Below 0 means the whole context.
    pub dry_penalty_last_n: Option<i64>,
    pub dry_sequence_breakers: Option<Vec<String>>,
    pub samplers: Option<Vec<SamplerKind>>,
    /// -1, also when written as an unsigned 32-bit number, means a new seed each time.
    pub seed: Option<i64>,
    pub logit_bias: Option<Vec<(Token, f32)>>,
}

impl Overrides {
    /// Changes the settings that are given, and leaves the rest.
    pub fn apply(&self, sampling: &mut Sampling) {
        let numbers = [
            (
                self.temperature.map(|temperature| temperature.clamp(0.0, f32::INFINITY)),
                &mut sampling.temperature,
            ),
            (self.top_p, &mut sampling.top_p),
            (self.min_p, &mut sampling.min_p),
            (self.repeat_penalty, &mut sampling.repeat_penalty),
            (self.presence_penalty, &mut sampling.presence_penalty),
            (self.frequency_penalty, &mut sampling.frequency_penalty),
            (self.typical_p, &mut sampling.typical_p),
            (self.top_n_sigma, &mut sampling.top_n_sigma),
            (self.xtc_probability, &mut sampling.xtc_probability),
            (self.xtc_threshold, &mut sampling.xtc_threshold),
            (self.dry_multiplier, &mut sampling.dry_multiplier),
            (self.dry_base.filter(|&base| base >= 1.0), &mut sampling.dry_base),
        ];
        for (given, setting) in numbers {
            *setting = given.unwrap_or(*setting);
        }
        if let Some(count) = self.top_k {
            sampling.top_k = count.try_into().unwrap_or(0);
        }
        if let Some(count) = self.repeat_last_n {
            sampling.penalty_window = count.try_into().unwrap_or(usize::MAX);
        }
        sampling.min_keep = self.min_keep.unwrap_or(sampling.min_keep);
        sampling.dry_allowed_length = self.dry_allowed_length.unwrap_or(sampling.dry_allowed_length);
        if let Some(count) = self.dry_penalty_last_n {
            sampling.dry_window = count.try_into().unwrap_or(usize::MAX);
        }
        if let Some(breakers) = &self.dry_sequence_breakers {
            sampling.dry_sequence_breakers.clone_from(breakers);
        }
        if let Some(samplers) = &self.samplers {
            sampling.samplers = distinct(samplers);
        }
        if let Some(biases) = &self.logit_bias {
            sampling.logit_bias.clone_from(biases);
        }
        if let Some(seed) = self.seed {
            sampling.seed = (seed != -1 && seed != i64::from(u32::MAX)).then_some(seed.cast_unsigned());
        }
    }
}
