//! Matrices on the device. They are packed into [tiles](shohin_tiles), and stored in a few large buffers (*slabs*), so
//! that one launch can read several matrices.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::thread;

use shohin_backend::Result;
use shohin_formats::Tensor;
use shohin_tiles::{Layout, PackOutcome, Packing, STRIP_ROWS, WORD_BYTES};

use crate::buffer::Buffer;
use crate::kernels::span;
use crate::queue::{Memory, Queue, SharedQueue};

const MAX_SLAB_WORDS: usize = 256 << 20;
/// A launch covers up to four parts, and has at most 65,535 workgroups.
const MAX_PART_STRIPS: usize = 16_000;
/// What is packed and uploaded at a time.
const PIECE_WORDS: usize = 8 << 20;
/// Less than this is not worth a thread.
const MIN_SHARE_WORDS: usize = 1 << 16;

/// A signed Hadamard rotation. Clones compare equal, so the matrices that hold them share one rotated input.
#[derive(Clone)]
pub struct Rotation {
    pub(crate) block: usize,
    /// Each sign divided by the square root of the block size.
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
    /// A matrix has several parts only if it is too large for one buffer or one launch.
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
    /// Whether ternary weights take 1.75 bits, rather than 2.125.
    pub packs_trits: bool,
    /// Each slab, with the number of its words in use.
    slabs: Vec<(Arc<Memory>, usize)>,
    /// The size of each part that is still to be loaded, in order, so that slabs can be made to measure.
    expected: VecDeque<usize>,
}

impl Slabs {
    pub fn expect<'a>(&mut self, tensors: impl Iterator<Item = &'a Tensor>, max_words: usize) {
        let sizes = |tensor: &Tensor| {
            let strip_words = strip_words(self.layout(tensor), tensor.columns());
            part_strips(tensor, strip_words, max_words).map(move |strips| strips.len() * strip_words)
        };
        self.expected = tensors.flat_map(sizes).collect();
    }

    /// The layout that is tried first.
    fn layout(&self, tensor: &Tensor) -> Layout {
        match Layout::preferred(tensor.block_type, tensor.columns()) {
            Layout::Ternary if self.packs_trits => Layout::Base3,
            layout => layout,
        }
    }

    pub fn load(&mut self, queue: &SharedQueue, tensor: &Tensor, threads: usize) -> Result<Matrix> {
        let mut layout = self.layout(tensor);
        loop {
            let taken: Vec<_> = self.slabs.iter().map(|slab| slab.1).collect();
            let expected = self.expected.clone();
            layout = match self.load_as(queue, tensor, layout, threads)? {
                Ok(parts) => {
                    return Ok(Matrix {
                        layout,
                        rows: tensor.rows(),
                        columns: tensor.columns(),
                        parts,
                        rotation: None,
                    });
                }
                Err(needed) => needed,
            };
            self.slabs.truncate(taken.len());
            self.slabs.iter_mut().zip(taken).for_each(|(slab, taken)| slab.1 = taken);
            self.expected = expected;
            queue.lock().flush()?;
        }
    }

    /// The matrix's parts, or the layout that its values need if they do not fit this one.
    fn load_as(
        &mut self,
        queue: &SharedQueue,
        tensor: &Tensor,
        layout: Layout,
        threads: usize,
    ) -> Result<std::result::Result<Vec<Part>, Layout>> {
        let strip_words = strip_words(layout, tensor.columns());
        let Queue { max_words, is_dry_run, .. } = *queue.lock();
        let (mut parts, mut piece) = (Vec::new(), Vec::new());
        for strips in part_strips(tensor, strip_words, max_words) {
            let (slab, words) = self.take(&mut queue.lock(), strips.len() * strip_words)?;
            for own in cut(strips.clone(), PIECE_WORDS.div_ceil(strip_words)).filter(|_| !is_dry_run) {
                piece.clear();
                piece.resize(own.len() * strip_words, 0);
                if let PackOutcome::Needs(layout) = pack(tensor, layout, own.start, &mut piece, threads)? {
                    return Ok(Err(layout));
                }
                queue.lock().upload(
                    slab.id,
                    words.start + (own.start - strips.start) * strip_words,
                    &piece,
                )?;
            }
            parts.push(Part { slab, words, strips });
        }
        Ok(Ok(parts))
    }

    fn take(&mut self, queue: &mut Queue, words: usize) -> Result<(Arc<Memory>, Range<usize>)> {
        self.expected.pop_front();
        // Only the newest slab is tried, so that neighbours in the model stay together.
        if self.slabs.last().is_none_or(|(slab, taken)| taken + words > slab.words) {
            let totals = self.expected.iter().scan(words, |total, words| {
                *total += words;
                Some(*total)
            });
            let size = totals.take_while(|&total| total <= MAX_SLAB_WORDS.min(queue.max_words)).last();
            self.slabs.push((Arc::new(queue.allocate(size.unwrap_or(words))?), 0));
        }
        let (slab, taken) = self.slabs.last_mut().expect("one was added");
        *taken += words;
        Ok((slab.clone(), *taken - words..*taken))
    }
}

/// The strips of each part of a matrix.
fn part_strips(
    tensor: &Tensor,
    strip_words: usize,
    max_words: usize,
) -> impl Iterator<Item = Range<usize>> + use<> {
    cut(0..tensor.rows().div_ceil(STRIP_ROWS), (max_words / strip_words).clamp(1, MAX_PART_STRIPS))
}

fn strip_words(layout: Layout, columns: usize) -> usize {
    layout.strip_bytes(columns.next_multiple_of(span(layout))) / 4
}

fn cut(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(len).map(move |start| start..range.end.min(start + len))
}

/// Fills `out`, which is zeros, with the strips from number `first` on.
fn pack(
    tensor: &Tensor,
    layout: Layout,
    first: usize,
    out: &mut [u32],
    threads: usize,
) -> Result<PackOutcome> {
    let strip_words = strip_words(layout, tensor.columns());
    let share = (out.len() / strip_words).div_ceil(threads).max(MIN_SHARE_WORDS.div_ceil(strip_words));
    let pack_share = |(index, out): (usize, &mut [u32])| -> Result<PackOutcome> {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(out);
        let outcome = Packing::from(layout).pack(tensor, first + index * share, 4 * strip_words, bytes)?;
        if layout.is_float() && layout.bits() == 16 {
            bytes.as_chunks_mut().0.iter_mut().for_each(pair_columns);
        }
        Ok(outcome)
    };
    let mut shares = out.chunks_mut(share * strip_words).enumerate();
    thread::scope(|scope| {
        let own = shares.next();
        let others: Vec<_> = shares.map(|share| scope.spawn(move || pack_share(share))).collect();
        let others = others.into_iter().map(|other| other.join().expect("packing does not panic"));
        own.map(pack_share).into_iter().chain(others).try_fold(PackOutcome::Done, |all, outcome| {
            outcome.map(|own| if all == PackOutcome::Done { own } else { all })
        })
    })
}

/// Interleaves two columns of 16-bit floats into one word, in which each row owns four bytes.
fn pair_columns(word: &mut [u8; WORD_BYTES]) {
    let columns = *word;
    for (index, value) in word.as_chunks_mut::<2>().0.iter_mut().enumerate() {
        *value = columns.as_chunks().0[index % 2 * STRIP_ROWS + index / 2];
    }
}
