//! One client's connection, as the rest of the server sees it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use tokio::sync::watch;

use super::registry::Registry;
use crate::error::{ApiError, Result};

/// An open connection. It carries one request at a time, and counts the memory that the request holds.
pub struct Connection {
    pub(super) registry: Arc<Registry>,
    /// The bytes of all its leases.
    pub(super) held: AtomicUsize,
    /// The error for its client, once it has been chosen to make room for others.
    pub(super) eviction: watch::Sender<Option<ApiError>>,
    pub(super) is_closed: AtomicBool,
    /// Whether the client has stopped reading what is sent.
    pub(super) is_write_blocked: AtomicBool,
    /// When bytes were last sent or received.
    last_traffic: Mutex<Instant>,
    /// How many [`BusyGuard`] guards are alive.
    jobs: AtomicUsize,
}

/// Memory that a request holds, out of what all requests may hold together. It is given back on drop.
pub struct Lease {
    connection: Arc<Connection>,
    bytes: usize,
    /// For errors: what the memory is for.
    purpose: &'static str,
}

/// While this is held the client is waiting for the server, so its silence is not idleness.
pub struct BusyGuard(Arc<Connection>);

impl Connection {
    pub(super) fn new(registry: Arc<Registry>) -> Self {
        Self {
            registry,
            held: AtomicUsize::new(0),
            eviction: watch::Sender::new(None),
            is_closed: AtomicBool::new(false),
            is_write_blocked: AtomicBool::new(false),
            last_traffic: Mutex::new(Instant::now()),
            jobs: AtomicUsize::new(0),
        }
    }

    /// An empty lease. `purpose` names it in errors.
    pub fn lease(self: &Arc<Self>, purpose: &'static str) -> Lease {
        Lease { connection: self.clone(), bytes: 0, purpose }
    }

    pub fn busy(self: &Arc<Self>) -> BusyGuard {
        self.jobs.fetch_add(1, Relaxed);
        BusyGuard(self.clone())
    }

    pub fn held_bytes(&self) -> usize {
        self.held.load(Relaxed)
    }

    /// Fails once the client has hung up. Long work calls this now and then, so as to stop early.
    pub fn check_open(&self) -> Result<()> {
        if self.is_closed.load(Relaxed) {
            Err(ApiError::new(StatusCode::BAD_REQUEST, "the client has hung up"))
        } else {
            Ok(())
        }
    }

    /// Waits until the connection is evicted, and gives the error for its client.
    pub async fn evicted(&self) -> ApiError {
        let mut eviction = self.eviction.subscribe();
        let reason = eviction.wait_for(Option::is_some).await.expect("this holds the sender");
        reason.clone().expect("it was waited for")
    }

    pub(super) fn is_evicted(&self) -> bool {
        self.eviction.borrow().is_some()
    }

    pub(super) fn note_traffic(&self) {
        *self.last_traffic.lock().unwrap_or_else(PoisonError::into_inner) = Instant::now();
    }

    /// How long the server has been waiting for the client to send or to read.
    pub(super) fn idle_time(&self) -> Duration {
        if self.jobs.load(Relaxed) > 0 && !self.is_write_blocked.load(Relaxed) {
            return Duration::ZERO;
        }
        self.last_traffic.lock().unwrap_or_else(PoisonError::into_inner).elapsed()
    }
}

impl Lease {
    /// Takes `bytes` more, or fails if requests have no room for that.
    pub fn grow(&mut self, bytes: usize) -> Result<()> {
        self.connection.check_open()?;
        self.connection.registry.take_memory(&self.connection, bytes, self.purpose)?;
        self.bytes += bytes;
        Ok(())
    }

    /// Grows to `bytes` in all, unless it is that large already.
    pub fn grow_to(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.bytes { self.grow(bytes - self.bytes) } else { self.connection.check_open() }
    }

    /// Fails if `bytes` more would pass the limit even with no other request running.
    pub fn check_possible(&self, bytes: usize) -> Result<()> {
        self.connection.registry.check_alone(self.connection.held_bytes().saturating_add(bytes), self.purpose)
    }

    pub fn release(&mut self) {
        self.connection.registry.give_back_memory(&self.connection, std::mem::take(&mut self.bytes));
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.release();
    }
}

impl Drop for BusyGuard {
    fn drop(&mut self) {
        self.0.note_traffic();
        self.0.jobs.fetch_sub(1, Relaxed);
    }
}
