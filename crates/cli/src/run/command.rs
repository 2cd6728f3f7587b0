//! The commands of a chat in the terminal.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};

pub const HELP: &str = r#"/help             Show this list
/bye              Leave; so do /exit and Ctrl-D
/clear            Forget the chat, and keep the system message
/system TEXT      Set the system message; `/system off` removes it
/set NAME VALUE   Change a sampling setting, as in `/set temp 0.5`; `/set` shows them
/think MODE       Set reasoning to on, off or auto, or to an effort such as low or high
/model NAME       Go on with another model; `/model` lists those on this machine
/image PATH       Attach an image to the next message
/retry            Answer the last message again
/save PATH        Write the chat to a JSON file
/load PATH        Go on with a chat that was saved

Put several lines between """ and """, or end a line with \. Text between """ is never a command.
Ctrl-C stops an answer."#;

pub enum Command<'a> {
    Help,
    Bye,
    Clear,
    System(&'a str),
    Set(&'a str),
    Think(&'a str),
    Model(&'a str),
    Image(PathBuf),
    Retry,
    Save(PathBuf),
    Load(PathBuf),
}

/// The name and the rest of an entry that has the form of a command. One that starts with a path, such as `/etc/hosts`,
/// does not.
pub fn split(entry: &str) -> Option<(&str, &str)> {
    let entry = entry.trim().strip_prefix('/')?;
    let (name, rest) = entry.split_once(char::is_whitespace).unwrap_or((entry, ""));
    name.chars().all(|char| char.is_alphanumeric() || "?-_".contains(char)).then_some((name, rest.trim()))
}

impl<'a> Command<'a> {
    pub fn parse(name: &str, rest: &'a str) -> Result<Self> {
        let path = || {
            ensure!(!rest.is_empty(), "/{name} needs the path of a file");
            Ok(typed_path(rest))
        };
        let alone = |command| {
            ensure!(rest.is_empty(), "/{name} takes nothing after it");
            Ok(command)
        };
        match name.to_lowercase().as_str() {
            "help" | "?" => Ok(Self::Help),
            "bye" | "exit" | "quit" => alone(Self::Bye),
            "clear" => alone(Self::Clear),
            "retry" => alone(Self::Retry),
            "system" => Ok(Self::System(rest)),
            "set" => Ok(Self::of_set(rest)),
            "think" => Ok(Self::Think(rest)),
            "model" => Ok(Self::Model(rest)),
            "image" => path().map(Self::Image),
            "save" => path().map(Self::Save),
            "load" => path().map(Self::Load),
            _ => bail!(
                "there is no command /{name}; /help lists them, and text between \"\"\" is sent as it is"
            ),
        }
    }

    /// Ollama has more under `/set`.
    fn of_set(rest: &'a str) -> Self {
        match rest.split_once(' ').unwrap_or((rest, "")) {
            ("system", text) => Self::System(text.trim()),
            ("think", "") => Self::Think("on"),
            ("think", mode) => Self::Think(mode.trim()),
            ("nothink", _) => Self::Think("off"),
            ("parameter", setting) => Self::Set(setting.trim()),
            _ => Self::Set(rest),
        }
    }
}

/// A file that is dragged onto a terminal arrives quoted or escaped as for a shell.
fn typed_path(text: &str) -> PathBuf {
    let plain = shohin_platform::expand_home(text.trim_matches('"').into());
    match shlex::split(text).as_deref() {
        Some([word]) if !plain.exists() && !cfg!(windows) => shohin_platform::expand_home(word.into()),
        _ => plain,
    }
}
