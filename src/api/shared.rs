//! Buffers in the shared heap, and read-only views of data that another rank wrote to shared memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytemuck::Pod;

use super::Communicator;
use crate::buffer::Span;
use crate::ops::message::Delivery;
use crate::progress::{Endpoint, Group, Membership};
use crate::reduce::DataType;
use crate::segment::Block;
use crate::sys::fork::Inheritable;
use crate::transport::{Memory, SharedMemory, StagingBuffer};
use crate::{Error, ErrorKind, Result};

/// The alignment of heap blocks and of the payloads of staging buffers.
pub(super) const ALIGNMENT: usize = 128;

/// How many [`OwnedBlock`]s this process holds.
static BLOCK_COUNT: AtomicUsize = AtomicUsize::new(0);

/// A fork does not copy shared memory, so a forked rank could see the bytes of an inherited block change.
pub(super) fn check_none_inherited() -> Result<()> {
    if BLOCK_COUNT.load(Relaxed) == 0 {
        return Ok(());
    }
    let message =
        "cannot spawn ranks from a process that holds a shared buffer or a block of a `SharedAllocator`";
    Err(Error::new(ErrorKind::Forked, message))
}

/// A heap block that the program owns. It keeps the segment mapped. Dropping it frees the block once the forked
/// children that inherited it have exited, and frees nothing in such a child.
pub(super) struct OwnedBlock {
    endpoint: Arc<Endpoint>,
    /// `None` once it has been freed or moved into a staging buffer.
    block: Option<Block>,
    span: Span,
    inheritance: Inheritable,
}

impl OwnedBlock {
    /// Allocates `len` bytes with unspecified contents, aligned to [`ALIGNMENT`].
    pub fn allocate(endpoint: &Arc<Endpoint>, len: usize) -> Result<Self> {
        endpoint.reclaim_memory();
        let block = endpoint.segment.alloc(len)?;
        let span = endpoint.segment.span(block.offset(), len);
        BLOCK_COUNT.fetch_add(1, Relaxed);
        Ok(Self { endpoint: endpoint.clone(), block: Some(block), span, inheritance: Inheritable::new() })
    }

    pub fn allocate_zeroed(endpoint: &Arc<Endpoint>, len: usize) -> Result<Self> {
        let owned = Self::allocate(endpoint, len)?;
        if !owned.block.as_ref().is_some_and(Block::is_zeroed) {
            // SAFETY: this rank owns the block, which holds `len` bytes.
            unsafe { owned.get_start().write_bytes(0, len) };
        }
        Ok(owned)
    }

    pub fn get_start(&self) -> *mut u8 {
        self.span.as_ptr()
    }
}

/// An owned slice in the shared heap, from [`Communicator::alloc`].
///
/// Peers read and write it directly, which saves a copy. Every communicator of the job recognises it, or any
/// subslice of it, by address.
pub struct SharedBuffer<T> {
    owned: OwnedBlock,
    elements: PhantomData<T>,
}

/// A read-only slice of shared memory, which stays valid even if the rank that wrote it exits.
pub struct SharedView<T> {
    borrowed: Option<Borrowed>,
    elements: PhantomData<T>,
}

/// A payload that stays unmodified until this value is dropped, which acks its staging buffer.
pub(super) struct Borrowed {
    membership: Arc<Membership>,
    staging_buffer: StagingBuffer,
    /// The offset of `span`.
    offset: usize,
    span: Span,
    inheritance: Inheritable,
}

// SAFETY: it owns its bytes as a `Vec` does, and shared access only reads them.
unsafe impl<T: Sync> Sync for SharedBuffer<T> {}
// SAFETY: its bytes are only read.
unsafe impl Sync for Borrowed {}

/// The whole elements in `span`, which is empty or aligned to [`ALIGNMENT`].
fn cast_to_elements<T: Pod>(span: Span) -> *mut [T] {
    const { assert!(align_of::<T>() <= ALIGNMENT, "shared memory is aligned to 128 bytes") };
    let start = if span.is_empty() { std::ptr::dangling_mut() } else { span.as_ptr().cast() };
    std::ptr::slice_from_raw_parts_mut(start, span.len().checked_div(size_of::<T>()).unwrap_or(0))
}

