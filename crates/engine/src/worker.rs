//! A thread that is joined on drop.

use std::thread::JoinHandle;

pub struct JoinOnDrop(Option<JoinHandle<()>>);

impl JoinOnDrop {
    pub fn new(thread: JoinHandle<()>) -> Self {
        Self(Some(thread))
    }

    pub fn is_running(&self) -> bool {
        self.0.as_ref().is_some_and(|thread| !thread.is_finished())
    }
}

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        // If it panicked, that has been reported.
        if let Some(thread) = self.0.take() {
            let _ = thread.join();
        }
    }
}
