//! `shohin draft`: the engine's part in training a drafter. The rest is in `train/`.

mod data;
mod eval;
mod folder;
mod header;
mod prompts;
mod transcript;

use anyhow::Result;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Record a model's answers to some prompts, with what shohin-train needs. The same command goes on where it was stopped
    Data(Box<data::Args>),
    /// Measure how often a drafter is right, and what that gains
    Eval(Box<eval::Args>),
}

pub fn main(command: Command) -> Result<()> {
    match command {
        Command::Data(args) => data::main(*args),
        Command::Eval(args) => eval::main(*args),
    }
}
