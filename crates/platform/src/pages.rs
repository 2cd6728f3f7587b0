//! Zeroed memory, aligned to at least a cache line.

pub use system::Pages;

#[cfg(not(target_family = "wasm"))]
mod system {
    use std::ops::Range;

    use memmap2::{MmapOptions, MmapRaw};

    /// Straight from the system, so it takes no RAM until it is touched. Windows counts it against its commit limit at once.
    pub struct Pages(MmapRaw);

    impl Pages {
        /// The size of a huge page, where they can be asked for. macOS and Windows have no such hint: Apple's pages are
        /// 16 KiB anyway, and Windows's large ones need a privilege and cannot be paged out.
        pub const HUGE: Option<usize> = if cfg!(target_os = "linux") { Some(2 << 20) } else { None };

        /// `None` if the system refuses.
        pub fn new(bytes: usize) -> Option<Self> {
            MmapOptions::new().len(bytes.max(1)).map_anon().ok().map(|mapping| Self(mapping.into()))
        }

        /// The first byte. Keeping readers and writers apart is up to the caller.
        pub fn start(&self) -> *mut u8 {
            self.0.as_mut_ptr()
        }

        /// Only a hint: without huge pages, memory streams a little slower.
        pub fn prefer_huge(&self, _bytes: Range<usize>) {
            #[cfg(target_os = "linux")]
            let _ = self.0.advise_range(memmap2::Advice::HugePage, _bytes.start, _bytes.len());
        }
    }
}

#[cfg(target_family = "wasm")]
#[expect(unsafe_code, reason = "it stands in for memory mapping")]
mod system {
    use std::alloc::{Layout, alloc_zeroed, dealloc};
    use std::ops::Range;
    use std::ptr::NonNull;

    /// From the heap, which is all that a module has.
    pub struct Pages(NonNull<u8>, Layout);

    // SAFETY: it owns its memory, and gives out only a raw pointer.
    unsafe impl Send for Pages {}
    // SAFETY: likewise.
    unsafe impl Sync for Pages {}

    impl Pages {
        /// There are no huge pages.
        pub const HUGE: Option<usize> = None;

        /// `None` if the memory cannot grow so far.
        pub fn new(bytes: usize) -> Option<Self> {
            let layout = Layout::from_size_align(bytes.max(1), 64).ok()?;
            // SAFETY: the size is not zero.
            NonNull::new(unsafe { alloc_zeroed(layout) }).map(|start| Self(start, layout))
        }

        /// The first byte. Keeping readers and writers apart is up to the caller.
        pub fn start(&self) -> *mut u8 {
            self.0.as_ptr()
        }

        /// Does nothing.
        pub fn prefer_huge(&self, _bytes: Range<usize>) {}
    }

    impl Drop for Pages {
        fn drop(&mut self) {
            // SAFETY: `new` allocated it with this layout.
            unsafe { dealloc(self.start(), self.1) }
        }
    }
}
