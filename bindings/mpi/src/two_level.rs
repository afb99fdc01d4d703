//! Collectives in two levels: shmcoll within each node, and the host between the nodes' leaders.

use std::ffi::c_int;

use shmcoll::raw::{Buffer, Span};
use shmcoll::{Collective, DataType, Op};

use crate::comm_state::CommState;
use crate::error::{CallError, CallResult, Reason};
use crate::hierarchy::Hierarchy;
use crate::host;
use crate::reduction_args::ReductionArgs;
use crate::typed_buffer::{Access, MAX_HOST_CALL_BYTES, ScratchBuffer, TypedBuffer, with_packed_buffers};

impl Hierarchy {
    pub fn barrier(&self, state: &CommState) -> CallResult {
        let node_barrier = || state.move_bytes(Collective::Barrier, Buffer::NONE, Buffer::NONE, 0);
        node_barrier()?;
        self.leaders.map_or(Ok(()), host::barrier)?;
        node_barrier()
    }

    pub fn broadcast(&self, state: &CommState, bytes: Span, root: usize) -> CallResult {
        let (node, local_root) = self.locations[root];
        if node == self.node_index {
            broadcast_within_node(state, bytes, local_root)?;
        }
        if let Some(leaders) = self.leaders {
            (0..bytes.len()).step_by(MAX_HOST_CALL_BYTES).try_for_each(|start| {
                let part = bytes.part(start, MAX_HOST_CALL_BYTES.min(bytes.len() - start));
                // SAFETY: the span is valid, and written only where it is a receive buffer.
                unsafe {
                    host::bcast(
                        part.as_ptr(),
                        part.len() as c_int,
                        state.layer.abi.byte,
                        node as c_int,
                        leaders,
                    )
                }
            })?;
        }
        if node == self.node_index { Ok(()) } else { broadcast_within_node(state, bytes, 0) }
    }

    /// Without a root, an allreduce. That is a reduce and a broadcast, because a host's own allreduce
    /// may give each leader different bits.
    pub fn reduce(
        &self,
        state: &CommState,
        arguments: ReductionArgs,
        count: i64,
        root: Option<usize>,
    ) -> CallResult {
        let ReductionArgs { operation, send, receive, in_place } = arguments;
        let (layer, layout) = (state.layer, operation.layout);
        let host_count = c_int::try_from(count).map_err(|_| CallError::Fallback(Reason::SeveralNodes))?;
        if !self.is_consecutive && host::op_commutative(operation.handle)? == 0 {
            return Err(CallError::Fallback(Reason::RankOrder));
        }
        let (node, local_root) = self.locations[root.unwrap_or(0)];
        with_packed_buffers(layer, send, receive, Access::for_receive(in_place), |from, result| {
            let input = if in_place { result } else { from };
            let packed = ScratchBuffer::new(if self.leaders.is_some() { input.len() } else { 0 })?;
            let partial = packed.span();
            operation.run(state, Collective::Reduce, Buffer::whole(input), Buffer::whole(partial), 0)?;
            if let Some(leaders) = self.leaders.filter(|_| count > 0) {
                let allocate =
                    |needed| ScratchBuffer::for_elements(layout, if needed { count as usize } else { 0 });
                let ((_local_storage, local_input), (_total, total)) =
                    (allocate(!layout.is_dense())?, allocate(node == self.node_index)?);
                let local_input = if layout.is_dense() {
                    partial.as_ptr()
                } else {
                    local_input.unpack(layer, partial).map(|()| local_input.base_address())?
                };
                // SAFETY: `local_input` has `count` elements, and so has `total` on the root.
                unsafe {
                    host::reduce(
                        local_input,
                        total.base_address(),
                        host_count,
                        layout.handle,
                        operation.handle,
                        node as c_int,
                        leaders,
                    )?
                };
                if node == self.node_index {
                    total.pack(layer, if local_root == 0 { result } else { partial })?;
                }
            }
            match root {
                None => self.broadcast(state, result, 0),
                Some(_) if node != self.node_index || local_root == 0 => Ok(()),
                Some(root) => {
                    // SAFETY: both spans are valid until the message has been sent or received.
                    let message = unsafe {
                        match self.leaders {
                            Some(_) => Op::raw_send(Buffer::whole(partial), DataType::U8, local_root, 0),
                            None if root == state.rank => {
                                Op::raw_receive(Buffer::whole(result), DataType::U8, Some(0), 0)
                            }
                            None => return Ok(()),
                        }
                    };
                    Ok(state.local.run(message).map(drop)?)
                }
            }
        })
    }

    pub fn allgather(
        &self,
        state: &CommState,
        send: TypedBuffer,
        receive: TypedBuffer,
        in_place: bool,
    ) -> CallResult {
        if receive.len() > c_int::MAX as usize {
            return Err(CallError::Fallback(Reason::SeveralNodes));
        }
        let (abi, block) = (&state.layer.abi, receive.len() / state.size);
        with_packed_buffers(state.layer, send, receive, Access::for_receive(in_place), |from, result| {
            let local_input =
                Buffer::whole(if in_place { result.part(state.rank * block, block) } else { from });
            let Some(leaders) = self.leaders else {
                state.move_bytes(Collective::Gather, local_input, Buffer::NONE, 0)?;
                return broadcast_within_node(state, result, 0);
            };
            let by_node = ScratchBuffer::new(result.len())?;
            let node_blocks = by_node
                .span()
                .part(self.starts[self.node_index] * block, self.sizes[self.node_index] * block);
            state.move_bytes(Collective::Gather, local_input, Buffer::whole(node_blocks), 0)?;
            let in_bytes =
                |ranks: &[usize]| ranks.iter().map(|ranks| (ranks * block) as c_int).collect::<Vec<_>>();
            let (lengths, offsets, all) = (in_bytes(&self.sizes), in_bytes(&self.starts), by_node.span());
            // SAFETY: the arrays have an element for each leader, and describe parts of `all`.
            unsafe {
                host::allgatherv(
                    abi.in_place,
                    0,
                    abi.byte,
                    all.as_ptr(),
                    lengths.as_ptr(),
                    offsets.as_ptr(),
                    abi.byte,
                    leaders,
                )?;
            }
            for (rank, &(node, local)) in self.locations.iter().enumerate() {
                result
                    .part(rank * block, block)
                    .copy_from(all.part((self.starts[node] + local) * block, block));
            }
            broadcast_within_node(state, result, 0)
        })
    }
}

fn broadcast_within_node(state: &CommState, bytes: Span, root: usize) -> CallResult {
    state.move_bytes(Collective::Broadcast, Buffer::NONE, Buffer::whole(bytes), root)
}
