//! The life cycle of slots, and the comparison of call histories.

use std::iter::once;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::topology::subtract_modulo;
use crate::transport::layout::{CACHE_LINE_BYTES, control, ring};
use crate::transport::recycled::RecycledBuffer;
use crate::transport::{DescriptorCell, Geometry, GroupInfo, Partners, SharedMemory, Signature, StepContext};
use crate::{Error, ErrorKind, Result};

/// A slot starts with a stamp: the low bits of the call number, the distance to its owner's oldest unfinished
/// call, a mark bit for algorithms, and a hash of all signatures so far. Every call rewrites its slot and
/// ranks are never much more than [`MAX_DRIFT_CALLS`] apart, so 20 bits are unambiguous.
pub(super) const NUMBER_BITS: u32 = 20;
pub(super) const NUMBER_MASK: u64 = (1 << NUMBER_BITS) - 1;
/// Ranks that no path of neighbours connects never wait for each other, so one such call in this many has
/// all ranks as partners.
pub(super) const MAX_DRIFT_CALLS: u64 = 1 << (NUMBER_BITS - 2);
pub(super) const MARK: u64 = 1 << 31;
pub(super) const SIGNATURE: usize = 8;
const FIRST_CELL: usize = 24;

/// The private state of one of this rank's slots.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub stamp: u64,
    pub signature: Signature,
    pub partners: Partners,
    finished: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Peer {
    /// The offset of its ring; 0 until its any-root ring is published.
    pub ring: usize,
    /// It has finished every call before this one, with the same signatures as this rank.
    pub done: u64,
}

/// One rank's end of a sequence of calls.
pub struct Channel {
    pub(super) geometry: Geometry,
    pub(super) oversubscribed: bool,
    pub(super) own_ring: usize,
    pub(super) peers: Box<[Peer]>,
    pub(super) is_connected: bool,
    pub(super) entries: Box<[Entry]>,
    /// By entry, once a call has [`Partners::Listed`].
    pub(super) listed_partners: Vec<Vec<usize>>,
    pub(super) next_number: u64,
    oldest_unfinished: u64,
    /// The slots of all calls before this one are known to be free.
    admitted: u64,
    history: u32,
    /// The recycled buffer last sent to the only peer, which will probably send its next eager payload in it.
    pub(super) predicted_buffer: RecycledBuffer,
}

/// Whether call `a` precedes call `b`, allowing for wraparound.
#[inline]
fn precedes(a: u64, b: u64) -> bool {
    (b.wrapping_sub(a) as i64) > 0
}

impl Channel {
    /// Initializes the ring at `offset` for a first call numbered `first`, before it is published.
    pub fn init_ring(offset: usize, geometry: Geometry, first: u64, store: impl Fn(usize, u64)) {
        store(offset + ring::DONE, first);
        store(offset + ring::POSTED, first);
        // The same stamp in every slot, so that a ring can be initialized for two geometries at once.
        for slot in geometry.iter_slot_offsets() {
            store(offset + slot, first.wrapping_sub(1) & NUMBER_MASK);
        }
    }

    /// For `shmcoll inspect`: the number and signature of the newest call in the ring at `offset`, and whether
    /// its owner has finished all its calls.
    pub fn read_newest_call(
        offset: usize,
        geometry: Geometry,
        load: impl Fn(usize) -> u64,
    ) -> Option<(u64, Signature, bool)> {
        let (posted, done) = (load(offset + ring::POSTED), load(offset + ring::DONE));
        let is_newest = |&slot: &usize| (load(slot) ^ posted.wrapping_sub(1)) & NUMBER_MASK == 0;
        let slot = geometry.iter_slot_offsets().map(|slot| offset + slot).find(is_newest)?;
        let signature = Signature([load(slot + SIGNATURE), load(slot + SIGNATURE + 8)]);
        let used = load(slot) >> 32 != 0 || signature != Signature::default();
        used.then_some((posted.wrapping_sub(1), signature, !precedes(done, posted)))
    }

