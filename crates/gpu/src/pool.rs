//! Memory for KV pages and recurrent states. A kernel can bind only a few buffers, so each layer has one buffer for all
//! sequences. A page or a state is a *slot*: the same range in every layer's buffer.
//!
//! A device's pools share one limit. A pool that needs room has the others move their slots together and shrink, so that
//! memory which once held snapshots of a state can later hold pages.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use shohin_backend::{AttentionShape, Error, Persistent, RecurrenceShape, Result};

use crate::Kernel;
use crate::device::Id;
use crate::queue::{Memory, NONE, Queue, SharedQueue, grid_stride};

/// A pool doubles until it has this many words in all, and then grows by a quarter.
const SMALL_WORDS: usize = 64 << 20;
/// The memory that a large pool leaves free for staging uploads, if other programs have taken what was planned for that.
const HEADROOM_WORDS: usize = 16 << 20;

/// The pools of all the models on one device.
pub struct DevicePools {
    pools: Vec<Weak<Pool>>,
    /// The most words that they may have together.
    pub limit: usize,
}

impl Default for DevicePools {
    fn default() -> Self {
        Self { pools: Vec::new(), limit: usize::MAX }
    }
}

impl DevicePools {
    fn find_or_add(&mut self, queue: &SharedQueue, contents: Contents) -> Arc<Pool> {
        self.pools.retain(|pool| pool.strong_count() > 0);
        let known = self.pools.iter().filter_map(Weak::upgrade).find(|pool| pool.contents == contents);
        known.unwrap_or_else(|| {
            let pool = Arc::new(Pool { contents, queue: queue.clone(), state: Mutex::default() });
            self.pools.push(Arc::downgrade(&pool));
            pool
        })
    }

    pub fn words(&self) -> usize {
        self.pools.iter().filter_map(Weak::upgrade).map(|pool| lock(&pool.state).words()).sum()
    }
}

/// What a slot holds. Models with the same contents share a pool, so pages that outlive their model suit it when it is
/// loaded again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Contents {
    /// Pages of this shape when open.
    Pages(AttentionShape),
    States(RecurrenceShape),
}

/// The pools that one model uses.
#[derive(Default)]
pub struct Pools {
    own: Vec<Arc<Pool>>,
    device: Arc<Mutex<DevicePools>>,
}

/// One buffer for each layer, divided into slots. To avoid deadlock, lock the queue before any pool.
struct Pool {
    contents: Contents,
    queue: SharedQueue,
    state: Mutex<PoolState>,
}

#[derive(Default)]
struct PoolState {
    layers: Vec<Memory>,
    /// The end of the last slot.
    used: usize,
    /// The slots in use, by their offsets: the size of each, and its own copy of its offset.
    taken: BTreeMap<usize, (usize, Arc<AtomicUsize>)>,
    /// The offsets of free slots, by slot size.
    free: HashMap<usize, BTreeSet<usize>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Pools {
    /// The pools for another model on the same device.
    pub fn sibling(&self) -> Self {
        Self { own: Vec::new(), device: self.device.clone() }
    }

    pub fn of_device(&self) -> MutexGuard<'_, DevicePools> {
        lock(&self.device)
    }

    /// Allocates a slot of `words` words in each layer, filled with a copy of `original` or with zeros.
    pub fn take(
        &mut self,
        shared: &SharedQueue,
        contents: Contents,
        [layers, words]: [usize; 2],
        original: Option<&Slot>,
    ) -> Result<Slot> {
        let mut queue = shared.lock();
        queue.health()?;
        let mut device = lock(&self.device);
        let pool = &device.find_or_add(shared, contents);
        if !self.own.iter().any(|own| Arc::ptr_eq(own, pool)) {
            self.own.push(pool.clone());
        }
        let mut state = lock(&pool.state);
        let first = match state.free.get_mut(&words).and_then(BTreeSet::pop_first) {
            Some(first) => first,
            None => {
                let others =
                    device.pools.iter().filter_map(Weak::upgrade).filter(|other| !Arc::ptr_eq(other, pool));
                state.extend(&mut queue, [layers, words], device.limit, &Vec::from_iter(others))?
            }
        };
        state.fill(&mut queue, first, words, original.map(Slot::first));
        let offset = Arc::new(AtomicUsize::new(first));
        state.taken.insert(first, (words, offset.clone()));
        Ok(Slot { pool: pool.clone(), offset, words })
    }
}

