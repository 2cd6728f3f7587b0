//! Storing keys and values, and attending to them.
//!
//! A workgroup takes one page of one KV head for a *bundle* of up to 8 queries, and writes a partial result for each. A
//! query's partial results are then merged in order. Pages run in *waves*, which bounds the memory for them.

use std::io::{self, Read, Write};

use shohin_backend::{
    Attention, AttentionMask, AttentionShape, Backend, KvEntries, KvSide, OpenPage, PAGE_TOKENS, Persistent,
    Scaling, Segment,
};

use crate::Kernel;
use crate::buffer::Buffer;
use crate::device::Id;
use crate::pool::Slot;
use crate::products::{Preparation, Rows};
use crate::queue::{Queue, Scratch, TABLE, UNUSED};
use crate::weights::Rotation;

const BUNDLE_QUERIES: usize = 8;
const TILE_CHANNELS: usize = 128;
const WAVE_WORDS: usize = 8 << 20;
/// Launches cover a power of two of pages, and at least this many, so that successive steps can be replayed.
const MIN_PAGES: usize = 4;

/// Keys and values of [`PAGE_TOKENS`] tokens. `kernels/attention/pages.wgsl` has the layout.
pub struct Page {
    pub(crate) slot: Slot,
    pub(crate) shape: AttentionShape,
}

impl Page {
    /// The page's entry in a page list: its offset, with the lowest bit set if it is sealed.
    fn entry(&self) -> usize {
        self.slot.first() | usize::from(self.shape.types.are_tiled())
    }
}

impl Persistent for Page {
    fn write_to(&self, out: &mut dyn Write) -> io::Result<()> {
        self.slot.write_to(out)
    }

    fn read_from(&mut self, input: &mut dyn Read) -> io::Result<()> {
        self.slot.read_from(input)
    }
}

/// The kernels' `form` parameter for the keys, and then for the values. See `kernels/attention/pages.wgsl`.
fn side_formats(shape: AttentionShape) -> [usize; 8] {
    let [keys, values] = shape.panels();
    let (key_words, head_words) = (keys.bytes() / 4, (keys.bytes() + values.bytes()) / 4);
    let [tiled_keys, tiled_values] =
        [keys, values].map(|panels| usize::from(panels.scaling == Scaling::Both));
    [keys.bits, tiled_keys, 0, head_words, values.bits, tiled_values, key_words, head_words]
}

fn open_page<'a, 'b, B: Backend>(segment: &'a Segment<'b, B>, position: usize) -> &'a OpenPage<'b, B> {
    &segment.open_pages[position / PAGE_TOKENS - segment.earlier_pages.len()]
}

