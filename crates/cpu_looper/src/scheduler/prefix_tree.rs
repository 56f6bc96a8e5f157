//! Which tokens each page holds, and after which page.

use std::collections::{BTreeSet, HashMap};

use super::PageId;

/// A page's place in the tree: its parent (none for a first page), its tokens, and itself.
type Node = (Option<PageId>, Vec<u32>, PageId);

/// A tree of pages, kept as a sorted set. Siblings lie together in order of their tokens, so the
/// best match for some tokens is next to where those tokens would go.
#[derive(Default)]
pub(super) struct PrefixTree {
    sorted: BTreeSet<Node>,
    by_page: HashMap<PageId, Node>,
}

impl PrefixTree {
    pub fn contains(&self, page: PageId) -> bool {
        self.by_page.contains_key(&page)
    }

    /// Adds `page`, or updates it if it has grown.
    pub fn insert(&mut self, page: PageId, parent: Option<PageId>, tokens: &[u32]) {
        self.remove(page);
        let node = (parent, tokens.to_vec(), page);
        self.sorted.insert(node.clone());
        self.by_page.insert(page, node);
    }

    pub fn remove(&mut self, page: PageId) {
        if let Some(node) = self.by_page.remove(&page) {
            self.sorted.remove(&node);
        }
    }

    /// The child of `parent` that starts with the most of `tokens`, and how many those are.
    pub fn best_child(&self, parent: Option<PageId>, tokens: &[u32]) -> Option<(PageId, usize)> {
        let probe = (parent, tokens.to_vec(), 0);
        let neighbours =
            [self.sorted.range(..&probe).next_back(), self.sorted.range(&probe..).next()];
        let children = neighbours.into_iter().flatten().filter(|node| node.0 == parent);
        let matches = children.map(|node| (node.2, common_prefix(&node.1, tokens)));
        matches.filter(|&(_, len)| len > 0).max_by_key(|&(_, len)| len)
    }

    #[cfg(test)]
    pub fn parents(&self) -> impl Iterator<Item = PageId> {
        self.sorted.iter().filter_map(|node| node.0)
    }
}

pub(super) fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
