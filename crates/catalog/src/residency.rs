//! Which models are in memory, who is using them, and who is waiting for one. The [loader](crate::loader) acts on this.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use shohin_runtime::{KeptCache, LoadedModel, Runtime};
use tokio::sync::{broadcast, oneshot};

use crate::loader::Loader;
use crate::{Change, Event, Offer, Result, lock};

/// When models are unloaded although there is memory for them.
#[derive(Clone, Copy, Default)]
pub struct Limits {
    /// The most that are loaded at once.
    pub max_loaded: Option<usize>,
    /// How long a model stays loaded after its last request, unless a request has said otherwise.
    pub idle_time: Option<Duration>,
}

/// Where a model is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Status {
    /// On disk only.
    Unloaded,
    /// On disk only, and its last load failed for this reason.
    Failed(String),
    /// Being loaded, or waiting for its turn or for room.
    Loading,
    /// Ready.
    Loaded,
    /// Unloaded because it was idle.
    Sleeping,
}

/// The state of every model that has been asked for.
pub struct Residency {
    pub(crate) runtime: Runtime,
    pub(crate) limits: Limits,
    /// Whether the server has only one model.
    pub(crate) is_single: bool,
    state: Mutex<State>,
    /// Wakes the loader.
    pub(crate) changed: Condvar,
    events: broadcast::Sender<Event>,
}

#[derive(Default)]
pub(crate) struct State {
    /// By the keys of their offers.
    pub slots: HashMap<String, Slot>,
    /// In the order of their arrival.
    pub waiters: VecDeque<Waiter>,
    /// The model that must go to make room. It takes no new requests, or a busy one would never give way.
    pub draining: Option<String>,
    /// The steps of engines that have stopped.
    pub past_steps: u64,
    pub is_stopping: bool,
}

pub(crate) struct Slot {
    pub offer: Arc<Offer>,
    pub status: Status,
    /// While it sleeps, this has no weights and can only describe it.
    pub model: Option<Arc<LoadedModel>>,
    pub kept_cache: Option<KeptCache>,
    /// Where it ran before. It goes back there, since devices differ in their bits.
    pub was_on_cpu: Option<bool>,
    /// The version of its files that proved to be damaged.
    pub damaged_version: Option<String>,
    pub users: usize,
    pub last_used: Instant,
    /// A request's replacement for [`Limits::idle_time`].
    pub keep_alive: Option<Duration>,
    /// Whether it is to be unloaded once its requests have ended.
    pub is_leaving: bool,
    /// Whether its files have gone.
    pub is_withdrawn: bool,
}

pub(crate) struct Waiter {
    pub key: String,
    keep_alive: Option<Duration>,
    /// `None` if nobody waits for the load.
    pub reply: Option<oneshot::Sender<Result<ModelLease>>>,
}

/// Keeps a model loaded, until it and its clones are dropped.
#[derive(Clone)]
pub struct ModelLease {
    /// The model.
    pub model: Arc<LoadedModel>,
    _use: Arc<Use>,
}

struct Use {
    residency: Arc<Residency>,
    key: String,
}

impl Drop for Use {
    fn drop(&mut self) {
        if let Some(slot) = self.residency.state().slots.get_mut(&self.key) {
            slot.users -= 1;
            slot.last_used = Instant::now();
        }
        self.residency.changed.notify_one();
    }
}

impl Slot {
    /// When it will be unloaded, if nothing uses it meanwhile.
    pub fn expiry(&self, limits: Limits) -> Option<Instant> {
        let last_used = if self.users > 0 { Instant::now() } else { self.last_used };
        let idle_time = if self.is_leaving { Duration::ZERO } else { self.keep_alive.or(limits.idle_time)? };
        last_used.checked_add(idle_time)
    }

    pub fn is_idle(&self) -> bool {
        self.status == Status::Loaded && self.users == 0
    }

    pub fn is_expired(&self, limits: Limits) -> bool {
        self.is_idle() && self.expiry(limits).is_some_and(|expiry| expiry <= Instant::now())
    }

