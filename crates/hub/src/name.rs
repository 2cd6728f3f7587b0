//! What the user asks the hub for.

use std::fmt;

use shohin_engine::DrafterKind;
use url::Url;

use crate::{Error, Published, Result};

const HUB_HOSTS: [&str; 3] = ["hf.co", "huggingface.co", "www.huggingface.co"];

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
    /// Set if it was asked for by a short name.
    pub published: Option<&'static Published>,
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
    /// Reads the name of a model: `OWNER/REPO[:TAG]`, the same after `hf.co/`, an address that was copied from the hub,
    /// or a [short name](Published).
    pub fn parse(name: &str) -> Result<Self> {
        let name = name.trim();
        // Ollama's clients add this to a name that has no tag.
        let name = name.strip_suffix(":latest").unwrap_or(name);
        if let Some(published) = Published::named(name) {
            return Ok(Self { published: Some(published), ..Self::parse_repo(&published.repo())? });
        }
        let address = if name.contains("://") { name.to_owned() } else { format!("https://{name}") };
        match Url::parse(&address)
            .ok()
            .filter(|url| url.host_str().is_some_and(|host| HUB_HOSTS.contains(&host)))
        {
            Some(url) => Self::parse_address(&url).ok_or_else(|| Error::BadAddress(name.to_owned())),
            None => Self::parse_repo(name),
        }
    }

    /// A short name means the file that includes an MTP head, if there is one. That is the smallest kind of drafter.
    pub(crate) fn preferring_own_drafter(&self) -> Self {
        let has_drafter = self.published.is_some_and(|model| model.has_drafter);
        Self { role: if has_drafter { Role::ModelWithHead } else { self.role }, ..self.clone() }
    }

    /// Reads the address of a repository's page, or of one of its files on the main branch.
    fn parse_address(url: &Url) -> Option<Self> {
        let path = percent_encoding::percent_decode_str(url.path()).decode_utf8().ok()?;
        let parts = Vec::from_iter(path.split('/').filter(|part| !part.is_empty()));
        let (repo, file) = match &parts[..] {
            [owner, repo] | [owner, repo, "tree", "main", ..] => {
                let shown = url.query_pairs().find(|(key, _)| key == "show_file_info");
                (format!("{owner}/{repo}"), shown.map(|(_, file)| file.into_owned()))
            }
            [owner, repo, "blob" | "resolve", "main", file @ ..] => {
                (format!("{owner}/{repo}"), Some(file.join("/")))
            }
            _ => return None,
        };
        Some(Self { file: file.filter(|file| file.ends_with(".gguf")), ..Self::parse_repo(&repo).ok()? })
    }

    fn parse_repo(name: &str) -> Result<Self> {
        let (repo, tag) = name.split_once(':').map_or((name, None), |(repo, tag)| (repo, Some(tag)));
        let is_word = |word: &str| {
            word.contains(|char| char != '.')
                && word.chars().all(|char| char.is_ascii_alphanumeric() || "-_.".contains(char))
        };
        if repo.split_once('/').is_some_and(|(owner, name)| is_word(owner) && is_word(name))
            && tag.is_none_or(is_word)
        {
            Ok(Self {
                repo: repo.to_owned(),
                tag: tag.map(str::to_owned),
                file: None,
                role: Role::Model,
                published: None,
            })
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_to_name_a_model_is_read() {
        for (name, expected) in [
            ("o/r:Q2_0", "o/r:Q2_0"),
            ("o/r:latest", "o/r"),
            (" hf.co/o/r:Q2_0\n", "o/r:Q2_0"),
            ("https://huggingface.co/o/r/", "o/r"),
            ("https://huggingface.co/o/r/tree/main#files", "o/r"),
            ("huggingface.co/o/r/blob/main/README.md", "o/r"),
            ("https://huggingface.co/o/r/resolve/main/a/M%20x.gguf?download=true", "o/r/a/M x.gguf"),
            ("https://huggingface.co/o/r?show_file_info=M.gguf", "o/r/M.gguf"),
            ("Bonsai-2:9B", "prism-ml/Ternary-Bonsai-2-9B-gguf"),
        ] {
            assert_eq!(RepoSpec::parse(name).unwrap().to_string(), expected);
        }
        for name in [
            "bonsai-2",
            "hf.co/o",
            "https://example.org/o/r",
            "hf.co/o/r/tree/dev",
            "../r",
            "/etc/passwd",
            "o/r/x",
        ] {
            assert!(RepoSpec::parse(name).is_err(), "{name}");
        }
    }
}
