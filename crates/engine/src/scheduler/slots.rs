//! The limit on the requests that run or wait.

use std::sync::{Arc, Mutex, PoisonError};

use crate::{Error, Result};

pub struct QueueSlots {
    limit: usize,
    /// The owner of each slot in use.
    owners: Arc<Mutex<Vec<usize>>>,
}

/// One slot among the running and waiting requests. Choices that were asked for together hold clones of one slot, and
/// count as one request for fairness. Dropping the last clone frees it.
#[derive(Clone)]
pub struct QueueSlot(Arc<SlotGuard>);

struct SlotGuard {
    owner: usize,
    owners: Arc<Mutex<Vec<usize>>>,
}

impl QueueSlots {
    pub fn new(limit: usize) -> Self {
        Self { limit, owners: Arc::default() }
    }

    /// An owner with no slot gets one even past the limit, so that no owner can shut the others out.
    pub fn take(&self, owner: usize) -> Result<QueueSlot> {
        let mut owners = self.owners.lock().unwrap_or_else(PoisonError::into_inner);
        if owners.len() >= self.limit && owners.contains(&owner) {
            return Err(Error::Busy(owners.len()));
        }
        owners.push(owner);
        Ok(QueueSlot(Arc::new(SlotGuard { owner, owners: self.owners.clone() })))
    }
}

impl QueueSlot {
    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Drop for SlotGuard {
    fn drop(&mut self) {
        let mut owners = self.owners.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(index) = owners.iter().position(|&owner| owner == self.owner) {
            owners.swap_remove(index);
        }
    }
}
