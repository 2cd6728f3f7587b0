//! The sampling settings that `/set` has changed.

use anyhow::{Result, anyhow, ensure};
use shohin_engine::Generation;

use crate::flags;
use crate::sampling_args::SamplingArgs;

/// Each is kept as the flag that sets it, so that the names, values and errors are those of the command line.
#[derive(Clone, Default)]
pub struct Settings(Vec<String>);

#[derive(clap::Parser)]
struct Flags {
    #[command(flatten)]
    sampling: SamplingArgs,
}

impl Settings {
    /// These settings, and one more that is written as `NAME VALUE`.
    pub fn with(&self, setting: &str) -> Result<Self> {
        let (name, value) = setting.split_once([' ', '=']).unwrap_or((setting, ""));
        let value = value.trim_start_matches([' ', '=']);
        ensure!(!value.is_empty(), "write /set NAME VALUE, as in /set temp 0.5");
        let name = name.trim_start_matches('-').replace('_', "-");
        let flag =
            if ["max-tokens", "num-predict", "n"].contains(&name.as_str()) { "n-predict" } else { &name };
        ensure!(
            !["num-ctx", "ctx-size", "c"].contains(&flag),
            "the context is set at the start; /save the chat, and run shohin again with -c"
        );
        // Much of the world writes a decimal comma, and after a lone zero it can mean nothing else.
        let value = match value.strip_prefix("0,") {
            Some(digits) if digits.parse::<u64>().is_ok() && !flag.contains("stop") => format!("0.{digits}"),
            _ => value.to_owned(),
        };
        Ok(Self([self.0.clone(), vec![format!("--{flag}={value}")]].concat()))
    }

    pub fn apply_to(&self, mut generation: Generation) -> Result<Generation> {
        let Flags { sampling } = flags::parse(["/set"].into_iter().chain(self.0.iter().map(String::as_str)))
            .map_err(|error| {
                let cause = error.to_string().lines().next().unwrap_or_default().replace("error: ", "");
                anyhow!("{cause}; the settings are the flags under Sampling in `shohin run --help`")
            })?;
        let (mut overrides, limits) = (sampling.overrides(), sampling.generation());
        overrides.logit_bias.take_if(|biases| biases.is_empty());
        overrides.apply(&mut generation.sampling);
        generation.stop.extend(limits.stop);
        if self.0.iter().any(|flag| flag.starts_with("--n-predict=") || flag.starts_with("--predict=")) {
            generation.max_tokens = limits.max_tokens;
        }
        Ok(generation)
    }
}

/// The settings that people change most, one to a line.
pub fn describe(generation: &Generation) -> String {
    let sampling = &generation.sampling;
    let or = |value: Option<String>, otherwise: &str| value.unwrap_or(otherwise.to_owned());
    let rows = [
        ("temp", sampling.temperature.to_string()),
        ("top-k", sampling.top_k.to_string()),
        ("top-p", sampling.top_p.to_string()),
        ("min-p", sampling.min_p.to_string()),
        ("repeat-penalty", sampling.repeat_penalty.to_string()),
        ("presence-penalty", sampling.presence_penalty.to_string()),
        ("seed", or(sampling.seed.map(|seed| seed.to_string()), "-1 (a new one for each answer)")),
        ("n-predict", or(generation.max_tokens.map(|tokens| tokens.to_string()), "-1 (no limit)")),
    ];
    rows.map(|(name, value)| format!("{name:18}{value}")).join("\n")
}
