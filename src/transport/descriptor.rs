//! Transfer descriptors, and the cells in which a sender publishes them.

use std::fmt;
use std::str::FromStr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::recycled::{Pieces, RecycledBuffer};
use super::signature::named_enum;
use super::staging_buffer::REDIRECT;
use super::{ReaderLocality, SharedMemory, StagingBuffer, StepContext, make_corruption_error};
use crate::buffer::{BufferView, Span};
use crate::segment::MAX_RANKS;
use crate::{Error, Result};

named_enum! {
    /// A transfer method. Each sender chooses its own, and ranks may mix them.
    Way, "way" {
        /// Copied into the cache lines next to the flag.
        Inline => "inline",
        /// Copied through the sender's staging buffer, pipelined on both sides.
        Staged => "staged",
        /// Read from the sender's private buffer by the kernel.
        Kernel => "kernel",
        /// Read in place from the shared heap.
        Shared => "shared",
    }
}

/// The low bits of a descriptor's first word, which hold the offset of its staging buffer in words.
const OFFSET_BITS: u32 = u64::BITS - RecycledBuffer::ID_BITS;

/// What a descriptor cell holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Kind {
    #[default]
    Inline = 1,
    Staged,
    Kernel,
    Shared,
    /// The sender keeps the payload until the readers request it with a nack.
    Deferred,
    /// Points to a table of descriptor cells.
    Table,
}

/// Tells readers how to get a payload. It is immutable once published; its staging buffer tracks progress.
#[derive(Clone, Copy, Debug, Default)]
pub struct TransferDescriptor {
    pub(super) kind: Kind,
    /// The sender copies part of the payload if the reader's buffer is shared.
    pub(super) is_cooperative: bool,
    /// Each reader must confirm that it has matched the transfer.
    pub(super) needs_confirmation: bool,
    /// The length counts towards the unmatched multicast bytes of each receiver's inbox.
    pub is_counted: bool,
    /// Set if the payload may be in recycled buffers.
    pub(super) pieces: Option<Pieces>,
    /// The length in bytes.
    pub len: usize,
    /// Tracks the progress of the transfer.
    pub staging_buffer: StagingBuffer,
    /// A segment offset, a private address or a staging ring's capacity, depending on `kind`.
    pub(super) location: usize,
    /// The bytes that were readable at publication.
    pub(super) ready: usize,
}

impl TransferDescriptor {
    /// The size of the bitmap after the payload, in which each reader confirms its match.
    pub(super) const CONFIRM_BITMAP_BYTES: usize = 8 + MAX_RANKS / 8;

    /// The word offset and bit mask of `reader` in the confirmation bitmap.
    pub(super) fn locate_confirm_bit(&self, reader: usize) -> (usize, u64) {
        let bitmap = (self.staging_buffer.get_payload_offset() + self.location).next_multiple_of(8);
        (bitmap + reader / 64 * 8, 1 << (reader % 64))
    }

    /// A descriptor with no bytes ready.
    #[inline(always)]
    pub(super) fn new(kind: Kind, len: usize, staging_buffer: StagingBuffer, location: usize) -> Self {
        Self { kind, len, staging_buffer, location, ..Self::default() }
    }

    /// The length of each part of a staging ring that is shorter than its message.
    #[inline]
    pub(super) fn get_part_len(&self) -> Option<usize> {
        (self.kind == Kind::Staged && self.location < self.len)
            .then_some(self.location / StagingBuffer::PART_COUNT)
    }

    /// Whether the payload is in the descriptor cell.
    #[inline(always)]
    pub fn is_inline(&self) -> bool {
        self.kind == Kind::Inline
    }

    /// The payload, if it is inline.
    #[inline(always)]
    pub fn get_inline_bytes(&self, memory: &impl SharedMemory) -> Option<Span> {
        self.is_inline().then(|| memory.get_readable_span(self.location, self.len))
    }

    /// Whether the payload is contiguous in its staging buffer, so that a reader can use it in place and ack later.
    pub fn is_borrowable(&self) -> bool {
        self.kind == Kind::Staged && self.location >= self.len && self.pieces.is_none()
    }

    /// The length of the staging buffer, including its header.
    #[inline(always)]
    fn compute_staging_len(&self) -> usize {
        let payload_len = if self.kind == Kind::Staged { self.location } else { 0 };
        let bitmap_len = if self.needs_confirmation { Self::CONFIRM_BITMAP_BYTES } else { 0 };
        payload_len.saturating_add(StagingBuffer::HEADER + bitmap_len)
    }

