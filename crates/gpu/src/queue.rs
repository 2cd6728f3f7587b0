//! Queues launches until a result is needed, and owns the memory that they use.
//!
//! Whatever changes from step to step (tokens, positions, pages) is uploaded in one *table*, and launches hold only
//! offsets into it. So each decoding step is the same list of launches as the last, and a device can replay it.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, mpsc};

use shohin_backend::{Error, Result};

use crate::Kernel;
use crate::device::{BINDINGS, Device, Id, Launch, PARAMS, Region};

/// The binding of the step's table.
pub const TABLE: Id = 0;
/// Placeholders for bindings that a launch does not use. A kernel's writable bindings must all be different.
pub const UNUSED: [Id; 4] = [1, 2, 3, 4];
/// The value of an absent parameter.
pub const NONE: usize = u32::MAX as usize;

/// The smallest allocation. A kernel may read a placeholder binding as far as a row of heads reaches.
const MIN_WORDS: usize = 1 << 10;
const FIRST_TABLE_WORDS: usize = 1 << 16;
/// How many recent table entries are searched for a duplicate. Each layer repeats the previous layer's entries.
const RECENT_ENTRIES: usize = 12;

/// Counters of the work and the transfers between the host and a device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// Round trips.
    pub submissions: usize,
    /// Kernels that were run.
    pub launches: usize,
    /// Copies to the device.
    pub uploads: usize,
    /// The total size of the uploads.
    pub uploaded_bytes: usize,
    /// The size of what was read back.
    pub downloaded_bytes: usize,
    /// Buffers that were made.
    pub allocations: usize,
    /// Bind groups or graphs that were made.
    pub plans: usize,
}

/// Device memory. It is freed once it is dropped and every launch that was queued has run.
pub struct Memory {
    pub id: Id,
    pub words: usize,
    garbage: mpsc::Sender<Id>,
}

impl Drop for Memory {
    fn drop(&mut self) {
        // If the queue has gone, so has the device.
        let _ = self.garbage.send(self.id);
    }
}

/// Words that the next submission will copy to the host.
pub type Readback = Arc<OnceLock<Vec<u32>>>;

/// A queue shared by models and by the thread that saves their pages. Each operation holds the lock throughout.
#[derive(Clone)]
pub struct SharedQueue(Arc<Mutex<Queue>>);

impl SharedQueue {
    pub fn new(mut device: Box<dyn Device>, max_words: usize) -> Result<Self> {
        device.allocate(TABLE, FIRST_TABLE_WORDS)?;
        UNUSED.into_iter().try_for_each(|id| device.allocate(id, MIN_WORDS))?;
        Ok(Self(Arc::new(Mutex::new(Queue {
            device,
            max_words,
            replays: true,
            last_id: UNUSED[UNUSED.len() - 1],
            garbage: mpsc::channel(),
            launches: Vec::new(),
            table: Vec::new(),
            table_words: FIRST_TABLE_WORDS,
            entries: Vec::new(),
            wanted: Vec::new(),
            fault: None,
            traffic: Traffic::default(),
        }))))
    }

    pub fn lock(&self) -> MutexGuard<'_, Queue> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Queue {
    device: Box<dyn Device>,
    pub max_words: usize,
    pub replays: bool,
    last_id: Id,
    garbage: (mpsc::Sender<Id>, mpsc::Receiver<Id>),
    launches: Vec<Launch>,
    table: Vec<u32>,
    /// The capacity of the table's device buffer.
    table_words: usize,
    entries: Vec<Range<usize>>,
    wanted: Vec<(Region, Readback)>,
    /// The first error. After one, no state on the device can be trusted.
    fault: Option<String>,
    traffic: Traffic,
}

impl Queue {
    pub fn allocate(&mut self, words: usize) -> Result<Memory> {
        self.health()?;
        let words = words.max(MIN_WORDS).next_multiple_of(4);
        if words > self.max_words {
            return Err(Error::OutOfMemory(4 * words));
        }
        self.last_id += 1;
        self.traffic.allocations += 1;
        self.device.allocate(self.last_id, words).inspect_err(|error| {
            if !matches!(error, Error::OutOfMemory(_)) {
                self.fail(error);
            }
        })?;
        Ok(Memory { id: self.last_id, words, garbage: self.garbage.0.clone() })
    }

    /// Grows `scratch` to at least `words` words. If that fails, the error is reported when the step is flushed.
    pub fn scratch(&mut self, scratch: &mut Option<Memory>, words: usize) -> Id {
        if scratch.as_ref().is_none_or(|memory| memory.words < words) {
            let with_slack = words.next_power_of_two().min(self.max_words).max(words);
            *scratch = self.allocate(with_slack).inspect_err(|error| _ = self.fail(error)).ok();
        }
        scratch.as_ref().map_or(UNUSED[0], |memory| memory.id)
    }

    /// Appends `words` to the table and returns their offset. Entries are padded to a power of two, so that later
    /// offsets seldom change between steps.
    pub fn push_table(&mut self, words: impl IntoIterator<Item = usize>) -> usize {
        let start = self.table.len();
        self.table.extend(words.into_iter().map(|word| word as u32));
        let (table, new) = self.table.split_at(start);
        if let Some(same) =
            self.entries.iter().rev().take(RECENT_ENTRIES).find(|entry| table[(*entry).clone()] == *new)
        {
            self.table.truncate(start);
            return same.start;
        }
        self.entries.push(start..self.table.len());
        self.table.resize(start + (self.table.len() - start).next_power_of_two().max(16), 0);
        start
    }

