//! Reading what the user types.

use std::io::{self, IsTerminal};

use anyhow::Result;
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

const QUOTES: &str = "\"\"\"";

/// One or more lines that the user has finished typing.
pub struct Entry {
    pub text: String,
    /// Whether it stood between triple quotes, and so is never a command.
    pub is_quoted: bool,
}

pub struct Editor {
    lines: DefaultEditor,
    /// An entry that is to be read before anything is typed.
    pending: Option<Entry>,
}

impl Editor {
    /// `first` is the first entry, if the command line gave one.
    pub fn new(first: Option<String>) -> Result<Self> {
        // With the answers going to a file, the typing still belongs on the terminal.
        let behavior = if io::stdin().is_terminal() { Behavior::PreferTerm } else { Behavior::Stdio };
        let lines = DefaultEditor::with_config(Config::builder().behavior(behavior).build())?;
        Ok(Self { lines, pending: first.map(|text| Entry { text, is_quoted: true }) })
    }

    /// The next entry; `None` at the end of input. Ctrl-C discards what has been typed of it.
    pub fn read(&mut self, label: &str) -> Result<Option<Entry>> {
        if let Some(entry) = self.pending.take() {
            return Ok(Some(entry));
        }
        let mut typed = String::new();
        loop {
            match self.lines.readline(if typed.is_empty() { label } else { "... " }) {
                Ok(line) => typed += &line,
                Err(ReadlineError::Interrupted) => {
                    return Ok(Some(Entry { text: String::new(), is_quoted: false }));
                }
                Err(ReadlineError::Eof) if typed.is_empty() => return Ok(None),
                // Input that ends inside an entry closes it, so that the text is not lost.
                Err(ReadlineError::Eof) => break,
                Err(error) => return Err(error.into()),
            }
            if opening_of(&typed).is_some_and(|rest| !rest.trim_end().ends_with(QUOTES)) {
                typed.push('\n');
            } else if opening_of(&typed).is_none() && typed.ends_with('\\') {
                typed.replace_range(typed.len() - 1.., "\n");
            } else {
                break;
            }
        }
        self.lines.add_history_entry(&typed)?;
        Ok(Some(match opening_of(&typed) {
            Some(rest) if typed.trim_start().starts_with(QUOTES) => {
                Entry { text: unquote(rest), is_quoted: true }
            }
            Some(rest) => Entry {
                text: typed[..typed.len() - rest.len() - QUOTES.len()].to_owned() + &unquote(rest),
                is_quoted: false,
            },
            None => Entry { text: typed, is_quoted: false },
        }))
    }

    /// Asks a question whose default answer is no. Any other entry than a yes or a no is kept for the next [`read`](Self::read).
    pub fn confirm(&mut self, question: &str) -> Result<bool> {
        log::warn!("{question}");
        let Some(entry) = self.read("yes or no> ")? else { return Ok(false) };
        let word = entry.text.trim().to_lowercase();
        let is_yes = ["y", "yes"].contains(&word.as_str());
        self.pending = (!is_yes && !["", "n", "no"].contains(&word.as_str())).then_some(entry);
        Ok(is_yes)
    }
}

/// What follows the triple quotes that open an entry, or that open the text of `/system`.
fn opening_of(typed: &str) -> Option<&str> {
    typed.trim_start().trim_start_matches("/system ").trim_start().strip_prefix(QUOTES)
}

fn unquote(rest: &str) -> String {
    rest.trim_end().strip_suffix(QUOTES).unwrap_or(rest).trim_matches('\n').to_owned()
}
