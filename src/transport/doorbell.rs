//! Sleeping and waking: each rank has one futex word, its doorbell, which is odd while a thread may sleep on it.
//!
//! A sleeper and a waker each store, fence, and load what the other has stored. A job-wide count of sleepers lets a
//! waker skip its fence and all doorbells with one load. An asymmetric fence orders that count.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::layout::{common, rank};
use super::{Partners, SharedMemory, StepContext};

/// Added to the count by each rank whose light fences no heavy fence reaches.
const NO_ASYMMETRIC_FENCE: u64 = 1 << 32;

fn add_to_count(memory: &impl SharedMemory, delta: u64) {
    memory.fetch_add(memory.get_common_area() + common::SLEEPERS, delta, Relaxed);
}

#[inline(always)]
fn load_count(memory: &impl SharedMemory) -> u64 {
    memory.load(memory.get_common_area() + common::SLEEPERS, Relaxed)
}

/// Makes all wakers use a full fence from now on.
pub fn disable_asymmetric_fence(memory: &impl SharedMemory) {
    add_to_count(memory, NO_ASYMMETRIC_FENCE);
}

/// Counts this thread as a sleeper until [`remove_sleeper`]. In between it may [`arm`] any number of times.
pub fn add_sleeper(memory: &impl SharedMemory) {
    add_to_count(memory, 1);
    memory.heavy_fence(SeqCst); // R9
}

/// Undoes [`add_sleeper`].
pub fn remove_sleeper(memory: &impl SharedMemory) {
    add_to_count(memory, u64::MAX);
}

/// Announces that a thread of `world_rank` is about to sleep. The caller must then poll everything once more before
/// it futex-waits on the returned offset and value.
pub fn arm(memory: &impl SharedMemory, world_rank: usize) -> (usize, u64) {
    let doorbell = memory.get_rank_area(world_rank) + rank::DOORBELL;
    loop {
        let value = memory.load(doorbell, Relaxed);
        if memory.compare_exchange(doorbell, value, value | 1, Relaxed) {
            memory.fence(SeqCst); // R9
            return (doorbell, value | 1);
        }
    }
}

/// The approximate number of sleeping threads in the job.
#[inline(always)]
pub fn count_sleepers(memory: &impl SharedMemory) -> usize {
    (load_count(memory) % NO_ASYMMETRIC_FENCE) as usize
}

/// Whether any thread of the job may have missed the stores made so far.
#[inline]
pub fn has_sleepers(memory: &impl SharedMemory) -> bool {
    memory.light_fence(SeqCst); // R9
    load_count(memory) != 0 && {
        memory.fence(SeqCst); // R9
        count_sleepers(memory) != 0
    }
}

/// Wakes the sleeping threads of `world_rank`. Call [`has_sleepers`] first.
pub fn wake_rank(memory: &impl SharedMemory, world_rank: usize) {
    let doorbell = memory.get_rank_area(world_rank) + rank::DOORBELL;
    let value = memory.load(doorbell, Relaxed);
    if value & 1 == 1 && memory.compare_exchange(doorbell, value, value.wrapping_add(1), Relaxed) {
        memory.wake(doorbell);
    }
}

/// Wakes the sleeping threads of `partners` and of this rank.
#[inline(always)]
pub fn wake_partners(context: &StepContext<impl SharedMemory>, partners: Partners) {
    if has_sleepers(context.memory) {
        wake_each_partner(&context.renew(), partners);
    }
}

/// As [`wake_partners`], for a caller that has checked [`has_sleepers`].
#[cold]
pub fn wake_each_partner(context: &StepContext<impl SharedMemory>, partners: Partners) {
    let wake_member = |rank: usize| {
        wake_rank(context.memory, context.group.members[rank].world_rank);
        true
    };
    context.group.test_all_partners(partners, wake_member);
    wake_member(context.group.rank);
}
