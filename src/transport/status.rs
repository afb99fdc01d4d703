//! The state of a group's member, and the checks that keep its buffers safe when it fails.
//!
//! A failure invalidates all of a member's descriptors at once. Readers check for it after they copy, and
//! writers before.

use std::mem::DropGuard;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};

use super::layout::control;
use super::{SharedMemory, StepContext, make_corruption_error};
use crate::buffer::Span;
use crate::{Error, Result};

const FAILED: u64 = 1;
const CLOSED: u64 = 2;
const PANICKING: u64 = 4;
const CLOSING: u64 = 8;
const FAILURE_BYTES: usize = control::RING - control::FAILURE;

/// The state that a member has published in its control block.
#[derive(Debug)]
pub enum MemberState {
    /// It has neither failed nor closed. Its process may have died.
    Live,
    /// It starts and receives nothing more, but may still send and finish its collectives. Holds the low bits of the
    /// number of the first collective that it has not started.
    Closing(u32),
    /// It dropped its communicator.
    Closed(CloseReason),
    /// It failed with this error.
    Failed(Error),
}

/// Why a member dropped its communicator.
#[derive(Clone, Copy, Debug, Default)]
pub struct CloseReason {
    /// Its thread was unwinding.
    pub panicking: bool,
    /// The world rank that it had found dead, in any group.
    pub first_dead_rank: Option<usize>,
}

fn get_control_offset(context: &StepContext<impl SharedMemory>, rank: usize) -> usize {
    context.group.members[rank].control_offset
}

/// Initializes the control block at `offset`, before it is published.
pub fn init_control_block(memory: &impl SharedMemory, offset: usize) {
    let ballots = (control::TRIALS..control::RING).step_by(8);
    for word in
        [control::STATE, control::ANY_ROOT_RING, control::WRITING, control::LEFT].into_iter().chain(ballots)
    {
        memory.store(offset + word, 0, Relaxed);
    }
}

/// The state of `rank`.
pub fn read_member_state(context: &StepContext<impl SharedMemory>, rank: usize) -> MemberState {
    let offset = get_control_offset(context, rank);
    read_member_state_with(offset, rank, |offset, order| context.memory.load(offset, order))
}

/// The state of `rank`, whose control block is at `offset`, read through `load`.
pub fn read_member_state_with(
    offset: usize,
    rank: usize,
    load: impl Fn(usize, Ordering) -> u64,
) -> MemberState {
    match load(offset + control::STATE, Acquire) /* R10 */ {
        0 => MemberState::Live,
        FAILED => {
            let word = |index: usize| load(offset + control::FAILURE + 8 * index, Relaxed);
            let record: [u64; FAILURE_BYTES / 8] = std::array::from_fn(word);
            MemberState::Failed(postcard::from_bytes(bytemuck::bytes_of(&record)).unwrap_or_else(|_| make_corruption_error(rank)))
        }
        state if state & CLOSING != 0 => MemberState::Closing((state >> 8) as u32),
        state => MemberState::Closed(CloseReason {
            panicking: state & PANICKING != 0,
            first_dead_rank: ((state >> 8) as usize).checked_sub(1),
        }),
    }
}

/// Publishes this rank's failure. Its buffers are safe once no live peer [`is_writing`].
pub fn publish_failure(context: &StepContext<impl SharedMemory>, error: &Error) {
    let offset = get_control_offset(context, context.group.rank);
    let mut message = error.to_string();
    message.truncate((0..=FAILURE_BYTES - 80).rfind(|&end| message.is_char_boundary(end)).unwrap_or(0));
    let truncated = Error::naming(error.kind(), &error.ranks()[..error.ranks().len().min(32)], message);
    let mut record = [0u64; FAILURE_BYTES / 8];
    postcard::to_slice(&truncated, bytemuck::bytes_of_mut(&mut record))
        .expect("a truncated error fits in FAILURE_BYTES");
    for (index, word) in record.into_iter().enumerate() {
        context.memory.store(offset + control::FAILURE + 8 * index, word, Relaxed);
    }
    context.memory.store(offset + control::STATE, FAILED, Release); // R10
    context.memory.fence(SeqCst); // R11, R12
}

/// Publishes that this rank, which has not failed, makes no more calls.
pub fn publish_close(context: &StepContext<impl SharedMemory>, close_reason: CloseReason) {
    let first_dead_rank = close_reason.first_dead_rank.map_or(0, |world_rank| world_rank as u64 + 1);
    publish_state(context, CLOSED | (u64::from(close_reason.panicking) * PANICKING) | first_dead_rank << 8);
}

/// Publishes [`MemberState::Closing`]. This rank must have delivered every envelope and have no receive in progress.
pub fn begin_closing(context: &StepContext<impl SharedMemory>, next_call: u64) {
    publish_state(context, CLOSING | u64::from(next_call as u32) << 8);
}

fn publish_state(context: &StepContext<impl SharedMemory>, state: u64) {
    let offset = get_control_offset(context, context.group.rank);
    context.memory.store(offset + control::STATE, state, Release); // R10
}

/// Publishes that this rank will never again access the group's control blocks or staging buffers.
pub fn leave_group(context: &StepContext<impl SharedMemory>) {
    for member in &context.group.members {
        context.memory.fetch_add(member.control_offset + control::LEFT, 1, Release); // R13
    }
}

/// Whether all `members` have left the control block at `offset`, so that it can be freed.
pub fn have_all_left(memory: &impl SharedMemory, offset: usize, members: usize) -> bool {
    memory.load(offset + control::LEFT, Acquire) == members as u64 // R13
}

#[inline]
fn check_not_failed(context: &StepContext<impl SharedMemory>, owner: usize) -> Result<()> {
    if context.memory.load(get_control_offset(context, owner) + control::STATE, Relaxed) != FAILED {
        return Ok(());
    }
    match read_member_state(context, owner) {
        MemberState::Failed(error) => Err(error),
        _ => Err(make_corruption_error(owner)),
    }
}

/// Call after reading a buffer of `owner`. Fails if `owner` has failed, and so may have modified it meanwhile.
#[inline]
pub fn check_source_valid(context: &StepContext<impl SharedMemory>, owner: usize) -> Result<()> {
    context.memory.fence(Acquire); // R11
    check_not_failed(context, owner)
}

/// Calls `write` on `len` bytes at `offset` in a shared buffer of `owner`, unless `owner` has failed.
pub fn write_to_peer<T>(
    context: &StepContext<impl SharedMemory>,
    owner: usize,
    offset: usize,
    len: usize,
    write: impl FnOnce(Span) -> T,
) -> Result<T> {
    let counter = get_control_offset(context, context.group.rank) + control::WRITING;
    context.memory.fetch_add(counter, 1, Relaxed);
    let _guard = DropGuard::new((), |()| _ = context.memory.fetch_add(counter, u64::MAX, Release)); // R12
    context.memory.fence(SeqCst); // R12
    check_not_failed(context, owner).map(|()| write(context.memory.get_writable_span(offset, len)))
}

/// Whether `rank` may be writing into one of this rank's shared buffers.
pub fn is_writing(context: &StepContext<impl SharedMemory>, rank: usize) -> bool {
    context.memory.load(get_control_offset(context, rank) + control::WRITING, Acquire) != 0 // R12
}
