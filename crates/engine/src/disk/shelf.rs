//! One model's part of a folder, and finding a prompt in it.

use std::collections::BTreeSet;
use std::sync::Arc;

use shohin_backend::PAGE_TOKENS;

use super::folder::CacheFolder;
use super::name::{Kind, Name, Place};
use super::record::VERSION;
use crate::memory::common_len;
use crate::{ModelInfo, Token};

/// What a model is, as far as a cache on disk cares.
pub struct Identity {
    /// For people.
    pub name: String,
    /// The [fingerprints](shohin_formats::ModelFile::fingerprint) of its file, and of any attached drafter's.
    pub fingerprints: Vec<u128>,
}

pub struct Shelf {
    pub folder: Arc<CacheFolder>,
    pub label: String,
    pub root: Place,
    info: ModelInfo,
}

/// The files that make up a sequence.
#[derive(Default)]
pub struct Trail {
    /// Each with how many of its tokens count.
    pub pages: Vec<(Name, usize)>,
    pub state: Option<Name>,
}

impl Trail {
    pub fn tokens(&self) -> usize {
        self.pages.iter().map(|(_, count)| count).sum()
    }
}

impl Shelf {
    pub fn new(folder: Arc<CacheFolder>, identity: &Identity, info: &ModelInfo) -> Self {
        let (types, drafter) = (info.config.attention.types, info.drafter.as_ref());
        let fingerprints =
            Vec::from_iter(identity.fingerprints.iter().map(|hash| format!("{hash:032x}"))).join(" ");
        let drafter_types = drafter.map(|drafter| drafter.attention.types.to_string()).unwrap_or_default();
        let key = format!("{VERSION}\n{}\n{fingerprints}\n{types}\n{drafter_types}", info.arithmetic);
        let with_drafter = drafter.map(|drafter| format!(" and its {}", drafter.kind)).unwrap_or_default();
        let label = format!("{}{with_drafter}, {types} KV, {}", identity.name, info.arithmetic);
        Self { folder, label, root: Place::root(&key), info: info.clone() }
    }

    /// The longest sequence that can be had of some first `tokens`.
    pub fn find(&self, names: &BTreeSet<Name>, tokens: &[Token]) -> Trail {
        let (mut place, mut full_pages) = (self.root, Vec::new());
        // With so many full pages before it: the last page, its tokens that count, and a hybrid's state.
        let mut ending = None;
        for tokens in tokens.chunks(PAGE_TOKENS) {
            let own = place.name(Kind::Page, tokens);
            let is_full = tokens.len() == PAGE_TOKENS && names.contains(&own);
            let found = match self.info.config.recurrence {
                Some(_) => self.last_snapshot(names, place, tokens),
                None if is_full => Some((own, PAGE_TOKENS, None)),
                None => self.closest_page(names, place, tokens).map(|(page, count)| (page, count, None)),
            };
            ending = found.map(|found| (full_pages.len(), found)).or(ending);
            if !is_full {
                break;
            }
            full_pages.push((own, PAGE_TOKENS));
            place = own.next_place();
        }
        let Some((before, (page, count, state))) = ending else { return Trail::default() };
        Trail { pages: [&full_pages[..before], &[(page, count)]].concat(), state }
    }

    /// A page that can stand for these very `tokens`.
    pub fn covering_page(&self, names: &BTreeSet<Name>, place: Place, tokens: &[Token]) -> Option<Name> {
        let closest = || self.closest_page(names, place, tokens).filter(|&(_, count)| count == tokens.len());
        names.get(&place.name(Kind::Page, tokens)).copied().or_else(|| Some(closest()?.0))
    }

    /// The pages at `place` that can be cut, with their tokens.
    pub fn open_pages(
        &self,
        names: &BTreeSet<Name>,
        place: Place,
    ) -> impl Iterator<Item = (Name, Arc<[Token]>)> {
        let pages = self.at(names, place, Kind::Page);
        pages.filter(move |(_, tokens)| !self.is_sealed(place, tokens))
    }

    pub fn is_sealed(&self, place: Place, tokens: &[Token]) -> bool {
        self.info.seals(place.index, place.index * PAGE_TOKENS + tokens.len())
    }

    fn closest_page(&self, names: &BTreeSet<Name>, place: Place, tokens: &[Token]) -> Option<(Name, usize)> {
        let matches = self.open_pages(names, place).map(|(name, own)| (name, common_len(&own, tokens)));
        matches.filter(|&(_, count)| count > 0).max_by_key(|&(_, count)| count)
    }

    fn last_snapshot(
        &self,
        names: &BTreeSet<Name>,
        place: Place,
        tokens: &[Token],
    ) -> Option<(Name, usize, Option<Name>)> {
        let states = self.at(names, place, Kind::State).filter(|(_, own)| tokens.starts_with(own));
        let whole = states.filter_map(|(state, own)| {
            Some((self.covering_page(names, place, &own)?, own.len(), Some(state)))
        });
        whole.max_by_key(|&(_, count, _)| count)
    }

    fn at(
        &self,
        names: &BTreeSet<Name>,
        place: Place,
        kind: Kind,
    ) -> impl Iterator<Item = (Name, Arc<[Token]>)> {
        names.range(place.names(kind)).filter_map(|&name| Some((name, self.folder.tokens(name)?)))
    }
}
