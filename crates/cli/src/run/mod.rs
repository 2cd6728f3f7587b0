//! `shohin run`: one prompt, or a chat.

mod answer_args;
mod command;
mod conversation;
mod editor;
mod printer;
mod saved_chat;
mod session;
mod settings;

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use shohin_chat::{Chat, ChatDefaults, Message};
use shohin_runtime::Runtime;

use self::answer_args::AnswerArgs;
use self::conversation::Conversation;
use self::editor::Editor;
use self::printer::{Printer, Style};
use self::session::Session;
use self::settings::Settings;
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
    /// An image for the prompt, or for the first message of a chat; may be repeated
    #[arg(long, value_name = "PATH", conflicts_with = "raw")]
    image: Vec<PathBuf>,
    /// [-sys] The system message
    #[arg(long, alias = "sys", value_name = "TEXT", allow_hyphen_values = true)]
    system_prompt: Option<String>,
    /// [-cnv] Chat, even if a prompt is given or standard input is not a terminal
    #[arg(long, short = 'i', aliases = ["cnv", "interactive", "interactive-first", "if"])]
    conversation: bool,
    /// [-co] Whether reasoning is dimmed: on, off, or auto for a terminal that takes colours
    #[arg(long, alias = "co", value_name = "WHEN", num_args = 0..=1, require_equals = true, default_missing_value = "on", value_parser = ["on", "off", "auto"])]
    color: Option<String>,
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

    if let Some(when) = args.color.as_deref().filter(|&when| when != "auto") {
        console::set_colors_enabled(when == "on");
        console::set_colors_enabled_stderr(when == "on");
    }
    let messages = args.system_prompt.into_iter().map(Message::system).collect();
    let mut defaults = ChatDefaults::from(args.chat);
    // Only the printing keeps reasoning inline. In the chat it must stay apart, or later prompts would have it as speech.
    let inline_reasoning = std::mem::take(&mut defaults.inline_reasoning);
    let chat = args.answer.apply_to(Chat::new(messages))?.with_defaults(&defaults);

    let (runtime, spec) = (Runtime::default(), args.engine.resolve(args.name.as_deref())?);
    let model = args.engine.load(&runtime, &spec)?;
    ensure!(!model.engine().info().config.is_encoder(), shohin_engine::Error::OnlyEmbeddings);
    let printer = Printer::new(args.output, inline_reasoning)?;
    let mut conversation =
        Conversation { model, chat, settings: Settings::default(), printer, attached: Vec::new() };
    args.image.iter().try_for_each(|path| conversation.attach(path))?;
    let was_stopped = match prompt {
        Some(text) if args.raw => {
            let Conversation { model, chat, printer, .. } = conversation;
            let prompt = model.processor.text(&text, chat.constraint)?;
            printer.print(&model, prompt, model.defaults.direct.clone())?.was_stopped
        }
        Some(text) if !args.conversation => {
            let messages = [conversation.chat.messages.clone(), vec![conversation.question(text)]].concat();
            conversation.answer(messages, 0)?
        }
        first => return Session::new(conversation, Editor::new(first)?, &args.engine, &runtime, spec).run(),
    };
    if was_stopped { Err(Interrupted.into()) } else { Ok(()) }
}