    /// The channel over the members' main rings, which must all be initialized.
    pub fn new_main(group: &GroupInfo, geometry: Geometry, first: u64) -> Self {
        let locate_ring = |rank: usize| group.members[rank].control_offset + control::RING;
        let entry =
            Entry { stamp: 0, signature: Signature::default(), partners: Partners::Empty, finished: true };
        Self {
            geometry,
            oversubscribed: group.oversubscribed,
            own_ring: locate_ring(group.rank),
            peers: (0..group.size()).map(|rank| Peer { ring: locate_ring(rank), done: first }).collect(),
            is_connected: true,
            entries: vec![entry; geometry.depth].into(),
            listed_partners: Vec::new(),
            next_number: first,
            oldest_unfinished: first,
            admitted: first,
            history: 0,
            predicted_buffer: RecycledBuffer::NONE,
        }
    }

    #[cold]
    fn connect(&mut self, context: &StepContext<impl SharedMemory>) -> Result<bool> {
        for (rank, peer) in self.peers.iter_mut().enumerate().filter(|(_, peer)| peer.ring == 0) {
            let control = context.group.members[rank].control_offset;
            let offset = context.memory.load(control + control::ANY_ROOT_RING, Acquire); // R1
            peer.ring =
                context.validate_and_map(rank, offset, self.geometry.ring_bytes(), CACHE_LINE_BYTES)?;
        }
        self.is_connected = self.peers.iter().all(|peer| peer.ring != 0);
        Ok(self.is_connected)
    }

    /// The most bytes that a slot holds inline.
    #[inline]
    pub fn get_inline_capacity(&self) -> usize {
        self.locate_first_cell(0).get_inline_capacity()
    }

    #[inline(always)]
    pub(super) fn locate_first_cell(&self, slot: usize) -> DescriptorCell {
        DescriptorCell::new(slot + FIRST_CELL, CACHE_LINE_BYTES - FIRST_CELL, self.geometry.overflow_bytes)
    }

    /// The number of slots.
    pub fn depth(&self) -> usize {
        self.geometry.depth
    }

    /// The number of the next call.
    #[inline]
    pub fn get_next_number(&self) -> u64 {
        self.next_number
    }

    /// The number of the oldest call that this rank has not finished.
    #[inline]
    pub fn get_oldest_unfinished(&self) -> u64 {
        self.oldest_unfinished
    }

    #[inline]
    pub(super) fn get_entry_index(&self, number: u64) -> usize {
        number as usize & (self.geometry.depth - 1)
    }

    #[inline(always)]
    pub(super) fn locate_slot(&self, ring: usize, number: u64) -> usize {
        ring + self.geometry.locate_slot(number, self.oversubscribed)
    }

    /// Whether the next call's slot is free: this rank and its partners have finished the slot's previous call.
    #[inline(always)]
    pub fn has_free_slot(&mut self, context: &StepContext<impl SharedMemory>) -> Result<bool> {
        Ok(self.next_number != self.admitted || self.reclaim_slots(&context.renew())?)
    }

    /// Reclaims the next call's slot, and those of all calls that every member is known to have finished.
    #[inline(never)]
    fn reclaim_slots(&mut self, context: &StepContext<impl SharedMemory>) -> Result<bool> {
        let depth = self.geometry.depth as u64;
        let oldest = self.next_number.wrapping_sub(depth);
        if !(self.is_connected || self.connect(context)?) || !self.is_complete(context, oldest)? {
            return Ok(false);
        }
        let past = |done: u64| Some(done.wrapping_sub(oldest)).filter(|&calls| (2..=depth).contains(&calls));
        let own_count = self.oldest_unfinished.wrapping_sub(oldest);
        let mut counts = context.group.iter_peers().map(|rank| past(self.peers[rank].done));
        let free = counts.try_fold(own_count, |min_count, count| Some(min_count.min(count?)));
        self.admitted = self.next_number.wrapping_add(free.unwrap_or(1));
        Ok(true)
    }

    /// Whether a later call has reused the slot of call `number`, which is then complete.
    #[inline]
    pub fn has_reused(&self, number: u64) -> bool {
        self.next_number.wrapping_sub(number) > self.geometry.depth as u64
    }

