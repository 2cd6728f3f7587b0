//! From a chat, or a bare text, to what the engine is asked.

use std::sync::Arc;

use shohin_engine::{Generation, Input, Request, Token, Vocabulary};
use shohin_formats::Metadata;
use shohin_text::{AnswerParser, Calls, Guide, Rules, Section, Specials, THINK_OPEN, Tokenizer};

use crate::{
    Answer, CHATML, Chat, ChatTemplate, Constraint, Error, Image, ImageProcessor, RenderedChat, Result, Role,
    TemplateError,
};

/// A model's chat template and vocabulary, which together turn chats into prompts.
pub struct ChatProcessor {
    vocabulary: Arc<Vocabulary>,
    /// A broken template in a model's file fails chats only.
    template: Result<ChatTemplate, TemplateError>,
    images: Option<Arc<dyn ImageProcessor>>,
}

/// A prompt that is ready for the engine.
pub struct Prompt {
    /// What the model reads.
    pub input: Input,
    /// The grammar and the parser for its answer.
    pub plan: AnswerPlan,
}

/// How to hold an answer to its rules, and how to read it. Each of several answers to one prompt takes a clone.
#[derive(Clone)]
pub struct AnswerPlan {
    /// For [`Generation::guide`].
    pub guide: Option<Guide>,
    /// An answer with nothing in it yet.
    pub answer: Answer,
    /// Whether the answer may start with reasoning.
    pub may_think: bool,
}

impl Prompt {
    /// The request for one answer, and the answer that is to take its events.
    pub fn into_request(self, generation: Generation) -> (Request, Answer) {
        (Request::new(self.input, Generation { guide: self.plan.guide, ..generation }), self.plan.answer)
    }
}

impl ChatProcessor {
    /// Uses the template `replacement` if there is one, or else the one in the model's `metadata`, or else ChatML.
    pub fn new(vocabulary: Arc<Vocabulary>, metadata: &Metadata, replacement: Option<&str>) -> Result<Self> {
        let own = metadata.get("tokenizer.chat_template").map_err(shohin_engine::Error::from)?;
        let source = replacement.or(own).unwrap_or(CHATML);
        match ChatTemplate::new(source, &vocabulary.bos_text, &vocabulary.eos_text) {
            // A stuck template still has a thread running, which only the end of the process stops.
            Err(error) if replacement.is_some() || matches!(error, TemplateError::Stuck) => Err(error.into()),
            template => Ok(Self { vocabulary, template, images: None }),
        }
    }

    /// Lets chats have images.
    pub fn with_images(self, images: Arc<dyn ImageProcessor>) -> Self {
        Self { images: Some(images), ..self }
    }

    /// Whether chats may have images.
    pub fn reads_images(&self) -> bool {
        self.images.is_some()
    }

    /// The tokens and the pictures that stand for `image`. They are kept with it, so asking again costs nothing.
    pub fn prepare_image(&self, image: &Image) -> Result<Arc<Input>> {
        let fault = "this model reads only text; images need a model that has a vision projector (mmproj)";
        let processor = self.images.as_ref().ok_or_else(|| Error::Image(fault.to_owned()))?;
        image.prepare(processor).map_err(Error::Image)
    }

    /// The chat template, unless it is broken.
    pub fn template(&self) -> Result<&ChatTemplate> {
        Ok(self.template.as_ref().map_err(Clone::clone)?)
    }

    /// The text of the prompt for `chat`.
    pub fn render(&self, chat: &Chat) -> Result<RenderedChat> {
        chat.check()?;
        let image_text = self.images.as_ref().map_or("", |images| images.placeholder().text);
        Ok(self.template()?.render(chat, self.vocabulary.tokenizer()?, image_text)?)
    }

    /// The prompt for the assistant's next turn.
    pub fn chat(&self, chat: Chat) -> Result<Prompt> {
        self.chat_with(chat, |tokenizer, text| Ok(tokenizer.encode_masked(text)))
    }

    /// The same, for a caller that must bound the time and the memory of [`Tokenizer::encode_masked`].
    pub fn chat_with<E: From<Error>>(
        &self,
        chat: Chat,
        encode: impl FnOnce(&Tokenizer, &str) -> Result<Vec<Token>, E>,
    ) -> Result<Prompt, E> {
        let images = self.prepare_images(&chat)?;
        let rendered = self.render(&chat)?;
        let tokens = encode(self.vocabulary.tokenizer().map_err(Error::from)?, &rendered.masked)?;
        let input = self.insert_images(self.vocabulary.with_bos(tokens), &images)?;
        Ok(Prompt { input, plan: self.plan_chat(chat, &rendered)? })
    }