fn first_open_page<'a, B: Backend<Page = Page>>(segments: &'a [Segment<'_, B>]) -> Option<&'a Page> {
    segments.iter().find_map(|segment| segment.open_pages.first()).map(|open| &*open.page)
}

pub fn store<B: Backend<Buffer = Buffer, Page = Page>>(
    queue: &mut Queue,
    entries: &KvEntries<'_, B>,
    segments: &[Segment<'_, B>],
) {
    let &KvEntries { shape, layer, keys, values } = entries;
    let Some(pool) = first_open_page(segments).map(|page| page.slot.layer(layer)) else { return };
    let (mut tokens, mut seals) = (Vec::new(), Vec::new());
    for segment in segments {
        for (row, position) in segment.rows.clone().zip(segment.position..) {
            let OpenPage { page, sealed } = open_page(segment, position);
            let slot = position % PAGE_TOKENS;
            tokens.push([row, page.slot.first(), slot]);
            if slot == PAGE_TOKENS - 1
                && let Some(sealed) = sealed
            {
                seals.push([page.slot.first(), sealed.slot.first()]);
            }
        }
    }
    let halves = 2 * shape.kv_heads;
    let open = side_formats(shape.open());
    let rotated_sides = usize::from(shape.types.rotates(KvSide::Keys))
        | usize::from(shape.types.rotates(KvSide::Values)) << 1;
    let rest = [queue.push_table(tokens.concat()), shape.head_size, keys.stride() / 4, rotated_sides];
    queue.launch(
        Kernel::Store,
        [halves, tokens.len(), 1],
        &[TABLE, keys.id(), values.id(), pool],
        &[&open[..], &rest].concat(),
    );
    if !seals.is_empty() {
        let params =
            [&open[..], &side_formats(shape), &[queue.push_table(seals.concat()), shape.head_size]].concat();
        queue.launch(
            Kernel::Seal,
            [halves, shape.head_size.div_ceil(TILE_CHANNELS), seals.len()],
            &[TABLE, pool],
            &params,
        );
    }
}

/// The step's table entries for `attend.wgsl`: query bundles, each row's visible keys, and page lists.
#[derive(Default)]
struct Plan {
    bundles: Vec<[usize; 5]>,
    key_ranges: Vec<[usize; 2]>,
    lists: Vec<usize>,
}

impl Plan {
    fn new<B: Backend<Page = Page>>(
        segments: &[Segment<'_, B>],
        AttentionMask { window, bidirectional }: AttentionMask,
        heads_per_kv_head: usize,
    ) -> Self {
        let mut plan = Self::default();
        for segment in segments.iter().filter(|segment| !segment.rows.is_empty()) {
            assert_eq!(segment.rows.start, plan.key_ranges.len());
            let list = plan.lists.len();
            let end = segment.position + segment.rows.len();
            plan.lists.extend(segment.earlier_pages.iter().map(|page| page.entry()));
            plan.lists.extend(
                segment.open_pages.iter().map(|open| open.sealed.as_ref().unwrap_or(&open.page).entry()),
            );
            let mask = |position: usize| {
                [
                    window.map_or(0, |window| (position + 1).saturating_sub(window)),
                    if bidirectional { end } else { position + 1 },
                ]
            };
            plan.key_ranges.extend((segment.position..end).map(mask));

            // A bundle stays within one page, since it reads only its own page in the open version.
            for number in segment.position / PAGE_TOKENS..end.div_ceil(PAGE_TOKENS) {
                let query_at = |position: usize| {
                    (segment.rows.start + position.clamp(segment.position, end) - segment.position)
                        * heads_per_kv_head
                };
                let queries = query_at(number * PAGE_TOKENS)..query_at((number + 1) * PAGE_TOKENS);
                let own = open_page(segment, number * PAGE_TOKENS);
                let bundle = |first: usize| {
                    [first, BUNDLE_QUERIES.min(queries.end - first), list, number, own.page.entry()]
                };
                plan.bundles.extend(queries.clone().step_by(BUNDLE_QUERIES).map(bundle));
            }
        }
        plan
    }
}

#[derive(Default)]
pub struct Attender {
    /// The query rotation for each attention shape whose keys are stored rotated.
    pub rotations: Vec<Rotation>,
}

impl Attender {
    pub fn attend<B: Backend<Buffer = Buffer, Page = Page>>(
        &self,
        queue: &mut Queue,
        attention: &Attention<'_, B>,
        segments: &[Segment<'_, B>],
        out: &mut Buffer,
    ) {
        let &Attention { shape, layer, queries, gates, mask } = attention;
        let AttentionShape { heads, kv_heads, head_size, types, .. } = shape;
        let rows = queries.rows;
        let plan = Plan::new(segments, mask, heads / kv_heads);
        let out = out.output(rows);
        assert_eq!(plan.key_ranges.len(), rows);
        let Some(pool) = first_open_page(segments).map(|page| page.slot.layer(layer)) else { return };
        let queries =
            if types.rotates(KvSide::Keys) { self.rotate(queue, queries, head_size) } else { queries.id() };

        let pages = plan.key_ranges.iter().map(|[_, end]| end.div_ceil(PAGE_TOKENS)).max().unwrap_or(0);
        let page_words = rows * heads * (head_size + 4);
        let wave = pages.next_power_of_two().max(MIN_PAGES).min((WAVE_WORDS / page_words).max(1));
        // These have their full sizes whatever the context, so that a long one needs no more memory than was planned.
        let parts = queue.scratch(Scratch::Parts, WAVE_WORDS.min(queue.max_words).max(wave * page_words));
        let wholes = queue.scratch(Scratch::Wholes, 2 * rows * heads * head_size);
        let [bundles, key_ranges, lists] = [plan.bundles.concat(), plan.key_ranges.concat(), plan.lists]
            .map(|words| queue.push_table(words));
        for first_page in (0..pages).step_by(wave) {
            let rest = [bundles, key_ranges, lists, head_size, heads, heads / kv_heads, first_page, wave];
            let params = [side_formats(shape.open()), side_formats(shape), rest];
            queue.launch(
                Kernel::Attend,
                [wave, plan.bundles.len(), kv_heads],
                &[TABLE, queries, pool, parts],
                params.as_flattened(),
            );
            let [is_last, is_rotated, is_gated] =
                [first_page + wave >= pages, types.rotates(KvSide::Values), gates.is_some()].map(usize::from);
            queue.launch(
                Kernel::Merge,
                [heads, rows, 1],
                &[TABLE, parts, gates.map_or(UNUSED[0], Buffer::id), wholes, out],
                &[key_ranges, head_size, heads, first_page, wave, is_last, is_rotated, is_gated],
            );
        }
    }

    /// Rotates the queries into the basis in which the keys are stored.
    fn rotate(&self, queue: &mut Queue, queries: &Buffer, head_size: usize) -> Id {
        let rotation = self
            .rotations
            .iter()
            .find(|rotation| (rotation.block, rotation.factors.width) == (head_size, queries.width));
        assert!(rotation.is_some(), "attention was prepared");
        let out = queue.scratch(Scratch::Rows, queries.rows * queries.width);
        Preparation { rotation, ..Preparation::default() }.launch(queue, Rows::from(queries), out);
        out
    }
}
