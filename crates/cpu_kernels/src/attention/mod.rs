//! Causal attention over a paged cache.
//!
//! Queries that share a page visit it together, as a small matrix product: the heads of one
//! group, the tokens of one prompt, and the branches of one prefix alike. Sharing changes only
//! who visits together. Each query still folds its own pages in position order.

mod attend;
mod cache;
mod entry;
mod job;
mod plan;
mod product;
mod softmax;
mod spread;

pub use attend::Scoring;
pub use cache::{CachedHeads, HeadShape};
pub use entry::EntryType;
pub use plan::AttentionPlan;

/// Tokens per page: the width of the widest tile.
pub const PAGE_TOKENS: usize = 32;

/// One query's scores for one page, and later its weights.
type PageRow = [f32; PAGE_TOKENS];

/// Where one token of a batch stands.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    /// The bundles of its sequence, in order. Those outside its window are not looked at.
    pub pages: &'a [u32],
    pub position: usize,
}

impl Place<'_> {
    /// The bundle that holds this token.
    pub fn page(self) -> u32 {
        self.pages[self.position / PAGE_TOKENS]
    }
}
