//! Reduce, and the algorithms that allreduce shares with it.

use std::iter::once;

use super::{
    AlgorithmSet, BufferCheck, Builder, Call, Candidates, Definition, Flow, Path, Patterns, Prologue, Role,
    Round, Shape, Tuning, check_reduction_buffers, hierarchical,
};
use crate::Result;
use crate::buffer::{Buffer, Span};
use crate::reduce::Representation::{Element, Partial};
use crate::schedule::{Operand, Output};
use crate::topology::compute_slice_len;
use crate::transport::{Algorithm, CellIndex, Partners};

/// Up to this many bytes read per rank, reducing all inputs is faster than a second communication step.
const FLAT_REDUCE_BYTES: usize = 16 << 10;
/// From this slice length, slicing is worth a cache-line transfer with every other rank.
const SLICE_BYTES: usize = 1 << 10;
/// Below this length, oversubscribed ranks are fastest if one of them reduces all inputs while they are cached.
const SLICED_BYTES_OVERSUBSCRIBED: usize = 256 << 10;

pub const REDUCE: Definition = Definition {
    shape: Shape { has_root: true, reduces: true, is_one_way: true, pair_splits_work: true, ..Shape::PLAIN },
    algorithms: AlgorithmSet::of(&[
        Algorithm::Flat,
        Algorithm::Inline,
        Algorithm::Tree,
        Algorithm::Sliced,
        Algorithm::Hierarchical,
    ]),
    check_buffers,
    list_costs: Some(list_costs),
    select_default: |tuning, bytes| select_algorithm(tuning, bytes, Algorithm::Flat),
    get_role: Role::collect_at_root,
    build,
};

#[inline(always)]
fn check_buffers(check: &mut BufferCheck, call: &Call) -> Result<usize> {
    if !check.plan.is_non_root() {
        return check_reduction_buffers(check, call);
    }
    check.set_send_buffer(if call.send.is_in_place() { &call.receive } else { &call.send })
}

/// The algorithm of a reduce or allreduce. Oversubscribed ranks use `unsliced` for medium lengths.
#[inline(always)]
pub(super) fn select_algorithm(tuning: &Tuning, bytes: usize, unsliced: Algorithm) -> Algorithm {
    let size = tuning.size;
    if size <= 2 || tuning.has_few_ranks() && bytes.saturating_mul(size - 1) <= FLAT_REDUCE_BYTES {
        Algorithm::Flat
    } else if tuning.oversubscribed && bytes < SLICED_BYTES_OVERSUBSCRIBED {
        unsliced
    } else if bytes / size < SLICE_BYTES {
        Algorithm::Tree
    } else {
        Algorithm::Sliced
    }
}

fn list_costs(candidates: &mut Candidates) {
    let Candidates { bytes, model, .. } = &*candidates;
    let (bytes, slice_bytes) = (*bytes, bytes / model.size as f64);
    let round = Round { reduces: true, ..model.make_all_to_one(Path::FirstCell, bytes) };
    let sliced_cost =
        estimate_slices(candidates) + model.estimate(model.make_all_to_one(Path::SecondCell, slice_bytes));
    candidates.add_direct(Algorithm::Flat, round, 1);
    candidates.add(Algorithm::Sliced, sliced_cost);
    candidates.add_tree(|costs| costs.estimate_reduction(bytes, false));
    candidates.add_hierarchical(Patterns::Mixed, |costs| costs.estimate_reduction(bytes, false));
}

/// The time in which each rank of the sliced algorithm reduces its slice.
pub(super) fn estimate_slices(Candidates { bytes, model, .. }: &Candidates) -> f64 {
    let round = model.make_alltoall(Path::Table(model.size - 1), bytes / model.size as f64);
    model.estimate(Round { reduces: true, ..round })
}

