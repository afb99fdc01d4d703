//! The flat, sliced and tree reductions.

use loom_tests::BufferKind::{self, Private, Shared};
use loom_tests::{Model, THREE_RANKS, TWO_RANKS, generate_pattern};
use shmcoll::Collective::{self, Allreduce, Reduce, Scan};
use shmcoll::internals::Geometry;
use shmcoll::raw::{Buffer, Call};
use shmcoll::{Algorithm, Way};

use crate::calls::build_sum;

/// The root of a reduce, which is not the top of the tree.
const ROOT: usize = 1;
/// Rank 1 sends elements to rank 0, and rank 2 partial results.
const LEVELS: Model = Model { caches: [0, 0, 1, 1], ..THREE_RANKS }.with_algorithm(Algorithm::Tree);

fn compute_expected_sum(ranks: usize, words: usize) -> Vec<u64> {
    (0..words).map(|index| (0..ranks).map(|rank| generate_pattern(rank, words)[index]).sum()).collect()
}

fn check_reduction(model: Model, collective: Collective, kind: BufferKind, words: usize) {
    model.check(move |rank| {
        let (input, result) =
            (rank.data(kind, &generate_pattern(rank.id, words)), rank.alloc_zeroed(kind, words));
        rank.run(&build_sum(collective, input, result, ROOT));
        rank.reuse(input);
        match collective {
            Reduce if rank.id != ROOT => {}
            Scan => rank.expect(result, &compute_expected_sum(rank.id + 1, words)),
            _ => rank.expect(result, &compute_expected_sum(rank.size(), words)),
        }
    });
}

fn check_in_place(model: Model, words: usize) {
    model.check(move |rank| {
        let data = rank.data(Shared, &generate_pattern(rank.id, words));
        rank.run(&Call { send: Buffer::IN_PLACE, ..build_sum(Allreduce, data, data, 0) });
        rank.expect(data, &compute_expected_sum(rank.size(), words));
    });
}

#[test]
fn flat_through_descriptor_cells() {
    check_reduction(THREE_RANKS, Allreduce, Private, 1);
}

#[test]
fn flat_scan_from_shared_buffers() {
    check_reduction(THREE_RANKS.with_way(Way::Shared), Scan, Shared, 1);
}

#[test]
fn flat_in_place_with_ring_wraparound() {
    check_in_place(Model { ring: 32, ..TWO_RANKS }.with_way(Way::Staged).with_bounds(1, 1), 5);
}

#[test]
fn halves_between_shared_buffers() {
    check_reduction(TWO_RANKS.with_way(Way::Shared), Allreduce, Shared, 2);
    check_reduction(TWO_RANKS.with_way(Way::Shared), Reduce, Shared, 2);
    check_in_place(TWO_RANKS.with_way(Way::Shared), 2);
}

#[test]
fn halves_fall_back_with_a_private_buffer() {
    TWO_RANKS.with_way(Way::Shared).check(|rank| {
        let kind = [Shared, Private][rank.id];
        let (input, result) = (rank.data(kind, &generate_pattern(rank.id, 2)), rank.alloc_zeroed(kind, 2));
        rank.run(&build_sum(Allreduce, input, result, 0));
        rank.reuse(input);
        rank.expect(result, &compute_expected_sum(2, 2));
    });
}

#[test]
fn sliced_in_place_in_shared_buffers() {
    check_in_place(TWO_RANKS.with_algorithm(Algorithm::Sliced).with_way(Way::Shared), 2);
}

#[test]
fn sliced_and_staged_among_three() {
    check_reduction(
        THREE_RANKS.with_algorithm(Algorithm::Sliced).with_way(Way::Staged),
        Allreduce,
        Private,
        3,
    );
}

#[test]
fn sliced_into_the_window_of_the_root() {
    check_reduction(TWO_RANKS.with_algorithm(Algorithm::Sliced).with_way(Way::Shared), Reduce, Shared, 2);
}

#[test]
fn sliced_and_streamed_to_the_root_with_ring_wraparound() {
    check_reduction(
        Model { ring: 32, ..TWO_RANKS }.with_algorithm(Algorithm::Sliced).with_bounds(1, 1),
        Reduce,
        Private,
        10,
    );
}

#[test]
fn tree_up_and_down() {
    check_reduction(LEVELS.with_way(Way::Shared), Allreduce, Shared, 1);
}

#[test]
fn tree_forwards_the_result_to_the_root() {
    check_reduction(LEVELS, Reduce, Private, 1);
}

#[test]
fn tree_with_ring_wraparound() {
    check_reduction(
        Model { ring: 32, ..TWO_RANKS }
            .with_algorithm(Algorithm::Tree)
            .with_way(Way::Staged)
            .with_bounds(1, 1),
        Allreduce,
        Private,
        5,
    );
}

#[test]
fn inline() {
    check_reduction(THREE_RANKS.with_algorithm(Algorithm::Inline), Allreduce, Private, 1);
}

#[test]
fn tree_scan() {
    check_reduction(THREE_RANKS.with_algorithm(Algorithm::Tree), Scan, Private, 1);
}

/// With one slot, the second call needs the listed partners of the first to have finished it.
#[test]
fn hierarchical_rounds_reuse_their_slot() {
    let model = Model { geometry: Geometry { depth: 1, overflow_bytes: 256 }, first_call: 1, ..LEVELS };
    for (collective, candidate_index) in [(Reduce, 0), (Allreduce, 0), (Allreduce, 3)] {
        model.with_algorithm(Algorithm::Hierarchical).with_bounds(1, 0).check(move |rank| {
            rank.table.tuning.candidate_index = candidate_index;
            for _ in 0..2 {
                let (input, result) =
                    (rank.data(Private, &generate_pattern(rank.id, 1)), rank.alloc_zeroed(Private, 1));
                rank.run(&build_sum(collective, input, result, ROOT));
                if collective == Allreduce || rank.id == ROOT {
                    rank.expect(result, &compute_expected_sum(3, 1));
                }
            }
        });
    }
}
