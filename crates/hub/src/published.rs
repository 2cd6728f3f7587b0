//! The published Bonsai models, and their short names.

use shohin_engine::Overrides;

/// One of PrismML's models.
#[derive(Debug)]
pub struct Published {
    /// Its short name.
    pub name: &'static str,
    /// Its repository, under `prism-ml`.
    repo: &'static str,
    /// The size of what its short name downloads: the model, with any drafter.
    pub megabytes: u32,
    /// Whether its repository has a drafter for it, in the model's file or beside it.
    pub has_drafter: bool,
    family: Family,
}

/// Models that PrismML's launchers sample alike.
#[derive(Clone, Copy, Debug)]
enum Family {
    FirstDense,
    First27b,
    SecondSmall,
    Second27b,
}

const fn published(
    name: &'static str,
    repo: &'static str,
    megabytes: u32,
    has_drafter: bool,
    family: Family,
) -> Published {
    Published { name, repo, megabytes, has_drafter, family }
}

/// Every published model, the newest family first.
pub static PUBLISHED: [Published; 13] = [
    published("bonsai-2.5:27b", "Ternary-Bonsai-2.5-27B-GGUF", 7490, true, Family::Second27b),
    published("bonsai-2:2b", "Ternary-Bonsai-2-2B-gguf", 517, false, Family::SecondSmall),
    published("bonsai-2:4b", "Ternary-Bonsai-2-4B-gguf", 1275, true, Family::SecondSmall),
    published("bonsai-2:9b", "Ternary-Bonsai-2-9B-gguf", 2675, true, Family::SecondSmall),
    published("bonsai-2:27b", "Ternary-Bonsai-2-27B-gguf", 7206, false, Family::Second27b),
    published("ternary-bonsai:1.7b", "Ternary-Bonsai-1.7B-gguf", 463, false, Family::FirstDense),
    published("ternary-bonsai:4b", "Ternary-Bonsai-4B-gguf", 1075, false, Family::FirstDense),
    published("ternary-bonsai:8b", "Ternary-Bonsai-8B-gguf", 2182, false, Family::FirstDense),
    published("ternary-bonsai:27b", "Ternary-Bonsai-27B-gguf", 7165 + 1950, true, Family::First27b),
    published("bonsai:1.7b", "Bonsai-1.7B-gguf", 248, false, Family::FirstDense),
    published("bonsai:4b", "Bonsai-4B-gguf", 572, false, Family::FirstDense),
    published("bonsai:8b", "Bonsai-8B-gguf", 1159, false, Family::FirstDense),
    published("bonsai:27b", "Bonsai-27B-gguf", 3803 + 1787, true, Family::First27b),
];

impl Published {
    /// The model with this short name.
    pub fn named(name: &str) -> Option<&'static Self> {
        PUBLISHED.iter().find(|model| model.name.eq_ignore_ascii_case(name))
    }

    /// The model that `OWNER/REPO` holds.
    pub fn in_repo(repo: &str) -> Option<&'static Self> {
        PUBLISHED.iter().find(|model| model.repo().eq_ignore_ascii_case(repo))
    }

    /// Its repository, as `OWNER/REPO`.
    pub fn repo(&self) -> String {
        format!("prism-ml/{}", self.repo)
    }

    /// The sampling that PrismML uses for an answer with reasoning, or without.
    pub fn sampling(&self, thinks: bool) -> Overrides {
        let (temperature, top_p, presence_penalty) = match (self.family, thinks) {
            (Family::FirstDense, _) => (0.5, 0.85, 0.0),
            (Family::First27b, _) => (0.7, 0.95, 0.0),
            (Family::SecondSmall, true) => (1.0, 0.95, 1.0),
            (Family::SecondSmall, false) => (0.7, 0.8, 1.5),
            (Family::Second27b, _) => (1.0, 0.95, 0.0),
        };
        Overrides {
            temperature: Some(temperature),
            top_p: Some(top_p),
            top_k: Some(20),
            min_p: Some(0.0),
            presence_penalty: Some(presence_penalty),
            repeat_last_n: Some(64),
            ..Overrides::default()
        }
    }
}
