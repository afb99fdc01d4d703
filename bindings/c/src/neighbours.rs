//! The neighbourhood collectives, whose buffers have a block for each destination or source.

use shmcoll::Collective::{self, *};
use shmcoll::Result;
use shmcoll::raw::Buffer;

use crate::buffers::{BlockLayout, Buffers, Counts, Input, Output};
use crate::collectives::submit;
use crate::comm::Comm;
use crate::elements::Type;
use crate::errors::Code;
use crate::requests::Form;

#[inline]
fn submit_to_neighbours(
    comm: Option<&Comm>,
    (collective, element): (Collective, Type),
    form: Form,
    build_send: impl FnOnce(&mut Buffers) -> Result<Buffer>,
    build_receive: impl FnOnce(&mut Buffers) -> Result<Buffer>,
) -> Code {
    submit(comm, (collective, element, None, 0), form, |buffers, _| {
        let comm = &comm.expect("`submit` rejects a null communicator").inner;
        buffers.rank_count = comm.destinations().len();
        let send = build_send(buffers);
        buffers.rank_count = comm.sources().len();
        [send, build_receive(buffers)]
    })
}

/// Sends `send_count` elements to every destination, and receives `count` elements from source `i` into
/// block `i` of `receive`. In all neighbourhood collectives, only the two ends of an edge must agree on its
/// length, the block of `SHMCOLL_NO_RANK` is not accessed, and no buffer may be in place.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_neighbour_allgather(
    comm: Option<&Comm>,
    send: Input,
    send_count: usize,
    receive: Output,
    count: usize,
    r#type: Type,
    form: Form,
) -> Code {
    submit_to_neighbours(
        comm,
        (NeighbourAllgather, r#type),
        form,
        |buffers| buffers.single_block(send, send_count),
        |buffers| buffers.block_per_rank(receive, count),
    )
}

/// A neighbour allgather with a count and a displacement for each source.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_neighbour_allgatherv(
    comm: Option<&Comm>,
    send: Input,
    send_count: usize,
    receive: Output,
    counts: Counts,
    displacements: Counts,
    r#type: Type,
    form: Form,
) -> Code {
    submit_to_neighbours(
        comm,
        (NeighbourAllgatherv, r#type),
        form,
        |buffers| buffers.single_block(send, send_count),
        |buffers| buffers.counted(receive, counts, displacements),
    )
}

/// Sends block `i` of `send`, of `send_count` elements, to destination `i`, and receives `count` elements
/// from source `i` into block `i` of `receive`.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_neighbour_alltoall(
    comm: Option<&Comm>,
    send: Input,
    send_count: usize,
    receive: Output,
    count: usize,
    r#type: Type,
    form: Form,
) -> Code {
    submit_to_neighbours(
        comm,
        (NeighbourAlltoall, r#type),
        form,
        |buffers| buffers.block_per_rank(send, send_count),
        |buffers| buffers.block_per_rank(receive, count),
    )
}

/// A neighbour alltoall with a count and a displacement for each destination and each source.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_neighbour_alltoallv(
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
    submit_to_neighbours(
        comm,
        (NeighbourAlltoallv, r#type),
        form,
        |buffers| buffers.counted(send, send_counts, send_displacements),
        |buffers| buffers.counted(receive, counts, displacements),
    )
}

/// A neighbour alltoall with a layout for each destination and each source. `send` and `receive` may be the
/// same array if no receive block overlaps another block, as in a halo exchange.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmcoll_neighbour_alltoallw(
    comm: Option<&Comm>,
    send: Input,
    send_layouts: *const BlockLayout,
    receive: Output,
    layouts: *const BlockLayout,
    r#type: Type,
    form: Form,
) -> Code {
    submit_to_neighbours(
        comm,
        (NeighbourAlltoallw, r#type),
        form,
        // SAFETY: the header requires a layout for each destination.
        |buffers| unsafe { buffers.laid_out(send, send_layouts) },
        // SAFETY: the header requires a layout for each source.
        |buffers| unsafe { buffers.laid_out(receive, layouts) },
    )
}
