//! One budget, in bytes, for the KV and recurrent states of running requests and of the prefix cache, in
//! the model and in its drafter. The cache gives way to requests.

mod cache;

pub use self::cache::{Prefix, PrefixCache, Reason, common_len};
use crate::{DiskCache, Error, KvMeter, Model, ModelInfo, Result, Sequence, Token, disk};

/// What the models hold of one run of tokens. The drafter's part may be the shorter, or empty.
#[derive(Default)]
pub struct Kv {
    pub target: Sequence,
    pub drafter: Sequence,
}

impl Kv {
    /// All of it, sharing its memory.
    pub fn share(&self) -> Self {
        Self { target: self.target.fork(usize::MAX), drafter: self.drafter.fork(usize::MAX) }
    }

    pub fn truncate(&mut self, len: usize) {
        self.target.truncate(len);
        self.drafter.truncate(len);
    }
}

pub struct Memory {
    pub cache: PrefixCache,
    pub disk: Option<DiskCache>,
    limit: usize,
    meters: Vec<KvMeter>,
}

impl Memory {
    pub fn new<'a>(
        limit: usize,
        cache: PrefixCache,
        models: impl IntoIterator<Item = &'a ModelInfo>,
    ) -> Self {
        let meters = models.into_iter().map(|info| info.kv_meter.clone()).collect();
        Self { cache, disk: None, limit, meters }
    }

    /// Caches as many of `tokens` as `kv` holds, in memory and on any disk.
    pub fn store(&mut self, tokens: &[Token], kv: Kv, reason: Reason) {
        if let Some((stored, disk)) = self.cache.store(tokens, kv, reason).zip(self.disk.as_mut()) {
            disk.save(tokens, stored);
        }
    }

    /// Saves what `kv` holds of `tokens` on any disk, or marks it as used there, without caching it in memory.
    pub fn save(&mut self, tokens: &[Token], kv: impl FnOnce() -> Kv) {
        if let Some(disk) = &mut self.disk {
            disk.save(tokens, kv());
        }
    }

    /// Lengthens `kv`, which is of some first `tokens`, with what the disk has of them.
    pub fn restore(
        &mut self,
        tokens: &[Token],
        kv: &mut Kv,
        model: &mut dyn Model,
        drafter: Option<&mut dyn Model>,
    ) {
        let Some(shelves) = self.disk.as_ref().map(DiskCache::shelves) else { return };
        let mut lengthen = |shelf, model: &mut dyn Model, sequence: &mut Sequence| {
            if let Some(longer) = disk::restore(shelf, model, self, tokens, sequence) {
                log::debug!("{} tokens came from the cache on disk", longer.len() - sequence.len());
                *sequence = longer;
            }
        };
        lengthen(&shelves[0], model, &mut kv.target);
        if let Some((shelf, drafter)) = shelves.get(1).zip(drafter) {
            lengthen(shelf, drafter, &mut kv.drafter);
        }
    }

    /// Gives `sequence` room for `count` more tokens, taking it from the cache if need be.
    pub fn reserve(&mut self, model: &mut dyn Model, sequence: &mut Sequence, count: usize) -> Result<()> {
        loop {
            // Asked each time, since what the cache lets go of needs no copy.
            let wanted = sequence.bytes_wanted(model.info(), count);
            let needed = wanted + self.meters.iter().map(KvMeter::bytes).sum::<usize>();
            let outcome = if needed <= self.limit {
                model.reserve(sequence, count)
            } else {
                Err(Error::MemoryExceeded { tokens: sequence.len() + count, needed, limit: self.limit })
            };
            // Nothing that is waiting to be written can be freed, so that comes first.
            if outcome.is_ok()
                || !(self.disk.as_mut().is_some_and(DiskCache::wait_for_one) || self.cache.shed())
            {
                return outcome;
            }
        }
    }
}