    /// Whether this rank and its partners have finished call `number`, which still has its slot.
    #[inline(always)]
    pub fn is_complete(&mut self, context: &StepContext<impl SharedMemory>, number: u64) -> Result<bool> {
        Ok(precedes(number, self.oldest_unfinished) && self.have_partners_finished(context, number)?)
    }

    /// Whether the partners of every call so far have finished it, with matching signatures.
    pub fn are_all_calls_complete(&mut self, context: &StepContext<impl SharedMemory>) -> Result<bool> {
        for age in 1..=self.geometry.depth as u64 {
            if !self.have_partners_finished(context, self.next_number.wrapping_sub(age))? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    #[inline(always)]
    fn have_partners_finished(
        &mut self,
        context: &StepContext<impl SharedMemory>,
        number: u64,
    ) -> Result<bool> {
        let partners = self.entries[self.get_entry_index(number)].partners;
        let is_past = |rank: usize| precedes(number, self.peers[rank].done);
        if partners != Partners::Listed && context.group.test_all_partners(partners, is_past) {
            return Ok(true);
        }
        self.poll_partners(context, partners, number)
    }

    /// Loads the partners' `DONE` counters. Stamps carry the same progress, so only one-way traffic needs this.
    #[inline(never)]
    fn poll_partners(
        &mut self,
        context: &StepContext<impl SharedMemory>,
        partners: Partners,
        number: u64,
    ) -> Result<bool> {
        let mut comparison = Ok(());
        let (lists, index) = (std::mem::take(&mut self.listed_partners), self.get_entry_index(number));
        let is_past = |rank: usize| {
            if precedes(number, self.peers[rank].done) {
                return true;
            }
            let done = context.memory.load(self.peers[rank].ring + ring::DONE, Acquire); // R3
            if precedes(number, done) {
                comparison = self.compare_histories(context, rank, done);
                self.peers[rank].done =
                    if precedes(done, self.next_number) { done } else { self.next_number };
            }
            precedes(number, done) && comparison.is_ok()
        };
        let past = match partners {
            Partners::Listed => lists[index].iter().copied().all(is_past),
            _ => context.group.test_all_partners(partners, is_past),
        };
        self.listed_partners = lists;
        comparison.map(|()| past)
    }

    /// Compares the newest call before `end` that both this rank and `rank` have posted.
    fn compare_histories(
        &self,
        context: &StepContext<impl SharedMemory>,
        rank: usize,
        end: u64,
    ) -> Result<()> {
        let number = if precedes(end, self.next_number) { end } else { self.next_number }.wrapping_sub(1);
        let local_entry = self.entries[self.get_entry_index(number)];
        let peer_value = context.memory.load(self.locate_slot(self.peers[rank].ring, number), Relaxed);
        let comparable = local_entry.partners != Partners::Empty
            && [local_entry.stamp, peer_value].map(|stamp| stamp & NUMBER_MASK) == [number & NUMBER_MASK; 2];
        let differs = comparable && (local_entry.stamp ^ peer_value) >> 32 != 0;
        if differs { Err(self.make_mismatch_error(context, rank)) } else { Ok(()) }
    }

    /// Compares call histories with every member, to detect a mismatch in calls that read no peer's slot.
    pub fn check_call_histories(&self, context: &StepContext<impl SharedMemory>) -> Result<()> {
        for rank in context.group.iter_peers().filter(|&rank| self.peers[rank].ring != 0) {
            let posted = context.memory.load(self.peers[rank].ring + ring::POSTED, Relaxed);
            self.compare_histories(context, rank, posted)?;
        }
        Ok(())
    }

    /// Whether `counter` in the ring of `rank`, such as [`ring::POSTED`], has passed call `number`.
    pub fn is_past(&self, memory: &impl SharedMemory, rank: usize, counter: usize, number: u64) -> bool {
        let ring = self.peers[rank].ring;
        ring != 0 && precedes(number, memory.load(ring + counter, Relaxed))
    }

    /// Reports the oldest call still in the rings whose signature differs between a member and this rank.
    #[cold]
    pub(super) fn make_mismatch_error(
        &self,
        context: &StepContext<impl SharedMemory>,
        suspect_rank: usize,
    ) -> Error {
        let StepContext { memory, group, .. } = *context;
        for number in (1..=self.geometry.depth as u64).rev().map(|age| self.next_number.wrapping_sub(age)) {
            let Entry { signature, partners, .. } = self.entries[self.get_entry_index(number)];
            for rank in once(suspect_rank).chain(group.iter_peers()).filter(|_| partners != Partners::Empty) {
                let slot = self.locate_slot(self.peers[rank].ring, number);
                let is_posted = || memory.load(slot, Acquire) & NUMBER_MASK == number & NUMBER_MASK;
                let peer_signature = is_posted().then(|| load_signature(memory, slot));
                // What the hash omits may differ between ranks that are not partners.
                let is_partner = || !group.test_all_partners(partners, |partner| partner != rank);
                let differs = |other: Signature| {
                    !other.matches(signature)
                        && (other.extend_hash(0) != signature.extend_hash(0) || is_partner())
                };
                if let Some(other) = peer_signature.filter(|&other| differs(other) && is_posted()) {
                    let mut calls = [(group.rank, signature), (rank, other)];
                    calls.sort_by_key(|call| call.0);
                    let [(a, first), (b, second)] = calls;
                    let message =
                        format!("call #{number} differs: rank {a} called {first}, rank {b} called {second}");
                    return Error::naming(ErrorKind::Mismatch, [a, b], message);
                }
            }
        }
        let (rank, end) = (group.rank, self.next_number);
        let message = format!("ranks {rank} and {suspect_rank} made different calls before #{end}");
        Error::naming(ErrorKind::Mismatch, [rank, suspect_rank], message)
    }

    #[inline(always)]
    pub(super) fn enter(&mut self, signature: Signature) -> Entry {
        let (number, history) = (self.next_number, signature.extend_hash(self.history));
        debug_assert!(number != self.admitted, "call #{number} was entered without a free slot");
        let unfinished = number.wrapping_sub(self.oldest_unfinished);
        let stamp = number & NUMBER_MASK | unfinished << NUMBER_BITS | u64::from(history) << 32;
        let entry = Entry { stamp, signature, partners: Partners::All, finished: false };
        (self.next_number, self.history) = (number.wrapping_add(1), history);
        self.entries[self.get_entry_index(number)] = entry;
        entry
    }

    /// The partners of call `number`.
    #[inline]
    pub fn get_partners(&self, number: u64) -> Partners {
        self.entries[self.get_entry_index(number)].partners
    }

    /// Whether the roots of calls `number - 1` and `number` were `rank - 2` and `rank - 1`. If the root
    /// rotates, as in a matrix factorisation, `rank` is the next.
    #[inline(never)]
    pub fn is_next_root(&self, number: u64, rank: usize) -> bool {
        let root = |steps: usize| Partners::One(subtract_modulo(rank, steps, self.peers.len()) as u16);
        self.peers.len() > 2
            && self.get_partners(number) == root(1)
            && self.get_partners(number.wrapping_sub(1)) == root(2)
    }

    /// Publishes that this rank reads nothing more for call `number`. Returns the ranks to wake.
    #[inline]
    pub fn finish(&mut self, memory: &impl SharedMemory, number: u64) -> Partners {
        self.entries[self.get_entry_index(number)].finished = true;
        let (before, mut done) = (self.oldest_unfinished, self.oldest_unfinished);
        while done != self.next_number && self.entries[self.get_entry_index(done)].finished {
            done = done.wrapping_add(1);
        }
        self.finish_before(memory, done);
        if done.wrapping_sub(before) > 1 { Partners::All } else { self.get_partners(number) }
    }

    /// Publishes that this rank reads nothing more for any call before `number`.
    #[inline(always)]
    pub fn finish_before(&mut self, memory: &impl SharedMemory, number: u64) {
        self.oldest_unfinished = number;
        memory.store(self.own_ring + ring::DONE, number, Release); // R3
    }
}

#[inline]
pub(super) fn load_signature(memory: &impl SharedMemory, slot: usize) -> Signature {
    Signature([memory.load(slot + SIGNATURE, Relaxed), memory.load(slot + SIGNATURE + 8, Relaxed)])
}
