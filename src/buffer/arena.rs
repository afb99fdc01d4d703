//! Private memory for the intermediate data of one call.

use std::sync::Arc;

use super::{BufferView, Layout, Span};

const ALIGNMENT: usize = 64;
const MIN_CHUNK_BYTES: usize = 4 << 10;

/// A bump allocator. Its owner must not use its spans and views after [`Self::reset`], or after dropping it.
#[derive(Default)]
pub struct Arena {
    /// Never resized, and accessed only through spans.
    chunks: Vec<Vec<u8>>,
    /// The current chunk, and the bytes used in it.
    position: (usize, usize),
    layouts: Vec<Arc<Layout>>,
    /// The bytes allocated since the last rewind, and their maximum since the last reset.
    used_bytes: usize,
    pub peak_bytes: usize,
}

impl Arena {
    pub fn allocate(&mut self, len: usize) -> Span {
        if len == 0 {
            return Span::EMPTY;
        }
        let padded_len = len.next_multiple_of(ALIGNMENT);
        while self
            .chunks
            .get(self.position.0)
            .is_some_and(|chunk| chunk.len() - ALIGNMENT - self.position.1 < padded_len)
        {
            self.position = (self.position.0 + 1, 0);
        }
        if self.position.0 == self.chunks.len() {
            self.add_chunk(padded_len);
        }
        let (chunk, offset) = (&mut self.chunks[self.position.0], self.position.1);
        (self.position.1, self.used_bytes) = (offset + padded_len, self.used_bytes + padded_len);
        self.peak_bytes = self.peak_bytes.max(self.used_bytes);
        // SAFETY: no reference to the bytes exists, and they are not moved or freed before `reset`.
        let bytes = unsafe { Span::new(chunk.as_mut_ptr(), chunk.len()) };
        bytes.part(bytes.as_ptr().addr().wrapping_neg() % ALIGNMENT + offset, len)
    }

    fn add_chunk(&mut self, len: usize) {
        self.chunks.push(vec![0; len.max(MIN_CHUNK_BYTES) + ALIGNMENT]);
    }

    /// The elements of `buffer`, of `element_size` bytes, that `layout` selects.
    pub fn make_view(&mut self, buffer: Span, layout: Arc<Layout>, element_size: usize) -> BufferView {
        if element_size == 0 {
            return Span::EMPTY.into();
        }
        // SAFETY: the layout is immutable, and `self` keeps it alive until `reset`.
        unsafe { BufferView::from_layout(buffer, self.layouts.push_mut(layout), element_size) }
    }

    /// Makes later spans overlap the earlier ones, which stay valid.
    pub fn rewind(&mut self) {
        (self.position, self.used_bytes) = ((0, 0), 0);
    }

    /// Invalidates all spans, and keeps their memory. Several chunks are replaced by one, so that the same allocations then need no more.
    #[inline]
    pub fn reset(&mut self) {
        if self.chunks.len() > 1 {
            self.chunks.clear();
            self.add_chunk(self.peak_bytes);
        }
        self.layouts.clear();
        (self.position, self.used_bytes, self.peak_bytes) = ((0, 0), 0, 0);
    }
}
