//! One rank's handle to its job's shared memory.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::errors::Context;
use super::heap::{Block, Heap};
use super::layout::{self, Header};
use super::mapped_segment::MappedSegment;
use super::segment_file::{SegmentFile, read_word};
use crate::sys::futex;
use crate::sys::process::{ForkGuard, Peer, Token};
use crate::sys::topology::Place;
use crate::{Error, ErrorKind, Result};

/// A [`MappedSegment`] to which this process is attached as a rank.
///
/// Dropping it releases the rank's liveness lock, but frees no page that peers may still read.
pub struct Segment {
    mapped: MappedSegment,
    rank: usize,
    pub(super) kernel_copy: bool,
    pub(super) oversubscribed: bool,
    fork_guard: ForkGuard,
    pub(super) token: Token,
    heap: Heap,
}

impl std::ops::Deref for Segment {
    type Target = MappedSegment;

    #[inline(always)]
    fn deref(&self) -> &MappedSegment {
        &self.mapped
    }
}

impl Segment {
    pub(super) fn new(file: SegmentFile, rank: usize, fork_guard: ForkGuard, token: Token) -> Self {
        let (mapped, heap) = (MappedSegment::new(file), Heap::default());
        Self { mapped, rank, kernel_copy: false, oversubscribed: false, fork_guard, token, heap }
    }

    /// The factor by which a rank lengthens the interval between liveness checks. A check takes time
    /// proportional to the rank count, which is too costly for hundreds of ranks on a few CPUs.
    pub fn get_poll_interval_factor(&self) -> u32 {
        self.size().div_ceil(128) as u32
    }

    /// This process's rank.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.file.rank_count
    }

    /// The length in bytes, heap included.
    #[inline]
    pub fn len(&self) -> usize {
        self.file.file_len
    }

    /// The offset of the job-wide area of 4 KiB, which is initially zero.
    #[inline]
    pub fn common_area(&self) -> usize {
        std::mem::offset_of!(Header, common_area)
    }

    /// The offset of the word that holds the machine's measured figures, which is initially zero.
    pub fn get_figures_offset(&self) -> usize {
        std::mem::offset_of!(Header, figures)
    }

    /// The offset of the counter, initially zero, of the pair that measures the figures at `distance_index`.
    pub fn get_ping_pong_offset(&self, distance_index: usize) -> usize {
        let counters = &self.file.header().ping_pong_counters;
        std::mem::offset_of!(Header, ping_pong_counters) + size_of_val(&counters[..distance_index])
    }

    /// The size of rank 0's last-level cache, if it is known and the job has more than two ranks.
    pub fn get_cache_bytes(&self) -> Option<usize> {
        Some(self.file.header().cache_bytes.load(Relaxed) as usize).filter(|&bytes| bytes != 0)
    }

    /// The offset of the [`layout::RANK_BYTES`] bytes that belong to `rank`, which are initially zero.
    #[inline]
    pub fn rank_area(&self, rank: usize) -> usize {
        debug_assert!(rank < self.size());
        layout::rank_area(rank)
    }

    /// Reads the word at `offset`, which may be invalid, without mapping it.
    pub fn read_unmapped_word(&self, offset: usize) -> Option<u64> {
        read_word(self.file.descriptor.get().ok()?, offset).ok()
    }

    /// Allocates a heap block that is aligned to 128 bytes and backed by memory. Not collective.
    pub fn alloc(&self, len: usize) -> Result<Block> {
        if self.is_inherited() {
            let message = "a forked child cannot allocate from its parent's heap";
            return Err(Error::new(ErrorKind::Forked, message));
        }
        self.heap.alloc(self, len)
    }

    /// Allocates at most [`layout::GROUP_SLOT_BYTES`] that all ranks have mapped, if this rank has a free slot.
    pub fn alloc_group_slot(&self, len: usize) -> Result<Option<Block>> {
        self.heap.alloc_group_slot(&self.file, self.rank, len)
    }

    /// Frees a block of this segment.
    pub fn free(&self, block: Block) {
        if !self.is_inherited() {
            self.heap.free(self, block);
        }
    }

    /// Marks `block` as a staging buffer, which is freed only some time after its readers have finished.
    /// Returns whether the last reader should [`discard`](MappedSegment::discard) it.
    pub fn mark_staged(&self, block: &mut Block) -> bool {
        self.heap.mark_staged(block)
    }

    /// Whether `rank` still runs and has not dropped its segment. Makes a system call.
    pub fn is_alive(&self, rank: usize) -> bool {
        rank == self.rank || self.file.is_locked(rank)
    }

    /// Fails if the program has closed the segment's file descriptor, which liveness checks need.
    pub fn check_descriptor(&self) -> Result<()> {
        self.file.descriptor.get().map(drop).context("check the liveness of the other ranks")
    }

    /// Records that this rank has detected the death of `rank`, so that peers can report the root cause.
    pub fn record_dead_rank(&self, rank: usize) {
        self.file.records()[self.rank].first_dead_rank.store(rank as u64 + 1, Relaxed);
    }

    /// The value that `rank` passed to [`record_dead_rank`](Self::record_dead_rank). Reliable once `rank` is
    /// known to have failed or exited.
    pub fn get_first_dead_rank(&self, rank: usize) -> Option<usize> {
        let encoded = self.file.records()[rank].first_dead_rank.load(Relaxed) as usize;
        encoded.checked_sub(1).filter(|&dead| dead < self.size())
    }

    /// The handle through which to read the private memory of `rank`.
    pub fn get_peer(&self, rank: usize) -> Peer {
        let record = &self.file.records()[rank];
        let token_address = record.token_address.load(Relaxed) as usize;
        Peer { pid: self.pid(rank), token_address, token: record.token.load(Relaxed) }
    }

    /// Whether kernel copies are enabled, and worked when probed, on all ranks.
    #[inline]
    pub fn kernel_copy(&self) -> bool {
        self.kernel_copy
    }

    /// Whether the job is oversubscribed. The same on every rank.
    #[inline]
    pub fn oversubscribed(&self) -> bool {
        self.oversubscribed
    }

    /// The cache and NUMA node of `rank` when it joined.
    pub fn get_place(&self, rank: usize) -> Place {
        let record = &self.file.records()[rank];
        Place { cache: record.cache.load(Relaxed) as u32, node: record.node.load(Relaxed) as u32 }
    }

    /// The pid of `rank` in its own namespace.
    pub fn pid(&self, rank: usize) -> u32 {
        self.file.records()[rank].pid.load(Relaxed) as u32
    }

    /// Sleeps while the low 32 bits of the word at `offset` equal those of `expected`, until a wake-up, a
    /// signal or `timeout`.
    pub fn futex_wait(&self, offset: usize, expected: u64, timeout: Duration) {
        futex::sleep(self.word(offset), expected, timeout);
    }

    /// Wakes all waiters on the word at `offset`.
    pub fn futex_wake(&self, offset: usize) {
        futex::wake(self.word(offset));
    }

    /// Whether this process is a forked child of the one that joined.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.fork_guard.is_inherited()
    }
}
