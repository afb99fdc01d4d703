//! The receiving end of one transfer, for every transfer method.

use std::sync::atomic::Ordering::Relaxed;

use super::descriptor::Kind;
use super::layout::{ONE_CHUNK_BYTES, PREFETCH_BYTES, QUANTUM, common};
use super::{
    DescriptorCell, Memory, StagingBuffer, StepContext, TransferDescriptor, make_corruption_error, status,
};
use crate::Result;
use crate::buffer::{BufferView, LocalCopy, Span};

/// [`QUANTUM`] for kernel copies. It is longer, since a system call costs as much as copying tens of KiB.
const KERNEL_QUANTUM: usize = 2 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Unstarted,
    Solo,
    /// The sender also copies, from the end. Holds the bytes claimed by both sides, as last seen.
    Cooperative(usize),
    AwaitingSender,
    AwaitingRedirect,
}

/// A transfer that this rank receives.
pub struct Incoming {
    sender: usize,
    /// Its `ready` is the sender's progress, as last seen.
    pub descriptor: TransferDescriptor,
    /// The staging buffer that contains the descriptor cell. It needs an ack too.
    pub(super) parent_buffer: StagingBuffer,
    /// The length of the prefix received so far.
    pub position: usize,
    mode: Mode,
}

impl Incoming {
    /// Starts to receive the transfer that `sender` published.
    #[inline]
    pub fn new(sender: usize, descriptor: TransferDescriptor) -> Self {
        Self { sender, descriptor, parent_buffer: StagingBuffer::NONE, position: 0, mode: Mode::Unstarted }
    }

    /// Tells the sender that this transfer is matched, if the descriptor asks for confirmation.
    pub fn confirm_match(&self, context: &mut StepContext<impl Memory>) {
        if self.descriptor.needs_confirmation {
            let (word, bit) = self.descriptor.locate_confirm_bit(context.group.rank);
            context.memory.fetch_add(word, bit, Relaxed);
            self.descriptor.staging_buffer.send_part_ack(context.memory, 0);
            context.made_progress = true;
        }
    }

    /// Whether the bytes are read from the sender's own buffer in the shared heap.
    #[inline]
    pub fn is_shared(&self) -> bool {
        self.descriptor.kind == Kind::Shared
    }

    /// The contiguous bytes that can be read now. Polls the sender only if fewer than `min_len` are known.
    #[inline]
    pub fn poll_available_bytes(&mut self, memory: &impl Memory, min_len: usize) -> usize {
        let TransferDescriptor { ready, len, staging_buffer, pieces, .. } = &mut self.descriptor;
        if *ready - self.position < min_len && ready < len {
            *ready = staging_buffer.load_ready_bytes(memory).clamp(*ready, *len);
        }
        let mut available = *ready - self.position;
        if let Some(pieces) = pieces.as_mut().filter(|_| available > 0) {
            available = available.min(pieces.prepare_read(memory, *staging_buffer, self.position));
            if ready == len {
                staging_buffer.prefetch_ack_line(memory);
            }
        }
        let part_len = self.descriptor.get_part_len();
        part_len.map_or(available, |part_len| available.min(part_len - self.position % part_len))
    }

    /// The next `len` bytes in place, at most [`Self::poll_available_bytes`]. Call [`Self::consume`] after reading.
    #[inline]
    pub fn get_next_span(&self, context: &StepContext<impl Memory>, len: usize) -> Result<Span> {
        let (position, TransferDescriptor { kind, location, staging_buffer, pieces, .. }) =
            (self.position, self.descriptor);
        let piece_offset = pieces.unwrap_or_default().locate(context, self.sender, position)?;
        let offset = match kind {
            Kind::Inline | Kind::Shared => location + position,
            Kind::Staged if let Some(offset) = piece_offset => offset,
            Kind::Staged if position < location => staging_buffer.get_payload_offset() + position,
            Kind::Staged => staging_buffer.get_payload_offset() + position % location.max(1),
            Kind::Kernel | Kind::Deferred | Kind::Table => return Err(make_corruption_error(self.sender)),
        };
        if len > 0 {
            let prefetch_len =
                if self.descriptor.len <= ONE_CHUNK_BYTES { len } else { len.min(PREFETCH_BYTES) };
            context.memory.prefetch_range(offset, prefetch_len);
        }
        Ok(context.memory.get_readable_span(offset, len))
    }

    /// Marks `len` more bytes as read. Fails if the sender has invalidated them meanwhile. Returns true, once,
    /// at the end of the transfer.
    #[inline]
    pub fn consume(&mut self, context: &mut StepContext<impl Memory>, len: usize) -> Result<bool> {
        let (memory, TransferDescriptor { kind, len: total, staging_buffer, .. }) =
            (context.memory, self.descriptor);
        (self.position, context.made_progress) = (self.position + len, true);
        if matches!(kind, Kind::Shared | Kind::Kernel) {
            status::check_source_valid(context, self.sender)?;
        }
        if let Some(pieces) = self.descriptor.pieces.as_mut().filter(|_| len > 0) {
            pieces.finish_read(memory, self.position, total);
        }
        if self.position == total {
            if self.descriptor.is_borrowable() {
                staging_buffer.finish_reading(memory, staging_buffer.get_payload_offset(), total);
            }
            return Ok(self.finish(context));
        }
        let part_len = self.descriptor.get_part_len();
        if let Some(part_len) = part_len.filter(|&len| self.position.is_multiple_of(len)) {
            staging_buffer.send_part_ack(memory, (self.position / part_len - 1) % StagingBuffer::PART_COUNT);
        }
        Ok(false)
    }

