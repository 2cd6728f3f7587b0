//! The tests run on the CPU, or on the GPU that `SHOHIN_TEST_DEVICE` names: `vulkan`, `metal` or `cuda`.

#![allow(dead_code, reason = "each test program uses some of it")]

use std::sync::LazyLock;

use shohin_cpu::{Cpu, Isa};
use shohin_engine::{Model, ModelLoader, Result};
use shohin_gpu::{Adapter, Api, Gpu};

static ADAPTER: LazyLock<Option<Adapter>> = LazyLock::new(|| {
    let name = std::env::var("SHOHIN_TEST_DEVICE").ok()?;
    let api = Api::ALL.into_iter().find(|api| api.to_string().eq_ignore_ascii_case(&name));
    Some(
        Adapter::all(api.as_slice())
            .into_iter()
            .next()
            .unwrap_or_else(|| panic!("there is no {name} device")),
    )
});

pub fn is_gpu() -> bool {
    ADAPTER.is_some()
}

/// A software GPU is too slow for every case of a long test. With `SHOHIN_TEST_BRIEF`, only one case in `when_brief`
/// runs.
pub fn stride(when_brief: usize) -> usize {
    if std::env::var_os("SHOHIN_TEST_BRIEF").is_some() { when_brief } else { 1 }
}

/// With every fast path, and no self-check that could hide a fault in one.
pub fn open_gpu() -> Gpu {
    let adapter = ADAPTER.as_ref().expect("SHOHIN_TEST_DEVICE names a GPU");
    adapter.open(&shohin_platform::cache_home().join("shohin"), 2).unwrap()
}

/// `isa` and `threads` are for the CPU.
pub fn load(
    loader: ModelLoader<'_>,
    isa: Option<Isa>,
    threads: usize,
    context: usize,
    step_rows: usize,
) -> Result<Box<dyn Model>> {
    // It is never dropped, since a driver may need thread-local values of its own for that.
    thread_local!(static GPU: &'static Gpu = Box::leak(Box::new(open_gpu())));
    match is_gpu() {
        true => loader.load(GPU.with(|gpu| gpu.sibling()), context, step_rows),
        false => loader.load(Cpu::new(isa, threads)?, context, step_rows),
    }
}
