//! Copy loops for large sizes, with ordinary or non-temporal stores, single or interleaved in pairs.
//!
//! The C library's `memcpy` uses `rep movsb` from 2 KiB on, which on AMD processors runs many times slower
//! for some distances between source and destination.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__m128i as Vector128, __m256i, _mm_sfence, _mm_stream_si128, _mm256_stream_si256};
use std::mem::MaybeUninit;

use multiversion::multiversion;
use multiversion::target::target_cfg_f;

use super::Span;

/// The size of a cache line.
pub const CACHE_LINE_BYTES: usize = 64;
/// Up to this size, a copy gains more from a low startup cost than from aligned stores or `rep movsb`.
const SHORT_COPY_BYTES: usize = 2 << 10;
/// Two interleaved copies alternate after this many bytes. Alternating non-temporal stores after every cache
/// line is six times slower on AMD processors if the destinations have the same page offset.
const INTERLEAVE_BYTES: usize = 512;

/// A 16-byte register type that the architecture's baseline instruction set supports.
#[cfg(not(target_arch = "x86_64"))]
type Vector128 = u128;

impl Span {
    /// Copies all of `source` to the start of this span. They may overlap.
    #[inline(always)]
    pub fn copy_from(self, source: Span) {
        let copy = CopyOp::new(self, source, false);
        if source.len() > SHORT_COPY_BYTES { copy.run() } else { copy.run_memmove() }
    }

    /// Stores `value` at the start of this span.
    pub(crate) fn write_usize(self, value: usize) {
        // SAFETY: the part has room for the value, and a destination is valid for writes.
        unsafe { self.part(0, size_of::<usize>()).as_ptr().cast::<usize>().write_unaligned(value) }
    }

    /// The value at the start of this span, which no other process writes to.
    pub(crate) fn read_usize(self) -> usize {
        // SAFETY: the part holds the value, and a span is valid for reads.
        unsafe { self.part(0, size_of::<usize>()).as_ptr().cast::<usize>().read_unaligned() }
    }

    /// Like [`Self::copy_from`], but with non-temporal stores where the processor supports them. Later stores
    /// are ordered after it, as after an ordinary copy.
    pub fn stream_from(self, source: Span) {
        CopyOp::new(self, source, true).run();
    }
}

/// A deferred copy. Later stores are ordered after it, even if it is non-temporal.
#[derive(Clone, Copy)]
pub struct CopyOp {
    destination: Span,
    source: Span,
    non_temporal: bool,
}

impl CopyOp {
    /// Describes a copy of all of `source` to the start of `destination`. If `non_temporal`, the stores
    /// bypass the caches where the processor supports that.
    #[inline(always)]
    pub fn new(destination: Span, source: Span, non_temporal: bool) -> Self {
        Self { destination: destination.part(0, source.len()), source, non_temporal }
    }

    /// The number of bytes.
    #[inline(always)]
    #[allow(clippy::len_without_is_empty)]
    pub fn len(self) -> usize {
        self.source.len()
    }

    /// The copy of the `len` bytes at `offset`.
    #[inline(always)]
    pub fn part(self, offset: usize, len: usize) -> Self {
        let (destination, source) = (self.destination.part(offset, len), self.source.part(offset, len));
        Self { destination, source, ..self }
    }

    /// Executes the copy. The source and destination may overlap.
    #[inline(never)]
    pub fn run(self) {
        let max_short_len = if self.non_temporal { CACHE_LINE_BYTES } else { SHORT_COPY_BYTES };
        if self.len() <= max_short_len || self.destination.overlaps(self.source) {
            return self.run_memmove();
        }
        // SAFETY: the copy is longer than a cache line, and its source and destination are disjoint.
        unsafe { if self.uses_rep_movsb() { self.run_rep_movsb() } else { copy_interleaved([self]) } }
    }

    #[inline(always)]
    fn uses_rep_movsb(self) -> bool {
        !self.non_temporal && has_fast_rep_movsb()
    }

