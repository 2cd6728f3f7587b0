//! `shohin perplexity`, by llama-perplexity's method: the text is cut into chunks that each start from
//! nothing, and the second half of each is scored, so that every scored token has some context.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Parser;
use shohin_engine::{Model, Sequence, Span, Token, log_sum_exp};
use shohin_text::Specials;

use super::model_args::ModelArgs;
use super::statistics::Samples;
use super::{flags, text_input};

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
    let load = |model: &ModelArgs| -> Result<_> {
        let loaded = model.load(&model.source.resolve()?, args.threads, length)?;
        let tokens = loaded.language.encode_prompt(&text, Specials::Literal)?;
        Ok((
            Reader { model: loaded.model, sequence: Sequence::default() },
            tokens,
            loaded.language.opening_token(),
        ))
    };

    let (tested, tokens, opening) = load(&args.model)?;
    ensure!(
        tokens.len() >= length,
        "the text has {} tokens and a chunk needs {length}; use more text or a smaller -c",
        tokens.len()
    );
    let mut scorer = Scorer { readers: vec![tested], scores: Scores::default() };
    if let Some(reference) = &reference {
        let (reference, its_tokens, _) = load(reference)?;
        let sizes = [&reference, &scorer.readers[0]].map(|reader| reader.model.info().config.vocabulary);
        ensure!(
            its_tokens == tokens && sizes[0] == sizes[1],
            "the two models have different vocabularies; compare two of one family"
        );
        scorer.readers.push(reference);
    }

    let chunks = tokens.chunks_exact(length).take(args.chunks.try_into().unwrap_or(usize::MAX));
    log::info!("scoring {} chunks of {length} tokens", chunks.len());
    let mut out = io::stdout();
    for (number, chunk) in (1..).zip(chunks) {
        let mut chunk = chunk.to_vec();
        chunk[0] = opening.unwrap_or(chunk[0]);
        scorer.score(&chunk)?;
        write!(out, "[{number}]{:.4},", scorer.scores.surprise.mean().exp())?;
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
    Ok(reference.model.over(tested))
}

struct Reader {
    model: Box<dyn Model>,
    sequence: Sequence,
}

/// The model under test, and the reference if there is one, reading in step.
struct Scorer {
    readers: Vec<Reader>,
    scores: Scores,
}

impl Scorer {
    fn score(&mut self, chunk: &[Token]) -> Result<()> {
        let (context, scored) = chunk.split_at(chunk.len() / 2);
        for Reader { model, sequence } in &mut self.readers {
            sequence.truncate(0);
            model.extend(sequence, context)?;
        }
        let step_rows =
            self.readers.iter().map(|reader| reader.model.info().step_rows).fold(usize::MAX, usize::min);
        for (tokens, next_tokens) in
            scored[..scored.len() - 1].chunks(step_rows).zip(scored[1..].chunks(step_rows))
        {
            for Reader { model, sequence } in &mut self.readers {
                model.run(&mut [Span { sequence, tokens, logits: tokens.len(), tentative: false }])?;
                model.accept(sequence, tokens.len());
            }
            for (row, &next) in next_tokens.iter().enumerate() {
                let reference = self.readers.get(1).map(|reader| reader.model.logits(row)).transpose()?;
                self.scores.add(next, self.readers[0].model.logits(row)?, reference);
            }
        }
        Ok(())
    }
}

/// One sample of each for every scored token; the last three only with a reference.
#[derive(Default)]
struct Scores {
    surprise: Samples,
    reference_surprise: Samples,
    divergence: Samples,
    same_top: Samples,
}

impl Scores {
    fn add(&mut self, next: Token, logits: &[f32], reference: Option<&[f32]>) {
        let tested = log_probabilities(logits);
        self.surprise.0.push(-tested[next as usize]);
        if let Some(reference) = reference.map(log_probabilities) {
            self.reference_surprise.0.push(-reference[next as usize]);
            self.divergence.0.push(reference.iter().zip(&tested).map(|(p, q)| p.exp() * (p - q)).sum());
            let top = |row: &[f64]| (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b]));
            self.same_top.0.push((top(&tested) == top(&reference)).into());
        }
    }

    fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let perplexity = |surprise: &Samples| {
            let value = surprise.mean().exp();
            format!("PPL = {value:.4} +/- {:.5}", value * surprise.error_of_mean())
        };
        writeln!(out)?;
        if !self.divergence.0.is_empty() {
            writeln!(out, "Reference: {}", perplexity(&self.reference_surprise))?;
            writeln!(
                out,
                "Mean KLD: {:.6} +/- {:.6}",
                self.divergence.mean(),
                self.divergence.error_of_mean()
            )?;
            writeln!(out, "Maximum KLD: {:.6}", self.divergence.max())?;
            writeln!(out, "Same top token: {:.2}%", 100.0 * self.same_top.mean())?;
        }
        writeln!(out, "Final estimate: {}", perplexity(&self.surprise))
    }
}

fn log_probabilities(logits: &[f32]) -> Vec<f64> {
    let normaliser = log_sum_exp(logits);
    logits.iter().map(|&logit| f64::from(logit) - normaliser).collect()
}
