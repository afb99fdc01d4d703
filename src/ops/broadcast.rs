//! Broadcast, any-root broadcast and the internal preamble. Each takes only the receive buffer.

use super::{
    AlgorithmSet, BufferCheck, Builder, Call, Candidates, Definition, Flow, Path, Patterns, Prologue, Role,
    Round, Shape, Tuning, hierarchical,
};
use crate::Result;
use crate::transport::{Algorithm, CellIndex, Partners};

/// From this length, many ranks that alternate between caches gain from a scatter-allgather. Ranks that fill
/// caches in order do not: the last doubling step reads the same half into one cache many times.
const SCATTER_ALLGATHER_BYTES: usize = 64 << 10;

pub const BROADCAST: Definition = Definition {
    shape: Shape { has_root: true, is_one_way: true, pair_splits_work: true, ..Shape::PLAIN },
    algorithms: AlgorithmSet::of(&[
        Algorithm::Flat,
        Algorithm::Inline,
        Algorithm::Tree,
        Algorithm::ScatterAllgather,
        Algorithm::Hierarchical,
    ]),
    check_buffers,
    list_costs: Some(list_costs),
    select_default,
    get_role: |plan| if plan.is_non_root() { Role::receive_from_root(plan) } else { Role::SEND_ONLY },
    build,
};

/// The internal broadcast of a length or an address.
pub const PREAMBLE: Definition = Definition {
    algorithms: AlgorithmSet::of(&[
        Algorithm::Flat,
        Algorithm::Inline,
        Algorithm::Tree,
        Algorithm::Hierarchical,
    ]),
    ..BROADCAST
};

pub const ANY_ROOT_BROADCAST: Definition = Definition {
    shape: Shape::PLAIN,
    algorithms: AlgorithmSet::of(&[Algorithm::ScatterAllgather, Algorithm::Hierarchical]),
    list_costs: Some(list_hierarchical_costs),
    select_default: |_, _| Algorithm::ScatterAllgather,
    build: |builder| builder.prologue = Prologue::FindRoot,
    ..BROADCAST
};

#[inline(always)]
fn check_buffers(check: &mut BufferCheck, call: &Call) -> Result<usize> {
    check.set_receive_buffer(&call.receive).inspect(|_| check.plan.send = check.plan.receive)
}

#[inline(always)]
fn select_default(tuning: &Tuning, bytes: usize) -> Algorithm {
    if tuning.has_few_ranks() || tuning.oversubscribed {
        Algorithm::Flat
    } else if !tuning.interleaved || bytes < SCATTER_ALLGATHER_BYTES {
        Algorithm::Tree
    } else {
        Algorithm::ScatterAllgather
    }
}

fn list_costs(candidates: &mut Candidates) {
    let bytes = candidates.bytes;
    // The root stages each chunk while the others read the last.
    let write_count = (candidates.model.tuning.long_chunk_bytes as f64 / bytes).min(1.0);
    candidates.add_direct(
        Algorithm::Flat,
        Round { write_count, ..candidates.model.make_broadcast(Path::FirstCell, bytes) },
        1,
    );
    candidates.add_tree(|costs| costs.estimate_broadcast(bytes));
    list_hierarchical_costs(candidates);
}

/// A pattern in which levels split is a scatter-allgather among the domains of each.
fn list_hierarchical_costs(candidates: &mut Candidates) {
    let bytes = candidates.bytes;
    candidates.add_hierarchical(Patterns::Mixed, |costs| costs.estimate_broadcast(bytes));
}

/// All ranks read from the root, or each forwards every chunk along the tree of leaders as soon as it has it.
pub(super) fn build(builder: &mut Builder) {
    if builder.plan.algorithm == Algorithm::Hierarchical {
        return hierarchical::build_broadcast(builder);
    }
    let Builder { schedule, plan, tuning, group, .. } = builder;
    let (buffer, tree) = (plan.receive.span(), &group.locality_tree);
    let (upstream, neighbour_count) = match plan.algorithm {
        Algorithm::ScatterAllgather => {
            schedule.partners = schedule.partners.and(Some(Partners::All));
            return builder.add_scatter_allgather();
        }
        Algorithm::Tree => {
            schedule.partners = Some(Partners::LocalityTree);
            (tree.find_next_hop(plan.root), tree.children().len() + usize::from(tree.parent().is_some()))
        }
        _ if plan.is_non_root() => (Some(plan.root), 1),
        _ => (None, plan.size - 1),
    };
    let reader_count = neighbour_count - usize::from(upstream.is_some());
    let policy = match (plan.size, reader_count) {
        (2, 1) => tuning.select_single_reader_policy(buffer.len(), 1 - plan.rank),
        _ => tuning.select_policy(Flow::Copied, buffer.len(), reader_count, 1),
    };
    let receive = upstream.map_or(0..0, |sender| schedule.receive(sender, CellIndex::First, buffer.into()));
    schedule.pipeline_with(receive).send(CellIndex::First, buffer.into(), policy);
}