    /// What it becomes when it expires.
    pub fn status_after_expiry(&self) -> Status {
        if self.is_leaving || self.keep_alive.is_some() { Status::Unloaded } else { Status::Sleeping }
    }
}

impl State {
    pub fn loaded(&self) -> impl Iterator<Item = &Arc<LoadedModel>> {
        self.slots
            .values()
            .filter(|slot| slot.status == Status::Loaded)
            .filter_map(|slot| slot.model.as_ref())
    }

    fn slot(&mut self, offer: &Arc<Offer>) -> &mut Slot {
        self.slots.entry(offer.key.clone()).or_insert_with(|| Slot {
            offer: offer.clone(),
            status: Status::Unloaded,
            model: None,
            kept_cache: None,
            was_on_cpu: None,
            damaged_version: None,
            users: 0,
            last_used: Instant::now(),
            keep_alive: None,
            is_leaving: false,
            is_withdrawn: false,
        })
    }
}

impl Residency {
    pub(crate) fn start(
        runtime: Runtime,
        limits: Limits,
        is_single: bool,
        events: broadcast::Sender<Event>,
    ) -> io::Result<Arc<Self>> {
        let residency = Arc::new(Self {
            runtime,
            limits,
            is_single,
            state: Mutex::default(),
            changed: Condvar::new(),
            events,
        });
        let loader = Loader::new(residency.clone());
        std::thread::Builder::new().name("shohin-loader".to_owned()).spawn(|| loader.run())?;
        Ok(residency)
    }

    pub(crate) fn add_loaded(&self, offer: Arc<Offer>, model: Arc<LoadedModel>) {
        let mut state = self.state();
        let slot = state.slot(&offer);
        slot.model = Some(model);
        slot.status = Status::Loaded;
        self.changed.notify_one();
    }

    /// Asks for a model, which is loaded if need be. Dropping the receiver withdraws the request. The model then stays
    /// for `keep_alive` after its last use.
    pub fn request(
        self: &Arc<Self>,
        offer: &Arc<Offer>,
        keep_alive: Option<Duration>,
    ) -> oneshot::Receiver<Result<ModelLease>> {
        let (reply, receiver) = oneshot::channel();
        self.enqueue(offer, Waiter { key: offer.key.clone(), keep_alive, reply: Some(reply) });
        receiver
    }

    /// Has a model loaded, and does not wait.
    pub fn start_loading(self: &Arc<Self>, offer: &Arc<Offer>) {
        self.enqueue(offer, Waiter { key: offer.key.clone(), keep_alive: None, reply: None });
    }

    fn enqueue(self: &Arc<Self>, offer: &Arc<Offer>, waiter: Waiter) {
        let mut state = self.state();
        state.slot(offer);
        let is_repeat =
            |other: &Waiter| other.key == waiter.key && other.reply.is_none() && waiter.reply.is_none();
        if !state.is_stopping && !state.waiters.iter().any(is_repeat) {
            state.waiters.push_back(waiter);
        }
        self.admit(state);
        self.changed.notify_one();
    }

    /// Gives a lease to each waiter whose model takes requests.
    pub(crate) fn admit(self: &Arc<Self>, state: MutexGuard<'_, State>) {
        self.admit_to(state, None);
    }

    /// As [`admit`](Self::admit), and to all who wait for the model that has `just_loaded`. The state is unlocked before
    /// the leases are sent, since one that nobody wants any more is dropped here.
    pub(crate) fn admit_to(self: &Arc<Self>, mut state: MutexGuard<'_, State>, just_loaded: Option<&String>) {
        let State { slots, waiters, draining, .. } = &mut *state;
        let mut granted = Vec::new();
        for waiter in std::mem::take(waiters) {
            let slot = slots.get_mut(&waiter.key).expect("a slot stays while it has waiters");
            let is_open =
                slot.status == Status::Loaded && !slot.is_leaving && draining.as_ref() != Some(&waiter.key);
            let Some(model) = slot.model.clone().filter(|_| is_open || just_loaded == Some(&waiter.key))
            else {
                waiters.push_back(waiter);
                continue;
            };
            slot.users += 1;
            slot.keep_alive = waiter.keep_alive.or(slot.keep_alive);
            granted.push((
                waiter.reply,
                ModelLease { model, _use: Arc::new(Use { residency: self.clone(), key: waiter.key }) },
            ));
        }
        drop(state);
        for (reply, lease) in granted {
            if let Some(reply) = reply {
                let _ = reply.send(Ok(lease));
            }
        }
    }

