//! Causal attention over a paged cache.
//!
//! Queries that share a page visit it together, as a small matrix product: the heads of one
//! group, the tokens of one prompt, and the branches of one prefix alike. Sharing changes only
//! who visits together. Each query still folds its own pages in position order.

mod attend;
mod cache;
mod entry;
mod plan;

pub use cache::{CacheShape, KvCache};
pub use plan::AttentionPlan;

/// Tokens per page: the width of the widest tile.
pub const PAGE_TOKENS: usize = 32;

/// Where one token of a batch stands.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    /// The pages of its sequence, in order.
    pub pages: &'a [u32],
    pub position: usize,
}

impl Place<'_> {
    /// The page that holds this token.
    fn page(self) -> u32 {
        self.pages[self.position / PAGE_TOKENS]
    }
}
