//! A rank's pool of staging buffers, shared by the operations of all its groups.
//!
//! Allocation never blocks. If the whole pool awaits acks from late peers, a small heap block is allocated
//! instead, so that no operation can stall another.

use std::collections::VecDeque;
use std::ops::{DerefMut, Range};

use super::ring_allocator::RingAllocator;
use super::{ReaderLocality, RecycledBufferStack, SharedMemory, StagingBuffer, StepContext};
use crate::Result;

/// Allocation wraps after this many bytes if it can: more than a reader's private cache holds, and a small
/// part of the shared cache.
const WRAP_BYTES: usize = 640 << 10;
const PAGE_BYTES: usize = 4096;

/// [`SharedMemory`] with the private state that this rank's transfers share.
pub trait Memory: SharedMemory {
    /// Exclusive access to this rank's pool.
    fn lock_pool(&self) -> impl DerefMut<Target = Pool<Self::Block>>;
    /// The length of every recycled buffer, a power of two.
    fn get_recycled_buffer_bytes(&self) -> usize;
}

struct HeapAllocation<B> {
    staging_buffer: StagingBuffer,
    group: u64,
    /// The staging buffer's block, and an attached block that is freed with it.
    blocks: (B, Option<B>),
}

/// The ring allocators, and the heap blocks allocated when they were full.
pub struct Pool<B> {
    main: RingAllocator,
    /// Live allocations filled the first [`WRAP_BYTES`], so this pass uses the whole range.
    uses_full_range: bool,
    /// When oversubscribed: memory that only readers on this rank's CPU access, which is cheap to rewrite.
    same_cpu: Option<RingAllocator>,
    heap_allocations: VecDeque<HeapAllocation<B>>,
    /// The recycled buffers that this rank owns.
    pub recycled_buffers: RecycledBufferStack,
}

impl<B> Pool<B> {
    /// A pool over `range` of the segment.
    pub fn new(range: Range<usize>, recycled_buffers: RecycledBufferStack) -> Self {
        let (main, heap_allocations) = (RingAllocator::new(range), VecDeque::new());
        Self { main, uses_full_range: false, same_cpu: None, heap_allocations, recycled_buffers }
    }

    /// A pool for ranks that share a CPU. It wraps as early as possible, since their pools would otherwise
    /// evict each other from the caches.
    pub fn new_oversubscribed(range: Range<usize>, recycled_buffers: RecycledBufferStack) -> Self {
        let middle = range.end - range.len() / 2 / PAGE_BYTES * PAGE_BYTES;
        let same_cpu = Some(RingAllocator::new(middle..range.end));
        Self { same_cpu, ..Self::new(range.start..middle, recycled_buffers) }
    }

    /// Allocates `len` payload bytes.
    pub fn allocate(
        &mut self,
        context: &StepContext<impl SharedMemory<Block = B>>,
        len: usize,
    ) -> Result<StagingBuffer> {
        Ok(self.allocate_ring(context, ReaderLocality::Anywhere, len, len)?.0)
    }

    /// Allocates `max_len` payload bytes if the pool has them, otherwise `min_len`. Also returns the length.
    pub fn allocate_ring<M: SharedMemory<Block = B>>(
        &mut self,
        context: &StepContext<M>,
        reader: ReaderLocality,
        min_len: usize,
        max_len: usize,
    ) -> Result<(StagingBuffer, usize)> {
        let (memory, group) = (context.memory, context.group.id);
        self.free_released_blocks(memory, 2);
        for len in std::iter::once(max_len).chain((min_len < max_len).then_some(min_len)) {
            if let Some(staging_buffer) = self.allocate_range(memory, group, reader, len) {
                staging_buffer.reset(memory);
                return Ok((staging_buffer, len));
            }
        }
        Ok((self.allocate_from_heap(context, min_len, &mut None)?, min_len))
    }

