//! A copy within one rank, executed incrementally and interleaved with the rank's transfers.

use super::{BufferView, CopyOp, Span};

/// An incremental copy. The default value is empty.
pub struct LocalCopy {
    destination: BufferView,
    source: BufferView,
    /// The number of bytes, at the end, that are not yet copied.
    remaining_bytes: usize,
}

impl Default for LocalCopy {
    #[inline(always)]
    fn default() -> Self {
        Self::new(Span::EMPTY.into(), Span::EMPTY.into())
    }
}

impl LocalCopy {
    /// `destination` and `source` must have the same length.
    #[inline]
    pub fn new(destination: BufferView, source: BufferView) -> Self {
        Self { destination, source, remaining_bytes: source.len() }
    }

    /// The number of bytes that are not yet copied.
    #[inline]
    pub fn remaining_bytes(&self) -> usize {
        self.remaining_bytes
    }

    /// Copies up to `max_bytes` more bytes.
    #[inline]
    pub fn advance(&mut self, max_bytes: usize) {
        let len = self.remaining_bytes.min(max_bytes);
        // A finished copy may outlive its call, and therefore the layouts of its views.
        if len > 0 {
            self.destination.copy_range(&self.source, self.source.len() - self.remaining_bytes, len);
            self.remaining_bytes -= len;
        }
    }

    /// Executes `other`, interleaved with up to as many bytes of this copy to hide its memory stalls.
    #[inline]
    pub fn run_interleaved(&mut self, other: CopyOp) {
        let len = self.remaining_bytes.min(other.len());
        let Some(source) = self.source.as_span().filter(|_| len > 0) else { return other.run() };
        let offset = source.len() - self.remaining_bytes;
        let local_part = self.destination.prepare_write(offset, source.part(offset, len));
        let Some(local_part) = local_part else { return other.run() };
        other.part(0, len).run_interleaved(local_part);
        self.remaining_bytes -= len;
        if len < other.len() {
            other.part(len, other.len() - len).run();
        }
    }

    /// Executes `other`, through [`Self::run_interleaved`] if there is a `local` copy.
    #[inline(always)]
    pub fn run_with_optional(local: Option<&mut Self>, other: CopyOp) {
        match local {
            Some(local) => local.run_interleaved(other),
            None => other.run(),
        }
    }

    /// Performs [`BufferView::write`] on `other`, interleaved with this copy if `other` is contiguous.
    #[inline]
    pub fn write_interleaved(&mut self, other: &BufferView, offset: usize, source: Span) {
        match other.prepare_write(offset, source) {
            Some(copy) => self.run_interleaved(copy),
            None => other.write(offset, source),
        }
    }
}
