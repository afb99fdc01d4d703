//! What unfinished operations are waiting for.

use std::fmt::Display;

use super::operations::{Lane, Operation, OperationTable};
use super::queue::OperationId;
use crate::ops::message::{MessageMemory, Receive};
use crate::progress::backoff::WaitReason;
use crate::segment::MAX_RANKS;
use crate::transport::activity::Activity;
use crate::transport::layout::ring;
use crate::transport::{StepContext, cpu_sharing};

/// The kinds of operation that timeouts treat differently.
#[derive(Clone, Copy, PartialEq)]
pub enum OperationKind {
    Collective,
    AnyRoot,
    Message,
    Close,
}

/// What some operations need from one rank.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Need {
    /// Its completion of a collective.
    pub collective: bool,
    /// The rest of a message that it is sending.
    pub transfer: bool,
    /// An operation that it may not have started: a matching send or receive, or an any-root broadcast.
    pub start: bool,
}

/// The ranks that some operations cannot finish without.
pub struct Dependencies {
    pub needs: [Need; MAX_RANKS],
    /// One of them needs a message or a root, from any rank.
    pub needs_any_rank: bool,
    /// The number of the oldest unfinished collective, if one is awaited.
    oldest_call: Option<u64>,
}

impl Dependencies {
    pub fn contains(&self, rank: usize) -> bool {
        self.needs_any_rank || self.needs[rank] != Need::default()
    }

    /// Names the operation that `rank` has not completed, for an error message.
    pub fn describe_for(&self, rank: usize) -> impl Display {
        std::fmt::from_fn(move |out| match (self.needs[rank].collective, self.oldest_call) {
            (true, Some(number)) => write!(out, "collective #{number}"),
            (true, None) => out.write_str("an any-root broadcast"),
            (false, _) => out.write_str("a pending operation"),
        })
    }

    /// Whether they need an operation from `rank`, which is closing and has started the calls before `next_call`.
    pub fn needs_new_operation(&self, rank: usize, next_call: u32) -> bool {
        let is_unstarted = |oldest: u64| (oldest as u32).wrapping_sub(next_call) as i32 >= 0;
        self.needs[rank].start || self.needs[rank].collective && self.oldest_call.is_some_and(is_unstarted)
    }
}

impl OperationTable {
    pub fn get_kind(&self, id: OperationId) -> OperationKind {
        match self.entries[id.0].operation {
            Operation::Collective(Lane::AnyRoot, _) => OperationKind::AnyRoot,
            Operation::Collective(..) => OperationKind::Collective,
            Operation::Send(_) | Operation::Receive(_) => OperationKind::Message,
            Operation::Close => OperationKind::Close,
        }
    }

    /// What `id` is waiting for, which decides whether an oversubscribed rank keeps its CPU.
    pub fn get_wait_reason(&self, context: &StepContext<impl MessageMemory>, id: OperationId) -> WaitReason {
        match &self.entries[id.0].operation {
            Operation::Collective(Lane::Main, call)
                if let Some(number) = call.number
                    && !call.schedule.is_sending()
                    && self.tuning.stages_before_post(call.plan.algorithm, call.plan.block) =>
            {
                let is_next_root = self.main.channel.is_next_root(number, self.group.rank);
                if is_next_root { WaitReason::Turn } else { WaitReason::Post }
            }
            Operation::Receive(receive)
                if let (Some(incoming), Some(source)) = (&receive.incoming, receive.source)
                    && incoming.descriptor.is_borrowable()
                    && !cpu_sharing::shares_cpu(context, source) =>
            {
                WaitReason::Chunk
            }
            _ => WaitReason::Other,
        }
    }

    /// The messages that are being transferred or whose envelopes wait for room. May repeat one.
    pub fn list_active_messages(&self) -> impl Iterator<Item = OperationId> {
        let active = self.running.values().chain(self.backlog.values()).copied();
        active.filter(|&id| self.get_kind(id) == OperationKind::Message)
    }

    /// Whether its receives have finished, its envelopes are delivered and its root claims are decided.
    pub fn can_begin_closing(&self) -> bool {
        let is_receive = |id: &OperationId| matches!(self.entries[id.0].operation, Operation::Receive(_));
        !(self.matching.has_posted() || self.running.values().any(is_receive) || self.has_undecided_claim())
            && self.backlog.is_empty()
    }

