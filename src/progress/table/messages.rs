//! Starting sends and receives, and moving their envelopes.

use super::operations::{BATCH_SIZE, Entry, Operation, OperationTable, wake_partners};
use super::queue::OperationId;
use crate::Result;
use crate::buffer::BufferView;
use crate::ops::message::{Delivery, Envelope, Label, Mailbox, MessageMemory, Receive, Send, Topic};
use crate::transport::inbox::Advice;
use crate::transport::{Partners, StepContext, doorbell};

/// The result of starting an operation.
#[derive(Clone, Copy, Debug)]
pub enum Started {
    /// It finished on the stack, and has no entry.
    Finished(Delivery),
    Pending(OperationId),
}

impl OperationTable {
    /// Sends a message that fits an envelope, without an entry. False if it must go through [`Self::start_send`].
    #[inline(always)]
    pub fn try_send_inline(
        &self,
        memory: &impl MessageMemory,
        source: BufferView,
        receiver: usize,
        topic: Topic,
    ) -> bool {
        let context = &mut StepContext::new(memory, &self.group);
        let is_sent = self.backlog.is_empty()
            && Send::try_send_inline(context, &mut memory.lock_mailbox(), source, receiver, topic);
        if is_sent {
            doorbell::wake_partners(context, Partners::One(receiver as u16));
        }
        is_sent
    }

    /// Starts to send `source` to the distinct ranks `receivers`. A multicast enters shared memory whole, so that they
    /// can borrow it.
    pub fn start_send(
        &mut self,
        memory: &impl MessageMemory,
        source: BufferView,
        (receivers, is_multicast): (&[usize], bool),
        topic: Topic,
    ) -> Result<OperationId> {
        let policy = match receivers {
            &[receiver] if !is_multicast => self.tuning.select_single_reader_policy(source.len(), receiver),
            _ => self.tuning.select_multicast_policy(source.len(), receivers.len()),
        };
        let id = self.insert(Operation::Send(Send::new(source, receivers, topic, policy)));
        let (entry, context) = (&mut self.entries[id.0], &mut StepContext::new(memory, &self.group));
        let (Operation::Send(send), mut mailbox) = (&mut entry.operation, memory.lock_mailbox()) else {
            unreachable!()
        };
        let is_backlogged =
            |backlog: &Backlog, receiver| backlog.range((receiver, 0)..(receiver + 1, 0)).next().is_some();
        if receivers.len() > 1 {
            send.start_multicast(context, &mailbox, |receiver| is_backlogged(&self.backlog, receiver))?;
        }
        for &receiver in receivers {
            if is_backlogged(&self.backlog, receiver) || !send.deliver(context, &mut mailbox, receiver)? {
                self.backlog.insert((receiver, entry.sequence), id);
            }
        }
        drop(mailbox);
        self.resume_message(memory, id).map(|()| id)
    }

    /// After an envelope of `id` has moved: wakes its peers, polls it, and keeps polling it if it has a transfer.
    fn resume_message(&mut self, memory: &impl MessageMemory, id: OperationId) -> Result<()> {
        if !self.poll(memory, id)? {
            let context = &StepContext::new(memory, &self.group);
            wake_partners(context, &self.entries[id.0].operation, Partners::Empty);
        }
        let entry = &self.entries[id.0];
        match &entry.operation {
            _ if entry.outcome.is_some() => return Ok(()),
            Operation::Send(send) if !send.has_transfers() => return Ok(()),
            Operation::Send(send) if self.running.len() >= BATCH_SIZE => {
                self.sends_by_offset.extend(send.list_offsets().map(|offset| (offset, id)))
            }
            _ => {}
        }
        self.running.insert(entry.sequence, id);
        Ok(())
    }

    /// Starts `receive`, for the oldest message that matches it.
    pub fn start_receive(&mut self, memory: &impl MessageMemory, receive: Receive) -> Result<OperationId> {
        let label = receive.topic.label(receive.source);
        let id = self.insert(Operation::Receive(receive));
        let Some((envelope, order)) = self.matching.take_message(label) else {
            self.matching.post((label, self.entries[id.0].sequence), id);
            return Ok(id);
        };
        let declined = self.offer(memory, &mut memory.lock_mailbox(), id, envelope)?;
        declined.into_iter().for_each(|envelope| self.matching.add_message(envelope, Some(order)));
        Ok(id)
    }

