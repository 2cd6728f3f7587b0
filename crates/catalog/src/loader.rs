//! The thread that loads and unloads models, one at a time.
//!
//! Waiters are served in the order of their arrival. If the first one's model needs room, the idle model that was used
//! least recently goes. If none is idle, one is closed to new requests until its running ones have ended. A model that has
//! just been loaded takes all who were waiting for it, so two clients that want different models both make progress.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use indicatif::HumanBytes;
use shohin_runtime::{Device, ErrorKind, ModelFiles, ModelSpec, Room, error, files};

use crate::residency::{Residency, State, Status};
use crate::{Error, Offer};

/// How often a load that is waiting for room is looked at again. Its client may have left, or memory been freed.
const RECHECK_INTERVAL: Duration = Duration::from_millis(500);

pub struct Loader {
    residency: Arc<Residency>,
    /// The model that is next, if its header has been read while it waits for room.
    opened: Option<Opened>,
}

struct Opened {
    offer: Arc<Offer>,
    spec: ModelSpec,
    files: ModelFiles,
}

impl Loader {
    pub fn new(residency: Arc<Residency>) -> Self {
        Self { residency, opened: None }
    }

    pub fn run(mut self) {
        let residency = self.residency.clone();
        loop {
            let mut state = residency.state();
            if state.is_stopping {
                return;
            }
            forget_what_has_gone(&mut state);
            if let Some(slot) = state.slots.values().find(|slot| slot.is_expired(residency.limits)) {
                let (key, status) = (slot.offer.key.clone(), slot.status_after_expiry());
                self.unload(state, &key, status);
            } else if let Some(offer) = next_to_load(&state) {
                drop(state);
                self.work_towards(&offer);
            } else if state.draining.take().is_some() {
                residency.admit(state);
            } else {
                self.opened = None;
                self.wait(state, Duration::MAX);
            }
        }
    }

    /// Waits for a change, or for the next model to expire, for at most `limit`.
    fn wait(&self, state: MutexGuard<'_, State>, limit: Duration) {
        let expiries = state
            .slots
            .values()
            .filter(|slot| slot.is_idle())
            .filter_map(|slot| slot.expiry(self.residency.limits));
        let time = expiries
            .map(|expiry| expiry.saturating_duration_since(Instant::now()))
            .fold(limit, Duration::min);
        drop(self.residency.changed.wait_timeout(state, time).unwrap_or_else(PoisonError::into_inner));
    }

    /// Takes one step towards having `offer` loaded. If that cannot be, all who wait for it are told why.
    fn work_towards(&mut self, offer: &Arc<Offer>) {
        let version = files::version(&offer.spec.path);
        let known_damage = match &self.residency.state().slots[&offer.key] {
            slot if slot.damaged_version.as_ref() != Some(&version) => None,
            slot => {
                if let Status::Failed(message) = &slot.status {
                    Some(message.clone())
                } else {
                    None
                }
            }
        };
        let outcome = match known_damage {
            Some(message) => Err(error::new(ErrorKind::Model, message)),
            None => catch_unwind(AssertUnwindSafe(|| self.make_room_or_load(offer))).unwrap_or_else(|_| {
                Err(error::new(ErrorKind::Model, "loading met an internal error, which is in the log"))
            }),
        };
        let Err(cause) = outcome else { return };
        let failure = Error::Failed(format!("cannot load {}: {cause}", offer.name));
        log::warn!("{failure}");
        self.opened = None;
        let mut state = self.residency.state();
        let slot = state.slots.get_mut(&offer.key).expect("only this thread removes slots");
        slot.damaged_version = (cause.kind() == ErrorKind::Model).then_some(version);
        slot.is_leaving = false;
        self.residency.set_status(slot, Status::Failed(cause.to_string()));
        let (failed, others) = state.waiters.drain(..).partition(|waiter| waiter.key == offer.key);
        state.waiters = others;
        failed
            .into_iter()
            .filter_map(|waiter| waiter.reply)
            .for_each(|reply| _ = reply.send(Err(failure.clone())));
    }

