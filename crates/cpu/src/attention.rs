//! Divides attention among the threads, as in flash decoding.
//!
//! A sequence's KV is cut at fixed positions into *splits* of a few pages. A thread takes one split of one KV head,
//! reads it once for all of that head's queries, and writes a [partial result](partial_len) for each. A query's partial
//! results are then merged in order. Splits run in *waves*, which bounds the memory for partial results.

use std::ops::Range;

use shohin_backend::{Attention, AttentionMask, AttentionShape, KvSide, OpenPage, PAGE_TOKENS, Segment};

use crate::Cpu;
use crate::buffer::{Buffer, SharedRows};
use crate::isa::Tier;
use crate::kernels::attend::{Attend, TILE_QUERIES};
use crate::kernels::hadamard::{Hadamard, Rotation};
use crate::kernels::merge::{Finalize, Merge, Partial, partial_len};
use crate::memory::Shared;
use crate::page::{Page, Rotations};
use crate::pool::Pool;
use crate::simd::LANES;

/// The length of a split. It sets the order of the sums, so changing it changes logits.
const SPLIT_TOKENS: usize = 4 * PAGE_TOKENS;
/// The memory for a wave's partial results, per thread. A wave always has at least one split.
const WAVE_BYTES: usize = 2 << 20;
/// Fewer queries or merges than this are not worth handing to another thread.
const MIN_CHUNK: usize = 64;
/// A split is cut into this many pieces for each thread, as long as each keeps [`MIN_PIECE_QUERIES`]. A prompt's later
/// queries see more keys than its earlier ones, so one piece each would leave most threads waiting.
const PIECES_PER_THREAD: usize = 4;
const MIN_PIECE_QUERIES: usize = 32;

/// Queries are numbered by KV head, then by row, and then through the heads that share the KV head.
#[derive(Default)]
pub struct Scratch {
    queries: Vec<f32>,
    /// Level 0 has every query's running total. Each further level has its partial result from one split of the wave.
    parts: Vec<f32>,
}

impl Scratch {
    pub fn attend(
        &mut self,
        tier: Tier,
        pool: &mut Pool,
        [key_rotation, value_rotation]: Rotations<'_>,
        attention: &Attention<'_, Cpu>,
        segments: &[Segment<'_, Cpu>],
        out: &mut Buffer,
    ) {
        let AttentionShape { heads, kv_heads, head_size, .. } = attention.shape;
        let rows = attention.queries.rows();
        let covered =
            segments.iter().try_fold(0, |row, next| (next.rows.start == row).then_some(next.rows.end));
        assert!(covered == Some(rows) && out.width() == attention.queries.width());

        let count = rows * heads;
        let out = out.share(rows);
        let max_splits = segments.iter().map(split_count).max().unwrap_or(0);
        let split_len = count * partial_len(head_size);
        let wave_len =
            (pool.threads() * WAVE_BYTES / (size_of::<f32>() * split_len).max(1)).min(max_splits).max(1);
        let step = Step {
            tier,
            attention,
            segments,
            group: heads / kv_heads,
            queries: aligned(&mut self.queries, count * head_size),
            parts: aligned(&mut self.parts, (1 + wave_len) * split_len),
        };

        // With one split, each query is in one piece. Its thread then does all for it, which saves two barriers.
        let is_one_job = max_splits == 1;
        // SAFETY: it is called on each query by the one thread that has it.
        let begin =
            |queries: Range<usize>| queries.for_each(|query| unsafe { step.begin(query, key_rotation) });
        if !is_one_job {
            pool.split(count, MIN_CHUNK, begin);
        }
        for first in (0..max_splits).step_by(wave_len) {
            let wave = first..max_splits.min(first + wave_len);
            let merge = |queries: Range<usize>| {
                // SAFETY: it is called on each query by the one thread that has it.
                queries.for_each(|query| unsafe { step.merge(query, wave.clone(), value_rotation, out) });
            };
            let head_splits = kv_heads * segments.len() * wave.len();
            let pieces = piece_count(pool.threads(), head_splits, count.div_ceil(kv_heads * segments.len()));
            pool.split(head_splits * pieces, 1, |units| {
                for (unit, piece) in units.map(|unit| (unit / pieces, unit % pieces)) {
                    let (run, offset) = (unit / wave.len(), unit % wave.len());
                    let kv_head = run / segments.len();
                    let segment = &segments[run % segments.len()];
                    let queries = segment.rows.len() * step.group;
                    let own = queries * piece / pieces..queries * (piece + 1) / pieces;
                    let numbers = step.query_numbers(kv_head, segment, &own);
                    if is_one_job {
                        begin(numbers.clone());
                    }
                    // SAFETY: the pool gives each unit to one thread, and no two have a part in common.
                    unsafe { step.attend_split(kv_head, segment, own, first + offset, 1 + offset) };
                    if is_one_job {
                        merge(numbers);
                    }
                }
            });
            if !is_one_job {
                pool.split(count, MIN_CHUNK.div_ceil(wave.len()), merge);
            }
        }
    }
}

/// How many pieces to cut the `queries` of each split into. A short context has too few splits for many threads.
fn piece_count(threads: usize, splits: usize, queries: usize) -> usize {
    let to_occupy = threads.div_ceil(splits).min(queries);
    let to_balance = (PIECES_PER_THREAD * threads).div_ceil(splits).min(queries / MIN_PIECE_QUERIES);
    to_occupy.max(to_balance)
}

fn aligned(values: &mut Vec<f32>, len: usize) -> Shared<'_, f32> {
    values.resize(values.len().max(len + LANES), 0.0);
    let start = values.as_ptr().align_offset(size_of::<[f32; LANES]>());
    Shared::new(&mut values[start..][..len])
}

