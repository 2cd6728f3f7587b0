//! `shohin run`: one prompt, or a chat.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;
use std::time::Duration;

use anyhow::{Result, ensure};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

use super::Interrupted;
use super::engine_args::EngineArgs;
use super::text_input;
use crate::{ErrorKind, Finish, Message, Model, Reply};

/// How often a waiting answer looks for Ctrl-C.
const INTERRUPT_POLL: Duration = Duration::from_millis(50);

/// Ctrl-C clears this to stop an answer. If it is clear already, Ctrl-C ends the program.
static ANSWERING: AtomicBool = AtomicBool::new(false);

#[derive(clap::Args)]
pub struct Args {
    /// The prompt. With neither this nor -f, it is standard input, or a chat opens if that is a terminal
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "file")]
    prompt: Option<String>,
    /// A file that holds the prompt; - is standard input
    #[arg(short, long, value_name = "PATH")]
    file: Option<PathBuf>,
    /// [-sys] The system message
    #[arg(long, alias = "sys", value_name = "TEXT", allow_hyphen_values = true)]
    system_prompt: Option<String>,
    /// [-cnv] Chat, even if a prompt is given or standard input is not a terminal
    #[arg(long, alias = "cnv")]
    conversation: bool,
    /// [-no-cnv] Continue the prompt as it is, with no chat template
    #[arg(long, aliases = ["no-cnv", "no-conversation"], conflicts_with_all = ["conversation", "system_prompt"])]
    raw: bool,
    /// [-st] Accepted for llama.cpp's sake: a prompt gets one answer, and is not shown again
    #[arg(long, aliases = ["st", "no-display-prompt"])]
    single_turn: bool,
    #[command(flatten)]
    engine: EngineArgs,
}

pub fn main(args: Args) -> Result<()> {
    let prompt = match (args.prompt, args.file) {
        (None, Some(file)) => Some(text_input::read(&file)?),
        (None, None) if !args.conversation && !io::stdin().is_terminal() => {
            Some(text_input::read("-".as_ref())?)
        }
        (prompt, _) => prompt,
    };
    ensure!(
        prompt.as_deref() != Some(""),
        "the prompt is empty; give one with -p or -f, or run in a terminal to chat"
    );
    ensure!(prompt.is_some() || !args.raw, "--raw needs a prompt; give one with -p or -f");

    let model = Model::new(args.engine.start()?.0);
    shohin_platform::on_interrupt(|| {
        if !ANSWERING.swap(false, Ordering::Relaxed) {
            std::process::exit(Interrupted::STATUS.into());
        }
    })?;
    let mut chat =
        Chat { model: &model, messages: args.system_prompt.into_iter().map(Message::system).collect() };
    let stopped = match prompt {
        Some(prompt) if args.raw => show(model.complete(&prompt, &model.settings())?)?.1,
        Some(prompt) if !args.conversation => chat.answer(prompt)?,
        first => return chat.converse(first),
    };
    if stopped { Err(Interrupted.into()) } else { Ok(()) }
}

struct Chat<'a> {
    model: &'a Model,
    messages: Vec<Message>,
}

impl Chat<'_> {
    /// A turn that fails leaves the chat as it was. One that is stopped stays, as far as it got,
    /// and gives `true`.
    fn answer(&mut self, question: String) -> Result<bool> {
        let mut messages = self.messages.clone();
        messages.push(Message::user(question));
        let (answer, stopped) = show(self.model.chat(&messages, &self.model.settings())?)?;
        messages.push(Message::assistant(answer));
        self.messages = messages;
        Ok(stopped)
    }

    fn converse(&mut self, mut first: Option<String>) -> Result<()> {
        log::info!(
            "Ctrl-C stops an answer, /clear forgets the chat, Ctrl-D or /exit leaves; end a line with \\ to go on"
        );
        let opening = self.messages.clone();
        // With the answers going to a file, the typing still belongs on the terminal.
        let behavior = if io::stdin().is_terminal() { Behavior::PreferTerm } else { Behavior::Stdio };
        let mut editor = DefaultEditor::with_config(Config::builder().behavior(behavior).build())?;
        while let Some(entry) =
            first.take().map_or_else(|| read_entry(&mut editor), |first| Ok(Some(first)))?
        {
            match entry.trim() {
                "" => {}
                "/exit" | "/quit" => break,
                "/clear" => self.messages.clone_from(&opening),
                word if word.strip_prefix('/').is_some_and(|name| name.chars().all(char::is_alphabetic)) => {
                    log::error!("there is no command {word}; the commands are /clear and /exit");
                }
                _ => self.answer(entry).map(drop).or_else(report_if_recoverable)?,
            }
        }
        Ok(())
    }
}

fn report_if_recoverable(error: anyhow::Error) -> Result<()> {
    match error.downcast_ref().map(crate::Error::kind) {
        Some(ErrorKind::ContextExceeded) => log::error!("{error}, or /clear the chat"),
        Some(ErrorKind::Request) => log::error!("{error}"),
        _ => return Err(error),
    }
    Ok(())
}

/// What the user types next; `None` at the end of input. Ctrl-C discards it.
fn read_entry(editor: &mut DefaultEditor) -> Result<Option<String>> {
    let mut entry = String::new();
    loop {
        let line = match editor.readline(if entry.is_empty() { "> " } else { ". " }) {
            Ok(line) => line,
            Err(ReadlineError::Interrupted) => return Ok(Some(String::new())),
            Err(ReadlineError::Eof) => return Ok(None),
            Err(error) => return Err(error.into()),
        };
        let Some(continued) = line.strip_suffix('\\') else {
            entry += &line;
            editor.add_history_entry(&entry)?;
            return Ok(Some(entry));
        };
        entry.extend([continued, "\n"]);
    }
}

/// Prints an answer as it comes, and then the speed line. Returns the text, and whether it was stopped.
fn show(mut reply: Reply<'_>) -> Result<(String, bool)> {
    let (mut out, mut answer) = (io::stdout(), String::new());
    ANSWERING.store(true, Ordering::Relaxed);
    loop {
        if !ANSWERING.load(Ordering::Relaxed) {
            reply.cancel();
        }
        match reply.next_within(INTERRUPT_POLL) {
            Poll::Ready(Some(piece)) => {
                let piece = piece?;
                out.write_all(piece.as_bytes())?;
                out.flush()?;
                answer += &piece;
            }
            Poll::Ready(None) => break,
            Poll::Pending => {}
        }
    }
    ANSWERING.store(false, Ordering::Relaxed);
    writeln!(out)?;
    if let Some(summary) = reply.summary() {
        log::info!("[{summary}]");
    }
    Ok((answer, reply.summary().is_some_and(|summary| summary.finish == Finish::Cancelled)))
}
