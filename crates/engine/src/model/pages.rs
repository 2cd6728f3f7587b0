//! A sequence's KV pages. Sequences share them, and copy one before writing to it.
//!
//! With a tiled type a page is *open*, and exact, while it is written. The step that fills it also encodes it into
//! a *seal*, which takes its place once that token is accepted. A sealed page cannot be written again, so it cannot
//! be cut. The first page is the attention sink, and is never sealed.

use std::ops::Range;

use shohin_backend::{AttentionShape, Backend, OpenPage, PAGE_TOKENS, Result, Segment};

use super::ModelInfo;
use super::shared_kv::SharedKv;

/// The parts of a page. An attached drafter's KV cannot be recomputed from the model's, so the two are kept, shared and
/// dropped as one page.
#[derive(Clone, Copy)]
pub enum PagePart {
    Model,
    Drafter,
}

#[derive(Default)]
pub struct Pages(Vec<Page>);

struct Page {
    /// The back end's pages, by [`PagePart`].
    parts: SharedKv,
    is_sealed: bool,
    /// The compressed form that the current step is writing. It has only the model's part.
    seal: Option<SharedKv>,
}

impl Page {
    fn is_writable(&self) -> bool {
        !self.is_sealed && !self.parts.is_shared()
    }
}

impl Pages {
    /// The pages of the first `tokens` tokens, sharing their memory.
    pub fn share(&self, tokens: usize) -> Self {
        let share = |page: &Page| Page { parts: page.parts.clone(), is_sealed: page.is_sealed, seal: None };
        Self(self.0[..tokens.div_ceil(PAGE_TOKENS)].iter().map(share).collect())
    }

    /// The highest index up to `kv_index` from which writing can resume. A sealed page can only be rewritten whole.
    pub fn resumable(&self, kv_index: usize) -> usize {
        let is_sealed = self.0.get(kv_index / PAGE_TOKENS).is_some_and(|page| page.is_sealed);
        if is_sealed { kv_index / PAGE_TOKENS * PAGE_TOKENS } else { kv_index }
    }

    /// The tokens in pages that others hold too. They are always the first ones.
    pub fn shared_tokens(&self) -> usize {
        self.0.partition_point(|page| page.parts.is_shared()) * PAGE_TOKENS
    }

    pub fn page_table_bytes(&self) -> usize {
        self.0.capacity() * size_of::<Page>()
    }

    pub fn get(&self, index: usize) -> &SharedKv {
        &self.0[index].parts
    }

    pub fn get_mut(&mut self, index: usize) -> &mut SharedKv {
        &mut self.0[index].parts
    }

    /// The bytes to allocate before `kv_range` can be written.
    pub fn bytes_to_allocate(&self, info: &ModelInfo, kv_range: Range<usize>) -> usize {
        let wanted = |index: usize| {
            let page = self.0.get(index);
            let lacks_seal = info.seals(index, kv_range.end) && page.is_none_or(|page| page.seal.is_none());
            usize::from(!page.is_some_and(Page::is_writable)) * info.open_page_bytes()
                + usize::from(lacks_seal) * info.page_bytes()
        };
        indices(&kv_range).map(wanted).sum()
    }

    /// Makes `kv_range` writable: adds pages, copies shared ones, and allocates seals.
    pub fn reserve<B: Backend>(
        &mut self,
        backend: &mut B,
        info: &ModelInfo,
        kv_range: Range<usize>,
    ) -> Result<()> {
        for index in indices(&kv_range) {
            let old = self.0.get(index);
            if !old.is_some_and(Page::is_writable) {
                // The model's part of a sealed page is rewritten whole. Only an MTP head's first row must be copied.
                let source =
                    |part: usize| old.filter(|old| !old.is_sealed || part != PagePart::Model as usize);
                let part = |(part, shape): (usize, AttentionShape)| match source(part) {
                    Some(old) => backend.copy_page(old.parts.get(part)),
                    None => backend.new_page(shape.open()),
                };
                let parts = info.parts().enumerate().map(part).collect::<Result<Vec<_>>>()?;
                let parts = SharedKv::new(parts, info.open_page_bytes(), &info.kv_meter);
                match self.0.get_mut(index) {
                    Some(page) => (page.parts, page.is_sealed) = (parts, false),
                    None => self.0.push(Page { parts, is_sealed: false, seal: None }),
                }
            }
            if info.seals(index, kv_range.end) && self.0[index].seal.is_none() {
                let seal = backend.new_page(info.config.attention)?;
                self.0[index].seal = Some(SharedKv::new([seal], info.page_bytes(), &info.kv_meter));
            }
        }
        Ok(())
    }

    /// One part of the pages, as the segment for `rows`. They start at `kv_index`, and must have been reserved.
    pub fn segment<B: Backend>(
        &mut self,
        part: PagePart,
        kv_index: usize,
        rows: Range<usize>,
    ) -> Segment<'_, B> {
        let open = indices(&(kv_index..kv_index + rows.len()));
        let (earlier, rest) = self.0.split_at_mut(open.start);
        let open_pages = rest[..open.len()].iter_mut().map(|Page { parts, seal, .. }| OpenPage {
            page: parts.get_mut(part as usize),
            sealed: seal.as_mut().filter(|_| matches!(part, PagePart::Model)).map(|seal| seal.get_mut(0)),
        });
        let earlier_pages = earlier.iter().map(|page| page.parts.get(part as usize)).collect();
        Segment { rows, position: kv_index, earlier_pages, open_pages: open_pages.collect() }
    }

    /// Seals the pages that the accepted `kv_range` has filled, and frees any other seals.
    pub fn accept(&mut self, kv_range: Range<usize>) {
        for (index, page) in self.0.iter_mut().enumerate().skip(kv_range.start / PAGE_TOKENS) {
            if let Some(mut seal) = page.seal.take().filter(|_| index < kv_range.end / PAGE_TOKENS) {
                seal.complete_from(&mut page.parts);
                page.parts = seal;
                page.is_sealed = true;
            }
        }
    }
}

/// The indices of the pages that `kv_range` touches.
fn indices(kv_range: &Range<usize>) -> Range<usize> {
    let first = kv_range.start / PAGE_TOKENS;
    first..if kv_range.is_empty() { first } else { kv_range.end.div_ceil(PAGE_TOKENS) }
}
