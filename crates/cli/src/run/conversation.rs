//! A chat, and the model that answers it.

use std::sync::Arc;

use anyhow::{Context, Result};
use shohin_chat::{Chat, Image, Message, Prompt, Role};
use shohin_engine::Generation;
use shohin_runtime::LoadedModel;

use super::printer::Printer;
use super::settings::Settings;

pub struct Conversation {
    pub model: Arc<LoadedModel>,
    pub chat: Chat,
    pub settings: Settings,
    pub printer: Printer,
    /// The images for the user's next message.
    pub attached: Vec<Image>,
}

impl Conversation {
    /// Reads an image for the next message, and checks it now.
    pub fn attach(&mut self, path: &std::path::Path) -> Result<()> {
        let image = Image::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        anyhow::ensure!(
            self.model.processor.reads_images(),
            "this model reads only text; images need a vision projector, which is named after its model or given by --mmproj"
        );
        self.model.processor.prepare_image(&image).with_context(|| path.display().to_string())?;
        self.attached.push(image);
        Ok(())
    }

    /// The user's message with this text, and the images that are attached.
    pub fn question(&self, text: String) -> Message {
        self.attached.iter().cloned().fold(Message::user(text), Message::with_image)
    }

    /// Makes `messages` and the answer to them the chat, and says whether Ctrl-C stopped the answer. A stopped answer stays, as
    /// far as it got. A turn that fails leaves the chat as it was. Each `attempt` samples differently, even with a fixed seed.
    pub fn answer(&mut self, mut messages: Vec<Message>, attempt: usize) -> Result<bool> {
        let prompt = self.prompt(&messages)?;
        let defaults = self.model.defaults.get(prompt.plan.may_think).clone();
        let generation = Generation { choice: attempt, ..self.settings.apply_to(defaults)? };
        let printed = self.printer.print(&self.model, prompt, generation)?;
        messages.push(printed.message);
        self.chat.messages = messages;
        Ok(printed.was_stopped)
    }

    /// `messages` without as many of their oldest turns as leaves a quarter of the context for the answer, or else
    /// without all but the newest. `None` if even that does not fit.
    pub fn shortened(&self, messages: &[Message]) -> Option<Vec<Message>> {
        let opening = messages.iter().take_while(|message| message.role == Role::System).count();
        let from = |start: usize| [&messages[..opening], &messages[start..]].concat();
        let window = self.model.engine().window();
        let fits = |start: usize, most: usize| {
            self.prompt(&from(start)).is_ok_and(|prompt| prompt.input.tokens.len() <= most)
        };
        let starts =
            Vec::from_iter((opening + 1..messages.len()).filter(|&index| messages[index].role == Role::User));
        let roomy = starts.get(starts.partition_point(|&start| !fits(start, window * 3 / 4)));
        roomy.or(starts.last().filter(|&&start| fits(start, window - 1))).map(|&start| from(start))
    }

    fn prompt(&self, messages: &[Message]) -> shohin_chat::Result<Prompt> {
        let mut chat = Chat { messages: messages.to_vec(), ..self.chat.clone() };
        // The chat may have begun with another model.
        for message in chat.messages.iter_mut().filter(|_| !self.model.processor.reads_images()) {
            let notes =
                "[image left out: only text can be read]\n".repeat(std::mem::take(&mut message.images).len());
            message.content.insert_str(0, &notes);
        }
        self.model.processor.chat(chat)
    }
}
