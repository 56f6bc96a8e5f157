//! Large allocations, and buffers that several threads fill at once.

use std::io;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};

/// Hands out zeroed, cache-line-aligned buffers from large mappings.
///
/// Memory costs nothing until it is touched, and buffers lie back to back so that the kernel can
/// put them on huge pages: streaming weights through 4 KiB pages is bound by the page table.
#[derive(Default)]
pub struct Arena {
    slab: Option<Arc<MmapRaw>>,
    used: usize,
    allocated: usize,
}

impl Arena {
    const SLAB_BYTES: usize = 64 << 20;

    /// The size of all buffers handed out.
    pub fn allocated_bytes(&self) -> usize {
        self.allocated
    }

    pub(crate) fn allocate(&mut self, len: usize) -> io::Result<Buffer> {
        let slab = match &self.slab {
            Some(slab) if len <= slab.len().saturating_sub(self.used) => slab.clone(),
            _ => {
                let fresh = Buffer::new(len.max(Self::SLAB_BYTES))?.slab;
                self.used = 0;
                self.slab.insert(fresh).clone()
            }
        };
        let start = self.used;
        self.used += len.next_multiple_of(64);
        self.allocated += len;
        Ok(Buffer { slab, start, len })
    }
}

/// Sole owner of one range of a mapping.
pub(crate) struct Buffer {
    slab: Arc<MmapRaw>,
    start: usize,
    len: usize,
}

impl Buffer {
    /// A mapping of its own.
    pub fn new(len: usize) -> io::Result<Self> {
        let map = MmapOptions::new().len(len.max(1)).no_reserve_swap().map_anon()?;
        // Only advice: all works without huge pages.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self { slab: Arc::new(map.into()), start: 0, len })
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range is inside the mapping, and the arena gave it to this buffer alone.
        unsafe { std::slice::from_raw_parts(self.slab.as_ptr().add(self.start), self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.slab.as_mut_ptr().add(self.start), self.len) }
    }
}

/// A mutable slice that threads share on the promise that they write different elements.
pub(crate) struct Scatter<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: elements are reached only through `at`, whose callers keep threads apart.
unsafe impl<T: Send> Sync for Scatter<'_, T> {}

impl<'a, T> Scatter<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// A pointer to `len` elements at `offset`, checked to be in bounds. Whoever writes through
    /// it must be the only thread at those elements.
    #[inline(always)]
    pub fn at(&self, offset: usize, len: usize) -> *mut T {
        assert!(offset + len <= self.len);
        self.start.wrapping_add(offset)
    }
}

/// A vector of `len` elements that `fill` writes, without the cost of zeroing it first.
///
/// # Safety
/// `fill` must write every element, and read none that it has not written.
pub(crate) unsafe fn filled_vec<T: Copy>(len: usize, fill: impl FnOnce(&Scatter<T>)) -> Vec<T> {
    let mut values = Vec::with_capacity(len);
    fill(&Scatter { start: values.as_mut_ptr(), len, borrow: PhantomData });
    // SAFETY: the caller's promise.
    unsafe { values.set_len(len) };
    values
}