    fn make_room_or_load(&mut self, offer: &Arc<Offer>) -> shohin_runtime::Result<()> {
        let residency = self.residency.clone();
        let opened = match self
            .opened
            .take()
            .filter(|opened| opened.offer.key == offer.key && opened.offer.digest == offer.digest)
        {
            Some(opened) => opened,
            None => self.open(offer)?,
        };
        let lacks_memory = match residency.runtime.room_for(&opened.spec, &opened.files)? {
            // A server's only model has run before, and there is nothing else for a failure to harm.
            _ if residency.is_single => false,
            Room::Enough | Room::OnlyOnCpu => false,
            Room::AfterUnloading | Room::OnCpuAfterUnloading => true,
            Room::Never(bytes) => {
                let fault = format!(
                    "it needs {} of memory, which is more than is available; use a smaller model",
                    HumanBytes(bytes as u64)
                );
                return Err(error::new(ErrorKind::Device, fault));
            }
        };

        let mut state = residency.state();
        let needs_room =
            lacks_memory || residency.limits.max_loaded.is_some_and(|most| state.loaded().count() >= most);
        let loaded = state.slots.values().filter(|slot| slot.status == Status::Loaded);
        // The choice among busy models must not change while one of them drains.
        let victim = loaded.min_by_key(|slot| {
            (slot.users > 0, state.draining.as_ref() != Some(&slot.offer.key), slot.last_used)
        });
        let Some(victim) = victim.filter(|_| needs_room) else { return self.load(state, opened) };
        self.opened = Some(opened);
        let key = victim.offer.key.clone();
        if victim.is_idle() {
            self.unload(state, &key, Status::Unloaded);
        } else {
            state.draining = Some(key);
            self.wait(state, RECHECK_INTERVAL);
        }
        Ok(())
    }

    fn open(&self, offer: &Arc<Offer>) -> shohin_runtime::Result<Opened> {
        let mut spec = offer.spec.clone();
        match self.residency.state().slots[&offer.key].was_on_cpu {
            Some(true) => spec.options.device = Device::Cpu,
            Some(false) => spec.stays_on_gpu = true,
            None => {}
        }
        Ok(Opened { files: self.residency.runtime.open(&spec)?, spec, offer: offer.clone() })
    }

    fn load(
        &self,
        mut state: MutexGuard<'_, State>,
        Opened { offer, spec, mut files }: Opened,
    ) -> shohin_runtime::Result<()> {
        let residency = &self.residency;
        let slot = state.slots.get_mut(&offer.key).expect("only this thread removes slots");
        let mut kept_cache = slot.kept_cache.take();
        residency.set_status(slot, Status::Loading);
        state.draining = None;
        residency.admit(state);
        log::info!("loading {}", offer.name);
        let outcome = residency.runtime.load_from(&spec, &mut files, &mut kept_cache);

        let mut state = residency.state();
        let slot = state.slots.get_mut(&offer.key).expect("only this thread removes slots");
        slot.kept_cache = kept_cache;
        slot.model = Some(outcome?);
        slot.last_used = Instant::now();
        residency.set_status(slot, Status::Loaded);
        // Those who have waited get their turn, even if somebody has asked meanwhile for it to be unloaded.
        residency.admit_to(state, Some(&offer.key));
        Ok(())
    }

    fn unload(&self, mut state: MutexGuard<'_, State>, key: &str, status: Status) {
        let slot = state.slots.get_mut(key).expect("it was just seen");
        let model = slot.model.clone().expect("it is loaded");
        log::info!("unloading {}", slot.offer.name);
        slot.was_on_cpu = Some(model.is_on_cpu());
        slot.keep_alive = None;
        slot.is_leaving = false;
        self.residency.set_status(slot, status);
        state.past_steps += model.engine().steps();
        drop(state);
        let kept_cache = self.residency.runtime.unload(&model);
        self.residency.state().slots.get_mut(key).expect("only this thread removes slots").kept_cache =
            kept_cache;
    }
}

/// Drops the waiters whose clients have left, and what is known of models whose files are gone.
fn forget_what_has_gone(State { slots, waiters, .. }: &mut State) {
    waiters.retain(|waiter| waiter.reply.as_ref().is_none_or(|reply| !reply.is_closed()));
    slots.retain(|key, slot| {
        !slot.is_withdrawn || slot.status == Status::Loaded || waiters.iter().any(|waiter| waiter.key == *key)
    });
}

fn next_to_load(state: &State) -> Option<Arc<Offer>> {
    let mut wanted = state.waiters.iter().map(|waiter| &state.slots[&waiter.key]);
    wanted.find(|slot| slot.status != Status::Loaded).map(|slot| slot.offer.clone())
}
