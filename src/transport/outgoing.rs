//! The sending end of one transfer, for every transfer method.

use std::sync::atomic::Ordering::Relaxed;

use super::descriptor::Kind;
use super::layout::{CACHE_LINE_BYTES, common};
use super::recycled::Pieces;
use super::{
    DescriptorCell, Memory, QUANTUM, ReaderLocality, StagingBuffer, StepContext, TransferDescriptor,
    cpu_sharing, status,
};
use crate::Result;
use crate::buffer::{BufferView, LocalCopy, Span};

/// The staging ring that a transfer falls back to when the pool is full.
const MIN_RING_BYTES: usize = 64 << 10;

/// The methods and sizes that a sender may use for one transfer. The tuning layer chooses them.
#[derive(Clone, Copy, Debug)]
pub struct SendPolicy {
    /// The number of ranks that read the transfer.
    pub reader_count: usize,
    /// The reader, if there is only one and it is known.
    pub reader: Option<u16>,
    /// Readers need contiguous runs that are multiples of this size.
    pub element_bytes: usize,
    /// The maximum length of the staging ring.
    pub ring_bytes: usize,
    /// Staged bytes are published in chunks of this length.
    pub chunk_bytes: usize,
    /// The sender copies its own block in the same pass as it stages.
    pub fuses_local_copy: bool,
    /// The payload may be inline, if it fits.
    pub allows_inline: bool,
    /// The payload may use recycled buffers, if it has one reader.
    pub allows_recycled: bool,
    /// The payload may be read in place, if it is in the shared heap.
    pub allows_shared: bool,
    /// The sender then has time to copy part of it to `reader`.
    pub allows_cooperative: bool,
    /// The payload may be read with `process_vm_readv`.
    pub allows_kernel: bool,
    /// The payload is staged contiguously, whatever its length, so that readers can borrow it.
    pub is_contiguous: bool,
    /// The send must not complete before its readers have matched it.
    pub is_synchronous: bool,
}

impl SendPolicy {
    /// This policy for a payload that only `peer` reads.
    #[inline]
    pub fn with_reader(self, peer: usize) -> Self {
        Self { reader: Some(peer as u16), ..self }
    }

    /// Where the readers run.
    #[inline]
    pub fn get_locality(&self, context: &StepContext<impl Memory>) -> ReaderLocality {
        let shares_cpu = self.reader.is_some_and(|reader| cpu_sharing::shares_cpu(context, reader.into()));
        if shares_cpu { ReaderLocality::SameCpu } else { ReaderLocality::Anywhere }
    }

    #[inline]
    fn selects_inline(&self, cell: DescriptorCell, len: usize) -> bool {
        len == 0 || self.allows_inline && cell.fits_inline(len)
    }

    /// The length of a staging ring of at most `max_len` bytes for a payload of `len`.
    fn compute_ring_len(&self, len: usize, max_len: usize) -> usize {
        if self.is_contiguous || len <= max_len {
            return len;
        }
        let unit = StagingBuffer::PART_COUNT * self.element_bytes;
        let unit = if max_len >= unit * CACHE_LINE_BYTES { unit * CACHE_LINE_BYTES } else { unit };
        len.min(unit.max(max_len - max_len % unit))
    }
}

/// A transfer that this rank sends.
pub struct Outgoing {
    source: BufferView,
    policy: SendPolicy,
    /// Its `ready` counts the bytes published so far.
    descriptor: TransferDescriptor,
    /// `Some` until the descriptor is published.
    cell: Option<DescriptorCell>,
    /// The descriptor keeps the first piece's buffer, and this the current one.
    pieces: Pieces,
    pushed_bytes: usize,
    claimed_bytes: usize,
}

impl Outgoing {
    /// Publishes the start of `source` in `cell`, copying as many bytes of `local` as it stages. Returns the
    /// transfer unless that completes it.
    #[inline]
    pub fn send(
        context: &mut StepContext<impl Memory>,
        cell: DescriptorCell,
        source: BufferView,
        policy: &SendPolicy,
        local: &mut LocalCopy,
    ) -> Result<Option<Self>> {
        if policy.selects_inline(cell, source.len()) {
            cell.publish_inline(context, &source, policy.get_locality(context));
            return Ok(None);
        }
        let mut transfer = Self::open(context, Some(cell), source, policy)?;
        Ok((!transfer.publish_start(context, local)).then_some(transfer))
    }

