//! Sampling settings, their defaults and their bounds.

use shohin_formats::Metadata;

use super::dry::{MAX_BREAKER_BYTES, MAX_BREAKERS};
use super::{Overrides, SamplerKind};
use crate::{Error, Result, Token};

/// How tokens are chosen. The defaults are llama.cpp's.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the logits. 0 takes the likeliest token that the samplers before it have left.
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
    /// Keeps the tokens whose surprise is closest to the entropy, until they have more than this probability together.
    /// 1 is off.
    pub typical_p: f32,
    /// Keeps the logits within this many standard deviations of the highest. 0 or less is off.
    pub top_n_sigma: f32,
    /// The chance that XTC acts at a position. 0 is off.
    pub xtc_probability: f32,
    /// XTC removes the tokens that have at least this probability, except the least likely of them.
    pub xtc_threshold: f32,
    /// The fewest tokens that typical-p, top-p, min-p and XTC may leave.
    pub min_keep: usize,
    /// DRY subtracts `dry_multiplier * dry_base ^ (length - dry_allowed_length)` from the logit of a token that would
    /// extend a repeat of `length` tokens. 0 is off.
    pub dry_multiplier: f32,
    /// How fast DRY's penalty grows with the length of the repeat.
    pub dry_base: f32,
    /// A repeat of fewer tokens than this can be extended without a penalty.
    pub dry_allowed_length: usize,
    /// How many of the last tokens, the prompt's included, DRY searches.
    pub dry_window: usize,
    /// Texts that a repeat cannot span. A token that contains one is never penalised by DRY.
    pub dry_sequence_breakers: Vec<String>,
    /// The samplers, in the order in which they run. One that is left out is off, and one that is listed twice runs once.
    pub samplers: Vec<SamplerKind>,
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
            typical_p: 1.0,
            top_n_sigma: -1.0,
            xtc_probability: 0.0,
            xtc_threshold: 0.1,
            min_keep: 0,
            dry_multiplier: 0.0,
            dry_base: 1.75,
            dry_allowed_length: 2,
            dry_window: usize::MAX,
            dry_sequence_breakers: ["\n", ":", "\"", "*"].map(String::from).into(),
            samplers: SamplerKind::DEFAULT_ORDER.into(),
            logit_bias: Vec::new(),
            seed: None,
        }
    }
}

impl Sampling {
    /// The defaults, overridden by a model file's `general.sampling.*` keys.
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
            ("typical_p", self.typical_p, 0.0..=1.0, "from 0 to 1"),
            ("top_n_sigma", self.top_n_sigma, f32::MIN..=f32::MAX, "finite"),
            ("xtc_probability", self.xtc_probability, 0.0..=1.0, "from 0 to 1"),
            ("xtc_threshold", self.xtc_threshold, 0.0..=1.0, "from 0 to 1"),
            ("dry_multiplier", self.dry_multiplier, 0.0..=f32::MAX, "0 or more"),
            ("dry_base", self.dry_base, 1.0..=f32::MAX, "1 or more"),
        ];
        let breakers = &self.dry_sequence_breakers;
        let fault = if let Some((name, value, _, allowed)) =
            bounds.iter().find(|(_, value, range, _)| !range.contains(value))
        {
            format!("{name} is {value}, but must be {allowed}")
        } else if breakers.len() > MAX_BREAKERS || breakers.iter().any(|text| text.len() > MAX_BREAKER_BYTES)
        {
            format!(
                "dry_sequence_breakers can have at most {MAX_BREAKERS} strings of {MAX_BREAKER_BYTES} bytes"
            )
        } else if self.logit_bias.len() > vocabulary {
            format!(
                "logit_bias has {} entries, and there are only {vocabulary} tokens",
                self.logit_bias.len()
            )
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
