//! All open connections, and the two things that they share: sockets, and the memory for requests and answers.
//!
//! When either runs out, the connection with the least claim to it is closed, rather than the newcomer refused.
//! Otherwise one client that took everything and then stalled would shut out all the others.

use std::cmp::Reverse;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::http::StatusCode;

use super::Connection;
use crate::error::{ApiError, Result};

/// A connection that has been idle for less is never evicted, since its request may simply not have been read yet.
const MIN_IDLE_TIME: Duration = Duration::from_millis(250);
/// A client that has been idle so long loses its memory to any request that needs it.
const STALLED_TIME: Duration = Duration::from_secs(2);

pub struct Registry {
    memory_limit: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    open: Vec<Arc<Connection>>,
    /// The bytes of all leases.
    held: usize,
}

/// Keeps a connection in the registry.
pub struct Registration(pub Arc<Connection>);

impl Registry {
    pub fn new(memory_limit: usize) -> Arc<Self> {
        Arc::new(Self { memory_limit, state: Mutex::default() })
    }

    pub fn register(self: &Arc<Self>) -> Registration {
        let connection = Arc::new(Connection::new(self.clone()));
        self.state().open.push(connection.clone());
        Registration(connection)
    }

    pub fn connections(&self) -> usize {
        self.state().open.len()
    }

    /// Evicts the connection that has been idle the longest, and says whether there was one.
    pub fn evict_idlest(&self) -> bool {
        let state = self.state();
        let candidates =
            state.open.iter().filter(|other| !other.is_evicted()).map(|other| (other.idle_time(), other));
        let candidates = candidates.filter(|&(idle, _)| idle >= MIN_IDLE_TIME);
        let Some((_, idlest)) = candidates.max_by_key(|&(idle, _)| idle) else { return false };
        let reason =
            format!("all {} connections are taken, and this one has been idle the longest", state.open.len());
        idlest.eviction.send_replace(Some(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, reason)));
        true
    }

    pub(super) fn check_alone(&self, bytes: usize, purpose: &str) -> Result<()> {
        if bytes <= self.memory_limit {
            return Ok(());
        }
        Err(ApiError::invalid(format!(
            "with {purpose}, the request needs at least {} MiB, and the limit for all requests is {} MiB; ask for less, or raise --request-ram",
            mebibytes(bytes),
            mebibytes(self.memory_limit)
        )))
    }

    /// If there is no room, it is taken from connections that have stalled or that hold more than `taker` would.
    pub(super) fn take_memory(&self, taker: &Connection, bytes: usize, purpose: &str) -> Result<()> {
        let mut state = self.state();
        let own = taker.held_bytes().saturating_add(bytes);
        self.check_alone(own, purpose)?;
        if state.held + bytes > self.memory_limit {
            // The memory of evicted connections counts as free, since they are about to release it.
            let others = state.open.iter().filter(|other| !std::ptr::eq(&***other, taker));
            let (leaving, mut victims): (Vec<_>, Vec<_>) = others.partition(|other| other.is_evicted());
            let mut staying =
                state.held + bytes - leaving.iter().map(|other| other.held_bytes()).sum::<usize>();
            let is_stalled = |other: &Connection| other.idle_time() >= STALLED_TIME;
            victims.retain(|other| other.held_bytes() > own || other.held_bytes() > 0 && is_stalled(other));
            victims.sort_by_cached_key(|other| Reverse((is_stalled(other), other.held_bytes())));
            if staying - victims.iter().map(|other| other.held_bytes()).sum::<usize>() > self.memory_limit {
                return Err(self
                    .shortage(format!("with {purpose}, the request needs {} MiB", mebibytes(own)), &state));
            }
            for victim in victims {
                if staying <= self.memory_limit {
                    break;
                }
                staying -= victim.held_bytes();
                let cause =
                    format!("the request held {} MiB, which others needed", mebibytes(victim.held_bytes()));
                victim.eviction.send_replace(Some(self.shortage(cause, &state)));
            }
        }
        state.held += bytes;
        taker.held.fetch_add(bytes, Relaxed);
        Ok(())
    }

    pub(super) fn give_back_memory(&self, holder: &Connection, bytes: usize) {
        let mut state = self.state();
        state.held -= bytes;
        holder.held.fetch_sub(bytes, Relaxed);
    }

    fn shortage(&self, cause: String, state: &State) -> ApiError {
        let message = format!(
            "{cause}; requests hold {} MiB of the {} that they may; try again shortly, or raise --request-ram",
            mebibytes(state.held),
            mebibytes(self.memory_limit)
        );
        ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.0.is_closed.store(true, Relaxed);
        self.0.registry.state().open.retain(|other| !Arc::ptr_eq(other, &self.0));
    }
}

fn mebibytes(bytes: usize) -> usize {
    bytes.div_ceil(1 << 20)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn the_largest_holder_gives_way_to_a_smaller_request_and_not_to_a_larger() {
        let registry = Registry::new(100 * MIB);
        let [large, small, newcomer] = [(); 3].map(|()| registry.register());
        let _busy = [&large, &small].map(|holder| holder.0.busy());
        let mut leases = [&large, &small, &newcomer].map(|holder| holder.0.lease("its body"));
        leases[0].grow(60 * MIB).unwrap();
        leases[1].grow(35 * MIB).unwrap();

        let refusal = leases[2].grow(70 * MIB).unwrap_err().message;
        assert!(refusal.contains("needs 70 MiB; requests hold 95 MiB of the 100"), "{refusal}");
        assert!(leases[2].grow(101 * MIB).unwrap_err().message.contains("needs at least 101 MiB"));
        assert!(!large.0.is_evicted());

        leases[2].grow(10 * MIB).unwrap();
        assert!(large.0.is_evicted() && !small.0.is_evicted());
        drop(leases);
        assert_eq!(registry.state().held, 0);
    }

    #[test]
    fn work_for_a_client_that_has_gone_is_refused_its_next_step() {
        let registration = Registry::new(MIB).register();
        let mut lease = registration.0.lease("its tokens");
        lease.grow_to(10).unwrap();
        drop(registration);
        assert!(lease.grow_to(1).unwrap_err().message.contains("hung up"));
    }
}
