//! Sharing attention out among the threads.
//!
//! A sequence is cut, at fixed positions, into *stretches* of a few pages. A thread takes one stretch of one KV
//! head, reads it once for all the queries of that head, and leaves a [part](part_len) for each. A query's parts are
//! then merged in order. Stretches are taken in waves, so that the parts never need more than a fixed room.

use std::iter::repeat_n;
use std::ops::Range;

use shohin_backend::{Attention, AttentionShape, OpenPage, PAGE_TOKENS, Segment, Side, Sight};

use crate::Cpu;
use crate::buffer::{Buffer, SharedRows};
use crate::isa::Tier;
use crate::kernels::attend::{Attend, TILE_QUERIES};
use crate::kernels::hadamard::{Hadamard, Rotation};
use crate::kernels::merge::{Conclude, Merge, Part, part_len};
use crate::memory::Shared;
use crate::page::{Page, Rotations};
use crate::pool::Pool;
use crate::simd::LANES;

/// This is part of the arithmetic: it sets the order of the sums.
const STRETCH_TOKENS: usize = 4 * PAGE_TOKENS;
/// The parts of a wave, for each thread. A wave has one stretch in any case.
const WAVE_BYTES: usize = 2 << 20;
/// Fewer queries, or parts to merge, are quicker to do than to share.
const LEAST_CLAIM: usize = 64;
const LEAST_SHARE_ROWS: usize = 16;

/// Queries are numbered by KV head, then by row, and then through the heads that share the KV head.
#[derive(Default)]
pub struct Scratch {
    queries: Vec<f32>,
    /// Every query's whole so far, and then its part from each stretch of a wave.
    parts: Vec<f32>,
}

impl Scratch {
    pub fn attend(
        &mut self,
        tier: Tier,
        pool: &mut Pool,
        [of_keys, of_values]: Rotations<'_>,
        attention: &Attention<'_, Cpu>,
        segments: &[Segment<'_, Cpu>],
        out: &mut Buffer,
    ) {
        let (AttentionShape { heads, kv_heads, head_size, .. }, rows) =
            (attention.shape, attention.queries.rows());
        let covered =
            segments.iter().try_fold(0, |row, next| (next.rows.start == row).then_some(next.rows.end));
        assert!(covered == Some(rows) && out.width() == attention.queries.width());

        let (count, out) = (rows * heads, out.share(rows));
        let all_stretches = segments.iter().map(stretches).max().unwrap_or(0);
        let stretch_len = count * part_len(head_size);
        let wave_len =
            (pool.threads() * WAVE_BYTES / (size_of::<f32>() * stretch_len).max(1)).min(all_stretches).max(1);
        let step = Step {
            tier,
            attention,
            segments,
            group: heads / kv_heads,
            queries: aligned(&mut self.queries, count * head_size),
            parts: aligned(&mut self.parts, (1 + wave_len) * stretch_len),
        };

        pool.split(count, LEAST_CLAIM, |queries| {
            // SAFETY: the pool gives each query to one thread.
            queries.for_each(|query| unsafe { step.begin(query, of_keys) })
        });
        for first in (0..all_stretches).step_by(wave_len) {
            let wave = first..all_stretches.min(first + wave_len);
            // A short prompt has too few stretches for many threads, so they share its rows.
            let readings = kv_heads * segments.len() * wave.len();
            let shares = pool.threads().div_ceil(readings).min(rows.div_ceil(LEAST_SHARE_ROWS));
            pool.split(readings * shares, 1, |units| {
                for (unit, share) in units.map(|unit| (unit / shares, unit % shares)) {
                    let (run, offset) = (unit / wave.len(), unit % wave.len());
                    let (kv_head, segment) = (run / segments.len(), &segments[run % segments.len()]);
                    let own_rows =
                        segment.rows.len() * share / shares..segment.rows.len() * (share + 1) / shares;
                    // SAFETY: the pool gives each unit to one thread, and no two have a part in common.
                    unsafe { step.read_stretch(kv_head, segment, own_rows, first + offset, 1 + offset) };
                }
            });
            pool.split(count, LEAST_CLAIM.div_ceil(wave.len()), |queries| {
                // SAFETY: the pool gives each query to one thread.
                queries.for_each(|query| unsafe { step.merge(query, wave.clone(), of_values, out) });
            });
        }
    }
}

fn aligned(values: &mut Vec<f32>, len: usize) -> Shared<'_, f32> {
    values.resize(values.len().max(len + LANES), 0.0);
    let start = values.as_ptr().align_offset(size_of::<[f32; LANES]>());
    Shared::new(&mut values[start..][..len])
}

fn stretches(segment: &Segment<'_, Cpu>) -> usize {
    if segment.rows.is_empty() { 0 } else { (segment.position + segment.rows.len()).div_ceil(STRETCH_TOKENS) }
}

struct Step<'a> {
    tier: Tier,
    attention: &'a Attention<'a, Cpu>,
    segments: &'a [Segment<'a, Cpu>],
    /// The heads that share a KV head.
    group: usize,
    queries: Shared<'a, f32>,
    parts: Shared<'a, f32>,
}

impl<'a> Step<'a> {
    /// The row and the column of a query in the step's buffers.
    fn place(&self, query: usize) -> (usize, usize) {
        let (rows, run) = (self.attention.queries.rows(), query / self.group);
        (run % rows, (run / rows * self.group + query % self.group) * self.attention.shape.head_size)
    }

