//! What a model's header says of it, for listing it without loading it.

use std::path::Path;

use shohin_chat::{CHATML, ChatTemplate};
use shohin_engine::{Config, Error as EngineError, Generation, ModelLoader, Sampling, Vocabulary};
use shohin_formats::{Error as FileError, ModelFile};
use shohin_runtime::{ModelSpec, error, files, vision};

/// Something that a model can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Capability {
    /// It chats and continues text.
    Completion,
    /// It can be given tools. A template that knows of none has them described in its system message.
    Tools,
    /// It reasons before it answers.
    Thinking,
    /// It fills in the middle of a text.
    Insert,
    /// It reads images.
    Vision,
    /// It makes embeddings.
    Embedding,
}

impl Capability {
    /// Ollama's word for it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Completion => "completion",
            Self::Tools => "tools",
            Self::Thinking => "thinking",
            Self::Insert => "insert",
            Self::Vision => "vision",
            Self::Embedding => "embedding",
        }
    }
}

/// A model that can be run.
pub struct Facts {
    /// Its shape.
    pub config: Config,
    /// The type that most of its weights have.
    pub packing: String,
    /// The number of its weights.
    pub parameters: u64,
    /// The context that it will be loaded with. The memory may hold less.
    pub context: usize,
    /// What it can do.
    pub capabilities: Vec<Capability>,
    /// The settings that its chats start from.
    pub defaults: Generation,
    /// Its chat template.
    pub template: String,
}

/// Why some files cannot be run.
pub struct Fault {
    /// The cause, and what would help.
    pub message: String,
    /// Whether they are a damaged GGUF model, rather than something that was never meant for this program.
    pub is_damage: bool,
}

impl Facts {
    pub(crate) fn read(spec: &ModelSpec) -> Result<Self, Fault> {
        Self::try_read(spec).map_err(|error| Fault::new(&spec.path, error))
    }

    fn try_read(spec: &ModelSpec) -> shohin_engine::Result<Self> {
        let file = ModelFile::open(&spec.path)?;
        let config = ModelLoader::new(&file)?.config;
        let own_template = file.metadata.get("tokenizer.chat_template")?;
        let template = spec.options.chat_template.as_deref().or(own_template).unwrap_or(CHATML);
        let features = ChatTemplate::new(template, "", "").ok().map(|template| template.features);
        let thinks = features.as_ref().is_some_and(|features| features.thinks);
        let chats = config.pooling.is_none() && !config.is_encoder();
        let capabilities = [
            (Capability::Completion, chats),
            (Capability::Tools, chats && features.is_some()),
            (Capability::Thinking, chats && thinks),
            (Capability::Insert, chats && Vocabulary::can_fill_in(&file.metadata, config.vocabulary)?),
            (Capability::Vision, vision::projector(spec, &config).is_ok_and(|found| found.is_some())),
            (Capability::Embedding, !chats || spec.embeds || spec.options.pooling.is_some()),
        ];
        Ok(Self {
            packing: files::packing(&file),
            parameters: file.weights(),
            context: spec.options.context.unwrap_or(config.trained_context).min(config.max_context),
            capabilities: capabilities
                .into_iter()
                .filter_map(|(capability, has)| has.then_some(capability))
                .collect(),
            defaults: spec.defaults(&Sampling::recommended_by(&file.metadata)?).get(thinks).clone(),
            template: template.to_owned(),
            config,
        })
    }

    /// Whether it has this capability.
    pub fn can(&self, capability: Capability) -> bool {
        self.capabilities.contains(&capability)
    }
}

impl Fault {
    fn new(path: &Path, error: EngineError) -> Self {
        let is_foreign = matches!(
            error,
            EngineError::DrafterAsModel
                | EngineError::File(FileError::Unsupported(_) | FileError::NotAModel(_))
        );
        Self { is_damage: !is_foreign && !path.is_dir(), message: error::of_loading(path, error).to_string() }
    }
}