    /// Opens a transfer of `source`. Publishes nothing yet.
    pub fn open(
        context: &StepContext<impl Memory>,
        cell: Option<DescriptorCell>,
        source: BufferView,
        policy: &SendPolicy,
    ) -> Result<Self> {
        let (memory, len) = (context.memory, source.len());
        let is_inline = cell.is_some_and(|cell| policy.selects_inline(cell, len));
        let span = source.as_span().filter(|_| len > 0 && !is_inline);
        let is_denied = || memory.load(memory.get_common_area() + common::KERNEL_DENIED, Relaxed) != 0;
        let (kind, location) = match span.map(|span| (span, memory.find_heap_offset(span))) {
            Some((_, Some(offset))) if policy.allows_shared => (Kind::Shared, offset),
            Some((span, None)) if policy.allows_kernel && !is_denied() => {
                (Kind::Kernel, span.as_ptr().expose_provenance())
            }
            _ if policy.is_synchronous && !policy.is_contiguous => (Kind::Deferred, 0),
            _ => {
                let mut transfer = Self { source, ..Self::open_stream(context, cell, len, policy)? };
                let TransferDescriptor { kind, location, pieces, .. } = &mut transfer.descriptor;
                let is_allowed = policy.allows_recycled && policy.reader_count == 1 && !policy.is_contiguous;
                let fits = *kind == Kind::Staged && Pieces::fit(memory, *location, policy.element_bytes);
                *pieces = (is_allowed && fits).then(Pieces::default);
                return Ok(transfer);
            }
        };
        let mut descriptor =
            TransferDescriptor::new(kind, len, memory.lock_pool().allocate(context, 0)?, location);
        descriptor.is_cooperative = kind == Kind::Shared && policy.allows_cooperative;
        Ok(Self::new(source, policy, descriptor, cell))
    }

    /// Opens an inline or staged transfer of `len` bytes that the caller passes to [`Self::write`].
    pub fn open_stream(
        context: &StepContext<impl Memory>,
        cell: Option<DescriptorCell>,
        len: usize,
        policy: &SendPolicy,
    ) -> Result<Self> {
        let descriptor = match cell.filter(|&cell| policy.selects_inline(cell, len)) {
            Some(cell) => {
                TransferDescriptor::new(Kind::Inline, len, StagingBuffer::NONE, cell.locate_payload(len))
            }
            None => allocate_ring(context, len, policy)?,
        };
        Ok(Self::new(Span::EMPTY.into(), policy, descriptor, cell))
    }

    fn new(
        source: BufferView,
        policy: &SendPolicy,
        descriptor: TransferDescriptor,
        cell: Option<DescriptorCell>,
    ) -> Self {
        let (pieces, pushed_bytes, claimed_bytes) = Default::default();
        Self { source, policy: *policy, descriptor, cell, pieces, pushed_bytes, claimed_bytes }
    }

    /// Publishes the first chunk. Returns whether that completes the transfer.
    pub fn publish_start(&mut self, context: &mut StepContext<impl Memory>, local: &mut LocalCopy) -> bool {
        let limit = if self.descriptor.kind == Kind::Staged { self.policy.chunk_bytes } else { usize::MAX };
        let is_published =
            self.source.is_empty() && self.commit(context, 0) || self.publish_up_to(context, limit, local);
        is_published && self.descriptor.get_eager_bytes().is_some()
    }

    /// The current descriptor, for a transfer without a descriptor cell of its own.
    pub fn get_descriptor(&self) -> TransferDescriptor {
        self.descriptor
    }

    /// Whether `reader` has confirmed its match, and so needs nothing more from this pending transfer.
    pub fn is_confirmed_by(&self, context: &StepContext<impl Memory>, reader: usize) -> bool {
        let (word, bit) = self.descriptor.locate_confirm_bit(reader);
        self.descriptor.needs_confirmation && context.memory.load(word, Relaxed) & bit != 0
    }