fn split_count(segment: &Segment<'_, Cpu>) -> usize {
    if segment.rows.is_empty() { 0 } else { (segment.position + segment.rows.len()).div_ceil(SPLIT_TOKENS) }
}

struct Step<'a> {
    tier: Tier,
    attention: &'a Attention<'a, Cpu>,
    segments: &'a [Segment<'a, Cpu>],
    /// The number of query heads that share a KV head.
    group: usize,
    queries: Shared<'a, f32>,
    parts: Shared<'a, f32>,
}

impl<'a> Step<'a> {
    /// The numbers of some of a KV head's queries, which `own` counts from the segment's first.
    fn query_numbers(&self, kv_head: usize, segment: &Segment<'_, Cpu>, own: &Range<usize>) -> Range<usize> {
        let first = (kv_head * self.attention.queries.rows() + segment.rows.start) * self.group;
        first + own.start..first + own.end
    }

    /// The row and the column of a query in the step's buffers.
    fn place(&self, query: usize) -> (usize, usize) {
        let rows = self.attention.queries.rows();
        let run = query / self.group;
        (run % rows, (run / rows * self.group + query % self.group) * self.attention.shape.head_size)
    }

    /// # Safety
    /// Nothing else may use these parts while the result lives.
    unsafe fn parts(&self, level: usize, queries: Range<usize>) -> &'a mut [f32] {
        let AttentionShape { heads, head_size, .. } = self.attention.shape;
        let first = level * self.attention.queries.rows() * heads + queries.start;
        // SAFETY: the caller upholds the same contract.
        unsafe { self.parts.part(first * partial_len(head_size), queries.len() * partial_len(head_size)) }
    }

    /// # Safety
    /// Nothing else may use this query meanwhile.
    unsafe fn begin(&self, query: usize, rotation: Option<&Rotation>) {
        let (row, column) = self.place(query);
        let size = self.attention.shape.head_size;
        // SAFETY: both slices belong to this query, which the caller holds exclusively.
        let (values, total) =
            unsafe { (self.queries.part(query * size, size), self.parts(0, query..query + 1)) };
        values.copy_from_slice(&self.attention.queries.row(row)[column..][..size]);
        if let Some(rotation) = rotation {
            self.tier.run(Hadamard { values, rotation, inverse: false });
        }
        Partial::new(total).clear();
    }

    /// Computes the partial results over one split for some of a KV head's queries, counted from the segment's first.
    ///
    /// # Safety
    /// Nothing else may use these queries' parts on this `level` meanwhile, nor write the queries.
    unsafe fn attend_split(
        &self,
        kv_head: usize,
        segment: &Segment<'_, Cpu>,
        own: Range<usize>,
        split: usize,
        level: usize,
    ) {
        if split >= split_count(segment) {
            return;
        }
        let &Attention { shape, layer, mask, .. } = self.attention;
        let group = self.group;
        let size = shape.head_size;
        let len = partial_len(shape.head_size);
        let first = self.query_numbers(kv_head, segment, &own).start;
        let count = own.len();
        // SAFETY: the caller guarantees that the queries are not written and that these parts are not shared.
        let (queries, parts) = unsafe {
            (self.queries.read(first * size, count * size), self.parts(level, first..first + count))
        };
        parts.chunks_exact_mut(len).for_each(|part| Partial::new(part).clear());

        let end = segment.position + segment.rows.len();
        for start in (split * SPLIT_TOKENS..end.min((split + 1) * SPLIT_TOKENS)).step_by(PAGE_TOKENS) {
            let [_, next] =
                page_versions(segment, if start + PAGE_TOKENS < end { start + PAGE_TOKENS } else { start });
            let next = next.matrix(layer, kv_head, KvSide::Keys).bytes.as_ptr();
            // Rows inside the page read its open version, and later rows read its sealed version.
            let edge =
                ((start + PAGE_TOKENS).saturating_sub(segment.position) * group).clamp(own.start, own.end);
            for (page, readers) in
                page_versions(segment, start).into_iter().zip([own.start..edge, edge..own.end])
            {
                let seen = readers
                    .map(|query| (query, visible_slots(mask, segment.position + query / group, end, start)));
                let mut seen = seen.filter(|(_, slots)| !slots.is_empty()).peekable();
                let Some(&(query, _)) = seen.peek() else { continue };
                let head =
                    [page.matrix(layer, kv_head, KvSide::Keys), page.matrix(layer, kv_head, KvSide::Values)];
                let mut first = query - own.start;
                loop {
                    let mut tile = [const { 0..0 }; TILE_QUERIES];
                    let mut count = 0;
                    for (_, slots) in seen.by_ref().take(TILE_QUERIES) {
                        (tile[count], count) = (slots, count + 1);
                    }
                    if count == 0 {
                        break;
                    }
                    let queries = &queries[first * size..][..count * size];
                    let parts = &mut parts[first * len..][..count * len];
                    self.tier.run(Attend { queries, parts, seen: &tile[..count], head, next });
                    first += count;
                }
            }
        }
    }

    /// Merges a wave's partial results into a query's total, and writes the output after the query's last split.
    ///
    /// # Safety
    /// Nothing else may use this query's parts or its output meanwhile.
    unsafe fn merge(
        &self,
        query: usize,
        wave: Range<usize>,
        rotation: Option<&Rotation>,
        out: SharedRows<'_>,
    ) {
        let (row, column) = self.place(query);
        let size = self.attention.shape.head_size;
        let end =
            split_count(&self.segments[self.segments.partition_point(|segment| segment.rows.end <= row)]);
        // SAFETY: all of these slices belong to this query, and each is taken once.
        let (part, out) =
            unsafe { (|level| self.parts(level, query..query + 1), out.part(row, column, size)) };
        let total = part(0);
        for split in wave.start..wave.end.min(end) {
            self.tier.run(Merge { total, later: part(1 + split - wave.start) });
        }
        if wave.contains(&(end - 1)) {
            let gates = self.attention.gates.map(|gates| &gates.row(row)[column..]);
            self.tier.run(Finalize { total, rotation, gates, out });
        }
    }
}

/// The two versions of the page that starts at `position`: the one its own rows read, and the one later rows read.
fn page_versions<'a>(segment: &'a Segment<'_, Cpu>, position: usize) -> [&'a Page; 2] {
    let index = position / PAGE_TOKENS;
    match index.checked_sub(segment.earlier_pages.len()).map(|index| &segment.open_pages[index]) {
        None => [segment.earlier_pages[index]; 2],
        Some(OpenPage { page, sealed }) => [page, sealed.as_ref().unwrap_or(page)],
    }
}

/// The slots of the page at `start` that are visible to a query at `position`, in a segment that ends at `end`.
fn visible_slots(
    AttentionMask { window, bidirectional }: AttentionMask,
    position: usize,
    end: usize,
    start: usize,
) -> Range<usize> {
    let slot = |position: usize| position.saturating_sub(start).min(PAGE_TOKENS);
    slot(window.map_or(0, |window| (position + 1).saturating_sub(window)))..slot(if bidirectional {
        end
    } else {
        position + 1
    })
}