    /// Maps the memory that this descriptor from `sender` refers to.
    #[inline(always)]
    pub fn map(&self, context: &StepContext<impl SharedMemory>, sender: usize) -> Result<()> {
        if self.kind == Kind::Shared {
            context.validate_and_map(sender, self.location as u64, self.len, 1)?;
        }
        if self.kind != Kind::Inline {
            let offset = self.staging_buffer.get_offset() as u64;
            context.validate_and_map(sender, offset, self.compute_staging_len(), 8)?;
        }
        Ok(())
    }

    /// The bytes that the sender buffers, if its send can complete before they are read.
    pub fn get_eager_bytes(&self) -> Option<usize> {
        match self.kind {
            Kind::Inline => Some(self.len),
            Kind::Staged if !self.needs_confirmation => Some(self.len.min(self.location)),
            _ => None,
        }
    }
}

/// A flag word, followed by three words of a [`TransferDescriptor`] or by the inline payload.
#[derive(Clone, Copy, Debug)]
pub struct DescriptorCell {
    offset: usize,
    /// The inline capacity directly after the flag.
    header_capacity: u32,
    /// The inline capacity after that, in cache lines that the reader does not poll.
    overflow_bytes: u32,
}

impl DescriptorCell {
    /// The minimum size of a cell.
    pub const BYTES: usize = 32;

    /// A cell of `bytes` bytes at `offset`, followed by `overflow_bytes` for longer inline payloads.
    #[inline(always)]
    pub fn new(offset: usize, bytes: usize, overflow_bytes: usize) -> Self {
        Self { offset, header_capacity: bytes as u32 - 8, overflow_bytes: overflow_bytes as u32 }
    }

    /// The cell in `header` for the readers that sent a nack.
    pub(super) fn for_redirect(header: StagingBuffer) -> Self {
        Self::new(header.get_offset() + REDIRECT, Self::BYTES, 0)
    }

    /// Whether `len` bytes fit inline.
    #[inline(always)]
    pub fn fits_inline(self, len: usize) -> bool {
        len <= self.get_inline_capacity()
    }

    #[inline(always)]
    /// The most bytes that fit inline.
    pub fn get_inline_capacity(self) -> usize {
        self.header_capacity.max(self.overflow_bytes) as usize
    }

    /// Whether `len` inline bytes go in the overflow area.
    #[inline(always)]
    pub(super) fn uses_overflow(self, len: usize) -> bool {
        len > self.header_capacity as usize
    }

    /// The offset of an inline payload of `len` bytes.
    #[inline(always)]
    pub(super) fn locate_payload(self, len: usize) -> usize {
        self.offset + 8 + if self.uses_overflow(len) { self.header_capacity as usize } else { 0 }
    }

    /// Marks the cell as unpublished. The store that makes the cell reachable orders this one.
    #[inline(always)]
    pub fn clear(self, memory: &impl SharedMemory) {
        memory.store(self.offset, 0, Relaxed);
    }

    /// As [`Self::clear`], storing two words for a reader that knows that the cell stays unpublished.
    pub fn clear_with_metadata(self, memory: &impl SharedMemory, metadata: [usize; 2]) {
        self.clear(memory);
        memory.store(self.offset + 8, metadata[0] as u64, Relaxed);
        memory.store(self.offset + 16, metadata[1] as u64, Relaxed);
    }

    /// The words given to [`Self::clear_with_metadata`].
    pub fn load_metadata(self, memory: &impl SharedMemory) -> [u64; 2] {
        [8, 16].map(|word| memory.load(self.offset + word, Relaxed))
    }

    /// Publishes `source` inline. It must fit.
    #[inline(always)]
    pub fn publish_inline(
        self,
        context: &mut StepContext<impl SharedMemory>,
        source: &BufferView,
        reader: ReaderLocality,
    ) {
        let (memory, len) = (context.memory, source.len());
        assert!(self.fits_inline(len), "the inline payload exceeds the capacity of its descriptor cell");
        let destination = memory.get_writable_span(self.locate_payload(len), len);
        source.read(0, destination, |into, run| memory.copy_for_reader(reader, into, run, None));
        self.publish(context, &TransferDescriptor::new(Kind::Inline, len, StagingBuffer::NONE, 0));
    }

    /// Publishes `value` without a payload.
    pub fn signal(self, context: &mut StepContext<impl SharedMemory>, value: usize) {
        self.publish(context, &TransferDescriptor::new(Kind::Inline, value, StagingBuffer::NONE, 0));
    }

