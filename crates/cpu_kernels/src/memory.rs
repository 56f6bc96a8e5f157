//! Large allocations, and buffers that several threads fill at once.

use std::io;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use crate::mapping::Mapping;

/// Hands out zeroed, cache-line-aligned buffers from large mappings.
///
/// Buffers lie back to back so that the kernel can put them on huge pages: streaming weights
/// through 4 KiB pages is bound by the page table.
#[derive(Default)]
pub struct Arena {
    /// With the bytes of it that are not handed out.
    slab: Option<(Arc<Mapping>, Range<usize>)>,
    allocated: usize,
}

impl Arena {
    const SLAB_BYTES: usize = 64 << 20;

    /// The size of all buffers handed out.
    pub fn allocated_bytes(&self) -> usize {
        self.allocated
    }

    pub(crate) fn allocate(&mut self, len: usize) -> io::Result<Buffer> {
        let (slab, free) = match self.slab.take().filter(|(_, free)| len <= free.len()) {
            Some(current) => current,
            None => {
                let size = len.max(Self::SLAB_BYTES);
                (Arc::new(Mapping::reserve(size)?), 0..size)
            }
        };
        self.slab = Some((slab.clone(), free.start + len.next_multiple_of(64)..free.end));
        self.allocated += len;
        let mut buffer = Buffer { slab, start: free.start, len: 0, capacity: len };
        buffer.grow_to(len)?;
        Ok(buffer)
    }
}

/// Sole owner of one range of a mapping, of which it has committed the first `len` bytes.
pub(crate) struct Buffer {
    slab: Arc<Mapping>,
    start: usize,
    len: usize,
    capacity: usize,
}

impl Buffer {
    /// Empty, in a mapping of its own.
    pub fn with_capacity(capacity: usize) -> io::Result<Self> {
        Ok(Self { slab: Arc::new(Mapping::reserve(capacity)?), start: 0, len: 0, capacity })
    }

    /// Adds zeros if it is shorter than `len`.
    pub fn grow_to(&mut self, len: usize) -> io::Result<()> {
        assert!(len <= self.capacity);
        self.slab.commit(self.start + self.len..self.start + len)?;
        self.len = self.len.max(len);
        Ok(())
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range is committed, and the arena gave it to this buffer alone.
        unsafe { std::slice::from_raw_parts(self.slab.start().add(self.start), self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.slab.start().add(self.start), self.len) }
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
