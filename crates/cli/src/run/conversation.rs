//! A chat in the terminal.

use std::io::{self, IsTerminal};

use anyhow::Result;
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use shohin_chat::{Chat, Message, Role};
use shohin_runtime::{ErrorKind, FLAGS, LoadedModel, error};

use super::printer::Printer;

pub struct Conversation<'a> {
    pub model: &'a LoadedModel,
    pub chat: Chat,
    pub printer: Printer,
}

impl Conversation<'_> {
    /// Adds `messages` and the answer to them, and says whether Ctrl-C stopped it. A stopped answer stays, as far as
    /// it got. A turn that fails leaves the chat as it was.
    pub fn ask(&mut self, messages: Vec<Message>) -> Result<bool> {
        let mut chat = self.chat.clone();
        chat.messages.extend(messages);
        let prompt = self.model.processor.chat(chat.clone())?;
        let generation = self.model.defaults.get(prompt.plan.may_think).clone();
        let printed = self.printer.print(self.model.answer(prompt, generation)?)?;
        chat.messages.push(printed.message);
        self.chat = chat;
        Ok(printed.was_stopped)
    }

    /// Answers `first`, if given, and then whatever is typed.
    pub fn converse(&mut self, mut first: Option<String>) -> Result<()> {
        log::info!(
            "Ctrl-C stops an answer, /clear forgets the chat, Ctrl-D or /exit leaves; end a line with \\ to go on"
        );
        let opening = self.chat.messages.len();
        // With the answers going to a file, the typing still belongs on the terminal.
        let behavior = if io::stdin().is_terminal() { Behavior::PreferTerm } else { Behavior::Stdio };
        let mut editor = DefaultEditor::with_config(Config::builder().behavior(behavior).build())?;
        // After an answer with calls, the next entries are their results.
        let mut results = Vec::new();
        loop {
            let calls = self.chat.messages.last().map_or(&[][..], |last| &last.tool_calls);
            let call = calls.get(results.len());
            let label = call.map_or("> ".to_owned(), |call| format!("result of {}> ", call.name));
            let entry =
                first.take().map_or_else(|| read_entry(&mut editor, &label), |first| Ok(Some(first)))?;
            let Some(entry) = entry else { return Ok(()) };
            match entry.trim() {
                "" => {}
                "/exit" | "/quit" => return Ok(()),
                "/clear" => {
                    self.chat.messages.truncate(opening);
                    results.clear();
                }
                word if call.is_none() && is_command(word) => {
                    log::error!("there is no command {word}; the commands are /clear and /exit");
                }
                _ => {
                    results.push(Message::new(if call.is_some() { Role::Tool } else { Role::User }, entry));
                    if results.len() >= calls.len() {
                        self.ask(std::mem::take(&mut results)).map(drop).or_else(report_if_recoverable)?;
                    }
                }
            }
        }
    }
}

fn is_command(word: &str) -> bool {
    word.strip_prefix('/').is_some_and(|name| name.chars().all(char::is_alphabetic))
}

/// Logs an error that another message could avoid, and passes on any other.
fn report_if_recoverable(error: anyhow::Error) -> Result<()> {
    let error = error::of_request(error.downcast::<shohin_chat::Error>()?, &FLAGS);
    match error.kind() {
        ErrorKind::ContextExceeded => log::error!("{error}, or /clear the chat"),
        ErrorKind::Request => log::error!("{error}"),
        _ => return Err(error.into()),
    }
    Ok(())
}

/// What the user types next; `None` at the end of input. Ctrl-C discards it.
fn read_entry(editor: &mut DefaultEditor, label: &str) -> Result<Option<String>> {
    let mut entry = String::new();
    loop {
        let line = match editor.readline(if entry.is_empty() { label } else { ". " }) {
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
