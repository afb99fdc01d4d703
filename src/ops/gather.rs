//! Gather and gatherv.

use super::{
    AlgorithmSet, BufferCheck, Builder, Call, Candidates, Definition, Partition, Path, Patterns, Role, Shape,
    allgather, hierarchical,
};
use crate::Result;
use crate::transport::{Algorithm, CellIndex};

pub const GATHER: Definition = Definition {
    shape: Shape { has_root: true, gathers: true, is_one_way: true, ..Shape::PLAIN },
    algorithms: AlgorithmSet::of(&[Algorithm::Flat, Algorithm::Inline, Algorithm::Hierarchical]),
    check_buffers,
    list_costs: Some(list_costs),
    select_default: |_, _| Algorithm::Flat,
    get_role: Role::collect_at_root,
    build,
};

pub const GATHERV: Definition = GATHER.with_partition(Partition::Counts);

#[inline(always)]
fn check_buffers(check: &mut BufferCheck, call: &Call) -> Result<usize> {
    if check.plan.is_non_root() {
        return check.set_send_buffer(&call.send);
    }
    allgather::check_buffers(check, call)
}

fn list_costs(candidates: &mut Candidates) {
    let bytes = candidates.bytes;
    candidates.add_direct(Algorithm::Flat, candidates.model.make_all_to_one(Path::FirstCell, bytes), 1);
    candidates.add_aggregating(Patterns::Mixed, |costs| costs.estimate_gather(bytes, false));
}

fn build(builder: &mut Builder) {
    if builder.plan.algorithm == Algorithm::Hierarchical {
        return hierarchical::build_with_any_counts(builder, hierarchical::build_gather);
    }
    let (plan, input) = (builder.plan, builder.plan.send.span());
    if plan.is_non_root() {
        let policy = builder.tuning.select_single_reader_policy(input.len(), plan.root);
        builder.schedule.send(CellIndex::First, input.into(), policy);
    } else {
        builder.copy_own_block(input.len());
        builder.receive_blocks(&plan.receive, CellIndex::First);
    }
}
