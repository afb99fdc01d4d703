//! Recycled buffers: payload buffers that the reader keeps for its next send.

use loom_tests::BufferKind::Private;
use loom_tests::{Model, Rank, TWO_RANKS};
use shmcoll::internals::{Geometry, GroupInfo, Memory};
use shmcoll::{Algorithm, Place, Way};

use crate::calls::broadcast;
use crate::exchange::alltoall;
use crate::messages::{receive, send};

/// Each rank starts with one recycled buffer of two words.
const STAGED: Model =
    Model { recycled_buffers: (1, 16), ..TWO_RANKS }.with_way(Way::Staged).spinning().with_bounds(1, 1);
const INLINE: Model =
    Model { recycled_buffers: (1, 64), geometry: Geometry { depth: 2, overflow_bytes: 64 }, ..TWO_RANKS }
        .with_algorithm(Algorithm::Inline)
        .spinning();

fn expect_recycled_buffers(rank: &Rank, counts: [usize; 2]) {
    assert_eq!(rank.memory.lock_pool().recycled_buffers.iter_ids().count(), counts[rank.id]);
}

#[test]
fn staged_replies_reuse_received_buffers() {
    STAGED.check(|rank| {
        broadcast(rank, Private, 0, 0, 3);
        expect_recycled_buffers(rank, [0, 2]);
        broadcast(rank, Private, 1, 1, 5);
        expect_recycled_buffers(rank, [2, 0]);
    });
}

#[test]
fn a_buffer_is_recycled_while_its_transfer_wraps() {
    Model { ring: 32, ..STAGED }.check(|rank| alltoall(rank, Private, 5, false));
}

#[test]
fn inline_replies_reuse_the_received_buffer() {
    INLINE.check(|rank| {
        broadcast(rank, Private, 0, 0, 5);
        broadcast(rank, Private, 1, 1, 5);
        expect_recycled_buffers(rank, [1, 1]);
    });
}

#[test]
fn a_sender_with_no_recycled_buffer_left_uses_its_slot() {
    INLINE.check(|rank| {
        (0..2).for_each(|seed| broadcast(rank, Private, 0, seed, 5));
        expect_recycled_buffers(rank, [0, 2]);
    });
}

#[test]
fn a_sender_with_a_short_slot_uses_and_reclaims_a_staging_buffer() {
    let tight = Model { geometry: Geometry { depth: 2, overflow_bytes: 0 }, pool: 512, ..INLINE };
    tight.check(|rank| (0..3).for_each(|seed| broadcast(rank, Private, 0, seed, 5)));
}

#[test]
fn two_ranks_swap_their_recycled_buffers() {
    INLINE.with_bounds(1, 1).check(|rank| (0..2).for_each(|_| alltoall(rank, Private, 5, true)));
}

#[test]
fn a_world_message_transfers_buffer_ownership() {
    STAGED.check(|rank| {
        if rank.id == 0 {
            send(rank, Private, &[1], 0, 2)
        } else {
            _ = receive(rank, Private, 0, 2)
        }
        expect_recycled_buffers(rank, [0, 2]);
    });
}

#[test]
fn an_unreceived_message_in_another_group_leaks_no_buffer() {
    STAGED.check(|rank| {
        let places = [Place { cache: 0, node: 0 }; 2];
        rank.table.group = GroupInfo::new(1, rank.id, rank.group_info.members.clone(), &places, false).into();
        if rank.id == 0 {
            send(rank, Private, &[1], 0, 2);
        }
        expect_recycled_buffers(rank, [1, 1]);
    });
}
