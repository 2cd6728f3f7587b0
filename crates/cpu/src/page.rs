//! KV pages, and writing to them.

use std::io::{self, Read, Write};
use std::ops::Range;

use shohin_backend::{
    AttentionShape, Entries, KvTypes, OpenPage, PAGE_TOKENS, Panels, Result, Segment, Side, Stored,
};

use crate::Cpu;
use crate::isa::Tier;
use crate::kernels::encode::Encode;
use crate::kernels::hadamard::Rotation;
use crate::kernels::kvarn::Seal;
use crate::kernels::panel_dots::Half;
use crate::memory::Block;
use crate::pool::Pool;

/// Keys and values of [`PAGE_TOKENS`] tokens: layer by layer and head by head, the [panels](crate::panel) of its
/// keys and then those of its values.
pub struct Page {
    bytes: Block,
    shape: AttentionShape,
    /// By [`Side`].
    panels: [Panels; 2],
    sizes: [usize; 2],
}

impl Page {
    pub(crate) fn new(shape: AttentionShape) -> Result<Self> {
        let panels = shape.panels();
        Ok(Self {
            bytes: Block::huge(shape.page_bytes())?,
            shape,
            panels,
            sizes: panels.map(|panels| panels.bytes()),
        })
    }

    pub(crate) fn copy(&self) -> Result<Self> {
        let mut copy = Self::new(self.shape)?;
        copy.bytes.as_mut_slice::<u8>().copy_from_slice(self.bytes.as_slice());
        Ok(copy)
    }

    /// One side of one head.
    #[inline]
    pub(crate) fn half(&self, layer: usize, kv_head: usize, side: Side) -> Half<'_> {
        Half {
            panels: &self.panels[side as usize],
            bytes: &self.bytes.as_slice()[self.range(layer, kv_head, side)],
        }
    }

    /// # Safety
    /// Nothing else may use this side of this head while the result lives.
    #[expect(clippy::mut_from_ref, reason = "threads write different heads")]
    unsafe fn half_mut(&self, layer: usize, kv_head: usize, side: Side) -> (Panels, &mut [u8]) {
        // SAFETY: the caller's promise is the one required.
        (self.panels[side as usize], unsafe { self.bytes.part_mut(self.range(layer, kv_head, side)) })
    }

    fn range(&self, layer: usize, kv_head: usize, side: Side) -> Range<usize> {
        let [keys, values] = self.sizes;
        let start = (layer * self.shape.kv_heads + kv_head) * (keys + values);
        match side {
            Side::Keys => start..start + keys,
            Side::Values => start + keys..start + keys + values,
        }
    }
}

impl Stored for Page {
    fn write_to(&self, out: &mut dyn Write) -> io::Result<()> {
        out.write_all(self.bytes.as_slice())
    }

    fn read_from(&mut self, input: &mut dyn Read) -> io::Result<()> {
        input.read_exact(self.bytes.as_mut_slice())
    }
}

/// By [`Side`]: what a head is rotated by, if it is.
pub type Rotations<'a> = [Option<&'a Rotation>; 2];

/// One for each size of head that can be quantised.
pub struct HeadRotations([Rotation; KvTypes::HEAD_SIZES.len()]);

impl HeadRotations {
    pub fn new() -> Self {
        Self(KvTypes::HEAD_SIZES.map(Rotation::unsigned))
    }

    pub fn of(&self, shape: AttentionShape) -> Rotations<'_> {
        let index = KvTypes::HEAD_SIZES.iter().position(|&size| size == shape.head_size);
        let rotation = || &self.0[index.expect("the head can be quantised")];
        [Side::Keys, Side::Values].map(|side| shape.types.rotates(side).then(rotation))
    }
}

pub fn store(
    tier: Tier,
    pool: &mut Pool,
    rotations: Rotations<'_>,
    entries: &Entries<'_, Cpu>,
    segments: &mut [Segment<'_, Cpu>],
) {
    let (Entries { shape, layer, keys, values }, segments) = (entries, &*segments);
    pool.split(2 * shape.kv_heads, 1, |halves| {
        for (kv_head, (side, rows)) in
            halves.map(|half| (half / 2, [(Side::Keys, keys), (Side::Values, values)][half % 2]))
        {
            for segment in segments {
                for (row, position) in segment.rows.clone().zip(segment.position..) {
                    let OpenPage { page, sealed } =
                        &segment.open_pages[position / PAGE_TOKENS - segment.earlier_pages.len()];
                    // SAFETY: we hold the open pages exclusively, and the pool gives each half to one thread.
                    let (panels, bytes) = unsafe { page.half_mut(*layer, kv_head, side) };
                    let head = &rows.row(row)[kv_head * shape.head_size..][..shape.head_size];
                    let slot = position % PAGE_TOKENS;
                    tier.run(Encode { head, rotation: rotations[side as usize], slot, panels, bytes });

                    if let Some(sealed) = sealed.as_ref().filter(|_| slot == PAGE_TOKENS - 1) {
                        // SAFETY: as above.
                        match unsafe { sealed.half_mut(*layer, kv_head, side) } {
                            (same, out) if same == panels => out.copy_from_slice(bytes),
                            (tiles, out) => {
                                tier.run(Seal { exact: Half { panels: &panels, bytes }, tiles, out })
                            }
                        }
                    }
                }
            }
        }
    });
}
