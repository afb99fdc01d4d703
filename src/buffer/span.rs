//! A contiguous byte range that the state machines can copy without `unsafe`.

use std::ptr::NonNull;

/// Contiguous bytes in a caller's buffer or in the segment.
///
/// The caller of [`Span::new`] guarantees its validity, so its other methods are safe.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    start: *mut u8,
    len: usize,
}

// SAFETY: a span is plain bytes, and the contract of `new` covers every thread that uses it.
unsafe impl Send for Span {}

impl Span {
    /// The empty span.
    pub const EMPTY: Self = Self { start: NonNull::dangling().as_ptr(), len: 0 };

    /// # Safety
    /// While the span or a subrange is in use, the bytes must stay allocated and must not be covered by a
    /// Rust reference that forbids that use. A span that is used as a destination must be writable.
    #[inline(always)]
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        if len == 0 { Self::EMPTY } else { Self { start, len } }
    }

    /// A pointer to the first byte.
    #[inline(always)]
    pub fn as_ptr(self) -> *mut u8 {
        self.start
    }

    /// The length in bytes.
    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The `len` bytes at `offset`. Panics if the range is out of bounds.
    #[inline(always)]
    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset, "`offset + len` exceeds the span's length");
        Self { start: self.start.wrapping_add(offset), len }
    }

    /// Whether this span shares a byte with `other`.
    #[inline(always)]
    pub fn overlaps(self, other: Span) -> bool {
        let (start, other_start) = (self.start.addr(), other.start.addr());
        start.max(other_start) < (start + self.len).min(other_start + other.len)
    }
}
