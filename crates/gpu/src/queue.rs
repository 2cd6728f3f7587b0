//! Queues launches until a result is needed, and owns the memory that they use.
//!
//! Whatever changes from step to step (tokens, positions, pages) is uploaded in one *table*, and launches hold only
//! offsets into it. So each decoding step is the same list of launches as the last, and a device can replay it.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, mpsc};
use std::time::Instant;

use shohin_backend::{Error, Result};

use crate::Kernel;
use crate::device::{BINDINGS, Device, DeviceInfo, Id, Launch, PARAMS, Region};
use crate::watchdog::Watchdog;

/// The binding of the step's table.
pub const TABLE: Id = 0;
/// Placeholders for bindings that a launch does not use. A kernel's writable bindings must all be different.
pub const UNUSED: [Id; 4] = [1, 2, 3, 4];
/// The binding of the [watchdog](Watchdog)'s counter.
const COUNTER: Id = 5;
/// The value of an absent parameter.
pub const NONE: usize = u32::MAX as usize;

/// The smallest allocation. A kernel may read a placeholder binding as far as a row of heads reaches.
const MIN_WORDS: usize = 1 << 10;
const FIRST_TABLE_WORDS: usize = 1 << 16;
/// A driver stages uploads in memory that may be scarce, so they are submitted when this much is waiting.
const MAX_STAGED_WORDS: usize = 4 << 20;
/// Drivers map a large buffer in pages of this size.
const PAGE_BYTES: usize = 2 << 20;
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

/// Memory that holds values only during one operation, and so is shared by all of them and by all models.
#[derive(Clone, Copy)]
pub enum Scratch {
    /// A product's prepared input.
    Records,
    /// Any other rows of floats.
    Rows,
    /// Attention's partial results.
    Parts,
    /// Their running totals.
    Wholes,
}

impl Scratch {
    const ALL: [Self; 4] = [Self::Records, Self::Rows, Self::Parts, Self::Wholes];
}

