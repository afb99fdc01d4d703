//! The header of a staging buffer: the sender's progress and the readers' acks.
//!
//! The header alone determines when the buffer is free, so a send can complete before its readers do.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::SharedMemory;

/// The bounds of one claim in a cooperative copy. Each claim costs a cache-line transfer, and the other side
/// waits for the last one.
const MIN_CLAIM_BYTES: usize = 32 << 10;
const MAX_CLAIM_BYTES: usize = 256 << 10;

// The cache line that the owner writes.
const READY: usize = 0;
/// 0 while the owner uses the buffer; then one more than the number of acks to wait for.
const RELEASED: usize = 8;
const PUSHED: usize = 16;
/// The cell in which the owner republishes the payload for the readers that sent a nack.
pub(super) const REDIRECT: usize = 32;
// The cache line that the readers write.
const ACKS: usize = 64;
const NACKS: usize = 72;
const PART_ACKS: usize = 80;
const WINDOW: usize = 112;
const CLAIMED: usize = 120;
/// A payload that readers borrow in place needs no claims, so the owner may store its reader count there.
const READER_COUNT: usize = CLAIMED;
/// Such a payload never wraps either, so this part's ack counter counts the readers that have finished.
const FINISHED_PART: usize = 1;

/// A staging buffer, identified by the offset of its header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StagingBuffer(usize);

impl StagingBuffer {
    /// Bytes before the payload.
    pub const HEADER: usize = 128;
    /// A staging ring that is shorter than its message is refilled in this many parts.
    pub(super) const PART_COUNT: usize = 4;
    /// A staged transfer uses no word from `PUSHED` to the end of the owner's cache line.
    pub(super) const SPARE_WORD_COUNT: usize = (ACKS - PUSHED) / 8;
    /// Readers never discard the pages of a shorter payload.
    pub(super) const MIN_DISCARD_BYTES: usize = 256 << 10;
    pub(super) const NONE: Self = Self(0);

    /// The buffer whose header is at `offset`.
    #[inline(always)]
    pub fn new(offset: usize) -> Self {
        Self(offset)
    }

    /// The offset of the header.
    #[inline(always)]
    pub fn get_offset(self) -> usize {
        self.0
    }

    /// The offset of the payload, which follows the header.
    #[inline(always)]
    pub fn get_payload_offset(self) -> usize {
        self.0 + Self::HEADER
    }

    /// Prefetches the header for [`Self::reset`].
    pub(super) fn prefetch_header(self, memory: &impl SharedMemory) {
        memory.prefetch_write(self.0 + READY);
        self.prefetch_ack_line(memory);
    }

    /// Zeroes the header. The store that publishes the buffer orders these stores.
    pub(super) fn reset(self, memory: &impl SharedMemory) {
        (READY..Self::HEADER).step_by(8).for_each(|word| memory.store(self.0 + word, 0, Relaxed));
    }

    #[inline(always)]
    pub(super) fn store_ready_bytes(self, memory: &impl SharedMemory, bytes: usize) {
        memory.store(self.0 + READY, bytes as u64, Release); // R5
    }

    #[inline(always)]
    pub(super) fn load_ready_bytes(self, memory: &impl SharedMemory) -> usize {
        memory.load(self.0 + READY, Acquire) as usize // R5
    }

    pub(super) fn locate_spare_word(self, index: usize) -> usize {
        self.0 + PUSHED + 8 * index
    }

    /// Ends the owner's use of the buffer, which is free after `ack_count` acks.
    #[inline(always)]
    pub fn release(self, memory: &impl SharedMemory, ack_count: usize) {
        memory.store(self.0 + RELEASED, ack_count as u64 + 1, Release); // R7
    }

    /// Prefetches the cache line for [`Self::send_ack`] while the payload is read.
    #[inline(always)]
    pub(super) fn prefetch_ack_line(self, memory: &impl SharedMemory) {
        memory.prefetch_write(self.0 + ACKS);
    }

