//! Sequences, and the KV pages that they share.
//!
//! A page is counted by reference. It is written only by a sequence that holds it alone, and goes back
//! to the device with the last sequence that holds it.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use shohin_backend::{Backend, PAGE_TOKENS, Result, Segment};

use super::ModelInfo;

const FOREIGN: &str = "the sequence is another model's";

/// The bytes in those pages of a model that some sequence holds.
#[derive(Clone, Debug, Default)]
pub struct KvMeter(Arc<AtomicUsize>);

impl KvMeter {
    /// The reading.
    pub fn bytes(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }
}

#[derive(Debug)]
struct Page {
    /// The back end's page.
    contents: Box<dyn Any + Send + Sync>,
    bytes: usize,
    meter: KvMeter,
}

impl Page {
    fn new(contents: impl Any + Send + Sync, info: &ModelInfo) -> Arc<Self> {
        let (bytes, meter) = (info.page_bytes(), info.kv_meter.clone());
        meter.0.fetch_add(bytes, Ordering::Relaxed);
        Arc::new(Self { contents: Box::new(contents), bytes, meter })
    }

    fn contents<B: Backend>(&self) -> &B::Page {
        self.contents.downcast_ref().expect(FOREIGN)
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        self.meter.0.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

/// The state of one run of tokens in one [`Model`](super::Model).
#[derive(Debug, Default)]
pub struct Sequence {
    pages: Vec<Arc<Page>>,
    pub(super) accepted: usize,
    /// Tokens past the accepted ones that were run in the last step.
    pub(super) pending: usize,
}

impl Sequence {
    /// The number of accepted tokens.
    pub fn len(&self) -> usize {
        self.accepted
    }

    /// Whether no token has been accepted.
    pub fn is_empty(&self) -> bool {
        self.accepted == 0
    }

    /// A sequence of at most the first `len` tokens, which shares their pages with this one.
    pub fn fork(&self, len: usize) -> Self {
        let accepted = self.accepted.min(len);
        Self { pages: self.pages[..accepted.div_ceil(PAGE_TOKENS)].to_vec(), accepted, pending: 0 }
    }

    /// Keeps at most `len` tokens, and lets go of the pages that hold none of them.
    pub fn truncate(&mut self, len: usize) {
        self.accepted = self.accepted.min(len);
        self.pending = 0;
        self.pages.truncate(self.accepted.div_ceil(PAGE_TOKENS));
    }

    /// The tokens in pages that no other sequence holds. They are always the last ones.
    pub(crate) fn unshared_len(&self) -> usize {
        let shared_pages = self.pages.partition_point(|page| Arc::strong_count(page) > 1);
        self.accepted.saturating_sub(shared_pages * PAGE_TOKENS)
    }

    /// The pages that must be made before `count` more tokens can run.
    pub(crate) fn pages_wanted(&self, count: usize) -> usize {
        let is_own = |&index: &usize| self.pages.get(index).is_some_and(|page| Arc::strong_count(page) == 1);
        self.open_pages(count).filter(|index| !is_own(index)).count()
    }

    /// Makes those pages: new ones, and a copy of the last if that is shared.
    pub(super) fn reserve<B: Backend>(
        &mut self,
        backend: &mut B,
        info: &ModelInfo,
        count: usize,
    ) -> Result<()> {
        let shape = info.config.attention;
        for index in self.open_pages(count) {
            match self.pages.get_mut(index) {
                None => self.pages.push(Page::new(backend.new_page(shape)?, info)),
                Some(page) if Arc::strong_count(page) > 1 => {
                    let copy = backend.copy_page(shape, page.contents::<B>(), self.accepted % PAGE_TOKENS)?;
                    *page = Page::new(copy, info);
                }
                Some(_) => {}
            }
        }
        Ok(())
    }

    /// Lends the pages to a step, for rows that have been [reserved](Self::reserve).
    pub(super) fn lend<'a, B: Backend>(&'a mut self, rows: Range<usize>) -> Segment<'a, B> {
        let open = self.open_pages(rows.len());
        self.pending = rows.len();
        let (earlier, rest) = self.pages.split_at_mut(open.start);
        let writable = |page: &'a mut Arc<Page>| {
            Arc::get_mut(page).expect("the page was reserved").contents.downcast_mut().expect(FOREIGN)
        };
        Segment {
            rows,
            position: self.accepted,
            earlier_pages: earlier.iter().map(|page| page.contents::<B>()).collect(),
            open_pages: rest[..open.len()].iter_mut().map(writable).collect(),
        }
    }

    /// The pages that the next `count` tokens fall in.
    fn open_pages(&self, count: usize) -> Range<usize> {
        let first = self.accepted / PAGE_TOKENS;
        first..if count == 0 { first } else { (self.accepted + count).div_ceil(PAGE_TOKENS) }
    }
}
