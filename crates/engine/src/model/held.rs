//! Device memory that sequences share, and the meter that counts it.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

const FOREIGN: &str = "the sequence is another model's";

/// The bytes in those pages and states of a model that some sequence holds.
#[derive(Clone, Debug, Default)]
pub struct KvMeter(Arc<AtomicUsize>);

impl KvMeter {
    /// The reading.
    pub fn bytes(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }
}

/// Something of a back end's, counted by reference. It is written only by a sequence that holds it alone,
/// and goes back to the device with the last that holds it.
#[derive(Clone, Debug)]
pub struct Held(Arc<Metered>);

#[derive(Debug)]
struct Metered {
    contents: Box<dyn Any + Send + Sync>,
    bytes: usize,
    meter: KvMeter,
}

impl Drop for Metered {
    fn drop(&mut self) {
        self.meter.0.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

impl Held {
    pub fn new(contents: impl Any + Send + Sync, bytes: usize, meter: &KvMeter) -> Self {
        meter.0.fetch_add(bytes, Ordering::Relaxed);
        Self(Arc::new(Metered { contents: Box::new(contents), bytes, meter: meter.clone() }))
    }

    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    pub fn get<T: Any>(&self) -> &T {
        self.0.contents.downcast_ref().expect(FOREIGN)
    }

    pub fn get_mut<T: Any>(&mut self) -> &mut T {
        Arc::get_mut(&mut self.0).expect("it was reserved").contents.downcast_mut().expect(FOREIGN)
    }
}
