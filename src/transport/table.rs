//! A table of descriptor cells, for a call in which a rank sends several payloads.

use super::descriptor::Kind;
use super::layout::CACHE_LINE_BYTES;
use super::{
    DescriptorCell, Incoming, Memory, StagingBuffer, StepContext, TransferDescriptor, make_corruption_error,
};
use crate::Result;

/// A cell of a table. A payload that does not fit in the flag's cache line starts on the next.
#[inline(always)]
fn make_entry_cell(offset: usize, stride: usize) -> DescriptorCell {
    DescriptorCell::new(offset, stride.min(CACHE_LINE_BYTES), stride.saturating_sub(CACHE_LINE_BYTES))
}

/// The cells that a slot's descriptor cell, `head`, points to. A table of one entry is `head` itself.
#[derive(Clone, Copy)]
pub struct DescriptorTable {
    head: DescriptorCell,
    /// Its length is the stride of the cells. `None` for a table of one entry.
    descriptor: Option<TransferDescriptor>,
}

impl DescriptorTable {
    /// A table with `inline` bytes of capacity per cell. Publish or clear the cells before [`Self::publish`].
    #[inline(always)]
    pub fn new(
        context: &StepContext<impl Memory>,
        head: DescriptorCell,
        entry_count: usize,
        inline: usize,
    ) -> Result<Self> {
        if entry_count <= 1 {
            return Ok(Self { head, descriptor: None });
        }
        let stride = match 8 + inline {
            short @ ..=CACHE_LINE_BYTES => short.next_multiple_of(DescriptorCell::BYTES),
            _ => CACHE_LINE_BYTES + inline.next_multiple_of(CACHE_LINE_BYTES),
        };
        let len = entry_count * stride;
        let (mut staging_buffer, mut offset) = (StagingBuffer::NONE, head.locate_payload(len));
        if !head.fits_inline(len) {
            staging_buffer = context.memory.lock_pool().allocate(context, len)?;
            offset = staging_buffer.get_payload_offset();
            (0..entry_count).for_each(|index| context.memory.prefetch_write(offset + index * stride));
        }
        let descriptor = Some(TransferDescriptor::new(Kind::Table, stride, staging_buffer, offset));
        Ok(Self { head, descriptor })
    }

    /// The cell at `index`.
    #[inline(always)]
    pub fn get_cell(&self, index: usize) -> DescriptorCell {
        self.descriptor
            .map_or(self.head, |table| make_entry_cell(table.location + index * table.len, table.len))
    }

    /// Publishes the table in `head`.
    #[inline(always)]
    pub fn publish(&self, context: &mut StepContext<impl Memory>) {
        self.descriptor.inspect(|table| self.head.publish(context, table));
    }

    /// Ends the owner's writes to the table, which is free after `read_count` acks.
    #[inline(always)]
    pub fn release(&self, memory: &impl Memory, read_count: usize) {
        if let Some(table) = self.descriptor.filter(|table| table.staging_buffer != StagingBuffer::NONE) {
            table.staging_buffer.release(memory, read_count);
        }
    }

    /// The transfer in cell `index` of the table that `sender` published in `head`, once that cell is published.
    #[inline(always)]
    pub fn receive(
        context: &StepContext<impl Memory>,
        sender: usize,
        head: DescriptorCell,
        index: usize,
    ) -> Result<Option<Incoming>> {
        let Some(table) = head.read(context, sender)? else { return Ok(None) };
        let TransferDescriptor { kind, len: stride, location, staging_buffer: parent_buffer, .. } = table;
        if kind != Kind::Table && index == 0 {
            return Ok(Some(Incoming::new(sender, table)));
        }
        let is_valid_stride = (DescriptorCell::BYTES..1 << 20).contains(&stride) && stride.is_multiple_of(8);
        if kind != Kind::Table || !is_valid_stride {
            return Err(make_corruption_error(sender));
        }
        let offset =
            context.validate_and_map(sender, location as u64, (index + 1) * stride, 8)? + index * stride;
        // Prefetched together, the flag, the payload and the ack's cache line cost one miss latency, not three.
        if parent_buffer != StagingBuffer::NONE {
            parent_buffer.prefetch_ack_line(context.memory);
        }
        context.memory.prefetch_range(offset, stride);
        let mut incoming =
            make_entry_cell(offset, stride).read(context, sender)?.map(|entry| Incoming::new(sender, entry));
        incoming.iter_mut().for_each(|incoming| incoming.parent_buffer = parent_buffer);
        Ok(incoming)
    }
}
