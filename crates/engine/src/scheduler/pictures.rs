//! Encodes the pictures of the running requests, a few pieces before each step.
//!
//! A picture is encoded only when its request has read up to it and the prefix cache has not supplied its KV. One
//! picture is under way at a time, which bounds the memory.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::Scheduler;
use super::task::Task;
use crate::{Error, ImageEncoder, Result, Scope};

/// The memory for the rows of recent pictures. They serve when a picture comes again after another text.
const KEPT_BYTES: usize = 128 << 20;

/// A picture's hash, and the scope that sent it. As with KV, no scope can tell what another has sent.
type PictureKey = (Scope, u128);

#[derive(Default)]
pub struct PictureEncoding {
    pub encoder: Option<Box<dyn ImageEncoder>>,
    under_way: Option<PictureKey>,
    /// The least recently used first.
    kept: VecDeque<(PictureKey, Arc<[f32]>)>,
}

impl PictureEncoding {
    pub fn cancel(&mut self) {
        if let Some((encoder, _)) = self.encoder.as_mut().zip(self.under_way.take()) {
            encoder.cancel();
        }
    }

    fn find(&mut self, key: PictureKey) -> Option<Arc<[f32]>> {
        let entry = self.kept.remove(self.kept.iter().position(|(other, _)| *other == key)?)?;
        self.kept.push_back(entry.clone());
        Some(entry.1)
    }

    fn keep(&mut self, key: PictureKey, rows: Arc<[f32]>) {
        self.kept.push_back((key, rows));
        while self.kept.iter().map(|(_, rows)| size_of_val(&rows[..])).sum::<usize>() > KEPT_BYTES {
            self.kept.pop_front();
        }
    }
}

fn awaited_key(task: &Task) -> Option<PictureKey> {
    task.awaited_picture().filter(|_| task.outcome.is_none()).map(|picture| (task.scope, picture.hash))
}

impl Scheduler {
    /// Gives rows to the requests that have reached a picture, and blocks those that must wait. Returns whether the
    /// encoder ran.
    pub(super) fn encode_pictures(&mut self) -> bool {
        let mut waiting = Vec::new();
        for index in 0..self.running.len() {
            if !self.running[index].is_ready() || self.running[index].awaited_picture().is_none() {
                continue;
            }
            self.reuse_prefix(index);
            let Some(key) = awaited_key(&self.running[index]) else { continue };
            match self.pictures.find(key) {
                Some(rows) => self.running[index].set_picture_rows(rows),
                None => waiting.push((index, key)),
            }
        }
        // The picture under way goes on. After it, the request with the least left to read comes first.
        let next = waiting.iter().min_by_key(|&&(index, key)| {
            (Some(key) != self.pictures.under_way, self.running[index].unprocessed())
        });
        let Some(&(first, key)) = next else {
            self.pictures.cancel();
            return false;
        };
        let outcome = self.advance_picture(first, key);
        for (index, awaited) in waiting {
            let task = &mut self.running[index];
            match &outcome {
                Ok(Some(rows)) if awaited == key => task.set_picture_rows(rows.clone()),
                Err(error) if awaited == key => {
                    task.outcome = Some(Err(Error::Step(format!("the image could not be encoded: {error}"))))
                }
                _ => task.is_blocked = true,
            }
        }
        true
    }

    /// Runs the encoder for about as long as the last step took, so that it and the other requests share the time.
    fn advance_picture(&mut self, index: usize, key: PictureKey) -> Result<Option<Arc<[f32]>>> {
        let Self { pictures, running, clock, model, last_step_time, .. } = self;
        if pictures.under_way != Some(key) {
            pictures.cancel();
        }
        let encoder = pictures
            .encoder
            .as_mut()
            .ok_or_else(|| Error::InvalidRequest("the model has no projector".to_owned()))?;
        let picture = running[index].awaited_picture().expect("it waits for one");
        let deadline = clock.now() + std::mem::replace(last_step_time, Duration::ZERO);
        pictures.under_way = Some(key);
        let rows: Arc<[f32]> = loop {
            model.info().heartbeat.beat();
            match encoder.advance(picture)? {
                Some(rows) => break rows.into(),
                None if clock.now() >= deadline => return Ok(None),
                None => {}
            }
        };
        pictures.under_way = None;
        if !key.0.is_private() {
            pictures.keep(key, rows.clone());
        }
        Ok(Some(rows))
    }
}
