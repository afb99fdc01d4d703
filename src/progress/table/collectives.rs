//! Starting collectives: on the stack if they are short, and otherwise in the table.

use super::operations::{Lane, Operation, OperationTable};
use super::queue::{OperationId, Queue};
use crate::Result;
use crate::ops::message::MessageMemory;
use crate::ops::{Call, CollectiveCall, Inline, Machine, Plan};
use crate::progress::backoff::WaitReason;
use crate::transport::{Algorithm, CallContext, Collective, StepContext, doorbell};

/// On the stack, a poll with progress may have copied many bytes, and so counts as this many.
const POLLS_PER_PROGRESS: u32 = 8;

/// The result of [`OperationTable::try_run_inline`].
pub enum InlineOutcome {
    Finished,
    Pending(OperationId),
    /// Nothing has happened, and the call must go through [`OperationTable::try_run`].
    Declined,
}

impl OperationTable {
    /// Validates `call` and queues it. Nothing is sent before the table advances.
    #[inline(never)]
    pub fn start_collective(&mut self, memory: &impl MessageMemory, call: &Call) -> Result<OperationId> {
        self.enqueue(memory, Lane::Main, call)
    }

    pub(super) fn get_queue(&mut self, lane: Lane) -> &mut Queue {
        self.any_root.as_mut().filter(|_| lane == Lane::AnyRoot).unwrap_or(&mut self.main)
    }

    /// Plans `call`, which gets `number` in its channel.
    fn prepare(
        &mut self,
        memory: &impl MessageMemory,
        (lane, number): (Lane, u64),
        call: &Call,
    ) -> Result<Box<CollectiveCall>> {
        let mut state = self.spare_calls.pop().unwrap_or_else(|| CollectiveCall::with_capacity(0));
        let slot_capacity = self.get_queue(lane).channel.get_inline_capacity();
        let Self { group, tuning, selector, .. } = self;
        let select = |bytes| {
            selector.select(
                &StepContext::new(memory, group),
                tuning,
                (call.collective, number),
                [bytes, slot_capacity],
            )
        };
        state.prepare(call, (group, tuning), slot_capacity, select).map(|()| state)
    }

    pub(super) fn enqueue(
        &mut self,
        memory: &impl MessageMemory,
        lane: Lane,
        call: &Call,
    ) -> Result<OperationId> {
        let number = self.get_queue(lane).get_next_number();
        let mut state = self.prepare(memory, (lane, number), call)?;
        if lane == Lane::Marker {
            state.machine = Machine::Schedule;
        }
        Ok(self.insert_waiting(lane, state))
    }

    fn insert_waiting(&mut self, lane: Lane, state: Box<CollectiveCall>) -> OperationId {
        self.last_algorithm = Some(state.plan.algorithm);
        let id = self.insert(Operation::Collective(lane, state));
        self.get_queue(lane).waiting.push_back(id);
        id
    }

    /// Gives waiting calls their slots, in order, and posts them. Returns whether there were any.
    #[inline]
    pub(super) fn admit_calls(&mut self, memory: &impl MessageMemory) -> Result<bool> {
        let mut has_admitted = false;
        for lane in [Lane::Main, Lane::AnyRoot] {
            while let Some(queue) =
                if lane == Lane::Main { Some(&mut self.main) } else { self.any_root.as_mut() }
                && let Some(&id) = queue.waiting.front()
                && let entry = &mut self.entries[id.0]
                && let Operation::Collective(_, call) = &mut entry.operation
                && let bytes = call.count_staged_bytes(queue.channel.get_inline_capacity())
                && queue.try_admit(&StepContext::new(memory, &self.group), bytes, self.tuning.ring_bytes)?
            {
                let context = StepContext::new(memory, &self.group);
                call.number =
                    Some(CallContext::enter(context, &mut queue.channel, call.plan.signature).number);
                queue.waiting.pop_front();
                self.running.insert(entry.sequence, id);
                has_admitted |= self.poll(memory, id)?;
            }
        }
        Ok(has_admitted)
    }