    /// Whether receivers read the source buffer directly.
    pub fn exposes_source(&self) -> bool {
        matches!(self.descriptor.kind, Kind::Shared | Kind::Kernel)
    }

    /// Continues from `copy`, which holds the bytes of a source that is not [exposed](Self::exposes_source).
    pub fn replace_source(&mut self, copy: BufferView) {
        self.source = copy;
    }

    /// The length of the prefix of the source that may be overwritten.
    pub fn count_copied_bytes(&self) -> usize {
        if matches!(self.descriptor.kind, Kind::Inline | Kind::Staged) { self.descriptor.ready } else { 0 }
    }

    /// The offset for the next bytes of an inline or staged transfer, and how many fit there now.
    #[inline]
    pub fn find_free_range(&self, memory: &impl Memory) -> (usize, usize) {
        let TransferDescriptor { kind, len, staging_buffer, location, ready, .. } = self.descriptor;
        let Some(part_len) = self.descriptor.get_part_len() else {
            let start = if kind == Kind::Inline { location } else { staging_buffer.get_payload_offset() };
            return (start + ready, len - ready);
        };
        let (wrap_count, offset) = (ready / location, ready % location);
        let is_free = offset % part_len > 0
            || wrap_count == 0
            || staging_buffer.load_part_ack_count(memory, offset / part_len)
                >= wrap_count * self.policy.reader_count;
        let free_len = if is_free { (part_len - offset % part_len).min(len - ready) } else { 0 };
        (staging_buffer.get_payload_offset() + offset, free_len)
    }

    /// Publishes `bytes`, which fit the [free range](Self::find_free_range) of a stream.
    pub fn write(&mut self, context: &mut StepContext<impl Memory>, bytes: Span) {
        let memory = context.memory;
        memory.copy_to_shared(memory.get_writable_span(self.find_free_range(memory).0, bytes.len()), bytes);
        self.commit(context, bytes.len());
    }

    /// Publishes `len` more bytes. Returns whether all bytes are now published.
    fn commit(&mut self, context: &mut StepContext<impl Memory>, len: usize) -> bool {
        let descriptor = &mut self.descriptor;
        (descriptor.ready, context.made_progress) = (descriptor.ready + len, true);
        let is_complete = descriptor.ready == descriptor.len;
        if descriptor.kind == Kind::Inline && !is_complete {
            return false;
        }
        match self.cell.take() {
            Some(cell) => cell.publish(context, descriptor),
            None => descriptor.staging_buffer.store_ready_bytes(context.memory, descriptor.ready),
        }
        if is_complete && descriptor.kind == Kind::Staged && !descriptor.needs_confirmation {
            descriptor.staging_buffer.release(context.memory, self.policy.reader_count);
        }
        is_complete
    }

    /// Stages and publishes more of the first `limit` bytes. Returns whether all bytes are now published.
    fn publish_up_to(
        &mut self,
        context: &mut StepContext<impl Memory>,
        limit: usize,
        local: &mut LocalCopy,
    ) -> bool {
        let (memory, TransferDescriptor { kind, len: total, ready, staging_buffer, .. }) =
            (context.memory, self.descriptor);
        let limit = limit.min(total);
        if !matches!(kind, Kind::Inline | Kind::Staged) {
            return if limit > ready { self.commit(context, limit - ready) } else { ready == total };
        }
        let end = limit.min(ready + QUANTUM.max(self.policy.chunk_bytes));
        while let position = self.descriptor.ready
            && position < end
            && let (offset, free_len @ 1..) = self.find_free_range(memory)
        {
            let len = free_len.min(self.policy.chunk_bytes).min(end - position);
            let locality = self.policy.get_locality(context);
            let mut target = (None, len, locality);
            if let Some(first) = &mut self.descriptor.pieces {
                target = self.pieces.prepare_write(memory, staging_buffer, [position, len, total], locality);
                *first = if position == 0 { self.pieces } else { *first };
            }
            let (piece_offset, len, locality) = target;
            let mut local = self.policy.fuses_local_copy.then_some(&mut *local);
            let destination = memory.get_writable_span(piece_offset.unwrap_or(offset), len);
            let copy = |into, run| memory.copy_for_reader(locality, into, run, local.as_deref_mut());
            self.source.read(position, destination, copy);
            self.commit(context, len);
        }
        self.descriptor.ready == total
    }

