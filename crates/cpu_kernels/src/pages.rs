//! The memory in which sequences keep what they have computed: pages of one size.
//!
//! What needs more than a page takes a *bundle* of them, which goes by the number of its first. A
//! page by itself is a bundle of one. So keys, windows and states can all draw on one budget.

use std::io;
use std::ops::Range;

use crate::Cpu;
use crate::memory::{Buffer, Scatter};
use crate::tile::EvenSplit;

/// Pages are touched and copied in pieces of this size, since one can take megabytes.
const PIECE_BYTES: usize = 16 << 10;

/// Where one piece of a layer, such as a head, lies in every bundle of its kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Area {
    /// Which of the bundle's pages.
    pub member: usize,
    /// Within that page, in 32-bit words.
    pub start: usize,
    pub words: usize,
}

/// A page takes memory once it is first used.
pub struct Pages {
    memory: Buffer,
    directory: Directory,
    /// No page from this one on has been written.
    first_untouched: usize,
}

struct Directory {
    page_words: usize,
    pages: Vec<Page>,
}

#[derive(Clone, Default)]
struct Page {
    /// The kind of its last bundle, and its place in that.
    layout: Option<(u8, usize)>,
    /// The pages after it in its bundle, if it is the first.
    others: Vec<u32>,
}

impl Directory {
    #[inline(always)]
    fn locate(&self, bundle: u32, area: Area) -> usize {
        let page = match area.member {
            0 => bundle,
            member => self.pages[bundle as usize].others[member - 1],
        };
        assert!(area.start + area.words <= self.page_words);
        page as usize * self.page_words + area.start
    }

    fn members(&self, bundle: u32) -> impl Iterator<Item = u32> {
        let others = self.pages.get(bundle as usize).map_or(&[][..], |page| &page.others);
        std::iter::once(bundle).chain(others.iter().copied())
    }
}

impl Pages {
    pub fn new(page_words: usize, count: usize) -> io::Result<Self> {
        let directory = Directory { page_words, pages: Vec::new() };
        let memory = Buffer::with_capacity(count * page_words * 4)?;
        Ok(Self { memory, directory, first_untouched: 0 })
    }

    /// Makes a bundle of `pages`.
    ///
    /// Attention multiplies stale entries by zero, and what another layout left may read as NaN. So
    /// if the bundle is to be `read_stale`, pages that served another `kind` are cleared.
    pub fn bundle(&mut self, pages: &[u32], kind: u8, read_stale: bool) {
        for (member, &page) in pages.iter().enumerate() {
            self.commit(page as usize + 1);
            let (known, page) = (&mut self.directory.pages, page as usize);
            known.resize(known.len().max(page + 1), Page::default());
            known[page].others = if member == 0 { pages[1..].to_vec() } else { Vec::new() };
            let before = known[page].layout.replace((kind, member));
            if read_stale && before.is_some_and(|layout| layout != (kind, member)) {
                let bytes = self.bytes_of(page..page + 1);
                self.memory[bytes].fill(0);
            }
        }
    }

    /// Takes the memory for bundles that are about to be written, on all threads. Left to the
    /// writes, the page faults would come one after another, with the other threads waiting.
    pub fn fault_in(&mut self, cpu: &Cpu, bundles: impl IntoIterator<Item = u32>) {
        const SYSTEM_PAGE_BYTES: usize = 4096;
        let fresh = self.touch(bundles);
        let bytes = self.bytes_of(fresh);
        let mut pieces: Vec<_> = self.memory[bytes].chunks_mut(PIECE_BYTES).collect();
        cpu.pool.for_each_chunk(&mut pieces, 1, |_, piece| {
            piece[0].iter_mut().step_by(SYSTEM_PAGE_BYTES).for_each(|byte| *byte = 0);
        });
    }