    /// Appends floats to the table, unpadded, and returns their offset.
    pub fn push_table_floats(&mut self, values: &[f32]) -> usize {
        self.table.extend(bytemuck::cast_slice(values));
        self.table.len() - values.len()
    }

    /// `bindings` and `params` are in the kernel's order.
    pub fn launch(&mut self, kernel: Kernel, groups: [usize; 3], bindings: &[Id], params: &[usize]) {
        if groups.contains(&0) {
            return;
        }
        let groups = groups.map(|count| count as u32);
        let mut launch = Launch { kernel, groups, bindings: [TABLE; BINDINGS], params: [0; PARAMS] };
        launch.bindings[..bindings.len()].copy_from_slice(bindings);
        launch.params[..params.len()].iter_mut().zip(params).for_each(|(word, &param)| *word = param as u32);
        self.launches.push(launch);
    }

    /// Copies runs of `len` words, each from a place in `input` to one in `out`.
    pub fn gather(&mut self, input: Id, out: Id, places: impl IntoIterator<Item = [usize; 2]>, len: usize) {
        let places: Vec<_> = places.into_iter().collect();
        let entries = self.push_table(places.concat());
        let (groups, stride) = grid_stride(Kernel::Gather, len);
        self.launch(Kernel::Gather, [groups, places.len(), 1], &[TABLE, input, out], &[entries, len, stride]);
    }

    /// Uploads at once, so no queued launch may use these words.
    pub fn upload(&mut self, id: Id, first_word: usize, words: &[u32]) -> Result<()> {
        self.health()?;
        self.traffic.uploads += 1;
        self.traffic.uploaded_bytes += size_of_val(words);
        self.device.upload(id, first_word, words).map_err(|error| self.fail(&error))
    }

    /// Asks for `region` to be copied to the host at the end of the next submission.
    pub fn request_readback(&mut self, region: Region) -> Readback {
        let readback = Readback::default();
        self.wanted.push((region, readback.clone()));
        readback
    }

    pub fn download(&mut self, regions: impl IntoIterator<Item = Region>) -> Result<Vec<u32>> {
        let readbacks: Vec<_> = regions.into_iter().map(|region| self.request_readback(region)).collect();
        self.flush()?;
        Ok(readbacks.iter().flat_map(|readback| readback.get().expect("it was submitted")).copied().collect())
    }

    /// Runs what is queued, and waits.
    pub fn flush(&mut self) -> Result<()> {
        let outcome = self.health().and_then(|()| self.submit().map_err(|error| self.fail(&error)));
        self.launches.clear();
        self.table.clear();
        self.entries.clear();
        self.wanted.clear();
        self.garbage.1.try_iter().for_each(|id| self.device.free(id));
        outcome
    }

    fn submit(&mut self) -> Result<()> {
        if self.launches.is_empty() && self.wanted.is_empty() {
            return Ok(());
        }
        if self.table.len() > self.table_words {
            self.table_words = self.table.len().next_power_of_two().min(self.max_words).max(self.table.len());
            self.device.free(TABLE);
            self.device.allocate(TABLE, self.table_words)?;
        }
        if !self.table.is_empty() {
            let table = std::mem::take(&mut self.table);
            self.upload(TABLE, 0, &table)?;
            self.table = table;
        }
        let regions: Vec<_> = self.wanted.iter().map(|(region, _)| region.clone()).collect();
        for (words, (_, readback)) in
            self.device.submit(&self.launches, self.replays, &regions)?.into_iter().zip(&self.wanted)
        {
            self.traffic.downloaded_bytes += size_of_val(&words[..]);
            readback.get_or_init(|| words);
        }
        self.traffic.submissions += 1;
        self.traffic.launches += self.launches.len();
        Ok(())
    }

    pub fn compile(&mut self, kernels: &[Kernel]) -> Result<()> {
        self.device.compile(kernels)
    }

    pub fn health(&self) -> Result<()> {
        self.fault.clone().map_or(Ok(()), |fault| Err(Error::Lost(fault)))
    }

    /// Marks the device as lost, and returns the first error that it had.
    pub fn fail(&mut self, error: &Error) -> Error {
        let cause = if let Error::Lost(cause) = error { cause.clone() } else { error.to_string() };
        Error::Lost(self.fault.get_or_insert(cause).clone())
    }

    pub fn traffic(&self) -> Traffic {
        Traffic { plans: self.device.plans_made(), ..self.traffic }
    }

    pub fn free_bytes(&self) -> Option<usize> {
        self.device.free_bytes()
    }
}

/// The workgroup count and the stride for a grid-stride loop over `items`.
pub fn grid_stride(kernel: Kernel, items: usize) -> (usize, usize) {
    const MAX_GROUPS: usize = 4096;
    let groups = items.div_ceil(kernel.threads()).min(MAX_GROUPS);
    (groups, groups * kernel.threads())
}

/// A float, as a parameter.
pub fn bits(value: f32) -> usize {
    value.to_bits() as usize
}
