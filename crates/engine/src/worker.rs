//! A thread that is waited for.

use std::thread::JoinHandle;

/// Joins on drop.
pub struct Worker(Option<JoinHandle<()>>);

impl Worker {
    pub fn new(thread: JoinHandle<()>) -> Self {
        Self(Some(thread))
    }

    pub fn is_running(&self) -> bool {
        self.0.as_ref().is_some_and(|thread| !thread.is_finished())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // If it panicked, that has been reported.
        let _ = self.0.take().map(JoinHandle::join);
    }
}
