//! The segment layout: the header, one area per rank, the group slots, the page table and the heap.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU8, AtomicU64};

use super::oversubscription::CPU_LIMITS_WORDS;
use crate::sys::mapping::HUGE_PAGE;

/// The maximum number of ranks in a job.
pub const MAX_RANKS: usize = 1024;
/// The length of each rank's area.
pub const RANK_BYTES: usize = 4 << 20;
/// The maximum length of an arena of the heap.
pub const ARENA_BYTES: usize = 32 << 20;

/// Increment it with every change to the data that ranks exchange, here or in any other module.
pub const LAYOUT_VERSION: u64 = 6;
pub const MAGIC: u64 = u64::from_le_bytes(*b"shmcoll\0");

/// The start of the segment. The first two fields are the same in every version.
#[repr(C)]
pub struct Header {
    pub magic: AtomicU64,
    pub version: AtomicU64,
    pub rank_count: AtomicU64,
    /// The join state of the job, and the futex word on which joining ranks wait.
    pub join_state: AtomicU64,
    pub ready_rank_count: AtomicU64,
    pub probed_rank_count: AtomicU64,
    pub no_kernel_copy: AtomicU64,
    pub oversubscribed: AtomicU64,
    /// The size of rank 0's last-level cache, or 0 if it is unknown.
    pub cache_bytes: AtomicU64,
    /// The machine's measured figures, and the futex word on which ranks wait for them.
    pub figures: AtomicU64,
    _unused: [AtomicU64; 5],
    /// Nonzero once a rank has printed the notice that joining is stalled.
    pub stall_reported: AtomicU64,
    /// The number of bytes that ranks are currently reserving from the kernel.
    pub bytes_in_flight: AtomicU64,
    _rest_of_cache_line: [AtomicU64; 7],
    /// How many extents of the heap have been released.
    pub release_count: AtomicU64,
    _padding: [AtomicU64; 7],
    /// For measuring the figures: one counter per distance, at the start of its own pair of cache lines.
    pub ping_pong_counters: [[AtomicU64; 16]; 3],
    _rest_of_page: [AtomicU64; 432],
    /// The area that the whole job shares.
    pub common_area: [AtomicU64; 512],
    /// The error that ended joining.
    pub failure: [AtomicU8; 4096],
    pub records: [RankRecord; MAX_RANKS],
}

#[repr(C, align(512))]
pub struct RankRecord {
    pub join_state: AtomicU64,
    pub pid: AtomicU64,
    pub token_address: AtomicU64,
    pub token: AtomicU64,
    pub cache: AtomicU64,
    pub node: AtomicU64,
    /// 0 to detect oversubscription, or else 1 + the override in the rank's options.
    pub oversubscription_override: AtomicU64,
    /// 0, or else 1 + the first rank whose death this rank detected.
    pub first_dead_rank: AtomicU64,
    /// The rank's CPU quotas and affinity.
    pub cpu_limits: [AtomicU64; CPU_LIMITS_WORDS],
}

const HEADER_BYTES: usize = HUGE_PAGE;
/// The largest length that the protocol's offsets can address.
pub const MAX_SEGMENT_BYTES: usize = 32 << 40;
/// Each rank has this many slots for the control blocks of its groups. Unlike the heap, every rank has them mapped.
pub const GROUP_SLOT_COUNT: usize = 8;
pub const GROUP_SLOT_BYTES: usize = HUGE_PAGE / GROUP_SLOT_COUNT;

const _: () = assert!(offset_of!(Header, ping_pong_counters).is_multiple_of(128));
const _: () = assert!(RANK_BYTES.is_multiple_of(HUGE_PAGE));
const _: () = assert!(offset_of!(Header, common_area) == 4096 && size_of::<Header>() <= HEADER_BYTES);

pub const fn record(rank: usize) -> usize {
    offset_of!(Header, records) + rank * size_of::<RankRecord>()
}

#[inline]
pub const fn rank_area(rank: usize) -> usize {
    HEADER_BYTES + rank * RANK_BYTES
}

/// Slots with one `index` are adjacent, so that the members of a group need few page tables to reach each other's.
pub const fn group_slot(size: usize, rank: usize, index: usize) -> usize {
    rank_area(size) + (index * size + rank) * GROUP_SLOT_BYTES
}

/// The offset of the page table: one word per huge page, which identifies the heap extent that contains it.
pub const fn page_table(size: usize) -> usize {
    group_slot(size, 0, GROUP_SLOT_COUNT)
}

/// The end of the part that every rank maps, in a segment of `len` bytes.
pub const fn heap_start(size: usize, len: usize) -> usize {
    page_table(size) + (len / HUGE_PAGE * 8 + 8).next_multiple_of(HUGE_PAGE)
}