    /// The value given to [`Self::signal`], once it is published.
    pub fn load_signal(self, memory: &impl SharedMemory) -> Option<usize> {
        Some(self.load_flag(memory)).filter(|&flag| flag != 0).map(|flag| (flag >> 8) as usize)
    }

    /// Publishes `descriptor`.
    #[inline(always)]
    pub fn publish(self, context: &mut StepContext<impl SharedMemory>, descriptor: &TransferDescriptor) {
        let TransferDescriptor { kind, len, staging_buffer, location, ready, pieces, .. } = *descriptor;
        if kind != Kind::Inline {
            let first_piece = u64::from(pieces.unwrap_or_default().get_current().0) << OFFSET_BITS;
            let header = first_piece | (staging_buffer.get_offset() as u64 / 8);
            context.memory.store(self.offset + 8, header, Relaxed);
            context.memory.store(self.offset + 16, location as u64, Relaxed);
            context.memory.store(self.offset + 24, ready as u64, Relaxed);
        }
        let flag = kind as u64
            | u64::from(descriptor.is_cooperative) << 3
            | u64::from(descriptor.needs_confirmation) << 4
            | u64::from(pieces.is_some()) << 5
            | u64::from(descriptor.is_counted) << 6;
        context.memory.store(self.offset, flag | (len as u64) << 8, Release); // R4
        context.made_progress = true;
    }

    #[inline(always)]
    fn load_flag(self, memory: &impl SharedMemory) -> u64 {
        memory.load(self.offset, Acquire) // R4
    }

    /// The descriptor that `sender` has published, if any, with its offsets validated and mapped.
    #[inline(always)]
    pub fn read(
        self,
        context: &StepContext<impl SharedMemory>,
        sender: usize,
    ) -> Result<Option<TransferDescriptor>> {
        let descriptor = self.read_unmapped(context.memory, sender)?;
        descriptor.map(|descriptor| descriptor.map(context, sender).map(|()| descriptor)).transpose()
    }

    /// As [`Self::read`], leaving [`TransferDescriptor::map`] to the caller. The memory of an unmatched
    /// transfer may have been freed.
    #[inline(always)]
    pub fn read_unmapped(
        self,
        memory: &impl SharedMemory,
        sender: usize,
    ) -> Result<Option<TransferDescriptor>> {
        let flag = self.load_flag(memory);
        let len = (flag >> 8) as usize;
        match flag & 7 {
            0 => Ok(None),
            1 if self.fits_inline(len) => {
                let inline =
                    TransferDescriptor::new(Kind::Inline, len, StagingBuffer::NONE, self.locate_payload(len));
                Ok(Some(TransferDescriptor { ready: len, ..inline }))
            }
            _ => self.decode(memory, flag).map(Some).ok_or_else(|| make_corruption_error(sender)),
        }
    }

    /// The payload, if it is published and inline.
    #[inline(always)]
    pub fn read_inline(self, memory: &impl SharedMemory) -> Option<Span> {
        let flag = self.load_flag(memory);
        let len = (flag >> 8) as usize;
        (flag & 7 == 1 && self.fits_inline(len))
            .then(|| memory.get_readable_span(self.locate_payload(len), len))
    }

    fn decode(self, memory: &impl SharedMemory, flag: u64) -> Option<TransferDescriptor> {
        let [header, location, ready] = [8, 16, 24].map(|word| memory.load(self.offset + word, Relaxed));
        let (len, location) = ((flag >> 8) as usize, location as usize);
        let is_inside =
            |offset: usize, len| offset.checked_add(len).is_some_and(|end| end <= memory.get_extent());
        let kind = match flag & 7 {
            2 if location >= len || location > 0 && location.is_multiple_of(StagingBuffer::PART_COUNT) => {
                Kind::Staged
            }
            3 => Kind::Kernel,
            4 if is_inside(location, len) => Kind::Shared,
            5 => Kind::Deferred,
            6 => Kind::Table,
            _ => return None,
        };
        let offset = (header % (1 << OFFSET_BITS) * 8) as usize;
        let first_piece = RecycledBuffer::from_id(header >> OFFSET_BITS);
        let descriptor = TransferDescriptor {
            is_cooperative: flag & 8 != 0,
            needs_confirmation: flag & 16 != 0 && kind == Kind::Staged,
            pieces: (flag & 32 != 0 && kind == Kind::Staged).then_some(Pieces::starting_with(first_piece)),
            is_counted: flag & 64 != 0,
            ready: len.min(ready as usize),
            ..TransferDescriptor::new(kind, len, StagingBuffer::new(offset), location)
        };
        is_inside(offset, descriptor.compute_staging_len()).then_some(descriptor)
    }
}
