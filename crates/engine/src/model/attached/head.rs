//! A drafter's two ends: the embedding and the output head. Either may be the model's, and the head may
//! have rows for only some tokens.

use shohin_backend::{Backend, Input};

use crate::model::layers::project_head;
use crate::model::reader::{Reader, Store};
use crate::model::weights::Weights;
use crate::model::{Config, spread_best};
use crate::{Result, Token};

/// Those that a drafter's file has.
pub struct OwnEnds<M> {
    pub embedding: Option<M>,
    pub head: Option<M>,
    pub head_rows: usize,
}

impl<M> OwnEnds<M> {
    /// Each is the first of its names that the file has.
    pub fn take(
        config: &Config,
        embeddings: &[&str],
        heads: &[&str],
        reader: &mut Reader<'_, impl Store<Matrix = M>>,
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

pub struct Ends<B: Backend> {
    embedding: Option<B::Matrix>,
    head: Option<B::Matrix>,
    /// The token of each row, if the head is pruned.
    tokens: Option<Vec<Token>>,
    vocabulary: usize,
    pub rows: usize,
    /// The memory that was taken for the two, even if the head then proved useless.
    pub own_bytes: usize,
    logits: B::Buffer,
}

impl<B: Backend> Ends<B> {
    /// A pruned head is left unused if there are no `tokens` for it.
    pub fn new(
        backend: &mut B,
        own: OwnEnds<B::Matrix>,
        tokens: Option<Vec<Token>>,
        vocabulary: usize,
        step_rows: usize,
    ) -> Result<Self> {
        let OwnEnds { embedding, head, head_rows } = own;
        let own_bytes = embedding.iter().chain(&head).map(B::matrix_bytes).sum();
        let rows = tokens.as_ref().map_or(vocabulary, Vec::len);
        let (head, logits) = (head.filter(|_| head_rows == rows), backend.new_buffer(step_rows, rows)?);
        Ok(Self { embedding, head, tokens, vocabulary, rows, own_bytes, logits })
    }

    /// A borrowed matrix brings its rotation with it.
    pub fn embedding<'a>(&'a self, model: &'a Weights<B::Matrix, B::Buffer>) -> &'a B::Matrix {
        self.embedding.as_ref().unwrap_or(&model.embedding)
    }

    pub fn head<'a>(&'a self, model: &'a Weights<B::Matrix, B::Buffer>) -> &'a B::Matrix {
        self.head.as_ref().unwrap_or(model.head())
    }

    /// Groups are of token ids, so they mean nothing to a pruned head.
    pub fn usable<'a>(&self, groups: Option<&'a [usize]>) -> Option<&'a [usize]> {
        groups.filter(|_| self.tokens.is_none())
    }

    /// The logits, by the head's own rows.
    pub fn project(
        &mut self,
        backend: &mut B,
        model: &Weights<B::Matrix, B::Buffer>,
        input: Input<'_, B::Buffer>,
        groups: Option<&[usize]>,
    ) -> &mut B::Buffer {
        let groups = self.usable(groups);
        project_head(backend, input, self.head.as_ref().unwrap_or(model.head()), groups, &mut self.logits);
        &mut self.logits
    }

    /// From the head's rows to token ids.
    pub fn spread(&self, by_row: Vec<f32>) -> Vec<f32> {
        let Some(tokens) = &self.tokens else { return by_row };
        let mut by_token = vec![f32::NEG_INFINITY; self.vocabulary];
        tokens.iter().zip(by_row).for_each(|(&token, logit)| by_token[token as usize] = logit);
        by_token
    }
}

/// A row of so many `logits` that were [ranked](Backend::rank). Only the best are read, if the device has picked them out.
pub fn read_best<B: Backend>(backend: &B, logits: &B::Buffer, row: usize, len: usize) -> Vec<f32> {
    backend
        .best(logits, row)
        .map_or_else(|| backend.read(logits, row).to_vec(), |best| spread_best(best, len))
}
