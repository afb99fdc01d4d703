//! A Fenwick tree over the ranks: each rank represents the largest aligned block of ranks that ends at it.

/// The last rank of each block in the decomposition of `0..rank`, in descending order.
pub fn prefix_block_ends(rank: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(rank.checked_sub(1), |&end| (end & (end + 1)).checked_sub(1))
}

/// The number of [`prefix_block_ends`] that are inside the block of `rank`.
pub fn count_inner_blocks(rank: usize) -> usize {
    rank.trailing_ones() as usize
}

/// The number of reads of the total of `rank`'s block: one per rank that has it among its
/// [`prefix_block_ends`], and one for the total of the next larger block if that is itself read.
pub fn count_total_reads(rank: usize, size: usize) -> usize {
    let len = 1 << count_inner_blocks(rank);
    len.min(size - 1 - rank) + usize::from(rank + len < size - 1)
}
