//! A staged transfer with one reader is cut into pieces of a recycled buffer's length, and any piece may travel in
//! such a buffer. The descriptor names that of the first piece, and the staging buffer's header the later ones.

use std::sync::atomic::Ordering::Relaxed;

use super::buffer::{OwnedBuffer, RecycledBuffer};
use crate::Result;
use crate::transport::{Memory, ReaderLocality, StagingBuffer, StepContext};

const IDS_PER_WORD: usize = (u64::BITS / RecycledBuffer::ID_BITS) as usize;
/// The number of consecutive pieces whose ids fit in the header.
const ID_COUNT: usize = StagingBuffer::SPARE_WORD_COUNT * IDS_PER_WORD;

/// The buffer of the piece that one end of a transfer has reached.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pieces(OwnedBuffer);

/// The word offset and bit shift of the id of `piece`.
fn locate_id(header: StagingBuffer, piece: usize) -> (usize, usize) {
    let entry = piece % ID_COUNT;
    (header.locate_spare_word(entry / IDS_PER_WORD), entry % IDS_PER_WORD * RecycledBuffer::ID_BITS as usize)
}

impl Pieces {
    /// Whether a transfer of whole elements through a ring of `ring_bytes` can use pieces. A reader may be a whole
    /// ring behind, and the header must still hold the id of its piece.
    pub fn fit<M: Memory>(memory: &M, ring_bytes: usize, element_bytes: usize) -> bool {
        let piece_len = memory.get_recycled_buffer_bytes();
        ring_bytes <= (ID_COUNT - 2) * piece_len && piece_len.is_multiple_of(element_bytes)
    }

    pub fn starting_with(id: RecycledBuffer) -> Self {
        Self(OwnedBuffer { id, cached_bytes: 0 })
    }

    pub fn get_current(self) -> RecycledBuffer {
        self.0.id
    }

    /// For the sender of `total` bytes, which is about to write `len` at `position`: their offset if the piece has a
    /// buffer, how many fit in the piece, and the locality to write with.
    pub fn prepare_write(
        &mut self,
        memory: &impl Memory,
        header: StagingBuffer,
        [position, len, total]: [usize; 3],
        locality: ReaderLocality,
    ) -> (Option<usize>, usize, ReaderLocality) {
        let piece_len = memory.get_recycled_buffer_bytes();
        let inner_offset = position % piece_len;
        if inner_offset == 0 {
            self.0 = memory.lock_pool().recycled_buffers.take(piece_len.min(total - position));
        }
        if inner_offset == 0 && position > 0 {
            // The store of the ready byte count orders this one.
            let (word, shift) = locate_id(header, position / piece_len);
            let others = memory.load(word, Relaxed) & !(((1 << RecycledBuffer::ID_BITS) - 1) << shift);
            memory.store(word, others | u64::from(self.0.id.0) << shift, Relaxed);
        }
        let len = len.min(piece_len - inner_offset);
        let offset = self.0.id.get_offset(piece_len).map(|start| start + inner_offset);
        (offset, len, self.0.select_locality(inner_offset + len, locality))
    }

    /// For the reader, once the byte at `position` is ready: returns the bytes left in its piece.
    pub fn prepare_read(&mut self, memory: &impl Memory, header: StagingBuffer, position: usize) -> usize {
        let piece_len = memory.get_recycled_buffer_bytes();
        if position > 0 && position.is_multiple_of(piece_len) {
            let (word, shift) = locate_id(header, position / piece_len);
            self.0.id = RecycledBuffer::from_id(memory.load(word, Relaxed) >> shift);
        }
        piece_len - position % piece_len
    }

    /// The validated offset of the byte at `position`, if its piece has a buffer.
    #[inline]
    pub fn locate(
        self,
        context: &StepContext<impl Memory>,
        sender: usize,
        position: usize,
    ) -> Result<Option<usize>> {
        let piece_len = context.memory.get_recycled_buffer_bytes();
        let Some(start) = self.0.id.get_offset(piece_len) else { return Ok(None) };
        Ok(Some(context.validate_and_map(sender, start as u64, piece_len, 1)? + position % piece_len))
    }

    /// Keeps the piece's buffer if the reader, now at `position` of `total`, has read all of it.
    #[inline]
    pub fn finish_read(&mut self, memory: &impl Memory, position: usize, total: usize) {
        let piece_len = memory.get_recycled_buffer_bytes();
        if self.0.id != RecycledBuffer::NONE && (position == total || position.is_multiple_of(piece_len)) {
            let id = std::mem::take(&mut self.0.id);
            memory.lock_pool().recycled_buffers.keep(id, (position - 1) % piece_len + 1);
        }
    }
}
