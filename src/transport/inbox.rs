//! A rank's inbox: one ring of message envelopes for all senders and groups, so that memory does not grow with
//! the square of the rank count.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::layout::{CACHE_LINE_BYTES, for_each_cache_line, rank};
use super::{DescriptorCell, SharedMemory};
use crate::buffer::MAX_PREFETCH_BYTES;

/// The next sequence number for a sender to reserve.
const TAIL: usize = 0;
/// The next sequence number that the owner reads.
const HEAD: usize = 128;
/// The inbox and sequence number that the owner last tried to reserve, as a sender.
const CLAIM: usize = 384;
const CELLS: usize = 512;

/// The generation bits of a cell's flag, which count its uses from 1. The element type code shares the word, so
/// that 32 inline bytes fit in the flag's cache line. A stale flag is one generation old, plus one for each
/// consecutive sender that died while filling this cell.
const GENERATION_SHIFT: u32 = 56;
const GENERATION_MASK: u64 = 0x7f << GENERATION_SHIFT;

/// An inbox cell holds the flag, the group id, the label, and at this offset a descriptor cell.
const DESCRIPTOR_OFFSET: usize = 24;
/// An inbox has at least this many cells, which then hold 4 KiB inline.
const MIN_DEPTH: usize = 128;
const MAX_CELL_BYTES: usize = CACHE_LINE_BYTES + 4096;
const _: () = assert!(rank::INBOX + CELLS + MIN_DEPTH * MAX_CELL_BYTES <= rank::ACTIVITIES);

/// The number of cells in a job of `rank_count` ranks: enough for all to send to one without waiting.
pub fn select_depth(rank_count: usize) -> usize {
    rank_count.next_power_of_two().max(MIN_DEPTH)
}

/// The offsets of the words that affect only speed and memory use.
#[derive(Clone, Copy)]
pub enum Advice {
    /// 1 while the owner's unmatched bytes are at their limit. Senders then defer their payloads until they are matched.
    Saturated = 256,
    /// The staged bytes of multicasts that the owner has yet to match. Senders count them, since it may not be polling.
    MulticastBytes = 320,
    /// The staging buffer of the owner's send that a receiver matched last, which the owner polls first.
    MatchHint = 448,
}

/// A handle to the inbox of one world rank.
#[derive(Clone, Copy)]
pub struct Inbox {
    offset: usize,
    world_rank: usize,
    depth: u64,
    /// The longest inline payload of an envelope.
    pub inline_bytes: usize,
}

/// A cell that a sender has reserved or that the owner is reading.
#[derive(Clone, Copy)]
pub struct Cell {
    offset: usize,
    inline_bytes: usize,
    sequence: u64,
    /// The flag's bits under [`GENERATION_MASK`] once the cell is published.
    generation: u64,
}

impl Inbox {
    /// `depth` is a power of two, the same on every rank.
    #[inline(always)]
    pub fn for_rank(memory: &impl SharedMemory, world_rank: usize, depth: usize) -> Self {
        let line_count = (MIN_DEPTH * MAX_CELL_BYTES / CACHE_LINE_BYTES) >> depth.trailing_zeros();
        let inline_bytes = (line_count * CACHE_LINE_BYTES).min(MAX_CELL_BYTES) - CACHE_LINE_BYTES;
        let offset = memory.get_rank_area(world_rank) + rank::INBOX;
        Self { offset, world_rank, depth: depth as u64, inline_bytes }
    }

    #[inline(always)]
    fn locate_cell(self, sequence: u64) -> Cell {
        let (index, lap) = (sequence & (self.depth - 1), sequence >> self.depth.trailing_zeros());
        let offset = self.offset + CELLS + index as usize * (CACHE_LINE_BYTES + self.inline_bytes);
        let generation = (lap + 1) << GENERATION_SHIFT & GENERATION_MASK;
        Cell { offset, inline_bytes: self.inline_bytes, sequence, generation }
    }

    fn encode_claim(self, sequence: u64) -> u64 {
        sequence << 11 | (self.world_rank as u64 + 1)
    }

    /// Reserves a cell for the owner of `sender`, unless the inbox is full. `head` is the sender's cached copy
    /// of this inbox's head. A rank must publish one cell before it reserves another.
    #[inline(always)]
    pub fn reserve_cell(self, memory: &impl SharedMemory, sender: Inbox, head: &mut u64) -> Option<Cell> {
        loop {
            let sequence = memory.load(self.offset + TAIL, Relaxed);
            if sequence >= *head + self.depth {
                *head = memory.load(self.offset + HEAD, Acquire); // R15
                if sequence >= *head + self.depth {
                    memory.store(sender.offset + CLAIM, 0, Release); // R16
                    return None;
                }
            }
            memory.store(sender.offset + CLAIM, self.encode_claim(sequence), Release); // R16
            let is_reserved = memory.compare_exchange(self.offset + TAIL, sequence, sequence + 1, Release); // R16
            if is_reserved {
                return Some(self.locate_cell(sequence));
            }
        }
    }

