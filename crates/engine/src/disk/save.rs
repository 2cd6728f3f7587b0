//! Writes a sequence to the cache folder, evicting old files to stay within the limit.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::time::SystemTime;

use shohin_backend::PAGE_TOKENS;

use super::file_name::{FileKind, FileName};
use super::folder::{CacheFolder, FileEntry};
use super::record::Header;
use super::store::ModelStore;
use crate::cache_key::CacheKey;
use crate::model::SharedKv;
use crate::{Sequence, Token};

/// Keeps listing the folder quick, however small the pages are.
pub const MAX_FILES: usize = 16_384;

/// The most that a cache folder may hold.
#[derive(Clone, Copy)]
pub struct DiskLimit {
    /// The total size of its files.
    pub bytes: u64,
    /// What the front end calls this setting, for the log.
    pub setting: &'static str,
}

impl DiskLimit {
    fn exceeded(self) -> io::Error {
        let fault = format!("a prompt's KV is larger than the limit of {}", self.setting);
        io::Error::new(ErrorKind::QuotaExceeded, fault)
    }
}

/// Writes the files of `sequence` that the folder lacks, and marks the others as used.
pub fn save(store: &ModelStore, limit: DiskLimit, key: CacheKey<'_>, sequence: &Sequence) -> io::Result<()> {
    let folder = &*store.folder;
    let now = SystemTime::now();
    folder.ensure_exists()?;
    let names = folder.names()?;
    let mut missing = Vec::new();
    let header = |tokens: &[Token], hidden: &[f32]| Header {
        label: store.label.clone(),
        tokens: tokens.to_vec(),
        hidden: hidden.to_vec(),
    };
    let mut kept = BTreeSet::new();
    let mut keep = |name: Option<FileName>| {
        name.filter(|&name| folder.touch(name, now)).map(|name| kept.insert(name)).is_some()
    };
    let mut pages = store.pages(key.prefix(sequence.len())).peekable();
    while let Some((node, tokens)) = pages.next() {
        let page = node.name(FileKind::Page, tokens);
        if !keep(store.covering_page(&names, node, tokens)) {
            missing.push((page, header(tokens, &[]), sequence.page(node.index)));
        }
        if let Some((state, hidden)) = sequence.snapshot().filter(|_| pages.peek().is_none()) {
            let name = node.name(FileKind::State, tokens);
            missing.extend((!keep(names.get(&name).copied())).then(|| (name, header(tokens, hidden), state)));
        }
    }
    if missing.is_empty() {
        return Ok(());
    }

    let mut quota = Quota::new(folder, limit, &kept)?;
    let size = |(_, header, contents): &(FileName, Header, &SharedKv)| header.file_bytes(contents);
    // A hybrid's pages are useless without its state, so write all or nothing.
    if sequence.snapshot().is_some() && missing.iter().map(size).sum::<u64>() > quota.available() {
        return Err(limit.exceeded());
    }
    for (name, header, contents) in &missing {
        quota.take(header.file_bytes(contents))?;
        folder.write(*name, header, contents, now)?;
        store.info.heartbeat.beat();
        if name.kind == FileKind::Page
            && (sequence.snapshot().is_none() || !store.is_sealed(name.node(), &header.tokens))
        {
            let shorter = store
                .open_pages(&names, name.node())
                .filter(|(other, own)| other != name && header.tokens.starts_with(own));
            shorter.map(|(other, _)| other).try_for_each(|other| quota.free(other))?;
        }
    }
    Ok(())
}

/// Brings a folder within a limit that may be lower than it was.
pub fn trim(folder: &CacheFolder, limit: DiskLimit) -> io::Result<()> {
    let mut quota = Quota::new(folder, limit, &BTreeSet::new())?;
    let before = quota.bytes;
    quota.take(0)?;
    if quota.bytes < before {
        log::warn!(
            "{} held more than {} allows, so {} MiB are removed",
            folder.path().display(),
            limit.setting,
            (before - quota.bytes).div_ceil(1 << 20)
        );
    }
    Ok(())
}

struct Quota<'a> {
    folder: &'a CacheFolder,
    limit: DiskLimit,
    bytes: u64,
    files: usize,
    /// The evictable files, with the next to go last. Prompts shorter than a page go first, since they take a whole
    /// page and are quick to recompute. Then the least recently used go, from the end of their prompt. A save gives all
    /// of a sequence's files one time, so no page goes before those that follow it.
    evictable: Vec<FileEntry>,
}

impl<'a> Quota<'a> {
    fn new(folder: &'a CacheFolder, limit: DiskLimit, kept: &BTreeSet<FileName>) -> io::Result<Self> {
        folder.remove_unfinished()?;
        let mut evictable = folder.list()?;
        let bytes = evictable.iter().map(|file| file.bytes).sum();
        let files = evictable.len();
        evictable.retain(|file| !kept.contains(&file.name));
        let is_short = |name: FileName| {
            name.index == 0 && folder.tokens(name).is_none_or(|tokens| tokens.len() < PAGE_TOKENS)
        };
        evictable.sort_by_cached_key(|file| {
            (is_short(file.name), Reverse(file.used_at), file.name.index, file.name.kind)
        });
        Ok(Self { folder, limit, bytes, files, evictable })
    }

    /// The bytes that would be free if every evictable file were removed.
    fn available(&self) -> u64 {
        self.limit
            .bytes
            .saturating_sub(self.bytes - self.evictable.iter().map(|file| file.bytes).sum::<u64>())
    }

    fn take(&mut self, bytes: u64) -> io::Result<()> {
        if bytes > self.available() {
            return Err(self.limit.exceeded());
        }
        while self.bytes + bytes > self.limit.bytes || self.files >= MAX_FILES {
            self.free(self.evictable.last().ok_or_else(|| self.limit.exceeded())?.name)?;
        }
        self.bytes += bytes;
        self.files += 1;
        Ok(())
    }

    fn free(&mut self, name: FileName) -> io::Result<()> {
        if let Some(index) = self.evictable.iter().rposition(|file| file.name == name) {
            self.folder.remove(name)?;
            self.bytes -= self.evictable.remove(index).bytes;
            self.files -= 1;
        }
        Ok(())
    }
}
