//! Reference-counted device memory for KV, and the meter that counts it.

use std::any::Any;
use std::io::{self, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use shohin_backend::Persistent;

const WRONG_MODEL: &str = "the sequence is another model's";

/// Counts the bytes in a model's live KV pages and recurrent states.
#[derive(Clone, Debug, Default)]
pub struct KvMeter(Arc<AtomicUsize>);

impl KvMeter {
    /// Bytes in use.
    pub fn bytes(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }
}

/// A KV page or a recurrent state on the device, shared by reference count. It can be written only while unshared, and
/// is freed with its last holder.
#[derive(Clone)]
pub struct SharedKv(Arc<Metered>);

struct Metered {
    parts: Vec<Box<dyn Persistent>>,
    bytes: usize,
    meter: KvMeter,
}

impl Drop for Metered {
    fn drop(&mut self) {
        self.meter.0.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

impl SharedKv {
    pub fn new(parts: impl IntoIterator<Item: Persistent>, bytes: usize, meter: &KvMeter) -> Self {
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

    pub fn get<T: Persistent>(&self, part: usize) -> &T {
        (&*self.0.parts[part] as &dyn Any).downcast_ref().expect(WRONG_MODEL)
    }

    pub fn get_mut<T: Persistent>(&mut self, part: usize) -> &mut T {
        (&mut *self.parts_mut()[part] as &mut dyn Any).downcast_mut().expect(WRONG_MODEL)
    }

    /// Moves over the parts of `other` that this lacks. The size given to [`new`](Self::new) must include them.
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

    fn parts_mut(&mut self) -> &mut Vec<Box<dyn Persistent>> {
        &mut Arc::get_mut(&mut self.0).expect("it was reserved").parts
    }
}
