//! Typed user buffers, and their conversion to and from packed bytes.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use shmcoll::raw::{Buffer, Span};
use shmcoll::{Error, ErrorKind};

use crate::datatype::TypeLayout;
use crate::error::{BAD_ARGUMENT, CallResult};
use crate::host::{self, Handle};
use crate::layer::Layer;

/// The maximum bytes per host call, whose lengths are `int`s.
pub const MAX_HOST_CALL_BYTES: usize = 1 << 30;

/// `count` elements of one datatype, which must stay valid while this is used.
#[derive(Clone, Copy)]
pub struct TypedBuffer {
    address: *mut u8,
    count: usize,
    layout: TypeLayout,
}

/// What a call does with a buffer.
#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
    ReadWrite,
}

impl Access {
    /// The access to a receive buffer.
    #[inline]
    pub fn for_receive(in_place: bool) -> Self {
        if in_place { Self::ReadWrite } else { Self::Write }
    }
}

impl TypedBuffer {
    pub const EMPTY: Self =
        Self { address: std::ptr::null_mut(), count: 0, layout: TypeLayout::dense(Handle(0), 0) };

    /// # Safety
    /// The elements must stay valid for as long as the result or its span is used.
    #[inline(always)]
    pub unsafe fn new(layer: &Layer, address: *mut u8, count: i64, layout: TypeLayout) -> CallResult<Self> {
        let count = usize::try_from(count).map_err(|_| BAD_ARGUMENT)?;
        match count.checked_mul(layout.size).filter(|&len| len <= isize::MAX as usize) {
            Some(0) => Ok(Self::EMPTY),
            Some(_)
                if address.addr() != layer.abi.in_place
                    && (!address.is_null() || layout.may_start_at_null()) =>
            {
                Ok(Self { address, count, layout })
            }
            _ => Err(BAD_ARGUMENT),
        }
    }

    /// The packed length, in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.count * self.layout.size
    }

    /// The address that the type's displacements count from.
    pub fn base_address(&self) -> *mut u8 {
        self.address
    }

    /// The bytes, if they need no packing.
    #[inline]
    pub fn span(&self) -> Option<Span> {
        // SAFETY: dense elements are exactly these bytes, and are valid by the contract of `new`.
        self.layout.is_dense().then(|| unsafe { Span::new(self.address, self.len()) })
    }

    /// Packs the elements into `bytes`, whose length is `self.len()`.
    pub fn pack(&self, layer: &Layer, bytes: Span) -> CallResult {
        self.convert(layer, bytes, true)
    }

    /// Unpacks the elements from `bytes`, whose length is `self.len()`.
    pub fn unpack(&self, layer: &Layer, bytes: Span) -> CallResult {
        self.convert(layer, bytes, false)
    }

    fn convert(&self, layer: &Layer, bytes: Span, packing: bool) -> CallResult {
        let copy = |unpacked: Span, packed: Span| {
            if packing { packed.copy_from(unpacked) } else { unpacked.copy_from(packed) }
        };
        if let Some(span) = self.span() {
            copy(span, bytes);
            return Ok(());
        }
        let TypeLayout { handle, size, extent, .. } = self.layout;
        if let Some(fields) = self.layout.pair_fields() {
            if packing {
                // SAFETY: `bytes` is the destination. Reducers load whole pairs.
                unsafe { bytes.as_ptr().write_bytes(0, bytes.len()) };
            }
            for (address, len) in
                (0..self.count).flat_map(|pair| fields.map(|(address, len)| (pair * size + address, len)))
            {
                // SAFETY: the field belongs to an element of this buffer.
                copy(unsafe { Span::new(self.address.add(address), len) }, bytes.part(address, len));
            }
            return Ok(());
        }
        let step = (MAX_HOST_CALL_BYTES / size).max(1);
        (0..self.count).step_by(step).try_for_each(|first| {
            let (address, count) =
                (self.address.wrapping_offset(first as isize * extent), step.min(self.count - first));
            let part = bytes.part(first * size, count * size);
            let (packed, len, count) = (part.as_ptr(), part.len() as c_int, count as c_int);
            // SAFETY: `count` elements at `address` belong to this buffer, and `part` has their packed length.
            unsafe {
                match packing {
                    // Some hosts fail to pack from `MPI_BOTTOM`.
                    _ if size > MAX_HOST_CALL_BYTES || address.is_null() => {
                        send_to_self(layer, (address, count, handle), part, packing)
                    }
                    true => host::pack(address, count, handle, packed, len, &mut 0, layer.self_comm),
                    false => host::unpack(packed, len, &mut 0, address, count, handle, layer.self_comm),
                }
            }
        })
    }
}

