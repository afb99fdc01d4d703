//! The collectives that only move data.

use std::ffi::c_int;

use shmcoll::Collective;
use shmcoll::raw::{Buffer, Span};

use crate::blocks::{Count, slice_from_raw};
use crate::comm_state::CommState;
use crate::datatype::TypeLayout;
use crate::error::{BAD_ARGUMENT, CallResult};
use crate::host::Handle;
use crate::typed_buffer::{
    Access, PackedBuffer, TypedBuffer, try_contiguous_span, whole_or_in_place, with_packed_buffers,
};

/// The unvalidated buffer, count and datatype arguments. They are read only if the call uses them.
#[derive(Clone, Copy)]
pub struct BufferArgs {
    address: *mut u8,
    count: i64,
    datatype: Handle,
}

/// [`BufferArgs`] with a count and a displacement for each rank.
pub struct CountedArgs<N> {
    address: *mut u8,
    counts: *const N,
    displacements: *const N,
    types: Datatypes,
}

#[derive(Clone, Copy)]
pub enum Datatypes {
    /// Displacements are in extents of this type.
    Uniform(Handle),
    /// An array with a type for each rank. Displacements are in bytes.
    PerRank(*const u8),
}

impl BufferArgs {
    /// # Safety
    /// The arguments must meet MPI's requirements for the collective that uses the result.
    #[inline]
    pub unsafe fn new(address: *mut u8, count: impl Count, datatype: Handle) -> Self {
        Self { address, count: count.into(), datatype }
    }

    /// The buffer, which has `count` elements for each of `blocks` ranks.
    #[inline(always)]
    fn parse_buffer(&self, state: &CommState, blocks: usize) -> CallResult<TypedBuffer> {
        let count = self.count.checked_mul(blocks as i64).ok_or(BAD_ARGUMENT)?;
        if count == 0 {
            return Ok(TypedBuffer::EMPTY);
        }
        // SAFETY: by the contract of `new`.
        unsafe {
            TypedBuffer::new(state.layer, self.address, count, TypeLayout::of(state.layer, self.datatype)?)
        }
    }

    /// The buffer's bytes, if it is non-null, non-empty and of a dense predefined type.
    #[inline(always)]
    fn try_fast_path(&self, state: &CommState, blocks: usize) -> Option<Span> {
        let layer = state.layer;
        let size = if blocks == 0 { 0 } else { layer.predefined.dense_size(layer.abi.key(self.datatype))? };
        // SAFETY: by the contract of `new`.
        unsafe { try_contiguous_span(layer, self.address, self.count, size, blocks) }
    }

    /// The buffer, and whether it is `MPI_IN_PLACE` where that is `allowed`.
    #[inline(always)]
    fn parse_buffer_or_in_place(
        &self,
        state: &CommState,
        blocks: usize,
        allowed: bool,
    ) -> CallResult<(TypedBuffer, bool)> {
        let in_place = allowed && state.is_in_place(self.address);
        Ok((if in_place { TypedBuffer::EMPTY } else { self.parse_buffer(state, blocks)? }, in_place))
    }
}

impl<N: Count> CountedArgs<N> {
    /// # Safety
    /// As for [`BufferArgs::new`].
    pub unsafe fn new(address: *mut u8, counts: *const N, displacements: *const N, types: Datatypes) -> Self {
        Self { address, counts, displacements, types }
    }

