//! Memory for KV pages and recurrent states. A kernel can bind only a few buffers, so each layer has one buffer for all
//! sequences. A page or a state is a *slot*: the same range in every layer's buffer.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use shohin_backend::{Error, Persistent, Result};

use crate::Kernel;
use crate::device::Id;
use crate::queue::{Memory, NONE, Queue, SharedQueue, grid_stride};

/// A pool doubles until it has this many words in all, and then grows by a quarter.
const SMALL_WORDS: usize = 64 << 20;
/// The memory that a large pool leaves free for a step's scratch buffers.
const HEADROOM_WORDS: usize = 32 << 20;

/// One buffer for each layer, divided into slots. To avoid deadlock, lock the queue before the pool.
pub struct Pool {
    queue: SharedQueue,
    state: Mutex<PoolState>,
}

#[derive(Default)]
struct PoolState {
    layers: Vec<Memory>,
    used: usize,
    /// The offsets of free slots, by slot size.
    free: HashMap<usize, Vec<usize>>,
}

/// A model's pools, by their number of layers.
#[derive(Default)]
pub struct Pools(HashMap<usize, Arc<Pool>>);

impl Pools {
    /// Allocates a slot of `words` words in each layer, filled with a copy of `original` or with zeros.
    pub fn take(
        &mut self,
        shared: &SharedQueue,
        layers: usize,
        words: usize,
        original: Option<&Slot>,
    ) -> Result<Slot> {
        let pool = self
            .0
            .entry(layers)
            .or_insert_with(|| Arc::new(Pool { queue: shared.clone(), state: Mutex::default() }));
        let mut queue = shared.lock();
        let mut state = pool.lock();
        queue.health()?;
        let first = match state.free.get_mut(&words).and_then(Vec::pop) {
            Some(first) => first,
            None => state.extend(&mut queue, layers, words)?,
        };
        let original = original.map_or(NONE, |slot| slot.first / 4);
        let (groups, stride) = grid_stride(Kernel::Initialise, words / 4);
        for layer in &state.layers {
            queue.launch(
                Kernel::Initialise,
                [groups, 1, 1],
                &[layer.id],
                &[original, first / 4, words / 4, stride],
            );
        }
        Ok(Slot { pool: pool.clone(), first, words })
    }
}

impl Pool {
    fn lock(&self) -> MutexGuard<'_, PoolState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl PoolState {
    fn extend(&mut self, queue: &mut Queue, layers: usize, words: usize) -> Result<usize> {
        let needed = self.used + words;
        if self.layers.len() < layers || self.layers.iter().any(|layer| layer.words < needed) {
            let is_small = layers * needed < SMALL_WORDS;
            let _headroom =
                (!is_small).then(|| queue.allocate(HEADROOM_WORDS.min(queue.max_words))).transpose()?;
            let with_slack =
                (needed + if is_small { needed } else { needed / 4 }).min(queue.max_words).max(needed);
            match self.grow(queue, layers, needed, with_slack) {
                Err(Error::OutOfMemory(_)) => self.grow(queue, layers, needed, needed)?,
                outcome => outcome?,
            }
        }
        Ok(std::mem::replace(&mut self.used, needed))
    }

    /// Grows one layer at a time, so that only one layer's old and new buffers exist together.
    fn grow(&mut self, queue: &mut Queue, layers: usize, needed: usize, words: usize) -> Result<()> {
        for layer in 0..layers {
            match self.layers.get_mut(layer) {
                None => self.layers.push(queue.allocate(words)?),
                Some(old) if old.words < needed => {
                    let new = queue.allocate(words)?;
                    queue.gather(old.id, new.id, [[0, 0]], self.used);
                    *old = new;
                    queue.flush()?;
                }
                Some(_) => {}
            }
        }
        Ok(())
    }
}

pub struct Slot {
    pool: Arc<Pool>,
    pub(crate) first: usize,
    /// The slot's size in each layer: a multiple of 4.
    pub(crate) words: usize,
}

impl Slot {
    pub(crate) fn layer(&self, layer: usize) -> Id {
        self.pool.lock().layers[layer].id
    }

    fn layers(&self) -> Vec<Id> {
        self.pool.lock().layers.iter().map(|layer| layer.id).collect()
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.pool.lock().free.entry(self.words).or_default().push(self.first);
    }
}

impl Persistent for Slot {
    fn write_to(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut queue = self.pool.queue.lock();
        let words =
            queue.download(self.layers().into_iter().map(|id| (id, self.first..self.first + self.words)));
        drop(queue);
        out.write_all(bytemuck::cast_slice(&words.map_err(io::Error::other)?))
    }

    fn read_from(&mut self, input: &mut dyn Read) -> io::Result<()> {
        let mut words = vec![0; self.layers().len() * self.words];
        input.read_exact(bytemuck::cast_slice_mut(&mut words))?;
        let mut queue = self.pool.queue.lock();
        // The launches that clear the slot come first.
        queue.flush().map_err(io::Error::other)?;
        let mut layers = self.layers().into_iter().zip(words.chunks(self.words));
        layers.try_for_each(|(id, words)| queue.upload(id, self.first, words)).map_err(io::Error::other)
    }
}
