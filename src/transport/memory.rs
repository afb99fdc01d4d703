//! The interface between the transport and its backing memory: a segment, the simulator or loom.

use std::sync::atomic::Ordering;

use super::Hints;
use crate::Result;
use crate::buffer::Span;

/// One rank's view of the job's memory. Offsets are in bytes and mean the same on every rank.
pub trait SharedMemory: Hints {
    /// A block of the shared heap.
    type Block;

    /// One past the last valid offset.
    fn get_extent(&self) -> usize;
    /// Maps `len` bytes at a valid offset that a peer published. False if no rank has allocated them.
    fn map(&self, _offset: usize, _len: usize) -> Result<bool> {
        Ok(true)
    }
    /// The offset of the job-wide words.
    fn get_common_area(&self) -> usize;
    /// The offset of the area of `world_rank`.
    fn get_rank_area(&self, world_rank: usize) -> usize;

    /// Loads the word at `offset`.
    fn load(&self, offset: usize, order: Ordering) -> u64;
    /// Stores the word at `offset`.
    fn store(&self, offset: usize, value: u64, order: Ordering);
    /// Adds with wrapping, and returns the previous value.
    fn fetch_add(&self, offset: usize, value: u64, order: Ordering) -> u64;
    /// Stores `new` if the word holds `old`. A failure is a relaxed load.
    fn compare_exchange(&self, offset: usize, old: u64, new: u64, order: Ordering) -> bool;
    /// A memory fence.
    fn fence(&self, order: Ordering);
    /// The cheap side of an asymmetric fence, which orders only against a [`Self::heavy_fence`].
    fn light_fence(&self, order: Ordering);
    /// The expensive side: it acts as a fence at the current instruction of every thread of the job.
    fn heavy_fence(&self, order: Ordering);
    /// Wakes the threads that sleep on the word at `offset`.
    fn wake(&self, offset: usize);

    /// A span that the caller reads immediately.
    fn get_readable_span(&self, offset: usize, len: usize) -> Span;
    /// A span that the caller writes immediately.
    fn get_writable_span(&self, offset: usize, len: usize) -> Span;
    /// The offset of `span`, if it is in the shared heap.
    fn find_heap_offset(&self, span: Span) -> Option<usize>;
    /// Copies from `address` in the private memory of `world_rank`. False if the system call fails.
    fn read_peer(&self, world_rank: usize, address: usize, destination: Span) -> bool;

    /// Allocates a heap block. Also returns its offset.
    fn alloc(&self, len: usize) -> Result<(usize, Self::Block)>;
    /// Returns a block to the heap.
    fn free(&self, block: Self::Block);
    /// Records that readers borrow `block`. Returns whether the last should call [`Self::discard_pages`].
    fn mark_exported(&self, _block: &mut Self::Block) -> bool {
        false
    }
    /// Returns the pages of `len` bytes that will not be read again to the operating system.
    fn discard_pages(&self, _offset: usize, _len: usize) {}
}
