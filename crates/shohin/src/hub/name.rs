//! What the user asks the hub for.

use std::fmt;

use shohin_engine::DrafterKind;

use super::{Error, Result};

#[derive(Clone, Debug)]
pub struct Wanted {
    /// `OWNER/REPO`, safe to put in a URL or a file name.
    pub repo: String,
    pub tag: Option<String>,
    /// An exact path in the repository, which goes before the tag.
    pub file: Option<String>,
    pub role: Role,
}

/// What the file is for.
#[derive(Clone, Copy, Debug)]
pub enum Role {
    Model,
    /// A model, with an MTP block inside if there is such a file.
    ModelWithHead,
    /// A drafter, of this kind if there is one. Failing any, a model will do.
    Drafter(Option<DrafterKind>),
    /// A drafter of this kind, or nothing.
    Companion(DrafterKind),
    Tokenizer,
    /// A LoRA adapter.
    Adapter,
}

impl Wanted {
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

impl fmt::Display for Wanted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.file, &self.tag) {
            (Some(file), _) => write!(f, "{}/{file}", self.repo),
            (None, Some(tag)) => write!(f, "{}:{tag}", self.repo),
            (None, None) => write!(f, "{}", self.repo),
        }
    }
}
