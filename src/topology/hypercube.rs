//! The partners and byte ranges of the scatter-allgather broadcast.

use std::ops::Range;

use super::compute_slice_len;

/// The largest hypercube in a group. The remaining ranks are *extra* ranks.
#[derive(Clone, Copy)]
pub struct Hypercube {
    size: usize,
    /// The cube has `2^levels` ranks.
    pub levels: usize,
}

impl Hypercube {
    /// The cube of a group of `size` ranks.
    pub fn new(size: usize) -> Self {
        Self { size, levels: size.ilog2() as usize }
    }

    /// Whether `rank` is outside the hypercube.
    pub fn is_extra(self, rank: usize) -> bool {
        rank >> self.levels != 0
    }

    /// The proxy of an extra rank in the hypercube, or the extra rank that `rank` is the proxy for, if any.
    pub fn find_proxy_partner(self, rank: usize) -> Option<usize> {
        Some(rank ^ (1 << self.levels)).filter(|&partner| partner < self.size)
    }

    /// The level of the edge from `rank` to its parent, which equals its number of children.
    pub fn compute_level(self, rank: usize, root: usize) -> usize {
        ((rank ^ root) | (1 << self.levels)).trailing_zeros() as usize
    }

    /// The byte range owned by the aligned block of `2^level` ranks that contains `rank`.
    pub fn compute_byte_range(self, rank: usize, level: usize, bytes: usize) -> Range<usize> {
        let slice_bytes = compute_slice_len(bytes, 1 << self.levels, 1);
        let first = rank >> level << level;
        (first * slice_bytes).min(bytes)..((first + (1 << level)) * slice_bytes).min(bytes)
    }
}
