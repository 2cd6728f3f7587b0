//! Device memory that sequences share, and the meter that counts it.

use std::any::Any;
use std::io::{self, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use shohin_backend::Stored;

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

/// Some pages or a state of a back end's, counted by reference. They are written only by a sequence that holds
/// them alone, and go back to the device with the last that holds them.
#[derive(Clone)]
pub struct Held(Arc<Metered>);

struct Metered {
    parts: Vec<Box<dyn Stored>>,
    bytes: usize,
    meter: KvMeter,
}

impl Drop for Metered {
    fn drop(&mut self) {
        self.meter.0.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

impl Held {
    pub fn new(parts: impl IntoIterator<Item: Stored>, bytes: usize, meter: &KvMeter) -> Self {
        meter.0.fetch_add(bytes, Ordering::Relaxed);
        let parts = parts.into_iter().map(|part| Box::new(part) as _).collect();
        Self(Arc::new(Metered { parts, bytes, meter: meter.clone() }))
    }

    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    pub fn bytes(&self) -> usize {
        self.0.bytes
    }

    pub fn get<T: Stored>(&self, part: usize) -> &T {
        (&*self.0.parts[part] as &dyn Any).downcast_ref().expect(FOREIGN)
    }

    pub fn get_mut<T: Stored>(&mut self, part: usize) -> &mut T {
        (&mut *self.parts_mut()[part] as &mut dyn Any).downcast_mut().expect(FOREIGN)
    }

    /// Takes over those parts of `other` that come after its own. Its size must have counted them already.
    pub fn complete_from(&mut self, other: &mut Self) {
        let parts = self.parts_mut();
        parts.extend(other.parts_mut().split_off(parts.len()));
    }

    pub fn write_to(&self, out: &mut dyn Write) -> io::Result<()> {
        self.0.parts.iter().try_for_each(|part| part.write_to(out))
    }

    pub fn read_from(&mut self, input: &mut dyn Read) -> io::Result<()> {
        self.parts_mut().iter_mut().try_for_each(|part| part.read_from(input))
    }

    fn parts_mut(&mut self) -> &mut Vec<Box<dyn Stored>> {
        &mut Arc::get_mut(&mut self.0).expect("it was reserved").parts
    }
}
