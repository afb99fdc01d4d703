//! Send or receive buffers with a count and a displacement for each rank.

use shmcoll::raw::{Buffer, Indices, Span};
use shmcoll::{Error, ErrorKind};

use crate::error::{BAD_ARGUMENT, CallResult};
use crate::layer::Layer;
use crate::typed_buffer::{Access, ScratchBuffer, TypedBuffer};

/// `int`, or `MPI_Count` and `MPI_Aint` in the big-count forms.
pub trait Count: shmcoll::Index + Into<i64> {}
impl Count for i32 {}
impl Count for i64 {}

/// # Safety
/// `values` must be null, or have `len` elements that outlive the result.
pub unsafe fn slice_from_raw<'a, N>(values: *const N, len: usize) -> CallResult<&'a [N]> {
    // SAFETY: guaranteed by the caller.
    (!values.is_null()).then(|| unsafe { std::slice::from_raw_parts(values, len) }).ok_or(BAD_ARGUMENT)
}

/// A typed buffer for each rank, with the byte length and offset of its packed data.
#[derive(Default)]
pub struct Blocks {
    typed_buffers: Vec<TypedBuffer>,
    lengths: Vec<usize>,
    offsets: Vec<usize>,
}

/// The bytes of all blocks for one call: the user's memory if it is dense, otherwise a packed copy.
pub struct PackedBlocks<'a> {
    blocks: &'a Blocks,
    pub span: Span,
    copy: Option<ScratchBuffer>,
    access: Access,
}

impl Blocks {
    /// Also copies if the blocks' span overlaps `other`, the call's other buffer.
    pub fn pack_if_needed(
        &mut self,
        layer: &Layer,
        typed_buffers: impl Iterator<Item = CallResult<TypedBuffer>>,
        access: Access,
        other: Span,
    ) -> CallResult<PackedBlocks<'_>> {
        self.typed_buffers.clear();
        self.lengths.clear();
        self.offsets.clear();
        let (mut dense, mut start, mut end, mut total) = (true, usize::MAX, 0, 0usize);
        for typed_buffer in typed_buffers {
            let typed_buffer = typed_buffer?;
            let (address, len) = (typed_buffer.base_address().addr(), typed_buffer.len());
            if len > 0 {
                (start, end) = (start.min(address), end.max(address.wrapping_add(len)));
            }
            dense &= typed_buffer.span().is_some();
            self.offsets.push(total);
            total = total
                .checked_add(len)
                .ok_or_else(|| Error::new(ErrorKind::InvalidArgument, "the counts overflow"))?;
            self.lengths.push(len);
            self.typed_buffers.push(typed_buffer);
        }
        if dense {
            // SAFETY: a call accesses only the blocks, which are valid by the contract of `TypedBuffer::new`.
            let span = unsafe { Span::new(start as *mut u8, end.saturating_sub(start)) };
            if !span.overlaps(other) {
                // Offsets count from the lowest block, since displacements may be negative.
                let offsets = self.offsets.iter_mut().zip(&self.typed_buffers);
                offsets.for_each(|(offset, typed_buffer)| {
                    *offset = typed_buffer.base_address().addr().saturating_sub(start)
                });
                return Ok(PackedBlocks { blocks: self, span, copy: None, access });
            }
        }
        let copy = ScratchBuffer::new(total)?;
        let packed = PackedBlocks { blocks: self, span: copy.span(), copy: Some(copy), access };
        if access != Access::Write {
            packed.iter_blocks().try_for_each(|(typed_buffer, bytes)| typed_buffer.pack(layer, bytes))?;
        }
        Ok(packed)
    }
}

impl PackedBlocks<'_> {
    fn iter_blocks(&self) -> impl Iterator<Item = (&TypedBuffer, Span)> {
        let Blocks { typed_buffers, offsets, .. } = self.blocks;
        typed_buffers
            .iter()
            .zip(offsets)
            .map(|(typed_buffer, &offset)| (typed_buffer, self.span.part(offset, typed_buffer.len())))
    }

    /// Valid until [`Self::finish`].
    pub fn buffer(&self) -> Buffer {
        // SAFETY: the arrays are borrowed, so they are unchanged until the call has finished.
        unsafe {
            Buffer::counted(self.span, Indices::new(&self.blocks.lengths), Indices::new(&self.blocks.offsets))
        }
    }

    /// Unpacks the received data into the user's buffers, if a copy was used.
    pub fn finish(self, layer: &Layer) -> CallResult {
        if self.copy.is_none() || self.access == Access::Read {
            return Ok(());
        }
        self.iter_blocks().try_for_each(|(typed_buffer, bytes)| typed_buffer.unpack(layer, bytes))
    }
}
