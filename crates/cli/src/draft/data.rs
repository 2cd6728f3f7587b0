//! `shohin draft data`.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use indicatif::HumanBytes;
use serde::Serialize;
use serde_json::{Value, json};
use shohin_engine::{Config, Event, Generation, ModelLoader, Request, Sampling, Token};
use shohin_formats::ModelFile;
use shohin_hub::progress;
use shohin_runtime::{LoadedModel, Runtime, error, files};
use twox_hash::XxHash3_128;

use super::folder::{self, Folder};
use super::prompts::{self, Prompt};
use super::transcript::{RowWidths, Transcript};
use crate::engine_args::EngineArgs;

/// The prompts in one output file. An interrupted run loses only the files that are incomplete.
const PROMPTS_PER_FILE: usize = 32;
const DEFAULT_ANSWER_TOKENS: i64 = 512;

#[derive(clap::Args)]
#[command(
    after_help = "An answer has at most 512 tokens unless -n says otherwise, and the seed is 0. Raise -np for speed."
)]
pub struct Args {
    /// One prompt a line: plain text, or JSON with a prompt, messages, or Alpaca's instruction and input
    #[arg(long, value_name = "FILE")]
    prompts: PathBuf,
    /// The folder to fill
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// The kinds of drafter to be trained, which decide what is kept
    #[arg(long = "for", value_name = "KINDS", value_delimiter = ',', default_value = "lora,mtp,dflash")]
    kinds: Vec<Kind>,
    /// For dflash: the blocks whose inputs it will read [default: a third and two thirds of the way, and the last]
    #[arg(long, value_name = "N", value_delimiter = ',')]
    taps: Vec<usize>,
    /// The likeliest tokens to keep at each position, with their log-probabilities
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..=1024))]
    top: u16,
    /// The share of the prompts that is kept from training. They are answered at temperature 0
    #[arg(long, value_name = "PERCENT", default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..=50))]
    held_out: u8,
    #[command(flatten)]
    engine: EngineArgs,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Lora,
    Mtp,
    Dflash,
}

struct EncodedPrompt {
    tokens: Vec<Token>,
    is_held_out: bool,
}

pub fn main(args: Args) -> Result<()> {
    let Args { prompts, output, kinds, taps, top, held_out, engine: mut flags } = args;
    flags.default_to(DEFAULT_ANSWER_TOKENS, None);
    let prompts = prompts::read(&prompts)?;
    let kinds = BTreeSet::from_iter(kinds);
    let mut spec = flags.resolve(None)?;
    let target = files::open(&spec.path, spec.options.weight_type, spec.options.tokenizer.as_deref())?;
    let config = ModelLoader::new(&target).map_err(|error| error::of_loading(&spec.path, error))?.config;
    let taps = choose_taps(&kinds, taps, &config)?;
    let has_states = kinds.iter().any(|&kind| kind != Kind::Lora);
    let widths =
        RowWidths { top: top.into(), width: if has_states { config.width } else { 0 }, taps: taps.len() };
    spec.taps = has_states.then(|| taps.clone());
    // A prefix that comes from the cache is not run, and so would give no hidden states.
    spec.options.prefix_cache &= !has_states;
    let threads = spec.options.threads.unwrap_or(1);
    let model = flags.load(&Runtime::default(), &spec)?;

    let encoded_prompts = encoded_prompts(&model, &prompts, held_out)?;
    let answer_tokens =
        model.usual_defaults().max_tokens.filter(|&tokens| tokens > 1).context("-n must be at least 2")?;
    let max_total_tokens = encoded_prompts
        .iter()
        .map(|encoded| encoded.tokens.len().saturating_add(answer_tokens).min(model.engine().window()))
        .sum();
    let ends_bytes =
        folder::ends(&target).iter().filter(|_| has_states).map(|entry| entry.bytes()).sum::<usize>();
    log::info!(
        "{} prompts, {} of them held out, will take up to {} in {}: {} for each of at most {max_total_tokens} tokens",
        encoded_prompts.len(),
        encoded_prompts.iter().filter(|encoded| encoded.is_held_out).count(),
        HumanBytes((widths.bytes(max_total_tokens) + ends_bytes) as u64),
        output.display(),
        HumanBytes(widths.bytes(1) as u64),
    );

    let own = json!({"kinds": kinds, "taps": taps, "top": top, "held_out": held_out});
    let folder = Folder::open(&output, &manifest(own, &model, &target, &encoded_prompts)?)?;
    let held_out = prompts.iter().zip(&encoded_prompts).filter(|(_, encoded)| encoded.is_held_out);
    folder.write_if_missing(folder::HELD_OUT, |out| {
        Ok(out.write_all(String::from_iter(held_out.map(|(prompt, _)| prompt.to_line())).as_bytes())?)
    })?;
    folder.write_metadata(&target)?;
    if has_states {
        folder.write_ends(&target, threads)?;
    }
    answer_all(&model, &encoded_prompts, widths, &folder)
}

