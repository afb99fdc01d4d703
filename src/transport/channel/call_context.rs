//! One call's view of its channel: posting the call, and polling the peers' slots.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::ring::{
    Channel, Entry, MARK, MAX_DRIFT_CALLS, NUMBER_BITS, NUMBER_MASK, SIGNATURE, load_signature,
};
use crate::buffer::{MAX_PREFETCH_BYTES, Span};
use crate::transport::layout::{CACHE_LINE_BYTES, PREFETCH_BYTES, for_each_cache_line, ring};
use crate::transport::recycled::{EagerPayload, RecycledBuffer};
use crate::transport::{DescriptorCell, DescriptorTable, Incoming, Memory, Partners, Signature, StepContext};
use crate::{Error, ErrorKind, Result};

/// A rank prefetches its slot header this many calls ahead, since a call can be shorter than a cache miss.
const OWN_PREFETCH_CALLS: u64 = 3;
/// The same distance for the slots of a peer that only sends.
const PEER_PREFETCH_CALLS: u64 = 4;

/// Selects one of a call's descriptor cells.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CellIndex {
    /// In the header's cache line.
    First,
    /// For data that is produced later, such as a result.
    Second,
    /// An entry of a [`DescriptorTable`], which takes the place of the first cell.
    Table(usize),
}

/// The `len` bytes at `offset` within the `total` that a rank wrote to [`CallContext::get_own_payload`].
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct PayloadRange {
    pub total: usize,
    pub offset: usize,
    pub len: usize,
    /// The rank used [`CallContext::send_eager`] instead.
    pub is_eager: bool,
}

/// An algorithm's interface to the transport. It extends a [`StepContext`].
pub struct CallContext<'a, M> {
    context: StepContext<'a, M>,
    /// The call's channel.
    pub channel: &'a mut Channel,
    /// The call's sequence number.
    pub number: u64,
    /// The offset of the call's slot within every ring.
    slot: usize,
    stamp: u64,
    signature: Signature,
}

impl<'a, M> Deref for CallContext<'a, M> {
    type Target = StepContext<'a, M>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.context
    }
}

impl<M> DerefMut for CallContext<'_, M> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.context
    }
}

impl<'a, M: Memory> CallContext<'a, M> {
    /// Numbers a new call. [`Channel::has_free_slot`] must be true, and the call's first step must post it.
    #[inline(always)]
    pub fn enter(context: StepContext<'a, M>, channel: &'a mut Channel, signature: Signature) -> Self {
        let number = channel.next_number;
        let stamp = channel.enter(signature).stamp;
        Self { context, slot: channel.locate_slot(0, number), channel, number, stamp, signature }
    }

    /// The context of call `number`, which has already entered `channel`.
    #[inline(always)]
    pub fn resume(context: StepContext<'a, M>, channel: &'a mut Channel, number: u64) -> Self {
        let Entry { stamp, signature, .. } = channel.entries[channel.get_entry_index(number)];
        Self { context, slot: channel.locate_slot(0, number), channel, number, stamp, signature }
    }

    /// For an entry of a table, this is the head of the table.
    #[inline(always)]
    fn locate_cell(&self, ring: usize, index: CellIndex) -> DescriptorCell {
        let (slot, overflow_bytes) = (ring + self.slot, self.channel.geometry.overflow_bytes);
        match index {
            CellIndex::First | CellIndex::Table(_) => self.channel.locate_first_cell(slot),
            CellIndex::Second => {
                DescriptorCell::new(slot + CACHE_LINE_BYTES + overflow_bytes, CACHE_LINE_BYTES, 0)
            }
        }
    }

    /// A descriptor cell of this rank. If peers will read it, publish or clear it before [`Self::post`].
    #[inline(always)]
    pub fn get_own_cell(&self, index: CellIndex) -> DescriptorCell {
        self.locate_cell(self.channel.own_ring, index)
    }

    #[inline(always)]
    fn get_first_cell(&self, rank: usize) -> DescriptorCell {
        self.locate_cell(self.channel.peers[rank].ring, CellIndex::First)
    }

    /// The span for `len` inline bytes that need no descriptor, since all ranks know `len`. Write it before
    /// [`Self::post`].
    #[inline(always)]
    pub fn get_own_payload(&self, len: usize) -> Span {
        self.memory.get_writable_span(self.get_own_cell(CellIndex::First).locate_payload(len), len)
    }

    /// Whether one of two ranks uses [`Self::send_eager`] for `len` bytes: if they exceed the slot, or if it
    /// `is_preferred` and they exceed the header's cache line, which holds the metadata.
    #[inline(always)]
    pub fn should_send_eager(&self, len: usize, is_preferred: bool) -> bool {
        let cell = self.get_own_cell(CellIndex::First);
        cell.uses_overflow(len) && (is_preferred || !cell.fits_inline(len))
    }

