//! The identifiers of recycled buffers, and the set that one rank owns.

use std::ops::Range;

use crate::transport::ReaderLocality;
use crate::transport::layout::CACHE_LINE_BYTES;

/// A sender chooses among this many of its newest buffers. Older ones have left its private cache.
const CANDIDATE_COUNT: usize = 3;

/// Buffers of length `bytes` start this far before a multiple of it. Long allocations start just past a page
/// boundary, and `rep movsb` is slow if its destination's page offset exceeds its source's by under a cache
/// line.
#[inline(always)]
const fn compute_skew(bytes: usize) -> usize {
    bytes / 4096 * CACHE_LINE_BYTES
}

/// A recycled buffer's id: its offset plus the skew, divided by its length. The default, 0, is no buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RecycledBuffer(pub u32);

impl RecycledBuffer {
    pub const ID_BITS: u32 = 21;
    pub const NONE: Self = Self(0);

    /// The buffer whose id is in the low bits of `word`.
    #[inline(always)]
    pub fn from_id(word: u64) -> Self {
        Self(word as u32 & ((1 << Self::ID_BITS) - 1))
    }

    /// The offset of this buffer of `bytes` bytes, unless it is [`Self::NONE`].
    #[inline(always)]
    pub fn get_offset(self, bytes: usize) -> Option<usize> {
        (self != Self::NONE).then(|| self.0 as usize * bytes - compute_skew(bytes))
    }
}

/// A recycled buffer that this rank owns.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct OwnedBuffer {
    pub id: RecycledBuffer,
    /// The length of the prefix that this rank read last, and so probably has in its cache.
    pub cached_bytes: u32,
}

impl OwnedBuffer {
    /// The locality with which to write the bytes up to `end`.
    #[inline(always)]
    pub fn select_locality(self, end: usize, fallback: ReaderLocality) -> ReaderLocality {
        let is_cached = end <= self.cached_bytes as usize && fallback == ReaderLocality::Anywhere;
        if is_cached { ReaderLocality::WriterCached } else { fallback }
    }
}

/// The recycled buffers that a rank owns, as a stack, since the newest is the likeliest to be cached.
pub struct RecycledBufferStack(Vec<OwnedBuffer>);

impl RecycledBufferStack {
    /// The buffers of length `bytes` that fit in `range`, with capacity for those of `rank_count` ranks.
    pub fn new(range: Range<usize>, bytes: usize, rank_count: usize) -> Self {
        let skew = compute_skew(bytes);
        let ids = (range.start + skew).div_ceil(bytes)..(range.end + skew) / bytes;
        assert!(ids.end <= 1 << RecycledBuffer::ID_BITS);
        let mut owned = Vec::with_capacity(ids.len() * rank_count);
        owned.extend(ids.map(|id| OwnedBuffer { id: RecycledBuffer(id as u32), cached_bytes: 0 }));
        Self(owned)
    }

    /// The id of each buffer.
    #[cfg(feature = "internals")]
    pub fn iter_ids(&self) -> impl Iterator<Item = usize> {
        self.0.iter().map(|owned| owned.id.0 as usize)
    }

    /// Takes a buffer, if there is one, for `len` bytes. Among the newest few it picks the best fit of cached
    /// bytes, so that a transfer's short tail leaves fully cached buffers for the next transfer.
    #[inline]
    pub(super) fn take(&mut self, len: usize) -> OwnedBuffer {
        let candidates = self.0.iter().map(|owned| owned.cached_bytes as usize).enumerate().rev();
        let best =
            candidates.take(CANDIDATE_COUNT).min_by_key(|&(_, cached)| (len.saturating_sub(cached), cached));
        best.map_or(OwnedBuffer::default(), |(index, _)| self.0.remove(index))
    }

    /// Takes ownership of `id` after this rank has read all its `len` bytes.
    #[inline]
    pub(super) fn keep(&mut self, id: RecycledBuffer, len: usize) {
        self.0.push(OwnedBuffer { id, cached_bytes: len as u32 });
    }
}
