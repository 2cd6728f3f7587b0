//! The flags that `run`, `serve` and `draft` share.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::Args;
use shohin_engine::{Engine, Overrides, Token};
use shohin_text::ChatTemplate;

use super::model_args::{ModelArgs, Source};
use super::speculation_args::SpeculationArgs;
use super::text_input;
use crate::{Options, starting};

#[derive(Args)]
pub struct EngineArgs {
    /// Tokens of prompt and answer together, for each request; 0 is the model's own length. Memory is taken as used
    #[arg(short, long, value_name = "N", default_value_t = 0)]
    ctx_size: usize,
    /// Threads; -1 is one for each physical performance core
    #[arg(short, long, value_name = "N", default_value_t = -1)]
    threads: i64,
    /// [-np] Requests that run at once; -1 is the default
    #[arg(long, alias = "np", value_name = "N", default_value_t = Options::default().parallel as i64)]
    parallel: i64,
    /// Further requests that may wait; more are refused
    #[arg(long, value_name = "N", default_value_t = Options::default().queue)]
    max_queue: usize,
    /// [-cram] MiB for the KV of running and cached requests; -1 is no limit, and 0 caches nothing
    /// [default: 60% of the available memory]
    #[arg(long, alias = "cram", value_name = "MiB")]
    cache_ram: Option<i64>,
    /// A folder in which the prefix cache is kept too, so that it survives a restart
    #[arg(long, value_name = "DIR")]
    pub cache_dir: Option<PathBuf>,
    /// MiB that the folder may hold; -1 is no limit [default: 16384]
    #[arg(long, value_name = "MiB")]
    cache_disk: Option<i64>,
    /// Read every prompt from its start
    #[arg(long)]
    no_cache_prompt: bool,
    /// Undo --no-cache-prompt
    #[arg(long, overrides_with = "no_cache_prompt", hide = true)]
    cache_prompt: bool,
    /// A Jinja chat template, in place of the model's
    #[arg(long, value_name = "PATH")]
    chat_template_file: Option<PathBuf>,
    /// The same as text, or chatml
    #[arg(long, value_name = "JINJA", conflicts_with = "chat_template_file")]
    chat_template: Option<String>,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    speculation: SpeculationArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Sampling (the model file's own values replace these defaults)")]
struct SamplingArgs {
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
    /// Divide recent tokens' logits by this [default: 1]
    #[arg(long, value_name = "X")]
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

impl EngineArgs {
    /// The engine, with these flags as its defaults, and where its model came from.
    pub fn start(self) -> Result<(Engine, Source)> {
        let (source, options) = self.resolve()?;
        Ok((self.start_with(&source, &options)?, source))
    }

    /// Fetches the model and the drafter, if need be.
    pub fn resolve(&self) -> Result<(Source, Options)> {
        let source = self.model.source.resolve_as(self.speculation.model_role())?;
        self.options(&source.path).map(|options| (source, options))
    }

    /// For a command that has its own defaults.
    pub fn assume(&mut self, max_tokens: i64, temperature: Option<f32>) {
        let SamplingArgs { n_predict, temp, seed, .. } = &mut self.sampling;
        *n_predict = if *n_predict < 0 { max_tokens } else { *n_predict };
        (*temp, *seed) = (temp.or(temperature), seed.filter(|&seed| seed >= 0).or(Some(0)));
    }

    pub fn start_with(self, source: &Source, options: &Options) -> Result<Engine> {
        let mut engine = starting::start_if(&source.path, options, |kind| self.speculation.approve(kind))?;
        self.model.device.give_notice(engine.info());
        let flags = self.sampling;
        let overrides = Overrides {
            temperature: flags.temp,
            top_k: flags.top_k,
            top_p: flags.top_p,
            min_p: flags.min_p,
            repeat_penalty: flags.repeat_penalty,
            presence_penalty: flags.presence_penalty,
            frequency_penalty: flags.frequency_penalty,
            repeat_last_n: flags.repeat_last_n,
            seed: flags.seed,
        };
        engine.set_defaults(|defaults| {
            overrides.apply(&mut defaults.sampling);
            defaults.sampling.logit_bias = flags.logit_bias;
            defaults.max_tokens = flags.n_predict.try_into().ok();
            defaults.stop = flags.stop;
            defaults.ignore_end = flags.ignore_eos;
            defaults.reuse_prefix = !self.no_cache_prompt;
            self.speculation.limit(&mut defaults.drafts);
        })?;
        Ok(engine)
    }

    fn options(&self, model: &Path) -> Result<Options> {
        let mut options = self.model.options(self.threads, self.ctx_size)?;
        self.speculation.apply(&self.model.source, model, &mut options)?;
        options.parallel = self.parallel.try_into().unwrap_or(options.parallel);
        options.chat_template = match self.chat_template.as_deref() {
            None => self.chat_template_file.as_deref().map(read_template).transpose()?,
            Some("chatml") => Some(ChatTemplate::CHATML.to_owned()),
            Some(source) if source.contains('{') => Some(source.to_owned()),
            Some(name) => {
                bail!("there is no built-in template {name:?}; use chatml, or --chat-template-file")
            }
        };
        options.queue = self.max_queue;
        options.prefix_cache = !self.no_cache_prompt && self.cache_ram != Some(0);
        let bytes = |mebibytes: i64| {
            usize::try_from(mebibytes).map_or(usize::MAX, |count| count.saturating_mul(1 << 20))
        };
        options.cache_bytes = self.cache_ram.filter(|&mebibytes| mebibytes != 0).map(bytes);
        options.cache_dir = self.cache_dir.clone();
        options.cache_dir_bytes =
            self.cache_disk.map_or(options.cache_dir_bytes, |mebibytes| bytes(mebibytes) as u64);
        if self.cache_disk.is_some() && self.cache_dir.is_none() {
            log::warn!("--cache-disk has no effect without --cache-dir");
        }
        Ok(options)
    }
}

fn parse_bias(text: &str) -> Result<(Token, f32), &'static str> {
    let parts = text.find(['+', '-']).map(|sign| text.split_at(sign));
    parts
        .and_then(|(id, bias)| Some((id.parse().ok()?, bias.parse().ok()?)))
        .ok_or("expected a token id, + or -, and a number")
}

/// An empty one is valid Jinja, and would drop every message.
fn read_template(path: &Path) -> Result<String> {
    let source = text_input::read(path)?;
    anyhow::ensure!(source.contains('{'), "{} has no Jinja in it, so it is no chat template", path.display());
    Ok(source)
}
