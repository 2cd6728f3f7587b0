//! One budget, in bytes, for the KV and recurrent states of running requests and of the prefix cache, in
//! the model and in its drafter. The cache gives way to requests.

mod cache;

pub use self::cache::{Prefix, PrefixCache, Reason, common_len};
use crate::{Error, KvMeter, Model, ModelInfo, Result, Sequence};

/// What the models hold of one run of tokens. The drafter's part may be the shorter, or empty.
#[derive(Debug, Default)]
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
        Self { cache, limit, meters }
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
            if outcome.is_ok() || !self.cache.shed() {
                return outcome;
            }
        }
    }
}
