//! A drafter's embedding and output head. Either may be borrowed from the model, and the head may be *pruned* to rows
//! for only some tokens.

use shohin_backend::{Backend, Input};

use crate::model::Config;
use crate::model::layers::project_head;
use crate::model::reader::{TensorReader, TensorSink};
use crate::model::weights::Weights;
use crate::{Result, Token};

/// The embedding and head that a drafter's file has. `None` means that the model's is used.
pub struct VocabWeights<M> {
    pub embedding: Option<M>,
    pub head: Option<M>,
    pub head_rows: usize,
}

impl<M> VocabWeights<M> {
    /// Loads the first name in `embeddings`, and the first in `heads`, that the file has.
    pub fn take(
        config: &Config,
        embeddings: &[&str],
        heads: &[&str],
        reader: &mut TensorReader<'_, impl TensorSink<Matrix = M>>,
    ) -> Result<Self> {
        let Config { width, vocabulary, .. } = *config;
        let [embedding, head] = [embeddings, heads].map(|names| names.iter().find(|name| reader.has(name)));
        reader.skip(|name| embeddings.contains(&name) || heads.contains(&name));
        let head_rows = head.map_or(vocabulary, |&name| reader.file.tensors[name].rows().min(vocabulary));
        Ok(Self {
            embedding: embedding.map(|name| reader.matrix(name, width, vocabulary)).transpose()?,
            head: head.map(|name| reader.matrix(name, width, head_rows)).transpose()?,
            head_rows,
        })
    }
}

pub struct VocabLayers<B: Backend> {
    embedding: Option<B::Matrix>,
    head: Option<B::Matrix>,
    /// The token of each row, if the head is pruned.
    tokens: Option<Vec<Token>>,
    vocabulary: usize,
    /// The rows of the head in use.
    pub rows: usize,
    /// The memory taken by the drafter's own embedding and head, even if the head turned out to be unusable.
    pub own_bytes: usize,
    logits: B::Buffer,
}

impl<B: Backend> VocabLayers<B> {
    /// A pruned head is left unused if there are no `tokens` for it.
    pub fn new(
        backend: &mut B,
        own: VocabWeights<B::Matrix>,
        tokens: Option<Vec<Token>>,
        vocabulary: usize,
        logit_rows: usize,
    ) -> Result<Self> {
        let VocabWeights { embedding, head, head_rows } = own;
        let own_bytes = embedding.iter().chain(&head).map(B::matrix_bytes).sum();
        let rows = tokens.as_ref().map_or(vocabulary, Vec::len);
        let head = head.filter(|_| head_rows == rows);
        let logits = backend.new_buffer(logit_rows, rows)?;
        Ok(Self { embedding, head, tokens, vocabulary, rows, own_bytes, logits })
    }

    /// The drafter's embedding, or else the model's. A matrix carries its own rotation, so either can be used alike.
    pub fn embedding<'a>(&'a self, model: &'a Weights<B::Matrix, B::Buffer>) -> &'a B::Matrix {
        self.embedding.as_ref().unwrap_or(&model.embedding)
    }

    pub fn head<'a>(&'a self, model: &'a Weights<B::Matrix, B::Buffer>) -> &'a B::Matrix {
        self.head.as_ref().unwrap_or(model.head())
    }

    /// Returns `groups` unless the head is pruned. Groups are ranges of token ids, which a pruned head's rows are
    /// not.
    pub fn usable_groups<'a>(&self, groups: Option<&'a [usize]>) -> Option<&'a [usize]> {
        groups.filter(|_| self.tokens.is_none())
    }

    /// Computes the logits, one for each row of the head.
    pub fn project(
        &mut self,
        backend: &mut B,
        model: &Weights<B::Matrix, B::Buffer>,
        input: Input<'_, B::Buffer>,
        groups: Option<&[usize]>,
    ) -> &mut B::Buffer {
        let groups = self.usable_groups(groups);
        project_head(backend, input, self.head.as_ref().unwrap_or(model.head()), groups, &mut self.logits);
        &mut self.logits
    }

    /// Reorders logits from the head's rows to token ids. Tokens that the head lacks get negative infinity.
    pub fn by_token_id(&self, by_row: Vec<f32>) -> Vec<f32> {
        let Some(tokens) = &self.tokens else { return by_row };
        let mut by_token = vec![f32::NEG_INFINITY; self.vocabulary];
        tokens.iter().zip(by_row).for_each(|(&token, logit)| by_token[token as usize] = logit);
        by_token
    }
}

/// Has a GPU pick out the top logits, so that [`read_best`] need not copy whole rows from it.
pub fn prepare_to_read<B: Backend>(backend: &mut B, logits: &mut B::Buffer) {
    if B::COPIES_TO_READ {
        backend.select_top_logits(logits);
    }
}

/// Reads a row of `len` logits. If the device has selected the top ones, the rest are negative infinity. A drafter needs
/// no more.
pub fn read_best<B: Backend>(backend: &B, logits: &B::Buffer, row: usize, len: usize) -> Vec<f32> {
    let Some(best) = backend.top_logits(logits, row) else { return backend.read(logits, row).to_vec() };
    let mut logits = vec![f32::NEG_INFINITY; len];
    for candidate in best.iter().filter(|candidate| (candidate.token as usize) < len) {
        logits[candidate.token as usize] = candidate.logit;
    }
    logits
}
