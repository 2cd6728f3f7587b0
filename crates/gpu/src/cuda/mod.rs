//! NVIDIA's cards, through CUDA. A list of launches that recurs is captured as a graph, and from then on replayed.

mod compile;
mod driver;
mod embedded;
mod translate;

use std::collections::{HashMap, VecDeque};
use std::thread;

use shohin_backend::{Error, Result};

pub use self::compile::{Compiled, Nvrtc, Target};
pub(crate) use self::driver::{Card, cards};
pub use self::embedded::{bundle, is_bundle_current};
pub use self::translate::translate;
use crate::device::{BINDINGS, Device, DeviceInfo, Id, Launch, PARAMS, Region};
use crate::{Gpu, Kernel};

/// Kernels count words in 32 bits.
const MAX_WORDS: usize = 1 << 31;
/// How many launch lists are remembered for replay. Each draft length makes a different list.
const MAX_LISTS: usize = 96;
/// Fewer launches are as quick without a graph.
const MIN_GRAPH_LAUNCHES: usize = 4;

/// An address, a kernel or a graph on the card.
pub type Handle = u64;

/// The one parameter of every kernel.
#[repr(C)]
pub struct Arguments {
    /// The device address of each binding.
    pub bindings: [Handle; BINDINGS],
    /// The kernel's `Params`, padded with zeros.
    pub params: [u32; PARAMS],
}

/// One launch, in the driver's terms.
pub struct Call {
    /// The kernel.
    pub function: Handle,
    /// The size of the grid, in blocks.
    pub blocks: [u32; 3],
    /// The threads in a block.
    pub threads: u32,
    /// The kernel's parameter.
    pub arguments: Arguments,
}

/// The CUDA calls that the back end makes, all on one stream. Tests implement it to run the kernels on CPU threads.
pub trait Driver: Send + Sync + 'static {
    /// The driver and the compiler, whose versions the bits may depend on.
    fn software(&self) -> String;

    /// Whether the card has int8 tensor cores.
    fn has_tensor_cores(&self) -> bool;

    /// Whether the card's memory is the host's.
    fn shares_memory(&self) -> bool;

    /// Allocates zeroed memory.
    fn allocate(&self, bytes: usize) -> Result<Handle>;

    /// Frees memory that no launch is using.
    fn free(&self, address: Handle);

    /// Copies `words` to the card. They may be changed as soon as this returns.
    fn upload(&self, address: Handle, words: &[u32]) -> Result<()>;

    /// Waits for all earlier work, and copies words from the card.
    fn download(&self, address: Handle, words: &mut [u32]) -> Result<()>;

    /// Compiles and loads a kernel. Several threads may do so at once.
    fn load(&self, kernel: Kernel) -> Result<Handle>;

    /// Launches the calls in order, without waiting.
    fn launch(&self, calls: &[Call]) -> Result<()>;

    /// Records the calls as a graph, without running them.
    fn capture(&self, calls: &[Call]) -> Result<Handle>;

    /// Starts a graph.
    fn replay(&self, graph: Handle) -> Result<()>;

    /// Destroys a graph that is not running.
    fn discard(&self, graph: Handle);

    /// Waits for all that has been started.
    fn wait(&self) -> Result<()>;

    /// The card's free memory.
    fn free_bytes(&self) -> Option<usize>;
}

/// A back end on `driver`, not yet checked.
pub fn open(driver: impl Driver, title: String, threads: usize) -> Result<Gpu> {
    let device_info = DeviceInfo {
        title,
        software: driver.software(),
        max_words: MAX_WORDS,
        has_tensor_cores: driver.has_tensor_cores(),
        has_byte_products: true,
        reports_lost_work: true,
        shares_memory: driver.shares_memory(),
        is_dry_run: false,
    };
    let device = CudaDevice {
        driver,
        threads,
        addresses: HashMap::new(),
        functions: HashMap::new(),
        lists: VecDeque::new(),
        graphs_made: 0,
        graphs_fit: true,
    };
    Gpu::new(Box::new(device), device_info, threads)
}

struct CudaDevice<D: Driver> {
    driver: D,
    threads: usize,
    addresses: HashMap<Id, Handle>,
    functions: HashMap<Kernel, Handle>,
    /// Recent launch lists, the latest first. A list gets a graph the second time that it is seen.
    lists: VecDeque<(Vec<Launch>, Option<Handle>)>,
    graphs_made: usize,
    graphs_fit: bool,
}

