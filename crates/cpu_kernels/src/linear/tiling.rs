//! How the rows of a product are cut into tiles, and the tiles into blocks.

use std::ops::Range;

use crate::tile::EvenSplit;

/// Rows meet the panels in blocks of about this size, so that they stay in a core's L2 cache.
pub(super) const BLOCK_BYTES: usize = 256 << 10;

/// Consecutive rows that one matrix multiplies. A plain product has one such run.
pub(super) struct Run {
    pub matrix: usize,
    pub rows: Range<usize>,
}

pub(super) struct Block {
    pub matrix: usize,
    /// Indices into [`Tiling::tiles`].
    pub tiles: Range<usize>,
}

pub(super) struct Tiling {
    /// The rows of each tile, in order.
    pub tiles: Vec<Range<usize>>,
    pub blocks: Vec<Block>,
    /// For each row, its tile and its matrix.
    places: Vec<(usize, usize)>,
}

impl Tiling {
    /// `runs` lie end to end, from row 0. No tile or block reaches across two. Each gets at
    /// least `min_blocks`, if it has that many tiles.
    pub fn new(runs: &[Run], height: usize, row_bytes: usize, min_blocks: usize) -> Self {
        let (mut tiles, mut blocks, mut places) = (Vec::new(), Vec::new(), Vec::new());
        let shifted = |range: Range<usize>, by: usize| range.start + by..range.end + by;
        for Run { matrix, rows } in runs {
            assert_eq!(rows.start, places.len());
            let split = EvenSplit::new(rows.len(), height);
            let in_blocks = EvenSplit::new(split.parts, BLOCK_BYTES.div_ceil(height * row_bytes))
                .at_least(min_blocks);
            for block in in_blocks.ranges() {
                blocks.push(Block { matrix: *matrix, tiles: shifted(block, tiles.len()) });
            }
            for tile in split.ranges() {
                places.resize(rows.start + tile.end, (tiles.len(), *matrix));
                tiles.push(shifted(tile, rows.start));
            }
        }
        Self { tiles, blocks, places }
    }

    pub fn rows(&self) -> usize {
        self.places.len()
    }

    /// The rows of a row's tile, and its matrix.
    pub fn place_of(&self, row: usize) -> (&Range<usize>, usize) {
        let (tile, matrix) = self.places[row];
        (&self.tiles[tile], matrix)
    }
}
