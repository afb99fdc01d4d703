//! A view of the possibly non-contiguous data of one transfer, addressed by packed offsets.

use super::copy::has_fast_rep_movsb;
use super::{CopyOp, Layout, Span};

/// A block of this size evicts itself from the caches, so reading its old contents is wasted and it gets
/// non-temporal stores. Fast `rep movsb` reads none, so with it the threshold is [`CACHE_BYTES`].
pub const UNCACHED_BYTES: usize = 8 << 20;
/// The assumed capacity of a last-level cache.
pub const CACHE_BYTES: usize = 32 << 20;

/// One block of a caller's buffer, contiguous or not.
#[derive(Clone, Copy, Debug)]
pub struct BufferView {
    /// The block itself if `layout` is null, and otherwise the whole buffer.
    span: Span,
    layout: *const Layout,
    element_size: usize,
    stores: Stores,
}

/// A whole word, since copying padding stalls the CPU.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(usize)]
enum Stores {
    Regular,
    NonTemporal,
}

// SAFETY: the layout is only read, and lives as long as the span may be used (see `from_layout`).
unsafe impl Send for BufferView {}

impl From<Span> for BufferView {
    #[inline(always)]
    fn from(span: Span) -> Self {
        let non_temporal =
            span.len() >= UNCACHED_BYTES && (span.len() >= CACHE_BYTES || !has_fast_rep_movsb());
        let view = Self { span, layout: std::ptr::null(), element_size: 1, stores: Stores::Regular };
        view.with_non_temporal_stores(non_temporal)
    }
}

impl BufferView {
    /// # Safety
    /// `layout` must not be moved, freed or modified while `buffer` is in use.
    pub(super) unsafe fn from_layout(buffer: Span, layout: &Layout, element_size: usize) -> Self {
        if layout.is_contiguous() {
            return buffer.part(layout.extent().start * element_size, layout.len() * element_size).into();
        }
        Self { span: buffer, layout, element_size, stores: Stores::Regular }
    }

    #[inline(always)]
    fn get_layout(&self) -> Option<&Layout> {
        // SAFETY: null, or kept alive by the contract of `from_layout`.
        unsafe { self.layout.as_ref() }
    }

    /// The packed length in bytes.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.get_layout().map_or(self.span.len(), |layout| layout.len() * self.element_size)
    }

    /// Whether there are no bytes.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes, if they are contiguous.
    #[inline(always)]
    pub fn as_span(&self) -> Option<Span> {
        self.layout.is_null().then_some(self.span)
    }

    /// Calls `visit(position, run)` for each run of `start..start + len`; `position` is relative to `start`.
    #[inline(always)]
    pub fn for_each_run(&self, start: usize, len: usize, mut visit: impl FnMut(usize, Span)) {
        match self.get_layout() {
            None => visit(0, self.span.part(start, len)),
            Some(layout) => self.visit_runs(layout, start, len, visit),
        }
    }

    #[inline(never)]
    fn visit_runs(&self, layout: &Layout, start: usize, len: usize, mut visit: impl FnMut(usize, Span)) {
        let is_in_bounds = start <= self.len() && len <= self.len() - start;
        assert!(is_in_bounds, "{len} bytes at offset {start} exceed the view");
        let mut position = 0;
        layout.for_each_run(self.element_size, start, len, |offset, len| {
            visit(position, self.span.part(offset, len));
            position += len;
        });
    }

    /// Fills `destination` from packed offset `start`, calling `copy(destination, source)` for each run.
    #[inline(always)]
    pub fn read(&self, start: usize, destination: Span, mut copy: impl FnMut(Span, Span)) {
        self.for_each_run(start, destination.len(), |position, run| {
            copy(destination.part(position, run.len()), run)
        });
    }

    /// Whether [`Self::write`] uses non-temporal stores.
    #[inline(always)]
    pub fn is_non_temporal(&self) -> bool {
        self.stores == Stores::NonTemporal
    }

    /// Returns this view with non-temporal stores enabled, if `enable` is set and the view is contiguous.
    #[inline(always)]
    pub fn with_non_temporal_stores(self, enable: bool) -> Self {
        if enable && self.layout.is_null() { Self { stores: Stores::NonTemporal, ..self } } else { self }
    }

    /// The copy that [`Self::write`] would execute, if the view is contiguous.
    #[inline(always)]
    pub(super) fn prepare_write(&self, offset: usize, source: Span) -> Option<CopyOp> {
        self.as_span()
            .map(|span| CopyOp::new(span.part(offset, source.len()), source, self.is_non_temporal()))
    }

    /// Copies `source` to packed offset `offset`.
    #[inline(always)]
    pub fn write(&self, offset: usize, source: Span) {
        match self.as_span() {
            Some(span) if self.is_non_temporal() => span.part(offset, source.len()).stream_from(source),
            _ => self.for_each_run(offset, source.len(), |position, run| {
                run.copy_from(source.part(position, run.len()))
            }),
        }
    }

    /// Copies `start..start + len` of `source` to the same range of this view.
    #[inline(always)]
    pub fn copy_range(&self, source: &BufferView, start: usize, len: usize) {
        source.for_each_run(start, len, |position, run| self.write(start + position, run));
    }
}
