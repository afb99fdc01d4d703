//! The flat algorithm for calls whose data fits each rank's slot, or a recycled buffer between two ranks: one
//! communication step, and no transfer state. With no data, it is the flat barrier.
//!
//! It is small enough to be compiled once for each collective and run on the caller's stack.

use super::{Plan, Tuning};
use crate::Result;
use crate::buffer::Span;
use crate::schedule::ReductionScratch;
use crate::transport::{CallContext, Memory, PayloadRange, PrivateWork};

#[derive(Clone, Copy)]
pub struct Inline {
    /// The next of the role's sources to read.
    next_source: usize,
}

/// The locations of a call's blocks.
#[derive(Clone, Copy)]
struct Blocks<'a> {
    plan: &'a Plan,
    /// The bytes in a sender's slot. A sender with a block for each peer omits its own.
    payload: usize,
    /// The payload is eager: it has one reader, and may be outside the slot.
    is_eager: bool,
}

impl<'a> Blocks<'a> {
    #[inline(always)]
    fn new(call: &CallContext<impl Memory>, plan: &'a Plan, tuning: &Tuning) -> Self {
        let payload = if plan.shape.scatters { plan.block * (plan.size - 1) } else { plan.block };
        let is_eager =
            plan.size == 2 && call.should_send_eager(plan.block, plan.block > tuning.recycled_threshold);
        Self { plan, payload, is_eager }
    }

    #[inline(always)]
    fn get_input(self, receiver: usize) -> Span {
        let Plan { shape, block, send, .. } = *self.plan;
        send.span().part(if shape.scatters { receiver * block } else { 0 }, block)
    }

    #[inline(always)]
    fn get_result(self, sender: usize) -> Span {
        let Plan { shape, block, receive, .. } = *self.plan;
        receive.span().part(if shape.gathers { sender * block } else { 0 }, block)
    }

    /// The part of the payload of `sender` that is for this rank.
    #[inline(always)]
    fn locate_share(self, sender: usize) -> PayloadRange {
        let Plan { shape, block, rank, .. } = *self.plan;
        let offset = if shape.scatters { (rank - usize::from(rank > sender)) * block } else { 0 };
        PayloadRange { total: self.payload, offset, len: block, is_eager: self.is_eager }
    }

    #[inline(always)]
    fn send(self, call: &CallContext<impl Memory>) -> Result<()> {
        let Plan { shape, block, rank, send, .. } = *self.plan;
        if self.is_eager {
            return call.send_eager(self.get_input(1 - rank));
        }
        let slot = call.get_own_payload(self.payload);
        let below = if shape.scatters { rank * block } else { block };
        if below > 0 {
            call.memory.copy_to_shared(slot, send.span().part(0, below));
        }
        if let above @ 1.. = self.payload - below {
            call.memory.copy_to_shared(slot.part(below, above), send.span().part(below + block, above));
        }
        Ok(())
    }
}

impl Inline {
    /// The bytes that a call leaves staged for its peers, beyond a slot's `slot_capacity`.
    #[inline(always)]
    pub fn count_staged_bytes(plan: &Plan, slot_capacity: usize) -> usize {
        if plan.block > slot_capacity { plan.block } else { 0 }
    }

    /// Posts the call. All work that can be deferred follows the post, to overlap with the peers' posts.
    #[inline(always)]
    pub fn start(call: &mut CallContext<impl Memory>, plan: &Plan, tuning: &Tuning) -> Result<Self> {
        let (blocks, role) = (Blocks::new(call, plan, tuning), &plan.role);
        if role.sends {
            blocks.send(call)?;
        }
        call.post(plan.get_flat_partners());
        let copies_own_block = role.uses_own_block && !plan.shape.reduces && !plan.in_place;
        if copies_own_block {
            blocks.get_result(plan.rank).copy_from(blocks.get_input(plan.rank));
            call.memory.record_work(PrivateWork::Copy(plan.block));
        }
        call.prefetch_after_post(blocks.payload, blocks.is_eager, !role.sources.is_empty());
        // With no local copy to do first, this rank would read cache lines that its peer is still writing.
        if blocks.is_eager && role.sends && role.uses_own_block && !copies_own_block {
            std::hint::spin_loop();
        }
        Ok(Self { next_source: role.sources.start })
    }

    /// Reads the peers that have posted. Returns true, once, when the call has finished.
    #[inline(always)]
    pub fn poll(
        &mut self,
        call: &mut CallContext<impl Memory>,
        plan: &Plan,
        tuning: &Tuning,
        scratch: &mut ReductionScratch,
    ) -> Result<bool> {
        let (blocks, Plan { role, shape, rank, block, .. }) = (Blocks::new(call, plan, tuning), plan);
        while self.next_source < role.sources.end {
            let sender = self.next_source + usize::from(self.next_source >= *rank);
            let share = blocks.locate_share(sender);
            call.prefetch_peer_payload(sender, share);
            if !call.has_payload(sender, share)? {
                return Ok(false);
            }
            if !shape.reduces && *block > 0 {
                blocks.get_result(sender).copy_from(call.get_peer_payload(sender, share));
            }
            if !role.sends && *block > 0 {
                call.prefetch_later_payload(sender, share);
            }
            self.next_source += 1;
        }
        let input_count = role.sources.end + usize::from(role.uses_own_block);
        if shape.reduces && input_count > 0 {
            call.memory.record_work(PrivateWork::Reduce(input_count * block));
            // An in-place reduce-scatter leaves its result at the start of the buffer.
            let out = if shape.scatters && plan.in_place { plan.send } else { plan.receive };
            plan.get_reducer().reduce_to_final(
                out.span().part(0, *block),
                input_count,
                #[inline(always)]
                |sender| match sender == *rank {
                    true => blocks.get_input(sender),
                    false => call.get_peer_payload(sender, blocks.locate_share(sender)),
                },
                &mut scratch.views,
                &mut scratch.kernel,
            );
        }
        if blocks.is_eager {
            call.finish_eager(*block, role.sends, !role.sources.is_empty());
        }
        Ok(true)
    }
}
