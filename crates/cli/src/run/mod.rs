//! `shohin run`: one prompt, or a chat.

mod answer_args;
mod conversation;
mod printer;

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use shohin_chat::{Chat, ChatDefaults, Message};
use shohin_runtime::Runtime;

use self::answer_args::AnswerArgs;
use self::conversation::Conversation;
use self::printer::{Printer, Style};
use crate::chat_args::ChatArgs;
use crate::engine_args::EngineArgs;
use crate::{Interrupted, text_input};

#[derive(clap::Args)]
pub struct Args {
    /// The model: a path, OWNER/REPO[:TAG], a hub address, or a name from `shohin list`
    #[arg(value_name = "MODEL", conflicts_with_all = ["model", "hf_repo", "hf_file"])]
    name: Option<String>,
    /// The same as -p
    #[arg(value_name = "PROMPT", conflicts_with = "prompt")]
    words: Vec<String>,
    /// The prompt. Any -f files and piped input follow it. With none of them, a chat opens
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A file with the prompt, or a part of it; - is standard input; may be repeated
    #[arg(short, long, value_name = "PATH")]
    file: Vec<PathBuf>,
    /// [-sys] The system message
    #[arg(long, alias = "sys", value_name = "TEXT", allow_hyphen_values = true)]
    system_prompt: Option<String>,
    /// [-cnv] Chat, even if a prompt is given or standard input is not a terminal
    #[arg(long, alias = "cnv")]
    conversation: bool,
    /// [-no-cnv] Continue the prompt as it is, with no chat template
    #[arg(long, aliases = ["no-cnv", "no-conversation"], conflicts_with_all = ["conversation", "system_prompt", "tools"])]
    raw: bool,
    /// [-st] Accepted for llama.cpp's sake: a prompt gets one answer, and is not shown again
    #[arg(long, aliases = ["st", "no-display-prompt"])]
    single_turn: bool,
    /// How to print an answer: as it is written, or as one line of JSON with its reasoning, calls and token counts
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Style,
    #[command(flatten)]
    answer: AnswerArgs,
    #[command(flatten)]
    chat: ChatArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

impl Args {
    /// All that was given of `-p`, the files and piped input, in that order and with an empty line between.
    fn prompt(&self) -> Result<Option<String>> {
        let mut files = self.file.clone();
        // In a chat, standard input has the later turns.
        if !self.conversation
            && !io::stdin().is_terminal()
            && !files.iter().any(|file| text_input::is_stdin(file))
        {
            files.push("-".into());
        }
        let mut parts = Vec::from_iter(
            self.prompt.clone().or_else(|| (!self.words.is_empty()).then(|| self.words.join(" "))),
        );
        for file in &files {
            parts.push(text_input::read(file)?);
        }
        let is_given = !parts.is_empty();
        parts.retain(|part| !part.is_empty());
        Ok(is_given.then(|| parts.join("\n\n")))
    }
}

pub fn main(args: Args) -> Result<()> {
    let prompt = args.prompt()?;
    ensure!(
        prompt.as_deref() != Some(""),
        "the prompt is empty; give one with -p or -f, or run in a terminal to chat"
    );
    ensure!(prompt.is_some() || !args.raw, "--raw needs a prompt; give one with -p or -f");

    let messages = args.system_prompt.into_iter().map(Message::system).collect();
    let mut defaults = ChatDefaults::from(args.chat);
    // Only the printing keeps reasoning inline. In the chat it must stay apart, or later prompts would have it as speech.
    let inline_reasoning = std::mem::take(&mut defaults.inline_reasoning);
    let chat = args.answer.apply_to(Chat::new(messages))?.with_defaults(&defaults);

    let model = args.engine.load(&Runtime::default(), &args.engine.resolve(args.name.as_deref())?)?;
    let printer = Printer::new(args.output, inline_reasoning)?;
    let was_stopped = match prompt {
        Some(text) if args.raw => {
            let prompt = model.processor.text(&text, chat.constraint)?;
            printer.print(model.answer(prompt, model.defaults.direct.clone())?)?.was_stopped
        }
        Some(text) if !args.conversation => {
            Conversation { model: &model, chat, printer }.ask(vec![Message::user(text)])?
        }
        first => return Conversation { model: &model, chat, printer }.converse(first),
    };
    if was_stopped { Err(Interrupted.into()) } else { Ok(()) }
}