    fn iter_typed_buffers(
        &self,
        state: &CommState,
    ) -> CallResult<impl Iterator<Item = CallResult<TypedBuffer>>> {
        let layer = state.layer;
        // SAFETY: by the contract of `new`, the arrays have an element for each rank.
        let (counts, displacements) = unsafe {
            (slice_from_raw(self.counts, state.size)?, slice_from_raw(self.displacements, state.size)?)
        };
        let mut cached_layout = None;
        Ok(counts.iter().zip(displacements).enumerate().map(move |(rank, (&count, &displacement))| {
            let (layout, unit) = match self.types {
                _ if count.into() == 0 => return Ok(TypedBuffer::EMPTY),
                Datatypes::Uniform(datatype) => {
                    let layout = *cached_layout
                        .insert(cached_layout.map_or_else(|| TypeLayout::of(layer, datatype), Ok)?);
                    (layout, layout.extent)
                }
                Datatypes::PerRank(types) if types.is_null() => return Err(BAD_ARGUMENT),
                Datatypes::PerRank(types) => {
                    // SAFETY: as above.
                    (TypeLayout::of(layer, unsafe { layer.abi.handle_at(types, rank) })?, 1)
                }
            };
            let offset = (displacement.into() as isize).checked_mul(unit).ok_or(BAD_ARGUMENT)?;
            // SAFETY: by the contract of `new`.
            unsafe { TypedBuffer::new(layer, self.address.wrapping_offset(offset), count.into(), layout) }
        }))
    }
}

impl CommState {
    #[inline(always)]
    pub fn barrier(&self) -> CallResult {
        match &self.hierarchy {
            None => self.move_bytes(Collective::Barrier, Buffer::NONE, Buffer::NONE, 0),
            Some(hierarchy) => hierarchy.barrier(self),
        }
    }

    #[inline(always)]
    pub fn broadcast(&self, buffer: BufferArgs, root: c_int) -> CallResult {
        let root = self.validate_root(root)?;
        match buffer.try_fast_path(self, 1).filter(|_| self.hierarchy.is_none()) {
            Some(bytes) => self.move_bytes(Collective::Broadcast, Buffer::NONE, Buffer::whole(bytes), root),
            None => self.broadcast_slow_path(BufferArgs { ..buffer }, root),
        }
    }

    #[inline(never)]
    fn broadcast_slow_path(&self, buffer: BufferArgs, root: usize) -> CallResult {
        let access = if self.rank == root { Access::Read } else { Access::Write };
        let typed_buffer = buffer.parse_buffer(self, 1)?;
        with_packed_buffers(self.layer, TypedBuffer::EMPTY, typed_buffer, access, |_, bytes| {
            match &self.hierarchy {
                None => self.move_bytes(Collective::Broadcast, Buffer::NONE, Buffer::whole(bytes), root),
                Some(hierarchy) => hierarchy.broadcast(self, bytes, root),
            }
        })
    }

    /// Sends `blocks.0` equal blocks and receives `blocks.1`.
    #[inline(always)]
    fn exchange(
        &self,
        collective: Collective,
        send: BufferArgs,
        receive: BufferArgs,
        blocks: (usize, usize),
        root: usize,
    ) -> CallResult {
        self.require_single_node()?;
        if let Some(from) = send.try_fast_path(self, blocks.0)
            && let Some(to) = receive.try_fast_path(self, blocks.1)
            && !from.overlaps(to)
        {
            return self.move_bytes(collective, Buffer::whole(from), Buffer::whole(to), root);
        }
        // Rebuilt, so that the fast path keeps its arguments in registers.
        self.exchange_slow_path(collective, [BufferArgs { ..send }, BufferArgs { ..receive }], blocks, root)
    }

    /// A rank that uses both buffers may pass `MPI_IN_PLACE`: as `receive` in a scatter, otherwise as `send`.
    #[inline(never)]
    fn exchange_slow_path(
        &self,
        collective: Collective,
        [send, receive]: [BufferArgs; 2],
        blocks: (usize, usize),
        root: usize,
    ) -> CallResult {
        let is_scatter = collective == Collective::Scatter;
        let (send, sends_in_place) =
            send.parse_buffer_or_in_place(self, blocks.0, !is_scatter && blocks.1 > 0)?;
        let (receive, receives_in_place) =
            receive.parse_buffer_or_in_place(self, blocks.1, is_scatter && blocks.0 > 0)?;
        with_packed_buffers(self.layer, send, receive, Access::for_receive(sends_in_place), |from, to| {
            self.move_bytes(
                collective,
                whole_or_in_place(from, sends_in_place),
                whole_or_in_place(to, receives_in_place),
                root,
            )
        })
    }