/// The most words that have been wanted of each kind of scratch memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ScratchSizes([usize; Scratch::ALL.len()]);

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
    pub fn new(mut device: Box<dyn Device>, info: &DeviceInfo) -> Result<Self> {
        let mut sizes = HashMap::from([(TABLE, FIRST_TABLE_WORDS), (COUNTER, MIN_WORDS)]);
        sizes.extend(UNUSED.map(|id| (id, MIN_WORDS)));
        sizes.iter().try_for_each(|(&id, &words)| device.allocate(id, words))?;
        Ok(Self(Arc::new(Mutex::new(Queue {
            device,
            max_words: info.max_words,
            is_dry_run: info.is_dry_run,
            replays: true,
            watchdog: (!info.reports_lost_work).then(|| Watchdog::new(COUNTER)),
            sizes,
            scratch: Default::default(),
            staged_words: 0,
            last_id: COUNTER,
            garbage: mpsc::channel(),
            launches: Vec::new(),
            table: Vec::new(),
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
    pub is_dry_run: bool,
    pub replays: bool,
    watchdog: Option<Watchdog>,
    /// The words of every allocation.
    sizes: HashMap<Id, usize>,
    scratch: [Option<Memory>; Scratch::ALL.len()],
    /// What has been uploaded since the last submission.
    staged_words: usize,
    last_id: Id,
    garbage: (mpsc::Sender<Id>, mpsc::Receiver<Id>),
    launches: Vec<Launch>,
    table: Vec<u32>,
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
        self.sizes.insert(self.last_id, words);
        Ok(Memory { id: self.last_id, words, garbage: self.garbage.0.clone() })
    }

    /// Scratch memory of at least `words` words. If it was not [reserved](Self::reserve_scratch) and cannot grow, the
    /// error is reported when the step is flushed.
    pub fn scratch(&mut self, kind: Scratch, words: usize) -> Id {
        if self.scratch_sizes().0[kind as usize] < words {
            let slack = if self.is_dry_run { 0 } else { words.next_power_of_two().min(self.max_words) };
            self.scratch[kind as usize] =
                self.allocate(words.max(slack)).inspect_err(|error| _ = self.fail(error)).ok();
        }
        self.scratch[kind as usize].as_ref().map_or(UNUSED[0], |memory| memory.id)
    }

    pub fn scratch_sizes(&self) -> ScratchSizes {
        ScratchSizes(self.scratch.each_ref().map(|memory| memory.as_ref().map_or(0, |memory| memory.words)))
    }

    /// Allocates scratch memory now, so that no step can fail for lack of it.
    pub fn reserve_scratch(&mut self, ScratchSizes(sizes): ScratchSizes) -> Result<()> {
        for kind in Scratch::ALL {
            if self.scratch_sizes().0[kind as usize] < sizes[kind as usize] {
                self.scratch[kind as usize] = Some(self.allocate(sizes[kind as usize])?);
            }
        }
        self.flush()
    }

    /// The bytes that have been asked of the driver, and those that it is likely to add to make whole pages.
    pub fn allocated_bytes(&self) -> [usize; 2] {
        let sizes = || self.sizes.values().map(|words| 4 * words);
        let large = sizes().filter(|&bytes| bytes > PAGE_BYTES / 2);
        [sizes().sum(), large.map(|bytes| bytes.next_multiple_of(PAGE_BYTES) - bytes).sum()]
    }

    /// Whether the table is filling its buffer, which would then have to grow for good.
    pub fn is_table_long(&self) -> bool {
        self.table.len() > FIRST_TABLE_WORDS / 2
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
        self.launches.push(new_launch(kernel, groups, bindings, params));
    }

    /// Copies runs of `len` words, each from a place in `input` to one in `out`.
    pub fn gather(&mut self, input: Id, out: Id, places: impl IntoIterator<Item = [usize; 2]>, len: usize) {
        let places: Vec<_> = places.into_iter().collect();
        let entries = self.push_table(places.concat());
        let (groups, stride) = grid_stride(Kernel::Gather, len);
        self.launch(Kernel::Gather, [groups, places.len(), 1], &[TABLE, input, out], &[entries, len, stride]);
    }

    /// Uploads at once, so no queued launch may use these words. It may flush the queue.
    pub fn upload(&mut self, id: Id, first_word: usize, words: &[u32]) -> Result<()> {
        for (part, first_word) in words.chunks(MAX_STAGED_WORDS).zip((first_word..).step_by(MAX_STAGED_WORDS))
        {
            self.stage(id, first_word, part)?;
            if self.staged_words >= MAX_STAGED_WORDS {
                self.flush()?;
            }
        }
        Ok(())
    }

    fn stage(&mut self, id: Id, first_word: usize, words: &[u32]) -> Result<()> {
        self.health()?;
        self.traffic.uploads += 1;
        self.traffic.uploaded_bytes += size_of_val(words);
        self.staged_words += words.len();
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
        self.staged_words = 0;
        for id in self.garbage.1.try_iter() {
            self.device.free(id);
            self.sizes.remove(&id);
        }
        outcome
    }

    fn submit(&mut self) -> Result<()> {
        if self.launches.is_empty() && self.wanted.is_empty() && self.staged_words == 0 {
            return Ok(());
        }
        self.traffic.submissions += 1;
        self.traffic.launches += self.launches.len();
        let mut regions: Vec<_> = self.wanted.iter().map(|(region, _)| region.clone()).collect();
        if let Some(watchdog) = &mut self.watchdog {
            let count = new_launch(Kernel::Count, [1; 3], &[TABLE, watchdog.counter], &[self.table.len()]);
            self.table.push(watchdog.next_serial());
            self.launches = watchdog.cut(&self.launches, count);
            regions.push((watchdog.counter, 0..1));
        }
        self.upload_table()?;

        let start = Instant::now();
        let mut results = self.device.submit(&self.launches, self.replays, &regions)?;
        if let Some(watchdog) = &mut self.watchdog {
            watchdog.check(results.pop().expect("the counter was wanted")[0], start.elapsed())?;
        }
        for (words, (_, readback)) in results.into_iter().zip(&self.wanted) {
            self.traffic.downloaded_bytes += size_of_val(&words[..]);
            readback.get_or_init(|| words);
        }
        Ok(())
    }

    fn upload_table(&mut self) -> Result<()> {
        if self.table.len() > self.sizes[&TABLE] {
            let words = self.table.len().next_power_of_two().min(self.max_words).max(self.table.len());
            self.device.free(TABLE);
            self.device.allocate(TABLE, words)?;
            self.sizes.insert(TABLE, words);
        }
        let table = std::mem::take(&mut self.table);
        let outcome = if table.is_empty() { Ok(()) } else { self.stage(TABLE, 0, &table) };
        self.table = table;
        outcome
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

fn new_launch(kernel: Kernel, groups: [usize; 3], bindings: &[Id], params: &[usize]) -> Launch {
    let groups = groups.map(|count| count as u32);
    let mut launch = Launch { kernel, groups, bindings: [TABLE; BINDINGS], params: [0; PARAMS] };
    launch.bindings[..bindings.len()].copy_from_slice(bindings);
    launch.params[..params.len()].iter_mut().zip(params).for_each(|(word, &param)| *word = param as u32);
    launch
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
