//! A loaded model, and what it can be asked.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use shohin_chat::{Chat, Constraint, Prompt};
use shohin_engine::{Generation, normalize};
use shohin_runtime::{LoadedModel, ModelSpec, Runtime};
use shohin_text::Specials;

use crate::{
    DraftLimits, Format, Message, Options, Reasoning, Reply, Result, Sampling, Tool, ToolChoice,
    request_error,
};

/// The one runtime of the program's models. It goes with the last of them.
static RUNTIME: Mutex<Weak<Runtime>> = Mutex::new(Weak::new());

/// A model, running on threads of its own. It can be shared, and answers several requests at once. All the models of a
/// program share one thread pool and one budget for KV.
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
    runtime: Arc<Runtime>,
    loaded: Arc<LoadedModel>,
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
    /// For a chat: whether, how hard and for how many tokens the model thinks.
    pub reasoning: Reasoning,
    /// For a chat: the functions that the model may call. A call is held to its tool's schema.
    pub tools: Vec<Tool>,
    /// Which of those it may or must call.
    pub tool_choice: ToolChoice,
    /// Whether an answer may have more than one call. On by default.
    pub parallel_calls: bool,
    /// A JSON schema or a grammar that the answer's text is held to.
    pub format: Option<Format>,
}

impl Settings {
    fn constraint(&self) -> Option<Constraint> {
        self.format.clone().map(|format| Constraint { format, field: "format" })
    }
}

impl Model {
    /// Loads a GGUF file, or a checkpoint's folder: safetensors, an MLX pack or an ONNX export.
    ///
    /// ```
    /// # let path = shohin_testkit::TinyModel::narrow().gguf().temporary();
    /// use shohin::{Device, KvType, Model, Options};
    ///
    /// let mut options = Options::default();
    /// options.device = Device::Cpu;
    /// options.context = Some(4096);
    /// options.key_type = KvType::Q8_0;
    /// let model = Model::load(&path, &options)?;
    /// # Ok::<(), shohin::Error>(())
    /// ```
    pub fn load(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        let runtime = shared_runtime();
        let path = path.as_ref();
        let spare_projector = shohin_hub::projector_beside(path);
        let loaded = runtime
            .load(&ModelSpec { spare_projector, ..ModelSpec::new(path.to_owned(), options.clone()) })?;
        Ok(Self { runtime, loaded })
    }

    /// The settings that the model's file recommends, and llama.cpp's where it is silent.
    pub fn settings(&self) -> Settings {
        let Generation { sampling, max_tokens, stop, drafts, .. } = self.loaded.usual_defaults().clone();
        Settings {
            sampling,
            max_tokens,
            stop,
            drafts,
            reasoning: Reasoning::default(),
            tools: Vec::new(),
            tool_choice: ToolChoice::Auto,
            parallel_calls: true,
            format: None,
        }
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
    ///     let answer = model.chat(&chat, &settings)?.message()?;
    ///     println!("{}", answer.content);
    ///     chat.push(answer);
    /// }
    /// # Ok::<(), shohin::Error>(())
    /// ```
    pub fn chat(&self, messages: &[Message], settings: &Settings) -> Result<Reply<'_>> {
        self.answer(self.loaded.processor.chat(chat(messages, settings)), settings)
    }

    /// The tokens of the prompt that [`chat`](Self::chat) would read, tools included. The model is not run.
    pub fn count_tokens(&self, messages: &[Message], settings: &Settings) -> Result<usize> {
        Ok(self.loaded.processor.chat(chat(messages, settings)).map_err(request_error)?.input.tokens.len())
    }

    /// Whether its chats may have images, which takes a [vision projector](Options::projector).
    ///
    /// ```no_run
    /// use shohin::{Image, Message, Model, Options};
    ///
    /// let model = Model::load(shohin::pull("bonsai-2:9b")?, &Options::default())?;
    /// assert!(model.reads_images());
    /// let question = Message::user("What tree is this?").with_image(Image::open("tree.jpg")?);
    /// println!("{}", model.chat(&[question], &model.settings())?.message()?.content);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn reads_images(&self) -> bool {
        self.loaded.processor.reads_images()
    }

    /// The embedding of each text, with a length of 1. It takes an embedding model, or [`Options::pooling`]. A text gets the
    /// same bits in any batch. One that is longer than the [context](Self::context) is an error. With
    /// [`Pooling::None`](crate::Pooling::None), a text's result is the vectors of its tokens, one after another.
    ///
    /// ```
    /// # let path = shohin_testkit::tiny_bert().temporary();
    /// # let mut options = shohin::Options::default();
    /// # options.device = shohin::Device::Cpu;
    /// # let model = shohin::Model::load(&path, &options)?;
    /// let vectors = model.embed(&["a small tree", "a tall tree"])?;
    /// let similarity: f32 = vectors[0].iter().zip(&vectors[1]).map(|(a, b)| a * b).sum();
    /// assert!(similarity.abs() < 1.0);
    /// # Ok::<(), shohin::Error>(())
    /// ```
    pub fn embed(&self, texts: &[impl AsRef<str>]) -> Result<Vec<Vec<f32>>> {
        let vocabulary = self.loaded.engine().vocabulary();
        let tokenize =
            |text: &str| Ok(vocabulary.for_embedding(vocabulary.encode(text, Specials::Literal)?, None));
        let tokens = texts.iter().map(|text| tokenize(text.as_ref())).collect::<shohin_engine::Result<_>>();
        let mut results = tokens
            .and_then(|tokens| self.loaded.embed(tokens))
            .map_err(|error| request_error(error.into()))?;
        results.iter_mut().flatten().for_each(|vector| normalize(vector));
        Ok(results.iter().map(|vectors| vectors.concat()).collect())
    }

    /// The most tokens that a prompt and its answer can have together.
    pub fn context(&self) -> usize {
        self.loaded.engine().window()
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
        self.answer(self.loaded.processor.text(prompt, settings.constraint()), settings)
    }

    fn answer(&self, prompt: shohin_chat::Result<Prompt>, settings: &Settings) -> Result<Reply<'_>> {
        let generation = Generation {
            sampling: settings.sampling.clone(),
            max_tokens: settings.max_tokens,
            stop: settings.stop.clone(),
            drafts: settings.drafts,
            ..Generation::default()
        };
        prompt
            .and_then(|prompt| self.loaded.answer(prompt, generation))
            .map(Reply::new)
            .map_err(request_error)
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        self.runtime.unload(&self.loaded);
    }
}

fn shared_runtime() -> Arc<Runtime> {
    let mut shared = RUNTIME.lock().unwrap_or_else(PoisonError::into_inner);
    let runtime = shared.upgrade().unwrap_or_default();
    *shared = Arc::downgrade(&runtime);
    runtime
}

fn chat(messages: &[Message], settings: &Settings) -> Chat {
    Chat {
        tools: settings.tools.clone(),
        tool_choice: settings.tool_choice.clone(),
        one_call_only: !settings.parallel_calls,
        reasoning: settings.reasoning,
        constraint: settings.constraint(),
        ..Chat::new(messages.to_vec())
    }
}
