//! The flags that say how tokens are chosen, and when an answer ends.

use clap::Args;
use shohin_engine::{Generation, Overrides, SamplerKind, Token};

#[derive(Args)]
#[command(next_help_heading = "Sampling (the model file's own values replace these defaults)")]
pub struct SamplingArgs {
    /// The most tokens in an answer; -1 is no limit
    #[arg(short, long, alias = "predict", value_name = "N", default_value_t = -1)]
    n_predict: i64,
    /// Temperature; 0 always takes the likeliest token [default: 0.8]
    #[arg(long, alias = "temperature", value_name = "T")]
    temp: Option<f32>,
    /// Keep the K likeliest tokens; 0 keeps all [default: 40]
    #[arg(long, value_name = "K")]
    top_k: Option<i64>,
    /// Keep the fewest tokens that have probability P together [default: 0.95]
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Keep tokens with at least P times the likeliest one's probability [default: 0.05]
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Keep the tokens whose surprise is closest to the entropy, up to probability P; 1 is off [default: 1]
    #[arg(long, aliases = ["typical-p", "typ-p"], value_name = "P")]
    typical: Option<f32>,
    /// Keep the logits within N standard deviations of the highest; -1 is off [default: -1]
    #[arg(long, alias = "top-nsigma", value_name = "N")]
    top_n_sigma: Option<f32>,
    /// The chance that XTC removes the likeliest tokens at a position; 0 is off [default: 0]
    #[arg(long, value_name = "P")]
    xtc_probability: Option<f32>,
    /// XTC removes the tokens with at least this probability, except the least likely [default: 0.1]
    #[arg(long, value_name = "P")]
    xtc_threshold: Option<f32>,
    /// The fewest tokens that typical-p, top-p, min-p and XTC may leave [default: 0]
    #[arg(long, value_name = "N")]
    min_keep: Option<usize>,
    /// Divide recent tokens' logits by this [default: 1]
    #[arg(long, alias = "repetition-penalty", value_name = "X")]
    repeat_penalty: Option<f32>,
    /// Subtract this from recent tokens' logits [default: 0]
    #[arg(long, value_name = "X")]
    presence_penalty: Option<f32>,
    /// Subtract this for each recent use of a token [default: 0]
    #[arg(long, value_name = "X")]
    frequency_penalty: Option<f32>,
    /// How many tokens are recent; -1 is all [default: 64]
    #[arg(long, value_name = "N")]
    repeat_last_n: Option<i64>,
    /// DRY's penalty for a token that would extend a repeated sequence; 0 is off [default: 0]
    #[arg(long, value_name = "X")]
    dry_multiplier: Option<f32>,
    /// Each further token of the repeat multiplies that penalty by this [default: 1.75]
    #[arg(long, value_name = "X")]
    dry_base: Option<f32>,
    /// The length of a repeat at which DRY starts to act [default: 2]
    #[arg(long, value_name = "N")]
    dry_allowed_length: Option<usize>,
    /// How many of the last tokens DRY searches; -1 is all [default: -1]
    #[arg(long, value_name = "N")]
    dry_penalty_last_n: Option<i64>,
    /// A text that no repeat spans, or none; may be repeated [default: \n : " *]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    dry_sequence_breaker: Vec<String>,
    /// The samplers to run, in order
    /// [default: penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature]
    #[arg(long, value_name = "NAME;NAME")]
    samplers: Option<String>,
    /// The same, with a letter for each [default: edskypmxt]
    #[arg(long, alias = "sampler-seq", value_name = "LETTERS", overrides_with = "samplers")]
    sampling_seq: Option<String>,
    /// Raise or lower a token's logit, as in 15043+1 or 15043-inf; may be repeated
    #[arg(short, long, value_name = "ID±BIAS", value_parser = parse_bias)]
    logit_bias: Vec<(Token, f32)>,
    /// End the answer at this text; may be repeated
    #[arg(short = 'r', long, alias = "reverse-prompt", value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// The same seed gives the same text; -1 draws one for each answer
    #[arg(short, long, value_name = "N")]
    seed: Option<i64>,
    /// Never let the model end its answer
    #[arg(long)]
    ignore_eos: bool,
}

impl SamplingArgs {
    /// The flags that end an answer.
    pub fn generation(&self) -> Generation {
        Generation {
            max_tokens: self.n_predict.try_into().ok(),
            stop: self.stop.clone(),
            ignore_end: self.ignore_eos,
            ..Generation::default()
        }
    }

    /// The flags that choose tokens, to go over what the model's file recommends.
    pub fn overrides(&self) -> Overrides {
        Overrides {
            temperature: self.temp,
            typical_p: self.typical,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            top_n_sigma: self.top_n_sigma,
            xtc_probability: self.xtc_probability,
            xtc_threshold: self.xtc_threshold,
            min_keep: self.min_keep,
            repeat_penalty: self.repeat_penalty,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            repeat_last_n: self.repeat_last_n,
            dry_multiplier: self.dry_multiplier,
            dry_base: self.dry_base,
            dry_allowed_length: self.dry_allowed_length,
            dry_penalty_last_n: self.dry_penalty_last_n,
            seed: self.seed,
            dry_sequence_breakers: self.breakers(),
            samplers: self.order(),
            logit_bias: Some(self.logit_bias.clone()),
        }
    }

    /// See [`EngineArgs::default_to`](crate::engine_args::EngineArgs::default_to).
    pub fn default_to(&mut self, max_tokens: i64, temperature: Option<f32>) {
        if self.n_predict < 0 {
            self.n_predict = max_tokens;
        }
        self.temp = self.temp.or(temperature);
        self.seed = self.seed.filter(|&seed| seed >= 0).or(Some(0));
    }

    /// As in llama.cpp, the first breaker replaces the defaults, and `none` drops those before it.
    fn breakers(&self) -> Option<Vec<String>> {
        let given = &self.dry_sequence_breaker;
        let kept = given.rsplit(|text| text == "none").next().filter(|_| !given.is_empty())?;
        Some(kept.iter().map(|text| unescape(text)).collect())
    }

    fn order(&self) -> Option<Vec<SamplerKind>> {
        let known = |kind: Option<SamplerKind>, name: &str| {
            if kind.is_none() {
                log::warn!("there is no sampler {name:?}, so it is skipped");
            }
            kind
        };
        if let Some(letters) = &self.sampling_seq {
            let kinds =
                letters.chars().map(|letter| known(SamplerKind::from_letter(letter), &letter.to_string()));
            return Some(kinds.flatten().collect());
        }
        let names = self.samplers.as_ref()?.split([';', ',']).map(str::trim).filter(|name| !name.is_empty());
        Some(names.filter_map(|name| known(SamplerKind::from_name(name), name)).collect())
    }
}

/// Reads the backslash escapes of a line break, a tab, a quote and a backslash.
fn unescape(text: &str) -> String {
    let escapes = [(r"\n", "\n"), (r"\r", "\r"), (r"\t", "\t"), (r#"\""#, "\""), (r"\'", "'")];
    let replace =
        |part: &str| escapes.iter().fold(part.to_owned(), |part, (from, to)| part.replace(from, to));
    Vec::from_iter(text.split(r"\\").map(replace)).join(r"\")
}

fn parse_bias(text: &str) -> Result<(Token, f32), &'static str> {
    let parts = text.find(['+', '-']).map(|sign| text.split_at(sign));
    parts
        .and_then(|(id, bias)| Some((id.parse().ok()?, bias.parse().ok()?)))
        .ok_or("expected a token id, + or -, and a number")
}
