//! Storing keys and values, and attending to them.
//!
//! A workgroup takes one page of one KV head for a *bundle* of queries, and leaves a part for each. A query's parts are then
//! merged in order. Pages are taken in waves, so that the parts never need more than a fixed room.

use std::io::{self, Read, Write};

use shohin_backend::{
    Attention, AttentionShape, Entries, OpenPage, PAGE_TOKENS, Scaling, Segment, Side, Sight, Stored,
};

use crate::buffer::Buffer;
use crate::device::Id;
use crate::pool::Slot;
use crate::products::{Preparation, Rows};
use crate::queue::{Memory, Queue, TABLE, UNUSED};
use crate::weights::Rotation;
use crate::{Gpu, Kernel};

const BUNDLE_QUERIES: usize = 8;
const TILE_CHANNELS: usize = 128;
const WAVE_WORDS: usize = 8 << 20;
/// The launches are for at least so many pages, and then for a power of two, so that they seldom change.
const LEAST_PAGES: usize = 4;

/// Keys and values of [`PAGE_TOKENS`] tokens. `kernels/attention/pages.wgsl` has the layout.
pub struct Page {
    pub(crate) slot: Slot,
    pub(crate) shape: AttentionShape,
}

impl Page {
    /// As the kernel lists it.
    fn entry(&self) -> usize {
        self.slot.first | usize::from(self.shape.types.are_tiled())
    }
}

impl Stored for Page {
    fn write_to(&self, out: &mut dyn Write) -> io::Result<()> {
        self.slot.write_to(out)
    }

    fn read_from(&mut self, input: &mut dyn Read) -> io::Result<()> {
        self.slot.read_from(input)
    }
}

/// The kernels' description of the keys and then of the values.
fn forms(shape: AttentionShape) -> [usize; 8] {
    let [keys, values] = shape.panels();
    let (key_words, head_words) = (keys.bytes() / 4, (keys.bytes() + values.bytes()) / 4);
    let [tiled_keys, tiled_values] =
        [keys, values].map(|panels| usize::from(panels.scaling == Scaling::Both));
    [keys.bits, tiled_keys, 0, head_words, values.bits, tiled_values, key_words, head_words]
}

fn open_page<'a, 'b>(segment: &'a Segment<'b, Gpu>, position: usize) -> &'a OpenPage<'b, Gpu> {
    &segment.open_pages[position / PAGE_TOKENS - segment.earlier_pages.len()]
}

fn any_page<'a>(segments: &'a [Segment<'_, Gpu>]) -> Option<&'a Page> {
    segments.iter().find_map(|segment| segment.open_pages.first()).map(|open| &*open.page)
}

pub fn store(queue: &mut Queue, entries: &Entries<'_, Gpu>, segments: &[Segment<'_, Gpu>]) {
    let &Entries { shape, layer, keys, values } = entries;
    let Some(pool) = any_page(segments).map(|page| page.slot.layer(layer)) else { return };
    let (mut tokens, mut seals) = (Vec::new(), Vec::new());
    for segment in segments {
        for (row, position) in segment.rows.clone().zip(segment.position..) {
            let (OpenPage { page, sealed }, slot) = (open_page(segment, position), position % PAGE_TOKENS);
            tokens.push([row, page.slot.first, slot]);
            seals.extend(
                sealed
                    .as_ref()
                    .filter(|_| slot == PAGE_TOKENS - 1)
                    .map(|sealed| [page.slot.first, sealed.slot.first]),
            );
        }
    }
    let (halves, open) = (2 * shape.kv_heads, forms(shape.open()));
    let rotated_sides =
        usize::from(shape.types.rotates(Side::Keys)) | usize::from(shape.types.rotates(Side::Values)) << 1;
    let rest = [queue.tabulate(tokens.concat()), shape.head_size, keys.stride() / 4, rotated_sides];
    queue.launch(
        Kernel::Store,
        [halves, tokens.len(), 1],
        &[TABLE, keys.id(), values.id(), pool],
        &[&open[..], &rest].concat(),
    );
    if !seals.is_empty() {
        let params = [&open[..], &forms(shape), &[queue.tabulate(seals.concat()), shape.head_size]].concat();
        queue.launch(
            Kernel::Seal,
            [halves, shape.head_size.div_ceil(TILE_CHANNELS), seals.len()],
            &[TABLE, pool],
            &params,
        );
    }
}

/// What `attend.wgsl` finds in the table.
#[derive(Default)]
struct Plan {
    bundles: Vec<[usize; 5]>,
    sights: Vec<[usize; 2]>,
    lists: Vec<usize>,
}

