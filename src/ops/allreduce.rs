//! Allreduce.

use super::{
    AlgorithmSet, Candidates, Definition, Path, Patterns, Role, Round, Shape, Tuning,
    check_reduction_buffers, reduce,
};
use crate::transport::Algorithm;

/// Between two ranks, slicing stages fewer bytes but passes through the rings twice. It is faster from this length.
const PAIR_SLICED_BYTES: usize = 1 << 20;

pub const ALLREDUCE: Definition = Definition {
    shape: Shape { reduces: true, pair_splits_work: true, ..Shape::PLAIN },
    algorithms: AlgorithmSet::of(&[
        Algorithm::Flat,
        Algorithm::Inline,
        Algorithm::Tree,
        Algorithm::Sliced,
        Algorithm::Hierarchical,
    ]),
    check_buffers: check_reduction_buffers,
    list_costs: Some(list_costs),
    select_default,
    get_role: Role::exchange_with_all,
    build: reduce::build,
};

#[inline(always)]
fn select_default(tuning: &Tuning, bytes: usize) -> Algorithm {
    if tuning.size == 2 && bytes >= PAIR_SLICED_BYTES {
        return Algorithm::Sliced;
    }
    reduce::select_algorithm(tuning, bytes, Algorithm::Tree)
}

fn list_costs(candidates: &mut Candidates) {
    let Candidates { bytes, model, .. } = &*candidates;
    let (bytes, slice_bytes) = (*bytes, bytes / model.size as f64);
    let round = Round { reduces: true, ..model.make_allgather(Path::FirstCell, bytes) };
    let sliced_cost = reduce::estimate_slices(candidates)
        + model.estimate(model.make_allgather(Path::SecondCell, slice_bytes));
    candidates.add_direct(Algorithm::Flat, round, 1);
    candidates.add(Algorithm::Sliced, sliced_cost);
    candidates.add_tree(|costs| costs.estimate_reduction(bytes, true));
    candidates.add_hierarchical(Patterns::Replicating, |costs| costs.estimate_reduction(bytes, true));
}
