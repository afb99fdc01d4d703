//! Access to a [`Segment`] through [`Span`]s.

use crate::buffer::Span;
use crate::segment::Segment;

impl Segment {
    /// The `len` bytes at `offset`. Invalid once their block is freed. Panics unless they are mapped.
    #[inline(always)]
    pub fn span(&self, offset: usize, len: usize) -> Span {
        // SAFETY: the bytes are mapped and writable. The protocol keeps the segment alive for as long as its
        // spans, and synchronizes access to them.
        unsafe { Span::new(self.translate(offset, len), len) }
    }

    /// The offset of `span`, if all of it is in one of this rank's extents.
    #[inline]
    pub fn locate(&self, span: Span) -> Option<usize> {
        self.find_offset(span.as_ptr().addr(), span.len())
    }

    /// Fills `destination` from `address` in the private memory of `rank`. On failure, returns false and
    /// leaves its contents unspecified.
    pub fn read_peer(&self, rank: usize, address: usize, destination: Span) -> bool {
        // SAFETY: the contract of `Span::new` requires a span that is used as a destination to be writable.
        unsafe { self.get_peer(rank).read(address, destination.as_ptr(), destination.len()) }
    }
}
