//! A thread that is joined on drop.

use std::thread::JoinHandle;

pub struct JoinOnDrop<T = ()>(Option<JoinHandle<T>>);

impl<T> JoinOnDrop<T> {
    pub fn new(thread: JoinHandle<T>) -> Self {
        Self(Some(thread))
    }

    pub fn is_running(&self) -> bool {
        self.0.as_ref().is_some_and(|thread| !thread.is_finished())
    }

    /// The thread's result. `None` if it was joined before, or if it panicked, which has been reported.
    pub fn join(&mut self) -> Option<T> {
        self.0.take()?.join().ok()
    }
}

impl<T> Drop for JoinOnDrop<T> {
    fn drop(&mut self) {
        self.join();
    }
}