    /// As [`Self::start_collective`], but a call with none before it is first polled on the stack: at least once, and
    /// up to `max_polls` times. Returns `None` if it finishes there.
    #[inline(never)]
    pub fn try_run(
        &mut self,
        memory: &impl MessageMemory,
        call: &Call,
        mut max_polls: u32,
    ) -> Result<Option<OperationId>> {
        if !self.main.is_idle() {
            return self.start_collective(memory, call).map(Some);
        }
        let state = self.prepare(memory, (Lane::Main, self.main.get_next_number()), call)?;
        let Self { main: queue, tuning, group, spare_calls, .. } = self;
        let (context, bytes) =
            (StepContext::new(memory, group), state.count_staged_bytes(queue.channel.get_inline_capacity()));
        if !queue.try_admit(&context, bytes, tuning.ring_bytes)? {
            return Ok(Some(self.insert_waiting(Lane::Main, state)));
        }
        // After an error, peers may read its memory until the failure is published.
        let state = spare_calls.push_mut(state);
        let call_context = &mut CallContext::enter(context, &mut queue.channel, state.plan.signature);
        let number = call_context.number;
        (state.number, self.last_algorithm) = (Some(number), Some(state.plan.algorithm));
        while !state.poll(call_context, tuning)? {
            let made_progress = std::mem::take(&mut call_context.made_progress);
            if made_progress {
                doorbell::wake_partners(call_context, call_context.channel.get_partners(number));
            }
            max_polls = max_polls.saturating_sub(if made_progress { POLLS_PER_PROGRESS } else { 1 });
            if max_polls == 0 {
                return Ok(spare_calls
                    .pop()
                    .map(|state| self.insert_running(Operation::Collective(Lane::Main, state))));
            }
            std::hint::spin_loop();
        }
        call_context.channel.finish_before(memory, number.wrapping_add(1));
        doorbell::wake_partners(call_context, call_context.channel.get_partners(number));
        self.selector.record_finish(memory, number);
        Ok(None)
    }

    /// Runs a short call with no state in memory, and keeps it on the stack for as long
    /// as `should_retry` returns true. `collective` is the call's, passed so that it can be a constant.
    #[inline(always)]
    pub fn try_run_inline(
        &mut self,
        collective: Collective,
        context: &StepContext<impl MessageMemory>,
        call: &Call,
        mut should_retry: impl FnMut(WaitReason) -> bool,
    ) -> Result<InlineOutcome> {
        if !self.main.is_idle() || collective.has_counts() {
            return Ok(InlineOutcome::Declined);
        }
        let Self { main: queue, tuning, scratch, checks, selector, last_algorithm, .. } = self;
        let (mut plan, slot_capacity) = (Plan::EMPTY, queue.channel.get_inline_capacity());
        let definition = collective.get_definition();
        let number = queue.channel.get_next_number();
        definition.plan_call(
            &mut plan,
            (collective, call),
            context.group,
            checks,
            #[inline(always)]
            |bytes| selector.select(context, tuning, (collective, number), [bytes, slot_capacity]),
        )?;
        let (mut runs_inline, bytes) =
            (plan.algorithm == Algorithm::Inline, Inline::count_staged_bytes(&plan, slot_capacity));
        while runs_inline && !queue.try_admit(context, bytes, tuning.ring_bytes)? {
            runs_inline = should_retry(WaitReason::Slot);
        }
        if !runs_inline {
            return Ok(InlineOutcome::Declined);
        }
        *last_algorithm = Some(Algorithm::Inline);
        let call_context = &mut CallContext::enter(context.renew(), &mut queue.channel, plan.signature);
        let partners = plan.get_flat_partners();
        let (mut machine, mut has_woken_partners) = (Inline::start(call_context, &plan, tuning)?, false);
        while !machine.poll(call_context, &plan, tuning, scratch)? {
            if !std::mem::replace(&mut has_woken_partners, true) {
                doorbell::wake_partners(context, partners);
            }
            let is_next_root = tuning.oversubscribed && call_context.channel.is_next_root(number, plan.rank);
            if !should_retry(if is_next_root { WaitReason::Turn } else { WaitReason::Post }) {
                return self.move_to_table(context.memory, call, number, machine).map(InlineOutcome::Pending);
            }
        }
        queue.channel.finish_before(context.memory, number.wrapping_add(1));
        doorbell::wake_partners(context, partners);
        selector.record_finish(context.memory, number);
        Ok(InlineOutcome::Finished)
    }

    #[inline(never)]
    fn move_to_table(
        &mut self,
        memory: &impl MessageMemory,
        call: &Call,
        number: u64,
        machine: Inline,
    ) -> Result<OperationId> {
        let mut state = self.prepare(memory, (Lane::Main, number), call)?;
        (state.number, state.machine) = (Some(number), Machine::Inline(Some(machine)));
        Ok(self.insert_running(Operation::Collective(Lane::Main, state)))
    }
}
