//! Who holds each page, and which one gives way next.

use std::collections::BTreeMap;

use super::PageId;
use super::prefix_tree::PrefixTree;

/// Every page is in one state: held by sequences, cached, blank, or never used.
pub(super) struct PagePool {
    capacity: usize,
    page_tokens: usize,
    /// The pages used so far. New ones come last, so memory grows only as it is needed.
    pages: Vec<Page>,
    blank: Vec<PageId>,
    /// Pages that nobody holds, by the time of their release.
    cached: BTreeMap<u64, PageId>,
    clock: u64,
    tree: PrefixTree,
}

#[derive(Default)]
struct Page {
    holders: usize,
    released_at: u64,
}

/// The longest cached prefix of some tokens.
#[derive(Default)]
pub(super) struct Hit {
    pub tokens: usize,
    pub whole: Vec<PageId>,
    /// A page whose first few tokens follow on.
    pub partial: Option<PageId>,
}

impl PagePool {
    pub fn new(capacity: usize, page_tokens: usize) -> Self {
        let (pages, blank, cached, tree) = Default::default();
        Self { capacity, page_tokens, pages, blank, cached, clock: 0, tree }
    }

    /// How many pages nobody holds.
    pub fn available(&self) -> usize {
        self.capacity - self.pages.len() + self.blank.len() + self.cached.len()
    }

    pub fn longest_prefix(&self, tokens: &[u32]) -> Hit {
        let mut hit = Hit::default();
        for chunk in tokens.chunks(self.page_tokens) {
            let Some((page, len)) = self.tree.best_child(hit.whole.last().copied(), chunk) else {
                break;
            };
            hit.tokens += len;
            if len < self.page_tokens {
                hit.partial = Some(page);
                break;
            }
            hit.whole.push(page);
        }
        hit
    }

    /// Holds `shared` and enough new pages to make `total`, or nothing if there are too few.
    pub fn claim(&mut self, shared: &[PageId], total: usize) -> Option<Vec<PageId>> {
        let unheld = shared.iter().filter(|&&page| self.pages[page as usize].holders == 0).count();
        if unheld + total - shared.len() > self.available() {
            return None;
        }
        shared.iter().for_each(|&page| self.hold(page));
        let fresh = (shared.len()..total).map(|_| self.allocate());
        shared.iter().map(|&page| Some(page)).chain(fresh).collect()
    }

    /// Holds an empty page, evicting the least recently used one if it must.
    pub fn allocate(&mut self) -> Option<PageId> {
        let page = if let Some(page) = self.blank.pop() {
            page
        } else if self.pages.len() < self.capacity {
            self.pages.push(Page::default());
            self.pages.len() as PageId - 1
        } else {
            let (_, page) = self.cached.pop_first()?;
            self.tree.remove(page);
            page
        };
        self.pages[page as usize].holders = 1;
        Some(page)
    }

    fn hold(&mut self, page: PageId) {
        let state = &mut self.pages[page as usize];
        if state.holders == 0 {
            self.cached.remove(&state.released_at);
        }
        state.holders += 1;
    }

    /// Lets go of a sequence's pages. The last goes first, so a page is always evicted before its
    /// parent and the tree never has orphans.
    pub fn release(&mut self, pages: &[PageId]) {
        for &page in pages.iter().rev() {
            let state = &mut self.pages[page as usize];
            state.holders -= 1;
            if state.holders == 0 && self.tree.contains(page) {
                self.clock += 1;
                state.released_at = self.clock;
                self.cached.insert(self.clock, page);
            } else if state.holders == 0 {
                self.blank.push(page);
            }
        }
    }

    /// Offers what a page's holder has written for reuse, and returns the page that it holds from
    /// now on. A full page yields to an identical one, so that each prefix has a single path.
    pub fn publish(&mut self, page: PageId, parent: Option<PageId>, tokens: &[u32]) -> PageId {
        match self.tree.best_child(parent, tokens) {
            Some((twin, len)) if len == self.page_tokens => {
                self.hold(twin);
                self.tree.remove(page);
                self.release(&[page]);
                twin
            }
            _ => {
                self.tree.insert(page, parent, tokens);
                page
            }
        }
    }

    /// Panics unless every page is accounted for, given the pages of all sequences.
    #[cfg(test)]
    pub fn check(&self, held: &[PageId]) {
        for (page, state) in (0..).zip(&self.pages) {
            assert_eq!(state.holders, held.iter().filter(|&&p| p == page).count());
            let blank = self.blank.iter().filter(|&&p| p == page).count();
            let cached = self.cached.values().filter(|&&p| p == page).count();
            assert_eq!(blank + cached + usize::from(state.holders > 0), 1, "page {page}");
            assert!(state.holders > 0 || self.tree.contains(page) == (cached == 1));
        }
        assert!(self.pages.len() <= self.capacity);
        assert!(self.tree.parents().all(|parent| self.tree.contains(parent)), "an orphan");
    }
}
