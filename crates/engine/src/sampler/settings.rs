//! Sampling settings, their defaults and their bounds.

use shohin_formats::Metadata;

use super::Overrides;
use crate::{Error, Result, Token};

/// How tokens are chosen. The defaults are llama.cpp's.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the logits that survive the cuts. 0 always takes the likeliest token.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens; 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest tokens that have this much probability together.
    pub top_p: f32,
    /// Keeps the tokens that have at least this share of the likeliest one's probability.
    pub min_p: f32,
    /// Divides a recent token's logit, or multiplies it if it is negative.
    pub repeat_penalty: f32,
    /// Is subtracted from a recent token's logit once.
    pub presence_penalty: f32,
    /// Is subtracted from a recent token's logit for each time it occurred.
    pub frequency_penalty: f32,
    /// How many tokens, the prompt's included, count as recent.
    pub penalty_window: usize,
    /// Is added to these tokens' logits. Negative infinity bans a token.
    pub logit_bias: Vec<(Token, f32)>,
    /// The same seed gives the same text. With none, each request draws its own.
    pub seed: Option<u64>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.8,
            top_k: 40,
            top_p: 0.95,
            min_p: 0.05,
            repeat_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            penalty_window: 64,
            logit_bias: Vec::new(),
            seed: None,
        }
    }
}

impl Sampling {
    /// The defaults, under a model file's `general.sampling.*` keys.
    #[doc(hidden)]
    pub fn recommended_by(metadata: &Metadata) -> Result<Self> {
        let number = |key: &str| metadata.get::<f32>(&format!("general.sampling.{key}"));
        let integer = |key: &str| metadata.get::<i64>(&format!("general.sampling.{key}"));
        let overrides = Overrides {
            temperature: number("temp")?,
            top_k: integer("top_k")?,
            top_p: number("top_p")?,
            min_p: number("min_p")?,
            repeat_penalty: number("penalty_repeat")?,
            repeat_last_n: integer("penalty_last_n")?,
            ..Overrides::default()
        };
        let mut sampling = Self::default();
        overrides.apply(&mut sampling);
        Ok(sampling)
    }

    /// Draws a seed now if there is none, so that several requests can share it.
    #[doc(hidden)]
    pub fn fix_seed(&mut self) {
        self.seed.get_or_insert_with(super::noise::fresh_seed);
    }

    pub(crate) fn check(&self, vocabulary: usize) -> Result<()> {
        let bounds = [
            ("temperature", self.temperature, 0.0..=f32::MAX, "0 or more"),
            ("top_p", self.top_p, 0.0..=1.0, "from 0 to 1"),
            ("min_p", self.min_p, 0.0..=1.0, "from 0 to 1"),
            ("repeat_penalty", self.repeat_penalty, 1e-3..=1e3, "from 0.001 to 1000"),
            ("presence_penalty", self.presence_penalty, -1e3..=1e3, "from -1000 to 1000"),
            ("frequency_penalty", self.frequency_penalty, -1e3..=1e3, "from -1000 to 1000"),
        ];
        let fault = if let Some((name, value, _, allowed)) =
            bounds.iter().find(|(_, value, range, _)| !range.contains(value))
        {
            format!("{name} is {value}, but must be {allowed}")
        } else if let Some((token, _)) =
            self.logit_bias.iter().find(|(token, _)| *token as usize >= vocabulary)
        {
            format!("logit_bias names token {token}, which is not in the vocabulary of {vocabulary}")
        } else if let Some((token, bias)) = self.logit_bias.iter().find(|(_, bias)| !(..=1e30).contains(bias))
        {
            format!("logit_bias for token {token} is {bias}, but must be a number below 1e30")
        } else {
            return Ok(());
        };
        Err(Error::InvalidRequest(fault))
    }
}
