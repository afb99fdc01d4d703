//! Tracks which oversubscribed ranks share this rank's CPU. The results are only hints.

use std::sync::atomic::Ordering::Relaxed;

use super::layout::{control, rank, ring};
use super::{SharedMemory, StepContext};

/// One more than the CPU that `member` last waited on, or 0 if unknown.
#[inline]
fn load_cpu(context: &StepContext<impl SharedMemory>, member: usize) -> u64 {
    let area = context.memory.get_rank_area(context.group.members[member].world_rank);
    context.memory.load(area + rank::CPU, Relaxed)
}

/// Publishes that `world_rank`, the caller, runs on `cpu`.
pub fn publish_cpu(memory: &impl SharedMemory, world_rank: usize, cpu: usize) {
    let word = memory.get_rank_area(world_rank) + rank::CPU;
    if memory.load(word, Relaxed) != cpu as u64 + 1 {
        memory.store(word, cpu as u64 + 1, Relaxed);
    }
}

/// Whether `peer` is known to run on this rank's CPU.
#[inline]
pub fn shares_cpu(context: &StepContext<impl SharedMemory>, peer: usize) -> bool {
    context.group.oversubscribed
        && matches!(load_cpu(context, context.group.rank), own_cpu @ 1.. if own_cpu == load_cpu(context, peer))
}

/// Whether a member that may share this rank's CPU has yet to post this rank's newest call. Otherwise a yield
/// would only switch to another waiting rank.
pub fn is_cpu_needed_by_peer(context: &StepContext<impl SharedMemory>) -> bool {
    let StepContext { memory, group, .. } = *context;
    let load_posted = |member: usize| {
        memory.load(group.members[member].control_offset + control::RING + ring::POSTED, Relaxed)
    };
    let (own_cpu, newest) = (load_cpu(context, group.rank), load_posted(group.rank));
    let is_behind = |peer| (newest.wrapping_sub(load_posted(peer)) as i64) > 0;
    group.iter_peers().any(|peer| [0, own_cpu].contains(&load_cpu(context, peer)) && is_behind(peer))
}
