//! Which ranks own the tiles of a matrix.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::{Error, Result};

/// Maps each tile to the rank that owns it: a [`BlockCyclic`] grid, or any `Fn(row, column) -> rank`.
pub trait Distribution {
    /// The rank that owns a tile. It must be the same on every rank.
    fn owner(&self, row: usize, column: usize) -> usize;

    /// The period of the owners, in rows and columns. At most one period of a range is evaluated.
    fn period(&self) -> (usize, usize) {
        (usize::MAX, usize::MAX)
    }
}

impl<F: Fn(usize, usize) -> usize> Distribution for F {
    fn owner(&self, row: usize, column: usize) -> usize {
        self(row, column)
    }
}

/// The 2-D block-cyclic distribution, over a grid whose ranks are in row-major order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockCyclic {
    rows: usize,
    columns: usize,
}

impl BlockCyclic {
    /// A grid of `rows` by `columns` ranks.
    pub fn new(rows: usize, columns: usize) -> Result<Self> {
        match rows.checked_mul(columns) {
            Some(1..) => Ok(Self { rows, columns }),
            _ => Err(Error::invalid(format!("invalid process grid: {rows} rows by {columns} columns"))),
        }
    }
}

impl Distribution for BlockCyclic {
    fn owner(&self, row: usize, column: usize) -> usize {
        row % self.rows * self.columns + column % self.columns
    }

    fn period(&self) -> (usize, usize) {
        (self.rows, self.columns)
    }
}

/// A rectangle of tiles, which may be empty. A pair `(row, column)` converts to a single tile.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TileRange {
    rows: Range<usize>,
    columns: Range<usize>,
}

impl TileRange {
    /// The tiles in both `rows` and `columns`.
    pub fn new(rows: Range<usize>, columns: Range<usize>) -> Self {
        Self { rows, columns }
    }

    /// Part of a row of tiles.
    pub fn row(row: usize, columns: Range<usize>) -> Self {
        Self::new(single_index_range(row), columns)
    }

    /// Part of a column of tiles.
    pub fn column(rows: Range<usize>, column: usize) -> Self {
        Self::new(rows, single_index_range(column))
    }
}

impl From<(usize, usize)> for TileRange {
    fn from((row, column): (usize, usize)) -> Self {
        Self::row(row, single_index_range(column))
    }
}

fn single_index_range(index: usize) -> Range<usize> {
    index..index.saturating_add(1)
}

/// The owner of tile `(row, column)`. Returns an error unless it is less than `size`.
pub fn find_owner(distribution: &impl Distribution, row: usize, column: usize, size: usize) -> Result<usize> {
    match distribution.owner(row, column) {
        rank if rank < size => Ok(rank),
        rank => Err(Error::invalid(format!(
            "the distribution assigns tile ({row}, {column}) to rank {rank}, which is not one of the {size} ranks"
        ))),
    }
}

/// The distinct owners of the tiles in `ranges`.
pub fn collect_owners(
    distribution: &impl Distribution,
    ranges: impl Iterator<Item = TileRange>,
    size: usize,
) -> Result<BTreeSet<usize>> {
    let (rows, columns) = distribution.period();
    let mut owners = BTreeSet::new();
    for range in ranges.filter(|range| !range.columns.is_empty()) {
        for row in range.rows.take(rows.max(1)) {
            for column in range.columns.clone().take(columns.max(1)) {
                owners.insert(find_owner(distribution, row, column, size)?);
            }
        }
    }
    Ok(owners)
}
