//! The elementwise loop of every reduction: `out[i] = operation([inputs[0][i], .., inputs[K - 1][i]])`.
//!
//! All functions here have the same safety contract: `out` is writable for `bytes` bytes, and each input is
//! readable for the same number of values. `out` may be identical to one of the inputs.

use std::hint::black_box;

use bytemuck::Pod;
use multiversion::multiversion;
use multiversion::target::target_cfg_f;

use super::format::Format;

/// Runs the loop with the widest vectors that this processor supports. NEON is part of aarch64's baseline.
///
/// `multiversion` picks AVX-512 only with the features of Ice Lake or Zen 4, and AVX2 before those.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl+avx2+f16c", "x86_64+avx2+f16c"))]
pub unsafe fn map_simd<V: Pod, In: Format<V>, Out: Format<V>, Each: Fn([V; K]) -> V, const K: usize>(
    inputs: [*const u8; K],
    out: *mut u8,
    bytes: usize,
    operation: Each,
) {
    const F16C: bool = target_cfg_f!(target_feature = "f16c");
    // SAFETY: the caller guarantees valid pointers, and the dispatcher has checked the CPU features.
    unsafe { map_cache_lines::<V, In, Out, K, F16C>(inputs, out, bytes, &operation) }
}

/// Processes one value at a time, for operations that do not benefit from SIMD.
#[inline(always)]
pub unsafe fn map_scalar<V: Pod, In: Format<V>, Out: Format<V>, const K: usize>(
    inputs: [*const u8; K],
    out: *mut u8,
    bytes: usize,
    operation: impl Fn([V; K]) -> V,
) {
    // SAFETY: the caller guarantees valid pointers.
    unsafe { map_lanes::<V, In, Out, K, 1, false>(inputs, out, 0, bytes / Out::SIZE, &operation) };
}

/// Processes blocks of decreasing length: see [`has_block_loop`]. `F16C` requires that CPU feature.
#[inline(always)]
pub unsafe fn map_cache_lines<V: Pod, In: Format<V>, Out: Format<V>, const K: usize, const F16C: bool>(
    inputs: [*const u8; K],
    out: *mut u8,
    bytes: usize,
    operation: &impl Fn([V; K]) -> V,
) {
    let count = bytes / Out::SIZE;
    // SAFETY: guaranteed by the caller.
    unsafe {
        let index = map_lanes::<V, In, Out, K, 64, F16C>(inputs, out, 0, count, operation);
        let index = map_lanes::<V, In, Out, K, 32, F16C>(inputs, out, index, count, operation);
        let index = map_lanes::<V, In, Out, K, 16, F16C>(inputs, out, index, count, operation);
        let index = map_lanes::<V, In, Out, K, 8, F16C>(inputs, out, index, count, operation);
        let index = map_lanes::<V, In, Out, K, 4, F16C>(inputs, out, index, count, operation);
        map_lanes::<V, In, Out, K, 1, F16C>(inputs, out, index, count, operation);
    }
}

/// Whether a loop has blocks of `lane_count` values: 64 bytes of each input, and single values for the rest.
///
/// The most common loops start with 256 bytes at a time, since a load stalls on a preceding store with the
/// same page offset (4K aliasing), which is frequent between adjacent allocations.
const fn has_block_loop(lane_count: usize, value_size: usize, input_count: usize) -> bool {
    let block_bytes = lane_count * value_size.next_power_of_two();
    lane_count == 1 || block_bytes == 64 || block_bytes == 256 && input_count == 2 && value_size <= 8
}

/// Processes whole blocks of `N` values in `index..count`, and returns the first unprocessed index.
///
/// A block is fully loaded before it is stored, so vectorisation needs no alias analysis.
#[inline(always)]
unsafe fn map_lanes<
    V: Pod,
    In: Format<V>,
    Out: Format<V>,
    const K: usize,
    const N: usize,
    const F16C: bool,
>(
    inputs: [*const u8; K],
    out: *mut u8,
    mut index: usize,
    count: usize,
    operation: &impl Fn([V; K]) -> V,
) -> usize {
    // `const` keeps the loops that are not used from being compiled.
    while const { has_block_loop(N, In::SIZE, K) } && count - index >= N {
        let mut loaded = [[V::zeroed(); N]; K];
        for input in 0..K {
            // SAFETY: the block ends at or before `count`.
            loaded[input] = unsafe { In::load::<N, F16C>(inputs[input].add(index * In::SIZE)) };
        }
        let mut results = [V::zeroed(); N];
        for lane in 0..N {
            let mut operands = [V::zeroed(); K];
            for input in 0..K {
                operands[input] = loaded[input][lane];
            }
            results[lane] = operation(operands);
        }
        // SAFETY: the block ends at or before `count`.
        unsafe { Out::store::<N, F16C>(results, out.add(index * Out::SIZE)) };
        index += N;
        // Keeps the compiler from vectorising across blocks, which only adds code and alias checks.
        black_box(());
    }
    index
}
