//! A sequence's KV pages. Sequences share them, and copy one before writing to it.
//!
//! With a tiled type a page is *open*, and exact, while it is written. The step that fills it also encodes it into
//! a *seal*, which takes its place once that token is accepted. A sealed page cannot be written again, so it cannot
//! be cut. The first page is the attention sink, and is never sealed.

use std::ops::Range;

use shohin_backend::{AttentionShape, Backend, OpenPage, PAGE_TOKENS, Result, Segment};

use super::ModelInfo;
use super::held::Held;

/// Whose keys and values. An attached drafter's cannot be made again from the model's, so the two are
/// kept, shared and dropped as one page.
#[derive(Clone, Copy)]
pub enum Plane {
    Model,
    Drafter,
}

#[derive(Default)]
pub struct Pages(Vec<Page>);

struct Page {
    /// The back end's pages, by [`Plane`].
    planes: Held,
    is_sealed: bool,
    /// For the step under way, with the model's plane alone.
    seal: Option<Held>,
}

impl Page {
    fn is_writable(&self) -> bool {
        !self.is_sealed && !self.planes.is_shared()
    }
}

impl Pages {
    /// Those of the first `tokens`, sharing their memory.
    pub fn share(&self, tokens: usize) -> Self {
        let share = |page: &Page| Page { planes: page.planes.clone(), is_sealed: page.is_sealed, seal: None };
        Self(self.0[..tokens.div_ceil(PAGE_TOKENS)].iter().map(share).collect())
    }

    /// The last position up to `position` from which the tokens can be written anew.
    pub fn resumable(&self, position: usize) -> usize {
        let is_sealed = self.0.get(position / PAGE_TOKENS).is_some_and(|page| page.is_sealed);
        if is_sealed { position / PAGE_TOKENS * PAGE_TOKENS } else { position }
    }

    /// The tokens in pages that others hold too. They are always the first ones.
    pub fn shared_tokens(&self) -> usize {
        self.0.partition_point(|page| page.planes.is_shared()) * PAGE_TOKENS
    }

    pub fn get(&self, index: usize) -> &Held {
        &self.0[index].planes
    }

    pub fn last_mut(&mut self) -> &mut Held {
        &mut self.0.last_mut().expect("it was reserved").planes
    }

    /// The memory that must be taken before these `positions` can be written.
    pub fn bytes_wanted(&self, info: &ModelInfo, positions: Range<usize>) -> usize {
        let wanted = |index: usize| {
            let page = self.0.get(index);
            let lacks_seal = info.seals(index, positions.end) && page.is_none_or(|page| page.seal.is_none());
            usize::from(!page.is_some_and(Page::is_writable)) * info.open_page_bytes()
                + usize::from(lacks_seal) * info.page_bytes()
        };
        indices(&positions).map(wanted).sum()
    }

    /// Takes that memory.
    pub fn reserve<B: Backend>(
        &mut self,
        backend: &mut B,
        info: &ModelInfo,
        positions: Range<usize>,
    ) -> Result<()> {
        for index in indices(&positions) {
            let old = self.0.get(index);
            if !old.is_some_and(Page::is_writable) {
                // Of a sealed page only an MTP head's first row can still count.
                let source =
                    |plane: usize| old.filter(|old| !old.is_sealed || plane != Plane::Model as usize);
                let plane = |(plane, shape): (usize, AttentionShape)| match source(plane) {
                    Some(old) => backend.copy_page(old.planes.get(plane)),
                    None => backend.new_page(shape.open()),
                };
                let planes = info.planes().enumerate().map(plane).collect::<Result<Vec<_>>>()?;
                let planes = Held::new(planes, info.open_page_bytes(), &info.kv_meter);
                match self.0.get_mut(index) {
                    Some(page) => (page.planes, page.is_sealed) = (planes, false),
                    None => self.0.push(Page { planes, is_sealed: false, seal: None }),
                }
            }
            if info.seals(index, positions.end) && self.0[index].seal.is_none() {
                let seal = backend.new_page(info.config.attention)?;
                self.0[index].seal = Some(Held::new([seal], info.page_bytes(), &info.kv_meter));
            }
        }
        Ok(())
    }

    /// Lends one plane to `rows`, which start at `position` and must have been reserved.
    pub fn lend<B: Backend>(&mut self, plane: Plane, position: usize, rows: Range<usize>) -> Segment<'_, B> {
        let open = indices(&(position..position + rows.len()));
        let (earlier, rest) = self.0.split_at_mut(open.start);
        let open_pages = rest[..open.len()].iter_mut().map(|Page { planes, seal, .. }| OpenPage {
            page: planes.get_mut(plane as usize),
            sealed: seal.as_mut().filter(|_| matches!(plane, Plane::Model)).map(|seal| seal.get_mut(0)),
        });
        let earlier_pages = earlier.iter().map(|page| page.planes.get(plane as usize)).collect();
        Segment { rows, position, earlier_pages, open_pages: open_pages.collect() }
    }

    /// Seals the pages that the accepted `positions` have filled, and lets go of any other seals.
    pub fn accept(&mut self, positions: Range<usize>) {
        for (index, page) in self.0.iter_mut().enumerate().skip(positions.start / PAGE_TOKENS) {
            if let Some(mut seal) = page.seal.take().filter(|_| index < positions.end / PAGE_TOKENS) {
                seal.complete_from(&mut page.planes);
                (page.planes, page.is_sealed) = (seal, true);
            }
        }
    }
}

/// Of the pages that these positions fall in.
fn indices(positions: &Range<usize>) -> Range<usize> {
    let first = positions.start / PAGE_TOKENS;
    first..if positions.is_empty() { first } else { positions.end.div_ceil(PAGE_TOKENS) }
}
