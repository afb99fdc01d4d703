//! The parameters that select a call's algorithm and a transfer's send policy.
//!
//! The algorithm depends only on values that all ranks share. Each sender chooses its own transfer method.

use crate::schedule::SchedulePolicy;
use crate::transport::layout::CACHE_LINE_BYTES;
use crate::transport::{Algorithm, SendPolicy, Way};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// The bytes that share a cache line with the flag of a second cell, or of a table's cell.
pub const FLAG_LINE_BYTES: usize = CACHE_LINE_BYTES - 8;
/// Up to this many ranks a hierarchy has nothing to save, and their calls allocate no memory.
const MAX_UNMODELLED_RANKS: usize = 8;
/// Up to this many ranks, polling all of them is faster than the extra cache-line transfers of a tree.
const FLAT_RANKS: usize = 16;
/// Oversubscribed ranks wait for time slices, not for cache lines, so their limit is higher.
const FLAT_RANKS_OVERSUBSCRIBED: usize = 32;
/// The longest block that is stored inline in a descriptor table, and the longest such table.
const TABLE_INLINE_BYTES: usize = 4 * KIB;
const TABLE_BYTES: usize = 256 * KIB;
/// From this length, oversubscribed ranks with a block per peer gain from a single kernel copy, which readers make
/// in their own time slices. With one CPU per rank, staging was at least as fast at every length.
const KERNEL_COPY_BYTES: usize = 256 * KIB;
/// Up to this many concurrent transfers, each ring is long enough to stage a block in few time slices. The second
/// value is for fast `rep movsb`, which makes staging a block shorter than [`RING_BYTES`] cheaper.
const STAGED_STREAMS: [usize; 2] = [4, 8];
/// A longer multicast completes only once it is matched, which bounds the copies that a sender accumulates.
const EAGER_MULTICAST_BYTES: usize = MIB;
/// From this length, a single copy from the shared heap is worth waiting for the readers.
const SHARED_BYTES: usize = 2 * KIB;
/// The same for oversubscribed ranks, for which that wait costs a time slice.
const SHARED_BYTES_OVERSUBSCRIBED: usize = 32 * KIB;
/// From this length, dividing a copy between sender and reader is worth the cache-line transfers that it takes.
const COOPERATIVE_COPY_BYTES: usize = 16 * KIB;
/// The shortest staged chunk, which takes as long to copy as to publish. An idle reader waits for the copy of the
/// first chunk and the publication of each, so the best length is the geometric mean of this and the total.
const SHORT_CHUNK_BYTES: usize = 8 * KIB;
/// From this length, a sender gains from copying its own block as it stages, though an idle reader waits longer.
const PAIRED_COPY_BYTES: usize = 64 * KIB;
/// The bytes of its own block that a rank copies per step while nothing arrives. With a power of two, and blocks
/// that are powers of two, the two copies that follow would evict each other's cache lines on AMD processors.
const OWN_CHUNK_BYTES: usize = 67 * KIB;
/// The default staging memory for all transfers of one call.
pub const RING_BYTES: usize = MIB;
/// From this length, an oversubscribed rank that only sends touches more memory in recycled buffers than in its pool.
const MAX_RECYCLED_BYTES_OVERSUBSCRIBED: usize = 256 * KIB;
/// From this length, a block is worth the fence that non-temporal stores need.
const UNCACHED_BLOCK_BYTES: usize = 64 * KIB;

/// The figures of a machine. Arrays are indexed by distance: in one cache, in one NUMA node, and
/// between nodes. 1 GB/s is one byte per nanosecond.
#[derive(Clone, Copy, Debug)]
pub struct MachineFigures {
    /// From a store to the load that sees it.
    pub latency_ns: [f64; 3],
    /// One core copying from another.
    pub read_gbs: [f64; 3],
    /// One core copying or reducing bytes that it holds.
    pub local_gbs: f64,
    /// All cores of a cache, and of a NUMA node, copying from or to others.
    pub link_gbs: [f64; 2],
    /// The misses on flags that one core overlaps.
    pub overlap: f64,
    /// The instructions of one step of a schedule.
    pub step_ns: f64,
    /// The further instructions of a call that does not run inline.
    pub schedule_ns: f64,
    /// Those of each level of a hierarchical algorithm.
    pub level_ns: f64,
}

