//! The little that the executor needs of a device.

use std::ops::Range;

use shohin_backend::Result;

use crate::Kernel;

/// The most buffers that a kernel binds.
pub const BINDINGS: usize = 10;
/// The most words in its `Params`. Every Vulkan device takes 32.
pub const PARAMS: usize = 28;

/// Names a piece of device memory. The executor chooses it.
pub type Id = u32;

/// One run of a kernel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Launch {
    pub kernel: Kernel,
    pub groups: [u32; 3],
    pub bindings: [Id; BINDINGS],
    pub params: [u32; PARAMS],
}

/// Some words of one piece of memory.
pub type Region = (Id, Range<usize>);

/// Everything happens in the order in which it is asked for. Any error but a lack of memory means that the device is lost.
pub trait Device: Send {
    /// Gives `id` so many words, all zero.
    fn allocate(&mut self, id: Id, words: usize) -> Result<()>;

    fn free(&mut self, id: Id);

    fn upload(&mut self, id: Id, first_word: usize, words: &[u32]) -> Result<()>;

    /// Makes kernels ready, which otherwise happens as each is first launched.
    fn compile(&mut self, kernels: &[Kernel]) -> Result<()>;

    /// Runs `launches`, waits, and returns the `wanted` words. With `replays`, a list that recurs may be kept and run as a whole.
    fn submit(&mut self, launches: &[Launch], replays: bool, wanted: &[Region]) -> Result<Vec<Vec<u32>>>;

    /// The bind groups or graphs that it has made.
    fn plans_made(&self) -> usize;

    /// If it can tell.
    fn free_bytes(&self) -> Option<usize>;
}

/// What a device is, and what it can do.
#[derive(Clone)]
pub struct Facts {
    /// The interface and the hardware, for people.
    pub title: String,
    /// Whatever else its bits may depend on.
    pub software: String,
    /// Of one piece of memory.
    pub most_words: usize,
    pub has_tensor_cores: bool,
}