    /// Writes `bytes` for the only peer, in place of [`Self::get_own_payload`].
    #[inline(always)]
    pub fn send_eager(&self, bytes: Span) -> Result<()> {
        EagerPayload::send(&self.renew(), self.get_own_cell(CellIndex::First), bytes)
    }

    /// Ends a call in which this rank `sent` an eager payload of `len` bytes, `received` all of one, or both.
    #[inline(always)]
    pub fn finish_eager(&mut self, len: usize, sent: bool, received: bool) {
        let rank = self.group.rank;
        if received {
            self.load_eager_payload(1 - rank, len).release(self.memory);
        }
        self.channel.predicted_buffer =
            if sent { self.load_eager_payload(rank, len).recycled_buffer } else { RecycledBuffer::NONE };
    }

    #[inline(always)]
    fn load_eager_payload(&self, rank: usize, len: usize) -> EagerPayload {
        EagerPayload::load(self.memory, self.get_first_cell(rank), len)
    }

    /// Publishes the call's signature and stamp.
    #[inline(always)]
    pub fn post(&mut self, partners: Partners) {
        let (memory, ring) = (self.memory, self.channel.own_ring);
        let slot = ring + self.slot;
        memory.store(slot + SIGNATURE, self.signature.0[0], Relaxed);
        memory.store(slot + SIGNATURE + 8, self.signature.0[1], Relaxed);
        memory.store(slot, self.stamp, Release); // R2
        memory.store(ring + ring::POSTED, self.number.wrapping_add(1), Relaxed);
        let is_checkpoint = matches!(partners, Partners::Neighbours | Partners::Listed)
            && self.number.is_multiple_of(MAX_DRIFT_CALLS);
        self.channel.entries[self.channel.get_entry_index(self.number)].partners =
            if is_checkpoint { Partners::All } else { partners };
        self.made_progress = true;
    }

    /// Gives the ranks of [`Partners::Listed`] for this call.
    pub fn list_partners(&mut self, ranks: &[usize]) {
        let (index, depth) = (self.channel.get_entry_index(self.number), self.channel.depth());
        self.channel.listed_partners.resize(depth, Vec::new());
        ranks.clone_into(&mut self.channel.listed_partners[index]);
    }

    /// As [`Self::post`], setting the stamp's mark bit.
    pub fn post_marked(&mut self, partners: Partners) {
        self.stamp |= MARK;
        self.post(partners);
    }

    /// Whether `rank`, which has posted this call, marked it.
    pub fn is_marked_by(&self, rank: usize) -> bool {
        self.memory.load(self.channel.peers[rank].ring + self.slot, Relaxed) & MARK != 0
    }

    #[inline(always)]
    fn has_same_partners(&self) -> bool {
        self.channel.get_partners(self.number.wrapping_sub(1)) == self.channel.get_partners(self.number)
    }

    /// Call after posting a latency-bound call with `len` inline or eager bytes. `reads` is false if this rank
    /// only sends. Prefetches the next call's slot for writing, so that posting it does not miss the cache.
    #[inline(always)]
    pub fn prefetch_after_post(&self, len: usize, is_eager: bool, reads: bool) {
        let (memory, channel) = (self.memory, &*self.channel);
        memory.prioritize_stores();
        // A rank that has just become the sender is unlikely to send in the next call too.
        let is_new_sender = !reads && !self.has_same_partners();
        let is_long = len > MAX_PREFETCH_BYTES.min(channel.geometry.overflow_bytes);
        let len = if is_new_sender || is_long { 0 } else { len };
        let slot_after = |calls| channel.locate_slot(channel.own_ring, self.number.wrapping_add(calls));
        if !channel.oversubscribed {
            memory.prefetch_write(slot_after(OWN_PREFETCH_CALLS));
        }
        let next_slot = slot_after(1);
        let end = channel.locate_first_cell(next_slot).locate_payload(len) + len;
        for_each_cache_line(next_slot..end, |line| memory.prefetch_write(line));
        if reads {
            memory.delay_first_poll(self.number, is_eager);
        }
    }

    /// Prefetches the slot header of `rank` for [`Self::poll_peer_cell`].
    #[inline(always)]
    pub fn prefetch_peer_header(&self, rank: usize) {
        self.memory.prefetch_read(self.channel.peers[rank].ring + self.slot);
    }

