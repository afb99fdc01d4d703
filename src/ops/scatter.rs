//! Scatter and scatterv.

use super::{
    AlgorithmSet, BufferCheck, Builder, Call, Candidates, Definition, Flow, Partition, Path, Patterns, Plan,
    RECEIVE, Role, SEND, Shape, hierarchical,
};
use crate::Result;
use crate::buffer::Buffer;
use crate::transport::Algorithm;

pub const SCATTER: Definition = Definition {
    shape: Shape { has_root: true, scatters: true, is_one_way: true, ..Shape::PLAIN },
    algorithms: AlgorithmSet::of(&[Algorithm::Flat, Algorithm::Inline, Algorithm::Hierarchical]),
    check_buffers,
    list_costs: Some(list_costs),
    select_default: |_, _| Algorithm::Flat,
    get_role,
    build,
};

pub const SCATTERV: Definition = SCATTER.with_partition(Partition::Counts);

#[inline(always)]
fn check_buffers(check: &mut BufferCheck, call: &Call) -> Result<usize> {
    if check.plan.is_non_root() {
        return check.set_receive_buffer(&call.receive);
    }
    check.plan.send = check.divide_into_blocks(SEND, &call.send)?;
    let own_block =
        check.check_own_block(RECEIVE, &call.receive, check.plan.get_send_block(check.plan.rank))?;
    check.plan.receive = Buffer::whole(own_block);
    check.check_overlap(call).map(|()| own_block.len())
}

#[inline(always)]
fn get_role(plan: &Plan) -> Role {
    if plan.is_non_root() {
        Role::receive_from_root(plan)
    } else {
        Role { uses_own_block: true, ..Role::SEND_ONLY }
    }
}

fn list_costs(candidates: &mut Candidates) {
    let (bytes, peer_count) = (candidates.bytes, candidates.model.size - 1);
    candidates.add_direct(
        Algorithm::Flat,
        candidates.model.make_scatter(Path::Table(peer_count), bytes),
        peer_count,
    );
    candidates.add_aggregating(Patterns::Leading, |costs| costs.estimate_scatter(bytes));
}

fn build(builder: &mut Builder) {
    if builder.plan.algorithm == Algorithm::Hierarchical {
        return hierarchical::build_with_any_counts(builder, hierarchical::build_scatter);
    }
    let plan = builder.plan;
    if plan.is_non_root() {
        builder.receive_block(&plan.receive, plan.root, builder.locate_block_cell(plan.root));
    } else {
        builder.copy_own_block(plan.send.span().len());
        builder.send_blocks(&plan.send, Flow::Personalized);
    }
}
