//! A ring allocator for staging buffers, so that a cache line leaves its reader's cache before it is rewritten.

use std::collections::VecDeque;
use std::ops::Range;

use super::{SharedMemory, StagingBuffer};

/// Allocations are multiples of this size, which bounds their number.
const GRANULE_BYTES: usize = 512;
/// The ring counts as full after this many live allocations have been skipped.
const MAX_SKIP_COUNT: usize = 64;

struct Allocation {
    offset: usize,
    end: usize,
    group: u64,
}

impl Allocation {
    fn is_free(&self, memory: &impl SharedMemory) -> bool {
        StagingBuffer::new(self.offset).is_free(memory)
    }
}

pub struct RingAllocator {
    range: Range<usize>,
    next: usize,
    /// In address order, starting from `next`.
    allocations: VecDeque<Allocation>,
}

impl RingAllocator {
    pub fn new(range: Range<usize>) -> Self {
        Self { next: range.start, allocations: VecDeque::with_capacity(range.len() / GRANULE_BYTES), range }
    }

    /// The offset of the next allocation from the start of the range.
    pub fn get_position(&self) -> usize {
        self.next - self.range.start
    }

    /// Wraps to the start of the range, if the first allocation there is free.
    pub fn rewind(&mut self, memory: &impl SharedMemory) {
        let lowest = self.allocations.partition_point(|allocation| allocation.offset >= self.next);
        if self.allocations.get(lowest).is_none_or(|allocation| allocation.is_free(memory)) {
            self.allocations.rotate_left(lowest);
            self.next = self.range.start;
        }
    }

    /// Advances to `position`, if it lies ahead.
    pub fn skip_to(&mut self, position: usize) -> Option<()> {
        let target = Some(self.range.start + position)
            .filter(|target| (self.next + 1..self.range.end).contains(target))?;
        while let Some(allocation) =
            self.allocations.front().filter(|allocation| (self.next..target).contains(&allocation.offset))
        {
            self.next = allocation.end;
            self.allocations.rotate_left(1);
        }
        self.next = self.next.max(target);
        Some(())
    }

    /// Allocates a header and `len` bytes. The caller resets the header.
    pub fn allocate_range(
        &mut self,
        memory: &impl SharedMemory,
        group: u64,
        len: usize,
    ) -> Option<StagingBuffer> {
        let len = len.checked_add(StagingBuffer::HEADER)?.checked_next_multiple_of(GRANULE_BYTES)?;
        let mut skip_count = 0;
        while skip_count < MAX_SKIP_COUNT && len <= self.range.len() {
            let following = self.allocations.front().filter(|allocation| allocation.offset >= self.next);
            match following {
                _ if following.map_or(self.range.end, |allocation| allocation.offset) - self.next >= len => {
                    let offset = self.next;
                    self.next += len;
                    self.allocations.push_back(Allocation { offset, end: self.next, group });
                    return Some(StagingBuffer::new(offset));
                }
                Some(allocation) if allocation.is_free(memory) => _ = self.allocations.pop_front(),
                Some(allocation) => {
                    (self.next, skip_count) = (allocation.end, skip_count + 1);
                    self.allocations.rotate_left(1);
                }
                None => (self.next, skip_count) = (self.range.start, skip_count + 1),
            }
        }
        None
    }

    /// Prefetches the header that the next allocation will probably check and reuse. A reader wrote it last.
    pub fn prefetch_next_header(&self, memory: &impl SharedMemory) {
        if self.next < self.range.end {
            StagingBuffer::new(self.next).prefetch_header(memory);
        }
    }

    /// Frees every allocation of `group`.
    pub fn reclaim(&mut self, group: u64) {
        self.allocations.retain(|allocation| allocation.group != group);
    }
}