    /// # Safety
    /// Nothing else may use these parts while the result lives.
    unsafe fn parts(&self, level: usize, queries: Range<usize>) -> &'a mut [f32] {
        let AttentionShape { heads, head_size, .. } = self.attention.shape;
        let first = level * self.attention.queries.rows() * heads + queries.start;
        // SAFETY: the caller's promise is the one required.
        unsafe { self.parts.part(first * part_len(head_size), queries.len() * part_len(head_size)) }
    }

    /// # Safety
    /// Nothing else may use this query meanwhile.
    unsafe fn begin(&self, query: usize, rotation: Option<&Rotation>) {
        let ((row, column), size) = (self.place(query), self.attention.shape.head_size);
        // SAFETY: both are the query's own.
        let (values, whole) =
            unsafe { (self.queries.part(query * size, size), self.parts(0, query..query + 1)) };
        values.copy_from_slice(&self.attention.queries.row(row)[column..][..size]);
        if let Some(rotation) = rotation {
            self.tier.run(Hadamard { values, rotation, inverse: false });
        }
        Part::new(whole).clear();
    }

    /// For some `rows` of a segment, counted from its first.
    ///
    /// # Safety
    /// Nothing else may use this head's and these rows' parts on this `level` meanwhile, nor write any query.
    unsafe fn read_stretch(
        &self,
        kv_head: usize,
        segment: &Segment<'_, Cpu>,
        rows: Range<usize>,
        stretch: usize,
        level: usize,
    ) {
        if stretch >= stretches(segment) {
            return;
        }
        let (&Attention { shape, layer, sight, .. }, group) = (self.attention, self.group);
        let (size, len) = (shape.head_size, part_len(shape.head_size));
        let first = (kv_head * self.attention.queries.rows() + segment.rows.start + rows.start) * group;
        let (count, own) = (rows.len() * group, segment.position + rows.start..segment.position + rows.end);
        // SAFETY: the caller vouches for both.
        let (queries, parts) = unsafe {
            (self.queries.read(first * size, count * size), self.parts(level, first..first + count))
        };
        parts.chunks_exact_mut(len).for_each(|part| Part::new(part).clear());

        let end = segment.position + segment.rows.len();
        for start in (stretch * STRETCH_TOKENS..end.min((stretch + 1) * STRETCH_TOKENS)).step_by(PAGE_TOKENS)
        {
            let [_, next] =
                forms(segment, if start + PAGE_TOKENS < end { start + PAGE_TOKENS } else { start });
            let next = next.half(layer, kv_head, Side::Keys).bytes.as_ptr();
            // The rows that fall in the page read its first form, and the later ones its second.
            let edge = (start + PAGE_TOKENS).clamp(own.start, own.end);
            for (page, positions) in forms(segment, start).into_iter().zip([own.start..edge, edge..own.end]) {
                let seen = positions.map(|position| (position, slots_seen(sight, position, end, start)));
                let mut seen = seen.filter(|(_, slots)| !slots.is_empty()).peekable();
                let Some(&(position, _)) = seen.peek() else { continue };
                let head = [page.half(layer, kv_head, Side::Keys), page.half(layer, kv_head, Side::Values)];
                let (mut first, mut seen) =
                    ((position - own.start) * group, seen.flat_map(|(_, slots)| repeat_n(slots, group)));
                loop {
                    let (mut tile, mut count) = ([const { 0..0 }; TILE_QUERIES], 0);
                    for slots in seen.by_ref().take(TILE_QUERIES) {
                        (tile[count], count) = (slots, count + 1);
                    }
                    if count == 0 {
                        break;
                    }
                    let (queries, parts) =
                        (&queries[first * size..][..count * size], &mut parts[first * len..][..count * len]);
                    self.tier.run(Attend { queries, parts, seen: &tile[..count], head, next });
                    first += count;
                }
            }
        }
    }

    /// Adds a wave's parts to a query's whole, and writes its output if they were its last.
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
        let ((row, column), size) = (self.place(query), self.attention.shape.head_size);
        let end = stretches(&self.segments[self.segments.partition_point(|segment| segment.rows.end <= row)]);
        // SAFETY: all of these are the query's own, and each is taken once.
        let (part, out) =
            unsafe { (|level| self.parts(level, query..query + 1), out.part(row, column, size)) };
        let whole = part(0);
        for stretch in wave.start..wave.end.min(end) {
            self.tier.run(Merge { whole, later: part(1 + stretch - wave.start) });
        }
        if wave.contains(&(end - 1)) {
            let gates = self.attention.gates.map(|gates| &gates.row(row)[column..]);
            self.tier.run(Conclude { whole, rotation, gates, out });
        }
    }
}

/// The page that starts at `position`: as it is read from within, and as it is read from later pages.
fn forms<'a>(segment: &'a Segment<'_, Cpu>, position: usize) -> [&'a Page; 2] {
    let index = position / PAGE_TOKENS;
    match index.checked_sub(segment.earlier_pages.len()).map(|index| &segment.open_pages[index]) {
        None => [segment.earlier_pages[index]; 2],
        Some(OpenPage { page, sealed }) => [page, sealed.as_ref().unwrap_or(page)],
    }
}

/// What a query at `position`, in a segment that ends at `end`, sees of the page that starts at `start`.
fn slots_seen(Sight { window, ahead }: Sight, position: usize, end: usize, start: usize) -> Range<usize> {
    let slot = |position: usize| position.saturating_sub(start).min(PAGE_TOKENS);
    slot(window.map_or(0, |window| (position + 1).saturating_sub(window)))..slot(if ahead {
        end
    } else {
        position + 1
    })
}