impl<D: Driver> CudaDevice<D> {
    fn calls(&mut self, launches: &[Launch]) -> Result<Vec<Call>> {
        self.compile(&Vec::from_iter(launches.iter().map(|launch| launch.kernel)))?;
        let call = |launch: &Launch| Call {
            function: self.functions[&launch.kernel],
            blocks: launch.groups,
            threads: launch.kernel.threads() as u32,
            arguments: Arguments {
                bindings: launch.bindings.map(|id| self.addresses[&id]),
                params: launch.params,
            },
        };
        Ok(launches.iter().map(call).collect())
    }

    /// The graph for `launches`, unless they are new.
    fn graph(&mut self, launches: &[Launch]) -> Result<Option<Handle>> {
        let known = self
            .lists
            .iter()
            .position(|(list, _)| list == launches)
            .and_then(|index| self.lists.remove(index));
        let (list, graph) = match known {
            None => (launches.to_vec(), None),
            Some((list, None)) => {
                let calls = self.calls(launches)?;
                let outcome = self.driver.capture(&calls);
                if let Err(Error::OutOfMemory(_)) = outcome {
                    log::warn!(
                        "the card has no memory left for graphs, so steps are launched the slower way"
                    );
                    self.graphs_fit = false;
                    self.forget_lists(|_| true);
                    return Ok(None);
                }
                self.graphs_made += 1;
                (list, Some(outcome?))
            }
            Some(entry) => entry,
        };
        self.lists.push_front((list, graph));
        if self.lists.len() > MAX_LISTS
            && let Some((_, Some(oldest))) = self.lists.pop_back()
        {
            self.driver.discard(oldest);
        }
        Ok(graph)
    }

    fn forget_lists(&mut self, is_stale: impl Fn(&[Launch]) -> bool) {
        self.lists.retain(|(list, graph)| {
            let is_stale = is_stale(list);
            if is_stale && let Some(graph) = *graph {
                self.driver.discard(graph);
            }
            !is_stale
        });
    }
}

impl<D: Driver> Device for CudaDevice<D> {
    fn allocate(&mut self, id: Id, words: usize) -> Result<()> {
        self.addresses.insert(id, self.driver.allocate(4 * words)?);
        Ok(())
    }

    fn free(&mut self, id: Id) {
        self.forget_lists(|list| list.iter().any(|launch| launch.bindings.contains(&id)));
        if let Some(address) = self.addresses.remove(&id) {
            self.driver.free(address);
        }
    }

    fn upload(&mut self, id: Id, first_word: usize, words: &[u32]) -> Result<()> {
        self.driver.upload(self.addresses[&id] + 4 * first_word as u64, words)
    }

    fn compile(&mut self, kernels: &[Kernel]) -> Result<()> {
        let mut missing = Vec::new();
        for kernel in kernels.iter().filter(|kernel| !self.functions.contains_key(kernel)) {
            if !missing.contains(kernel) {
                missing.push(*kernel);
            }
        }
        let (driver, missing, threads) = (&self.driver, &missing, self.threads.min(missing.len()));
        let load_share = |first: usize| -> Result<Vec<_>> {
            missing
                .iter()
                .skip(first)
                .step_by(threads)
                .map(|&kernel| Ok((kernel, driver.load(kernel)?)))
                .collect()
        };
        thread::scope(|scope| {
            let shares: Vec<_> = (0..threads).map(|first| scope.spawn(move || load_share(first))).collect();
            shares.into_iter().try_for_each(|share| {
                share.join().expect("loading does not panic").map(|loaded| self.functions.extend(loaded))
            })
        })
    }

    fn submit(&mut self, launches: &[Launch], replays: bool, wanted: &[Region]) -> Result<Vec<Vec<u32>>> {
        let graph = if replays && self.graphs_fit && launches.len() >= MIN_GRAPH_LAUNCHES {
            self.graph(launches)?
        } else {
            None
        };
        match graph {
            Some(graph) => self.driver.replay(graph)?,
            None => self.calls(launches).and_then(|calls| self.driver.launch(&calls))?,
        }
        let download = |(id, range): &Region| {
            let mut words = vec![0; range.len()];
            self.driver.download(self.addresses[id] + 4 * range.start as u64, &mut words).map(|()| words)
        };
        let results = wanted.iter().map(download).collect();
        self.driver.wait().and(results)
    }

    fn plans_made(&self) -> usize {
        self.graphs_made
    }

    fn free_bytes(&self) -> Option<usize> {
        self.driver.free_bytes()
    }
}

impl<D: Driver> Drop for CudaDevice<D> {
    fn drop(&mut self) {
        self.forget_lists(|_| true);
        self.addresses.values().for_each(|&address| self.driver.free(address));
    }
}
