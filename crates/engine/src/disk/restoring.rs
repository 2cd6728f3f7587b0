//! Reading a sequence back.

use std::io::{self, ErrorKind};
use std::time::SystemTime;

use shohin_backend::PAGE_TOKENS;

use super::name::Name;
use super::shelf::{Shelf, Trail};
use crate::memory::Memory;
use crate::{Model, Sequence, Token};

/// A longer sequence of some first `tokens` than the one in `hand`, whose full pages it shares, if the disk has one.
pub fn restore(
    shelf: &Shelf,
    model: &mut dyn Model,
    memory: &mut Memory,
    tokens: &[Token],
    hand: &Sequence,
) -> Option<Sequence> {
    let folder = &*shelf.folder;
    // Pages alone give an MTP head one token less.
    let least =
        hand.len() + 1 + usize::from(model.info().has_mtp_head() && model.info().config.recurrence.is_none());
    let mut names = (tokens.len() >= least).then(|| folder.names().ok())??;
    loop {
        let trail = shelf.find(&names, tokens);
        if trail.tokens() < least {
            return None;
        }
        let (failed, error) = match read(shelf, &trail, model, memory, hand) {
            Ok(sequence) => return Some(sequence).filter(|sequence| sequence.len() > hand.len()),
            Err(fault) => fault,
        };
        folder.discard(failed, &error);
        // Damage comes in runs, and what follows is about to be worked out again anyway.
        let files = trail.pages.iter().map(|page| page.0).chain(trail.state);
        let is_damage = [ErrorKind::InvalidData, ErrorKind::UnexpectedEof].contains(&error.kind());
        files
            .skip_while(|&name| name != failed)
            .filter(|_| is_damage)
            .for_each(|name| _ = folder.remove(name));
        names.remove(&failed);
    }
}

/// Fails with the file that could not be had.
fn read(
    shelf: &Shelf,
    trail: &Trail,
    model: &mut dyn Model,
    memory: &mut Memory,
    hand: &Sequence,
) -> Result<Sequence, (Name, io::Error)> {
    let (folder, mut sequence) = (&*shelf.folder, hand.foundation());
    for &(name, count) in &trail.pages[sequence.len() / PAGE_TOKENS..] {
        let reserved = memory.reserve(model, &mut sequence, count).map_err(|_| ErrorKind::OutOfMemory.into());
        let outcome = reserved.and_then(|()| folder.open(name)?.read_into(sequence.add_page(count)));
        outcome.map_err(|error| (name, error))?;
    }
    match trail.state {
        None => sequence.finish_building(model.info()),
        Some(name) => {
            let record = folder.open(name).map_err(|error| (name, error))?;
            let state = sequence.set_snapshot(record.header.hidden[..].into());
            record.read_into(state).map_err(|error| (name, error))?;
            folder.touch(name, SystemTime::now());
        }
    }
    Ok(sequence)
}