/// The inputs of selection. All ranks of a group have the same values, except for `way`.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// The number of ranks.
    pub size: usize,
    /// The ranks outnumber the CPUs.
    pub oversubscribed: bool,
    /// Consecutive ranks alternate between caches.
    pub interleaved: bool,
    /// Kernel copy works between all ranks.
    pub kernel_copy: bool,
    /// The processor has fast `rep movsb`.
    pub fast_rep_movsb: bool,
    /// The forced algorithm, for the collectives that it supports.
    pub algorithm: Option<Algorithm>,
    /// The forced transfer method, where it is possible.
    pub way: Option<Way>,
    /// Transfers in flight per direction in a scatter-destination alltoall.
    pub window: usize,
    /// Bytes of staging memory for one call, and the most that may be unread when a call starts. Tests reduce it.
    pub ring_bytes: usize,
    /// Payloads for one reader above this length use recycled buffers. Tests reduce it.
    pub recycled_threshold: usize,
    /// The inline limit in bytes between two ranks, regardless of slot capacity. Tests reduce it.
    pub pair_inline_bytes: usize,
    /// Among few ranks, a transfer up to this length is staged as one chunk.
    pub one_chunk_bytes: usize,
    /// The length of a staged chunk that no reader waits for.
    pub long_chunk_bytes: usize,
    /// From this length, a block evicts itself from the caches.
    pub uncached_bytes: usize,
    /// The assumed capacity of a last-level cache.
    pub cache_bytes: usize,
    /// The ranks with a CPU each that are assumed to share one.
    pub ranks_per_cache: usize,
    /// The same on all ranks.
    pub figures: MachineFigures,
    /// Tests set it to select the algorithm at this index, in order of cost and modulo their number.
    pub candidate_index: usize,
    /// Repeated calls time two algorithms whose costs are close. The simulator turns this off to count costs.
    pub runs_trials: bool,
}

/// How a transfer's bytes are used, which restricts its transfer methods.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// Copied. It is the sender's only block.
    Copied,
    /// Copied. The sender has one block for each peer.
    Personalized,
    /// Reduced without a copy, in elements of this size.
    Reduced(usize),
}

impl Tuning {
    /// Whether the ranks are few enough for each to poll all others.
    #[inline(always)]
    pub fn has_few_ranks(&self) -> bool {
        self.size <= if self.oversubscribed { FLAT_RANKS_OVERSUBSCRIBED } else { FLAT_RANKS }
    }

    /// Whether algorithms are selected by their estimated costs. The model knows nothing of context switches.
    #[inline(always)]
    pub fn has_cost_model(&self) -> bool {
        self.size > MAX_UNMODELLED_RANKS && !self.oversubscribed
    }

    /// Whether two ranks each reduce half of a non-inline reduce or allreduce if all its buffers are shared.
    #[inline]
    pub fn splits_shared_reduction(&self) -> bool {
        self.size == 2
            && matches!((self.algorithm, self.way), (None, _) | (Some(Algorithm::Flat), Some(Way::Shared)))
    }

    /// Whether oversubscribed ranks stage all of a call's bytes before they post it.
    pub fn stages_before_post(&self, algorithm: Algorithm, bytes: usize) -> bool {
        matches!(algorithm, Algorithm::Flat | Algorithm::Inline) && bytes <= self.long_chunk_bytes
    }

    /// The send policy for `len` bytes that `readers` ranks read, as one of `streams` concurrent transfers.
    #[inline]
    pub fn select_policy(&self, flow: Flow, len: usize, readers: usize, streams: usize) -> SendPolicy {
        let (shared, kernel) = match self.way {
            None if self.oversubscribed => {
                let staged = STAGED_STREAMS[usize::from(self.fast_rep_movsb && len < RING_BYTES)];
                let kernel = len >= KERNEL_COPY_BYTES && flow == Flow::Personalized && streams > staged;
                (len >= SHARED_BYTES_OVERSUBSCRIBED, kernel)
            }
            None => (len >= SHARED_BYTES, false),
            Some(way) => (way == Way::Shared, way == Way::Kernel),
        };
        let grain = if let Flow::Reduced(element) = flow { element } else { 1 };
        SendPolicy {
            reader_count: readers,
            reader: None,
            element_bytes: grain,
            ring_bytes: self.ring_bytes >> streams.next_power_of_two().trailing_zeros(),
            chunk_bytes: if self.oversubscribed || len <= self.one_chunk_bytes && self.size <= FLAT_RANKS {
                self.long_chunk_bytes
            } else {
                (1 << ((len.max(1).ilog2() + SHORT_CHUNK_BYTES.ilog2()) / 2))
                    .clamp(SHORT_CHUNK_BYTES, self.long_chunk_bytes)
            },
            fuses_local_copy: len >= PAIRED_COPY_BYTES,
            allows_inline: matches!(self.way, None | Some(Way::Inline)),
            allows_recycled: len > self.recycled_threshold,
            allows_shared: shared,
            allows_kernel: kernel && self.kernel_copy && !matches!(flow, Flow::Reduced(_)),
            is_contiguous: false,
            is_synchronous: false,
            allows_cooperative: false,
        }
    }

