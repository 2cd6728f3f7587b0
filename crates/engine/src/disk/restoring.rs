//! Reading a sequence back.

use std::io;
use std::time::SystemTime;

use shohin_backend::PAGE_TOKENS;

use super::name::Name;
use super::shelf::Shelf;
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
    let names = folder
        .names()
        .inspect_err(|error| log::debug!("cannot list {}: {error}", folder.path().display()))
        .ok()?;
    let trail = shelf.find(&names, tokens);
    if trail.tokens() <= hand.len() + usize::from(model.info().has_mtp_head() && trail.state.is_none()) {
        return None;
    }
    let succeeds = |name: Name, outcome: io::Result<()>| {
        outcome.inspect_err(|error| folder.discard(name, error)).is_ok()
    };

    let mut sequence = hand.foundation();
    for &(name, count) in &trail.pages[sequence.len() / PAGE_TOKENS..] {
        let before = sequence.len();
        let is_read = memory.reserve(model, &mut sequence, count).is_ok()
            && succeeds(
                name,
                folder.open(name).and_then(|record| record.read_into(sequence.add_page(count))),
            );
        if !is_read && trail.state.is_some() {
            return None;
        } else if !is_read {
            sequence.truncate(before);
            break;
        }
    }
    match trail.state {
        None => sequence.finish_building(model.info()),
        Some(name) => {
            let record = folder.open(name).inspect_err(|error| folder.discard(name, error)).ok()?;
            let state = sequence.set_snapshot(record.header.hidden[..].into());
            if !succeeds(name, record.read_into(state)) {
                return None;
            }
            folder.touch(name, SystemTime::now());
        }
    }
    (sequence.len() > hand.len()).then_some(sequence)
}
