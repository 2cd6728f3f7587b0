//! `shohin draft data`.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use indicatif::HumanBytes;
use serde::Serialize;
use serde_json::{Value, json};
use shohin_engine::{Blueprint, Config, Engine, Event, Request, Token};
use shohin_formats::ModelFile;
use twox_hash::XxHash3_128;

use super::folder::{self, Folder};
use super::prompts::{self, Prompt};
use super::transcript::{Columns, Transcript};
use crate::cli::engine_args::EngineArgs;
use crate::{Error, loading, progress};

/// What is lost if it is stopped.
const PROMPTS_IN_A_FILE: usize = 32;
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

struct Question {
    tokens: Vec<Token>,
    is_held_out: bool,
}

pub fn main(args: Args) -> Result<()> {
    let Args { prompts, output, kinds, taps, top, held_out, engine: mut flags } = args;
    flags.assume(DEFAULT_ANSWER_TOKENS, None);
    let (prompts, kinds) = (prompts::read(&prompts)?, BTreeSet::from_iter(kinds));
    let (source, mut options) = flags.resolve()?;
    let target = loading::open(&source.path, options.weight_type, options.tokenizer.as_deref())?;
    let config = Blueprint::new(&target).map_err(|error| Error::of_loading(&source.path, error))?.config;
    let (taps, has_states) =
        (choose_taps(&kinds, taps, &config)?, kinds.iter().any(|&kind| kind != Kind::Lora));
    let columns =
        Columns { top: top.into(), width: if has_states { config.width } else { 0 }, taps: taps.len() };
    options.taps = has_states.then(|| taps.clone());
    // States are only to be had from tokens that are read.
    options.prefix_cache &= !has_states;
    let engine = flags.start_with(&source, &options)?;

    let questions = questions(&engine, &prompts, held_out)?;
    let answer_tokens = engine
        .request(Vec::new())
        .max_tokens
        .filter(|&tokens| tokens > 1)
        .context("-n must be at least 2")?;
    let most_tokens = questions
        .iter()
        .map(|question| question.tokens.len().saturating_add(answer_tokens).min(engine.window()))
        .sum();
    let ends_bytes =
        folder::ends(&target).iter().filter(|_| has_states).map(|entry| entry.bytes()).sum::<usize>();
    log::info!(
        "{} prompts, {} of them held out, will take up to {} in {}: {} for each of at most {most_tokens} tokens",
        questions.len(),
        questions.iter().filter(|question| question.is_held_out).count(),
        HumanBytes((columns.bytes(most_tokens) + ends_bytes) as u64),
        output.display(),
        HumanBytes(columns.bytes(1) as u64),
    );

    let own = json!({"kinds": kinds, "taps": taps, "top": top, "held_out": held_out});
    let folder = Folder::open(&output, &manifest(own, &engine, (&source.path, &target), &questions)?)?;
    let held_out = prompts.iter().zip(&questions).filter(|(_, question)| question.is_held_out);
    folder.provide(folder::HELD_OUT, |out| {
        Ok(out.write_all(String::from_iter(held_out.map(|(prompt, _)| prompt.to_line())).as_bytes())?)
    })?;
    folder.provide_metadata(&target)?;
    if has_states {
        folder.provide_ends(&target, options.threads.unwrap_or(1))?;
    }
    answer_all(&engine, &questions, columns, &folder)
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

/// Prompts are held out by a hash of their text, so that two copies of one go the same way.
fn questions(engine: &Engine, prompts: &[Prompt], percent: u8) -> Result<Vec<Question>> {
    let key = |prompt: &Prompt| hash(&json!(prompt.messages));
    let distinct = BTreeSet::from_iter(prompts.iter().map(key));
    let count = (distinct.len() * usize::from(percent)).div_ceil(100);
    let held_out =
        BTreeSet::from_iter(distinct.into_iter().take(count).chain(prompts::built_in().iter().map(key)));
    let question = |prompt| {
        Ok(Question { is_held_out: held_out.contains(&key(prompt)), tokens: prompt.tokens(engine)? })
    };
    prompts.iter().map(question).collect()
}

/// All that the files depend on, but for the device.
fn manifest(
    own: Value,
    engine: &Engine,
    (path, target): (&Path, &ModelFile),
    questions: &[Question],
) -> Result<Value> {
    let (Request { max_tokens, sampling, stop, ignore_end, .. }, config) =
        (engine.request(Vec::new()), &engine.info().config);
    // As text, which always reads back the same.
    let numbers = |values: &[f32]| Vec::from_iter(values.iter().map(f32::to_string)).join(" ");
    let cuts_an_answer = questions
        .iter()
        .any(|question| max_tokens.is_none_or(|tokens| tokens >= engine.window() - question.tokens.len()));
    let settings = json!({
        "target": format!("{:032x}", target.fingerprint()?),
        "kv": config.attention.types.to_string(),
        "prompts": format!("{:032x}", hash(&questions.iter().map(|question| question.tokens.clone()).collect())),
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
    let facts = json!({
        "blocks": config.blocks,
        "vocabulary": config.vocabulary,
        "shards": questions.len().div_ceil(PROMPTS_IN_A_FILE),
        "identity": format!("{:032x}", hash(&json!([own, settings]))),
        "path": std::path::absolute(path)?.to_string_lossy(),
    });
    let parts = [json!({"version": folder::VERSION}), own, settings, facts];
    Ok(parts.iter().filter_map(Value::as_object).flat_map(Clone::clone).collect())
}

fn file_name(index: usize) -> String {
    format!("{}{:05}.safetensors", folder::TEXTS_PREFIX, index / PROMPTS_IN_A_FILE)
}

/// Keeps the batch full across the edges of files.
fn answer_all(engine: &Engine, questions: &[Question], columns: Columns, folder: &Folder) -> Result<()> {
    let missing = Vec::from_iter((0..questions.len()).filter(|&index| !folder.has(&file_name(index))));
    if missing.len() < questions.len() {
        log::info!("{} of them have been answered already", questions.len() - missing.len());
    }
    let (bar, start, (sender, events)) =
        (progress::of_prompts(missing.len()), Instant::now(), mpsc::channel());
    let (mut waiting, mut running, mut finished, mut tokens) =
        (missing.into_iter(), BTreeMap::new(), BTreeMap::new(), 0);
    loop {
        for index in waiting.by_ref().take(engine.capacity().parallel - running.len()) {
            let (question, sender) = (&questions[index], sender.clone());
            let ticket = engine.submit(request(engine, question, index, columns), move |event| {
                _ = sender.send((index, event))
            })?;
            running.insert(index, (Transcript::new(columns, &question.tokens, question.is_held_out), ticket));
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
                let first = index - index % PROMPTS_IN_A_FILE;
                let members = first..questions.len().min(first + PROMPTS_IN_A_FILE);
                if finished.range(members.clone()).count() == members.len() {
                    let all = Vec::from_iter(members.filter_map(|index| finished.remove(&index)));
                    folder.provide(&file_name(index), |out| Ok(Transcript::write_all(&all, out)?))?;
                }
            }
            Event::Progress(_) | Event::PromptScores(_) => {}
        }
    }
}

fn request(engine: &Engine, question: &Question, index: usize, columns: Columns) -> Request {
    let mut request = engine.request(question.tokens.clone());
    (request.choice, request.log_probabilities, request.reports_states) =
        (index, Some(columns.top), columns.width > 0);
    if question.is_held_out {
        request.sampling.temperature = 0.0;
    }
    request
}