    /// Calls `visit` with each rank that the message `id` cannot finish without, and with whether that rank has yet to
    /// start its side. Returns false instead for a receive that any rank could match.
    pub fn visit_awaited_ranks(
        &self,
        context: &StepContext<impl MessageMemory>,
        id: OperationId,
        mut visit: impl FnMut(usize, bool),
    ) -> bool {
        let entry = &self.entries[id.0];
        match &entry.operation {
            Operation::Receive(receive) if entry.outcome.is_none() => {
                return receive.source.map(|source| visit(source, receive.incoming.is_none())).is_some();
            }
            Operation::Send(send) => {
                let is_awaited = |&&rank: &&usize| {
                    self.backlog.contains_key(&(rank, entry.sequence)) || send.awaits(context, rank)
                };
                send.receivers.iter().filter(is_awaited).for_each(|&receiver| visit(receiver, true));
            }
            _ => {}
        }
        true
    }

    /// For a collective, every rank that has yet to finish this rank's oldest call: that covers the ranks that it
    /// depends on through others.
    pub fn find_dependencies(
        &mut self,
        context: &StepContext<impl MessageMemory>,
        ids: impl IntoIterator<Item = OperationId>,
    ) -> Dependencies {
        let (mut needs, mut needs_any_rank, mut oldest_call) = ([Need::default(); MAX_RANKS], false, None);
        let mut has_visited = [false; 2];
        for id in ids {
            let kind = self.get_kind(id);
            let is_any_root = kind == OperationKind::AnyRoot;
            if kind == OperationKind::Message {
                needs_any_rank |=
                    !self.visit_awaited_ranks(context, id, |rank, is_unstarted| match is_unstarted {
                        true => needs[rank].start = true,
                        false => needs[rank].transfer = true,
                    });
            } else if !std::mem::replace(&mut has_visited[usize::from(is_any_root)], true) {
                let is_final_check = kind == OperationKind::Close && self.main.is_idle();
                let channel = &self.get_queue(if is_any_root { Lane::AnyRoot } else { Lane::Main }).channel;
                let oldest = channel.get_oldest_unfinished().wrapping_sub(is_final_check.into());
                let is_past = |rank, counter| channel.is_past(context.memory, rank, counter, oldest);
                oldest_call = if is_any_root { oldest_call } else { Some(oldest) };
                for rank in context.group.iter_peers().filter(|&rank| !is_past(rank, ring::DONE)) {
                    needs[rank].collective = true;
                    needs[rank].start |= is_any_root && !is_past(rank, ring::STARTED);
                }
            }
        }
        Dependencies { needs, needs_any_rank, oldest_call }
    }

    /// Describes the wait for `id`. Calls `visit_late_rank` with the ranks that have not arrived or, if all have, not
    /// finished. A call without a slot shows the call that it is queued behind.
    pub fn describe(
        &mut self,
        context: &StepContext<impl MessageMemory>,
        id: OperationId,
        visit_late_rank: impl FnMut(usize),
    ) -> Activity {
        let (group, dependencies, lacks_root) =
            (context.group, self.find_dependencies(context, [id]), self.lacks_root(context, id));
        let mut counter = None;
        let (name, number, phase) = match &self.entries[id.0].operation {
            Operation::Send(send) => ("send", send.topic.number(), "Transfer"),
            Operation::Receive(Receive { topic, incoming: Some(_), .. }) => {
                ("receive", topic.number(), "Transfer")
            }
            Operation::Receive(receive) => ("receive", receive.topic.number(), "Unmatched"),
            Operation::Close => ("close", 0, "Close"),
            Operation::Collective(lane, own_call) => {
                let is_any_root = *lane == Lane::AnyRoot;
                let queue = self.any_root.as_ref().filter(|_| is_any_root).unwrap_or(&self.main);
                let operations =
                    self.running.values().chain(&queue.waiting).map(|id| &self.entries[id.0].operation);
                let mut calls = operations.filter_map(|operation| match operation {
                    Operation::Collective(lane, call) if (*lane == Lane::AnyRoot) == is_any_root => {
                        Some(call)
                    }
                    _ => None,
                });
                let call =
                    if own_call.number.is_some() { own_call } else { calls.next().unwrap_or(own_call) };
                counter = Some((&queue.channel, if is_any_root { ring::STARTED } else { ring::POSTED }));
                let number = call.number.unwrap_or(queue.channel.get_next_number());
                (call.plan.signature.get_collective_name(), number, call.get_phase())
            }
        };
        let is_absent = |rank| {
            counter.is_some_and(|(channel, counter)| !channel.is_past(context.memory, rank, counter, number))
        };
        let all_arrived = !group.iter_peers().any(is_absent);
        let is_late = |&rank: &usize| match all_arrived {
            _ if rank == group.rank => !dependencies.needs_any_rank && dependencies.contains(rank),
            true => dependencies.contains(rank) && !lacks_root,
            false => is_absent(rank),
        };
        (0..group.size()).filter(is_late).for_each(visit_late_rank);
        Activity::new(group.id, name, number, phase)
    }
}