    /// The number of blocks in the buffer that only `root` uses.
    #[inline(always)]
    fn root_block_count(&self, root: usize) -> usize {
        if self.rank == root { self.size } else { 0 }
    }

    #[inline(always)]
    pub fn gather(&self, send: BufferArgs, receive: BufferArgs, root: c_int) -> CallResult {
        let root = self.validate_root(root)?;
        self.exchange(Collective::Gather, send, receive, (1, self.root_block_count(root)), root)
    }

    #[inline(always)]
    pub fn scatter(&self, send: BufferArgs, receive: BufferArgs, root: c_int) -> CallResult {
        let root = self.validate_root(root)?;
        self.exchange(Collective::Scatter, send, receive, (self.root_block_count(root), 1), root)
    }

    #[inline(always)]
    pub fn allgather(&self, send: BufferArgs, receive: BufferArgs) -> CallResult {
        let Some(hierarchy) = &self.hierarchy else {
            return self.exchange(Collective::Allgather, send, receive, (1, self.size), 0);
        };
        let (send, in_place) = send.parse_buffer_or_in_place(self, 1, true)?;
        hierarchy.allgather(self, send, receive.parse_buffer(self, self.size)?, in_place)
    }

    #[inline(always)]
    pub fn alltoall(&self, send: BufferArgs, receive: BufferArgs) -> CallResult {
        self.exchange(Collective::Alltoall, send, receive, (self.size, self.size), 0)
    }

    /// Gatherv, allgatherv (no root) and scatterv. `single` has a single block, and `per_rank` has one per rank.
    pub fn gather_or_scatter_counted(
        &self,
        collective: Collective,
        single: BufferArgs,
        per_rank: CountedArgs<impl Count>,
        root: Option<c_int>,
    ) -> CallResult {
        self.require_single_node()?;
        let root = root.map_or(Ok(self.rank), |root| self.validate_root(root))?;
        let (typed_buffer, in_place) = single.parse_buffer_or_in_place(self, 1, self.rank == root)?;
        let is_scatter = collective == Collective::Scatterv;
        let (access, per_rank_access) = if is_scatter {
            (Access::Write, Access::Read)
        } else {
            (Access::Read, Access::for_receive(in_place))
        };
        let [blocks, _] = &mut *self.blocks.borrow_mut();
        let per_rank = match self.rank == root {
            true => blocks.pack_if_needed(
                self.layer,
                per_rank.iter_typed_buffers(self)?,
                per_rank_access,
                Span::EMPTY,
            )?,
            false => blocks.pack_if_needed(self.layer, std::iter::empty(), per_rank_access, Span::EMPTY)?,
        };
        let single = PackedBuffer::new(self.layer, &typed_buffer, access, per_rank.span)?;
        let buffers = (whole_or_in_place(single.span, in_place), per_rank.buffer());
        let (send, receive) = if is_scatter { (buffers.1, buffers.0) } else { buffers };
        self.move_bytes(collective, send, receive, root)?;
        single.finish(self.layer, &typed_buffer, access).and(per_rank.finish(self.layer))
    }

    /// Alltoallv and alltoallw.
    pub fn alltoall_counted<N: Count>(&self, send: CountedArgs<N>, receive: CountedArgs<N>) -> CallResult {
        self.require_single_node()?;
        let in_place = self.is_in_place(send.address);
        let [send_blocks, receive_blocks] = &mut *self.blocks.borrow_mut();
        let to = receive_blocks.pack_if_needed(
            self.layer,
            receive.iter_typed_buffers(self)?,
            Access::for_receive(in_place),
            Span::EMPTY,
        )?;
        let from = if in_place {
            None
        } else {
            Some(send_blocks.pack_if_needed(
                self.layer,
                send.iter_typed_buffers(self)?,
                Access::Read,
                to.span,
            )?)
        };
        let send = from.as_ref().map_or(Buffer::IN_PLACE, |from| from.buffer());
        self.move_bytes(Collective::Alltoallv, send, to.buffer(), 0)?;
        to.finish(self.layer)
    }
}
