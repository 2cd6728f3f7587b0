//! One model's files in the cache folder, and finding a prompt among them.

use std::collections::BTreeSet;
use std::sync::Arc;

use shohin_backend::PAGE_TOKENS;

use super::file_name::{FileKind, FileName, TreeNode};
use super::folder::CacheFolder;
use super::record::VERSION;
use crate::cache_key::ExtraKey;
use crate::cache_key::{CacheKey, common_len};
use crate::{ModelInfo, Token};

/// Identifies a model in the disk cache.
pub struct ModelIdentity {
    /// A readable name, for listings.
    pub name: String,
    /// The [fingerprints](shohin_formats::ModelFile::fingerprint) of its file, and of any attached drafter's.
    pub fingerprints: Vec<u128>,
}

pub struct ModelStore {
    pub folder: Arc<CacheFolder>,
    pub label: String,
    pub info: ModelInfo,
    /// The format, arithmetic, weights and KV types: all that must match for a file to be usable.
    model_key: String,
}

/// The files that make up a sequence.
#[derive(Default)]
pub struct PrefixFiles {
    /// Each page's file, and how many of its tokens match.
    pub pages: Vec<(FileName, usize)>,
    pub state: Option<FileName>,
}

impl PrefixFiles {
    pub fn tokens(&self) -> usize {
        self.pages.iter().map(|(_, count)| count).sum()
    }
}

impl ModelStore {
    pub fn new(folder: Arc<CacheFolder>, identity: &ModelIdentity, info: &ModelInfo) -> Self {
        let types = info.config.attention.types;
        let drafter = info.drafter.as_ref();
        let fingerprints =
            Vec::from_iter(identity.fingerprints.iter().map(|hash| format!("{hash:032x}"))).join(" ");
        let drafter_types = drafter.map(|drafter| drafter.attention.types.to_string()).unwrap_or_default();
        let model_key = format!("{VERSION}\n{}\n{fingerprints}\n{types}\n{drafter_types}", info.arithmetic);
        let with_drafter = drafter.map(|drafter| format!(" and its {}", drafter.kind)).unwrap_or_default();
        let label = format!("{}{with_drafter}, {types} KV, {}", identity.name, info.arithmetic);
        Self { folder, label, info: info.clone(), model_key }
    }

    /// Splits `key` into pages, and gives each page's node in the tree and its tokens.
    ///
    /// A page's extra keys are hashed into its parent, so a page is found only by keys that have all the same ones.
    pub fn pages<'k>(&self, key: CacheKey<'k>) -> impl Iterator<Item = (TreeNode, &'k [Token])> {
        let mut previous: Option<FileName> = None;
        key.tokens.chunks(PAGE_TOKENS).zip((0..).step_by(PAGE_TOKENS)).map(move |(tokens, start)| {
            let in_page =
                key.extra_keys.iter().filter(|extra| (start..start + tokens.len()).contains(&extra.index));
            let encode = |extra: &ExtraKey| match extra.index {
                // This is how format 1 appends a scope's salt.
                0 => format!("\n{:032x}", extra.hash),
                index => format!("\n{:032x} {index}", extra.hash),
            };
            let extra_keys: String = in_page.map(encode).collect();
            let node = match previous {
                None => TreeNode::root(&format!("{}{extra_keys}", self.model_key)),
                Some(name) => name.next_node(&extra_keys),
            };
            previous = Some(node.name(FileKind::Page, tokens));
            (node, tokens)
        })
    }

    /// The files that hold the longest usable prefix of `key`.
    pub fn find(&self, names: &BTreeSet<FileName>, key: CacheKey<'_>) -> PrefixFiles {
        let mut full_pages = Vec::new();
        // The best end so far: the number of full pages before it, then its page, matching tokens and any state.
        let mut ending = None;
        for (node, tokens) in self.pages(key) {
            let own = node.name(FileKind::Page, tokens);
            let is_full = tokens.len() == PAGE_TOKENS && names.contains(&own);
            let found = match self.info.config.recurrence {
                Some(_) => self.last_snapshot(names, node, tokens),
                None if is_full => Some((own, PAGE_TOKENS, None)),
                None => self.closest_page(names, node, tokens).map(|(page, count)| (page, count, None)),
            };
            ending = found.map(|found| (full_pages.len(), found)).or(ending);
            if !is_full {
                break;
            }
            full_pages.push((own, PAGE_TOKENS));
        }
        let Some((before, (page, count, state))) = ending else { return PrefixFiles::default() };
        PrefixFiles { pages: [&full_pages[..before], &[(page, count)]].concat(), state }
    }

    /// A page that holds exactly `tokens`, or an unsealed one that starts with them.
    pub fn covering_page(
        &self,
        names: &BTreeSet<FileName>,
        node: TreeNode,
        tokens: &[Token],
    ) -> Option<FileName> {
        let closest = || self.closest_page(names, node, tokens).filter(|&(_, count)| count == tokens.len());
        names.get(&node.name(FileKind::Page, tokens)).copied().or_else(|| Some(closest()?.0))
    }

    /// The unsealed pages at `node`, with their tokens. Only these can be truncated to a prefix.
    pub fn open_pages(
        &self,
        names: &BTreeSet<FileName>,
        node: TreeNode,
    ) -> impl Iterator<Item = (FileName, Arc<[Token]>)> {
        let pages = self.at(names, node, FileKind::Page);
        pages.filter(move |(_, tokens)| !self.is_sealed(node, tokens))
    }

    pub fn is_sealed(&self, node: TreeNode, tokens: &[Token]) -> bool {
        self.info.seals(node.index, node.index * PAGE_TOKENS + tokens.len())
    }

    fn closest_page(
        &self,
        names: &BTreeSet<FileName>,
        node: TreeNode,
        tokens: &[Token],
    ) -> Option<(FileName, usize)> {
        let matches = self.open_pages(names, node).map(|(name, own)| (name, common_len(&own, tokens)));
        matches.filter(|&(_, count)| count > 0).max_by_key(|&(_, count)| count)
    }

    fn last_snapshot(
        &self,
        names: &BTreeSet<FileName>,
        node: TreeNode,
        tokens: &[Token],
    ) -> Option<(FileName, usize, Option<FileName>)> {
        let states = self.at(names, node, FileKind::State).filter(|(_, own)| tokens.starts_with(own));
        let whole = states.filter_map(|(state, own)| {
            Some((self.covering_page(names, node, &own)?, own.len(), Some(state)))
        });
        whole.max_by_key(|&(_, count, _)| count)
    }

    fn at(
        &self,
        names: &BTreeSet<FileName>,
        node: TreeNode,
        kind: FileKind,
    ) -> impl Iterator<Item = (FileName, Arc<[Token]>)> {
        names.range(node.names(kind)).filter_map(|&name| Some((name, self.folder.tokens(name)?)))
    }
}
