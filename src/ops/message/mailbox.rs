//! One rank's end of the inboxes, which all its groups share.

use std::collections::{BTreeMap, VecDeque};
use std::ops::DerefMut;

use super::topic::Label;
use crate::Result;
use crate::buffer::{ScratchBuffer, Span};
use crate::transport::inbox::{Advice, Cell, Inbox};
use crate::transport::{Memory, TransferDescriptor, doorbell, make_corruption_error};

/// The bytes charged for an unmatched message besides its payload.
const UNMATCHED_OVERHEAD_BYTES: usize = 128;

/// [`Memory`] with the rank's mailbox.
pub trait MessageMemory: Memory {
    /// Exclusive access to the mailbox.
    fn lock_mailbox(&self) -> impl DerefMut<Target = Mailbox>;
}

/// A message that has arrived. It must be given to [`Mailbox::hold`] or [`Mailbox::consume`].
pub struct Envelope {
    pub label: Label,
    pub element_code: u64,
    pub descriptor: TransferDescriptor,
    /// Set once it has left the inbox: a copy of the payload, if that is inline.
    copy: Option<ScratchBuffer>,
}

impl Envelope {
    /// Whether it has waited outside the inbox.
    pub fn was_held(&self) -> bool {
        self.copy.is_some()
    }

    /// The payload, if it is inline.
    #[inline]
    pub fn get_inline_bytes(&mut self, memory: &impl Memory) -> Option<Span> {
        match &mut self.copy {
            Some(copy) => self.descriptor.is_inline().then(|| copy.get_span(self.descriptor.len)),
            None => self.descriptor.get_inline_bytes(memory),
        }
    }

    fn count_charged_bytes(&self) -> usize {
        self.descriptor.get_eager_bytes().map_or(0, |bytes| bytes + UNMATCHED_OVERHEAD_BYTES)
    }
}

#[derive(Default)]
pub struct Mailbox {
    world_rank: usize,
    depth: usize,
    /// The head of each rank's inbox, as last seen.
    cached_heads: Box<[u64]>,
    /// By group: the envelopes that were read while another group, or none, was receiving. Oldest first.
    set_aside: BTreeMap<u64, VecDeque<Envelope>>,
    /// Bytes of held messages whose sends have finished.
    unmatched_bytes: usize,
    /// Above this, senders are asked to keep their payloads until they are matched.
    pub max_unmatched_bytes: usize,
    is_saturated: bool,
}

impl Mailbox {
    /// For `world_rank` of `world_size` ranks, whose inboxes have `depth` cells.
    pub fn new(world_rank: usize, world_size: usize, depth: usize, max_unmatched_bytes: usize) -> Self {
        let cached_heads = vec![0; world_size].into();
        Self { world_rank, depth, cached_heads, max_unmatched_bytes, ..Self::default() }
    }

    #[inline(always)]
    pub fn get_inbox(&self, memory: &impl Memory, world_rank: usize) -> Inbox {
        Inbox::for_rank(memory, world_rank, self.depth)
    }

    #[inline(always)]
    pub fn get_own_inbox(&self, memory: &impl Memory) -> Inbox {
        self.get_inbox(memory, self.world_rank)
    }

    /// A cell in the inbox of `world_rank`, unless that is full.
    #[inline(always)]
    pub fn reserve_cell(&mut self, memory: &impl Memory, world_rank: usize) -> Option<Cell> {
        let own_inbox = self.get_own_inbox(memory);
        self.get_inbox(memory, world_rank).reserve_cell(memory, own_inbox, &mut self.cached_heads[world_rank])
    }

    /// Waits for the next envelope while `should_retry` returns true, prefetching `len` bytes with its flag. Consumes it
    /// if it is inline, belongs to `group`, and `accept` takes its label, element code and payload.
    #[inline(always)]
    pub fn try_take_inline(
        &self,
        memory: &impl Memory,
        (group, len): (u64, usize),
        mut should_retry: impl FnMut() -> bool,
        accept: impl FnOnce(Label, u64, Span) -> bool,
    ) -> Option<(Label, usize)> {
        // Sleeping senders need the inbox to be emptied in one pass.
        let inbox = self.get_own_inbox(memory);
        let head = inbox.load_head(memory);
        if self.set_aside.contains_key(&group)
            || doorbell::count_sleepers(memory) != 0 && inbox.was_full(memory, head)
        {
            return None;
        }
        memory.delay_first_poll(head, false);
        let cell = loop {
            match inbox.peek_with_prefetch(memory, head, len) {
                Some(cell) => break cell,
                None => should_retry().then_some(())?,
            }
        };
        let (owner, label, element_code) = cell.load_header(memory);
        let bytes = cell.get_descriptor_cell().read_inline(memory).filter(|_| owner == group)?;
        accept(Label(label), element_code, bytes).then(|| {
            inbox.release_cell(memory, head);
            self.wake_after_reading(memory, head);
            (Label(label), bytes.len())
        })
    }

