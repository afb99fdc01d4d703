//! Sending a message to one rank or to several.

use std::collections::BTreeMap;

use smallvec::SmallVec;

use super::{Delivery, Mailbox, Topic};
use crate::Result;
use crate::buffer::{BufferView, LocalCopy, ScratchBuffer};
use crate::transport::inbox::{Advice, Cell, Inbox};
use crate::transport::{Memory, Outgoing, ReaderLocality, SendPolicy, StepContext, TransferDescriptor};

/// One copy of the payload, for one receiver or for all that share it.
struct Payload {
    policy: SendPolicy,
    /// Set once the transfer method has been chosen, unless that is inline.
    descriptor: Option<TransferDescriptor>,
    /// Until the source is no longer needed.
    transfer: Option<Outgoing>,
}

pub struct Send {
    pub topic: Topic,
    pub receivers: SmallVec<usize, 1>,
    source: BufferView,
    shared: Payload,
    /// Of a multicast, by rank: the payloads of receivers that could not use the shared one.
    separate: BTreeMap<usize, Payload>,
    undelivered_count: usize,
    /// Backs `source` after [`Self::copy_source`].
    copy: Option<Box<ScratchBuffer>>,
}

impl Payload {
    /// With `is_deferred`, the payload stays with the sender until it is matched.
    fn start(
        &mut self,
        context: &mut StepContext<impl Memory>,
        source: BufferView,
        inbox: Inbox,
        is_deferred: bool,
    ) -> Result<()> {
        let mut policy = self.policy;
        policy.is_synchronous |= is_deferred;
        policy.is_contiguous &= !is_deferred;
        // Any group but the world may end with the message unreceived, which would leak its recycled buffers.
        policy.allows_recycled &= context.group.id == 0;
        let mut transfer = Outgoing::open(context, None, source, &policy)?;
        let is_complete = transfer.publish_start(context, &mut LocalCopy::default());
        let descriptor = self.descriptor.insert(transfer.get_descriptor());
        descriptor.is_counted = policy.is_contiguous && source.len() > inbox.inline_bytes;
        self.transfer = (!is_complete).then_some(transfer);
        Ok(())
    }

    /// Whether the owner of `inbox` has too many unmatched bytes for `len` more to be staged.
    #[inline]
    fn exceeds_limit(&self, memory: &impl Memory, mailbox: &Mailbox, inbox: Inbox, len: usize) -> bool {
        let is_counted = self.policy.is_contiguous && len > inbox.inline_bytes;
        inbox.load(memory, Advice::Saturated) != 0
            || is_counted && inbox.load(memory, Advice::MulticastBytes) > mailbox.max_unmatched_bytes
    }
}

#[inline(always)]
fn publish_envelope(context: &StepContext<impl Memory>, cell: Cell, topic: Topic) {
    let label = topic.label(Some(context.group.rank));
    cell.publish(context.memory, context.group.id, label.0, topic.element_code());
}

impl Send {
    /// A send to the distinct ranks `receivers`, none of which has its envelope yet.
    #[inline]
    pub fn new(source: BufferView, receivers: &[usize], topic: Topic, policy: SendPolicy) -> Self {
        let (shared, separate) = (Payload { policy, descriptor: None, transfer: None }, BTreeMap::new());
        let (receivers, undelivered_count) = (receivers.into(), receivers.len());
        Self { topic, receivers, source, shared, separate, undelivered_count, copy: None }
    }

    /// Sends a message that fits an envelope, with no further state. False if it needs a [`Send`].
    #[inline(always)]
    pub fn try_send_inline(
        context: &mut StepContext<impl Memory>,
        mailbox: &mut Mailbox,
        source: BufferView,
        receiver: usize,
        topic: Topic,
    ) -> bool {
        let (memory, world_rank) = (context.memory, context.group.members[receiver].world_rank);
        let inbox = mailbox.get_inbox(memory, world_rank);
        if source.len() > inbox.inline_bytes || inbox.load(memory, Advice::Saturated) != 0 {
            return false;
        }
        let Some(cell) = mailbox.reserve_cell(memory, world_rank) else { return false };
        cell.get_descriptor_cell().publish_inline(context, &source, ReaderLocality::Anywhere);
        publish_envelope(context, cell, topic);
        inbox.prefetch_next_cell(memory, cell, source.len());
        true
    }