    /// A descriptor cell of `rank`, once it has posted this call. Fails if its signature or history differs.
    #[inline(always)]
    pub fn poll_peer_cell(&mut self, rank: usize, index: CellIndex) -> Result<Option<DescriptorCell>> {
        let (memory, peer) = (self.memory, &mut self.channel.peers[rank]);
        let (ring, slot) = (peer.ring, peer.ring + self.slot);
        let stamp = memory.load(slot, Acquire); // R2
        if (stamp ^ self.number) & NUMBER_MASK != 0 {
            return Ok(None);
        }
        if (stamp ^ self.stamp) >> 32 != 0 || !load_signature(memory, slot).matches(self.signature) {
            return Err(self.channel.make_mismatch_error(&self.renew(), rank));
        }
        peer.done = self.number.wrapping_sub((stamp & (MARK - 1)) >> NUMBER_BITS);
        Ok(Some(self.locate_cell(ring, index)))
    }

    /// Prefetches the start of `range` together with the stamp of `rank`, where that is faster.
    #[inline(always)]
    pub fn prefetch_peer_payload(&self, rank: usize, range: PayloadRange) {
        let PayloadRange { total, offset, len, is_eager } = range;
        let uses_overflow = self.channel.locate_first_cell(0).uses_overflow(total);
        if uses_overflow && self.memory.should_prefetch_with_flag(len, total) {
            let cell = self.get_first_cell(rank);
            let start = match EagerPayload::predict(cell, len, self.channel.predicted_buffer) {
                _ if !is_eager => cell.locate_payload(total) + offset,
                payload if payload.needs_staging_buffer() => return,
                payload => payload.get_offset(self.memory),
            };
            self.memory.prefetch_range(start, len.min(PREFETCH_BYTES));
        }
    }

    /// For a rank that only reads: prefetches `range` of a later call of `rank`, which is probably ahead if the
    /// previous call had the same partners.
    #[inline(always)]
    pub fn prefetch_later_payload(&self, rank: usize, range: PayloadRange) {
        let (memory, channel) = (self.memory, &*self.channel);
        if !channel.oversubscribed && !range.is_eager && self.has_same_partners() {
            let slot =
                channel.locate_slot(channel.peers[rank].ring, self.number.wrapping_add(PEER_PREFETCH_CALLS));
            let start = channel.locate_first_cell(slot).locate_payload(range.total) + range.offset;
            memory.prefetch_read(slot);
            memory.prefetch_range(start, range.len.min(MAX_PREFETCH_BYTES));
        }
    }

    /// Whether `rank` has posted this call, so that [`Self::get_peer_payload`] may follow.
    #[inline(always)]
    pub fn has_payload(&mut self, rank: usize, range: PayloadRange) -> Result<bool> {
        let is_posted = self.poll_peer_cell(rank, CellIndex::First)?.is_some();
        if is_posted && range.is_eager {
            self.load_eager_payload(rank, range.len).validate(self, rank)?;
        }
        Ok(is_posted)
    }

    /// The inline or eager bytes of `rank` in `range`.
    #[inline(always)]
    pub fn get_peer_payload(&self, rank: usize, range: PayloadRange) -> Span {
        let start = match range.is_eager {
            true => self.load_eager_payload(rank, range.len).get_offset(self.memory),
            false => self.get_first_cell(rank).locate_payload(range.total) + range.offset,
        };
        self.memory.get_readable_span(start, range.len)
    }

    /// The value that `rank` has signalled in its second cell, if any.
    pub fn poll_signal(&mut self, rank: usize) -> Result<Option<usize>> {
        Ok(self.poll_peer_cell(rank, CellIndex::Second)?.and_then(|cell| cell.load_signal(self.memory)))
    }

    /// The transfer in cell `index` of `sender`, once it is published. Fails unless it has `len` bytes.
    #[inline]
    pub fn poll_transfer(&mut self, sender: usize, index: CellIndex, len: usize) -> Result<Option<Incoming>> {
        let entry = if let CellIndex::Table(entry) = index { entry } else { 0 };
        if index != CellIndex::Second && entry == 0 && self.get_own_cell(index).fits_inline(len) {
            self.prefetch_peer_payload(sender, PayloadRange { total: len, offset: 0, len, is_eager: false });
        }
        let Some(head) = self.poll_peer_cell(sender, index)? else { return Ok(None) };
        match DescriptorTable::receive(self, sender, head, entry)? {
            Some(incoming) if incoming.descriptor.len != len => {
                Err(self.make_length_error(sender, incoming.descriptor.len, len))
            }
            incoming => Ok(incoming),
        }
    }

    /// The error for a block of `sent` bytes from `sender`.
    #[cold]
    pub fn make_length_error(&self, sender: usize, sent: usize, expected: usize) -> Error {
        let (number, rank, call) = (self.number, self.group.rank, self.signature.get_collective_name());
        let message = format!(
            "call #{number} differs: in {call}, rank {sender} sends {sent} bytes where rank {rank} expects {expected}"
        );
        Error::naming(ErrorKind::Mismatch, [sender, rank], message)
    }
}
