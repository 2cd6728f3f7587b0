//! Decoding on the CPU must not allocate for each layer. The counter is global, so this test has a file to itself.

#![expect(unsafe_code, reason = "an allocator cannot be written without it")]

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};

use common::{load_on, logits_one_by_one};
use shohin_cpu::Cpu;
use shohin_formats::BlockType;
use shohin_testkit::TinyModel;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call is passed on to the system's allocator as it is.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn more_layers_take_no_more_allocations() {
    // A starting worker thread allocates when it pleases, hence the least of a few runs.
    let allocations = |layers| {
        let file = TinyModel { layers, rotation: Some(64), ..TinyModel::new(BlockType::Q2_0).hybrid() }
            .gguf()
            .open()
            .unwrap();
        let mut model = load_on(Cpu::new(None, 2).unwrap(), &file, Default::default());
        let count_one_run = |_| {
            let before = ALLOCATIONS.load(Ordering::Relaxed);
            logits_one_by_one(&mut *model, &[1; 20]);
            ALLOCATIONS.load(Ordering::Relaxed) - before
        };
        (0..4).map(count_one_run).min()
    };
    assert_eq!(allocations(9), allocations(2));
}