    /// Has a model unloaded as soon as its running requests have ended.
    pub fn unload(&self, offer: &Offer) {
        let mut state = self.state();
        state.waiters.retain(|waiter| waiter.key != offer.key || waiter.reply.is_some());
        if let Some(slot) = state.slots.get_mut(&offer.key) {
            slot.is_leaving = matches!(slot.status, Status::Loaded | Status::Loading);
            if slot.status == Status::Sleeping {
                self.set_status(slot, Status::Unloaded);
            }
        }
        self.changed.notify_one();
    }

    pub(crate) fn update_offers(&self, offers: &[Arc<Offer>]) {
        for slot in self.state().slots.values_mut() {
            let offer = offers.iter().find(|offer| offer.key == slot.offer.key);
            slot.is_withdrawn = offer.is_none();
            if offer.is_none_or(|offer| offer.digest != slot.offer.digest) {
                slot.is_leaving = matches!(slot.status, Status::Loaded | Status::Loading);
                slot.kept_cache = None;
                if matches!(slot.status, Status::Sleeping | Status::Failed(_)) {
                    self.set_status(slot, Status::Unloaded);
                }
            }
            slot.offer = offer.unwrap_or(&slot.offer).clone();
        }
        self.changed.notify_one();
    }

    /// A model's status. One that is about to be unloaded, or loaded, counts as that already.
    pub fn status(&self, offer: &Offer) -> Status {
        let state = self.state();
        let is_wanted = state.waiters.iter().any(|waiter| waiter.key == offer.key);
        match state.slots.get(&offer.key) {
            Some(slot) if is_wanted && (slot.status != Status::Loaded || slot.is_expired(self.limits)) => {
                Status::Loading
            }
            Some(slot) if slot.is_expired(self.limits) => slot.status_after_expiry(),
            Some(slot) => slot.status.clone(),
            None => Status::Unloaded,
        }
    }

    /// A model that is loaded or asleep, only to describe it. That neither wakes it nor keeps it loaded.
    pub fn peek(&self, offer: &Offer) -> Option<Arc<LoadedModel>> {
        self.state().slots.get(&offer.key)?.model.clone()
    }

    /// How long a loaded model will stay if nothing uses it. `None` if it has no limit.
    pub fn time_left(&self, offer: &Offer) -> Option<Duration> {
        Some(
            self.state()
                .slots
                .get(&offer.key)?
                .expiry(self.limits)?
                .saturating_duration_since(Instant::now()),
        )
    }

    /// An error if an engine that should be running has stopped, or is stuck.
    pub fn check_health(&self) -> shohin_engine::Result<()> {
        let state = self.state();
        state.loaded().try_for_each(|model| model.engine().check_health())
    }

    /// The steps that all models have ever taken.
    pub fn steps(&self) -> u64 {
        let state = self.state();
        state.past_steps + state.loaded().map(|model| model.engine().steps()).sum::<u64>()
    }

    /// Ends all requests and unloads every model, which saves its cache.
    pub fn stop(&self) {
        let mut state = self.state();
        state.is_stopping = true;
        state.waiters.clear();
        drop(state);
        self.changed.notify_one();
        self.runtime.unload_all();
    }

    pub(crate) fn set_status(&self, slot: &mut Slot, status: Status) {
        if !self.is_single && matches!(status, Status::Unloaded | Status::Failed(_)) {
            slot.model = None;
        }
        slot.status = status.clone();
        let _ = self.events.send(Event { model: slot.offer.name.clone(), change: Change::Status(status) });
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}
