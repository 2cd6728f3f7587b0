//! The commands of the `shohin` binary.

mod bench;
mod cache;
mod chat_args;
mod connect;
mod convert;
mod device_args;
mod doctor;
mod draft;
mod engine_args;
mod examples;
mod flags;
mod ignored_args;
mod inspect;
mod kv_args;
mod line_queue;
mod logger;
mod media_args;
mod model_args;
mod model_name;
mod models;
mod output_file;
mod perplexity;
mod run;
mod sampling_args;
mod serve;
mod server_address;
mod speculation_args;
mod statistics;
mod table;
mod text_input;
mod tokenizer;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use log::LevelFilter;
use shohin_runtime::FLAGS;

/// Runs the 1-bit and ternary Bonsai language models. Faster, never different.
#[derive(Parser)]
#[command(name = "shohin", version, arg_required_else_help = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    /// List the GPUs that --device can name, and do nothing else
    #[arg(long, global = true)]
    list_devices: bool,
    /// Print errors and warnings only
    #[arg(short, long, global = true, help_heading = "Log")]
    quiet: bool,
    /// Print errors only
    #[arg(long, global = true, help_heading = "Log")]
    log_disable: bool,
    /// Print more, such as where a prompt left the cached one
    #[arg(short, long, alias = "log-verbose", global = true, help_heading = "Log", overrides_with = "quiet")]
    verbose: bool,
    /// Add the log to this file too
    #[arg(long, global = true, help_heading = "Log", value_name = "PATH")]
    log_file: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Answer one prompt, or chat
    Run(Box<run::Args>),
    /// Serve a chat page, and the APIs of OpenAI, Anthropic, Ollama and llama-server
    Serve(Box<serve::Args>),
    /// List the models on this machine, or those that can be downloaded
    #[command(alias = "ls")]
    List(models::ListArgs),
    /// Download a model into the hub cache, and print its path
    Pull(models::PullArgs),
    /// Delete models from the hub cache
    Rm(models::RemoveArgs),
    /// List the models that a running server has loaded
    Ps(server_address::ServerAddress),
    /// Print the configuration that points a coding agent or a front end at a running server
    Connect(connect::Args),
    /// Time prefill and decoding, against this machine's limits
    Bench(bench::Args),
    /// Measure perplexity on a text, and KL divergence from another model or setting
    Perplexity(perplexity::Args),
    /// Show a model's metadata, true packing and memory needs
    Inspect(inspect::Args),
    /// Write a checkpoint, or an old GGUF file, as a standard one
    Convert(convert::ConvertArgs),
    /// Repack or quantise a GGUF file
    Quantize(convert::QuantizeArgs),
    /// Turn text into token ids and back, describe a tokenizer, or fetch one
    #[command(subcommand)]
    Tokenizer(tokenizer::Command),
    /// Record data to train a drafter on, or measure a drafter
    #[command(subcommand)]
    Draft(draft::Command),
    /// List or clear a prefix cache on disk
    Cache(cache::Args),
    /// Check and time the CPU and every GPU, in a form to paste into a bug report
    Doctor(doctor::Args),
    /// Print a script that completes commands and flags in a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
struct Interrupted;

impl Interrupted {
    const STATUS: u8 = 130;
}

impl Command {
    fn run(self) -> Result<()> {
        match self {
            Self::Run(args) => run::main(*args),
            Self::Serve(args) => serve::main(*args),
            Self::Connect(args) => connect::main(&args),
            Self::Bench(args) => bench::main(&args),
            Self::Perplexity(args) => perplexity::main(&args),
            Self::Inspect(args) => inspect::main(args),
            Self::List(args) => models::list(args),
            Self::Pull(args) => models::pull(args),
            Self::Rm(args) => models::remove(args),
            Self::Ps(server) => models::loaded(&server),
            Self::Convert(args) => convert::convert(&args),
            Self::Quantize(args) => convert::quantize(args),
            Self::Tokenizer(command) => tokenizer::main(command),
            Self::Draft(command) => draft::main(command),
            Self::Cache(args) => cache::main(&args),
            Self::Doctor(args) => doctor::main(&args),
            Self::Completions { shell } => completions(shell),
        }
    }
}

/// Runs the command that the process was started with.
pub fn main() -> ExitCode {
    let cli: Cli = flags::parse(std::env::args_os()).unwrap_or_else(|error| error.exit());
    logger::install(match (cli.quiet, cli.verbose) {
        _ if cli.log_disable => LevelFilter::Error,
        (true, _) => LevelFilter::Warn,
        (_, true) => LevelFilter::Debug,
        _ => LevelFilter::Info,
    });
    let command = cli.command.filter(|_| !cli.list_devices);
    if command.is_none() && !cli.list_devices {
        Cli::command().error(clap::error::ErrorKind::MissingSubcommand, "a command is needed").exit();
    }
    let outcome = cli.log_file.as_deref().map_or(Ok(()), logger::copy_to);
    let outcome = outcome.and_then(|()| command.map_or_else(doctor::list_devices, Command::run));
    let status = match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has closed the pipe, as in `shohin inspect | head`.
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) if error.is::<Interrupted>() => ExitCode::from(Interrupted::STATUS),
        Err(error) => {
            log::error!("{error:#}{}", advice(&error));
            ExitCode::FAILURE
        }
    };
    log::logger().flush();
    status
}

/// Names the flag that would fix an error. The engine's own messages name no flags.
fn advice(error: &anyhow::Error) -> String {
    let advice = match error.downcast_ref::<shohin_chat::Error>() {
        Some(error) => Some(error.advice(&FLAGS)),
        None => error.downcast_ref::<shohin_engine::Error>().map(|error| error.advice(&FLAGS)),
    };
    advice.unwrap_or_default()
}

/// Parses a command line, and returns a function that runs it. The fuzzer calls that function only for `serve`.
#[cfg(fuzzing)]
pub fn parse(words: &[&str]) -> Result<impl FnOnce() -> Result<()> + use<>, clap::Error> {
    flags::parse(words).map(|cli: Cli| || cli.command.map_or(Ok(()), Command::run))
}

fn completions(shell: clap_complete::Shell) -> Result<()> {
    // The generator panics if a write fails, so it writes to memory and not to a pipe that may be closed.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "shohin", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