    /// Passes the new envelopes of `group` to `deliver` until that returns true, and sets those of other groups
    /// aside. Returns whether there were any. An invalid envelope stays in the inbox.
    #[inline]
    pub fn drain(
        &mut self,
        memory: &impl Memory,
        group: Option<u64>,
        mut deliver: impl FnMut(&mut Self, Envelope) -> Result<bool>,
    ) -> Result<bool> {
        let mut has_delivered = false;
        while let Some(envelope) = group.and_then(|group| self.take_set_aside(group)) {
            has_delivered = true;
            if deliver(self, envelope)? {
                return Ok(true);
            }
        }
        let inbox = self.get_own_inbox(memory);
        let first = inbox.load_head(memory);
        let (mut head, mut outcome) = (first, Ok(false));
        while let Some(cell) = inbox.peek(memory, head) {
            let (owner, label, element_code) = cell.load_header(memory);
            let descriptor = cell.get_descriptor_cell().read_unmapped(memory, self.world_rank)?;
            let descriptor = descriptor.ok_or_else(|| make_corruption_error(self.world_rank))?;
            let envelope = Envelope { label: Label(label), element_code, descriptor, copy: None };
            if group == Some(owner) {
                outcome = deliver(self, envelope);
            } else {
                let envelope = self.hold(memory, envelope);
                self.set_aside.entry(owner).or_default().push_back(envelope);
            }
            inbox.release_cell(memory, head);
            head += 1;
            // Reading the next cell would cost a cache miss before the receiver can return. But a full inbox is
            // emptied in one pass, since waking every sender for each free cell would take quadratic time.
            let has_sleeping_senders =
                || doorbell::count_sleepers(memory) != 0 && inbox.was_full(memory, first);
            let is_done = outcome.is_err() || outcome == Ok(true) && !has_sleeping_senders();
            if is_done || head - first == self.depth as u64 {
                break;
            }
        }
        if head != first {
            self.wake_after_reading(memory, first);
        }
        outcome.map(|_| has_delivered || head != first)
    }

    /// Frees the inbox for senders while no group receives. Returns whether it held any envelope.
    pub fn set_all_aside(&mut self, memory: &impl Memory) -> Result<bool> {
        self.drain(memory, None, |_, _| Ok(false))
    }

    #[inline]
    fn take_set_aside(&mut self, group: u64) -> Option<Envelope> {
        let envelopes = self.set_aside.get_mut(&group)?;
        let oldest = envelopes.pop_front();
        if envelopes.is_empty() {
            self.set_aside.remove(&group);
        }
        oldest
    }

    /// Wakes this rank's other threads, and the senders too if the inbox was full at `head`.
    #[inline(always)]
    fn wake_after_reading(&self, memory: &impl Memory, head: u64) {
        if doorbell::has_sleepers(memory) {
            let was_full = self.get_own_inbox(memory).was_full(memory, head);
            let ranks =
                if was_full { 0..self.cached_heads.len() } else { self.world_rank..self.world_rank + 1 };
            ranks.for_each(|world_rank| doorbell::wake_rank(memory, world_rank));
        }
    }

    /// Makes `envelope` independent of the inbox, and counts it as unmatched.
    pub fn hold(&mut self, memory: &impl Memory, mut envelope: Envelope) -> Envelope {
        if !envelope.was_held() {
            let mut copy = ScratchBuffer::default();
            envelope.get_inline_bytes(memory).inspect(|&bytes| copy.get_span(bytes.len()).copy_from(bytes));
            envelope.copy = Some(copy);
            self.set_unmatched_bytes(memory, self.unmatched_bytes + envelope.count_charged_bytes());
        }
        envelope
    }

    /// Stops counting `envelope`, which has been matched or will never be.
    #[inline]
    pub fn consume(&mut self, memory: &impl Memory, envelope: Envelope) {
        if envelope.was_held() {
            self.set_unmatched_bytes(memory, self.unmatched_bytes - envelope.count_charged_bytes());
        }
        if envelope.descriptor.is_counted {
            self.get_own_inbox(memory).add(
                memory,
                Advice::MulticastBytes,
                -(envelope.descriptor.len as isize),
            );
        }
    }

    fn set_unmatched_bytes(&mut self, memory: &impl Memory, bytes: usize) {
        self.unmatched_bytes = bytes;
        if self.is_saturated != (bytes > self.max_unmatched_bytes >> u8::from(self.is_saturated)) {
            self.is_saturated = !self.is_saturated;
            self.get_own_inbox(memory).store(memory, Advice::Saturated, self.is_saturated.into());
        }
    }

    /// Whether every envelope with a reserved cell has been read. Skips one whose sender died while
    /// filling it, so that it does not block the others.
    pub fn is_drained(&mut self, memory: &impl Memory, is_alive: impl Fn(usize) -> bool) -> bool {
        let inbox = self.get_own_inbox(memory);
        let head = inbox.load_head(memory);
        if inbox.count_reserved_cells(memory, head) == 0 {
            return true;
        }
        let is_live_writer =
            |sender| inbox.is_claimed_by(memory, head, self.get_inbox(memory, sender)) && is_alive(sender);
        if !(0..self.cached_heads.len()).any(is_live_writer) && inbox.peek(memory, head).is_none() {
            inbox.release_cell(memory, head);
            self.wake_after_reading(memory, head);
        }
        false
    }

    /// Drops the unreceived messages of a group that all its members have left.
    pub fn purge(&mut self, memory: &impl Memory, group: u64) -> Result<()> {
        let inbox = self.get_own_inbox(memory);
        let end = inbox.load_head(memory) + inbox.count_reserved_cells(memory, inbox.load_head(memory));
        while inbox.load_head(memory) < end && self.set_all_aside(memory)? {}
        for envelope in self.set_aside.remove(&group).unwrap_or_default() {
            self.consume(memory, envelope);
        }
        Ok(())
    }
}