    fn prepare_images(&self, chat: &Chat) -> Result<Vec<Arc<Input>>> {
        let images = chat
            .messages
            .iter()
            .flat_map(|message| message.images.iter().map(|(_, image)| (message.role, image)));
        let prepare = |(role, image)| match role {
            Role::User | Role::Tool => self.prepare_image(image),
            _ => Err(Error::Image("only a user's message or a tool's result can have an image".to_owned())),
        };
        images.map(prepare).collect()
    }

    /// Replaces each placeholder among `tokens` with the next of the `images`.
    fn insert_images(&self, tokens: Vec<Token>, images: &[Arc<Input>]) -> Result<Input> {
        let Some(processor) = self.images.as_ref().filter(|_| !images.is_empty()) else {
            return Ok(tokens.into());
        };
        let texts = Vec::from_iter(tokens.split(|&token| token == processor.placeholder().token));
        if texts.len() != images.len() + 1 {
            let fault =
                format!("it marked {} places for the chat's {} images", texts.len() - 1, images.len());
            return Err(TemplateError::Failed(fault).into());
        }
        let mut input = Input::from(texts[0].to_vec());
        for (image, text) in images.iter().zip(&texts[1..]) {
            input.append(image);
            input.tokens.extend(*text);
        }
        Ok(input)
    }

    /// The prompt for continuing `text`, in which control tokens may be spelled out. No template is used.
    pub fn text(&self, text: &str, constraint: Option<Constraint>) -> Result<Prompt> {
        let tokens = self.vocabulary.encode_prompt(text, Specials::Parse)?;
        Ok(Prompt { input: tokens.into(), plan: self.plan_text(constraint)? })
    }

    /// The plan for the answer to a chat that has been [rendered](Self::render).
    fn plan_chat(&self, mut chat: Chat, rendered: &RenderedChat) -> Result<AnswerPlan> {
        if let Some(constraint) = chat.constraint.as_ref().filter(|_| rendered.continues_content) {
            let fault = "it cannot be enforced on an answer that the last message has begun";
            return Err(Error::Invalid(constraint.field, fault.to_owned()));
        }
        let calls = chat.take_calls(self.template()?.call_syntax())?;
        let tools = calls.as_ref().map_or_else(Arc::default, |calls| calls.tools.clone());
        // A required call comes at once, unless the chat gives time to think.
        let budget = chat.reasoning.budget.or(chat.tool_choice.is_required().then_some(0));
        let budget = budget.filter(|_| rendered.section != Section::Content);
        let guide = self.guide(rendered.section, budget, chat.constraint, calls)?;
        let section = guide.as_ref().map_or(rendered.section, Guide::section);

        let mut parser = AnswerParser::new(section, tools);
        parser.streams_calls = true;
        parser.inlines_reasoning = chat.inline_reasoning == Some(true) && budget != Some(0);
        let mut prefix = String::new();
        if rendered.continues_reasoning {
            parser.keep_leading_whitespace();
        } else if parser.inlines_reasoning && section == Section::Reasoning {
            // The template has written the opening tag, and the client expects to see both.
            prefix = format!("{THINK_OPEN}\n");
        }
        let answer = Answer::new(parser, prefix);
        Ok(AnswerPlan { guide, answer, may_think: section != Section::Content && budget != Some(0) })
    }

    /// The plan for an answer that is all content: no reasoning or calls are looked for in it.
    pub fn plan_text(&self, constraint: Option<Constraint>) -> Result<AnswerPlan> {
        Ok(AnswerPlan {
            guide: self.guide(Section::Content, None, constraint, None)?,
            answer: Answer::new(AnswerParser::new(Section::Content, Arc::default()), String::new()),
            may_think: false,
        })
    }

    /// `None` if there is no rule to hold the answer to.
    fn guide(
        &self,
        start: Section,
        reasoning_budget: Option<usize>,
        constraint: Option<Constraint>,
        calls: Option<Calls>,
    ) -> Result<Option<Guide>> {
        if reasoning_budget.is_none() && constraint.is_none() && calls.is_none() {
            return Ok(None);
        }
        let format = constraint.map(|Constraint { format, field }| (format, field));
        Ok(Some(self.vocabulary.guide(Rules { start, reasoning_budget, format, calls })?))
    }
}
