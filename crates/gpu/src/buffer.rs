//! Rows of floats on the device, and what the host has seen of them.

use std::sync::OnceLock;

use shohin_backend::{GROUP_ROWS, Result};

use crate::device::Id;
use crate::queue::{Memory, Promised, Queue, SharedQueue, TABLE};
use crate::ranking::Ranking;

/// More than this is quicker to fetch a row at a time, since only a few rows will be wanted.
const MOST_FETCHED_WORDS: usize = 1 << 18;

/// Rows are padded with zeros to whole strips, so that a product need not look where its matrix ends.
pub struct Buffer {
    memory: Memory,
    capacity: usize,
    pub(crate) width: usize,
    pub(crate) rows: usize,
    pub(crate) seen: Seen,
}

/// It is forgotten when the buffer is written.
#[derive(Default)]
pub(crate) struct Seen {
    whole: Option<Promised>,
    by_row: OnceLock<Vec<OnceLock<Vec<u32>>>>,
    pub ranking: Option<Ranking>,
}

impl Buffer {
    pub(crate) fn new(queue: &mut Queue, capacity: usize, width: usize) -> Result<Self> {
        let memory = queue.allocate(capacity * stride(width))?;
        Ok(Self { memory, capacity, width, rows: 0, seen: Seen::default() })
    }

    pub(crate) fn id(&self) -> Id {
        self.memory.id
    }

    pub(crate) fn stride(&self) -> usize {
        stride(self.width)
    }

    /// For a launch that leaves so many rows in it.
    pub(crate) fn output(&mut self, rows: usize) -> Id {
        assert!(rows <= self.capacity);
        (self.rows, self.seen) = (rows, Seen::default());
        self.memory.id
    }

    pub(crate) fn write(&mut self, queue: &mut Queue, values: &[f32]) {
        let (first, width, stride, rows) =
            (queue.tabulate_values(values), self.width, self.stride(), values.len() / self.width);
        queue.gather(
            TABLE,
            self.output(rows),
            (0..rows).map(|row| [first + row * width, row * stride]),
            width,
        );
    }

    /// Has the next submission bring it back.
    pub(crate) fn fetch(&mut self, queue: &mut Queue) {
        let words = self.rows * self.stride();
        self.seen.whole =
            (1..=MOST_FETCHED_WORDS).contains(&words).then(|| queue.promise((self.id(), 0..words)));
    }

    /// Zeros, if the device is lost.
    pub(crate) fn row(&self, queue: &SharedQueue, row: usize) -> &[f32] {
        assert!(row < self.rows);
        let words = row * self.stride()..row * self.stride() + self.width;
        if let Some(whole) = self.seen.whole.as_ref().and_then(|promised| kept(queue, promised)) {
            return bytemuck::cast_slice(&whole[words]);
        }
        let download = || queue.lock().download([(self.id(), words)]).unwrap_or_else(|_| vec![0; self.width]);
        bytemuck::cast_slice(
            self.seen.by_row.get_or_init(|| vec![OnceLock::new(); self.rows])[row].get_or_init(download),
        )
    }
}

/// What was promised, unless the device is lost.
pub(crate) fn kept<'a>(queue: &SharedQueue, promised: &'a Promised) -> Option<&'a Vec<u32>> {
    promised.get().or_else(|| queue.lock().flush().ok().and_then(|()| promised.get()))
}

pub(crate) fn stride(width: usize) -> usize {
    width.next_multiple_of(GROUP_ROWS)
}
