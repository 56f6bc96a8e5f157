//! Working out, once per step, which queries visit which page together.

use std::ops::Range;

use super::{HeadShape, PAGE_TOKENS, Place};
use crate::tile::{EvenSplit, FLOAT_ROWS};

/// Queries per block: enough to read a shared page once for several tiles, and few enough that
/// their sums stay in the first cache and that every thread gets blocks.
const BLOCK_QUERIES: usize = 4 * FLOAT_ROWS;

/// Fewer pages are not worth a thread.
const MIN_STRETCH_PAGES: usize = 4;

/// The page visits of one batch. It serves every layer that has the same window and heads.
pub struct AttentionPlan {
    pub(super) blocks: Vec<Block>,
    pub(super) tokens: usize,
    pub(super) group: usize,
}

/// Consecutive tokens of the batch, or one token and a stretch of its pages. With one KV head, it
/// is a unit of work for a thread.
pub(super) struct Block {
    pub tokens: Range<usize>,
    /// For each token, the columns that it attends to. Column 0 starts the first page visited.
    pub visible: Vec<Range<usize>>,
    /// In position order.
    pub visits: Vec<Visit>,
}

pub(super) struct Visit {
    pub page: u32,
    /// Its place among the pages that the block spans.
    pub index: usize,
    /// How many of the page's tokens the furthest visitor sees.
    pub depth: usize,
    /// Whether every visitor sees all of the page.
    pub is_whole: bool,
    /// The visitors, among the block's queries: each token has `group` of them.
    pub queries: Range<usize>,
}

impl Visit {
    /// The last two share their rows evenly, since a very short one leaves the multipliers waiting.
    #[inline(always)]
    pub fn tiles(&self, height: usize) -> impl Iterator<Item = Range<usize>> {
        let mut rest = self.queries.clone();
        std::iter::from_fn(move || {
            let rows =
                if rest.len() > height { height.min(rest.len().div_ceil(2)) } else { rest.len() };
            let tile = rest.start..rest.start + rows;
            rest.start = tile.end;
            (!tile.is_empty()).then_some(tile)
        })
    }
}

impl AttentionPlan {
    /// Only neighbours in `places` share a visit, so put sequences with a common prefix together.
    /// With a `window`, a token sees that many positions, its own included.
    pub fn new(places: &[Place], shape: HeadShape, window: Option<usize>, threads: usize) -> Self {
        let (group, wanted) =
            (shape.query_heads / shape.kv_heads, threads.div_ceil(shape.kv_heads));
        let seen = |place: &Place| {
            let end = place.position + 1;
            window.map_or(0, |window| end.saturating_sub(window.max(1)))..end
        };
        let mut blocks = Vec::new();
        let split = EvenSplit::new(places.len(), BLOCK_QUERIES.div_ceil(group)).at_least(wanted);
        for tokens in split.ranges() {
            if split.parts >= wanted {
                blocks.push(Block::new(places, tokens, group, seen));
                continue;
            }
            // Twice the least, so that the threads finish at about the same time.
            let count = (2 * wanted).div_ceil(places.len());
            for stretch in stretches(seen(&places[tokens.start]), count) {
                blocks.push(Block::new(places, tokens.clone(), group, |_| stretch.clone()));
            }
        }
        Self { blocks, tokens: places.len(), group }
    }

    /// Whether each block is one token, and some token has several.
    pub(super) fn has_stretches(&self) -> bool {
        self.blocks.len() > self.tokens
    }
}

/// Cuts `positions` between pages, into at most `count` parts.
fn stretches(positions: Range<usize>, count: usize) -> impl Iterator<Item = Range<usize>> {
    let first = positions.start / PAGE_TOKENS;
    let pages = positions.end.div_ceil(PAGE_TOKENS) - first;
    let edge =
        move |page: usize| ((first + page) * PAGE_TOKENS).clamp(positions.start, positions.end);
    let split = EvenSplit::with_parts(pages, (pages / MIN_STRETCH_PAGES).clamp(1, count));
    split.ranges().map(move |pages| edge(pages.start)..edge(pages.end))
}

impl Block {
    /// `seen` gives the positions that a token attends to.
    fn new(
        places: &[Place],
        tokens: Range<usize>,
        group: usize,
        seen: impl Fn(&Place) -> Range<usize>,
    ) -> Self {
        let places = &places[tokens.clone()];
        let first_page = places.iter().map(|p| seen(p).start / PAGE_TOKENS).min().unwrap_or(0);
        let end_page = places.iter().map(|p| seen(p).end.div_ceil(PAGE_TOKENS)).max().unwrap_or(0);
        let origin = first_page * PAGE_TOKENS;

        let mut visits = Vec::new();
        for index in first_page..end_page {
            let start = index * PAGE_TOKENS;
            let page_of = |place: &Place| {
                let needed = start < seen(place).end && seen(place).start < start + PAGE_TOKENS;
                needed.then(|| place.pages[index])
            };
            let mut first_query = 0;
            for run in places.chunk_by(|a, b| page_of(a) == page_of(b)) {
                if let Some(page) = page_of(&run[0]) {
                    let furthest = run.iter().map(|place| place.position).max().unwrap_or(start);
                    let queries = first_query..first_query + run.len() * group;
                    visits.push(Visit {
                        page,
                        index: index - first_page,
                        depth: PAGE_TOKENS.min(furthest + 1 - start),
                        is_whole: run
                            .iter()
                            .map(&seen)
                            .all(|seen| seen.start <= start && start + PAGE_TOKENS <= seen.end),
                        queries,
                    });
                }
                first_query += run.len() * group;
            }
        }
        let visible = places.iter().map(&seen).map(|s| s.start - origin..s.end - origin).collect();
        Self { tokens, visible, visits }
    }
}
