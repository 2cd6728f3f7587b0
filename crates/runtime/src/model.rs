//! A model that is ready to answer.

use std::path::PathBuf;

use shohin_chat::{ChatProcessor, Prompt};
use shohin_engine::{Engine, Generation};

use crate::{AnswerStream, Failover};

/// A running model, with what turns chats into its requests.
pub struct LoadedModel {
    /// Its name in answers.
    pub name: String,
    /// The file or folder that it came from.
    pub path: PathBuf,
    /// Its chat template and vocabulary.
    pub processor: ChatProcessor,
    /// The settings that its requests start from.
    pub defaults: Generation,
    /// Its engine, and the one that takes over if the GPU is lost.
    pub engines: Failover,
}

impl LoadedModel {
    /// The engine that takes its requests now.
    pub fn engine(&self) -> &Engine {
        self.engines.current()
    }

    /// Starts an answer, for a caller that waits for it on its own thread.
    pub fn answer(&self, prompt: Prompt, generation: Generation) -> shohin_chat::Result<AnswerStream> {
        let (request, answer) = prompt.into_request(generation);
        Ok(AnswerStream::start(self.engine(), request, answer)
            .map_err(|error| self.engines.explain(error))?)
    }
}