    /// Adapts `policy` to a call in which every rank sends and receives. None is idle while a chunk is staged, so
    /// short chunks only add cache-line transfers, and fast `rep movsb` beats kernel copy.
    #[inline]
    pub fn adapt_to_exchange(&self, policy: SendPolicy) -> SendPolicy {
        let allows_kernel = policy.allows_kernel && (self.way.is_some() || !self.fast_rep_movsb);
        SendPolicy { chunk_bytes: self.long_chunk_bytes, fuses_local_copy: true, allows_kernel, ..policy }
    }

    /// The send policy for a sender that has one reader and is otherwise idle.
    #[inline]
    pub fn select_single_reader_policy(&self, len: usize, reader: usize) -> SendPolicy {
        let mut policy = self.select_policy(Flow::Copied, len, 1, 1).with_reader(reader);
        policy.allows_cooperative =
            !self.oversubscribed && (len >= COOPERATIVE_COPY_BYTES || self.way == Some(Way::Shared));
        policy.allows_recycled &= !self.oversubscribed || len < MAX_RECYCLED_BYTES_OVERSUBSCRIBED;
        policy
    }

    /// The send policy for a multicast, which is staged contiguously so that receivers can borrow it.
    pub fn select_multicast_policy(&self, len: usize, readers: usize) -> SendPolicy {
        let mut policy = self.select_policy(Flow::Copied, len, readers, 1);
        (policy.allows_shared, policy.allows_kernel) = (false, false);
        SendPolicy { is_contiguous: true, is_synchronous: len > EAGER_MULTICAST_BYTES, ..policy }
    }

    /// The limits of a schedule with all its steps in progress at once, and up to `cell_count` cells in its table.
    #[inline]
    pub fn select_schedule_policy(&self, cell_count: usize) -> SchedulePolicy {
        SchedulePolicy {
            window: usize::MAX,
            table_inline_bytes: TABLE_INLINE_BYTES.min(TABLE_BYTES >> cell_count.next_power_of_two().ilog2()),
            min_table_inline_bytes: 0,
            local_chunk_bytes: OWN_CHUNK_BYTES,
            short_local_chunk_bytes: OWN_CHUNK_BYTES / 16,
        }
    }

    /// The same for a schedule of rounds. Its table stays in the slot if it can, since its readers then need no acks.
    pub fn select_rounds_policy(&self, cell_count: usize, slot_capacity: usize) -> SchedulePolicy {
        let policy = self.select_schedule_policy(cell_count);
        let Some(line_count) = (slot_capacity / cell_count.max(1) / CACHE_LINE_BYTES).checked_sub(1) else {
            return policy;
        };
        let table_inline_bytes = FLAG_LINE_BYTES.max(line_count * CACHE_LINE_BYTES);
        SchedulePolicy { table_inline_bytes, min_table_inline_bytes: FLAG_LINE_BYTES, ..policy }
    }

    /// Whether a received block of `len` bytes uses non-temporal stores, in a call whose two buffers total
    /// `bytes`.
    #[inline]
    pub fn bypasses_caches(&self, len: usize, bytes: usize) -> bool {
        let ranks_per_cache =
            if self.oversubscribed { self.size } else { self.size.min(self.ranks_per_cache) };
        len >= UNCACHED_BLOCK_BYTES
            && bytes.saturating_mul(ranks_per_cache) > self.cache_bytes << u8::from(self.fast_rep_movsb)
    }
}