    /// The next sequence number that the owner reads.
    #[inline(always)]
    pub fn load_head(self, memory: &impl SharedMemory) -> u64 {
        memory.load(self.offset + HEAD, Relaxed)
    }

    /// The number of cells reserved from `head` on.
    pub fn count_reserved_cells(self, memory: &impl SharedMemory, head: u64) -> u64 {
        memory.load(self.offset + TAIL, Acquire).saturating_sub(head) // R16
    }

    /// Whether a sender may have found the inbox full while its head was at `head`.
    pub fn was_full(self, memory: &impl SharedMemory, head: u64) -> bool {
        self.count_reserved_cells(memory, head) >= self.depth
    }

    /// The cell of `sequence`, once its sender has published it.
    #[inline(always)]
    pub fn peek(self, memory: &impl SharedMemory, sequence: u64) -> Option<Cell> {
        Some(self.locate_cell(sequence))
            .filter(|cell| memory.load(cell.offset, Acquire) & GENERATION_MASK == cell.generation) // R14
    }

    /// As [`Self::peek`], prefetching `len` inline bytes together with the flag.
    #[inline(always)]
    pub fn peek_with_prefetch(self, memory: &impl SharedMemory, sequence: u64, len: usize) -> Option<Cell> {
        if len <= self.inline_bytes && memory.should_prefetch_with_flag(len, len) {
            self.locate_cell(sequence).for_each_line(1, len, |line| memory.prefetch_read(line));
        }
        self.peek(memory, sequence)
    }

    /// Prefetches the cell after `cell` for writing a message of `len` bytes.
    #[inline(always)]
    pub fn prefetch_next_cell(self, memory: &impl SharedMemory, cell: Cell, len: usize) {
        let len = if len <= MAX_PREFETCH_BYTES.min(self.inline_bytes) { len } else { 0 };
        self.locate_cell(cell.sequence + 1).for_each_line(0, len, |line| memory.prefetch_write(line));
    }

    /// Returns the cell of `sequence` to the senders.
    #[inline(always)]
    pub fn release_cell(self, memory: &impl SharedMemory, sequence: u64) {
        memory.store(self.offset + HEAD, sequence + 1, Release); // R15
    }

    /// Whether the owner of `sender` may be filling the cell of `sequence`.
    pub fn is_claimed_by(self, memory: &impl SharedMemory, sequence: u64, sender: Inbox) -> bool {
        memory.load(sender.offset + CLAIM, Acquire) == self.encode_claim(sequence) // R16
    }

    /// Loads an advisory word.
    #[inline(always)]
    pub fn load(self, memory: &impl SharedMemory, word: Advice) -> usize {
        memory.load(self.offset + word as usize, Relaxed) as usize
    }

    /// Stores an advisory word.
    pub fn store(self, memory: &impl SharedMemory, word: Advice, value: usize) {
        memory.store(self.offset + word as usize, value as u64, Relaxed);
    }

    /// Adds `delta` to an advisory word.
    pub fn add(self, memory: &impl SharedMemory, word: Advice, delta: isize) {
        memory.fetch_add(self.offset + word as usize, delta as u64, Relaxed);
    }
}

impl Cell {
    /// Visits the cache lines of a message with `len` inline bytes, from `first_line` on.
    #[inline(always)]
    fn for_each_line(self, first_line: usize, len: usize, visit: impl Fn(usize)) {
        let bytes =
            self.offset + first_line * CACHE_LINE_BYTES..self.get_descriptor_cell().locate_payload(len) + len;
        if !bytes.is_empty() {
            for_each_cache_line(bytes, visit);
        }
    }

    /// The descriptor cell, which the sender publishes before the inbox cell.
    #[inline(always)]
    pub fn get_descriptor_cell(self) -> DescriptorCell {
        let offset = self.offset + DESCRIPTOR_OFFSET;
        DescriptorCell::new(offset, CACHE_LINE_BYTES - DESCRIPTOR_OFFSET, self.inline_bytes)
    }

    /// Publishes the cell to the inbox's owner.
    #[inline(always)]
    pub fn publish(self, memory: &impl SharedMemory, group: u64, label: u64, element_code: u64) {
        memory.store(self.offset + 8, group, Relaxed);
        memory.store(self.offset + 16, label, Relaxed);
        memory.store(self.offset, self.generation | element_code, Release); // R14
    }

    /// The group id, label and element type code given to [`Self::publish`].
    #[inline(always)]
    pub fn load_header(self, memory: &impl SharedMemory) -> (u64, u64, u64) {
        let [flag, group, label] = [0, 8, 16].map(|word| memory.load(self.offset + word, Relaxed));
        (group, label, flag & !GENERATION_MASK)
    }
}