    /// Sends the acks, and returns true.
    #[inline]
    fn finish(&mut self, context: &mut StepContext<impl Memory>) -> bool {
        for staging_buffer in [self.descriptor.staging_buffer, self.parent_buffer] {
            if staging_buffer != StagingBuffer::NONE {
                staging_buffer.send_ack(context.memory);
            }
        }
        (self.position, context.made_progress) = (self.descriptor.len, true);
        true
    }

    /// Copies the available part of the first `limit` bytes to `destination`, and as many bytes of `local` in the
    /// same pass. Returns true, once, on completion.
    #[inline]
    pub fn receive_into(
        &mut self,
        context: &mut StepContext<impl Memory>,
        destination: &BufferView,
        limit: usize,
        local: &mut LocalCopy,
    ) -> Result<bool> {
        let TransferDescriptor { kind, len, location, .. } = self.descriptor;
        if kind == Kind::Inline && self.position == 0 && limit >= len {
            destination.write(0, context.memory.get_readable_span(location, len));
            return Ok(self.finish(context));
        }
        if self.mode == Mode::Unstarted {
            self.select_mode(context, destination.as_span());
        }
        match self.mode {
            Mode::Cooperative(_) if limit < len => Ok(false),
            Mode::Cooperative(claimed) => self.receive_claimed_chunk(context, destination, claimed),
            Mode::AwaitingSender => Ok(self.poll_sender_copy(context)),
            Mode::AwaitingRedirect => self.follow_redirect(context).map(|()| false),
            _ if kind == Kind::Kernel => self.receive_by_kernel(context, destination, limit.min(len)),
            _ if len == 0 => self.consume(context, 0),
            _ => self.copy_available(context, destination, limit.min(self.position + QUANTUM), local),
        }
    }

    fn copy_available(
        &mut self,
        context: &mut StepContext<impl Memory>,
        destination: &BufferView,
        end: usize,
        local: &mut LocalCopy,
    ) -> Result<bool> {
        while self.position < end
            && let len @ 1.. = self.poll_available_bytes(context.memory, 1).min(end - self.position)
        {
            local.write_interleaved(destination, self.position, self.get_next_span(context, len)?);
            if self.consume(context, len)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn select_mode(&mut self, context: &mut StepContext<impl Memory>, destination: Option<Span>) {
        let TransferDescriptor { kind, is_cooperative, staging_buffer, .. } = self.descriptor;
        self.mode = Mode::Solo;
        if kind == Kind::Deferred || kind == Kind::Kernel && destination.is_none() {
            self.request_redirect(context);
        } else if is_cooperative
            && let Some(offset) = destination.and_then(|span| context.memory.find_heap_offset(span))
        {
            staging_buffer.open_window(context.memory, offset);
            (self.mode, context.made_progress) = (Mode::Cooperative(0), true);
        }
    }

    fn request_redirect(&mut self, context: &mut StepContext<impl Memory>) {
        self.descriptor.staging_buffer.send_nack(context.memory);
        (self.mode, context.made_progress) = (Mode::AwaitingRedirect, true);
    }

    fn follow_redirect(&mut self, context: &mut StepContext<impl Memory>) -> Result<()> {
        let parent_buffer = self.descriptor.staging_buffer;
        let Some(descriptor) = DescriptorCell::for_redirect(parent_buffer).read(context, self.sender)? else {
            return Ok(());
        };
        if descriptor.len != self.descriptor.len {
            return Err(make_corruption_error(self.sender));
        }
        if self.parent_buffer != StagingBuffer::NONE {
            self.parent_buffer.send_ack(context.memory);
        }
        (*self, context.made_progress) = (Self { parent_buffer, ..Self::new(self.sender, descriptor) }, true);
        Ok(())
    }

    fn receive_by_kernel(
        &mut self,
        context: &mut StepContext<impl Memory>,
        into: &BufferView,
        end: usize,
    ) -> Result<bool> {
        let (memory, position) = (context.memory, self.position);
        let max_len = end.saturating_sub(position).min(KERNEL_QUANTUM);
        let len = self.poll_available_bytes(memory, KERNEL_QUANTUM).min(max_len);
        let Some(into) = into.as_span().filter(|_| len > 0) else { return Ok(false) };
        let address = self.descriptor.location.wrapping_add(position);
        if memory.read_peer(context.group.members[self.sender].world_rank, address, into.part(position, len))
        {
            return self.consume(context, len);
        }
        status::check_source_valid(context, self.sender)?;
        memory.store(memory.get_common_area() + common::KERNEL_DENIED, 1, Relaxed);
        self.request_redirect(context);
        Ok(false)
    }

    /// Claims and copies one chunk from the start, while the sender copies from the end.
    fn receive_claimed_chunk(
        &mut self,
        context: &mut StepContext<impl Memory>,
        destination: &BufferView,
        mut claimed: usize,
    ) -> Result<bool> {
        let TransferDescriptor { len, staging_buffer, .. } = self.descriptor;
        let claimed_len = staging_buffer.claim_chunk(context.memory, len, &mut claimed);
        destination.write(self.position, self.get_next_span(context, claimed_len)?);
        self.position += claimed_len;
        status::check_source_valid(context, self.sender)?;
        (self.mode, context.made_progress) = (Mode::Cooperative(claimed), true);
        if claimed < len {
            return Ok(false);
        }
        staging_buffer.send_part_ack(context.memory, 0);
        self.mode = Mode::AwaitingSender;
        Ok(self.poll_sender_copy(context))
    }

    fn poll_sender_copy(&mut self, context: &mut StepContext<impl Memory>) -> bool {
        let pushed_bytes = self.descriptor.staging_buffer.load_pushed_bytes(context.memory);
        pushed_bytes == self.descriptor.len - self.position && self.finish(context)
    }
}
