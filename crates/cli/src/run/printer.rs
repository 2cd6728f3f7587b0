//! Prints answers: their text and calls on standard output, and their reasoning and speed on standard error.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value, json};
use shohin_chat::{Answer, Block, CallBlock, Message, Prompt};
use shohin_engine::{Finish, Generation};
use shohin_hub::progress;
use shohin_runtime::LoadedModel;
use shohin_text::{THINK_CLOSE, THINK_OPEN};

use crate::Interrupted;

/// How often a waiting answer looks for Ctrl-C.
const INTERRUPT_POLL: Duration = Duration::from_millis(50);

/// A prompt that takes longer than this to read gets a progress bar.
const PATIENCE: Duration = Duration::from_millis(700);

/// Ctrl-C clears this to stop an answer. If it is clear already, Ctrl-C ends the program.
static ANSWERING: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Style {
    Text,
    Json,
}

pub struct Printer {
    style: Style,
    /// Whether reasoning goes to standard output too.
    inline_reasoning: bool,
}

pub struct Printed {
    pub message: Message,
    pub was_stopped: bool,
}

impl Printer {
    /// Takes over Ctrl-C.
    pub fn new(style: Style, inline_reasoning: bool) -> Result<Self> {
        shohin_platform::on_interrupt(|| {
            if !ANSWERING.swap(false, Ordering::Relaxed) {
                std::process::exit(Interrupted::STATUS.into());
            }
        })?;
        Ok(Self { style, inline_reasoning })
    }

    /// Prints an answer as it comes, and then its counts and speed.
    pub fn print(&self, model: &LoadedModel, prompt: Prompt, generation: Generation) -> Result<Printed> {
        let (start, prompt_tokens) = (Instant::now(), prompt.input.tokens.len());
        let mut stream = model.answer(prompt, generation)?;
        let (mut previous, mut bar) = (None, None);
        ANSWERING.store(true, Ordering::Relaxed);
        while let Some(parts) = stream.next_parts(INTERRUPT_POLL) {
            let Answer { tokens, is_done, summary, .. } = &stream.answer;
            if !tokens.is_empty() || *is_done {
                bar = None;
            } else if start.elapsed() > PATIENCE && log::log_enabled!(log::Level::Info) {
                let read = summary.as_ref().map_or(0, |summary| summary.prompt_tokens());
                bar.get_or_insert_with(|| progress::reading_bar(prompt_tokens)).set_position(read as u64);
            }
            for part in parts
                .inspect_err(|_| ANSWERING.store(false, Ordering::Relaxed))?
                .into_iter()
                .filter(|_| self.style == Style::Text)
            {
                self.print_part(previous.as_ref(), &part)?;
                previous = Some(part);
            }
            if !ANSWERING.load(Ordering::Relaxed) {
                stream.cancel();
            }
        }
        ANSWERING.store(false, Ordering::Relaxed);

        let answer = &stream.answer;
        if let Some(Block::Reasoning(_)) = previous {
            self.print_reasoning(&format!("\n{THINK_CLOSE}\n"))?;
        }
        match self.style {
            Style::Text => writeln!(io::stdout())?,
            Style::Json => writeln!(io::stdout(), "{}", to_json(answer))?,
        }
        match answer.reasoning_tokens {
            0 => log::info!("[{}]", answer.summary()),
            tokens => log::info!("[{}; {tokens} of the answer's tokens were reasoning]", answer.summary()),
        }
        Ok(Printed { message: answer.message(), was_stopped: answer.summary().finish == Finish::Cancelled })
    }

    fn print_part(&self, previous: Option<&Block>, part: &Block) -> io::Result<()> {
        match (previous, part) {
            (None, Block::Reasoning(_)) => self.print_reasoning(&format!("{THINK_OPEN}\n"))?,
            (Some(Block::Reasoning(_)), Block::Content(_) | Block::Call(_)) => {
                self.print_reasoning(&format!("\n{THINK_CLOSE}\n\n"))?
            }
            // A call has a line to itself.
            (Some(Block::Call(_)), _) | (Some(_), Block::Call(_)) => print_now("\n")?,
            _ => {}
        }
        match part {
            Block::Reasoning(text) => self.print_reasoning(text),
            Block::Content(text) => print_now(text),
            Block::Call(CallBlock { call, .. }) => {
                print_now(&json!({"name": call.name, "arguments": call.arguments}).to_string())
            }
        }
    }

    fn print_reasoning(&self, text: &str) -> io::Result<()> {
        if self.inline_reasoning {
            return print_now(&console::style(text).dim().to_string());
        }
        if log::log_enabled!(log::Level::Info) {
            // Like the log, it must not end the answer if nobody reads it.
            let _ = write!(io::stderr(), "{}", console::style(text).dim().for_stderr());
        }
        Ok(())
    }
}

fn print_now(text: &str) -> io::Result<()> {
    io::stdout().write_all(text.as_bytes())?;
    io::stdout().flush()
}

fn to_json(answer: &Answer) -> Value {
    let message = answer.message();
    let summary = answer.summary();
    let calls = message.tool_calls.iter().map(|call| json!({"name": call.name, "arguments": call.arguments}));
    json!({
        "content": message.content,
        "reasoning": message.reasoning,
        "tool_calls": Vec::from_iter(calls),
        "finish_reason": answer.finish_reason(),
        "seed": summary.seed,
        "usage": {
            "prompt_tokens": summary.prompt_tokens(),
            "cached_tokens": summary.reused_tokens,
            "completion_tokens": summary.generated_tokens,
            "reasoning_tokens": answer.reasoning_tokens,
        },
    })
}
