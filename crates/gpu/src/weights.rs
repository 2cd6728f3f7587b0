//! Matrices on the device. They are packed into the CPU's tiles, and lie in a few large *slabs*, so that one launch can
//! read several.

use std::ops::Range;
use std::sync::Arc;
use std::thread;

use shohin_backend::{GROUP_ROWS, Result};
use shohin_cpu::{Layout, Packing};
use shohin_formats::Tensor;

use crate::buffer::Buffer;
use crate::kernels::span;
use crate::queue::{Memory, Queue, SharedQueue};

const MOST_SLAB_WORDS: usize = 256 << 20;
/// Four parts make one launch, which has at most 65,535 workgroups.
const MOST_PART_STRIPS: usize = 16_000;
/// What is packed and uploaded at a time.
const PIECE_WORDS: usize = 8 << 20;
/// Less than this is not worth a thread.
const LEAST_SHARE_WORDS: usize = 1 << 16;
const WORD_BYTES: usize = 4 * GROUP_ROWS;

/// Clones are the same rotation.
#[derive(Clone)]
pub struct Rotation {
    pub(crate) block: usize,
    /// Each sign over the root of the block size.
    pub(crate) factors: Arc<Buffer>,
}

impl PartialEq for Rotation {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.factors, &other.factors)
    }
}

pub struct Matrix {
    pub(crate) layout: Layout,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    /// More than one only if it is too large for a buffer or a launch.
    pub(crate) parts: Vec<Part>,
    pub(crate) rotation: Option<Rotation>,
}

pub struct Part {
    pub slab: Arc<Memory>,
    pub words: Range<usize>,
    pub strips: Range<usize>,
}

impl Matrix {
    pub(crate) fn spans(&self) -> usize {
        self.columns.div_ceil(span(self.layout))
    }

    pub(crate) fn bytes(&self) -> usize {
        self.parts.iter().map(|part| 4 * part.words.len()).sum()
    }
}

#[derive(Default)]
pub struct Slabs {
    /// Each with the words that are taken.
    slabs: Vec<(Arc<Memory>, usize)>,
    /// How much more is to be loaded, as far as is known.
    pub expected_words: usize,
}

impl Slabs {
    pub fn load(&mut self, queue: &SharedQueue, tensor: &Tensor, threads: usize) -> Result<Matrix> {
        let mut layout = Layout::preferred(tensor.block_type, tensor.columns());
        loop {
            let taken: Vec<_> = self.slabs.iter().map(|slab| slab.1).collect();
            if let Some(parts) = self.load_as(queue, tensor, layout, threads)? {
                return Ok(Matrix {
                    layout,
                    rows: tensor.rows(),
                    columns: tensor.columns(),
                    parts,
                    rotation: None,
                });
            }
            self.slabs
                .iter_mut()
                .enumerate()
                .for_each(|(index, slab)| slab.1 = taken.get(index).copied().unwrap_or(0));
            layout = Layout::Ternary64;
        }
    }

    /// `None` if its scales do not suit `layout`.
    fn load_as(
        &mut self,
        queue: &SharedQueue,
        tensor: &Tensor,
        layout: Layout,
        threads: usize,
    ) -> Result<Option<Vec<Part>>> {
        let (strips, strip_words) =
            (tensor.rows().div_ceil(GROUP_ROWS), strip_words(layout, tensor.columns()));
        let part_strips = (queue.lock().most_words / strip_words).clamp(1, MOST_PART_STRIPS);
        let (mut parts, mut piece) = (Vec::new(), Vec::new());
        for strips in cut(0..strips, part_strips) {
            let (slab, words) = self.take(&mut queue.lock(), strips.len() * strip_words)?;
            for own in cut(strips.clone(), PIECE_WORDS.div_ceil(strip_words)) {
                piece.clear();
                piece.resize(own.len() * strip_words, 0);
                if pack(tensor, layout, own.start, &mut piece, threads)? == Packing::ScalesDiffer {
                    return Ok(None);
                }
                queue.lock().upload(
                    slab.id,
                    words.start + (own.start - strips.start) * strip_words,
                    &piece,
                )?;
            }
            parts.push(Part { slab, words, strips });
        }
        Ok(Some(parts))
    }

    fn take(&mut self, queue: &mut Queue, words: usize) -> Result<(Arc<Memory>, Range<usize>)> {
        // Only the newest slab is tried, so that neighbours in the model stay together.
        if self.slabs.last().is_none_or(|(slab, taken)| taken + words > slab.words) {
            let size = self.expected_words.min(MOST_SLAB_WORDS).min(queue.most_words).max(words);
            self.slabs.push((Arc::new(queue.allocate(size)?), 0));
        }
        self.expected_words = self.expected_words.saturating_sub(words);
        let (slab, taken) = self.slabs.last_mut().expect("one was added");
        *taken += words;
        Ok((slab.clone(), *taken - words..*taken))
    }
}

/// What `tensor` will take as a matrix, if any paired scales in it are equal.
pub fn packed_words(tensor: &Tensor) -> usize {
    let layout = Layout::preferred(tensor.block_type, tensor.columns());
    tensor.rows().div_ceil(GROUP_ROWS) * strip_words(layout, tensor.columns())
}

fn strip_words(layout: Layout, columns: usize) -> usize {
    layout.strip_bytes(columns.next_multiple_of(span(layout))) / 4
}

fn cut(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(len).map(move |start| start..range.end.min(start + len))
}

/// Fills `out`, which is zeros, with the strips from number `first` on.
fn pack(tensor: &Tensor, layout: Layout, first: usize, out: &mut [u32], threads: usize) -> Result<Packing> {
    let strip_words = strip_words(layout, tensor.columns());
    let share = (out.len() / strip_words).div_ceil(threads).max(LEAST_SHARE_WORDS.div_ceil(strip_words));
    let pack_share = |(index, out): (usize, &mut [u32])| -> Result<Packing> {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(out);
        let packing = layout.pack(tensor, first + index * share, 4 * strip_words, bytes)?;
        if layout.is_float() && layout.bits() == 16 {
            bytes.as_chunks_mut().0.iter_mut().for_each(pair_columns);
        }
        Ok(packing)
    };
    let mut shares = out.chunks_mut(share * strip_words).enumerate();
    thread::scope(|scope| {
        let own = shares.next();
        let others: Vec<_> = shares.map(|share| scope.spawn(move || pack_share(share))).collect();
        let others = others.into_iter().map(|other| other.join().expect("packing does not panic"));
        own.map(pack_share)
            .into_iter()
            .chain(others)
            .try_fold(Packing::Done, |worst, packing| Ok(packing?.max(worst)))
    })
}

/// From two columns of 16-bit floats to a word, in which each row owns four bytes.
fn pair_columns(word: &mut [u8; WORD_BYTES]) {
    let columns = *word;
    for (index, value) in word.as_chunks_mut::<2>().0.iter_mut().enumerate() {
        *value = columns.as_chunks().0[index % 2 * GROUP_ROWS + index / 2];
    }
}
