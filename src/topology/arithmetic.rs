//! Ring neighbours, and partitions of a length.

/// `(rank + distance) mod size`, for `rank < size` and `distance <= size`.
#[inline]
pub fn add_modulo(rank: usize, distance: usize, size: usize) -> usize {
    if rank + distance >= size { rank + distance - size } else { rank + distance }
}

/// `(rank - distance) mod size`, for `rank < size` and `distance <= size`.
#[inline]
pub fn subtract_modulo(rank: usize, distance: usize, size: usize) -> usize {
    add_modulo(rank, size - distance, size)
}

/// The length of each of `part_count` slices that cover `bytes`: a multiple of `element_size` and, where that
/// causes little imbalance, of the cache line size. The last slices may be short or empty.
pub fn compute_slice_len(bytes: usize, part_count: usize, element_size: usize) -> usize {
    let unaligned_len = bytes.div_ceil(part_count);
    let is_line_aligned = element_size.is_power_of_two() && unaligned_len >= 256;
    unaligned_len.next_multiple_of(if is_line_aligned { element_size.max(64) } else { element_size })
}

/// `bytes` rounded down to a multiple of `element_size`, without a division for powers of two.
#[inline(always)]
pub fn truncate_to_elements(bytes: usize, element_size: usize) -> usize {
    let has_single_bit = element_size & element_size.wrapping_sub(1) == 0;
    if has_single_bit { bytes & element_size.wrapping_neg() } else { bytes - bytes % element_size }
}
