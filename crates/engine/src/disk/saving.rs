//! Writing a sequence, within the folder's limit.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::time::SystemTime;

use shohin_backend::PAGE_TOKENS;

use super::folder::{CacheFolder, Listed};
use super::name::{Kind, Name};
use super::record::Header;
use super::shelf::Shelf;
use crate::model::Held;
use crate::{Sequence, Token};

/// Keeps a look at the folder short, however small the pages.
pub const MAX_FILES: usize = 16_384;

/// Writes what the folder lacks of `sequence`, and marks the rest as used.
pub fn save(shelf: &Shelf, limit: u64, tokens: &[Token], sequence: &Sequence) -> io::Result<()> {
    let (folder, now) = (&*shelf.folder, SystemTime::now());
    folder.make()?;
    let (names, mut missing, mut place) = (folder.names()?, Vec::new(), shelf.root);
    let header = |tokens: &[Token], hidden: &[f32]| Header {
        label: shelf.label.clone(),
        tokens: tokens.to_vec(),
        hidden: hidden.to_vec(),
    };
    let mut kept = BTreeSet::new();
    let mut keep = |name: Option<Name>| {
        name.filter(|&name| folder.touch(name, now)).map(|name| kept.insert(name)).is_some()
    };
    let mut pages = tokens[..sequence.len()].chunks(PAGE_TOKENS).peekable();
    while let Some(tokens) = pages.next() {
        let page = place.name(Kind::Page, tokens);
        if !keep(shelf.covering_page(&names, place, tokens)) {
            missing.push((page, header(tokens, &[]), sequence.page(place.index)));
        }
        if let Some((state, hidden)) = sequence.snapshot().filter(|_| pages.peek().is_none()) {
            let name = place.name(Kind::State, tokens);
            missing.extend((!keep(names.get(&name).copied())).then(|| (name, header(tokens, hidden), state)));
        }
        place = page.next_place();
    }
    if missing.is_empty() {
        return Ok(());
    }

    let mut room = Room::new(folder, limit, &kept)?;
    let size = |(_, header, contents): &(Name, Header, &Held)| header.file_bytes(contents);
    // Without its state, a hybrid's pages would push others out for nothing.
    if sequence.snapshot().is_some() && missing.iter().map(size).sum::<u64>() > room.most() {
        return Err(over_limit());
    }
    for (name, header, contents) in &missing {
        room.take(header.file_bytes(contents))?;
        folder.write(*name, header, contents, now)?;
        if name.kind == Kind::Page
            && (sequence.snapshot().is_none() || !shelf.is_sealed(name.place(), &header.tokens))
        {
            let shorter = shelf
                .open_pages(&names, name.place())
                .filter(|(other, own)| other != name && header.tokens.starts_with(own));
            shorter.map(|(other, _)| other).try_for_each(|other| room.free(other))?;
        }
    }
    Ok(())
}

/// Brings a folder within a limit that may be lower than it was.
pub fn trim(folder: &CacheFolder, limit: u64) -> io::Result<()> {
    let mut room = Room::new(folder, limit, &BTreeSet::new())?;
    let before = room.bytes;
    room.take(0)?;
    if room.bytes < before {
        log::warn!(
            "{} held more than --cache-disk allows, so {} MiB are removed",
            folder.path().display(),
            (before - room.bytes).div_ceil(1 << 20)
        );
    }
    Ok(())
}

fn over_limit() -> io::Error {
    io::Error::new(ErrorKind::QuotaExceeded, "a prompt's KV is larger than the limit of --cache-disk")
}

struct Room<'a> {
    folder: &'a CacheFolder,
    limit: u64,
    bytes: u64,
    files: usize,
    /// The next to go is last. Prompts shorter than a page come first, since they take as much room as one and are
    /// soon read again. Then the longest unused, and among those the furthest into its prompt. Saving gives all
    /// of a sequence one time, so no page goes before those that follow it.
    spare: Vec<Listed>,
}

impl<'a> Room<'a> {
    fn new(folder: &'a CacheFolder, limit: u64, kept: &BTreeSet<Name>) -> io::Result<Self> {
        folder.sweep()?;
        let mut spare = folder.list()?;
        let (bytes, files) = (spare.iter().map(|file| file.bytes).sum(), spare.len());
        spare.retain(|file| !kept.contains(&file.name));
        let is_short = |name: Name| {
            name.index == 0 && folder.tokens(name).is_none_or(|tokens| tokens.len() < PAGE_TOKENS)
        };
        spare.sort_by_cached_key(|file| {
            (is_short(file.name), Reverse(file.used_at), file.name.index, file.name.kind)
        });
        Ok(Self { folder, limit, bytes, files, spare })
    }

    /// What could be taken.
    fn most(&self) -> u64 {
        self.limit.saturating_sub(self.bytes - self.spare.iter().map(|file| file.bytes).sum::<u64>())
    }

    fn take(&mut self, bytes: u64) -> io::Result<()> {
        if bytes > self.most() {
            return Err(over_limit());
        }
        while self.bytes + bytes > self.limit || self.files >= MAX_FILES {
            self.free(self.spare.last().ok_or_else(over_limit)?.name)?;
        }
        (self.bytes, self.files) = (self.bytes + bytes, self.files + 1);
        Ok(())
    }

    fn free(&mut self, name: Name) -> io::Result<()> {
        if let Some(index) = self.spare.iter().rposition(|file| file.name == name) {
            self.folder.remove(name)?;
            (self.bytes, self.files) = (self.bytes - self.spare.remove(index).bytes, self.files - 1);
        }
        Ok(())
    }
}
