//! The inline algorithm's payload in a group of two ranks. It may be longer than a slot.
//!
//! It is in a recycled buffer if the sender has one, else in the slot if it fits, else in a staging buffer. The
//! metadata of the slot's first descriptor cell says which.

use super::Pieces;
use super::buffer::{OwnedBuffer, RecycledBuffer};
use crate::Result;
use crate::buffer::Span;
use crate::transport::{
    DescriptorCell, Memory, ReaderLocality, StagingBuffer, StepContext, make_corruption_error,
};

#[derive(Clone, Copy)]
pub struct EagerPayload {
    cell: DescriptorCell,
    len: usize,
    pub recycled_buffer: RecycledBuffer,
    staging_buffer: StagingBuffer,
}

impl EagerPayload {
    /// Writes `bytes` and the metadata of `cell`. Posting the call orders both.
    #[inline(never)]
    pub fn send(context: &StepContext<impl Memory>, cell: DescriptorCell, bytes: Span) -> Result<()> {
        let (memory, len) = (context.memory, bytes.len());
        let fits = len <= memory.get_recycled_buffer_bytes();
        let owned = if fits { memory.lock_pool().recycled_buffers.take(len) } else { OwnedBuffer::default() };
        let mut payload = Self::predict(cell, len, owned.id);
        if payload.needs_staging_buffer() {
            payload.staging_buffer = memory.lock_pool().allocate(context, len)?;
            payload.staging_buffer.release(memory, 1);
        }
        let destination = memory.get_writable_span(payload.get_offset(memory), len);
        let locality = owned.select_locality(len, ReaderLocality::Anywhere);
        memory.copy_for_reader(locality, destination, bytes, None);
        cell.clear_with_metadata(memory, [owned.id.0 as usize, payload.staging_buffer.get_offset()]);
        Ok(())
    }

    /// The predicted location of a payload of `len` bytes, for prefetching.
    #[inline(always)]
    pub fn predict(cell: DescriptorCell, len: usize, recycled_buffer: RecycledBuffer) -> Self {
        Self { cell, len, recycled_buffer, staging_buffer: StagingBuffer::NONE }
    }

    /// The payload of `len` bytes that `cell` describes. Its call must be posted.
    #[inline(always)]
    pub fn load(memory: &impl Memory, cell: DescriptorCell, len: usize) -> Self {
        let [id, offset] = cell.load_metadata(memory);
        let staging_buffer = StagingBuffer::new(offset as usize);
        Self { cell, len, recycled_buffer: RecycledBuffer::from_id(id), staging_buffer }
    }

    #[inline(always)]
    pub fn needs_staging_buffer(self) -> bool {
        self.recycled_buffer == RecycledBuffer::NONE && !self.cell.fits_inline(self.len)
    }

    /// Fails if `sender` published a location outside the segment.
    #[inline(always)]
    pub fn validate(self, context: &StepContext<impl Memory>, sender: usize) -> Result<()> {
        match self.staging_buffer.get_offset() as u64 {
            _ if !self.needs_staging_buffer() => {
                Pieces::starting_with(self.recycled_buffer).locate(context, sender, 0).map(drop)
            }
            0 => Err(make_corruption_error(sender)),
            offset => context.validate_and_map(sender, offset, StagingBuffer::HEADER + self.len, 8).map(drop),
        }
    }

    /// The offset of the payload.
    #[inline(always)]
    pub fn get_offset(self, memory: &impl Memory) -> usize {
        match self.recycled_buffer.get_offset(memory.get_recycled_buffer_bytes()) {
            Some(offset) => offset,
            None if self.needs_staging_buffer() => self.staging_buffer.get_payload_offset(),
            None => self.cell.locate_payload(self.len),
        }
    }

    /// Acks the staging buffer or keeps the recycled buffer, after the whole payload has been read.
    #[inline(always)]
    pub fn release(self, memory: &impl Memory) {
        if self.needs_staging_buffer() {
            self.staging_buffer.send_ack(memory);
        }
        Pieces::starting_with(self.recycled_buffer).finish_read(memory, self.len, self.len);
    }
}
