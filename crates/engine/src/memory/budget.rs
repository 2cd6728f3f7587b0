//! The memory for KV that all the models on one device share.
//!
//! Each engine frees only its own memory, on its own thread. An engine that runs short records how much it wants and
//! wakes the others, which evict that much from their caches. If running requests hold all the memory, the first engine
//! to run short gets priority until one of its requests ends, and the others preempt theirs when they next need a page.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::PrefixCache;
use super::parked::{Parked, ParkedCache};
use crate::KvMeter;

/// A limit on KV and recurrent state, in bytes. Clones share it.
#[derive(Clone)]
pub struct Budget(Arc<Mutex<BudgetState>>);

#[derive(Default)]
struct BudgetState {
    limit: usize,
    /// The engines that draw on the budget, by the ids of their accounts.
    members: BTreeMap<u64, Member>,
    last_id: u64,
    /// The caches of unloaded models, oldest first.
    parked: Vec<Weak<Parked>>,
    /// The engine whose requests continue while the other engines' wait.
    priority: Option<u64>,
}

struct Member {
    /// One for the model, one for any draft model, and those of a cache that it has adopted.
    meters: Vec<KvMeter>,
    /// The bytes that it is waiting for.
    wanted: usize,
    has_cache: bool,
    /// Makes the engine take a step, even if it is idle.
    wake: Box<dyn Fn() + Send>,
}

impl Member {
    fn used(&self) -> usize {
        bytes_on(&self.meters)
    }
}

fn bytes_on(meters: &[KvMeter]) -> usize {
    meters.iter().map(KvMeter::bytes).sum()
}

impl Budget {
    /// A budget of `limit` bytes that nothing draws on yet.
    pub fn new(limit: usize) -> Self {
        Self(Arc::new(Mutex::new(BudgetState { limit, ..BudgetState::default() })))
    }

    /// The bytes that all engines together may hold.
    pub fn limit(&self) -> usize {
        self.state().limit
    }

    /// Changes the limit, as when another model's weights need some of the memory. Caches shrink to fit it.
    pub fn set_limit(&self, limit: usize) {
        self.state().limit = limit;
        while self.used() > limit && self.evict_parked() {}
        if self.used() > limit {
            self.state().members.values().for_each(|member| (member.wake)());
        }
    }

    /// The bytes that all engines and parked caches hold now.
    pub fn used(&self) -> usize {
        let state = self.state();
        let parked = state.parked.iter().filter_map(Weak::upgrade).map(|parked| bytes_on(&parked.meters));
        state.members.values().map(Member::used).chain(parked).sum()
    }

    /// Evicts a little of the oldest parked cache. Returns false if all are empty.
    pub fn evict_parked(&self) -> bool {
        self.state().parked.iter().filter_map(Weak::upgrade).any(|parked| parked.cache().evict())
    }

    fn state(&self) -> MutexGuard<'_, BudgetState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One engine's part in a [`Budget`].
pub struct Account {
    pub budget: Budget,
    id: u64,
}

impl Account {
    pub fn open(budget: Budget, meters: Vec<KvMeter>, wake: Box<dyn Fn() + Send>) -> Self {
        let mut state = budget.state();
        state.last_id += 1;
        let id = state.last_id;
        state.members.insert(id, Member { meters, wanted: 0, has_cache: false, wake });
        drop(state);
        Self { budget, id }
    }

    /// Closes the account, and leaves `cache` in the budget.
    pub fn park(self, cache: PrefixCache) -> ParkedCache {
        let mut state = self.budget.state();
        let mut meters =
            std::mem::take(&mut state.members.get_mut(&self.id).expect("an account has its member").meters);
        meters.retain(|meter| meter.bytes() > 0);
        let parked = ParkedCache::new(cache, meters);
        state.parked.retain(|other| other.strong_count() > 0);
        state.parked.push(Arc::downgrade(&parked.0));
        parked
    }

    /// Puts what is left of `parked` in the place of `cache`, which is empty, and takes over its memory.
    pub fn adopt(&self, ParkedCache(parked): ParkedCache, cache: &mut PrefixCache) {
        let mut state = self.budget.state();
        state.parked.retain(|other| other.as_ptr() != Arc::as_ptr(&parked));
        std::mem::swap(cache, &mut parked.cache());
        let member = state.members.get_mut(&self.id).expect("an account has its member");
        member.meters.extend_from_slice(&parked.meters);
        member.has_cache = !cache.is_empty();
    }

    /// The bytes that the other engines are waiting for.
    pub fn wanted_by_others(&self) -> usize {
        self.others(&self.budget.state()).map(|other| other.wanted).sum()
    }

    /// Whether another engine has a cache and uses more memory than this one. That engine should evict first.
    pub fn has_larger_cache_elsewhere(&self) -> bool {
        let state = self.budget.state();
        let used = state.members[&self.id].used();
        self.others(&state).any(|other| other.has_cache && other.used() > used)
    }

    pub fn others_hold_memory(&self) -> bool {
        self.others(&self.budget.state()).any(|other| other.used() > 0)
    }

    pub fn set_has_cache(&self, has_cache: bool) {
        self.update(|member| member.has_cache = has_cache);
    }

    /// Asks the other engines to make room for `bytes`. With 0, stops asking.
    pub fn request_bytes(&self, bytes: usize) {
        self.update(|member| member.wanted = bytes);
        if bytes > 0 {
            self.others(&self.budget.state()).for_each(|other| (other.wake)());
        }
    }

    /// Takes the priority unless another engine has it, and says whether this one has it now.
    pub fn take_priority(&self) -> bool {
        *self.budget.state().priority.get_or_insert(self.id) == self.id
    }

    pub fn another_has_priority(&self) -> bool {
        self.budget.state().priority.is_some_and(|id| id != self.id)
    }

    /// Gives up any priority, and stops asking for room.
    pub fn release_priority(&self) {
        self.request_bytes(0);
        self.budget.state().priority.take_if(|id| *id == self.id);
    }

    fn others<'a>(&self, state: &'a BudgetState) -> impl Iterator<Item = &'a Member> {
        state.members.iter().filter(|&(&id, _)| id != self.id).map(|(_, member)| member)
    }

    fn update(&self, change: impl FnOnce(&mut Member)) {
        change(self.budget.state().members.get_mut(&self.id).expect("an account has its member"));
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.release_priority();
        self.budget.state().members.remove(&self.id);
    }
}