impl Communicator {
    /// Allocates `len` zeroed elements in the shared heap. The call is not collective, and only available RAM
    /// limits `len`.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<SharedBuffer<T>> {
        let bytes = len.checked_mul(size_of::<T>()).filter(|_| size_of::<T>() > 0);
        let bytes = bytes.ok_or_else(|| {
            Error::invalid(format!("cannot allocate {len} elements of {} bytes", size_of::<T>()))
        })?;
        let owned = OwnedBlock::allocate_zeroed(&self.group.membership.endpoint, bytes)?;
        Ok(SharedBuffer { owned, elements: PhantomData })
    }

    /// A zero-copy broadcast: rank `root` passes ownership of `buffer`, and every rank receives a read-only
    /// view of it. The other ranks pass `None`. The memory is freed when the last view is dropped.
    pub fn broadcast_view<T: Pod>(
        &mut self,
        buffer: Option<SharedBuffer<T>>,
        root: usize,
    ) -> Result<SharedView<T>> {
        self.check()?;
        let (context, element) = (self.group.membership.create_context(), DataType::of::<T>());
        // The root's view replaces the buffer, so it tracks the forked children that inherited the buffer.
        let inheritance =
            buffer.as_ref().filter(|_| self.rank() == root).map(|buffer| buffer.owned.inheritance.clone());
        let local_offsets = if self.rank() == root {
            self.stage_buffer(buffer).map_err(|error| self.fail(error))?
        } else {
            [0; 3]
        };
        let ([staging_buffer, offset, len], code) = self
            .broadcast_internal([local_offsets[0], local_offsets[1], local_offsets[2], element.code()], root)
            .map(|[a, b, c, code]| ([a, b, c], code))?;
        let borrow = || {
            let staging_buffer = StagingBuffer::new(context.validate_and_map(
                root,
                staging_buffer,
                StagingBuffer::HEADER,
                8,
            )?);
            let offset = context.validate_and_map(root, offset, len as usize, ALIGNMENT)?;
            let mut borrowed = Borrowed::new(&self.group, staging_buffer, offset, len as usize);
            if let Some(inheritance) = inheritance {
                borrowed.inheritance = inheritance;
            }
            match DataType::from_code(code) {
                Some(sent) if sent != element => {
                    let message = format!(
                        "broadcast_view: rank {root} sends {sent} where rank {} expects {element}",
                        self.rank()
                    );
                    Err(Error::naming(ErrorKind::Mismatch, [root, self.rank()], message))
                }
                _ => Ok(SharedView::new(borrowed)),
            }
        };
        borrow().map_err(|error| self.fail(error))
    }

    /// Moves `buffer` into a staging buffer that expects an ack from every rank. Returns the offset of the
    /// staging buffer, and the offset and length of the payload.
    fn stage_buffer<T>(&self, buffer: Option<SharedBuffer<T>>) -> Result<[u64; 3]> {
        let context = self.group.membership.create_context();
        let buffer = buffer
            .map(|buffer| buffer.owned)
            .filter(|buffer| std::ptr::eq(&*buffer.endpoint, context.memory));
        let mut buffer = buffer.ok_or_else(|| {
            Error::invalid("broadcast_view: the root must pass a buffer from this job's heap")
        })?;
        let offset = buffer.block.as_ref().map_or(0, Block::offset);
        let mut pool = context.memory.lock_pool();
        let staging_buffer = pool.allocate_from_heap(&context, 0, &mut buffer.block)?;
        self.group.membership.retain_for_children(buffer.inheritance.get_children());
        pool.enable_reader_discard(context.memory, staging_buffer, buffer.span.len(), self.size());
        drop(pool);
        staging_buffer.release(context.memory, self.size());
        Ok([staging_buffer.get_offset(), offset, buffer.span.len()].map(|word| word as u64))
    }
}

impl Borrowed {
    fn new(group: &Group, staging_buffer: StagingBuffer, offset: usize, len: usize) -> Self {
        let (membership, span) = (group.membership.clone(), group.endpoint().get_readable_span(offset, len));
        Self { membership, staging_buffer, offset, span, inheritance: Inheritable::new() }
    }

    #[inline]
    pub(super) fn from_delivery(group: &Group, delivery: &Delivery) -> Option<Self> {
        delivery.borrowed.map(|staging_buffer| {
            Self::new(group, staging_buffer, staging_buffer.get_payload_offset(), delivery.len)
        })
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        let (endpoint, children) = (&*self.membership.endpoint, self.inheritance.get_children());
        if endpoint.segment.is_inherited() {
            return;
        }
        let (staging_buffer, offset, len) = (self.staging_buffer, self.offset, self.span.len());
        self.membership.retain_for_children(children.clone());
        endpoint.release_after(children, move |endpoint| {
            staging_buffer.finish_reading(endpoint, offset, len);
            staging_buffer.send_ack(endpoint);
        });
        endpoint.reclaim_memory();
    }
}

impl Drop for OwnedBlock {
    fn drop(&mut self) {
        if let Some(block) = self.block.take() {
            self.endpoint.release_after(self.inheritance.get_children(), |endpoint| endpoint.free(block));
        }
        BLOCK_COUNT.fetch_sub(1, Relaxed);
    }
}

impl<T> SharedView<T> {
    pub(super) fn new(borrowed: Borrowed) -> Self {
        assert!(
            borrowed.span.is_empty() || borrowed.span.as_ptr().addr().is_multiple_of(ALIGNMENT),
            "the payload is not aligned to {ALIGNMENT} bytes"
        );
        Self { borrowed: Some(borrowed), elements: PhantomData }
    }
}

/// An empty view.
impl<T> Default for SharedView<T> {
    fn default() -> Self {
        Self { borrowed: None, elements: PhantomData }
    }
}

impl<T: Pod> Deref for SharedBuffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: `self` owns the initialised block. Peers write it only during a call that borrows it
        // mutably.
        unsafe { &*cast_to_elements(self.owned.span) }
    }
}

impl<T: Pod> DerefMut for SharedBuffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`. A peer that still reads it after a failure discards the data.
        unsafe { &mut *cast_to_elements(self.owned.span) }
    }
}

impl<T: Pod> Deref for SharedView<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the bytes are mapped, and no rank writes them before this view sends its ack.
        unsafe { &*cast_to_elements(self.borrowed.as_ref().map_or(Span::EMPTY, |borrowed| borrowed.span)) }
    }
}

impl<T: Pod> AsMut<[T]> for SharedBuffer<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

macro_rules! impl_slice_traits {
    ($($type:ident),*) => {$(
        impl<T: Pod> AsRef<[T]> for $type<T> {
            fn as_ref(&self) -> &[T] {
                self
            }
        }

        impl<T: Pod + fmt::Debug> fmt::Debug for $type<T> {
            fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                self[..].fmt(out)
            }
        }
    )*};
}
impl_slice_traits!(SharedBuffer, SharedView);
