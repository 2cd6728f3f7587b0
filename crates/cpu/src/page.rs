//! KV pages, and writing to them.

use std::io::{self, Read, Write};
use std::ops::Range;

use shohin_backend::{
    AttentionShape, KvEntries, KvSide, KvTypes, OpenPage, PAGE_TOKENS, Panels, Persistent, Result, Segment,
};

use crate::Cpu;
use crate::isa::Tier;
use crate::kernels::encode::Encode;
use crate::kernels::hadamard::Rotation;
use crate::kernels::kvarn::Seal;
use crate::kernels::panel_dots::KvMatrix;
use crate::memory::Block;
use crate::pool::Pool;

/// Keys and values of [`PAGE_TOKENS`] tokens: layer by layer and head by head, the [panels](crate::panel) of its
/// keys and then those of its values.
pub struct Page {
    bytes: Block,
    shape: AttentionShape,
    /// Indexed by [`KvSide`], as is `sizes`.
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

    /// The keys or the values of one head.
    #[inline]
    pub(crate) fn matrix(&self, layer: usize, kv_head: usize, side: KvSide) -> KvMatrix<'_> {
        KvMatrix {
            panels: &self.panels[side as usize],
            bytes: &self.bytes.as_slice()[self.range(layer, kv_head, side)],
        }
    }

    /// # Safety
    /// Nothing else may use this side of this head while the result lives.
    #[expect(clippy::mut_from_ref, reason = "threads write different heads")]
    unsafe fn matrix_mut(&self, layer: usize, kv_head: usize, side: KvSide) -> (Panels, &mut [u8]) {
        // SAFETY: the caller upholds the same contract.
        (self.panels[side as usize], unsafe { self.bytes.part_mut(self.range(layer, kv_head, side)) })
    }

    fn range(&self, layer: usize, kv_head: usize, side: KvSide) -> Range<usize> {
        let [keys, values] = self.sizes;
        let start = (layer * self.shape.kv_heads + kv_head) * (keys + values);
        match side {
            KvSide::Keys => start..start + keys,
            KvSide::Values => start + keys..start + keys + values,
        }
    }
}

impl Persistent for Page {
    fn write_to(&self, out: &mut dyn Write) -> io::Result<()> {
        out.write_all(self.bytes.as_slice())
    }

    fn read_from(&mut self, input: &mut dyn Read) -> io::Result<()> {
        input.read_exact(self.bytes.as_mut_slice())
    }
}

/// The Hadamard rotations of the keys and of the values, for each side that has one.
pub type Rotations<'a> = [Option<&'a Rotation>; 2];

/// A rotation for each head size that can be quantised.
pub struct HeadRotations([Rotation; KvTypes::HEAD_SIZES.len()]);

impl HeadRotations {
    pub fn new() -> Self {
        Self(KvTypes::HEAD_SIZES.map(Rotation::unsigned))
    }

    pub fn of(&self, shape: AttentionShape) -> Rotations<'_> {
        let index = KvTypes::HEAD_SIZES.iter().position(|&size| size == shape.head_size);
        let rotation = || &self.0[index.expect("the head can be quantised")];
        [KvSide::Keys, KvSide::Values].map(|side| shape.types.rotates(side).then(rotation))
    }
}

pub fn store(
    tier: Tier,
    pool: &mut Pool,
    rotations: Rotations<'_>,
    entries: &KvEntries<'_, Cpu>,
    segments: &mut [Segment<'_, Cpu>],
) {
    let KvEntries { shape, layer, keys, values } = entries;
    let segments = &*segments;
    pool.split(2 * shape.kv_heads, 1, |matrices| {
        for (kv_head, (side, rows)) in
            matrices.map(|matrix| (matrix / 2, [(KvSide::Keys, keys), (KvSide::Values, values)][matrix % 2]))
        {
            for segment in segments {
                for (row, position) in segment.rows.clone().zip(segment.position..) {
                    let OpenPage { page, sealed } =
                        &segment.open_pages[position / PAGE_TOKENS - segment.earlier_pages.len()];
                    // SAFETY: we hold the open pages exclusively, and the pool gives each head's keys or values to one
                    // thread.
                    let (panels, bytes) = unsafe { page.matrix_mut(*layer, kv_head, side) };
                    let head = &rows.row(row)[kv_head * shape.head_size..][..shape.head_size];
                    let slot = position % PAGE_TOKENS;
                    tier.run(Encode { head, rotation: rotations[side as usize], slot, panels, bytes });

                    if let Some(sealed) = sealed.as_ref().filter(|_| slot == PAGE_TOKENS - 1) {
                        // SAFETY: the sealed page is held and divided in the same way as the open one.
                        match unsafe { sealed.matrix_mut(*layer, kv_head, side) } {
                            (same, out) if same == panels => out.copy_from_slice(bytes),
                            (tiles, out) => {
                                tier.run(Seal { exact: KvMatrix { panels: &panels, bytes }, tiles, out })
                            }
                        }
                    }
                }
            }
        }
    });
}
