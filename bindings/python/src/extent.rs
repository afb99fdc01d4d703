//! Address ranges of Python objects, and the objects that keep them valid.

use pyo3::prelude::*;
use shmcoll::raw::Span;

/// The objects that own the memory of an operation.
pub type Owners = Vec<Py<PyAny>>;

/// An address range, valid while its owners are alive.
#[derive(Clone, Copy, PartialEq)]
pub struct Extent {
    pub start: usize,
    pub len: usize,
}

impl Extent {
    pub const EMPTY: Self = Self { start: 0, len: 0 };

    #[inline]
    pub fn overlaps(self, other: Self) -> bool {
        let end = |extent: Self| extent.start.saturating_add(extent.len);
        self.start.max(other.start) < end(self).min(end(other))
    }

    /// The smallest extent that contains all of `extents`.
    pub fn bounding(extents: &[Self]) -> Self {
        let non_empty = || extents.iter().filter(|extent| extent.len > 0);
        let start = non_empty().map(|extent| extent.start).min().unwrap_or(0);
        Self { start, len: non_empty().map(|extent| extent.start + extent.len - start).max().unwrap_or(0) }
    }

    /// # Safety
    /// The owners of the bytes that are used must be kept for as long as the span is.
    #[inline]
    pub unsafe fn span(self) -> Span {
        // SAFETY: by this function's contract. No Rust reference covers a Python array.
        unsafe { Span::new(std::ptr::with_exposed_provenance_mut(self.start), self.len) }
    }
}
