//! Reduce-scatter and its v form.

use super::{
    AlgorithmSet, BufferCheck, Builder, Call, Candidates, Definition, Flow, Partition, Path, Patterns,
    RECEIVE, Role, Round, SEND, Shape, check_no_overlap, hierarchical,
};
use crate::Result;
use crate::buffer::Buffer;
use crate::transport::Algorithm;

pub const REDUCE_SCATTER: Definition = Definition {
    shape: Shape { reduces: true, scatters: true, ..Shape::PLAIN },
    algorithms: AlgorithmSet::of(&[Algorithm::Flat, Algorithm::Inline, Algorithm::Hierarchical]),
    check_buffers,
    list_costs: Some(list_costs),
    select_default: |_, _| Algorithm::Flat,
    get_role: Role::exchange_with_all,
    build,
};

pub const REDUCE_SCATTERV: Definition = REDUCE_SCATTER.with_partition(Partition::Counts);

#[inline(always)]
fn check_buffers(check: &mut BufferCheck, call: &Call) -> Result<usize> {
    let (in_place, result) = (call.send.is_in_place(), call.receive.span());
    let input = if in_place { result } else { check.check_single_block(SEND, &call.send)? };
    check.plan.send = if check.plan.shape.has_counts() {
        check.check_counts(SEND, call.receive.with_span(input), (check.plan.size, "rank"))?
    } else {
        check.check_single_block(RECEIVE, &call.receive)?;
        check.divide_into_blocks(SEND, &Buffer::whole(input))?
    };
    let own_block = check.plan.get_own_input();
    if !in_place {
        check.check_length(RECEIVE, result.len(), own_block.len())?;
        check_no_overlap(input, result)?;
    }
    (check.plan.receive, check.plan.in_place) =
        (Buffer::whole(if in_place { own_block } else { result }), in_place);
    Ok(own_block.len())
}

fn list_costs(candidates: &mut Candidates) {
    let (bytes, peer_count) = (candidates.bytes, candidates.model.size - 1);
    let round = candidates.model.make_alltoall(Path::Table(peer_count), bytes);
    candidates.add_direct(Algorithm::Flat, Round { reduces: true, ..round }, peer_count);
    candidates.add_hierarchical(Patterns::Replicating, |costs| costs.estimate_reduce_scatter(bytes));
}

fn build(builder: &mut Builder) {
    if builder.plan.algorithm == Algorithm::Hierarchical {
        return hierarchical::build_reduce_scatter(builder);
    }
    let plan = builder.plan;
    builder.send_blocks(&plan.send, Flow::Reduced(plan.element));
    builder.reduce_inputs(plan.size, plan.get_own_input(), true, builder.get_final_output());
    if plan.in_place {
        let (schedule, result) = (&mut *builder.schedule, plan.receive.span());
        schedule
            .after(schedule.list_steps())
            .copy(plan.send.span().part(0, result.len()).into(), result.into());
    }
}
