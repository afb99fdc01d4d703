//! Scan, and exscan, whose result leaves out the rank's own input.

use smallvec::SmallVec;

use super::{AlgorithmSet, Builder, Definition, Flow, Plan, Role, Shape, check_reduction_buffers};
use crate::reduce::Representation::Partial;
use crate::schedule::{Operand, Output};
use crate::topology::fenwick;
use crate::transport::{Algorithm, CellIndex};

/// An inline transfer is visible only when complete, so a total up to this length must not wait for room in a ring.
const MAX_INLINE_BYTES: usize = crate::transport::Geometry::WORLD.overflow_bytes;

pub const SCAN: Definition = Definition {
    shape: Shape { reduces: true, is_one_way: true, ..Shape::PLAIN },
    algorithms: AlgorithmSet::of(&[Algorithm::Flat, Algorithm::Inline, Algorithm::Tree]),
    check_buffers: check_reduction_buffers,
    list_costs: None,
    select_default: |tuning, _| if tuning.has_few_ranks() { Algorithm::Flat } else { Algorithm::Tree },
    get_role: |plan| get_role(plan, true),
    build,
};

pub const EXSCAN: Definition = Definition { get_role: |plan| get_role(plan, false), ..SCAN };

#[inline(always)]
fn get_role(plan: &Plan, is_inclusive: bool) -> Role {
    Role { sends: plan.rank < plan.size - 1, sources: 0..plan.rank, uses_own_block: is_inclusive }
}

/// The tree algorithm uses a Fenwick tree, so that no rank reads more than `2 log P` inputs. Each rank publishes the
/// total of the largest aligned block of ranks that ends with it, and any prefix consists of a few such blocks.
fn build(builder: &mut Builder) {
    let Builder { schedule, plan, tuning, .. } = builder;
    if plan.algorithm != Algorithm::Tree {
        return builder.add_flat_reduction(builder.plan.size - 1 - builder.plan.rank);
    }
    let (rank, reducer, input) = (plan.rank, plan.get_reducer(), plan.send.span());
    let block_ends: SmallVec<usize, 16> = fenwick::prefix_block_ends(rank).collect();
    let list_operands = |block_count: usize, is_inclusive: bool| {
        let get_total = |&end: &usize| Operand::remote(end, CellIndex::First, end & (end + 1), Partial);
        let totals = block_ends[..block_count].iter().rev().map(get_total);
        totals.chain(is_inclusive.then(|| Operand::local(rank, input)))
    };
    if let read_count @ 1.. = fenwick::count_total_reads(rank, plan.size) {
        let (size, len) = (reducer.size(Partial), plan.block / plan.element * reducer.size(Partial));
        let mut policy = tuning.select_policy(Flow::Reduced(size), len, read_count, 1);
        policy.is_contiguous = len <= MAX_INLINE_BYTES;
        let operands = list_operands(fenwick::count_inner_blocks(rank), true);
        let output = Output::Stream(CellIndex::First, policy, Partial);
        schedule.reduce((reducer, rank + 1), operands, (output, input.len()));
    }
    if let rank_count @ 1.. = rank + usize::from(plan.role.uses_own_block) {
        // The total comes first, since other ranks wait for it. In place, the result also overwrites its input.
        schedule.pipeline_with(schedule.list_steps());
        let (operands, output) =
            (list_operands(block_ends.len(), plan.role.uses_own_block), Output::Local(plan.receive.span()));
        schedule.reduce((reducer, rank_count), operands, (output, input.len()));
    }
}
