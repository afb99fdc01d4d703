//! Starting any-root broadcasts, and claiming their roots.

use super::operations::{Lane, Operation, OperationTable};
use super::queue::{OperationId, Queue};
use crate::buffer::Span;
use crate::ops::message::MessageMemory;
use crate::ops::{Call, Claim, CollectiveCall, Machine};
use crate::transport::{Channel, Partners, StepContext, doorbell};
use crate::{Error, ErrorKind, Result};

pub fn make_not_in_flight_error() -> Error {
    Error::invalid("the operation is not in flight, so it cannot be given a root")
}

impl OperationTable {
    /// Queues `call`, and its signature in the main channel, so that ranks that make another call in its place detect
    /// the mismatch. The group's first such call gets its channel from `open_channel`.
    pub fn start_any_root(
        &mut self,
        memory: &impl MessageMemory,
        call: &Call,
        open_channel: impl FnOnce() -> Result<Channel>,
    ) -> Result<OperationId> {
        self.enqueue(memory, Lane::Marker, call)?;
        if self.any_root.is_none() {
            self.any_root = Some(Queue::new(open_channel()?));
            doorbell::wake_partners(&StepContext::new(memory, &self.group), Partners::All);
        }
        self.get_queue(Lane::AnyRoot).channel.record_start(memory);
        self.enqueue(memory, Lane::AnyRoot, call)
    }

    fn get_broadcast(&mut self, id: OperationId) -> Result<(&mut CollectiveCall, &mut Queue)> {
        match (&mut self.entries[id.0].operation, &mut self.any_root) {
            (Operation::Collective(Lane::AnyRoot, call), Some(queue)) => Ok((call, queue)),
            _ => Err(Error::invalid("only an any-root broadcast can be given a root")),
        }
    }

    /// Each unfinished any-root broadcast, with the number that it has or will get with its slot.
    pub fn list_any_root_numbers(&self) -> impl Iterator<Item = (OperationId, u64)> {
        let running = self.running.values().filter_map(|&id| match &self.entries[id.0].operation {
            Operation::Collective(Lane::AnyRoot, call) => Some((id, call.number?)),
            _ => None,
        });
        running.chain(self.any_root.iter().flat_map(|queue| {
            let numbers = (0..).map(|position| queue.channel.get_next_number().wrapping_add(position));
            queue.waiting.iter().copied().zip(numbers)
        }))
    }

    /// The number of `id`, if it is an unfinished any-root broadcast.
    pub fn find_any_root_number(&self, id: OperationId) -> Option<u64> {
        self.list_any_root_numbers().find(|&(found, _)| found == id).map(|(_, number)| number)
    }

    /// Claims the root of `id`, which then leaves its buffer alone until [`Self::become_root`]. Returns that buffer, or
    /// an error if another rank is known to be the root or the buffer's length is not `expected_len`.
    pub fn claim_root(
        &mut self,
        memory: &impl MessageMemory,
        id: OperationId,
        expected_len: Option<usize>,
    ) -> Result<Span> {
        let (rank, number) = (self.group.rank, self.find_any_root_number(id));
        let (call, Queue { channel, .. }) = self.get_broadcast(id)?;
        let buffer = call.plan.receive.span();
        if let Some(len) = expected_len.filter(|&len| len != buffer.len()) {
            let message = format!("the message has {len} bytes, but the broadcast has {}", buffer.len());
            return Err(Error::invalid(message));
        }
        let root = match &mut call.machine {
            Machine::RootSearch(search) if search.claim == Claim::None => {
                let root = call.number.map_or(rank, |number| channel.elect_root(memory, rank, number));
                if root == rank {
                    search.claim = Claim::Filling;
                    number.inspect(|&number| channel.record_root_claim(memory, number));
                    return Ok(buffer);
                }
                root
            }
            Machine::RootSearch(_) => rank,
            _ => call.plan.root,
        };
        let message = format!("the broadcast already has rank {root} as its root");
        Err(Error::naming(ErrorKind::Mismatch, [root], message))
    }

    /// Resumes after [`Self::claim_root`], with the message in `buffer`.
    pub fn become_root(&mut self, id: OperationId, buffer: Span) -> Result<()> {
        let (CollectiveCall { plan, machine, .. }, _) = self.get_broadcast(id)?;
        if buffer.len() != plan.receive.span().len() {
            return Err(Error::invalid("the buffer of an any-root broadcast cannot change its length"));
        }
        if let Machine::RootSearch(search) = machine {
            (plan.receive, search.claim) = (plan.receive.with_span(buffer), Claim::Candidate);
        }
        Ok(())
    }

    /// This rank's claim on `id`, while that is a broadcast in search of its root.
    fn find_claim(&self, id: OperationId) -> Option<Claim> {
        let Operation::Collective(_, call) = &self.entries[id.0].operation else { return None };
        if let Machine::RootSearch(search) = &call.machine { Some(search.claim) } else { None }
    }

    /// Whether this rank has claimed the root of a broadcast whose election is still to come.
    pub(super) fn has_undecided_claim(&self) -> bool {
        self.list_any_root_numbers().any(|(id, _)| self.find_claim(id) == Some(Claim::Candidate))
    }

    /// Whether `id` is an any-root broadcast whose root no rank is known to have claimed.
    pub fn lacks_root(&self, context: &StepContext<impl MessageMemory>, id: OperationId) -> bool {
        let number = self
            .find_claim(id)
            .filter(|&claim| claim == Claim::None)
            .and_then(|_| self.find_any_root_number(id));
        let (Some(number), Some(Queue { channel, .. })) = (number, &self.any_root) else { return false };
        let has_slot = number.wrapping_sub(channel.get_next_number()) > u64::MAX / 2;
        let is_elected = has_slot && channel.find_root(context.memory, number).is_ok();
        !is_elected
            && !context.group.iter_peers().any(|peer| channel.has_claimed(context.memory, peer, number))
    }
}
