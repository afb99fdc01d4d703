//! The channel of any-root broadcasts, and the election of their roots.

use std::sync::atomic::Ordering::{Relaxed, Release};

use super::Channel;
use crate::transport::layout::{control, ring};
use crate::transport::{Geometry, SharedMemory, StepContext};

/// The last word of a slot of rank 0's ring holds the call's number and, in these low bits, its root plus one.
const ROOT_BITS: u32 = 11;

impl Channel {
    /// The any-root channel, with its ring at `offset`. It has no free slot until every member has created its own.
    pub fn new_any_root(
        context: &StepContext<impl SharedMemory>,
        offset: usize,
        geometry: Geometry,
        first: u64,
    ) -> Self {
        let StepContext { memory, group, .. } = *context;
        Self::init_ring(offset, geometry, first, |offset, value| memory.store(offset, value, Relaxed));
        memory.store(offset + ring::STARTED, first, Relaxed);
        memory.store(offset + ring::CLAIMED, first, Relaxed);
        for slot in geometry.iter_slot_offsets() {
            memory.store(offset + slot + geometry.slot_bytes() - 8, 0, Relaxed);
        }
        let control = group.members[group.rank].control_offset;
        memory.store(control + control::ANY_ROOT_RING, offset as u64, Release); // R1
        let mut channel = Self::new_main(group, geometry, first);
        (channel.own_ring, channel.is_connected) = (offset, false);
        channel.peers.iter_mut().for_each(|peer| peer.ring = 0);
        channel
    }

    /// Counts a call as started.
    pub fn record_start(&self, memory: &impl SharedMemory) {
        memory.fetch_add(self.own_ring + ring::STARTED, 1, Relaxed);
    }

    /// Publishes that this rank is the root of call `number`, which may not have a slot yet.
    pub fn record_root_claim(&self, memory: &impl SharedMemory, number: u64) {
        memory.store(self.own_ring + ring::CLAIMED, number.wrapping_add(1), Relaxed);
    }

    /// Whether `number` is the last call that `rank` gave to [`Self::record_root_claim`].
    pub fn has_claimed(&self, memory: &impl SharedMemory, rank: usize, number: u64) -> bool {
        let ring = self.peers[rank].ring;
        ring != 0 && memory.load(ring + ring::CLAIMED, Relaxed) == number.wrapping_add(1)
    }

    /// The root that has been elected for call `number`, or else the word's value. The call must have its slot, which
    /// proves that no rank still uses the word for an earlier call.
    pub fn find_root(&self, memory: &impl SharedMemory, number: u64) -> Result<usize, u64> {
        let word = memory.load(self.locate_root_word(number), Relaxed);
        let root = (word ^ number << ROOT_BITS).wrapping_sub(1) as usize;
        if root < self.peers.len() { Ok(root) } else { Err(word) }
    }

    /// Makes `rank` the root of call `number`, unless another has been elected, and returns the root.
    pub fn elect_root(&self, memory: &impl SharedMemory, rank: usize, number: u64) -> usize {
        let (offset, claim) = (self.locate_root_word(number), number << ROOT_BITS | (rank as u64 + 1));
        loop {
            match self.find_root(memory, number) {
                Ok(root) => return root,
                Err(word) if memory.compare_exchange(offset, word, claim, Relaxed) => return rank,
                Err(_) => {}
            }
        }
    }

    fn locate_root_word(&self, number: u64) -> usize {
        self.locate_slot(self.peers[0].ring, number) + self.geometry.slot_bytes() - 8
    }
}
