//! Sampling settings as llama.cpp spells them, in files, flags and requests alike.

use serde::Deserialize;

use super::Sampling;

/// Changes to [`Sampling`], under the names and conventions of llama-server's request fields.
#[derive(Debug, Default, Deserialize)]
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
    /// -1, also when written as an unsigned 32-bit number, means a new seed each time.
    pub seed: Option<i64>,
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
        if let Some(seed) = self.seed {
            sampling.seed = (seed != -1 && seed != i64::from(u32::MAX)).then_some(seed.cast_unsigned());
        }
    }
}
