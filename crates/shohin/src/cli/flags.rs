//! llama.cpp's flag spellings.
//!
//! Many are one dash and several letters, which clap would take for a cluster: `-hf` as a cry for
//! help, and `-md x` as `-m d`. They are declared as aliases, and given a second dash here.

use std::ffi::OsString;

use clap::builder::BoolishValueParser;
use clap::error::ErrorKind;
use clap::{Arg, Command, Parser};

use super::examples;

pub fn parse<T: Parser>(words: impl IntoIterator<Item = impl Into<OsString>>) -> Result<T, clap::Error> {
    let command = examples::add_to(lenient(T::command()), "");
    let mut command = command.mut_subcommands(|command| match command.get_name() {
        "serve" => command.mut_args(with_variable),
        _ => command,
    });
    command.build();
    let words = respell(&command, words.into_iter().map(Into::into))?;
    T::from_arg_matches(&command.try_get_matches_from(words)?)
}

/// As in llama.cpp, `-n -1` is a value, and the last of a repeated flag wins.
fn lenient(command: Command) -> Command {
    let allow_negative = |arg: Arg| {
        let takes_values = arg.get_action().takes_values();
        arg.allow_negative_numbers(takes_values)
    };
    command.args_override_self(true).mut_args(allow_negative).mut_subcommands(lenient)
}

/// llama-server's flags can also be set in the environment, as containers do.
fn with_variable(arg: Arg) -> Arg {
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

fn respell(
    mut command: &Command,
    mut words: impl Iterator<Item = OsString>,
) -> Result<Vec<OsString>, clap::Error> {
    let mut respelled: Vec<_> = words.next().into_iter().collect();
    while let Some(mut word) = words.next() {
        // llama.cpp takes `--top_k` too.
        if let Some(flag) = word.to_str().filter(|flag| flag.starts_with("--")) {
            let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
            word = (name.replace('_', "-") + value).into();
        }
        let text = word.to_string_lossy().into_owned();
        if text == "--" {
            respelled.extend([word].into_iter().chain(words));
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
        respelled.push(word);
        if !text.contains('=')
            && flag.and_then(Arg::get_num_args).is_some_and(|values| values.min_values() > 0)
        {
            respelled.extend(words.next());
        }
    }
    Ok(respelled)
}

fn is_called(arg: &Arg, name: &str) -> bool {
    arg.get_long() == Some(name)
        || arg.get_all_aliases().is_some_and(|aliases| aliases.contains(&name))
        || arg.get_short().is_some_and(|short| name.chars().eq([short]))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::cli::Cli;

    fn respelled(line: &str) -> String {
        let mut command = Cli::command();
        command.build();
        match respell(&command, line.split(' ').map(Into::into)) {
            Ok(words) => words.join(" ".as_ref()).into_string().unwrap(),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn flags_get_a_second_dash_and_values_do_not() {
        assert_eq!(
            respelled("shohin run -hf a/b -fa -ngl 99 -t2 -n -1"),
            "shohin run --hf a/b --fa --ngl 99 -t2 -n -1"
        );
        assert_eq!(respelled("shohin run -p -hf -sys -fa -no-cnv"), "shohin run -p -hf --sys -fa --no-cnv");
        assert_eq!(
            respelled("shohin run --top_k 1 --stop=a_b -p --a_b"),
            "shohin run --top-k 1 --stop=a_b -p --a_b"
        );
        assert_eq!(respelled("shohin inspect -- -odd.gguf"), "shohin inspect -- -odd.gguf");
    }

    #[test]
    fn an_unknown_flag_is_not_taken_for_a_cluster() {
        assert!(respelled("shohin run -mx model.gguf").contains("unexpected argument '-mx'"));
    }
}