    /// # Safety
    /// The source and destination must be disjoint.
    #[inline(always)]
    unsafe fn run_rep_movsb(self) {
        // SAFETY: both spans have this length, and the direction flag is clear between statements.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::asm!(
                "rep movsb",
                inout("rdi") self.destination.as_ptr() => _,
                inout("rsi") self.source.as_ptr() => _,
                inout("rcx") self.len() => _,
                options(nostack, preserves_flags),
            )
        }
    }

    /// Executes this copy and then `other`, or interleaves them if they are large and equal in length.
    pub fn run_interleaved(self, other: Self) {
        let is_disjoint = |span: Span| !span.overlaps(self.source) && !span.overlaps(other.source);
        if self.len() > SHORT_COPY_BYTES
            && self.len() == other.len()
            && !(self.uses_rep_movsb() || other.uses_rep_movsb())
            && is_disjoint(self.destination)
            && is_disjoint(other.destination)
            && !self.destination.overlaps(other.destination)
        {
            // SAFETY: both have one length of over a cache line, and no destination overlaps another span.
            unsafe { copy_interleaved([self, other]) }
        } else {
            self.run();
            other.run();
        }
    }

    #[inline(always)]
    fn run_memmove(self) {
        // SAFETY: both spans have this length, and are valid by the contract of `Span::new`.
        unsafe { std::ptr::copy(self.source.as_ptr(), self.destination.as_ptr(), self.len()) }
    }

    /// Loads `LINES` cache lines and then stores them. A partly filled write-combining buffer is flushed in
    /// pieces, and a load stalls on a preceding store with the same page offset (4K aliasing).
    ///
    /// # Safety
    /// The cache lines at `offset` must be within the copy and aligned in its destination. `AVX` may be true
    /// only if the processor supports it, and [`fence_non_temporal_stores`] must follow.
    #[inline(always)]
    unsafe fn copy_cache_lines<const LINES: usize, const AVX: bool>(self, offset: usize) {
        // SAFETY: guaranteed by the caller.
        unsafe {
            let (to, from) = (self.destination.as_ptr().add(offset), self.source.as_ptr().add(offset));
            match self.non_temporal {
                #[cfg(target_arch = "x86_64")]
                true if AVX => {
                    copy_vectors::<_, 2, LINES>(to, from, |to, part| _mm256_stream_si256(to, part))
                }
                #[cfg(target_arch = "x86_64")]
                true => copy_vectors::<_, 4, LINES>(to, from, |to, part| _mm_stream_si128(to, part)),
                // C callers may leave padding uninitialised. Volatile stores prevent conversion to `memcpy`.
                #[cfg(target_arch = "x86_64")]
                false if AVX => copy_vectors::<MaybeUninit<__m256i>, 2, LINES>(to, from, |to, part| {
                    to.write_volatile(part)
                }),
                _ => copy_vectors::<MaybeUninit<Vector128>, 4, LINES>(to, from, |to, part| {
                    to.write_volatile(part)
                }),
            }
        }
    }
}

/// # Safety
/// Both pointers must be valid for `LINES` times `VECTORS_PER_LINE` values.
#[inline(always)]
unsafe fn copy_vectors<T: Copy, const VECTORS_PER_LINE: usize, const LINES: usize>(
    destination: *mut u8,
    source: *const u8,
    store: impl Fn(*mut T, T),
) {
    // SAFETY: guaranteed by the caller.
    let load = |index: usize| unsafe { source.cast::<T>().add(index).read_unaligned() };
    let lines: [[T; VECTORS_PER_LINE]; LINES] =
        std::array::from_fn(|line| std::array::from_fn(|part| load(line * VECTORS_PER_LINE + part)));
    for (index, &part) in lines.as_flattened().iter().enumerate() {
        store(destination.cast::<T>().wrapping_add(index), part);
    }
}

/// Whether `rep movsb` is fast at every source-destination distance. It then also overwrites whole cache
/// lines without reading them. AVX-VNNI distinguishes Zen 5 and recent Intel cores from Zen 3 and 4.
#[inline(always)]
pub fn has_fast_rep_movsb() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("ermsb") && is_x86_feature_detected!("avxvnni");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Orders non-temporal stores before later stores.
#[inline(always)]
fn fence_non_temporal_stores() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction.
    unsafe {
        _mm_sfence()
    }
}

