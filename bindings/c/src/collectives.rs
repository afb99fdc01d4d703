//! The collectives. Each converts its arguments to a send and a receive buffer.

use std::ffi::c_int;

use shmcoll::Collective::{self, *};
use shmcoll::raw::{Buffer, Call};
use shmcoll::{Op, Result};

use crate::buffers::{BlockLayout, Buffers, Counts, Input, Output, UserBuffer};
use crate::comm::{Comm, with_comm};
use crate::elements::{Operation, SHMCOLL_U8, Type, get_reducer};
use crate::errors::{Code, to_non_negative};
use crate::requests::Form;

const NONE: Result<Buffer> = Ok(Buffer::NONE);

/// `build_buffers` takes the caller's rank, and returns the send and receive buffers.
#[inline]
pub fn submit(
    comm: Option<&Comm>,
    (collective, element, op, root): (Collective, Type, Option<Operation>, c_int),
    form: Form,
    build_buffers: impl FnOnce(&mut Buffers, c_int) -> [Result<Buffer>; 2],
) -> Code {
    with_comm(comm, |comm| {
        let build = || {
            let (mut buffers, root) = (Buffers::new(element, comm.size())?, to_non_negative(root, "root")?);
            let ([send, receive], element) =
                (build_buffers(&mut buffers, comm.rank() as c_int), buffers.element);
            let reducer =
                op.map(|op| get_reducer(op, element, &mut buffers.retained.operation)).transpose()?;
            let call = Call { collective, element, send: send?, receive: receive?, root, reducer };
            // SAFETY: the header's contract covers the caller's memory, and `retained` owns the rest.
            Ok((unsafe { Op::raw_collective(call) }, buffers.retained))
        };
        // Peers wait for this rank, so an error must fail the communicator.
        form.submit(comm, build).map(drop).map_err(|error| comm.fail(error))
    })
}

/// Completes on each rank once all ranks have started it.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_barrier(comm: Option<&Comm>, form: Form) -> Code {
    submit(comm, (Barrier, SHMCOLL_U8, None, 0), form, |_, _| [NONE, NONE])
}

/// Copies the root's `buffer` into every other rank's.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_broadcast(
    comm: Option<&Comm>,
    buffer: Output,
    count: usize,
    r#type: Type,
    root: c_int,
    form: Form,
) -> Code {
    submit(comm, (Broadcast, r#type, None, root), form, |buffers, _| {
        [NONE, buffers.single_block(buffer, count)]
    })
}

/// A broadcast whose receivers do not know the root. Every rank starts it, and one of them, at any
/// later time, calls `shmcoll_become_root`. The status names that rank. `SHMCOLL_BLOCKING` is rejected.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_broadcast_any_root(
    comm: Option<&Comm>,
    buffer: Output,
    count: usize,
    r#type: Type,
    form: Form,
) -> Code {
    submit(comm, (AnyRootBroadcast, r#type, None, 0), form, |buffers, _| {
        let span = UserBuffer::from(buffer).span(count, buffers.element.size());
        buffers.retained.any_root_buffer = span.as_ref().ok().copied();
        [NONE, span.map(Buffer::whole)]
    })
}

/// Gathers each rank's `count` elements into its block of the root's `receive`. The root may send in place.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_gather(
    comm: Option<&Comm>,
    send: Input,
    receive: Output,
    count: usize,
    r#type: Type,
    root: c_int,
    form: Form,
) -> Code {
    submit(comm, (Gather, r#type, None, root), form, |buffers, rank| {
        [
            buffers.single_block(send, count),
            if rank == root { buffers.block_per_rank(receive, count) } else { NONE },
        ]
    })
}

/// A gather of blocks of different lengths. Only the root's arrays are read.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_gatherv(
    comm: Option<&Comm>,
    send: Input,
    count: usize,
    receive: Output,
    counts: Counts,
    displacements: Counts,
    r#type: Type,
    root: c_int,
    form: Form,
) -> Code {
    submit(comm, (Gatherv, r#type, None, root), form, |buffers, rank| {
        [
            buffers.single_block(send, count),
            if rank == root { buffers.counted(receive, counts, displacements) } else { NONE },
        ]
    })
}

/// Sends each rank its `count` elements of the root's `send`. The root may receive in place.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_scatter(
    comm: Option<&Comm>,
    send: Input,
    receive: Output,
    count: usize,
    r#type: Type,
    root: c_int,
    form: Form,
) -> Code {
    submit(comm, (Scatter, r#type, None, root), form, |buffers, rank| {
        [
            if rank == root { buffers.block_per_rank(send, count) } else { NONE },
            buffers.single_block(receive, count),
        ]
    })
}

/// A scatter of blocks of different lengths. Only the root's arrays are read.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_scatterv(
    comm: Option<&Comm>,
    send: Input,
    counts: Counts,
    displacements: Counts,
    receive: Output,
    count: usize,
    r#type: Type,
    root: c_int,
    form: Form,
) -> Code {
    submit(comm, (Scatterv, r#type, None, root), form, |buffers, rank| {
        [
            if rank == root { buffers.counted(send, counts, displacements) } else { NONE },
            buffers.single_block(receive, count),
        ]
    })
}

/// A gather to every rank. `send` may be in place.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_allgather(
    comm: Option<&Comm>,
    send: Input,
    receive: Output,
    count: usize,
    r#type: Type,
    form: Form,
) -> Code {
    submit(comm, (Allgather, r#type, None, 0), form, |buffers, _| {
        [buffers.single_block(send, count), buffers.block_per_rank(receive, count)]
    })
}

