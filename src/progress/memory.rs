//! The transport's interfaces, over a rank's segment.

use std::ops::DerefMut;
use std::sync::atomic::Ordering::{self, Relaxed};
use std::sync::atomic::{compiler_fence, fence};
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

use super::Endpoint;
use crate::Result;
use crate::buffer::{CopyOp, LocalCopy, Span, prefetch};
use crate::ops::message::{Mailbox, MessageMemory};
use crate::segment::Block;
use crate::sys::membarrier;
use crate::transport::{Hints, Memory, Pool, ReaderLocality, SharedMemory, cpu_sharing, doorbell};
use crate::tuning::RECYCLED_BUFFER_BYTES;

impl SharedMemory for Endpoint {
    type Block = Block;

    #[inline]
    fn get_extent(&self) -> usize {
        self.segment.len()
    }

    #[inline(always)]
    fn map(&self, offset: usize, len: usize) -> Result<bool> {
        self.segment.map(offset, len)
    }

    #[inline]
    fn get_common_area(&self) -> usize {
        self.segment.common_area()
    }

    #[inline]
    fn get_rank_area(&self, world: usize) -> usize {
        self.segment.rank_area(world)
    }

    #[inline(always)]
    fn load(&self, offset: usize, order: Ordering) -> u64 {
        self.segment.word(offset).load(order)
    }

    #[inline(always)]
    fn store(&self, offset: usize, value: u64, order: Ordering) {
        self.segment.word(offset).store(value, order);
    }

    #[inline(always)]
    fn fetch_add(&self, offset: usize, value: u64, order: Ordering) -> u64 {
        self.segment.word(offset).fetch_add(value, order)
    }

    #[inline(always)]
    fn compare_exchange(&self, offset: usize, old: u64, new: u64, order: Ordering) -> bool {
        self.segment.word(offset).compare_exchange(old, new, order, Relaxed).is_ok()
    }

    #[inline(always)]
    fn fence(&self, order: Ordering) {
        fence(order);
    }

    #[inline(always)]
    fn light_fence(&self, order: Ordering) {
        compiler_fence(order);
    }

    fn heavy_fence(&self, order: Ordering) {
        fence(order);
        // A seccomp filter may deny the call at any time. A wake-up can then be one check interval late, once.
        if !self.segment.oversubscribed() && !membarrier::fence_all_threads() {
            doorbell::disable_asymmetric_fence(self);
        }
    }

    fn wake(&self, offset: usize) {
        self.segment.futex_wake(offset);
    }

    #[inline(always)]
    fn get_readable_span(&self, offset: usize, len: usize) -> Span {
        self.segment.span(offset, len)
    }

    #[inline(always)]
    fn get_writable_span(&self, offset: usize, len: usize) -> Span {
        self.segment.span(offset, len)
    }

    #[inline]
    fn find_heap_offset(&self, span: Span) -> Option<usize> {
        self.segment.locate(span)
    }

    fn read_peer(&self, world: usize, address: usize, into: Span) -> bool {
        self.segment.read_peer(world, address, into)
    }

    fn alloc(&self, len: usize) -> Result<(usize, Block)> {
        self.segment.alloc(len).map(|block| (block.offset(), block))
    }

    fn free(&self, block: Block) {
        self.segment.free(block);
    }

    fn mark_exported(&self, block: &mut Block) -> bool {
        self.segment.mark_staged(block)
    }

    fn discard_pages(&self, offset: usize, len: usize) {
        self.segment.discard(offset, len);
    }
}

impl Memory for Endpoint {
    #[inline]
    fn lock_pool(&self) -> impl DerefMut<Target = Pool<Block>> {
        self.pool.lock()
    }

    #[inline(always)]
    fn get_recycled_buffer_bytes(&self) -> usize {
        RECYCLED_BUFFER_BYTES
    }
}

impl MessageMemory for Endpoint {
    #[inline]
    fn lock_mailbox(&self) -> impl DerefMut<Target = Mailbox> {
        self.mailbox.lock()
    }
}

impl Hints for Endpoint {
    #[inline(always)]
    fn prefetch_read(&self, offset: usize) {
        prefetch::for_reading(self.segment.address(offset));
    }

    #[inline(always)]
    fn prefetch_write(&self, offset: usize) {
        prefetch::for_writing(self.segment.address(offset));
    }

    #[inline(always)]
    fn prioritize_stores(&self) {
        prefetch::block_speculative_loads();
    }

    #[inline(always)]
    fn delay_first_poll(&self, number: u64, is_eager: bool) {
        self.poll_tuners[usize::from(is_eager)].pause_before_poll(number);
    }

    #[inline(always)]
    fn should_prefetch_with_flag(&self, len: usize, written: usize) -> bool {
        len <= self.poll_tuners[0].prefetch_limit() || self.store_policies[0].skips_destination_read(written)
    }

    fn read_clock_ns(&self) -> u64 {
        clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(0, |time| Duration::from(time).as_nanos() as u64)
    }

    fn balance_cpus(&self) {
        if let Ok(cpu) = nix::sched::sched_getcpu() {
            cpu_sharing::publish_cpu(self, self.segment.rank(), self.cpu_balancer.note_wait(cpu));
        }
    }

    #[inline(always)]
    fn copy_for_reader(&self, reader: ReaderLocality, into: Span, from: Span, local: Option<&mut LocalCopy>) {
        match reader {
            ReaderLocality::Anywhere => self.store_policies[0].copy_for_peer(into, from, local),
            ReaderLocality::WriterCached => self.store_policies[1].copy_for_peer(into, from, local),
            ReaderLocality::SameCpu => LocalCopy::run_with_optional(local, CopyOp::new(into, from, false)),
        }
    }
}
