//! `shohin draft eval`. Each prompt is answered with no drafts, with drafts of one depth, and as the engine would choose.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::mpsc;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::Serialize;
use shohin_engine::{DraftLimits, Engine, Error, Event, Generation, Request, Token};
use shohin_hub::progress;
use shohin_runtime::{LoadedModel, Runtime};

use super::{folder, prompts};
use crate::engine_args::EngineArgs;

const DEFAULT_ANSWER_TOKENS: i64 = 128;

#[derive(clap::Args)]
#[command(
    after_help = "An answer has at most 128 tokens, at temperature 0, unless -n and --temp say otherwise. The lookup is off."
)]
pub struct Args {
    /// A folder from `draft data`, for the prompts that it held out; or a file of prompts [default: 36 built-in ones]
    #[arg(long, value_name = "DIR|FILE")]
    prompts: Option<PathBuf>,
    /// The most prompts of each kind
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    limit: Option<u32>,
    /// Tokens in each draft, where agreement is measured
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..=31))]
    depth: u8,
    /// How to print the results
    #[arg(short, long, value_name = "FORMAT", default_value = "md")]
    output: Format,
    #[command(flatten)]
    engine: EngineArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Md,
    Json,
}

#[derive(Default)]
struct Answer {
    tokens: Vec<Token>,
    /// The time from the first token to the last.
    seconds: f64,
    /// The number of accepted draft tokens, for each step that had a draft.
    rounds: Vec<usize>,
}

/// The answers to one prompt with no drafts, with drafts of the fixed depth, and with adaptive drafts.
type Comparison = [Answer; 3];

#[derive(Serialize)]
struct Row {
    kind: String,
    prompts: usize,
    rounds: usize,
    /// For each depth, the share of accepted tokens among the steps whose earlier draft tokens were all accepted.
    agreement: Vec<f64>,
    tokens_a_round: f64,
    plain_tokens_a_second: f64,
    fixed_speed_up: f64,
    adaptive_speed_up: f64,
}

pub fn main(Args { prompts, limit, depth, output, engine: mut flags }: Args) -> Result<()> {
    let file = prompts.map(|path| if path.is_dir() { path.join(folder::HELD_OUT) } else { path });
    let mut prompts = file.map_or_else(|| Ok(prompts::built_in()), |path| prompts::read(&path))?;
    let mut counts = BTreeMap::new();
    prompts.retain(|prompt| {
        *counts.entry(prompt.kind.clone()).and_modify(|count| *count += 1).or_insert(1)
            <= limit.unwrap_or(u32::MAX)
    });
    flags.default_to(DEFAULT_ANSWER_TOKENS, Some(0.0));
    let mut spec = flags.resolve(None)?;
    spec.options.lookup = false;
    spec.options.prefix_cache = false;
    let model = flags.load(&Runtime::default(), &spec)?;
    let engine = model.engine();
    ensure!(engine.speculates(), "there is no drafter to measure; name one with -md or -hfd");
    let mut depth = usize::from(depth);
    if let Some(most) =
        engine.info().drafter.as_ref().and_then(|drafter| drafter.block).filter(|&most| most < depth)
    {
        log::warn!("this drafter guesses at most {most} tokens, so that is the depth");
        depth = most;
    }

    let encoded_prompts = prompts.iter().map(|prompt| prompt.tokens(&model)).collect::<Result<Vec<_>>>()?;
    let bar = progress::prompts_bar(prompts.len());
    let mut by_kind = BTreeMap::<_, Vec<_>>::new();
    for (index, (prompt, tokens)) in prompts.iter().zip(encoded_prompts).enumerate() {
        by_kind.entry(prompt.kind.as_str()).or_default().push(compare(&model, &tokens, depth, index)?);
        bar.inc(1);
    }
    drop(bar);
    let mut rows =
        Vec::from_iter(by_kind.iter().map(|(kind, comparisons)| Row::new(kind, comparisons.iter(), depth)));
    let all = Row::new("all", by_kind.values().flatten(), depth);
    ensure!(
        all.rounds > 0,
        "no draft of {depth} tokens was made; lower --depth, or raise -n, -ub or --cache-ram"
    );
    rows.push(all);
    match output {
        Format::Md => Ok(write_table(&mut io::stdout().lock(), &rows, depth)?),
        Format::Json => Ok(writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&rows)?)?),
    }
}

