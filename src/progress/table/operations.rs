//! The table itself, and the polling of its operations.

use std::collections::BTreeMap;
use std::sync::Arc;

use slab::Slab;

use super::queue::{OperationId, Queue};
use crate::Result;
use crate::buffer::BufferScratch;
use crate::ops::message::{Delivery, Matching, MessageMemory, Receive, Send};
use crate::ops::{CollectiveCall, Tuning};
use crate::schedule::ReductionScratch;
use crate::transport::{
    Algorithm, CallContext, Channel, Geometry, GroupInfo, Partners, StepContext, doorbell,
};
use crate::tuning::Selector;

/// How many of the oldest running operations each pass polls, and how many of the rest in round-robin order.
pub(super) const BATCH_SIZE: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Lane {
    Main,
    /// Any-root broadcasts have a channel of their own, since one may wait for its root while other calls complete.
    AnyRoot,
    /// In the main channel, the signature of an any-root broadcast. No request refers to it.
    Marker,
}

pub(super) enum Operation {
    Collective(Lane, Box<CollectiveCall>),
    Send(Send),
    Receive(Receive),
    /// Waits until the partners of all calls have finished them with matching signatures.
    Close,
}

pub(super) struct Entry {
    pub operation: Operation,
    /// Increases with each started operation.
    pub sequence: u64,
    /// Set once it has finished.
    pub outcome: Option<Result<Delivery>>,
}

/// After an error from any method, the table must not be advanced again.
pub struct OperationTable {
    pub group: Arc<GroupInfo>,
    pub tuning: Tuning,
    /// The algorithm of the collective that was started last.
    pub last_algorithm: Option<Algorithm>,
    /// The operations that have finished since the notifier last took the list. `None` while it watches none.
    pub finished_log: Option<Vec<OperationId>>,
    pub(super) selector: Selector,
    pub main: Queue,
    pub(super) any_root: Option<Queue>,
    pub(super) entries: Slab<Entry>,
    pub(super) unfinished_count: usize,
    last_sequence: u64,
    /// By sequence: the operations that polling can advance. The others wait for a slot, a message or an inbox cell.
    pub(super) running: BTreeMap<u64, OperationId>,
    round_robin_cursor: u64,
    pub(super) matching: Matching<OperationId>,
    /// By receiver and sequence: the sends whose envelopes found an inbox full.
    pub(super) backlog: BTreeMap<(usize, u64), OperationId>,
    /// Running sends by the offset of their staging buffer, which is what a match hint holds.
    pub(super) sends_by_offset: BTreeMap<usize, OperationId>,
    #[expect(clippy::vec_box, reason = "the boxes move into entries")]
    pub(super) spare_calls: Vec<Box<CollectiveCall>>,
    /// For the call that runs on the stack.
    pub(super) scratch: ReductionScratch,
    pub(super) checks: BufferScratch,
}

impl OperationTable {
    /// An empty table. Unless its slots are compact, it reserves memory for one collective at a time.
    pub fn new(group: Arc<GroupInfo>, channel: Channel, tuning: Tuning) -> Self {
        let has_long_calls = channel.get_inline_capacity() > Geometry::COMPACT.overflow_bytes;
        let mut running = BTreeMap::from([(0, OperationId(0))]);
        // The map keeps its root node.
        running.remove(&0);
        Self {
            tuning: Tuning { size: group.size(), interleaved: group.interleaved, ..tuning },
            last_algorithm: None,
            finished_log: None,
            selector: Selector::new(has_long_calls),
            main: Queue::new(channel),
            any_root: None,
            entries: Slab::with_capacity(1),
            unfinished_count: 0,
            last_sequence: 0,
            running,
            round_robin_cursor: 0,
            matching: Matching::new(),
            backlog: BTreeMap::new(),
            sends_by_offset: BTreeMap::new(),
            spare_calls: vec![CollectiveCall::with_capacity(if has_long_calls { group.size() } else { 0 })],
            scratch: ReductionScratch::with_capacity(group.size(), false),
            checks: BufferScratch::default(),
            group,
        }
    }

    #[inline(always)]
    pub(super) fn insert(&mut self, operation: Operation) -> OperationId {
        (self.last_sequence, self.unfinished_count) = (self.last_sequence + 1, self.unfinished_count + 1);
        OperationId(self.entries.insert(Entry { operation, sequence: self.last_sequence, outcome: None }))
    }

    pub(super) fn insert_running(&mut self, operation: Operation) -> OperationId {
        let id = self.insert(operation);
        self.running.insert(self.last_sequence, id);
        id
    }

    /// Starts to wait until the partners of every call have finished it.
    pub fn start_close(&mut self) -> OperationId {
        self.insert_running(Operation::Close)
    }