    /// Between two different bundles of one kind.
    pub fn copy(&mut self, cpu: &Cpu, from: u32, to: u32) {
        self.fault_in(cpu, [to]);
        let (directory, len) = (&self.directory, self.directory.page_words * 4);
        let pairs: Vec<_> = directory.members(from).zip(directory.members(to)).collect();
        let mut all: Vec<u32> = pairs.iter().flat_map(|&pair| <[u32; 2]>::from(pair)).collect();
        all.sort_unstable();
        assert!(all.windows(2).all(|pair| pair[0] < pair[1]), "the bundles overlap");
        let (bytes, pieces) = (Scatter::new(&mut self.memory), EvenSplit::new(len, PIECE_BYTES));
        cpu.pool.for_each(pairs.len() * pieces.parts, |item| {
            let (pair, piece) = (pairs[item / pieces.parts], pieces.range(item % pieces.parts));
            let [from, to] = <[u32; 2]>::from(pair)
                .map(|page| bytes.at(page as usize * len + piece.start, piece.len()));
            // SAFETY: no page occurs twice.
            unsafe { to.copy_from_nonoverlapping(from, piece.len()) }
        });
    }

    #[inline(always)]
    pub(crate) fn read(&self, bundle: u32, area: Area) -> &[i32] {
        let start = self.directory.locate(bundle, area);
        bytemuck::cast_slice(&self.memory[start * 4..][..area.words * 4])
    }

    /// For threads that write to `bundles`, each in its own areas.
    pub(crate) fn share(&mut self, bundles: impl IntoIterator<Item = u32>) -> SharedPages<'_> {
        self.touch(bundles);
        let words = Scatter::new(bytemuck::cast_slice_mut(&mut self.memory));
        SharedPages { words, directory: &self.directory }
    }

    /// Records that `bundles` are to be written, and returns the untouched pages up to their last.
    fn touch(&mut self, bundles: impl IntoIterator<Item = u32>) -> Range<usize> {
        let start = self.first_untouched;
        let pages = bundles.into_iter().flat_map(|bundle| self.directory.members(bundle));
        self.first_untouched = pages.map(|page| page as usize + 1).fold(start, usize::max);
        self.commit(self.first_untouched);
        start..self.first_untouched
    }

    /// Where Linux would kill the process for want of memory, Windows fails this, and the engine.
    fn commit(&mut self, pages: usize) {
        if let Err(error) = self.memory.grow_to(self.bytes_of(0..pages).end) {
            panic!("no memory is left for the KV cache ({error}); lower kv_cache_bytes");
        }
    }

    fn bytes_of(&self, pages: Range<usize>) -> Range<usize> {
        let len = self.directory.page_words * 4;
        pages.start * len..pages.end * len
    }
}

pub(crate) struct SharedPages<'a> {
    words: Scatter<'a, i32>,
    directory: &'a Directory,
}

impl SharedPages<'_> {
    /// # Safety
    /// While the slice lives, nobody else may reach this area of this bundle.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn area<T: bytemuck::Pod>(&self, bundle: u32, area: Area) -> &mut [T] {
        let start = self.words.at(self.directory.locate(bundle, area), area.words);
        // SAFETY: `at` has checked the bounds, and the caller promises the rest.
        bytemuck::cast_slice_mut(unsafe { std::slice::from_raw_parts_mut(start, area.words) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_pages_in_use_are_committed() {
        let mut pages = Pages::new(1 << 10, 1 << 20).unwrap();
        assert_eq!(pages.memory.len(), 0);
        pages.bundle(&[0, 2], 0, true);
        assert_eq!(pages.memory.len(), 3 << 12);
    }

    #[test]
    fn a_page_is_cleared_only_if_another_layout_will_be_read_stale() {
        let (mut pages, area) =
            (Pages::new(16, 3).unwrap(), Area { member: 1, start: 4, words: 2 });
        for (members, kind, read_stale, expected) in [
            ([0, 2], 0, true, 0),
            ([1, 2], 0, true, 7),
            ([0, 2], 1, false, 7),
            ([0, 2], 0, true, 0),
        ] {
            pages.bundle(&members, kind, read_stale);
            assert_eq!(pages.read(members[0], area), [expected; 2]);
            let shared = pages.share([members[0]]);
            // SAFETY: there is one thread, and one slice at a time.
            unsafe { shared.area(members[0], area) }.fill(7);
        }
    }
}
