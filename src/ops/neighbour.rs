//! The neighbourhood collectives. A rank reads, wakes and waits for only its neighbours.
//!
//! As in MPI, only the two ends of an edge must agree on its length, so the signature has none.

use super::{
    AlgorithmSet, BufferCheck, Builder, Call, Definition, Flow, Partition, RECEIVE, Role, SEND, Shape,
};
use crate::buffer::Buffer;
use crate::topology::{Edge, Neighbours};
use crate::transport::{Algorithm, CellIndex, Partners};
use crate::{Error, Result};

pub const NEIGHBOUR_ALLGATHER: Definition = Definition {
    shape: Shape { gathers: true, ..Shape::PLAIN },
    algorithms: AlgorithmSet::of(&[Algorithm::Flat]),
    check_buffers,
    list_costs: None,
    select_default: |_, _| Algorithm::Flat,
    get_role: |_| Role::SEND_ONLY,
    build,
};

pub const NEIGHBOUR_ALLTOALL: Definition =
    Definition { shape: Shape { scatters: true, gathers: true, ..Shape::PLAIN }, ..NEIGHBOUR_ALLGATHER };

pub const NEIGHBOUR_ALLGATHERV: Definition = NEIGHBOUR_ALLGATHER.with_partition(Partition::Counts);
pub const NEIGHBOUR_ALLTOALLV: Definition = NEIGHBOUR_ALLTOALL.with_partition(Partition::Counts);
pub const NEIGHBOUR_ALLTOALLW: Definition = NEIGHBOUR_ALLTOALL.with_partition(Partition::Layouts);

fn check_buffers(check: &mut BufferCheck, call: &Call) -> Result<usize> {
    let Some(Neighbours { sources, destinations, loops, .. }) = &check.group.neighbours else {
        return Err(Error::invalid("the communicator has no Cartesian or graph topology"));
    };
    check.plan.send = match check.plan.shape.scatters {
        true => check.divide_among(SEND, &call.send, (destinations.len(), "neighbour"))?,
        false => Buffer::whole(check.check_single_block(SEND, &call.send)?),
    };
    check.plan.receive = check.divide_among(RECEIVE, &call.receive, (sources.len(), "neighbour"))?;
    for &(send_block, receive_block) in loops {
        let (source, destination) =
            (check.plan.get_send_block(send_block), check.plan.get_receive_block(receive_block));
        check.check_length(SEND, source.len(), destination.len())?;
    }
    check.check_overlap(call).map(|()| 0)
}

fn build(builder: &mut Builder) {
    let (plan, group) = (builder.plan, builder.group);
    let Neighbours { outgoing, incoming, loops, .. } =
        group.neighbours.as_ref().expect("the call was checked");
    builder.schedule.partners = Some(Partners::Neighbours);
    builder.schedule.policy = builder.tuning.select_schedule_policy(outgoing.len());
    if plan.shape.scatters {
        for &Edge { peer, block, cell } in outgoing {
            builder.send_to(
                peer,
                CellIndex::Table(cell),
                plan.get_send_block(block),
                Flow::Personalized,
                outgoing.len(),
            );
        }
    } else {
        let policy = builder.select_policy(Flow::Copied, plan.send.span().len(), outgoing.len(), 1);
        builder.schedule.send(CellIndex::First, plan.send.span().into(), policy);
    }
    for &(send_block, receive_block) in loops {
        builder.schedule.copy(plan.get_receive_block(receive_block), plan.get_send_block(send_block));
    }
    for &Edge { peer, block, cell } in incoming {
        let cell = if plan.shape.scatters { CellIndex::Table(cell) } else { CellIndex::First };
        builder.receive_from(peer, cell, plan.get_receive_block(block));
    }
}
