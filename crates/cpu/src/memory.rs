//! Zeroed memory straight from the system, which costs nothing until it is touched.

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use shohin_backend::{Error, Result};
use shohin_platform::Pages;

pub const CACHE_LINE: usize = 64;

/// A value that starts on a cache line, so that no vector in it straddles two.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Aligned<T>(pub T);

// SAFETY: it has one field, for which zeros are valid.
unsafe impl<T: Zeroable> Zeroable for Aligned<T> {}

/// Memory with one owner, aligned to a cache line.
pub struct Block {
    mapping: Arc<Pages>,
    range: Range<usize>,
}

impl Block {
    /// A block in ordinary pages, for memory that may stay mostly untouched.
    pub fn new(bytes: usize) -> Result<Self> {
        Ok(Self { mapping: Arc::new(map(bytes)?), range: 0..bytes })
    }

    /// A block in huge pages, for memory that is read from end to end.
    pub fn huge(bytes: usize) -> Result<Self> {
        let Some(page) = Pages::HUGE.filter(|&page| bytes >= page) else { return Self::new(bytes) };
        let mapping = map(bytes + page)?;
        let start = mapping.start().align_offset(page);
        // The remainder stays in ordinary pages, since it would not fill a huge one.
        mapping.advise_streaming(start..start + bytes / page * page);
        Ok(Self { mapping: Arc::new(mapping), range: start..start + bytes })
    }

    pub fn len(&self) -> usize {
        self.range.len()
    }

    pub fn as_slice<T: Pod>(&self) -> &[T] {
        // SAFETY: the range is inside the mapping, aligned, initialised and part of no other block.
        unsafe { std::slice::from_raw_parts(self.start(), self.len() / size_of::<T>()) }
    }

    pub fn as_mut_slice<T: Pod>(&mut self) -> &mut [T] {
        // SAFETY: as in `as_slice`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len() / size_of::<T>()) }
    }

    /// # Safety
    /// Nothing else may use these elements while the result lives, not even through `as_slice`.
    #[expect(clippy::mut_from_ref, reason = "threads write different parts of blocks that they look up")]
    pub unsafe fn part_mut<T: Pod>(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.end <= self.len() / size_of::<T>());
        // SAFETY: the part is in bounds, and the caller vouches that it is not shared.
        unsafe { std::slice::from_raw_parts_mut(self.start::<T>().add(range.start), range.len()) }
    }

    fn start<T>(&self) -> *mut T {
        const { assert!(align_of::<T>() <= CACHE_LINE) };
        self.mapping.start().wrapping_add(self.range.start).cast()
    }
}

/// Hands out blocks side by side, so that matrices smaller than a huge page can share one.
#[derive(Default)]
pub struct Arena {
    free: Option<Block>,
}

impl Arena {
    const CHUNK: usize = if Pages::HUGE.is_some() { 256 << 20 } else { 0 };

    pub fn take(&mut self, bytes: usize) -> Result<Block> {
        let padded = bytes.next_multiple_of(CACHE_LINE);
        let free = match &mut self.free {
            Some(free) if free.len() >= padded => free,
            exhausted => exhausted.insert(Block::huge(padded.max(Self::CHUNK))?),
        };
        let start = free.range.start;
        free.range.start += padded;
        Ok(Block { mapping: free.mapping.clone(), range: start..start + bytes })
    }

    /// Undoes the last [`take`](Self::take).
    pub fn give_back(&mut self, mut block: Block) {
        block.as_mut_slice::<u8>().fill(0);
        let free = self.free.as_mut().expect("the block was taken");
        let end = block.range.end.next_multiple_of(CACHE_LINE);
        assert!(Arc::ptr_eq(&free.mapping, &block.mapping) && end == free.range.start);
        free.range.start = block.range.start;
    }
}

fn map(bytes: usize) -> Result<Pages> {
    Pages::new(bytes).ok_or(Error::OutOfMemory(bytes))
}

/// A slice that several threads write different parts of.
#[derive(Clone, Copy)]
pub struct Shared<'a, T> {
    slice: NonNull<[T]>,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it only gives access through `part`, whose callers keep the threads apart.
unsafe impl<T: Send> Sync for Shared<'_, T> {}

impl<'a, T> Shared<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { slice: slice.into(), borrow: PhantomData }
    }

    /// Where an element lies, for prefetching.
    #[inline(always)]
    pub fn address(&self, index: usize) -> *const u8 {
        self.slice.cast::<T>().as_ptr().wrapping_add(index).cast()
    }

    /// # Safety
    /// Nothing else may use these `len` elements while the result lives.
    #[inline(always)]
    pub unsafe fn part(&self, start: usize, len: usize) -> &'a mut [T] {
        assert!(start <= self.slice.len() && len <= self.slice.len() - start);
        // SAFETY: the part is in bounds, and the caller vouches that it is not shared.
        unsafe { std::slice::from_raw_parts_mut(self.slice.cast::<T>().as_ptr().add(start), len) }
    }

    /// # Safety
    /// Nothing may write these `len` elements while the result lives.
    pub unsafe fn read(&self, start: usize, len: usize) -> &'a [T] {
        assert!(start <= self.slice.len() && len <= self.slice.len() - start);
        // SAFETY: the part is in bounds, and the caller vouches that it does not change.
        unsafe { std::slice::from_raw_parts(self.slice.cast::<T>().as_ptr().add(start), len) }
    }
}
