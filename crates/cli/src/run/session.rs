//! A chat in the terminal: its entries, and what each command does.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use shohin_chat::{Effort, Message, Role};
use shohin_engine::Error as EngineError;
use shohin_runtime::{FLAGS, ModelSpec, Runtime};

use super::command::{self, Command, HELP};
use super::conversation::Conversation;
use super::editor::{Editor, Entry};
use super::{saved_chat, settings};
use crate::engine_args::EngineArgs;
use crate::model_name;

pub struct Session<'a> {
    conversation: Conversation,
    editor: Editor,
    flags: &'a EngineArgs,
    runtime: &'a Runtime,
    /// The settings of the model that the command line named, and of the one that is loaded.
    first_spec: ModelSpec,
    spec: ModelSpec,
    /// After an answer with calls, the results that have been typed so far.
    results: Vec<Message>,
    /// How often the last message has been answered again.
    retries: usize,
    /// The file that the chat was last saved to or loaded from, which may be replaced without asking.
    file: Option<PathBuf>,
}

impl<'a> Session<'a> {
    pub fn new(
        conversation: Conversation,
        editor: Editor,
        flags: &'a EngineArgs,
        runtime: &'a Runtime,
        spec: ModelSpec,
    ) -> Self {
        Self {
            conversation,
            editor,
            flags,
            runtime,
            first_spec: spec.clone(),
            spec,
            results: Vec::new(),
            retries: 0,
            file: None,
        }
    }

    /// Takes entries until the user leaves.
    pub fn run(mut self) -> Result<()> {
        log::info!("Type a message, or /help for the commands. Ctrl-C stops an answer, and Ctrl-D leaves.");
        loop {
            let label = self.awaited_call().map_or("> ".to_owned(), |name| format!("result of {name}> "));
            let Some(Entry { text, is_quoted }) = self.editor.read(&label)? else { return Ok(()) };
            let command =
                command::split(&text).filter(|_| !is_quoted).map(|(name, rest)| Command::parse(name, rest));
            let outcome = match command {
                Some(Ok(Command::Bye)) => return Ok(()),
                Some(Ok(command)) => self.obey(command),
                // A tool's result may well be a path such as `/tmp`.
                Some(Err(error)) if self.awaited_call().is_none() => Err(error),
                _ if text.trim().is_empty() => Ok(()),
                _ => self.say(text),
            };
            outcome.or_else(|error| self.report(error))?;
        }
    }