/// Fast path: the bytes of `count` dense elements of `size` bytes for each of `blocks` ranks. Returns `None`
/// for a null or in-place `address`, or a `count` outside `1..=c_int::MAX`; [`TypedBuffer::new`] handles those.
///
/// # Safety
/// As for [`TypedBuffer::new`]. `size` is that of a predefined type.
#[inline(always)]
pub unsafe fn try_contiguous_span(
    layer: &Layer,
    address: *mut u8,
    count: i64,
    size: usize,
    blocks: usize,
) -> Option<Span> {
    if blocks == 0 {
        return Some(Span::EMPTY);
    }
    let is_simple = (1..=c_int::MAX.into()).contains(&count)
        && !address.is_null()
        && address.addr() != layer.abi.in_place;
    // SAFETY: guaranteed by the caller. `size` and `blocks` are small, so the product cannot overflow.
    is_simple.then(|| unsafe { Span::new(address, count as usize * size * blocks) })
}

/// Packs or unpacks through `MPI_Sendrecv`, for buffers that `MPI_Pack` cannot handle.
///
/// # Safety
/// `elements` must be valid, with the packed length of `bytes`.
#[cold]
unsafe fn send_to_self(
    layer: &Layer,
    elements: (*mut u8, c_int, Handle),
    bytes: Span,
    packing: bool,
) -> CallResult {
    // Distinct tags prevent the messages of different threads from matching.
    static TAG: AtomicU32 = AtomicU32::new(0);
    let (abi, tag) = (&layer.abi, (TAG.fetch_add(1, Relaxed) % 32768) as c_int);
    let mut chunk = host::type_contiguous(MAX_HOST_CALL_BYTES as c_int, abi.byte)?;
    let (chunks, remainder) = (bytes.len() / MAX_HOST_CALL_BYTES, bytes.len() % MAX_HOST_CALL_BYTES);
    let (lengths, offsets) =
        ([chunks as c_int, remainder as c_int], [0, (chunks * MAX_HOST_CALL_BYTES) as isize]);
    let types = abi.make_handle_pair(chunk, abi.byte);
    // SAFETY: the arrays have two items each.
    let mut whole =
        unsafe { host::type_create_struct(2, lengths.as_ptr(), offsets.as_ptr(), types.as_ptr())? };
    host::type_commit(&mut whole)?;
    let packed = (bytes.as_ptr(), 1, whole);
    let (from, to) = if packing { (elements, packed) } else { (packed, elements) };
    // SAFETY: guaranteed by the caller, and `whole` covers exactly `bytes`.
    let sent = unsafe {
        host::sendrecv(
            from.0,
            from.1,
            from.2,
            0,
            tag,
            to.0,
            to.1,
            to.2,
            0,
            tag,
            layer.self_comm,
            abi.status_ignore,
        )
    };
    sent.and(host::type_free(&mut whole)).and(host::type_free(&mut chunk))
}

/// Temporary memory, aligned for any predefined type.
pub struct ScratchBuffer {
    _words: Vec<u128>,
    span: Span,
}

