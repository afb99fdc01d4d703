//! Private scratch memory that an operation or a queue owns.

use super::Span;

/// A growable buffer that is accessed through spans. Its owner must not keep a span across calls on it.
#[derive(Default)]
pub struct ScratchBuffer(Vec<u8>);

impl ScratchBuffer {
    /// Creates a buffer that can grow to `len` bytes without allocating.
    pub(crate) fn with_capacity(len: usize) -> Self {
        Self(Vec::with_capacity(len))
    }

    /// Returns the first `len` bytes, growing the buffer if necessary.
    pub(crate) fn get_span(&mut self, len: usize) -> Span {
        if self.0.len() < len {
            self.0.resize(len, 0);
        }
        // SAFETY: `self` owns the bytes, no reference to them exists, and only this method reallocates them.
        unsafe { Span::new(self.0.as_mut_ptr(), len) }
    }
}
