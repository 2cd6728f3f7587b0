//! llama.cpp's flag spellings.
//!
//! Many are one dash and several letters, which clap would read as a cluster of short flags: `-hf` as `-h -f`, and
//! `-md x` as `-m d`. They are declared as long aliases, and get a second dash here before clap sees them.

use std::any::TypeId;
use std::ffi::OsString;
use std::path::PathBuf;

use clap::builder::{BoolishValueParser, PathBufValueParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{Arg, Command, Parser};

use crate::examples;

pub fn parse<T: Parser>(words: impl IntoIterator<Item = impl Into<OsString>>) -> Result<T, clap::Error> {
    let command = examples::add_to(lenient(T::command()), "");
    let mut command = command.mut_subcommands(|command| match command.get_name() {
        "serve" => command.mut_args(with_env_var),
        "connect" | "ps" => {
            ["host", "port", "api_key"].iter().fold(command, |command, id| command.mut_arg(id, with_env_var))
        }
        _ => command,
    });
    command.build();
    let words = normalise(&command, words.into_iter().map(Into::into))?;
    T::from_arg_matches(&command.try_get_matches_from(words)?)
}

/// The flags of `T`, with the variables that `serve` reads for them.
pub fn of_server<T: Parser>() -> Command {
    let mut command = T::command().mut_args(with_env_var);
    command.build();
    command
}

/// As in llama.cpp, `-n -1` is a value, and the last of a repeated flag wins.
fn lenient(command: Command) -> Command {
    let allow_negative = |arg: Arg| {
        let takes_values = arg.get_action().takes_values();
        arg.allow_negative_numbers(takes_values)
    };
    command.args_override_self(true).mut_args(allow_negative).mut_args(with_home).mut_subcommands(lenient)
}

/// Expands a leading `~` in a path argument. A shell does not expand it in `--cache-dir=~/cache`.
fn with_home(arg: Arg) -> Arg {
    let is_path = arg.get_value_parser().type_id() == TypeId::of::<PathBuf>();
    if is_path { arg.value_parser(PathBufValueParser::new().map(shohin_platform::expand_home)) } else { arg }
}

/// Lets a flag be set by the environment variable that llama-server reads for it.
fn with_env_var(arg: Arg) -> Arg {
    let name = match arg.get_long() {
        None => return arg,
        Some("api-key") => return arg.env("LLAMA_API_KEY").hide_env_values(true),
        Some("parallel") => "N_PARALLEL".to_owned(),
        Some("batch-size") => "BATCH".to_owned(),
        Some("ubatch-size") => "UBATCH".to_owned(),
        Some("reasoning-budget") => "THINK_BUDGET".to_owned(),
        Some("reasoning-format") => "THINK".to_owned(),
        Some(long) => long.to_uppercase().replace('-', "_"),
    };
    let arg = arg.env(format!("LLAMA_ARG_{name}")).hide_env(true);
    if arg.get_action().takes_values() { arg } else { arg.value_parser(BoolishValueParser::new()) }
}

/// Rewrites llama.cpp's spellings of flags as clap expects them, and leaves the flags' values alone.
fn normalise(
    mut command: &Command,
    words: impl Iterator<Item = OsString>,
) -> Result<Vec<OsString>, clap::Error> {
    let mut words = words.peekable();
    let mut normalised: Vec<_> = words.next().into_iter().collect();
    while let Some(mut word) = words.next() {
        // llama.cpp takes `--top_k` too.
        if let Some(flag) = word.to_str().filter(|flag| flag.starts_with("--")) {
            let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
            word = (name.replace('_', "-") + value).into();
        }
        let text = word.to_string_lossy().into_owned();
        if text == "--" {
            normalised.extend([word].into_iter().chain(words));
            break;
        }
        command = command.find_subcommand(&text).unwrap_or(command);
        let name = text.trim_start_matches('-').split('=').next().unwrap_or_default();
        let flag = command.get_arguments().find(|arg| text.starts_with('-') && is_called(arg, name));
        if text.len() - text.trim_start_matches('-').len() == 1
            && name.chars().take(2).filter(char::is_ascii_alphabetic).count() == 2
        {
            if flag.is_none() {
                return Err(command
                    .clone()
                    .error(ErrorKind::UnknownArgument, format!("unexpected argument '{text}' found")));
            }
            word = format!("-{text}").into();
        }
        // A flag whose value is optional takes the next word only if that is one of its values, since it may be the model.
        if let Some(flag) = flag.filter(|flag| flag.is_require_equals_set() && !text.contains('='))
            && let Some(value) =
                words.next_if(|next| flag.get_possible_values().iter().any(|value| next == value.get_name()))
        {
            word.extend(["=".into(), value]);
        }
        normalised.push(word);
        if !text.contains('=')
            && flag.and_then(Arg::get_num_args).is_some_and(|values| values.min_values() > 0)
        {
            normalised.extend(words.next());
        }
    }
    Ok(normalised)
}

pub fn is_called(arg: &Arg, name: &str) -> bool {
    arg.get_long() == Some(name)
        || arg.get_all_aliases().is_some_and(|aliases| aliases.contains(&name))
        || arg.get_short().is_some_and(|short| name.chars().eq([short]))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::Cli;

    fn normalised(line: &str) -> String {
        let mut command = Cli::command();
        command.build();
        match normalise(&command, line.split(' ').map(Into::into)) {
            Ok(words) => words.join(" ".as_ref()).into_string().unwrap(),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn flags_get_a_second_dash_and_values_do_not() {
        assert_eq!(
            normalised("shohin run -hf a/b -fa -ngl 99 -t2 -n -1"),
            "shohin run --hf a/b --fa --ngl 99 -t2 -n -1"
        );
        assert_eq!(normalised("shohin run -p -hf -sys -fa -no-cnv"), "shohin run -p -hf --sys -fa --no-cnv");
        assert_eq!(
            normalised("shohin run --top_k 1 --stop=a_b -p --a_b"),
            "shohin run --top-k 1 --stop=a_b -p --a_b"
        );
        assert_eq!(normalised("shohin inspect -- -odd.gguf"), "shohin inspect -- -odd.gguf");
    }

    #[test]
    fn an_unknown_flag_is_not_taken_for_a_cluster() {
        assert!(normalised("shohin run -mx model.gguf").contains("unexpected argument '-mx'"));
    }
}