/// Interleaves `copies` in groups of cache lines, so that their memory stalls overlap.
///
/// # Safety
/// All must have the same length, of at least a cache line, and no destination may overlap another span.
#[multiversion(targets("x86_64+avx2"))]
unsafe fn copy_interleaved<const N: usize>(copies: [CopyOp; N]) {
    const AVX: bool = target_cfg_f!(target_feature = "avx2");
    let len = copies[0].len();
    let heads = copies.map(|copy| copy.destination.as_ptr().addr().wrapping_neg() % CACHE_LINE_BYTES);
    let step_bytes = if N == 1 { len } else { INTERLEAVE_BYTES };
    let ends = heads.map(|head| head + (len - head) / CACHE_LINE_BYTES * CACHE_LINE_BYTES);
    for start in (0..len).step_by(step_bytes) {
        for index in 0..N {
            let (copy, mut offset) = (copies[index], heads[index] + start);
            let end = ends[index].min(offset + step_bytes);
            // SAFETY: the cache lines after the head are aligned, and the last one ends at `ends[index]`.
            unsafe {
                while offset + 4 * CACHE_LINE_BYTES <= end {
                    copy.copy_cache_lines::<4, AVX>(offset);
                    offset += 4 * CACHE_LINE_BYTES;
                }
                while offset < end {
                    copy.copy_cache_lines::<1, AVX>(offset);
                    offset += CACHE_LINE_BYTES;
                }
            }
        }
    }
    for ((copy, head), end) in copies.into_iter().zip(heads).zip(ends) {
        for edge in [copy.part(0, head), copy.part(end, len - end)] {
            if edge.len() > 0 {
                edge.run_memmove();
            }
        }
    }
    if copies.iter().any(|copy| copy.non_temporal) {
        fence_non_temporal_stores();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_copies_write_only_the_destination_at_every_alignment() {
        const AREA_BYTES: usize = SHORT_COPY_BYTES + 4 * CACHE_LINE_BYTES;
        let initial: Vec<u8> = (0..4 * AREA_BYTES).map(|offset| (offset % 251) as u8).collect();
        let shapes = (0..CACHE_LINE_BYTES).flat_map(|misalignment| {
            (0..2 * CACHE_LINE_BYTES).map(move |extra| (misalignment, SHORT_COPY_BYTES + extra))
        });
        for ((misalignment, len), store_mask) in
            shapes.flat_map(|shape| (0..4).map(move |store_mask| (shape, store_mask)))
        {
            let disjoint = [
                (AREA_BYTES + misalignment, 3, store_mask & 1),
                (3 * AREA_BYTES + CACHE_LINE_BYTES - misalignment, 2 * AREA_BYTES, store_mask & 2),
            ];
            // One copy overlaps its own source, and the other reads the first one's destination.
            let overlapping =
                [(misalignment + 1, 0, store_mask & 1), (2 * AREA_BYTES, misalignment, store_mask & 2)];
            for pairs in [disjoint, overlapping] {
                let (mut expected, mut sequential, mut interleaved) =
                    (initial.clone(), initial.clone(), initial.clone());
                pairs.into_iter().for_each(|(destination, source, _)| {
                    expected.copy_within(source..source + len, destination)
                });
                let make_copies = |bytes: &mut [u8]| {
                    // SAFETY: the spans are used only while nothing else touches the vector.
                    let all = unsafe { Span::new(bytes.as_mut_ptr(), bytes.len()) };
                    pairs.map(|(destination, source, bit)| {
                        CopyOp::new(all.part(destination, len), all.part(source, len), bit != 0)
                    })
                };
                make_copies(&mut sequential).into_iter().for_each(CopyOp::run);
                let [first, second] = make_copies(&mut interleaved);
                first.run_interleaved(second);
                assert!(sequential == expected && interleaved == expected, "{pairs:?}, {len} bytes");
                if pairs == disjoint {
                    // Test the vector loop directly, since this processor may select `rep movsb`.
                    let mut vectorized = initial.clone();
                    // SAFETY: both have the same length of over a cache line, and all four spans are
                    // disjoint.
                    unsafe { copy_interleaved(make_copies(&mut vectorized)) };
                    assert!(vectorized == expected, "{pairs:?}, {len} bytes, vector loop");
                }
            }
        }
    }
}
