//! The reduction collectives.

use std::ffi::c_int;

use shmcoll::Collective;
use shmcoll::raw::{Buffer, Call, Indices};

use crate::blocks::{Count, slice_from_raw};
use crate::builtin::Builtin;
use crate::comm_state::CommState;
use crate::error::{BAD_ARGUMENT, CallResult};
use crate::host::Handle;
use crate::operation::Operation;
use crate::reduction_args::ReductionArgs;
use crate::typed_buffer::{Access, TypedBuffer, try_contiguous_span, with_packed_buffers};

/// The unvalidated arguments common to all reductions.
pub struct Operands {
    send: *mut u8,
    receive: *mut u8,
    datatype: Handle,
    op: Handle,
}

impl Operands {
    /// # Safety
    /// The arguments must meet MPI's requirements for the collective that uses the result.
    #[inline]
    pub unsafe fn new(send: *mut u8, receive: *mut u8, datatype: Handle, op: Handle) -> Self {
        Self { send, receive, datatype, op }
    }

    /// Replaces `MPI_IN_PLACE` with the receive buffer. The result then goes through a copy, so the rest of the
    /// buffer is unchanged, which programs rely on after a reduce-scatter.
    #[inline]
    fn out_of_place(self, state: &CommState) -> Self {
        Self { send: if state.is_in_place(self.send) { self.receive } else { self.send }, ..self }
    }

    /// Builds the call if it is on one node, with simple buffers, a dense predefined type and a built-in
    /// reducer. The rank sends `blocks.0 * count` elements and receives `blocks.1 * count`.
    #[inline(always)]
    fn try_fast_path(
        &self,
        state: &CommState,
        collective: Collective,
        count: i64,
        blocks: (usize, usize),
        root: usize,
    ) -> CallResult<Option<Call>> {
        let builtin = if state.hierarchy.is_none() {
            state.builtin_cache.find(state.layer, self.datatype, self.op)?
        } else {
            None
        };
        let Some(Builtin { element, size, padded: false, reducer: reducer @ Some(_), .. }) = builtin else {
            return Ok(None);
        };
        // SAFETY: by the contract of `new`.
        let bytes =
            |address, blocks| unsafe { try_contiguous_span(state.layer, address, count, size, blocks) };
        let Some(to) = bytes(self.receive, blocks.1) else { return Ok(None) };
        let send = match bytes(self.send, blocks.0) {
            Some(from) if !from.overlaps(to) => Buffer::whole(from),
            None if blocks == (1, 1) && state.is_in_place(self.send) => Buffer::IN_PLACE,
            _ => return Ok(None),
        };
        Ok(Some(Call { collective, element, send, receive: Buffer::whole(to), root, reducer }))
    }

    /// Validates the arguments of a rank that sends `input_count` elements and receives `result_count`, if any.
    #[inline(always)]
    fn validate(
        &self,
        state: &CommState,
        input_count: i64,
        result_count: Option<i64>,
    ) -> CallResult<ReductionArgs> {
        let operation = Operation::new(state, self.datatype, self.op)?;
        // SAFETY: by the contract of `new`.
        let typed_buffer =
            |address, count| unsafe { TypedBuffer::new(state.layer, address, count, operation.layout) };
        let in_place = result_count.is_some() && state.is_in_place(self.send);
        let (input_count, result_count) =
            if in_place { (0, input_count) } else { (input_count, result_count.unwrap_or(0)) };
        Ok(ReductionArgs {
            send: typed_buffer(self.send, input_count)?,
            receive: typed_buffer(self.receive, result_count)?,
            in_place,
            operation,
        })
    }
}

impl CommState {
    /// A reduce, or without a root an allreduce.
    #[inline(always)]
    pub fn reduce(&self, operands: Operands, count: impl Count, root: Option<c_int>) -> CallResult {
        let (count, root) = (count.into(), root.map(|root| self.validate_root(root)).transpose()?);
        let blocks = (1, usize::from(root.is_none_or(|root| root == self.rank)));
        let collective = if root.is_some() { Collective::Reduce } else { Collective::Allreduce };
        match operands.try_fast_path(self, collective, count, blocks, root.unwrap_or(0))? {
            // SAFETY: by the contract of `Operands::new`.
            Some(call) => unsafe { self.run(call) },
            // Rebuilt, so that the fast path keeps its arguments in registers.
            None => self.reduce_slow_path(collective, Operands { ..operands }, count, root),
        }
    }

    #[inline(never)]
    fn reduce_slow_path(
        &self,
        collective: Collective,
        operands: Operands,
        count: i64,
        root: Option<usize>,
    ) -> CallResult {
        let arguments =
            operands.validate(self, count, root.is_none_or(|root| root == self.rank).then_some(count))?;
        match &self.hierarchy {
            None => arguments.run(self, collective, root.unwrap_or(0)),
            Some(hierarchy) => hierarchy.reduce(self, arguments, count, root),
        }
    }

    #[inline(always)]
    pub fn scan(&self, collective: Collective, operands: Operands, count: impl Count) -> CallResult {
        self.require_single_node()?;
        let count = count.into();
        if collective == Collective::Scan || self.rank > 0 {
            return operands.validate(self, count, Some(count))?.run(self, collective, 0);
        }
        // Rank 0 of an exscan has no result, and need not have a receive buffer.
        let ReductionArgs { operation, send, .. } =
            operands.out_of_place(self).validate(self, count, None)?;
        with_packed_buffers(self.layer, send, TypedBuffer::EMPTY, Access::Read, |input, _| {
            operation.run(self, collective, Buffer::IN_PLACE, Buffer::whole(input), 0)
        })
    }

    #[inline(always)]
    pub fn reduce_scatter_block(&self, operands: Operands, count: impl Count) -> CallResult {
        self.require_single_node()?;
        match operands.try_fast_path(self, Collective::ReduceScatter, count.into(), (self.size, 1), 0)? {
            // SAFETY: by the contract of `Operands::new`.
            Some(call) => unsafe { self.run(call) },
            None => self.reduce_scatter_slow_path(Operands { ..operands }, count.into()),
        }
    }

    #[inline(never)]
    fn reduce_scatter_slow_path(&self, operands: Operands, count: i64) -> CallResult {
        let total = count.checked_mul(self.size as i64).ok_or(BAD_ARGUMENT)?;
        operands.out_of_place(self).validate(self, total, Some(count))?.run(
            self,
            Collective::ReduceScatter,
            0,
        )
    }

    /// # Safety
    /// `counts` must be null or have an element for each rank.
    pub unsafe fn reduce_scatter<N: Count>(&self, operands: Operands, counts: *const N) -> CallResult {
        self.require_single_node()?;
        // SAFETY: guaranteed by the caller, which holds until the call returns.
        let (counts, indices) =
            unsafe { slice_from_raw(counts, self.size).map(|counts| (counts, Indices::new(counts)))? };
        let add = |total: i64, &count: &N| total.checked_add(count.into()).filter(|&sum| sum >= total);
        let total = counts.iter().try_fold(0, add).ok_or(BAD_ARGUMENT)?;
        let ReductionArgs { operation, send, receive, .. } =
            operands.out_of_place(self).validate(self, total, Some(counts[self.rank].into()))?;
        with_packed_buffers(self.layer, send, receive, Access::Write, |from, to| {
            let (send, receive) = (Buffer::whole(from), Buffer::packed(to, indices));
            operation.run(self, Collective::ReduceScatterv, send, receive, 0)
        })
    }
}