    /// Whether no operation is unfinished.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.unfinished_count == 0
    }

    #[inline]
    pub fn is_finished(&self, id: OperationId) -> bool {
        self.entries[id.0].outcome.is_some()
    }

    /// Removes an operation, and returns its outcome if it has finished. An unfinished one must be an unmatched
    /// receive, or else the table is never advanced again.
    #[inline]
    pub fn remove(&mut self, id: OperationId) -> Option<Result<Delivery>> {
        let Entry { operation, sequence, outcome } = self.entries.remove(id.0);
        match operation {
            Operation::Collective(lane, call) if call.number.is_none() => {
                self.get_queue(lane).waiting.clear()
            }
            Operation::Collective(_, call) => self.spare_calls.push(call),
            Operation::Receive(receive) if let Some(label) = receive.get_awaited_label() => {
                self.matching.cancel((label, sequence))
            }
            Operation::Send(_) if outcome.is_none() => self.backlog.clear(),
            _ => {}
        }
        if outcome.is_none() {
            self.running.remove(&sequence);
            self.unfinished_count -= 1;
        }
        outcome
    }

    /// Advances `awaited`, and then the other operations unless it has finished: all of them if `polls_all`, else a
    /// batch. Wakes the ranks concerned, and returns whether anything made progress.
    #[inline]
    pub fn advance(
        &mut self,
        memory: &impl MessageMemory,
        awaited: Option<OperationId>,
        polls_all: bool,
    ) -> Result<bool> {
        let mut made_progress = awaited.map_or(Ok(false), |id| self.poll(memory, id))?;
        made_progress |= self.admit_calls(memory)?;
        if awaited.is_some_and(|id| self.is_finished(id)) {
            return Ok(made_progress);
        }
        made_progress |= self.exchange_envelopes(memory)?;
        let (mut next, mut poll_count) = (0, 0);
        while polls_all || poll_count < 2 * BATCH_SIZE {
            if poll_count == BATCH_SIZE && !polls_all {
                next = next.max(self.round_robin_cursor);
            }
            let Some((&sequence, &id)) = self.running.range(next..).next() else {
                next = 0;
                break;
            };
            made_progress |= awaited != Some(id) && self.poll(memory, id)?;
            (next, poll_count) = (sequence + 1, poll_count + 1);
        }
        self.round_robin_cursor = next;
        Ok(made_progress)
    }

    /// Advances one operation as far as it can go now, and returns whether it made progress.
    pub(super) fn poll(&mut self, memory: &impl MessageMemory, id: OperationId) -> Result<bool> {
        let (Entry { operation, sequence, outcome }, mut context) =
            (&mut self.entries[id.0], StepContext::new(memory, &self.group));
        let mut partners = Partners::Empty;
        *outcome = match operation {
            _ if outcome.is_some() => return Ok(false),
            Operation::Collective(lane, call) => {
                let Some(number) = call.number else { return Ok(false) };
                let any_root = self.any_root.as_mut().filter(|_| *lane == Lane::AnyRoot);
                let channel = &mut any_root.unwrap_or(&mut self.main).channel;
                let mut call_context = CallContext::resume(context.renew(), channel, number);
                let is_finished = call.poll(&mut call_context, &self.tuning)?;
                context.made_progress = call_context.made_progress;
                partners =
                    if is_finished { channel.finish(memory, number) } else { channel.get_partners(number) };
                if is_finished && *lane == Lane::Main {
                    self.selector.record_finish(memory, number);
                }
                is_finished.then_some(Ok(Delivery::from_root(call.plan.root)))
            }
            Operation::Send(send) => send.poll(&mut context)?.map(Ok),
            Operation::Receive(receive) => receive.poll(&mut context)?,
            Operation::Close => {
                let is_idle = self.main.is_idle() && self.any_root.as_ref().is_none_or(Queue::is_idle);
                (is_idle && self.main.channel.are_all_calls_complete(&context)?)
                    .then_some(Ok(Delivery::default()))
            }
        };
        let made_progress = context.made_progress || outcome.is_some();
        if made_progress {
            wake_partners(&context, operation, partners);
        }
        if outcome.is_some() {
            self.finished_log.iter_mut().for_each(|log| log.push(id));
            self.running.remove(sequence);
            self.unfinished_count -= 1;
            match operation {
                Operation::Collective(Lane::Marker, _) => _ = self.remove(id),
                Operation::Send(send) => {
                    send.list_offsets().for_each(|offset| _ = self.sends_by_offset.remove(&offset))
                }
                _ => {}
            }
        }
        Ok(made_progress)
    }
}

/// Wakes the other end of a message, or a collective's `partners`, and this rank's other threads.
#[inline]
pub(super) fn wake_partners(
    context: &StepContext<impl MessageMemory>,
    operation: &Operation,
    mut partners: Partners,
) {
    if doorbell::has_sleepers(context.memory) {
        let peers = match operation {
            Operation::Collective(_, call) if partners == Partners::Listed => {
                partners = Partners::Empty;
                &call.schedule.listed_partners[..]
            }
            Operation::Send(send) => &send.receivers[..],
            Operation::Receive(receive) => receive.source.as_slice(),
            Operation::Collective(..) | Operation::Close => &[],
        };
        for &peer in peers {
            doorbell::wake_rank(context.memory, context.group.members[peer].world_rank);
        }
        doorbell::wake_each_partner(context, partners);
    }
}
