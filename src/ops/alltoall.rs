//! Alltoall, alltoallv and alltoallw.

use super::{
    AlgorithmSet, BufferCheck, Builder, Call, Candidates, Definition, Flow, Partition, Path, Patterns,
    RECEIVE, Role, Round, SEND, Shape, Tuning, hierarchical,
};
use crate::Result;
use crate::topology::add_modulo;
use crate::transport::Algorithm;

pub const ALLTOALL: Definition = Definition {
    shape: Shape { scatters: true, gathers: true, ..Shape::PLAIN },
    algorithms: AlgorithmSet::of(&[
        Algorithm::Flat,
        Algorithm::Inline,
        Algorithm::ScatterDestination,
        Algorithm::Hierarchical,
    ]),
    check_buffers,
    list_costs: Some(list_costs),
    select_default,
    get_role: Role::exchange_with_all,
    build,
};

pub const ALLTOALLV: Definition = ALLTOALL.with_partition(Partition::Counts);
pub const ALLTOALLW: Definition = ALLTOALL.with_partition(Partition::Layouts);

#[inline(always)]
fn check_buffers(check: &mut BufferCheck, call: &Call) -> Result<usize> {
    let (receive, in_place) = (check.divide_into_blocks(RECEIVE, &call.receive)?, call.send.is_in_place());
    let (rank, element) = (check.plan.rank, check.plan.element);
    let own_len = receive.get_block(rank, element).len();
    (check.plan.send, check.plan.receive, check.plan.in_place) = (receive, receive, in_place);
    if !in_place {
        let send = check.divide_into_blocks(SEND, &call.send)?;
        check.plan.send = send;
        check.check_overlap(call)?;
        check.check_length(SEND, send.get_block(rank, element).len(), own_len)?;
    }
    Ok(own_len)
}

#[inline(always)]
fn select_default(tuning: &Tuning, _: usize) -> Algorithm {
    let exceeds_window = tuning.size > tuning.window.saturating_add(1);
    if exceeds_window && !tuning.oversubscribed { Algorithm::ScatterDestination } else { Algorithm::Flat }
}

fn list_costs(candidates: &mut Candidates) {
    let (bytes, peer_count) = (candidates.bytes, candidates.model.size - 1);
    let round =
        Round { busy_node_count: 1.0, ..candidates.model.make_alltoall(Path::Table(peer_count), bytes) };
    candidates.add_direct(select_default(candidates.model.tuning, 0), round, peer_count);
    candidates.add_aggregating(Patterns::Splitting, |costs| costs.estimate_alltoall(bytes));
}

/// The flat algorithm has all transfers in flight, and the scatter-destination algorithm a sliding window of them.
fn build(builder: &mut Builder) {
    if builder.plan.algorithm == Algorithm::Hierarchical {
        return hierarchical::build_with_any_counts(builder, hierarchical::build_alltoall);
    }
    let (plan, peer_count) = (builder.plan, builder.plan.size - 1);
    builder.copy_own_block(plan.send.span().len());
    // In place, a block can be received only once it has been sent, so all transfers must start at once.
    let is_windowed = plan.algorithm == Algorithm::ScatterDestination && !plan.in_place;
    let streams = if is_windowed { builder.tuning.window.min(peer_count) } else { peer_count };
    builder.schedule.policy.window = 2 * streams.max(1);
    if plan.in_place {
        builder.send_blocks(&plan.send, Flow::Personalized);
    }
    for distance in 1..plan.size {
        let (sender, send_step) = (add_modulo(plan.rank, distance, plan.size), peer_count - distance);
        if plan.in_place {
            builder.schedule.pipeline_with(send_step..send_step + 1);
        } else {
            builder.send_block(&plan.send, distance, Flow::Personalized, streams);
        }
        builder.receive_block(&plan.receive, sender, builder.locate_block_cell(sender));
    }
}
