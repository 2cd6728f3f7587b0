//! What to load, and how its requests are to start out.

use std::path::PathBuf;

use shohin_chat::ChatDefaults;
use shohin_engine::{DrafterKind, Generation, Overrides};

use crate::Options;

/// A model, with all its settings.
#[derive(Clone)]
pub struct ModelSpec {
    /// A GGUF file, or a checkpoint's folder.
    pub path: PathBuf,
    /// The model's name in answers.
    pub name: String,
    /// How to load and run it.
    pub options: Options,
    /// The kind of drafter that the user has asked for, if any. Finding none is then an error.
    pub drafter_kind: Option<DrafterKind>,
    /// Files that may be drafters for it, the likeliest first. If it has no other drafter, it takes the first that suits it.
    pub spare_drafters: Vec<PathBuf>,
    /// The projector beside it. It is used if the options name none, and it suits the model.
    pub spare_projector: Option<PathBuf>,
    /// Whether it makes embeddings even if its file states no pooling: by the mean for an encoder, else by the last token.
    pub embeds: bool,
    /// Whether a GPU that `auto` has chosen must take it. A model that had the GPU before would give other bits elsewhere.
    pub stays_on_gpu: bool,
    /// Set to record hidden states: the last block's output, and the inputs of these blocks.
    pub taps: Option<Vec<usize>>,
    /// The default settings of its requests, apart from their sampling.
    pub defaults: Generation,
    /// The default settings of its chats.
    pub chat: ChatDefaults,
    /// The sampling that its maker recommends, which goes before what its file does.
    pub recommended: ByThinking<Overrides>,
    /// The user's changes to that sampling.
    pub sampling: Overrides,
}

/// A setting that may depend on whether the model thinks before it answers.
#[derive(Clone, Default)]
pub struct ByThinking<T> {
    /// For an answer with reasoning.
    pub thinking: T,
    /// For one without.
    pub direct: T,
}

impl<T> ByThinking<T> {
    /// The one that applies.
    pub fn get(&self, thinks: bool) -> &T {
        if thinks { &self.thinking } else { &self.direct }
    }
}

impl ModelSpec {
    /// A model that is named after its path, with the default settings.
    pub fn new(path: PathBuf, options: Options) -> Self {
        Self {
            name: path.display().to_string(),
            path,
            options,
            drafter_kind: None,
            spare_drafters: Vec::new(),
            spare_projector: None,
            embeds: false,
            stays_on_gpu: false,
            taps: None,
            defaults: Generation::default(),
            chat: ChatDefaults::default(),
            recommended: ByThinking::default(),
            sampling: Overrides::default(),
        }
    }

    /// The settings that requests start from, for a model whose file recommends `sampling`.
    pub fn defaults(&self, sampling: &shohin_engine::Sampling) -> ByThinking<Generation> {
        let [thinking, direct] = [true, false].map(|thinks| {
            let mut sampling = sampling.clone();
            self.recommended.get(thinks).apply(&mut sampling);
            self.sampling.apply(&mut sampling);
            Generation { sampling, ..self.defaults.clone() }
        });
        ByThinking { thinking, direct }
    }
}