/// Answers a prompt in all three ways. The order rotates with `turn`, so that drift in the machine's speed affects
/// the three alike.
fn compare(model: &LoadedModel, tokens: &[Token], depth: usize, turn: usize) -> Result<Comparison> {
    let exactly = |depth| {
        let mut limits = DraftLimits::default();
        limits.min_tokens = depth;
        limits.max_tokens = depth;
        limits
    };
    let limits = [exactly(0), exactly(depth), model.usual_defaults().drafts];
    let mut comparison = Comparison::default();
    for mode in (turn..turn + 3).map(|mode| mode % 3) {
        let generation = Generation { drafts: limits[mode], ..model.usual_defaults().clone() };
        comparison[mode] = answer(model.engine(), Request::new(tokens.to_vec(), generation))?;
    }
    ensure!(
        comparison.iter().all(|answer| answer.tokens == comparison[0].tokens),
        "drafts have changed an answer, which is a bug; please report it"
    );
    Ok(comparison)
}

fn answer(engine: &Engine, request: Request) -> Result<Answer> {
    let (sender, events) = mpsc::channel();
    let mut answer = Answer::default();
    let mut drafted = 0;
    let mut accepted = 0;
    let _ticket = engine.submit(request, move |event| _ = sender.send(event))?;
    for event in events {
        match event {
            Event::Token(token) => answer.tokens.push(token.id),
            // The last step is left out: the end of the answer cuts its draft short, however good the draft is.
            Event::Progress(now) => {
                if now.drafted_tokens > drafted {
                    answer.rounds.push(now.accepted_tokens - accepted);
                }
                drafted = now.drafted_tokens;
                accepted = now.accepted_tokens;
            }
            Event::Done(summary) => {
                return Ok(Answer { seconds: summary.generation_time.as_secs_f64(), ..answer });
            }
            Event::Failed(error) => return Err(error.into()),
            Event::PromptScores(_) | Event::States(_) | Event::Preempted => {}
        }
    }
    Err(Error::Stopped.into())
}

impl Row {
    fn new<'a>(kind: &str, comparisons: impl Iterator<Item = &'a Comparison> + Clone, depth: usize) -> Self {
        let ratio = |part: f64, whole: f64| if whole > 0.0 { part / whole } else { 0.0 };
        let [plain, fixed, adaptive] =
            [0, 1, 2].map(|mode| comparisons.clone().map(|comparison| comparison[mode].seconds).sum());
        let rounds =
            Vec::from_iter(comparisons.clone().flat_map(|comparison| comparison[1].rounds.iter().copied()));
        let reaching = |depth: usize| rounds.iter().filter(|&&accepted| accepted >= depth).count() as f64;
        let tokens: usize =
            comparisons.clone().map(|comparison| comparison[0].tokens.len().saturating_sub(1)).sum();
        Self {
            kind: kind.to_owned(),
            prompts: comparisons.count(),
            rounds: rounds.len(),
            agreement: (1..=depth).map(|depth| ratio(reaching(depth), reaching(depth - 1))).collect(),
            tokens_a_round: ratio((0..=depth).map(reaching).sum(), reaching(0)),
            plain_tokens_a_second: ratio(tokens as f64, plain),
            fixed_speed_up: ratio(plain, fixed),
            adaptive_speed_up: ratio(plain, adaptive),
        }
    }
}

fn write_table(out: &mut impl Write, rows: &[Row], depth: usize) -> io::Result<()> {
    writeln!(
        out,
        "| kind | prompts | rounds | agreement by depth | tokens a round | plain tokens/s | at depth {depth} | adaptive |"
    )?;
    writeln!(out, "|---|---|---|---|---|---|---|---|")?;
    rows.iter().try_for_each(|row| {
        let agreement = Vec::from_iter(row.agreement.iter().map(|share| format!("{share:.3}"))).join(" / ");
        let Row { kind, prompts, rounds, tokens_a_round, plain_tokens_a_second, fixed_speed_up, adaptive_speed_up, .. } = row;
        writeln!(
            out,
            "| {kind} | {prompts} | {rounds} | {agreement} | {tokens_a_round:.2} | {plain_tokens_a_second:.1} \
             | {fixed_speed_up:.2}x | {adaptive_speed_up:.2}x |"
        )
    })
}