pub(super) fn build(builder: &mut Builder) {
    let plan = builder.plan;
    match plan.algorithm {
        Algorithm::Hierarchical => return hierarchical::build_reduction(builder),
        Algorithm::Tree => return build_tree(builder),
        Algorithm::Sliced => build_sliced(builder),
        _ if plan.shape.has_root => builder.add_flat_reduction(plan.is_non_root().into()),
        _ => builder.add_flat_reduction(plan.size - 1),
    }
    if builder.tuning.splits_shared_reduction() {
        builder.prologue = Prologue::Pair;
    }
}

/// Each rank reduces one slice of the vector and forwards the result as it is produced, so that all ranks share the
/// work and no byte is reduced twice.
fn build_sliced(builder: &mut Builder) {
    let (plan, flow) = (builder.plan, Flow::Reduced(builder.plan.element));
    let slice_len = compute_slice_len(plan.block, plan.size, plan.element);
    let [input, result] =
        [plan.send, plan.receive].map(|buffer| Buffer::with_equal_blocks(buffer.span(), slice_len));
    let [own, slice] =
        [input, result].map(|buffer| buffer.get_block(plan.rank, 1).as_span().unwrap_or(Span::EMPTY));
    builder.schedule.partners = Some(Partners::All);
    builder.send_blocks(&input, flow);
    if plan.is_non_root() {
        let output = Output::Stream(CellIndex::Second, builder.select_policy(flow, own.len(), 1, 1), Element);
        builder.reduce_inputs(plan.size, own, true, output);
        return;
    }
    let reduction = builder.reduce_inputs(plan.size, own, true, Output::Local(slice));
    let reader_count = if plan.shape.has_root { 0 } else { plan.size - 1 };
    let policy = builder.select_policy(Flow::Copied, slice.len(), reader_count, 1);
    builder.schedule.pipeline_with(reduction).send(CellIndex::Second, slice.into(), policy);
    builder.receive_blocks(&result, CellIndex::Second);
}

/// Leaders reduce aligned blocks of ranks on the way up to rank 0. The result is then broadcast down the same tree,
/// or sent directly to the root of a reduce. Ranks at the lowest level send raw elements, others partial results.
fn build_tree(Builder { schedule, plan, tuning, group, .. }: &mut Builder) {
    let (tree, reducer, input, result) =
        (&group.reduction_tree, plan.get_reducer(), plan.send.span(), plan.receive.span());
    let get_representation = |rank| if tree.level(rank) == 0 { Element } else { Partial };
    let select_policy = |representation| {
        let size = reducer.size(representation);
        tuning.select_policy(Flow::Reduced(size), input.len() / plan.element * size, 1, 1)
    };
    // The root of a reduce is linked to rank 0.
    let link =
        [(0, plan.root), (plan.root, 0)].into_iter().find(|&(end, other)| end == plan.rank && end != other);
    schedule.partners = Some(Partners::ReductionTree(link.map_or(plan.rank, |(_, other)| other) as u16));
    let mut producer = match tree.parent() {
        Some(parent) if get_representation(plan.rank) == Element => {
            schedule.send(CellIndex::First, input.into(), select_policy(Element).with_reader(parent))
        }
        parent => {
            let output = match (parent, link) {
                (Some(_), _) => Output::Stream(CellIndex::First, select_policy(Partial), Partial),
                (None, Some(_)) => Output::Stream(CellIndex::Second, select_policy(Element), Element),
                (None, None) => Output::Local(result),
            };
            let get_operand =
                |&child: &usize| Operand::remote(child, CellIndex::First, child, get_representation(child));
            let operands =
                once(Operand::local(plan.rank, input)).chain(tree.children().iter().map(get_operand));
            schedule.reduce((reducer, plan.size), operands, (output, input.len()))
        }
    };
    let upstream =
        if plan.shape.has_root { link.filter(|_| plan.rank != 0).map(|_| 0) } else { tree.parent() };
    if let Some(sender) = upstream {
        producer = schedule.receive(sender, CellIndex::Second, result.into());
    }
    let reader_count = if plan.shape.has_root { 0 } else { tree.children().len() };
    let policy = tuning.select_policy(Flow::Copied, result.len(), reader_count, 1);
    schedule.pipeline_with(producer).send(CellIndex::Second, result.into(), policy);
}