impl Plan {
    /// `sharers` is the number of query heads to a KV head.
    fn new(segments: &[Segment<'_, Gpu>], Sight { window, ahead }: Sight, sharers: usize) -> Self {
        let mut plan = Self::default();
        for segment in segments.iter().filter(|segment| !segment.rows.is_empty()) {
            assert_eq!(segment.rows.start, plan.sights.len());
            let (list, end) = (plan.lists.len(), segment.position + segment.rows.len());
            plan.lists.extend(segment.earlier_pages.iter().map(|page| page.entry()));
            plan.lists.extend(
                segment.open_pages.iter().map(|open| open.sealed.as_ref().unwrap_or(&open.page).entry()),
            );
            let sight = |position: usize| {
                [
                    window.map_or(0, |window| (position + 1).saturating_sub(window)),
                    if ahead { end } else { position + 1 },
                ]
            };
            plan.sights.extend((segment.position..end).map(sight));

            // A bundle keeps within a page, since its own page is the one that it reads in the open form.
            for number in segment.position / PAGE_TOKENS..end.div_ceil(PAGE_TOKENS) {
                let query_at = |position: usize| {
                    (segment.rows.start + position.clamp(segment.position, end) - segment.position) * sharers
                };
                let (queries, own) = (
                    query_at(number * PAGE_TOKENS)..query_at((number + 1) * PAGE_TOKENS),
                    open_page(segment, number * PAGE_TOKENS),
                );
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
    /// For the queries of each shape whose keys are rotated.
    pub rotations: Vec<Rotation>,
    queries: Option<Memory>,
    parts: Option<Memory>,
    wholes: Option<Memory>,
}

impl Attender {
    pub fn attend(
        &mut self,
        queue: &mut Queue,
        attention: &Attention<'_, Gpu>,
        segments: &[Segment<'_, Gpu>],
        out: &mut Buffer,
    ) {
        let &Attention { shape, layer, queries, gates, sight } = attention;
        let (AttentionShape { heads, kv_heads, head_size, types, .. }, rows) = (shape, queries.rows);
        let (plan, out) = (Plan::new(segments, sight, heads / kv_heads), out.output(rows));
        assert_eq!(plan.sights.len(), rows);
        let Some(pool) = any_page(segments).map(|page| page.slot.layer(layer)) else { return };
        let queries =
            if types.rotates(Side::Keys) { self.rotate(queue, queries, head_size) } else { queries.id() };

        let pages = plan.sights.iter().map(|[_, end]| end.div_ceil(PAGE_TOKENS)).max().unwrap_or(0);
        let page_words = rows * heads * (head_size + 4);
        let wave = pages.next_power_of_two().max(LEAST_PAGES).min((WAVE_WORDS / page_words).max(1));
        let parts = queue.scratch(&mut self.parts, wave * page_words);
        let wholes = if pages > wave {
            queue.scratch(&mut self.wholes, 2 * rows * heads * head_size)
        } else {
            UNUSED[1]
        };
        let [bundles, sights, lists] =
            [plan.bundles.concat(), plan.sights.concat(), plan.lists].map(|words| queue.tabulate(words));
        for first_page in (0..pages).step_by(wave) {
            let rest = [bundles, sights, lists, head_size, heads, heads / kv_heads, first_page, wave];
            let params = [forms(shape.open()), forms(shape), rest];
            queue.launch(
                Kernel::Attend,
                [wave, plan.bundles.len(), kv_heads],
                &[TABLE, queries, pool, parts],
                params.as_flattened(),
            );
            let [is_last, is_rotated, is_gated] =
                [first_page + wave >= pages, types.rotates(Side::Values), gates.is_some()].map(usize::from);
            queue.launch(
                Kernel::Merge,
                [heads, rows, 1],
                &[TABLE, parts, gates.map_or(UNUSED[0], Buffer::id), wholes, out],
                &[sights, head_size, heads, first_page, wave, is_last, is_rotated, is_gated],
            );
        }
    }

    /// Into the basis of the keys.
    fn rotate(&mut self, queue: &mut Queue, queries: &Buffer, head_size: usize) -> Id {
        let rotation = self
            .rotations
            .iter()
            .find(|rotation| (rotation.block, rotation.factors.width) == (head_size, queries.width));
        assert!(rotation.is_some(), "attention was prepared");
        let out = queue.scratch(&mut self.queries, queries.rows * queries.width);
        Preparation { rotation, ..Preparation::default() }.launch(queue, Rows::from(queries), out);
        out
    }
}
