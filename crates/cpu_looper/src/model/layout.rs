//! Where each layer keeps what it has to remember, in pages of one size.

use cpu_kernels::{Area, PAGE_TOKENS};

use crate::scheduler::{Needs, Role};

/// What one mixer keeps.
pub(super) struct CacheSpec {
    pub role: Role,
    /// How many earlier positions a token reads, in a window.
    pub lookback: usize,
    /// The sizes of its areas, in words, on the rank that has the most.
    pub areas: Vec<usize>,
    /// How many of them this rank has.
    pub own: usize,
}

pub(crate) struct Layout {
    pub needs: Needs,
    pub page_words: usize,
    /// For each layer.
    pub(super) areas: Vec<(Role, Vec<Area>)>,
}

/// The words taken in one page of a bundle.
#[derive(Clone, Copy, Default)]
struct Fill {
    /// It decides which page an area goes to, so that all ranks have bundles of the same size.
    largest_rank: usize,
    own: usize,
}

impl Layout {
    /// A page is as large as the layers that see everything need. The rest fill bundles of those.
    pub(super) fn new(cache_specs: &[CacheSpec]) -> Self {
        // Each area starts on a cache line.
        let padded = |words: &usize| words.next_multiple_of(16);
        let of_whole = cache_specs.iter().filter(|cache_spec| cache_spec.role == Role::Whole);
        let whole: usize = of_whole.flat_map(|cache_spec| &cache_spec.areas).map(padded).sum();
        let room = cache_specs
            .iter()
            .flat_map(|cache_spec| &cache_spec.areas)
            .map(padded)
            .fold(whole, usize::max);

        let mut bundles: [Vec<Fill>; 3] = Default::default();
        let mut areas = Vec::new();
        for cache_spec in cache_specs {
            let (pages, mut own) = (&mut bundles[cache_spec.role as usize], Vec::new());
            for (index, words) in cache_spec.areas.iter().enumerate() {
                let fits = |page: &Fill| page.largest_rank + padded(words) <= room;
                let member = pages.iter().position(fits).unwrap_or(pages.len());
                pages.resize(pages.len().max(member + 1), Fill::default());
                pages[member].largest_rank += padded(words);
                if index < cache_spec.own {
                    own.push(Area { member, start: pages[member].own, words: *words });
                    pages[member].own += padded(words);
                }
            }
            areas.push((cache_spec.role, own));
        }
        let needs = Needs {
            page_tokens: PAGE_TOKENS,
            window_pages: bundles[Role::Window as usize].len(),
            lookback: cache_specs.iter().map(|cache_spec| cache_spec.lookback).fold(1, usize::max),
            state_pages: bundles[Role::State as usize].len(),
        };
        let page_words = bundles.iter().flatten().map(|page| page.own).max().unwrap_or(0);
        Self { needs, page_words, areas }
    }

    pub fn page_bytes(&self) -> usize {
        self.page_words * 4
    }
}
