//! What is asked of the engine: an input to read, and the output that is wanted from it.

use std::time::Duration;

use shohin_text::Guide;

use crate::{DraftLimits, PlacedPicture, Sampling, Scope, Token};

/// An input, and what is wanted from it.
#[derive(Clone, Debug)]
pub struct Request {
    /// The whole prompt. The engine decides how much of it comes from the cache.
    pub input: Input,
    /// What to report.
    pub output: Output,
    /// Whether to use the prefix cache and add to it. The result is the same either way.
    pub uses_cache: bool,
    /// The cache is shared only with requests of the same scope.
    pub scope: Scope,
}

impl Request {
    /// A request that uses the cache of the default scope.
    pub fn new(input: impl Into<Input>, output: impl Into<Output>) -> Self {
        Self { input: input.into(), output: output.into(), uses_cache: true, scope: Scope::default() }
    }

    /// A request for the hidden states of a text, which a [`Pooler`](crate::Pooler) turns into its embedding.
    pub fn embedding(tokens: Vec<Token>) -> Self {
        Self { uses_cache: false, ..Self::new(tokens, Output { states: true, ..Output::default() }) }
    }
}

/// What the model reads.
#[derive(Clone, Debug)]
pub struct Input {
    /// The prompt's tokens, one for each row of KV.
    pub tokens: Vec<Token>,
    /// The pictures that some of those tokens stand for, in order.
    pub pictures: Vec<PlacedPicture>,
}

impl From<Vec<Token>> for Input {
    fn from(tokens: Vec<Token>) -> Self {
        Self { tokens, pictures: Vec::new() }
    }
}

impl Input {
    /// Puts `other` after it.
    pub fn append(&mut self, other: &Self) {
        let moved = |placed: &PlacedPicture| PlacedPicture {
            index: self.tokens.len() + placed.index,
            ..placed.clone()
        };
        self.pictures.extend(other.pictures.iter().map(moved));
        self.tokens.extend(&other.tokens);
    }

    /// The memory of its pictures.
    pub fn picture_bytes(&self) -> usize {
        self.pictures.iter().map(|placed| placed.picture.rgb().len()).sum()
    }
}

/// What a request wants, in any combination. With none of them, it only fills the cache.
#[derive(Clone, Debug, Default)]
pub struct Output {
    /// Tokens that continue the input.
    pub generation: Option<Generation>,
    /// Report each input token's log-probability, with this many top alternatives. Nothing then comes from the cache.
    pub prompt_scores: Option<usize>,
    /// Report the [hidden states](crate::Model::states) of every token that is run. Nothing then comes from the cache.
    pub states: bool,
}

impl From<Generation> for Output {
    /// A limit of no tokens asks for no generation.
    fn from(generation: Generation) -> Self {
        Self { generation: (generation.max_tokens != Some(0)).then_some(generation), ..Self::default() }
    }
}

/// How to continue an input.
#[derive(Clone, Debug, Default)]
pub struct Generation {
    /// The most tokens to generate. The context is a limit in any case.
    pub max_tokens: Option<usize>,
    /// How to choose each token.
    pub sampling: Sampling,
    /// Texts that end the answer, and are left out of it.
    pub stop: Vec<String>,
    /// Tokens that end the answer, besides the vocabulary's own.
    pub extra_end_tokens: Vec<Token>,
    /// Ways to end the answer at the start of a line.
    pub line_limits: LineLimits,
    /// Whether to ban the tokens that end an answer.
    pub ignore_end: bool,
    /// Report each token's log-probability, with this many top alternatives.
    pub log_probabilities: Option<usize>,
    /// The index among several answers to one prompt and seed. Each index samples differently.
    pub choice: usize,
    /// The grammar and the reasoning budget that the answer is held to.
    pub guide: Option<Guide>,
    /// Bounds on speculation. They do not change the result.
    pub drafts: DraftLimits,
}

impl Generation {
    /// The number of tokens that will certainly be generated, if they fit. Clients set `max_tokens` far above what they
    /// get, so it counts only if the answer cannot end early.
    pub fn certain_tokens(&self) -> usize {
        let cannot_end = self.ignore_end && self.stop.is_empty() && self.line_limits == LineLimits::default();
        self.max_tokens.filter(|_| cannot_end).unwrap_or(0)
    }
}

/// Limits that editors put on a completion. They only cut the answer short, with [`Finish::Length`](crate::Finish::Length).
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LineLimits {
    /// A line after the first that starts with fewer spaces and tabs ends the answer.
    pub min_indent: usize,
    /// Once this long has passed since the first token, the next line break ends the answer.
    pub time: Option<Duration>,
}
