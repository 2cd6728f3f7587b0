//! Rows of floats on the device, and the host's copies of them.

use std::sync::OnceLock;

use shohin_backend::{Candidate, GROUP_ROWS, Result};

use crate::device::Id;
use crate::kernels::FOUND_WORDS;
use crate::queue::{Memory, Queue, Readback, SharedQueue, TABLE};

/// Larger buffers are read back a row at a time, since only a few of their rows will be needed.
const MAX_FETCHED_WORDS: usize = 1 << 18;

/// Rows of `f32`, padded with zeros to whole strips so that products need no bounds checks.
pub struct Buffer {
    memory: Memory,
    capacity: usize,
    pub(crate) width: usize,
    pub(crate) rows: usize,
    pub(crate) host_copy: HostCopy,
}

/// What has been read back from a buffer. Writing the buffer clears it.
#[derive(Default)]
pub(crate) struct HostCopy {
    whole: Option<Readback>,
    by_row: OnceLock<Vec<OnceLock<Vec<u32>>>>,
    pub top_logits: Option<TopLogits>,
}

impl Buffer {
    pub(crate) fn new(queue: &mut Queue, capacity: usize, width: usize) -> Result<Self> {
        let memory = queue.allocate(capacity * stride(width))?;
        Ok(Self { memory, capacity, width, rows: 0, host_copy: HostCopy::default() })
    }

    pub(crate) fn id(&self) -> Id {
        self.memory.id
    }

    pub(crate) fn stride(&self) -> usize {
        stride(self.width)
    }

    /// Returns the binding for a launch that writes `rows` rows, and clears the host's copy.
    pub(crate) fn output(&mut self, rows: usize) -> Id {
        assert!(rows <= self.capacity);
        (self.rows, self.host_copy) = (rows, HostCopy::default());
        self.memory.id
    }

    pub(crate) fn write(&mut self, queue: &mut Queue, values: &[f32]) {
        let first = queue.push_table_floats(values);
        let width = self.width;
        let stride = self.stride();
        let rows = values.len() / self.width;
        queue.gather(
            TABLE,
            self.output(rows),
            (0..rows).map(|row| [first + row * width, row * stride]),
            width,
        );
    }

    /// Asks for the whole buffer to be read back by the next submission, if it is small.
    pub(crate) fn fetch(&mut self, queue: &mut Queue) {
        let words = self.rows * self.stride();
        self.host_copy.whole =
            (1..=MAX_FETCHED_WORDS).contains(&words).then(|| queue.request_readback((self.id(), 0..words)));
    }

    /// Reads one row back. It is all zeros if the device is lost.
    pub(crate) fn row(&self, queue: &SharedQueue, row: usize) -> &[f32] {
        assert!(row < self.rows);
        let words = row * self.stride()..row * self.stride() + self.width;
        if let Some(whole) = self.host_copy.whole.as_ref().and_then(|readback| wait_for(queue, readback)) {
            return bytemuck::cast_slice(&whole[words]);
        }
        let download = || queue.lock().download([(self.id(), words)]).unwrap_or_else(|_| vec![0; self.width]);
        bytemuck::cast_slice(
            self.host_copy.by_row.get_or_init(|| vec![OnceLock::new(); self.rows])[row].get_or_init(download),
        )
    }
}

/// The highest logits of each row, as `rank.wgsl` leaves them.
pub struct TopLogits {
    found: Readback,
    by_row: OnceLock<Vec<Option<Vec<Candidate>>>>,
}

impl TopLogits {
    pub fn new(found: Readback) -> Self {
        Self { found, by_row: OnceLock::new() }
    }

    /// A row's candidates, best first. `None` if too many were found, as when many logits are equal.
    pub fn row(&self, queue: &SharedQueue, row: usize) -> Option<&[Candidate]> {
        let found = wait_for(queue, &self.found)?;
        let parse = |words: &[u32]| {
            let pairs =
                words[2..].as_chunks().0.get(..words[0] as usize).filter(|pairs| !pairs.is_empty())?;
            let mut best: Vec<_> =
                pairs.iter().map(|&[token, bits]| Candidate::new(token, f32::from_bits(bits))).collect();
            best.sort_unstable();
            Some(best)
        };
        self.by_row.get_or_init(|| found.chunks(FOUND_WORDS).map(parse).collect())[row].as_deref()
    }
}

/// Flushes the queue if the words have not arrived yet. `None` if the device is lost.
fn wait_for<'a>(queue: &SharedQueue, readback: &'a Readback) -> Option<&'a Vec<u32>> {
    readback.get().or_else(|| queue.lock().flush().ok().and_then(|()| readback.get()))
}

pub(crate) fn stride(width: usize) -> usize {
    width.next_multiple_of(GROUP_ROWS)
}