    /// Advances the send within the first `limit` bytes, copying as many bytes of `local` as it stages. Returns
    /// true, once, when the source may be reused.
    pub fn advance(
        &mut self,
        context: &mut StepContext<impl Memory>,
        limit: usize,
        local: &mut LocalCopy,
    ) -> Result<bool> {
        let is_published = self.publish_up_to(context, limit, local);
        if !is_published || self.descriptor.get_eager_bytes().is_some() {
            return Ok(is_published);
        }
        self.push_claimed_chunk(context)?;
        let (memory, header, reader_count) =
            (context.memory, self.descriptor.staging_buffer, self.policy.reader_count);
        let is_confirmed = (self.descriptor.needs_confirmation || self.descriptor.is_cooperative)
            && header.load_part_ack_count(memory, 0) == reader_count;
        let nack_count = header.load_nack_count(memory);
        if !is_confirmed && header.load_ack_count(memory) + nack_count != reader_count {
            return Ok(false);
        }
        header.release(memory, reader_count);
        context.made_progress = true;
        if nack_count == 0 {
            return Ok(true);
        }
        let mut staged = SendPolicy { reader_count: nack_count, allows_inline: true, ..self.policy };
        (staged.allows_shared, staged.allows_kernel, staged.is_synchronous) = (false, false, false);
        let cell = DescriptorCell::for_redirect(header);
        let rest = Self::send(context, cell, self.source, &staged, &mut LocalCopy::default())?;
        Ok(rest.map(|rest| *self = rest).is_none())
    }

    /// Copies one claimed chunk into the reader's shared buffer.
    fn push_claimed_chunk(&mut self, context: &mut StepContext<impl Memory>) -> Result<()> {
        let (memory, TransferDescriptor { is_cooperative, len, staging_buffer, .. }) =
            (context.memory, self.descriptor);
        if let Some(reader) = self.policy.reader.filter(|_| is_cooperative && self.claimed_bytes < len)
            && let Some(window) = staging_buffer.load_window(memory)
            && let claimed_len @ 1.. = staging_buffer.claim_chunk(memory, len, &mut self.claimed_bytes)
        {
            // Only a claim keeps the reader in its call. Without one it may have freed its buffer.
            let window = context.validate_and_map(reader.into(), window, len, 1)?;
            self.pushed_bytes += claimed_len;
            let start = len - self.pushed_bytes;
            status::write_to_peer(context, reader.into(), window + start, claimed_len, |destination| {
                self.source.read(start, destination, |into, run| memory.copy_to_shared(into, run))
            })?;
            staging_buffer.store_pushed_bytes(memory, self.pushed_bytes);
            context.made_progress = true;
        }
        Ok(())
    }
}

/// Allocates the staging ring for `len` bytes, and returns its descriptor.
fn allocate_ring(
    context: &StepContext<impl Memory>,
    len: usize,
    policy: &SendPolicy,
) -> Result<TransferDescriptor> {
    let bitmap_bytes = if policy.is_synchronous { TransferDescriptor::CONFIRM_BITMAP_BYTES } else { 0 };
    let ring_bounds = [policy.ring_bytes.min(MIN_RING_BYTES), policy.ring_bytes];
    let [min_len, max_len] = ring_bounds.map(|max_len| policy.compute_ring_len(len, max_len) + bitmap_bytes);
    let mut pool = context.memory.lock_pool();
    let (header, allocated_len) =
        pool.allocate_ring(context, policy.get_locality(context), min_len, max_len)?;
    if policy.is_contiguous {
        pool.enable_reader_discard(context.memory, header, len, policy.reader_count);
    }
    let mut descriptor = TransferDescriptor::new(Kind::Staged, len, header, allocated_len - bitmap_bytes);
    descriptor.needs_confirmation = policy.is_synchronous;
    for rank in (0..context.group.size()).step_by(64).filter(|_| policy.is_synchronous) {
        context.memory.store(descriptor.locate_confirm_bit(rank).0, 0, Relaxed);
    }
    Ok(descriptor)
}