fn choose_taps(kinds: &BTreeSet<Kind>, mut taps: Vec<usize>, config: &Config) -> Result<Vec<usize>> {
    ensure!(
        taps.is_empty() || kinds.contains(&Kind::Dflash),
        "--taps is only for dflash, which --for leaves out"
    );
    if taps.is_empty() && kinds.contains(&Kind::Dflash) {
        taps = vec![config.blocks / 3, 2 * config.blocks / 3, config.blocks - 1];
        taps.dedup();
    }
    Ok(taps)
}

fn hash(value: &Value) -> u128 {
    XxHash3_128::oneshot(value.to_string().as_bytes())
}

/// Tokenises the prompts, and holds out `percent` of them. The choice goes by a hash of the text, so that duplicates
/// of a prompt are all held out or all trained on.
fn encoded_prompts(model: &LoadedModel, prompts: &[Prompt], percent: u8) -> Result<Vec<EncodedPrompt>> {
    let key = |prompt: &Prompt| hash(&json!(prompt.messages));
    let distinct = BTreeSet::from_iter(prompts.iter().map(key));
    let count = (distinct.len() * usize::from(percent)).div_ceil(100);
    let held_out =
        BTreeSet::from_iter(distinct.into_iter().take(count).chain(prompts::built_in().iter().map(key)));
    let encoded = |prompt| {
        Ok(EncodedPrompt { is_held_out: held_out.contains(&key(prompt)), tokens: prompt.tokens(model)? })
    };
    prompts.iter().map(encoded).collect()
}

/// Describes everything that the output depends on, except the device. `own` has the flags of this command.
fn manifest(
    own: Value,
    model: &LoadedModel,
    target: &ModelFile,
    encoded_prompts: &[EncodedPrompt],
) -> Result<Value> {
    let Generation { max_tokens, sampling, stop, ignore_end, .. } = model.usual_defaults();
    let engine = model.engine();
    let config = &engine.info().config;
    // Floats are stored as text, so that they compare equal after a round trip through JSON.
    let numbers = |values: &[f32]| Vec::from_iter(values.iter().map(f32::to_string)).join(" ");
    let cuts_an_answer = encoded_prompts
        .iter()
        .any(|encoded| max_tokens.is_none_or(|tokens| tokens >= engine.window() - encoded.tokens.len()));
    let mut settings = json!({
        "target": format!("{:032x}", target.fingerprint()?),
        "kv": config.attention.types.to_string(),
        "prompts": format!("{:032x}", hash(&encoded_prompts.iter().map(|encoded| encoded.tokens.clone()).collect())),
        "answer_tokens": max_tokens,
        "window": cuts_an_answer.then(|| engine.window()),
        "seed": sampling.seed,
        "temperature": numbers(&[sampling.temperature]),
        "cuts": [sampling.top_k, numbers(&[sampling.top_p, sampling.min_p])],
        "penalties": [numbers(&[sampling.repeat_penalty, sampling.presence_penalty, sampling.frequency_penalty]), sampling.penalty_window],
        "biases": Vec::from_iter(sampling.logit_bias.iter().map(|(token, bias)| format!("{token}{bias:+}"))),
        "stop": stop,
        "ignore_eos": ignore_end,
    });
    let further_samplers = |sampling: &Sampling| {
        json!({
            "order": Vec::from_iter(sampling.samplers.iter().map(|kind| kind.name())),
            "cuts": [sampling.min_keep, numbers(&[sampling.typical_p, sampling.top_n_sigma])],
            "xtc": numbers(&[sampling.xtc_probability, sampling.xtc_threshold]),
            "dry": [numbers(&[sampling.dry_multiplier, sampling.dry_base]), sampling.dry_allowed_length, sampling.dry_window],
            "breakers": sampling.dry_sequence_breakers,
        })
    };
    // Left out at their defaults, so that a folder from a version without them can be resumed.
    if further_samplers(sampling) != further_samplers(&Sampling::default()) {
        settings["samplers"] = further_samplers(sampling);
    }
    let facts = json!({
        "blocks": config.blocks,
        "vocabulary": config.vocabulary,
        "shards": encoded_prompts.len().div_ceil(PROMPTS_PER_FILE),
        "identity": format!("{:032x}", hash(&json!([own, settings]))),
        "path": std::path::absolute(&model.path)?.to_string_lossy(),
    });
    let parts = [json!({"version": folder::VERSION}), own, settings, facts];
    Ok(parts.iter().filter_map(Value::as_object).flat_map(Clone::clone).collect())
}

