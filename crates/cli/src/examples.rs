//! The examples at the end of each command's help.

use clap::Command;

/// Each example is shown in the help of the command that it starts with.
const EXAMPLES: &[&str] = &[
    "run bonsai-2:9b",
    "run hf.co/prism-ml/Ternary-Bonsai-8B-gguf:PQ2_0 'Why are bonsai small?'",
    "run -m model.gguf -sys 'Be brief.' -p 'Why are bonsai small?'",
    "run -m model.gguf --raw -p 'Once upon a' -n 64 --seed 7",
    "run bonsai-2:9b --image tree.jpg 'What tree is this?'",
    "serve",
    "serve -hf sentence-transformers/all-MiniLM-L6-v2",
    "serve --models-dir models --port 11434",
    "serve model.gguf",
    "serve -m model.gguf -md drafter.gguf --cache-dir cache",
    "serve -m model.gguf --host 0.0.0.0 --api-key-file keys.txt",
    "connect codex",
    "connect claude --port 8081 --api-key KEY",
    "connect opencode --url https://example.org/shohin",
    "bench -m model.gguf",
    "bench --shape 27b --type pq2_0",
    "bench --shape 27b --mtp -p 0 --rows 1,4",
    "bench -m model.gguf -p 0 -d 0,4096 -t 2,4 -o json",
    "perplexity -m model.gguf -f text.txt",
    "perplexity -m model.gguf -f text.txt -ctk q8_0 --kl-against '-ctk f16'",
    "inspect model.gguf --tensors",
    "inspect model.gguf -c 32768 --gpu-memory 8000",
    "list",
    "list --published",
    "rm bonsai-2:9b",
    "ps --port 11434",
    "pull bonsai-2:9b",
    "pull prism-ml/Ternary-Bonsai-8B-gguf",
    "convert prism-ml/Ternary-Bonsai-8B-unpacked -o bonsai.gguf",
    "convert Qwen/Qwen3-0.6B --match-vocab bonsai.gguf --type q4_0 -o drafter.gguf",
    "quantize bonsai.gguf smaller.gguf ptq1_0",
    "tokenizer encode -m model.gguf 'Why are bonsai small?'",
    "tokenizer decode -m model.gguf 12 345",
    "tokenizer info -hf HuggingFaceTB/SmolLM2-135M-Instruct",
    "tokenizer download -o folder",
    "draft data -m model.gguf --prompts prompts.jsonl -o data -np 32",
    "draft eval -m model.gguf -md run/drafter.gguf --prompts data",
    "cache --cache-dir cache",
    "cache clear --cache-dir cache",
    "doctor",
    "doctor --full -o report.txt",
    "completions bash",
];
/// The commands whose first example is also shown in the top-level help.
const MAIN_COMMANDS: [&str; 3] = ["run", "serve", "bench"];

/// Adds examples to the help of `command` and its subcommands. `path` is the command's full name, such as `draft
/// eval`, and is empty for the program itself.
pub fn add_to(command: Command, path: &str) -> Command {
    let lines: Vec<_> = match path {
        "" => MAIN_COMMANDS.iter().filter_map(|name| examples_of(name).next()).collect(),
        _ => examples_of(path).collect(),
    };
    let remarks = command.get_after_help().map(|text| format!("{text}\n\n")).unwrap_or_default();
    command.after_help(format!("{remarks}Examples:\n  shohin {}", lines.join("\n  shohin "))).mut_subcommands(
        |inner| {
            let path = format!("{path} {}", inner.get_name());
            add_to(inner, path.trim_start())
        },
    )
}

fn examples_of(path: &str) -> impl Iterator<Item = &'static str> {
    EXAMPLES.iter().copied().filter(move |line| line.starts_with(path))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::{Cli, flags};

    #[test]
    fn every_example_parses() {
        for line in EXAMPLES {
            if let Err(error) = flags::parse::<Cli>(shlex::split(&format!("shohin {line}")).unwrap()) {
                panic!("{line}: {error}");
            }
        }
    }

    #[test]
    fn every_command_has_an_example() {
        for outer in Cli::command().get_subcommands() {
            let inner = outer.get_subcommands().map(|inner| format!("{outer} {inner}"));
            for path in inner.chain([outer.to_string()]) {
                assert!(examples_of(&path).next().is_some(), "{path}");
            }
        }
    }
}
