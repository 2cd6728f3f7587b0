//! `shohin bench`: llama-bench's tests, each compared with this machine's bandwidth and arithmetic limits.

mod case;
mod profile;
mod report;
mod stand_in;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use shohin_runtime::{Options, Runtime};

use self::case::TestCase;
use self::profile::Machine;
use self::report::Row;
use self::stand_in::StandInArgs;
use crate::model_args::{ModelArgs, thread_count};

#[derive(clap::Args)]
pub struct Args {
    /// Prompt tokens to read; 0 skips the test. This and the next four take lists, as in 128,512
    #[arg(short = 'p', long, value_name = "N", value_delimiter = ',', default_value = "512")]
    n_prompt: Vec<u32>,
    /// Decoding steps to take; 0 skips the test
    #[arg(short = 'n', long, value_name = "N", value_delimiter = ',', default_value = "128")]
    n_gen: Vec<u32>,
    /// Tokens already in the context
    #[arg(short = 'd', long, value_name = "N", value_delimiter = ',', default_value = "0")]
    n_depth: Vec<u32>,
    /// Rows in a decoding step, each with logits, as when drafts are verified
    #[arg(long, value_name = "N", value_delimiter = ',', default_value = "1", value_parser = clap::value_parser!(u32).range(1..))]
    rows: Vec<u32>,
    /// Threads; -1 is one for each physical performance core
    #[arg(short, long, value_name = "N", value_delimiter = ',', default_value = "-1")]
    threads: Vec<i64>,
    /// Times to repeat each test
    #[arg(short, long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    repetitions: u32,
    /// Also time each operation on one thread, and project the speed of 8, 16 and 64 threads
    #[arg(long)]
    profile: bool,
    /// The memory bandwidth, in GB/s, of the machine to project for [default: it grows with the threads]
    #[arg(long, value_name = "GBS", requires = "profile", value_parser = clap::value_parser!(u32).range(1..))]
    bandwidth: Option<u32>,
    /// How to print the results
    #[arg(short, long, value_name = "FORMAT", default_value = "md")]
    output: Format,
    #[command(flatten)]
    stand_in: StandInArgs,
    #[command(flatten)]
    model: ModelArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Md,
    Json,
    Jsonl,
}

impl Args {
    fn cases(&self) -> Vec<TestCase> {
        let sizes = |list: &[u32]| list.iter().map(|&size| size as usize).collect::<Vec<_>>();
        let mut cases = Vec::new();
        for depth in sizes(&self.n_depth) {
            cases.extend(sizes(&self.n_prompt).into_iter().map(|prompt| TestCase {
                prompt,
                steps: 0,
                rows: 1,
                depth,
            }));
            for steps in sizes(&self.n_gen) {
                cases.extend(sizes(&self.rows).into_iter().map(|rows| TestCase {
                    prompt: 0,
                    steps,
                    rows,
                    depth,
                }));
            }
        }
        cases.retain(|case| case.prompt + case.steps > 0);
        cases
    }
}

pub fn main(args: &Args) -> Result<()> {
    let cases = args.cases();
    ensure!(!cases.is_empty(), "there is nothing to time; give -p or -n above 0");
    let longest = cases.iter().map(|case| case.context()).max().unwrap_or(0);

    let barrier_seconds = args.profile.then(shohin_cpu::barrier_seconds).transpose()?;
    let bandwidth = args.bandwidth.map(|gigabytes| 1e9 * f64::from(gigabytes));

    let mut rows = Vec::new();
    for &threads in &args.threads {
        let mut path = PathBuf::new();
        let open = |options: &Options| {
            let files = args.stand_in.files()?.map_or_else(|| args.model.source.open(options), Ok)?;
            let workload = files.workload(options)?;
            let config = &workload.model.config;
            ensure!(!config.is_encoder(), shohin_engine::Error::OnlyEmbeddings);
            let context = config.trained_context;
            ensure!(
                longest <= context,
                "the tests need {longest} tokens and the model's context is {context}; make them shorter"
            );
            path.clone_from(&files.model.path);
            Ok(files)
        };
        // A GPU is only asked for the memory that the tests need.
        let mut loaded = args.model.load_bare(&Runtime::default(), open, threads, longest)?;
        let machine = barrier_seconds.map(|barrier_seconds| Machine {
            threads: thread_count(threads),
            barrier_seconds,
            bandwidth,
        });
        let timings = case::time_all(&mut *loaded.model, &cases, args.repetitions, machine)?;
        for (case, timings) in cases.iter().zip(timings) {
            rows.push(Row::new(
                &path,
                loaded.packing.clone(),
                loaded.model.info(),
                thread_count(threads),
                *case,
                timings,
            ));
        }
    }

    let mut out = io::stdout().lock();
    match args.output {
        Format::Md => report::write_tables(&mut out, &rows)?,
        Format::Json => writeln!(out, "{}", serde_json::to_string_pretty(&rows)?)?,
        Format::Jsonl => rows.iter().try_for_each(|row| writeln!(out, "{}", serde_json::to_string(row)?))?,
    }
    Ok(())
}