    /// If no other operation or message could come first, waits on the stack for as long as `should_retry` returns
    /// true, and takes an inline message that `receive` matches, without an entry. Returns its label and length, or
    /// `None` if the receive must go through [`Self::start_receive`].
    #[inline(always)]
    pub fn try_receive_inline(
        &mut self,
        memory: &impl MessageMemory,
        receive: &Receive,
        should_retry: impl FnMut() -> bool,
    ) -> Option<(Label, usize)> {
        if !self.is_idle() || self.matching.has_unmatched() {
            return None;
        }
        let accept =
            |label, element_code, bytes| receive.accept_inline(&self.group, label, element_code, bytes);
        memory.lock_mailbox().try_take_inline(
            memory,
            (self.group.id, receive.get_capacity()),
            should_retry,
            accept,
        )
    }

    /// Matches `envelope` with the receive `id`. Returns it unless that consumes it.
    fn offer(
        &mut self,
        memory: &impl MessageMemory,
        mailbox: &mut Mailbox,
        id: OperationId,
        mut envelope: Envelope,
    ) -> Result<Option<Envelope>> {
        let context = &mut StepContext::new(memory, &self.group);
        let Operation::Receive(receive) = &mut self.entries[id.0].operation else {
            unreachable!("only receives are posted")
        };
        if !receive.accept(context, &mut envelope)? {
            return self.resume_message(memory, id).map(|()| Some(envelope));
        }
        consume(context, mailbox, receive, envelope);
        self.resume_message(memory, id).map(|()| None)
    }

    /// Matches new envelopes, retries those that found an inbox full, and polls the send that was matched last, which
    /// the round robin might take long to reach. Returns whether any made progress.
    #[inline]
    pub(super) fn exchange_envelopes(&mut self, memory: &impl MessageMemory) -> Result<bool> {
        let mut made_progress = false;
        if self.matching.has_posted() {
            made_progress =
                memory.lock_mailbox().drain(memory, Some(self.group.id), |mailbox, mut envelope| {
                    while let Some(id) = self.matching.take_receive(envelope.label) {
                        let Some(declined) = self.offer(memory, mailbox, id, envelope)? else {
                            return Ok(true);
                        };
                        envelope = declined;
                    }
                    self.matching.add_message(mailbox.hold(memory, envelope), None);
                    Ok(false)
                })?;
        }
        let mut first_receiver = 0;
        while let Some((&key @ (receiver, _), &id)) = self.backlog.range((first_receiver, 0)..).next()
            && let Operation::Send(send) = &mut self.entries[id.0].operation
        {
            let context = &mut StepContext::new(memory, &self.group);
            match send.deliver(context, &mut memory.lock_mailbox(), receiver)? {
                true => _ = self.backlog.remove(&key),
                false => first_receiver = receiver + 1,
            }
            if context.made_progress {
                made_progress = true;
                self.resume_message(memory, id)?;
            }
        }
        if !self.sends_by_offset.is_empty()
            && let offset = memory.lock_mailbox().get_own_inbox(memory).load(memory, Advice::MatchHint)
            && let Some(&id) = self.sends_by_offset.get(&offset)
        {
            made_progress |= self.poll(memory, id)?;
        }
        Ok(made_progress)
    }

    /// Whether `id` is a receive that no message has matched.
    pub fn is_unmatched(&self, id: OperationId) -> bool {
        matches!(&self.entries[id.0].operation, Operation::Receive(receive) if receive.get_awaited_label().is_some())
    }

    /// See [`Send::copy_source`]. False if `id` is not an unfinished send.
    pub fn copy_send_buffer(&mut self, id: OperationId) -> bool {
        let Entry { operation: Operation::Send(send), outcome: None, .. } = &mut self.entries[id.0] else {
            return false;
        };
        send.copy_source()
    }

    /// Drops the messages that have arrived and will never be received.
    pub fn discard_messages(&mut self, memory: &impl MessageMemory) {
        let mut mailbox = memory.lock_mailbox();
        self.matching.take_all_messages().for_each(|envelope| mailbox.consume(memory, envelope));
    }
}

type Backlog = std::collections::BTreeMap<(usize, u64), OperationId>;

/// Ends the life of the `envelope` that `receive` has accepted. A sender that has waited for the match gets a hint.
#[inline]
fn consume(
    context: &StepContext<impl MessageMemory>,
    mailbox: &mut Mailbox,
    receive: &Receive,
    envelope: Envelope,
) {
    if envelope.was_held()
        && envelope.descriptor.get_eager_bytes().is_none()
        && let Some(source) = receive.source
    {
        let inbox = mailbox.get_inbox(context.memory, context.group.members[source].world_rank);
        inbox.store(context.memory, Advice::MatchHint, envelope.descriptor.staging_buffer.get_offset());
    }
    mailbox.consume(context.memory, envelope);
}