fn file_name(index: usize) -> String {
    format!("{}{:05}.safetensors", folder::TEXTS_PREFIX, index / PROMPTS_PER_FILE)
}

/// Answers the prompts whose files are missing, and writes each file once its prompts are done. The batch stays full
/// across the boundaries between files.
fn answer_all(
    model: &LoadedModel,
    encoded_prompts: &[EncodedPrompt],
    widths: RowWidths,
    folder: &Folder,
) -> Result<()> {
    let engine = model.engine();
    let missing = Vec::from_iter((0..encoded_prompts.len()).filter(|&index| !folder.has(&file_name(index))));
    if missing.len() < encoded_prompts.len() {
        log::info!("{} of them have been answered already", encoded_prompts.len() - missing.len());
    }
    let bar = progress::prompts_bar(missing.len());
    let start = Instant::now();
    let (sender, events) = mpsc::channel();
    let mut waiting = missing.into_iter();
    let mut running = BTreeMap::new();
    let mut finished = BTreeMap::new();
    let mut tokens = 0;
    loop {
        for index in waiting.by_ref().take(engine.capacity().parallel - running.len()) {
            let encoded = &encoded_prompts[index];
            let sender = sender.clone();
            let ticket = engine.submit(request(model, encoded, index, widths), move |event| {
                _ = sender.send((index, event))
            })?;
            running.insert(index, (Transcript::new(widths, &encoded.tokens, encoded.is_held_out), ticket));
        }
        if running.is_empty() {
            log::info!("recorded {tokens} tokens of answers in {:.0} s", start.elapsed().as_secs_f64());
            return Ok(());
        }
        let (index, event) = events.recv()?;
        let (transcript, _) = running.get_mut(&index).expect("no event follows the last");
        match event {
            Event::Token(token) => transcript.add_token(&token),
            Event::States(states) => transcript.add_states(&states),
            Event::Failed(error) => return Err(error).context(format!("cannot answer prompt {}", index + 1)),
            Event::Done(summary) => {
                tokens += summary.generated_tokens;
                bar.inc(1);
                finished.extend(running.remove(&index).map(|(transcript, _)| (index, transcript)));
                let first = index - index % PROMPTS_PER_FILE;
                let members = first..encoded_prompts.len().min(first + PROMPTS_PER_FILE);
                if finished.range(members.clone()).count() == members.len() {
                    let all = Vec::from_iter(members.filter_map(|index| finished.remove(&index)));
                    folder.write_if_missing(&file_name(index), |out| Transcript::write_all(&all, out))?;
                }
            }
            Event::Progress(_) | Event::PromptScores(_) | Event::Preempted => {}
        }
    }
}

fn request(model: &LoadedModel, encoded: &EncodedPrompt, index: usize, widths: RowWidths) -> Request {
    let mut generation =
        Generation { choice: index, log_probabilities: Some(widths.top), ..model.usual_defaults().clone() };
    if encoded.is_held_out {
        generation.sampling.temperature = 0.0;
    }
    let mut request = Request::new(encoded.tokens.clone(), generation);
    request.output.states = widths.width > 0;
    request
}
