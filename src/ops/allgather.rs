//! Allgather and allgatherv.

use super::{
    AlgorithmSet, BufferCheck, Builder, Call, Candidates, Definition, Flow, Partition, Path, Patterns,
    RECEIVE, Role, SEND, Shape, hierarchical,
};
use crate::Result;
use crate::buffer::Buffer;
use crate::transport::{Algorithm, CellIndex};

/// For the own block, the send buffer counts as this many times shorter. That block then bypasses the caches from
/// a greater length than the others, since switching all blocks at once would be too steep a change.
const OWN_BLOCK_DISCOUNT: usize = 4;

pub const ALLGATHER: Definition = Definition {
    shape: Shape { gathers: true, ..Shape::PLAIN },
    algorithms: AlgorithmSet::of(&[Algorithm::Flat, Algorithm::Inline, Algorithm::Hierarchical]),
    check_buffers,
    list_costs: Some(list_costs),
    select_default: |_, _| Algorithm::Flat,
    get_role: Role::exchange_with_all,
    build,
};

pub const ALLGATHERV: Definition = ALLGATHER.with_partition(Partition::Counts);

#[inline(always)]
pub(super) fn check_buffers(check: &mut BufferCheck, call: &Call) -> Result<usize> {
    check.plan.receive = check.divide_into_blocks(RECEIVE, &call.receive)?;
    let own_block = check.check_own_block(SEND, &call.send, check.plan.get_receive_block(check.plan.rank))?;
    check.plan.send = Buffer::whole(own_block);
    check.check_overlap(call).map(|()| own_block.len())
}

fn list_costs(candidates: &mut Candidates) {
    let bytes = candidates.bytes;
    candidates.add_direct(Algorithm::Flat, candidates.model.make_allgather(Path::FirstCell, bytes), 1);
    candidates.add_hierarchical(Patterns::Mixed, |costs| costs.estimate_gather(bytes, true));
}

fn build(builder: &mut Builder) {
    if builder.plan.algorithm == Algorithm::Hierarchical {
        return hierarchical::build_allgather(builder);
    }
    let (plan, input) = (builder.plan, builder.plan.send.span());
    builder.copy_own_block(input.len() / OWN_BLOCK_DISCOUNT);
    let policy = builder.select_policy(Flow::Copied, input.len(), plan.size - 1, 1);
    builder.schedule.send(CellIndex::First, input.into(), policy);
    builder.receive_blocks(&plan.receive, CellIndex::First);
}
