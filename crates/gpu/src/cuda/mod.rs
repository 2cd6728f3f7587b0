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
use crate::device::{BINDINGS, Device, Facts, Id, Launch, PARAMS, Region};
use crate::{Gpu, Kernel};

/// Kernels count words in 32 bits.
const MOST_WORDS: usize = 1 << 31;
/// Drafts of each length make a list of their own.
const MOST_LISTS: usize = 96;
/// Fewer launches are as quick without a graph.
const LEAST_GRAPH_LAUNCHES: usize = 4;

/// An address, a kernel or a graph on the card.
pub type Handle = u64;

/// What every kernel takes.
#[repr(C)]
pub struct Arguments {
    /// Addresses.
    pub bindings: [Handle; BINDINGS],
    /// Its `Params`, and zeros after them.
    pub params: [u32; PARAMS],
}

/// One launch, in the driver's terms.
pub struct Call {
    /// The kernel.
    pub function: Handle,
    /// The grid.
    pub blocks: [u32; 3],
    /// Those of a block.
    pub threads: u32,
    /// Its one parameter.
    pub arguments: Arguments,
}

/// The calls that are made of CUDA, all on one stream. A test has its own, which runs the kernels on CPU threads.
pub trait Driver: Send + Sync + 'static {
    /// The driver and the compiler, whose versions the bits may depend on.
    fn software(&self) -> String;

    /// Whether it can multiply bytes on them.
    fn has_tensor_cores(&self) -> bool;

    /// Zeros.
    fn allocate(&self, bytes: usize) -> Result<Handle>;

    /// Nothing is using it.
    fn free(&self, address: Handle);

    /// `words` may change as soon as this returns.
    fn upload(&self, address: Handle, words: &[u32]) -> Result<()>;

    /// Once all that came before has run.
    fn download(&self, address: Handle, words: &mut [u32]) -> Result<()>;

    /// Compiles and loads a kernel. Several threads may do so at once.
    fn load(&self, kernel: Kernel) -> Result<Handle>;

    /// Starts these in order.
    fn launch(&self, calls: &[Call]) -> Result<()>;

    /// Makes a graph of these, and does not run them.
    fn capture(&self, calls: &[Call]) -> Result<Handle>;

    /// Starts a graph.
    fn replay(&self, graph: Handle) -> Result<()>;

    /// Nothing is using it.
    fn discard(&self, graph: Handle);

    /// Waits for all that has been started.
    fn wait(&self) -> Result<()>;

    /// On the card.
    fn free_bytes(&self) -> Option<usize>;
}

/// A back end on `driver`, not yet checked.
pub fn open(driver: impl Driver, title: String, threads: usize) -> Result<Gpu> {
    let facts = Facts {
        title,
        software: driver.software(),
        most_words: MOST_WORDS,
        has_tensor_cores: driver.has_tensor_cores(),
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
    Gpu::new(Box::new(device), facts, threads)
}

struct CudaDevice<D: Driver> {
    driver: D,
    threads: usize,
    addresses: HashMap<Id, Handle>,
    functions: HashMap<Kernel, Handle>,
    /// The latest first. Each has a graph if it has come twice.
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
        if self.lists.len() > MOST_LISTS {
            self.lists
                .pop_back()
                .and_then(|(_, graph)| graph)
                .into_iter()
                .for_each(|graph| self.driver.discard(graph));
        }
        Ok(graph)
    }

    fn forget_lists(&mut self, is_stale: impl Fn(&[Launch]) -> bool) {
        self.lists.retain(|(list, graph)| {
            let is_stale = is_stale(list);
            graph.iter().filter(|_| is_stale).for_each(|&graph| self.driver.discard(graph));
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
        self.addresses.remove(&id).into_iter().for_each(|address| self.driver.free(address));
    }

    fn upload(&mut self, id: Id, first_word: usize, words: &[u32]) -> Result<()> {
        self.driver.upload(self.addresses[&id] + 4 * first_word as u64, words)
    }

    fn compile(&mut self, kernels: &[Kernel]) -> Result<()> {
        let mut missing = Vec::new();
        for kernel in kernels.iter().filter(|kernel| !self.functions.contains_key(kernel)) {
            missing.extend((!missing.contains(kernel)).then_some(*kernel));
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
        let graph = if replays && self.graphs_fit && launches.len() >= LEAST_GRAPH_LAUNCHES {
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
