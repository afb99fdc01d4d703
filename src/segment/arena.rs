//! An extent that is divided into blocks. Only chunks with current or recent blocks are backed by memory.

use std::ops::Range;
use std::sync::Arc;

use offset_allocator::{Allocation, Allocator};

use super::segment_file::SegmentFile;
use crate::Result;
use crate::sys::mapping::{HUGE_PAGE, Mapping};

/// The allocation granularity. No two blocks share a 128-byte pair of cache lines.
const UNIT: usize = 128;
/// Memory is reserved and discarded in multiples of this, which is a multiple of every base page size.
pub const CHUNK_BYTES: usize = 64 << 10;
/// From this length a block is backed by huge pages. Shorter blocks have separate arenas, so that they do not
/// keep a long block's huge page.
pub const HUGE_BLOCK_BYTES: usize = 256 << 10;

#[derive(Clone, Copy)]
struct Chunk {
    /// The number of blocks that overlap the chunk.
    block_count: u16,
    is_reserved: bool,
    is_zeroed: bool,
}

impl Chunk {
    fn is_idle(self) -> bool {
        self.is_reserved && self.block_count == 0
    }
}

pub struct Arena {
    pub mapping: Arc<Mapping>,
    pub has_huge_pages: bool,
    pub block_count: usize,
    allocator: Allocator,
    chunks: Box<[Chunk]>,
    idle_chunk_count: usize,
}

impl Arena {
    /// The shortest arena that has room for a block of `len` bytes.
    pub fn compute_min_len(len: usize) -> usize {
        offset_allocator::ext::min_allocator_size(len.div_ceil(UNIT) as u32) as usize * UNIT
    }

    /// An empty arena, for a rank that has `block_count` blocks in arenas of the same page size.
    pub fn new(mapping: Arc<Mapping>, is_zeroed: bool, has_huge_pages: bool, block_count: usize) -> Self {
        let len = mapping.range().len();
        // Setting up the allocator takes time for each block that it can hold, so that number starts small.
        let allocator =
            Allocator::with_max_allocs((len / UNIT) as u32, (4 * block_count).clamp(1024, len / UNIT) as u32);
        let chunks = vec![Chunk { block_count: 0, is_reserved: false, is_zeroed }; len / CHUNK_BYTES].into();
        Self { mapping, has_huge_pages, block_count: 0, allocator, chunks, idle_chunk_count: 0 }
    }

    /// The bytes cached for future blocks: unused memory, or all of its address space if it is empty.
    pub fn count_idle_bytes(&self) -> usize {
        CHUNK_BYTES * if self.block_count == 0 { self.chunks.len() } else { self.idle_chunk_count }
    }

    /// Allocates `len` bytes if they fit. Also returns their segment offset and whether they are zeroed.
    pub fn alloc(&mut self, file: &SegmentFile, len: usize) -> Result<Option<(Allocation, usize, bool)>> {
        let Some(allocation) = self.allocator.allocate(len.div_ceil(UNIT) as u32) else { return Ok(None) };
        let indices = find_chunks(allocation, len);
        if self.chunks[indices.clone()].iter().any(|chunk| !chunk.is_reserved) {
            let step = if self.has_huge_pages { HUGE_PAGE / CHUNK_BYTES } else { 1 };
            let widened = indices.start / step * step..indices.end.next_multiple_of(step);
            file.reserve(&self.mapping, self.get_offsets(widened.clone()))
                .inspect_err(|_| self.allocator.free(allocation))?;
            self.update_chunks(widened, |chunk| chunk.is_reserved = true);
        }
        let is_zeroed = self.chunks[indices.clone()].iter().all(|chunk| chunk.is_zeroed);
        self.update_chunks(indices, |chunk| {
            chunk.block_count += 1;
            chunk.is_zeroed = false;
        });
        self.block_count += 1;
        Ok(Some((allocation, self.mapping.range().start + allocation.offset as usize * UNIT, is_zeroed)))
    }

    pub fn free(&mut self, allocation: Allocation, len: usize) {
        self.update_chunks(find_chunks(allocation, len), |chunk| chunk.block_count -= 1);
        self.allocator.free(allocation);
        self.block_count -= 1;
    }

    /// Returns the idle chunks among the chunk-aligned `offsets` to the system.
    pub fn discard(&mut self, offsets: Range<usize>) {
        let start = self.mapping.range().start;
        let (mut index, end) = ((offsets.start - start) / CHUNK_BYTES, (offsets.end - start) / CHUNK_BYTES);
        while index < end {
            let idle_count = self.chunks[index..end].iter().take_while(|chunk| chunk.is_idle()).count();
            let run = index..index + idle_count;
            index = run.end + 1;
            if !run.is_empty() {
                // If the discard fails, the next block reserves the same pages again.
                let is_zeroed = self.mapping.discard(self.get_offsets(run.clone())).is_ok();
                self.update_chunks(run, |chunk| *chunk = Chunk { is_reserved: false, is_zeroed, ..*chunk });
            }
        }
    }

    fn update_chunks(&mut self, indices: Range<usize>, update: impl Fn(&mut Chunk)) {
        for chunk in &mut self.chunks[indices] {
            self.idle_chunk_count -= usize::from(chunk.is_idle());
            update(chunk);
            self.idle_chunk_count += usize::from(chunk.is_idle());
        }
    }

    fn get_offsets(&self, indices: Range<usize>) -> Range<usize> {
        let start = self.mapping.range().start;
        start + indices.start * CHUNK_BYTES..start + indices.end * CHUNK_BYTES
    }
}

/// The indices of the chunks that a block of `len` bytes overlaps.
fn find_chunks(allocation: Allocation, len: usize) -> Range<usize> {
    let start = allocation.offset as usize * UNIT;
    start / CHUNK_BYTES..(start + len).div_ceil(CHUNK_BYTES)
}

/// The offsets of the chunks that lie entirely within the `len` bytes at `offset`.
pub fn find_whole_chunks(offset: usize, len: usize) -> Range<usize> {
    offset.next_multiple_of(CHUNK_BYTES)..(offset + len) / CHUNK_BYTES * CHUNK_BYTES
}
