//! The interface between the executor and a GPU API.

use std::fmt;
use std::ops::Range;

use shohin_backend::Result;

use crate::Kernel;

/// The most buffers that a kernel binds.
pub const BINDINGS: usize = 10;
/// The most words in a kernel's `Params`. Every Vulkan device allows 32.
pub const PARAMS: usize = 28;

/// Identifies a device allocation. The executor chooses it.
pub type Id = u32;

/// A GPU API. The variants are in order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[expect(missing_docs, reason = "their names")]
pub enum Api {
    Cuda,
    Metal,
    Vulkan,
}

impl Api {
    /// Every API, in order of preference.
    pub const ALL: [Self; 3] = [Self::Cuda, Self::Metal, Self::Vulkan];
}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["CUDA", "Metal", "Vulkan"][*self as usize])
    }
}

/// Optimisations that the self-check turns off if they change any bit on a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FastPaths {
    /// Choose the product kernel by the number of rows, rather than use one kernel for all.
    pub kernels_by_rows: bool,
    /// Prefill on tensor cores.
    pub tensor_cores: bool,
    /// Record a list of launches that repeats, and replay it as a whole.
    pub replays: bool,
    /// Sum binary and ternary products in floats. The self-check turns it on where that is faster.
    pub float_sums: bool,
}

/// One run of a kernel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Launch {
    pub kernel: Kernel,
    pub groups: [u32; 3],
    pub bindings: [Id; BINDINGS],
    pub params: [u32; PARAMS],
}

/// A range of words in one allocation.
pub type Region = (Id, Range<usize>);

/// A GPU, as one API drives it. Calls take effect in order. Any error but out-of-memory means that the device is lost.
pub trait Device: Send {
    /// Allocates `words` zeroed words under `id`.
    fn allocate(&mut self, id: Id, words: usize) -> Result<()>;

    fn free(&mut self, id: Id);

    fn upload(&mut self, id: Id, first_word: usize, words: &[u32]) -> Result<()>;

    /// Compiles kernels now, rather than at their first launch.
    fn compile(&mut self, kernels: &[Kernel]) -> Result<()>;

    /// Runs `launches`, waits, and returns the `wanted` words. With `replays`, a list that recurs may be kept and run as a whole.
    /// Each [`Kernel::Count`] ends a command buffer.
    fn submit(&mut self, launches: &[Launch], replays: bool, wanted: &[Region]) -> Result<Vec<Vec<u32>>>;

    /// How many bind groups or CUDA graphs have been created.
    fn plans_made(&self) -> usize;

    /// The memory that can still be allocated, if the driver reports it.
    fn free_bytes(&self) -> Option<usize>;
}

/// What a device is, and what it can do.
#[derive(Clone)]
pub struct DeviceInfo {
    /// The API and the GPU's name, for display.
    pub title: String,
    /// The driver and compiler versions, on which results may depend.
    pub software: String,
    /// The size of the largest allocation.
    pub max_words: usize,
    pub has_tensor_cores: bool,
    /// Whether it is sure to have an instruction for byte dot products.
    pub has_byte_products: bool,
    /// Whether its driver is sure to report work that it did not finish.
    pub reports_lost_work: bool,
    /// Whether its memory is the host's.
    pub shares_memory: bool,
    /// Whether it only counts what is allocated and launched.
    pub is_dry_run: bool,
}
