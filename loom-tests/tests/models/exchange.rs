//! Gather, scatter, allgather and alltoall, and their tables of descriptor cells.

use std::sync::Arc;

use loom_tests::BufferKind::{self, Private, Shared};
use loom_tests::{Model, Rank, THREE_RANKS, TWO_RANKS, generate_pattern};
use shmcoll::internals::{Geometry, GroupInfo, Neighbours};
use shmcoll::raw::{Buffer, Call};
use shmcoll::{Algorithm, Collective, Place, Way};

use crate::calls::call;

/// A block for each rank, by the seed of its pattern.
fn generate_blocks(rank: &Rank, words: usize, seed: impl Fn(usize) -> usize) -> Vec<u64> {
    (0..rank.size()).flat_map(|peer| generate_pattern(seed(peer), words)).collect()
}

pub fn alltoall(rank: &mut Rank, kind: BufferKind, words: usize, in_place: bool) {
    let input = rank.data(kind, &generate_blocks(rank, words, |to| 3 * rank.id + to));
    let (send, result) = if in_place {
        (Buffer::IN_PLACE, input)
    } else {
        (input.whole(), rank.alloc_zeroed(kind, rank.size() * words))
    };
    rank.run(&Call { send, receive: result.whole(), ..call(Collective::Alltoall) });
    rank.expect(result, &generate_blocks(rank, words, |from| 3 * from + rank.id));
    rank.reuse(input);
}

fn gather(rank: &mut Rank, collective: Collective, words: usize) {
    let (input, result) = (
        rank.data(Shared, &generate_pattern(rank.id, words)),
        rank.alloc_zeroed(Shared, rank.size() * words),
    );
    rank.run(&Call { send: input.whole(), receive: result.whole(), ..call(collective) });
    rank.reuse(input);
    if rank.id == 0 || collective == Collective::Allgather {
        rank.expect(result, &generate_blocks(rank, words, |from| from));
    }
}

fn scatter(rank: &mut Rank, seed: usize) {
    let (input, result) =
        (rank.data(Private, &generate_blocks(rank, 1, |to| seed + to)), rank.alloc_zeroed(Private, 1));
    rank.run(&Call { send: input.whole(), receive: result.whole(), ..call(Collective::Scatter) });
    rank.expect(result, &generate_pattern(seed + rank.id, 1));
    rank.reuse(input);
}

#[test]
fn alltoall_through_a_table_in_the_slot() {
    Model { geometry: Geometry { depth: 1, overflow_bytes: 64 }, ..THREE_RANKS }
        .check(|rank| alltoall(rank, Private, 1, false));
}

#[test]
fn alltoall_with_a_sliding_window() {
    THREE_RANKS.with_algorithm(Algorithm::ScatterDestination).with_way(Way::Shared).check(|rank| {
        rank.table.tuning.window = 1;
        alltoall(rank, Shared, 1, false);
    });
}

#[test]
fn alltoall_in_place_with_ring_wraparound() {
    Model { ring: 32, ..TWO_RANKS }
        .with_way(Way::Staged)
        .with_bounds(1, 1)
        .check(|rank| alltoall(rank, Private, 5, true));
}

#[test]
fn scatter_reuses_the_staging_buffer_of_its_table() {
    Model { pool: 512, ..THREE_RANKS }.check(|rank| [0, 3].into_iter().for_each(|seed| scatter(rank, seed)));
}

#[test]
fn gather_with_senders_that_help() {
    THREE_RANKS.with_way(Way::Shared).check(|rank| gather(rank, Collective::Gather, 3));
}

#[test]
fn allgather_from_shared_buffers() {
    TWO_RANKS.with_way(Way::Shared).check(|rank| gather(rank, Collective::Allgather, 1));
}

#[test]
fn inline_calls_reuse_one_slot() {
    Model { geometry: Geometry { depth: 1, overflow_bytes: 0 }, ..TWO_RANKS }
        .with_algorithm(Algorithm::Inline)
        .with_bounds(1, 1)
        .check(|rank| {
            gather(rank, Collective::Gather, 1);
            scatter(rank, 0);
            alltoall(rank, Private, 1, true);
        });
}

#[test]
fn neighbours_on_a_path_reuse_their_slots() {
    Model { geometry: Geometry { depth: 1, overflow_bytes: 64 }, first_call: 1, ..THREE_RANKS }.check(
        |rank| {
            let (source, destination) = (rank.id.checked_sub(1), Some(rank.id + 1).filter(|&next| next < 3));
            let neighbours = Neighbours::from_graph((rank.id, 3), vec![source], vec![destination]).ok();
            let (members, places) = (rank.group_info.members.clone(), [Place { cache: 0, node: 0 }; 3]);
            rank.group_info =
                Arc::new(GroupInfo { neighbours, ..GroupInfo::new(0, rank.id, members, &places, false) });
            rank.table.group = rank.group_info.clone();
            for seed in [0, 3] {
                let (input, result) =
                    (rank.data(Private, &generate_pattern(seed + rank.id, 1)), rank.alloc_zeroed(Private, 1));
                rank.run(&Call {
                    send: input.whole(),
                    receive: result.whole(),
                    ..call(Collective::NeighbourAlltoall)
                });
                rank.expect(result, &source.map_or(vec![0], |source| generate_pattern(seed + source, 1)));
            }
        },
    );
}
