//! A model that is ready to answer.

use std::path::PathBuf;

use shohin_chat::{ChatDefaults, ChatProcessor, Prompt};
use shohin_engine::{Engine, Generation, ParkedCache};

use crate::{AnswerStream, ByThinking, Failover};

/// A running model, with what turns chats into its requests.
pub struct LoadedModel {
    /// Its name in answers.
    pub name: String,
    /// The file or folder that it came from.
    pub path: PathBuf,
    /// Its chat template and vocabulary.
    pub processor: ChatProcessor,
    /// The settings that its requests start from.
    pub defaults: ByThinking<Generation>,
    /// The settings of the chats that do not have their own.
    pub chat: ChatDefaults,
    /// Its engine, and the one that takes over if the GPU is lost.
    pub engines: Failover,
    /// What its cache holds good for.
    pub cache_identity: String,
}

/// The prefix cache of a model that has been unloaded. It shrinks as others need the memory, and is freed when dropped.
pub struct KeptCache {
    pub(crate) cache: ParkedCache,
    pub(crate) identity: String,
}

impl LoadedModel {
    /// The engine that takes its requests now.
    pub fn engine(&self) -> &Engine {
        self.engines.current()
    }

    /// Whether it runs on the CPU.
    pub fn is_on_cpu(&self) -> bool {
        self.engine().info().device_name == shohin_cpu::NAME
    }

    /// The settings of a chat that leaves thinking to the template.
    pub fn usual_defaults(&self) -> &Generation {
        self.defaults.get(self.processor.template().is_ok_and(|template| template.features.thinks))
    }

    /// Starts an answer, for a caller that waits for it on its own thread.
    pub fn answer(&self, prompt: Prompt, generation: Generation) -> shohin_chat::Result<AnswerStream> {
        let (request, answer) = prompt.into_request(generation);
        Ok(AnswerStream::start(self.engine(), request, answer)
            .map_err(|error| self.engines.explain(error))?)
    }
}