impl ScratchBuffer {
    pub fn new(len: usize) -> CallResult<Self> {
        let mut words = Vec::<u128>::new();
        words.try_reserve_exact(len.div_ceil(size_of::<u128>())).map_err(|_| {
            Error::new(
                ErrorKind::OutOfResources,
                format!("cannot allocate {len} bytes for a copy of a buffer"),
            )
        })?;
        // SAFETY: the vector has room for `len` bytes, and users keep the scratch while they use its span.
        Ok(Self { span: unsafe { Span::new(words.as_mut_ptr().cast(), len) }, _words: words })
    }

    pub fn span(&self) -> Span {
        self.span
    }

    /// Allocates `count` elements in the datatype's memory layout. Returns the storage and a view of it.
    pub fn for_elements(layout: TypeLayout, count: usize) -> CallResult<(Self, TypedBuffer)> {
        let (mut start, mut end) = (0, layout.size as isize);
        if !layout.is_dense() {
            let (bounds, data) = (host::type_extent(layout.handle)?, host::type_true_extent(layout.handle)?);
            (start, end) = (data.0, data.0 + data.1);
            // A user's function may copy whole structures, with the padding around their data.
            let padding = bounds.1.abs();
            (start, end) =
                (bounds.0.clamp(start - padding, start), (bounds.0 + bounds.1).clamp(end, end + padding));
        }
        let last = layout.extent.saturating_mul(count.saturating_sub(1) as isize);
        let start = start.saturating_add(last.min(0)) & !(align_of::<u128>() as isize - 1);
        let scratch = Self::new(end.saturating_add(last.max(0)).abs_diff(start))?;
        let address = scratch.span.as_ptr().wrapping_offset(start.wrapping_neg());
        Ok((scratch, TypedBuffer { address, count, layout }))
    }
}

/// The bytes of a buffer for one call: the user's memory if it is dense, otherwise a packed copy.
pub struct PackedBuffer {
    pub span: Span,
    copy: Option<ScratchBuffer>,
}

impl PackedBuffer {
    /// Also copies if the buffer overlaps `other`. MPI forbids that aliasing, but hosts tolerate it.
    #[inline(always)]
    pub fn new(layer: &Layer, typed_buffer: &TypedBuffer, access: Access, other: Span) -> CallResult<Self> {
        match typed_buffer.span() {
            Some(span) if !span.overlaps(other) => Ok(Self { span, copy: None }),
            _ => Self::from_copy(layer, *typed_buffer, access),
        }
    }

    #[inline(never)]
    fn from_copy(layer: &Layer, typed_buffer: TypedBuffer, access: Access) -> CallResult<Self> {
        let copy = ScratchBuffer::new(typed_buffer.len())?;
        if access != Access::Write {
            typed_buffer.pack(layer, copy.span)?;
        }
        Ok(Self { span: copy.span, copy: Some(copy) })
    }

    /// Unpacks the received data into the user's buffer, if a copy was used.
    #[inline(always)]
    pub fn finish(self, layer: &Layer, typed_buffer: &TypedBuffer, access: Access) -> CallResult {
        if self.copy.is_none() || access == Access::Read {
            Ok(())
        } else {
            typed_buffer.unpack(layer, self.span)
        }
    }
}

/// Runs `call` on the bytes of its send and receive buffers.
#[inline(always)]
pub fn with_packed_buffers(
    layer: &Layer,
    send: TypedBuffer,
    receive: TypedBuffer,
    access: Access,
    call: impl FnOnce(Span, Span) -> CallResult,
) -> CallResult {
    let from = PackedBuffer::new(layer, &send, Access::Read, Span::EMPTY)?;
    let to = PackedBuffer::new(layer, &receive, access, from.span)?;
    call(from.span, to.span)?;
    to.finish(layer, &receive, access)
}

#[inline]
pub fn whole_or_in_place(span: Span, in_place: bool) -> Buffer {
    if in_place { Buffer::IN_PLACE } else { Buffer::whole(span) }
}
