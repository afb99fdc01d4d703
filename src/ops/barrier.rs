//! Barrier. Its flat algorithm is the inline algorithm with no payload.

use super::{AlgorithmSet, Builder, Candidates, Definition, Flow, Path, Patterns, Role, Shape, hierarchical};
use crate::buffer::Span;
use crate::transport::{Algorithm, CellIndex, Partners};

/// One step at a time, since an early poll takes a cache line from a rank that is about to write it.
const WINDOW: usize = 1;

pub const BARRIER: Definition = Definition {
    shape: Shape { is_barrier: true, ..Shape::PLAIN },
    algorithms: AlgorithmSet::of(&[
        Algorithm::Flat,
        Algorithm::Inline,
        Algorithm::Tree,
        Algorithm::Hierarchical,
    ]),
    check_buffers: |_, _| Ok(0),
    list_costs: Some(list_costs),
    select_default: |tuning, _| if tuning.has_few_ranks() { Algorithm::Flat } else { Algorithm::Tree },
    get_role: |plan| Role { sends: false, sources: 0..plan.size - 1, uses_own_block: false },
    build,
};

fn list_costs(candidates: &mut Candidates) {
    candidates.add_direct(Algorithm::Flat, candidates.model.make_allgather(Path::FirstCell, 0.0), 1);
    candidates.add_tree(|costs| costs.estimate_reduction(0.0, true));
    candidates.add_hierarchical(Patterns::Replicating, |costs| costs.estimate_reduction(0.0, true));
}

/// Arrivals go up the tree of leaders, and the release comes down it.
fn build(builder: &mut Builder) {
    if builder.plan.algorithm == Algorithm::Hierarchical {
        hierarchical::build_reduction(builder);
        builder.schedule.policy.window = WINDOW;
        return;
    }
    let Builder { schedule, plan, tuning, group, .. } = builder;
    let (tree, empty) = (&group.locality_tree, Span::EMPTY.into());
    let select_policy = |reader_count| tuning.select_policy(Flow::Copied, 0, reader_count, 1);
    if plan.algorithm == Algorithm::Flat {
        schedule.send(CellIndex::First, empty, select_policy(plan.size - 1));
        group.iter_peers().for_each(|peer| _ = schedule.receive(peer, CellIndex::First, empty));
        return;
    }
    (schedule.partners, schedule.policy.window) = (Some(Partners::LocalityTree), WINDOW);
    for &child in tree.children() {
        schedule.receive(child, CellIndex::First, empty);
    }
    if let Some(parent) = tree.parent() {
        schedule.after(schedule.list_steps()).send(CellIndex::First, empty, select_policy(1));
        schedule.receive(parent, CellIndex::Second, empty);
    }
    schedule.after(schedule.list_steps()).send(
        CellIndex::Second,
        empty,
        select_policy(tree.children().len()),
    );
}