impl PoolState {
    fn words(&self) -> usize {
        self.layers.iter().map(|layer| layer.words).sum()
    }

    /// Fills the slot at `first` with a copy of the one at `original`, or with zeros.
    fn fill(&self, queue: &mut Queue, first: usize, words: usize, original: Option<usize>) {
        let (groups, stride) = grid_stride(Kernel::Initialise, words / 4);
        let params = [original.map_or(NONE, |original| original / 4), first / 4, words / 4, stride];
        for layer in &self.layers {
            queue.launch(Kernel::Initialise, [groups, 1, 1], &[layer.id], &params);
        }
    }

    /// Adds a slot at the end, and returns its offset.
    fn extend(
        &mut self,
        queue: &mut Queue,
        [layers, words]: [usize; 2],
        limit: usize,
        others: &[Arc<Pool>],
    ) -> Result<usize> {
        let needed = self.used + words;
        if self.layers.len() < layers || self.layers.iter().any(|layer| layer.words < needed) {
            let room = || {
                limit.saturating_sub(others.iter().map(|other| lock(&other.state).words()).sum())
                    / layers.max(1)
            };
            let is_small = layers * needed < SMALL_WORDS;
            let mut grow = |queue: &mut Queue, slack: usize| {
                let size = (needed + slack).min(room()).min(queue.max_words) / 4 * 4;
                if size < needed {
                    return Err(Error::OutOfMemory(4 * layers * words));
                }
                let _headroom =
                    (!is_small).then(|| queue.allocate(HEADROOM_WORDS.min(queue.max_words))).transpose()?;
                self.resize(queue, layers, size)
            };
            match grow(queue, if is_small { needed } else { needed / 4 }) {
                Err(Error::OutOfMemory(_)) => {
                    others.iter().try_for_each(|other| lock(&other.state).shrink(queue))?;
                    queue.flush()?;
                    grow(queue, 0)?;
                }
                outcome => outcome?,
            }
        }
        Ok(std::mem::replace(&mut self.used, needed))
    }

    /// Moves the last slots into free ones of their size, and gives back the memory after them.
    fn shrink(&mut self, queue: &mut Queue) -> Result<()> {
        while let Some((&last, &(words, _))) = self.taken.last_key_value()
            && let Some(free) = self.free.get_mut(&words)
            && let Some(&hole) = free.first().filter(|&&hole| hole < last)
        {
            free.remove(&hole);
            self.fill(queue, hole, words, Some(last));
            let (words, offset) = self.taken.remove(&last).expect("it is the last");
            offset.store(hole, Ordering::Relaxed);
            self.taken.insert(hole, (words, offset));
        }
        self.used = self.taken.last_key_value().map_or(0, |(first, (words, _))| first + words);
        self.free.values_mut().for_each(|free| _ = free.split_off(&self.used));
        if self.layers.iter().all(|layer| layer.words <= self.used) {
            return Ok(());
        }
        self.resize(queue, self.layers.len(), self.used)
    }

    /// Resizes one layer at a time, so that only one layer's old and new buffers exist together.
    fn resize(&mut self, queue: &mut Queue, layers: usize, words: usize) -> Result<()> {
        for layer in 0..layers {
            match self.layers.get_mut(layer) {
                None => self.layers.push(queue.allocate(words)?),
                Some(old) if old.words != words => {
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
    offset: Arc<AtomicUsize>,
    /// The slot's size in each layer: a multiple of 4.
    pub(crate) words: usize,
}

impl Slot {
    /// Its offset in each layer. That can change, but not while the queue is locked.
    pub(crate) fn first(&self) -> usize {
        self.offset.load(Ordering::Relaxed)
    }

    pub(crate) fn layer(&self, layer: usize) -> Id {
        lock(&self.pool.state).layers[layer].id
    }

    fn layers(&self) -> Vec<Id> {
        lock(&self.pool.state).layers.iter().map(|layer| layer.id).collect()
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut state = lock(&self.pool.state);
        let first = self.first();
        state.taken.remove(&first);
        state.free.entry(self.words).or_default().insert(first);
    }
}

impl Persistent for Slot {
    fn write_to(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut queue = self.pool.queue.lock();
        let words =
            queue.download(self.layers().into_iter().map(|id| (id, self.first()..self.first() + self.words)));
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
        layers.try_for_each(|(id, words)| queue.upload(id, self.first(), words)).map_err(io::Error::other)
    }
}
