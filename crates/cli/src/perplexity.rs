//! `shohin perplexity`, by llama-perplexity's method. The text is cut into chunks, each run with an empty context.
//! Only the second half of a chunk is scored, so that every scored token has some context.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Parser;
use shohin_engine::{Model, Sequence, Span, Token, log_sum_exp};
use shohin_runtime::Runtime;
use shohin_text::Specials;

use crate::model_args::ModelArgs;
use crate::statistics::Samples;
use crate::{flags, text_input};

#[derive(clap::Args)]
pub struct Args {
    /// The text; - is standard input
    #[arg(short, long, value_name = "PATH")]
    file: PathBuf,
    /// Tokens in a chunk
    #[arg(short, long, value_name = "N", default_value_t = 512)]
    ctx_size: usize,
    /// The most chunks to score; -1 is all
    #[arg(long, value_name = "N", default_value_t = -1)]
    chunks: i64,
    /// Also give the KL divergence from a reference: another model's path, or the flags by which the
    /// reference differs, such as "--weight-type f32"
    #[arg(long, value_name = "PATH|FLAGS", allow_hyphen_values = true)]
    kl_against: Option<String>,
    /// Threads; -1 is one for each physical performance core
    #[arg(short, long, value_name = "N", default_value_t = -1)]
    threads: i64,
    #[command(flatten)]
    model: ModelArgs,
}

#[derive(Parser)]
struct ReferenceFlags {
    #[command(flatten)]
    model: ModelArgs,
}

pub fn main(args: &Args) -> Result<()> {
    let length = args.ctx_size;
    ensure!(
        length >= 4 && args.chunks != 0,
        "there is nothing to score; -c must be at least 4, and --chunks not 0"
    );
    let text = text_input::read(&args.file)?;
    let reference = args.kl_against.as_deref().map(|given| reference_args(given, &args.model)).transpose()?;
    let runtime = Runtime::default();
    let load = |model: &ModelArgs| -> Result<_> {
        let loaded = model.load_bare(&runtime, |options| model.source.open(options), args.threads, length)?;
        let tokens = loaded.vocabulary.encode_prompt(&text, Specials::Literal)?;
        Ok((
            ScoredModel { model: loaded.model, sequence: Sequence::default() },
            tokens,
            loaded.vocabulary.bos_token(),
        ))
    };

    let (tested, tokens, bos) = load(&args.model)?;
    ensure!(
        tokens.len() >= length,
        "the text has {} tokens and a chunk needs {length}; use more text or a smaller -c",
        tokens.len()
    );
    let mut scorer = Scorer { models: vec![tested], scores: Scores::default() };
    if let Some(reference) = &reference {
        let (reference, reference_tokens, _) = load(reference)?;
        let sizes = [&reference, &scorer.models[0]].map(|scored| scored.model.info().config.vocabulary);
        ensure!(
            reference_tokens == tokens && sizes[0] == sizes[1],
            "the two models have different vocabularies; compare two of one family"
        );
        scorer.models.push(reference);
    }

    let chunks = tokens.chunks_exact(length).take(args.chunks.try_into().unwrap_or(usize::MAX));
    log::info!("scoring {} chunks of {length} tokens", chunks.len());
    let mut out = io::stdout();
    for (number, chunk) in (1..).zip(chunks) {
        let mut chunk = chunk.to_vec();
        chunk[0] = bos.unwrap_or(chunk[0]);
        scorer.score(&chunk)?;
        write!(out, "[{number}]{:.4},", scorer.scores.nll.mean().exp())?;
        out.flush()?;
    }
    Ok(scorer.scores.write(&mut out)?)
}

fn reference_args(given: &str, tested: &ModelArgs) -> Result<ModelArgs> {
    let words = if given.starts_with('-') {
        shlex::split(given).context("--kl-against has an unclosed quote")?
    } else {
        vec!["--model".to_owned(), given.to_owned()]
    };
    let reference: ReferenceFlags = flags::parse(["--kl-against".to_owned()].into_iter().chain(words))
        .map_err(|error| {
            anyhow!(
                "in --kl-against: {}",
                error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ")
            )
        })?;
    Ok(reference.model.with_defaults_from(tested))
}

struct ScoredModel {
    model: Box<dyn Model>,
    sequence: Sequence,
}

/// Runs the model under test, and any reference model, over the same tokens.
struct Scorer {
    models: Vec<ScoredModel>,
    scores: Scores,
}

impl Scorer {
    fn score(&mut self, chunk: &[Token]) -> Result<()> {
        let (context, scored) = chunk.split_at(chunk.len() / 2);
        for ScoredModel { model, sequence } in &mut self.models {
            sequence.truncate(0);
            model.extend(sequence, context)?;
        }
        let scored_rows =
            self.models.iter().map(|scored| scored.model.info().logit_rows).fold(usize::MAX, usize::min);
        for (tokens, next_tokens) in
            scored[..scored.len() - 1].chunks(scored_rows).zip(scored[1..].chunks(scored_rows))
        {
            for ScoredModel { model, sequence } in &mut self.models {
                model.run(&mut [Span {
                    sequence,
                    tokens,
                    logits: tokens.len(),
                    tentative: false,
                    image: None,
                }])?;
                model.accept(sequence, tokens.len());
            }
            for (row, &next) in next_tokens.iter().enumerate() {
                let reference = self.models.get(1).map(|scored| scored.model.logits(row)).transpose()?;
                self.scores.add(next, self.models[0].model.logits(row)?, reference);
            }
        }
        Ok(())
    }
}

/// One sample for each scored token. All but `nll`, the negative log-likelihood, stay empty without a reference.
#[derive(Default)]
struct Scores {
    nll: Samples,
    reference_nll: Samples,
    divergence: Samples,
    same_top: Samples,
}

impl Scores {
    fn add(&mut self, next: Token, logits: &[f32], reference: Option<&[f32]>) {
        let tested = log_probabilities(logits);
        self.nll.0.push(-tested[next as usize]);
        if let Some(reference) = reference.map(log_probabilities) {
            self.reference_nll.0.push(-reference[next as usize]);
            self.divergence.0.push(reference.iter().zip(&tested).map(|(p, q)| p.exp() * (p - q)).sum());
            let top = |row: &[f64]| (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b]));
            self.same_top.0.push((top(&tested) == top(&reference)).into());
        }
    }

    fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let perplexity = |nll: &Samples| {
            let value = nll.mean().exp();
            format!("PPL = {value:.4} +/- {:.5}", value * nll.error_of_mean())
        };
        writeln!(out)?;
        if !self.divergence.0.is_empty() {
            writeln!(out, "Reference: {}", perplexity(&self.reference_nll))?;
            writeln!(
                out,
                "Mean KLD: {:.6} +/- {:.6}",
                self.divergence.mean(),
                self.divergence.error_of_mean()
            )?;
            writeln!(out, "Maximum KLD: {:.6}", self.divergence.max())?;
            writeln!(out, "Same top token: {:.2}%", 100.0 * self.same_top.mean())?;
        }
        writeln!(out, "Final estimate: {}", perplexity(&self.nll))
    }
}

fn log_probabilities(logits: &[f32]) -> Vec<f64> {
    let normaliser = log_sum_exp(logits);
    logits.iter().map(|&logit| f64::from(logit) - normaliser).collect()
}