    fn allocate_range(
        &mut self,
        memory: &impl SharedMemory,
        group: u64,
        reader: ReaderLocality,
        len: usize,
    ) -> Option<StagingBuffer> {
        let main = &mut self.main;
        if let Some(same_cpu) = &mut self.same_cpu {
            let allocators =
                if reader == ReaderLocality::SameCpu { [same_cpu, main] } else { [main, same_cpu] };
            return allocators.into_iter().find_map(|allocator| {
                allocator.rewind(memory);
                allocator.allocate_range(memory, group, len)
            });
        }
        self.uses_full_range &= main.get_position() >= WRAP_BYTES;
        if !self.uses_full_range && main.get_position() >= WRAP_BYTES {
            main.rewind(memory);
        }
        let staging_buffer = main.allocate_range(memory, group, len).or_else(|| {
            main.skip_to(WRAP_BYTES)?;
            self.uses_full_range = true;
            main.allocate_range(memory, group, len)
        });
        staging_buffer.inspect(|_| main.prefetch_next_header(memory))
    }

    /// Allocates a staging buffer in the heap. On success it takes `attached`, which is freed with it.
    pub fn allocate_from_heap<M: SharedMemory<Block = B>>(
        &mut self,
        context: &StepContext<M>,
        payload_len: usize,
        attached: &mut Option<B>,
    ) -> Result<StagingBuffer> {
        let (offset, block) = context.memory.alloc(payload_len.saturating_add(StagingBuffer::HEADER))?;
        let staging_buffer = StagingBuffer::new(offset);
        staging_buffer.reset(context.memory);
        let (group, blocks) = (context.group.id, (block, attached.take()));
        self.heap_allocations.push_back(HeapAllocation { staging_buffer, group, blocks });
        Ok(staging_buffer)
    }

    /// Lets the last of `reader_count` readers discard the `len` bytes that they borrow in place. Call it right
    /// after allocating `staging_buffer`.
    pub fn enable_reader_discard<M: SharedMemory<Block = B>>(
        &mut self,
        memory: &M,
        staging_buffer: StagingBuffer,
        len: usize,
        reader_count: usize,
    ) {
        if let Some(HeapAllocation { blocks: (own, attached), .. }) =
            self.heap_allocations.back_mut().filter(|last| last.staging_buffer == staging_buffer)
            && len >= StagingBuffer::MIN_DISCARD_BYTES
            && memory.mark_exported(attached.as_mut().unwrap_or(own))
        {
            staging_buffer.set_reader_count(memory, reader_count);
        }
    }

    /// Frees the heap blocks that are released and acked. Stops after `max_busy_count` that are not.
    pub fn free_released_blocks<M: SharedMemory<Block = B>>(&mut self, memory: &M, max_busy_count: usize) {
        let mut busy_count = 0;
        while busy_count < max_busy_count.min(self.heap_allocations.len()) {
            if !self.heap_allocations[0].staging_buffer.is_free(memory) {
                self.heap_allocations.rotate_left(1);
                busy_count += 1;
            } else if let Some(allocation) = self.heap_allocations.pop_front() {
                allocation.free(memory);
            }
        }
    }

    /// Frees every staging buffer of `group`, acked or not. All its members must have left.
    pub fn reclaim<M: SharedMemory<Block = B>>(&mut self, memory: &M, group: u64) {
        self.main.reclaim(group);
        self.same_cpu.iter_mut().for_each(|allocator| allocator.reclaim(group));
        for _ in 0..self.heap_allocations.len() {
            match self.heap_allocations.pop_front() {
                Some(allocation) if allocation.group == group => allocation.free(memory),
                kept => self.heap_allocations.extend(kept),
            }
        }
    }
}

impl<B> HeapAllocation<B> {
    fn free<M: SharedMemory<Block = B>>(self, memory: &M) {
        std::iter::once(self.blocks.0).chain(self.blocks.1).for_each(|block| memory.free(block));
    }
}
