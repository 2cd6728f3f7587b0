//! A double of the CUDA driver. Memory and kernels live in `host.cpp`, a process that has AddressSanitizer.

#![allow(dead_code, reason = "each test program uses some of it")]

use std::collections::HashMap;
use std::io::{Read, Write, read_to_string};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use shohin_backend::{Error, Result};
use shohin_gpu::cuda::{self, Call, Driver, Handle};
use shohin_gpu::{Gpu, Kernel};
use twox_hash::XxHash3_128;

/// The commands that `host.cpp` understands.
enum Order {
    Allocate,
    Free,
    Upload,
    Download,
    Load,
    Launch,
    Wait,
}

/// A fault to inject. The strings are kernel names.
#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// The kernel does not fuse its multiply-adds.
    Rounding(&'static str),
    /// The kernel does nothing.
    Idle(&'static str),
    /// Graph capture fails.
    Graphs,
    /// Buffers are a little short.
    Overrun,
}

pub struct Emulator {
    host: Mutex<Child>,
    stderr: OnceLock<String>,
    faults: Vec<Fault>,
    /// Each captured graph, as encoded commands.
    graphs: Mutex<HashMap<Handle, Vec<u8>>>,
    pub replays: Arc<AtomicUsize>,
    pub memory: Arc<Mutex<CardMemory>>,
}

/// What the card has handed out.
#[derive(Default)]
pub struct CardMemory {
    /// Past this, allocations are refused.
    pub capacity: Option<usize>,
    pub peak: usize,
    sizes: HashMap<Handle, usize>,
}

impl CardMemory {
    pub fn used(&self) -> usize {
        self.sizes.values().sum()
    }
}

/// The result is kept, under a hash of what it is made from.
fn compile(source: &str, flags: &[&str]) -> PathBuf {
    let folder = std::env::var_os("SHOHIN_CI_CACHE")
        .map_or_else(|| env!("CARGO_TARGET_TMPDIR").into(), PathBuf::from)
        .join("emulated");
    let path = folder.join(format!("{:032x}", XxHash3_128::oneshot(format!("{flags:?}{source}").as_bytes())));
    if !path.exists() {
        std::fs::create_dir_all(&folder).unwrap();
        let scratch = tempfile::tempdir_in(&folder).unwrap();
        std::fs::write(scratch.path().join("source.cpp"), source).unwrap();
        let mut command = Command::new("g++");
        command.args([
            "source.cpp",
            "-std=c++17",
            "-O1",
            "-w",
            "-ffp-contract=off",
            "-fwrapv",
            "-fno-strict-aliasing",
        ]);
        command.args(["-fsanitize=address,alignment,bounds,shift-exponent", "-fno-sanitize-recover"]);
        assert!(command.args(flags).current_dir(&scratch).status().unwrap().success());
        std::fs::rename(scratch.path().join("a.out"), &path).unwrap();
    }
    path
}

fn encode(order: Order, numbers: [u64; 2], payload: &[u8]) -> Vec<u8> {
    [
        [order as u64, numbers[0], numbers[1], payload.len() as u64].map(u64::to_ne_bytes).as_flattened(),
        payload,
    ]
    .concat()
}

fn encode_calls(calls: &[Call]) -> Vec<u8> {
    let encode_call = |Call { function, blocks, threads, arguments }: &Call| {
        // NVIDIA's limits.
        assert!(*threads <= 1024 && !blocks.contains(&0) && blocks[1].max(blocks[2]) <= 65_535);
        let words = arguments.params.iter().chain(blocks).flat_map(|word| word.to_ne_bytes());
        let payload: Vec<_> =
            arguments.bindings.iter().flat_map(|address| address.to_ne_bytes()).chain(words).collect();
        encode(Order::Launch, [*function, u64::from(*threads)], &payload)
    };
    calls.iter().flat_map(encode_call).collect()
}

impl Emulator {
    pub fn start(faults: &[Fault]) -> Self {
        let mut command =
            Command::new(compile(include_str!("host.cpp"), &["-rdynamic", "-fcf-protection=none", "-ldl"]));
        command.env("ASAN_OPTIONS", "detect_leaks=0:detect_stack_use_after_return=0:redzone=512:symbolize=0");
        let host =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        Self {
            host: host.into(),
            stderr: OnceLock::new(),
            faults: faults.to_vec(),
            graphs: Mutex::default(),
            replays: Arc::default(),
            memory: Arc::default(),
        }
    }

    pub fn open(self) -> Gpu {
        cuda::open(self, "CUDA emulator".to_owned(), 2).unwrap()
    }

    /// Sends commands and reads the reply. If the host process has died, the error is its stderr.
    fn exchange(&self, orders: &[u8], reply: &mut [u8]) -> Result<()> {
        let host = &mut *self.host.lock().unwrap();
        let sent = host.stdin.as_mut().unwrap().write_all(orders);
        sent.and_then(|()| host.stdout.as_mut().unwrap().read_exact(reply)).map_err(|_| {
            Error::Lost(
                self.stderr.get_or_init(|| read_to_string(host.stderr.as_mut().unwrap()).unwrap()).clone(),
            )
        })
    }

    fn ask(&self, order: Order, number: u64, payload: &[u8]) -> Result<Handle> {
        let mut reply = [0; 8];
        self.exchange(&encode(order, [number, 0], payload), &mut reply).map(|()| u64::from_ne_bytes(reply))
    }
}

impl Driver for Emulator {
    fn software(&self) -> String {
        "g++".to_owned()
    }

    fn has_tensor_cores(&self) -> bool {
        true
    }

    fn shares_memory(&self) -> bool {
        false
    }

    fn allocate(&self, bytes: usize) -> Result<Handle> {
        let mut memory = self.memory.lock().unwrap();
        if memory.capacity.is_some_and(|capacity| memory.used() + bytes > capacity) {
            return Err(Error::OutOfMemory(bytes));
        }
        let shortfall = if self.faults.contains(&Fault::Overrun) { 16 } else { 0 };
        let address = self.ask(Order::Allocate, bytes as u64 - shortfall, &[])?;
        memory.sizes.insert(address, bytes);
        memory.peak = memory.peak.max(memory.used());
        Ok(address)
    }

    fn free(&self, address: Handle) {
        self.memory.lock().unwrap().sizes.remove(&address);
        let _ = self.exchange(&encode(Order::Free, [address, 0], &[]), &mut []);
    }

    fn upload(&self, address: Handle, words: &[u32]) -> Result<()> {
        self.exchange(
            &encode(
                Order::Upload,
                [address, 0],
                &Vec::from_iter(words.iter().flat_map(|word| word.to_ne_bytes())),
            ),
            &mut [],
        )
    }

    fn download(&self, address: Handle, words: &mut [u32]) -> Result<()> {
        let mut bytes = vec![0; size_of_val(words)];
        self.exchange(&encode(Order::Download, [address, bytes.len() as u64], &[]), &mut bytes)?;
        words
            .iter_mut()
            .zip(bytes.as_chunks().0)
            .for_each(|(word, &bytes)| *word = u32::from_ne_bytes(bytes));
        Ok(())
    }

    fn load(&self, kernel: Kernel) -> Result<Handle> {
        let name = kernel.name();
        let spoiler = self.faults.iter().find_map(|fault| match fault {
            Fault::Rounding(faulty) if *faulty == name => Some("#define fmaf(a, b, c) (a * b + c)"),
            Fault::Idle(faulty) if *faulty == name => Some("#define let_next_start() return"),
            _ => None,
        });
        let entry = format!("extern \"C\" void enter(const Arguments* arguments) {{ {name}(*arguments); }}");
        let source =
            [include_str!("builtins.h"), spoiler.unwrap_or(""), &cuda::translate(kernel), &entry].join("\n");
        let library = compile(&source, &["-shared", "-fPIC"]);
        self.ask(Order::Load, 0, Path::as_os_str(&library).as_encoded_bytes())
    }

    fn launch(&self, calls: &[Call]) -> Result<()> {
        self.exchange(&encode_calls(calls), &mut [])
    }

    fn capture(&self, calls: &[Call]) -> Result<Handle> {
        if self.faults.contains(&Fault::Graphs) {
            return Err(Error::Lost("capture is not permitted".to_owned()));
        }
        let mut graphs = self.graphs.lock().unwrap();
        let graph = graphs.keys().max().map_or(1, |last| last + 1);
        graphs.insert(graph, encode_calls(calls));
        Ok(graph)
    }

    fn replay(&self, graph: Handle) -> Result<()> {
        self.replays.fetch_add(1, Ordering::Relaxed);
        self.exchange(&self.graphs.lock().unwrap()[&graph], &mut [])
    }

    fn discard(&self, graph: Handle) {
        self.graphs.lock().unwrap().remove(&graph).unwrap();
    }

    fn wait(&self) -> Result<()> {
        self.ask(Order::Wait, 0, &[]).map(drop)
    }

    fn free_bytes(&self) -> Option<usize> {
        let memory = self.memory.lock().unwrap();
        Some(memory.capacity? - memory.used())
    }
}

impl Drop for Emulator {
    fn drop(&mut self) {
        // Waiting closes its input, which ends it.
        self.host.get_mut().unwrap().wait().unwrap();
    }
}