    /// Tells the owner that this reader will not access the buffer, or the payload that it tracks, again.
    #[inline(always)]
    pub fn send_ack(self, memory: &impl SharedMemory) {
        memory.fetch_add(self.0 + ACKS, 1, Release); // R6
    }

    /// Makes the last of `reader_count` readers discard the pages, since the owner may not free them soon.
    pub(super) fn set_reader_count(self, memory: &impl SharedMemory, reader_count: usize) {
        memory.store(self.0 + READER_COUNT, reader_count as u64, Relaxed);
    }

    /// Records that this reader is done with the whole payload, `len` bytes at `offset`. Its ack follows.
    #[inline]
    pub fn finish_reading(self, memory: &impl SharedMemory, offset: usize, len: usize) {
        if len >= Self::MIN_DISCARD_BYTES
            && let reader_count @ 1.. = memory.load(self.0 + READER_COUNT, Relaxed) as usize
        {
            self.send_part_ack(memory, FINISHED_PART);
            if self.load_part_ack_count(memory, FINISHED_PART) == reader_count {
                memory.discard_pages(offset, len);
            }
        }
    }

    #[inline(always)]
    pub(super) fn load_ack_count(self, memory: &impl SharedMemory) -> usize {
        memory.load(self.0 + ACKS, Acquire) as usize // R6
    }

    pub(super) fn is_free(self, memory: &impl SharedMemory) -> bool {
        memory.load(self.0 + RELEASED, Acquire) as usize == self.load_ack_count(memory).wrapping_add(1) // R7
    }

    /// Acks one `part` of the ring. In a buffer that never wraps, part 0 means "matched", or "the reader's
    /// chunks are copied".
    pub(super) fn send_part_ack(self, memory: &impl SharedMemory, part: usize) {
        memory.fetch_add(self.0 + PART_ACKS + 8 * part, 1, Release); // R6
    }

    pub(super) fn load_part_ack_count(self, memory: &impl SharedMemory, part: usize) -> usize {
        memory.load(self.0 + PART_ACKS + 8 * part, Acquire) as usize // R6
    }

    /// Tells the owner that this reader cannot access the payload and waits for it to be staged.
    pub(super) fn send_nack(self, memory: &impl SharedMemory) {
        memory.fetch_add(self.0 + NACKS, 1, Relaxed);
    }

    pub(super) fn load_nack_count(self, memory: &impl SharedMemory) -> usize {
        memory.load(self.0 + NACKS, Relaxed) as usize
    }

    /// Lets the owner write to the single reader's shared buffer at `offset`.
    pub(super) fn open_window(self, memory: &impl SharedMemory, offset: usize) {
        memory.store(self.0 + WINDOW, offset as u64, Release); // R8
    }

    pub(super) fn load_window(self, memory: &impl SharedMemory) -> Option<u64> {
        Some(memory.load(self.0 + WINDOW, Acquire)).filter(|&offset| offset != 0) // R8
    }

    /// Claims a chunk of a cooperative copy of `len` bytes: the reader's from the start, the owner's from the
    /// end. `claimed` is the total as last seen. Returns the chunk's length.
    pub(super) fn claim_chunk(self, memory: &impl SharedMemory, len: usize, claimed: &mut usize) -> usize {
        // Large claims first, as each costs a cache-line transfer; small ones last, so both sides end together.
        let requested = ((len - *claimed) / 8 * 3)
            .clamp(len.div_ceil(2).min(MIN_CLAIM_BYTES), MAX_CLAIM_BYTES)
            .next_multiple_of(8);
        let previous = len.min(memory.fetch_add(self.0 + CLAIMED, requested as u64, Relaxed) as usize);
        *claimed = len.min(previous + requested);
        *claimed - previous
    }

    pub(super) fn store_pushed_bytes(self, memory: &impl SharedMemory, bytes: usize) {
        memory.store(self.0 + PUSHED, bytes as u64, Release); // R8
    }

    pub(super) fn load_pushed_bytes(self, memory: &impl SharedMemory) -> usize {
        memory.load(self.0 + PUSHED, Acquire) as usize // R8
    }
}