    /// Logs an error, unless it means that the chat cannot go on.
    fn report(&self, error: anyhow::Error) -> Result<()> {
        let is_output_closed =
            error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe);
        if is_output_closed || !self.conversation.model.engine().is_running() {
            return Err(error);
        }
        let advice = error.downcast_ref::<shohin_chat::Error>().map(|error| error.advice(&FLAGS));
        log::error!("{error:#}{}", advice.unwrap_or_default());
        Ok(())
    }

    fn messages(&mut self) -> &mut Vec<Message> {
        &mut self.conversation.chat.messages
    }

    /// The name of the tool whose result is to be typed next.
    fn awaited_call(&self) -> Option<&str> {
        let call = self.conversation.chat.messages.last()?.tool_calls.get(self.results.len())?;
        Some(&call.name)
    }

    fn say(&mut self, text: String) -> Result<()> {
        let is_result = self.awaited_call().is_some();
        self.results.push(if is_result { Message::tool(text) } else { self.conversation.question(text) });
        if self.awaited_call().is_some() {
            return Ok(());
        }
        let messages = [self.messages().clone(), std::mem::take(&mut self.results)].concat();
        self.retries = 0;
        self.answer(messages)?;
        self.conversation.attached.retain(|_| is_result);
        Ok(())
    }

    /// If the context is too short for `messages`, offers to drop the oldest.
    fn answer(&mut self, messages: Vec<Message>) -> Result<()> {
        let Err(error) = self.conversation.answer(messages.clone(), self.retries) else { return Ok(()) };
        let is_too_long = matches!(
            error.downcast_ref(),
            Some(shohin_chat::Error::Engine(
                EngineError::ContextExceeded { .. } | EngineError::MemoryExceeded { .. }
            ))
        );
        if !is_too_long {
            return Err(error);
        }
        let window = self.conversation.model.engine().window();
        let shorter = self.conversation.shortened(&messages).with_context(|| {
            format!(
                "this message does not fit in the context of {window} tokens, even alone; send a shorter one"
            )
        })?;
        let dropped = messages.len() - shorter.len();
        let offer =
            format!("the context of {window} tokens is full; drop the {dropped} oldest messages and go on?");
        ensure!(
            self.editor.confirm(&offer)?,
            "the message was not sent; /save keeps the chat, /clear forgets it, and -c sets the context"
        );
        self.conversation.answer(shorter, self.retries).map(drop)
    }

    fn obey(&mut self, command: Command<'_>) -> Result<()> {
        match command {
            Command::Help => show(HELP),
            Command::Bye => Ok(()),
            Command::Clear => {
                self.messages().retain(|message| message.role == Role::System);
                (self.results, self.conversation.attached, self.file) = Default::default();
                show("The chat is forgotten.")
            }
            Command::System(text) => self.set_system(text),
            Command::Set(setting) => self.set(setting),
            Command::Think(mode) => self.set_thinking(mode),
            Command::Model("") => self.list_models(),
            Command::Model(name) => self.switch_model(name),
            Command::Image(path) => {
                self.conversation.attach(&path).and_then(|()| show("The image goes with your next message."))
            }
            Command::Retry => {
                let mut messages = self.messages().clone();
                messages
                    .pop_if(|last| last.role == Role::Assistant)
                    .context("there is no answer to retry")?;
                self.results.clear();
                self.retries += 1;
                self.answer(messages)
            }
            Command::Save(path) => self.save(path),
            Command::Load(path) => self.load(path),
        }
    }

    fn set_system(&mut self, text: &str) -> Result<()> {
        let messages = self.messages();
        let count = usize::from(messages.first().is_some_and(|first| first.role == Role::System));
        if !text.is_empty() {
            messages.splice(..count, (text != "off").then(|| Message::system(text)));
        }
        match messages.first().filter(|first| first.role == Role::System) {
            Some(system) => show(&format!("The system message is: {}", system.content)),
            None => show("There is no system message."),
        }
    }

    fn set(&mut self, setting: &str) -> Result<()> {
        let Conversation { model, settings, chat, .. } = &mut self.conversation;
        let changed = if setting.is_empty() { settings.clone() } else { settings.with(setting)? };
        let defaults = if chat.reasoning.enabled == Some(false) {
            &model.defaults.direct
        } else {
            model.usual_defaults()
        };
        let generation = changed.apply_to(defaults.clone())?;
        model.engine().check_generation(&generation)?;
        *settings = changed;
        show(&settings::describe(&generation))
    }

    fn set_thinking(&mut self, mode: &str) -> Result<()> {
        let reasoning = &mut self.conversation.chat.reasoning;
        (reasoning.enabled, reasoning.effort) = match mode.to_lowercase().as_str() {
            "" => (reasoning.enabled, reasoning.effort),
            "on" | "true" => (Some(true), None),
            "off" | "false" | "none" => (Some(false), None),
            "auto" => (None, None),
            level => {
                let effort = serde_json::from_value::<Effort>(level.into());
                (
                    Some(true),
                    Some(effort.map_err(|_| {
                        anyhow!("/think takes on, off, auto, minimal, low, medium, high, xhigh or max")
                    })?),
                )
            }
        };
        reasoning.budget.take_if(|budget| *budget == 0 && reasoning.enabled == Some(true));
        let state = match (reasoning.enabled, reasoning.effort) {
            (Some(false), _) => "off".to_owned(),
            (_, Some(effort)) => format!("on, with {effort:?} effort").to_lowercase(),
            (Some(true), None) => "on".to_owned(),
            (None, None) => "left to the model".to_owned(),
        };
        let can_think =
            self.conversation.model.processor.template().is_ok_and(|template| template.features.thinks);
        let caveat = if can_think { "" } else { ", but that has no effect on this model" };
        show(&format!("Reasoning is {state}{caveat}."))
    }

    fn list_models(&self) -> Result<()> {
        let offers = model_name::offers(None);
        let others = offers.iter().filter(|offer| {
            offer.facts().is_ok_and(|facts| facts.can(shohin_catalog::Capability::Completion))
        });
        let names = Vec::from_iter(others.map(|offer| offer.name.as_str()));
        let list =
            if names.is_empty() { String::new() } else { format!(" Downloaded: {}.", names.join(", ")) };
        show(&format!("The model is {}.{list}", self.spec.name))
    }

    fn switch_model(&mut self, name: &str) -> Result<()> {
        let mut spec = self.flags.resolve(Some(name))?;
        if same_file(&spec.path, &self.first_spec.path) {
            spec = self.first_spec.clone();
        } else {
            // These flags were given for the first model.
            let options = &mut spec.options;
            (
                options.drafter,
                options.projector,
                options.tokenizer,
                options.chat_template,
                spec.drafter_kind,
            ) = Default::default();
        }
        let is_encoder = self.runtime.open(&spec)?.workload(&spec.options)?.model.config.is_encoder();
        ensure!(!is_encoder, EngineError::OnlyEmbeddings);
        // There may not be memory for both.
        self.runtime.unload(&self.conversation.model);
        match self.flags.load(self.runtime, &spec) {
            Ok(model) => (self.conversation.model, self.spec) = (model, spec),
            Err(error) => {
                log::error!("{error:#}");
                self.conversation.model = self.flags.load(self.runtime, &self.spec)?;
            }
        }
        show(&format!("The model is {}.", self.spec.name))
    }

    fn save(&mut self, path: PathBuf) -> Result<()> {
        let would_replace = path.exists() && self.file.as_ref() != Some(&path);
        ensure!(
            !would_replace || self.editor.confirm(&format!("{} exists; replace it?", path.display()))?,
            "the chat was not saved"
        );
        saved_chat::save(&path, self.messages())?;
        show(&format!("Saved to {}.", self.file.insert(path).display()))
    }

    fn load(&mut self, path: PathBuf) -> Result<()> {
        *self.messages() = saved_chat::load(&path)?;
        (self.results, self.file) = (Vec::new(), Some(path));
        let messages = self.messages();
        let last = messages.last().map(|last| format!(" The last is:\n{}", last.content));
        show(&format!("Loaded {} messages.{}", messages.len(), last.unwrap_or_default()))
    }
}

fn same_file(a: &Path, b: &Path) -> bool {
    a.canonicalize().is_ok_and(|a| b.canonicalize().is_ok_and(|b| a == b))
}

/// Standard output holds only the answers.
fn show(text: &str) -> Result<()> {
    Ok(writeln!(io::stderr(), "{text}")?)
}
