//! Zeroed memory, aligned to at least a cache line.

pub use system::Pages;

#[cfg(not(target_family = "wasm"))]
mod system {
    use std::ops::Range;

    use memmap2::{MmapOptions, MmapRaw};

    /// An anonymous mapping, which takes no RAM until it is touched. Windows counts it against its commit limit at
    /// once.
    pub struct Pages(MmapRaw);

    impl Pages {
        /// The size of a huge page, if they can be requested. macOS and Windows have no such hint: Apple's pages are
        /// 16 KiB anyway, and Windows's large pages need a privilege and cannot be paged out.
        pub const HUGE: Option<usize> = if cfg!(target_os = "linux") { Some(2 << 20) } else { None };

        /// Maps `bytes` bytes. `None` if the system refuses.
        pub fn new(bytes: usize) -> Option<Self> {
            MmapOptions::new().len(bytes.max(1)).map_anon().ok().map(|mapping| Self(mapping.into()))
        }

        /// A pointer to the first byte. The caller must prevent data races.
        #[inline]
        pub fn start(&self) -> *mut u8 {
            self.0.as_mut_ptr()
        }

        /// Says that all threads will stream through a range, which should therefore have huge pages, spread over the
        /// NUMA nodes. It is only a hint: without it, memory streams slower.
        pub fn advise_streaming(&self, _bytes: Range<usize>) {
            #[cfg(target_os = "linux")]
            {
                let _ = self.0.advise_range(memmap2::Advice::HugePage, _bytes.start, _bytes.len());
                crate::numa::interleave(self.start().wrapping_add(_bytes.start), _bytes.len());
            }
        }
    }
}

#[cfg(target_family = "wasm")]
#[expect(unsafe_code, reason = "it stands in for memory mapping")]
mod system {
    use std::alloc::{Layout, alloc_zeroed, dealloc};
    use std::ops::Range;
    use std::ptr::NonNull;

    /// A heap allocation, since WebAssembly has no memory mapping.
    pub struct Pages(NonNull<u8>, Layout);

    // SAFETY: `Pages` owns its allocation, and gives out only a raw pointer.
    unsafe impl Send for Pages {}
    // SAFETY: a shared `Pages` gives out only a raw pointer, and never touches the memory itself.
    unsafe impl Sync for Pages {}

    impl Pages {
        /// There are no huge pages.
        pub const HUGE: Option<usize> = None;

        /// Allocates `bytes` bytes. `None` if the module's memory cannot grow that far.
        pub fn new(bytes: usize) -> Option<Self> {
            let layout = Layout::from_size_align(bytes.max(1), 64).ok()?;
            // SAFETY: the size is not zero.
            NonNull::new(unsafe { alloc_zeroed(layout) }).map(|start| Self(start, layout))
        }

        /// A pointer to the first byte. The caller must prevent data races.
        pub fn start(&self) -> *mut u8 {
            self.0.as_ptr()
        }

        /// Does nothing.
        pub fn advise_streaming(&self, _bytes: Range<usize>) {}
    }

    impl Drop for Pages {
        fn drop(&mut self) {
            // SAFETY: `new` allocated it with this layout.
            unsafe { dealloc(self.start(), self.1) }
        }
    }
}
