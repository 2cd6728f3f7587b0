//! KV pages, and sharing attention out among the threads.

use std::ops::Range;

use shohin_backend::{Attention, AttentionShape, Entries, PAGE_TOKENS, Result, Segment, Sight};

use crate::Cpu;
use crate::buffer::{Buffer, SharedRows};
use crate::isa::Tier;
use crate::kernels::attend::{Attend, Conclude, Query, Store, head_len};
use crate::memory::Block;
use crate::pool::Pool;
use crate::simd::LANES;

/// Queries that take turns at a page while it is in the cache.
const BLOCK_QUERIES: usize = 32;

/// Keys and values of [`PAGE_TOKENS`] tokens, layer by layer and head by head.
pub struct Page(Block);

impl Page {
    pub(crate) fn new(shape: AttentionShape) -> Result<Self> {
        Block::new(shape.page_bytes()).map(Self)
    }

    /// The rest of the copy stays untouched, and so takes no memory.
    pub(crate) fn copy(&self, shape: AttentionShape, tokens: usize) -> Result<Self> {
        let mut copy = Self::new(shape)?;
        let (half, used) = (head_len(shape.head_size) / 2, tokens.next_multiple_of(LANES) * shape.head_size);
        for (to, from) in copy.0.as_mut_slice::<u16>().chunks_mut(half).zip(self.0.as_slice().chunks(half)) {
            to[..used].copy_from_slice(&from[..used]);
        }
        Ok(copy)
    }
}

/// Where a head's part of a page lies.
fn head_range(shape: AttentionShape, layer: usize, kv_head: usize) -> Range<usize> {
    let len = head_len(shape.head_size);
    let start = (layer * shape.kv_heads + kv_head) * len;
    start..start + len
}

pub fn store(tier: Tier, pool: &mut Pool, entries: &Entries<'_, Cpu>, segments: &mut [Segment<'_, Cpu>]) {
    let Entries { shape, layer, keys, values } = *entries;
    let (head_size, segments) = (shape.head_size, &*segments);
    pool.split(shape.kv_heads, 1, |kv_heads| {
        for kv_head in kv_heads {
            for segment in segments {
                for (row, position) in segment.rows.clone().zip(segment.position..) {
                    let page = &segment.open_pages[position / PAGE_TOKENS - segment.earlier_pages.len()];
                    // SAFETY: we hold the open pages exclusively, and the pool gives each head to one thread.
                    let head = unsafe { page.0.part_mut(head_range(shape, layer, kv_head)) };
                    let [key, value] =
                        [keys, values].map(|all| &all.row(row)[kv_head * head_size..][..head_size]);
                    tier.run(Store { key, value, slot: position % PAGE_TOKENS, head });
                }
            }
        }
    });
}

pub fn attend(
    tier: Tier,
    pool: &mut Pool,
    attention: &Attention<'_, Cpu>,
    segments: &[Segment<'_, Cpu>],
    out: &mut Buffer,
) {
    let AttentionShape { heads, kv_heads, .. } = attention.shape;
    let covered = segments.iter().try_fold(0, |row, next| (next.rows.start == row).then_some(next.rows.end));
    assert!(covered == Some(attention.queries.rows()) && out.width() == attention.queries.width());

    // A segment's queries for one KV head are numbered row by row.
    let blocks = segments.iter().flat_map(|segment| {
        let queries = segment.rows.len() * (heads / kv_heads);
        (0..queries)
            .step_by(BLOCK_QUERIES)
            .map(move |first| (segment, first..queries.min(first + BLOCK_QUERIES)))
    });
    let blocks_per_head = blocks.clone().count();
    let out = out.share(attention.queries.rows());
    pool.split(kv_heads * blocks_per_head, 1, |units| {
        for (unit, (segment, queries)) in
            units.clone().zip(blocks.clone().cycle().skip(units.start % blocks_per_head.max(1)))
        {
            let block = QueryBlock { attention, segment, kv_head: unit / blocks_per_head, queries };
            // SAFETY: the pool gives each block to one thread, and no two blocks have a query in common.
            unsafe { block.attend(tier, out) };
        }
    });
}

struct QueryBlock<'a> {
    attention: &'a Attention<'a, Cpu>,
    segment: &'a Segment<'a, Cpu>,
    kv_head: usize,
    queries: Range<usize>,
}

impl QueryBlock<'_> {
    /// # Safety
    /// Nothing else may use these queries' parts of `out` meanwhile.
    unsafe fn attend(self, tier: Tier, out: SharedRows<'_>) {
        let Self { attention, segment, kv_head, queries: numbers } = self;
        let AttentionShape { heads, kv_heads, head_size, .. } = attention.shape;
        let group = heads / kv_heads;

        let place = |number: usize| {
            (segment.rows.start + number / group, (kv_head * group + number % group) * head_size)
        };
        let keys_seen = |number: usize| {
            let (Sight { window, ahead }, end) = (attention.sight, segment.position + number / group + 1);
            let start = window.map_or(0, |window| end.saturating_sub(window));
            start..if ahead { segment.position + segment.rows.len() } else { end }
        };

        let mut queries: [Query<'_>; BLOCK_QUERIES] = Default::default();
        let queries = &mut queries[..numbers.len()];
        for (query, number) in queries.iter_mut().zip(numbers.clone()) {
            let (row, column) = place(number);
            let vector = &attention.queries.row(row)[column..][..head_size];
            // SAFETY: this is the query's own part.
            *query = Query::new(vector, keys_seen(number), unsafe { out.part(row, column, head_size) });
        }
        let first_page = keys_seen(numbers.start).start / PAGE_TOKENS * PAGE_TOKENS;
        for page_start in (first_page..keys_seen(numbers.end - 1).end).step_by(PAGE_TOKENS) {
            let head = &segment.page_at(page_start).0.as_slice()
                [head_range(attention.shape, attention.layer, kv_head)];
            tier.run(Attend { queries, head, page_start });
        }
        for (query, (row, column)) in queries.iter_mut().zip(numbers.map(place)) {
            tier.run(Conclude { query, gates: attention.gates.map(|gates| &gates.row(row)[column..]) });
        }
    }
}
