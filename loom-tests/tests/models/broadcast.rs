//! The flat, tree and scatter-allgather broadcasts.

use loom_tests::BufferKind::{self, Private, Shared};
use loom_tests::{Model, Rank, THREE_RANKS, TWO_RANKS, generate_pattern};
use shmcoll::internals::{Channel, Geometry, SharedMemory, StepContext};
use shmcoll::raw::Call;
use shmcoll::{Algorithm, Collective, Way};

use crate::calls::{broadcast, call};

/// Rank 1 relays between ranks 0 and 2.
const CHAIN: Model = Model { caches: [0, 1, 1, 1], ..THREE_RANKS }.with_algorithm(Algorithm::Tree);
/// Rank 2 is the extra rank, and rank 0 its proxy.
const CUBE: Model = THREE_RANKS.with_algorithm(Algorithm::ScatterAllgather);
/// Enough for each rank of the hypercube to get a block.
const WORDS: usize = 2;

fn check_broadcast(model: Model, kind: BufferKind, root: usize, words: usize) {
    model.check(move |rank| broadcast(rank, kind, root, 0, words));
}

#[test]
fn flat_with_ring_wraparound() {
    check_broadcast(Model { ring: 32, ..TWO_RANKS }.with_way(Way::Staged), Private, 1, 6);
}

#[test]
fn flat_with_a_helped_copy() {
    check_broadcast(TWO_RANKS.with_way(Way::Shared), Shared, 0, 4);
}

#[test]
fn flat_with_a_nack() {
    check_broadcast(Model { denied: Some(0), ..THREE_RANKS }.with_way(Way::Kernel), Private, 2, 1);
}

#[test]
fn relayed_inline() {
    check_broadcast(CHAIN, Private, 2, 1);
}

#[test]
fn relayed_with_ring_wraparound() {
    check_broadcast(Model { ring: 32, ..CHAIN }.with_way(Way::Staged), Private, 0, 5);
}

#[test]
fn relayed_from_a_shared_buffer_that_is_still_filling() {
    Model { ring: 32, ..CHAIN }
        .with_way(Way::Shared)
        .check(|rank| broadcast(rank, if rank.id == 1 { Shared } else { Private }, 0, 0, 5));
}

#[test]
fn relayed_by_the_kernel() {
    check_broadcast(CHAIN.with_way(Way::Kernel), Private, 0, 1);
}

#[test]
fn scatter_allgather_reuses_a_table_in_its_slot() {
    Model { geometry: Geometry { depth: 1, overflow_bytes: 128 }, ..TWO_RANKS }
        .with_algorithm(Algorithm::ScatterAllgather)
        .check(|rank| (0..2).for_each(|root| broadcast(rank, Private, root, root, 2)));
}

#[test]
fn scatter_allgather_staged_to_an_extra_rank() {
    check_broadcast(CUBE.with_way(Way::Staged), Private, 1, WORDS);
}

#[test]
fn scatter_allgather_shared_from_an_extra_rank() {
    check_broadcast(CUBE.with_way(Way::Shared), Shared, 2, WORDS);
}

#[test]
fn scatter_allgather_by_the_kernel() {
    check_broadcast(CUBE.with_way(Way::Kernel), Private, 0, WORDS);
}

/// Four ranks are the fewest that swap blocks after the scatter.
#[test]
fn scatter_allgather_doubles_among_four() {
    let square = Model { ranks: 4, ..CUBE }.with_way(Way::Shared);
    check_broadcast(square.with_bounds(1, 0), Shared, 1, 4);
    check_broadcast(square.with_bounds(0, 1), Shared, 1, 4);
}

/// Creates the any-root ring, and probes before `root` learns that it is the root.
fn any_root(rank: &mut Rank, root: usize, words: usize) {
    let geometry = Geometry { depth: 1, overflow_bytes: 0 };
    let (data, values) = (rank.alloc_zeroed(Shared, words), generate_pattern(root, words));
    let call = Call { receive: data.whole(), ..call(Collective::AnyRootBroadcast) };
    let context = StepContext::new(&rank.memory, &rank.group_info);
    let open_channel =
        || Ok(Channel::new_any_root(&context, context.memory.alloc(geometry.ring_bytes())?.0, geometry, 0));
    let id = rank.table.start_any_root(&rank.memory, &call, open_channel).unwrap();
    if rank.id == root {
        rank.advance().unwrap();
        rank.table.claim_root(&rank.memory, id, None).unwrap();
        rank.fill(data, &values);
        rank.table.become_root(id, data.span).unwrap();
    }
    assert_eq!(rank.finish(id).unwrap().source, root);
    rank.expect(data, &values);
}

#[test]
fn any_root_twice_in_one_slot() {
    TWO_RANKS.with_bounds(1, 1).check(|rank| (0..2).for_each(|root| any_root(rank, root, 2)));
}

#[test]
fn any_root_reaches_an_extra_rank() {
    THREE_RANKS.with_way(Way::Shared).check(|rank| any_root(rank, 1, WORDS));
}

#[test]
fn any_root_is_an_extra_rank() {
    THREE_RANKS.check(|rank| any_root(rank, 2, WORDS));
}