    /// Stages one copy for the receivers that can take more. Each of the others, and each that `is_backlogged`, gets
    /// a payload of its own, so that it delays no other receiver.
    pub fn start_multicast(
        &mut self,
        context: &mut StepContext<impl Memory>,
        mailbox: &Mailbox,
        is_backlogged: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let (memory, shared) = (context.memory, &mut self.shared);
        let policy =
            SendPolicy { reader_count: 1, is_contiguous: !shared.policy.is_synchronous, ..shared.policy };
        for &receiver in &self.receivers {
            let inbox = mailbox.get_inbox(memory, context.group.members[receiver].world_rank);
            if is_backlogged(receiver) || shared.exceeds_limit(memory, mailbox, inbox, self.source.len()) {
                self.separate.insert(receiver, Payload { policy, descriptor: None, transfer: None });
            }
        }
        shared.policy.reader_count -= self.separate.len();
        match shared.policy.reader_count {
            0 => Ok(()),
            _ => shared.start(context, self.source, mailbox.get_own_inbox(memory), false),
        }
    }

    /// Chooses the transfer method if necessary, and posts the envelope for `receiver`. False if its inbox is full.
    #[inline]
    pub fn deliver(
        &mut self,
        context: &mut StepContext<impl Memory>,
        mailbox: &mut Mailbox,
        receiver: usize,
    ) -> Result<bool> {
        let (memory, world_rank, len) =
            (context.memory, context.group.members[receiver].world_rank, self.source.len());
        let (inbox, payload) = (
            mailbox.get_inbox(memory, world_rank),
            self.separate.get_mut(&receiver).unwrap_or(&mut self.shared),
        );
        if payload.descriptor.is_none() {
            let is_deferred = payload.exceeds_limit(memory, mailbox, inbox, len);
            if is_deferred || len > if payload.policy.allows_inline { inbox.inline_bytes } else { 0 } {
                payload.start(context, self.source, inbox, is_deferred)?;
            }
        }
        let Some(cell) = mailbox.reserve_cell(memory, world_rank) else { return Ok(false) };
        if payload.descriptor.is_some_and(|descriptor| descriptor.is_counted) {
            inbox.add(memory, Advice::MulticastBytes, len as isize);
        }
        let (target, locality) = (cell.get_descriptor_cell(), payload.policy.get_locality(context));
        match &payload.descriptor {
            Some(descriptor) => target.publish(context, descriptor),
            None => target.publish_inline(context, &self.source, locality),
        }
        publish_envelope(context, cell, self.topic);
        self.undelivered_count -= 1;
        Ok(true)
    }

    fn iter_payloads(&self) -> impl Iterator<Item = &Payload> {
        self.separate.values().chain([&self.shared])
    }

    /// Whether polling can advance it.
    pub fn has_transfers(&self) -> bool {
        self.iter_payloads().any(|payload| payload.transfer.is_some())
    }

    /// Advances its transfers. Returns its result once they and all envelopes are delivered.
    #[inline]
    pub fn poll(&mut self, context: &mut StepContext<impl Memory>) -> Result<Option<Delivery>> {
        for Payload { transfer, .. } in self.separate.values_mut().chain([&mut self.shared]) {
            if let Some(outgoing) = transfer
                && outgoing.advance(context, usize::MAX, &mut LocalCopy::default())?
            {
                *transfer = None;
            }
        }
        let is_finished = self.undelivered_count == 0 && !self.has_transfers();
        Ok(is_finished.then(|| Delivery::new(context.group.rank, self.source.len(), self.topic)))
    }

    /// The offsets of the staging buffers that its envelopes name.
    pub fn list_offsets(&self) -> impl Iterator<Item = usize> {
        self.iter_payloads().filter_map(|payload| Some(payload.descriptor?.staging_buffer.get_offset()))
    }

    /// Makes the send continue from a copy of its buffer. False if a receiver may read the buffer directly.
    pub fn copy_source(&mut self) -> bool {
        if self.iter_payloads().flat_map(|payload| &payload.transfer).any(Outgoing::exposes_source) {
            return false;
        }
        let copy = self.copy.get_or_insert_default().get_span(self.source.len());
        self.source.read(0, copy, |into, run| into.copy_from(run));
        self.source = copy.into();
        for payload in self.separate.values_mut().chain([&mut self.shared]) {
            payload.transfer.iter_mut().for_each(|transfer| transfer.replace_source(copy.into()));
        }
        true
    }

    /// Whether `receiver`, which has its envelope, blocks the send.
    pub fn awaits(&self, context: &StepContext<impl Memory>, receiver: usize) -> bool {
        let transfer = self.separate.get(&receiver).unwrap_or(&self.shared).transfer.as_ref();
        transfer.is_some_and(|transfer| !transfer.is_confirmed_by(context, receiver))
    }
}
