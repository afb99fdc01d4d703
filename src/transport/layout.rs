//! The offsets of the transport's shared words. Words with different writers are in different cache lines.

/// The longest inline payload of a slot. Above it, a pipelined copy on both sides repays a transfer's overhead.
const SLOT_INLINE_BYTES: usize = 12 << 10;

/// The most bytes that one transfer copies per poll, so that other transfers also progress.
pub const QUANTUM: usize = 64 << 10;
/// A transfer up to this length is published and prefetched as one chunk, since each further chunk costs its
/// reader a cache-line transfer. Trees still split it, to pipeline their levels.
pub const ONE_CHUNK_BYTES: usize = 24 << 10;
/// The most bytes of a peer that a reader prefetches at once, to cover the hardware prefetcher's slow start.
pub(super) const PREFETCH_BYTES: usize = 4 << 10;

/// The cache-line size that the layout assumes.
pub const CACHE_LINE_BYTES: usize = 64;

/// Visits the start of each cache line that overlaps `bytes`, which must not be empty.
#[inline(always)]
pub fn for_each_cache_line(bytes: std::ops::Range<usize>, mut visit: impl FnMut(usize)) {
    let mut line = bytes.start / CACHE_LINE_BYTES * CACHE_LINE_BYTES;
    loop {
        visit(line);
        line += CACHE_LINE_BYTES;
        if line >= bytes.end {
            return;
        }
    }
}

/// Offsets in the job-wide area.
pub mod common {
    /// The number of threads in the job that sleep or are about to.
    pub const SLEEPERS: usize = 0;
    /// Set once a kernel copy has failed.
    pub const KERNEL_DENIED: usize = 128;
    /// The time of the last stall warning, and the number of such warnings.
    pub const STALL_NOTICES: usize = 256;
}

/// Offsets in a rank's area.
pub mod rank {
    /// The futex word.
    pub const DOORBELL: usize = 0;
    /// One more than the CPU that an oversubscribed rank last waited on.
    pub const CPU: usize = 64;
    /// Envelopes of messages to this rank.
    pub const INBOX: usize = 512;
    /// What the rank's threads are waiting for, for `shmcoll inspect`.
    pub const ACTIVITIES: usize = 521 << 10;
    /// The control block of the world communicator.
    pub const WORLD: usize = 528 << 10;
    /// The pool of staging buffers.
    pub const POOL: usize = 920 << 10;
    /// The rank's initial recycled buffers, up to the end of the area.
    pub const RECYCLED_BUFFERS: usize = 3583 << 10;
}

/// Offsets in a control block, of which each member of a group has one.
pub mod control {
    /// Live, closed or failed.
    pub const STATE: usize = 0;
    /// The offset of the ring for any-root broadcasts, once it exists.
    pub const ANY_ROOT_RING: usize = 8;
    /// The name in the member's rendezvous record, while a host library allgathers those of a new group.
    pub const RENDEZVOUS_NAME: usize = 16;
    /// How many of this member's threads are writing into a peer's shared block.
    pub const WRITING: usize = 64;
    /// The number of members that will never access this block again.
    pub const LEFT: usize = 128;
    /// The error that this member failed with.
    pub const FAILURE: usize = 192;
    /// In the block of rank 0: a ballot for each of the group's trials.
    pub const TRIALS: usize = 640;
    /// The most trials of a group.
    pub const TRIAL_COUNT: usize = 32;
    /// The main ring of slots.
    pub const RING: usize = TRIALS + 8 * TRIAL_COUNT;
}

/// Offsets in a ring of slots.
pub mod ring {
    /// The owner has finished every call before this one.
    pub const DONE: usize = 0;
    /// The owner has posted every call before this one.
    pub const POSTED: usize = 8;
    /// In an any-root ring: the owner has started every call before this one, with or without a slot.
    pub const STARTED: usize = 16;
    /// In an any-root ring: one more than the last call whose root the owner has claimed.
    pub const CLAIMED: usize = 24;
    /// The first slot.
    pub const SLOTS: usize = 128;
}

/// The dimensions of a ring of slots. A slot holds a rank's control data for one call in every `depth`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Geometry {
    /// A power of two, at most 1,024: how far a rank may run ahead of its partners.
    pub depth: usize,
    /// Inline capacity beyond the header's cache line, in whole cache lines.
    pub overflow_bytes: usize,
}

impl Geometry {
    /// Deep enough for oversubscribed ranks to complete many calls per time slice.
    pub const WORLD: Self = Self { depth: 32, overflow_bytes: SLOT_INLINE_BYTES };
    /// For a rank's first few groups: the same inline capacity as the world.
    pub const GROUP: Self = Self { depth: 16, ..Self::WORLD };
    /// For all its further groups: 7 KiB a member.
    pub const COMPACT: Self = Self { overflow_bytes: 256, ..Self::GROUP };
    /// Any-root broadcasts may find their roots in any order, so each keeps a slot.
    pub const ANY_ROOT: Self = Self { depth: 1024, overflow_bytes: 0 };

    /// The header's cache line with the first descriptor cell, the overflow area, and a line for the second cell.
    pub const fn slot_bytes(self) -> usize {
        CACHE_LINE_BYTES + self.overflow_bytes + CACHE_LINE_BYTES
    }

    /// The offset in a ring of the slot of call `number`. The stride grows, since with a constant one a
    /// reader's hardware prefetcher takes the next payload's cache lines from their writer. An `oversubscribed`
    /// reader is usually several calls behind and gains from that prefetch, so its stride is constant.
    #[inline(always)]
    pub const fn locate_slot(self, number: u64, oversubscribed: bool) -> usize {
        let position = number as usize & (self.depth - 1);
        let index =
            if oversubscribed { position } else { (position * (position + 1) / 2) & (self.depth - 1) };
        ring::SLOTS + index * self.slot_bytes()
    }

    /// The offsets of all slots in a ring.
    pub fn iter_slot_offsets(self) -> impl Iterator<Item = usize> {
        (ring::SLOTS..self.ring_bytes()).step_by(self.slot_bytes())
    }

    /// The size of a ring.
    pub const fn ring_bytes(self) -> usize {
        ring::SLOTS + self.depth * self.slot_bytes()
    }

    /// The size of a control block with this main ring.
    pub const fn control_bytes(self) -> usize {
        control::RING + self.ring_bytes()
    }
}

const _: () = assert!(rank::WORLD + Geometry::WORLD.control_bytes() <= rank::POOL);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn depth_consecutive_calls_use_every_slot_once() {
        for (depth, oversubscribed) in (0..=10).flat_map(|bits| [(1 << bits, false), (1 << bits, true)]) {
            let geometry = Geometry { depth, overflow_bytes: 0 };
            let calls = (0..depth as u64).map(|call| call.wrapping_sub(3));
            let mut slots: Vec<_> = calls.map(|call| geometry.locate_slot(call, oversubscribed)).collect();
            slots.sort();
            assert!(slots.into_iter().eq(geometry.iter_slot_offsets()));
        }
    }
}