/// An allgather of blocks of different lengths.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_allgatherv(
    comm: Option<&Comm>,
    send: Input,
    count: usize,
    receive: Output,
    counts: Counts,
    displacements: Counts,
    r#type: Type,
    form: Form,
) -> Code {
    submit(comm, (Allgatherv, r#type, None, 0), form, |buffers, _| {
        [buffers.single_block(send, count), buffers.counted(receive, counts, displacements)]
    })
}

/// Block `j` of rank `i`'s `send` becomes block `i` of rank `j`'s `receive`. A block has `count`
/// elements. `send` may be in place.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_alltoall(
    comm: Option<&Comm>,
    send: Input,
    receive: Output,
    count: usize,
    r#type: Type,
    form: Form,
) -> Code {
    submit(comm, (Alltoall, r#type, None, 0), form, |buffers, _| {
        [buffers.block_per_rank(send, count), buffers.block_per_rank(receive, count)]
    })
}

/// An alltoall of blocks of different lengths.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_alltoallv(
    comm: Option<&Comm>,
    send: Input,
    send_counts: Counts,
    send_displacements: Counts,
    receive: Output,
    counts: Counts,
    displacements: Counts,
    r#type: Type,
    form: Form,
) -> Code {
    submit(comm, (Alltoallv, r#type, None, 0), form, |buffers, _| {
        [
            buffers.counted(send, send_counts, send_displacements),
            buffers.counted(receive, counts, displacements),
        ]
    })
}

/// An alltoall with a layout for each rank on each side.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmcoll_alltoallw(
    comm: Option<&Comm>,
    send: Input,
    send_layouts: *const BlockLayout,
    receive: Output,
    layouts: *const BlockLayout,
    r#type: Type,
    form: Form,
) -> Code {
    submit(comm, (Alltoallw, r#type, None, 0), form, |buffers, _| {
        // SAFETY: the header requires a layout for each rank.
        unsafe { [buffers.laid_out(send, send_layouts), buffers.laid_out(receive, layouts)] }
    })
}

/// Reduces all ranks' `send`, element by element, into the root's `receive`. In place, a rank's input
/// is its `receive`.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_reduce(
    comm: Option<&Comm>,
    send: Input,
    receive: Output,
    count: usize,
    r#type: Type,
    op: Operation,
    root: c_int,
    form: Form,
) -> Code {
    submit(comm, (Reduce, r#type, Some(op), root), form, |buffers, rank| {
        let used = rank == root || UserBuffer::from(send).is_in_place();
        [buffers.single_block(send, count), if used { buffers.single_block(receive, count) } else { NONE }]
    })
}

/// A reduce whose result, with the same bits, goes to every rank.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_allreduce(
    comm: Option<&Comm>,
    send: Input,
    receive: Output,
    count: usize,
    r#type: Type,
    op: Operation,
    form: Form,
) -> Code {
    submit(comm, (Allreduce, r#type, Some(op), 0), form, |buffers, _| {
        [buffers.single_block(send, count), buffers.single_block(receive, count)]
    })
}

/// Reduces blocks of `count` elements, and scatters one to each rank. In place, `receive` holds all the
/// input and the result goes to its start.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_reduce_scatter(
    comm: Option<&Comm>,
    send: Input,
    receive: Output,
    count: usize,
    r#type: Type,
    op: Operation,
    form: Form,
) -> Code {
    submit(comm, (ReduceScatter, r#type, Some(op), 0), form, |buffers, _| {
        [
            buffers.block_per_rank(send, count),
            if UserBuffer::from(send).is_in_place() {
                buffers.block_per_rank(receive, count)
            } else {
                buffers.single_block(receive, count)
            },
        ]
    })
}

/// A reduce-scatter in which rank `i` gets `counts[i]` elements.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_reduce_scatterv(
    comm: Option<&Comm>,
    send: Input,
    receive: Output,
    counts: Counts,
    r#type: Type,
    op: Operation,
    form: Form,
) -> Code {
    submit(comm, (ReduceScatterv, r#type, Some(op), 0), form, |buffers, rank| {
        let counts = match counts.as_slice(buffers.rank_count, "the array of counts") {
            Ok(counts) => counts,
            Err(error) => return [Err(error), NONE],
        };
        let total = (0..buffers.rank_count).map(|peer| counts.get(peer)).fold(0, usize::saturating_add);
        let len = if UserBuffer::from(send).is_in_place() { total } else { counts.get(rank as usize) };
        let span = UserBuffer::from(receive).span(len, buffers.element.size());
        [buffers.single_block(send, total), span.map(|span| Buffer::packed(span, counts.indices()))]
    })
}

/// Inclusive prefix reduction: each rank receives the reduction of its own input and those of all lower ranks.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_scan(
    comm: Option<&Comm>,
    send: Input,
    receive: Output,
    count: usize,
    r#type: Type,
    op: Operation,
    form: Form,
) -> Code {
    submit(comm, (Scan, r#type, Some(op), 0), form, |buffers, _| {
        [buffers.single_block(send, count), buffers.single_block(receive, count)]
    })
}

/// Exclusive prefix reduction: each rank receives the reduction of the inputs of all lower ranks. Rank 0's
/// `receive` is unchanged.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_exscan(
    comm: Option<&Comm>,
    send: Input,
    receive: Output,
    count: usize,
    r#type: Type,
    op: Operation,
    form: Form,
) -> Code {
    submit(comm, (Exscan, r#type, Some(op), 0), form, |buffers, _| {
        [buffers.single_block(send, count), buffers.single_block(receive, count)]
    })
}
