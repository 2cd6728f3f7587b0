//! What the user asks the hub for.

use std::fmt;

use shohin_engine::DrafterKind;

use crate::{Error, Result};

/// A repository, and which of its files to fetch.
#[derive(Clone, Debug)]
pub struct RepoSpec {
    /// `OWNER/REPO`, safe to put in a URL or a file name.
    pub repo: String,
    /// The part of a file's name after the colon in `OWNER/REPO:TAG`.
    pub tag: Option<String>,
    /// An exact path in the repository. It takes precedence over the tag.
    pub file: Option<String>,
    /// What the file is for.
    pub role: Role,
}

/// What the file is for.
#[derive(Clone, Copy, Debug)]
pub enum Role {
    /// A model.
    Model,
    /// A model, preferably one whose file includes an MTP block.
    ModelWithHead,
    /// A drafter, preferably of this kind. If the repository has no drafter, a plain model is chosen.
    Drafter(Option<DrafterKind>),
    /// A drafter of this kind, from the model's own repository. There is no fallback.
    Companion(DrafterKind),
    /// A tokenizer, with its settings.
    Tokenizer,
    /// A LoRA adapter.
    Adapter,
}

impl RepoSpec {
    /// Reads `OWNER/REPO` or `OWNER/REPO:TAG`, as the name of a model.
    pub fn parse(name: &str) -> Result<Self> {
        let (repo, tag) = name.split_once(':').map_or((name, None), |(repo, tag)| (repo, Some(tag)));
        let is_word = |word: &str| {
            word.contains(|char| char != '.')
                && word.chars().all(|char| char.is_ascii_alphanumeric() || "-_.".contains(char))
        };
        if repo.split_once('/').is_some_and(|(owner, name)| is_word(owner) && is_word(name))
            && tag.is_none_or(is_word)
        {
            Ok(Self { repo: repo.to_owned(), tag: tag.map(str::to_owned), file: None, role: Role::Model })
        } else {
            Err(Error::BadName(name.to_owned()))
        }
    }
}

impl fmt::Display for RepoSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.file, &self.tag) {
            (Some(file), _) => write!(f, "{}/{file}", self.repo),
            (None, Some(tag)) => write!(f, "{}:{tag}", self.repo),
            (None, None) => write!(f, "{}", self.repo),
        }
    }
}
