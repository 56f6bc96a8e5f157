//! Zeroed address space that costs memory only as it is used.

use std::io;
use std::ops::Range;

pub(crate) use system::Mapping;

/// A page is committed when it is first written.
#[cfg(unix)]
mod system {
    use memmap2::{MmapOptions, MmapRaw};

    use super::*;

    pub(crate) struct Mapping(MmapRaw);

    impl Mapping {
        pub fn reserve(len: usize) -> io::Result<Self> {
            let map = MmapOptions::new().len(len.max(1)).no_reserve_swap().map_anon()?;
            // Only advice: all works without huge pages.
            #[cfg(target_os = "linux")]
            let _ = map.advise(memmap2::Advice::HugePage);
            Ok(Self(map.into()))
        }

        pub fn commit(&self, _bytes: Range<usize>) -> io::Result<()> {
            Ok(())
        }

        #[inline(always)]
        pub fn start(&self) -> *mut u8 {
            self.0.as_mut_ptr()
        }
    }
}

/// Windows charges all that is committed, written or not, and commits memmap2's mappings whole.
#[cfg(windows)]
mod system {
    use windows_sys::Win32::System::Memory::{
        MEM_COMMIT, MEM_RELEASE, MEM_RESERVE, PAGE_READWRITE, VirtualAlloc, VirtualFree,
    };

    use super::*;

    pub(crate) struct Mapping(*mut u8);

    // SAFETY: it owns its memory, and hands out only a raw pointer.
    unsafe impl Send for Mapping {}
    // SAFETY: likewise.
    unsafe impl Sync for Mapping {}

    impl Mapping {
        pub fn reserve(len: usize) -> io::Result<Self> {
            allocate(std::ptr::null_mut(), len, MEM_RESERVE).map(Self)
        }

        /// Must come before `bytes` are read or written.
        pub fn commit(&self, bytes: Range<usize>) -> io::Result<()> {
            if !bytes.is_empty() {
                allocate(self.0.wrapping_add(bytes.start), bytes.len(), MEM_COMMIT)?;
            }
            Ok(())
        }

        #[inline(always)]
        pub fn start(&self) -> *mut u8 {
            self.0
        }
    }

    impl Drop for Mapping {
        fn drop(&mut self) {
            // SAFETY: this is the address that `reserve` got, and nothing borrows from it any more.
            unsafe { VirtualFree(self.0.cast(), 0, MEM_RELEASE) };
        }
    }

    fn allocate(at: *mut u8, len: usize, kind: u32) -> io::Result<*mut u8> {
        // SAFETY: neither reserving nor committing changes memory that is in use.
        let start = unsafe { VirtualAlloc(at.cast(), len.max(1), kind, PAGE_READWRITE) };
        if start.is_null() { Err(io::Error::last_os_error()) } else { Ok(start.cast()) }
    }
}
