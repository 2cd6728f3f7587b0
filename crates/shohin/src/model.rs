//! A loaded model, and what it can be asked.

use std::path::Path;

use serde_json::{Value, json};
use shohin_engine::{DraftLimits, Engine, Request, Sampling, Token};
use shohin_text::{Chat, Specials};

use crate::{Error, Options, Reply, Result, starting};

/// A model, running on threads of its own. It can be shared, and answers several requests at once.
///
/// ```
/// # let path = shohin_testkit::TinyModel::narrow().gguf().temporary();
/// # let mut options = shohin::Options::default();
/// # options.device = shohin::Device::Cpu;
/// # let model = shohin::Model::load(&path, &options)?;
/// let mut settings = model.settings();
/// settings.max_tokens = Some(8);
/// settings.sampling.seed = Some(7);
/// let answer = || model.complete("Once upon a", &settings)?.collect::<shohin::Result<String>>();
///
/// // Requests that meet are batched, and get what they would have got alone.
/// let alone = answer()?;
/// let together = std::thread::scope(|scope| [(); 2].map(|()| scope.spawn(answer)).map(|run| run.join().unwrap()));
/// for text in together {
///     assert_eq!(text?, alone);
/// }
/// # Ok::<(), shohin::Error>(())
/// ```
pub struct Model {
    engine: Engine,
}

/// How to answer. Start from [`Model::settings`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// The most tokens in the answer. The context is a limit in any case.
    pub max_tokens: Option<usize>,
    /// Texts that end the answer, and are left out of it.
    pub stop: Vec<String>,
    /// Bounds on speculation. They change the speed and nothing else.
    pub drafts: DraftLimits,
}

/// One turn of a chat.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    role: &'static str,
    content: String,
}

impl Message {
    /// Instructions for the whole chat.
    pub fn system(content: impl Into<String>) -> Self {
        Self { role: "system", content: content.into() }
    }

    /// What the user said.
    pub fn user(content: impl Into<String>) -> Self {
        Self { role: "user", content: content.into() }
    }

    /// What the model answered.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self { role: "assistant", content: content.into() }
    }

    fn to_json(&self) -> Value {
        json!({"role": self.role, "content": self.content})
    }
}

impl Model {
    /// Loads a GGUF file, or a checkpoint's folder: safetensors, an MLX pack or an ONNX export.
    pub fn load(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        starting::start(path.as_ref(), options).map(Self::new)
    }

    pub(crate) fn new(engine: Engine) -> Self {
        Self { engine }
    }

    /// The settings that the model's file recommends, and llama.cpp's where it is silent.
    pub fn settings(&self) -> Settings {
        let Request { sampling, max_tokens, stop, drafts, .. } = self.engine.request(Vec::new());
        Settings { sampling, max_tokens, stop, drafts }
    }

    /// Answers a chat, through the model's chat template. Give the whole chat each time: what earlier
    /// requests had in common with it is not read again. A control token that is spelled in a message
    /// stays text, and a last message of the assistant's is continued.
    ///
    /// ```
    /// # let path = shohin_testkit::TinyModel::narrow().gguf().temporary();
    /// # let mut options = shohin::Options::default();
    /// # options.device = shohin::Device::Cpu;
    /// # let model = shohin::Model::load(&path, &options)?;
    /// use shohin::Message;
    ///
    /// let mut settings = model.settings();
    /// settings.max_tokens = Some(16);
    /// let mut chat = vec![Message::system("Be brief.")];
    /// for question in ["Why are bonsai small?", "How small?"] {
    ///     chat.push(Message::user(question));
    ///     let answer: String = model.chat(&chat, &settings)?.collect::<Result<_, _>>()?;
    ///     chat.push(Message::assistant(answer));
    /// }
    /// # Ok::<(), shohin::Error>(())
    /// ```
    pub fn chat(&self, messages: &[Message], settings: &Settings) -> Result<Reply<'_>> {
        let chat = Chat { messages: messages.iter().map(Message::to_json).collect(), ..Chat::default() };
        let language = self.engine.language();
        self.answer(language.render(chat).and_then(|prompt| language.encode_rendered(&prompt)), settings)
    }

    /// Continues a text, with no template. Control tokens may be spelled out in it.
    ///
    /// ```
    /// # let path = shohin_testkit::TinyModel::narrow().gguf().temporary();
    /// # let mut options = shohin::Options::default();
    /// # options.device = shohin::Device::Cpu;
    /// # let model = shohin::Model::load(&path, &options)?;
    /// let mut settings = model.settings();
    /// settings.sampling.temperature = 0.0;
    /// settings.max_tokens = Some(16);
    /// settings.stop = vec![".".to_owned()];
    /// let sentence: String = model.complete("A bonsai is", &settings)?.collect::<Result<_, _>>()?;
    /// assert!(!sentence.contains('.'));
    /// # Ok::<(), shohin::Error>(())
    /// ```
    pub fn complete(&self, prompt: &str, settings: &Settings) -> Result<Reply<'_>> {
        self.answer(self.engine.language().encode_prompt(prompt, Specials::Parse), settings)
    }

    fn answer(&self, prompt: shohin_engine::Result<Vec<Token>>, settings: &Settings) -> Result<Reply<'_>> {
        let Settings { sampling, max_tokens, stop, drafts } = settings.clone();
        let request = Request {
            sampling,
            max_tokens,
            stop,
            drafts,
            ..self.engine.request(prompt.map_err(Error::of_engine)?)
        };
        Reply::start(&self.engine, request)
    }
}
