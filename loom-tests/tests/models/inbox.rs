//! The inbox of rank 0: full, reused, contended, and blocked by a sender that died.

use std::sync::atomic::Ordering::{Acquire, Release};

use loom_tests::BufferKind::Private;
use loom_tests::{Model, Rank, THREE_RANKS, TWO_RANKS, generate_pattern};
use shmcoll::internals::inbox::Inbox;
use shmcoll::internals::{MessageMemory, ReceiveTarget, SharedMemory};

use crate::messages::{receive, send};

#[test]
fn a_full_inbox_blocks_its_sender() {
    Model { inbox: 1, ..TWO_RANKS }.check(|rank| {
        for tag in 0..2 {
            match rank.id {
                0 => assert_eq!(receive(rank, Private, tag, 1), 1),
                _ => send(rank, Private, &[0], tag, 1),
            }
        }
    });
}

#[test]
fn two_senders_contend_for_one_cell() {
    Model { inbox: 1, ..THREE_RANKS }.with_bounds(2, 1).check(|rank| match rank.id {
        0 => (1..3).for_each(|from| assert_eq!(receive(rank, Private, from as u32, 1), from)),
        id => send(rank, Private, &[0], id as u32, 1),
    });
}

/// Checks for an abandoned inbox cell, as a rank does before it sleeps. Returns whether it skipped one.
fn skip_abandoned_cell(rank: &mut Rank, depth: usize) -> bool {
    let memory = &rank.memory;
    let head = || Inbox::for_rank(memory, 0, depth).load_head(memory);
    let before = head();
    memory
        .lock_mailbox()
        .is_drained(memory, |world| memory.load(memory.get_spare_offset(world), Acquire) == 0);
    head() != before
}

/// With one cell the sender's second claim finds the inbox full; with two it succeeds.
#[test]
fn the_cell_of_a_live_sender_is_never_skipped() {
    for inbox in [1, 2] {
        Model { inbox, ..TWO_RANKS }.spinning().with_bounds(2, 2).check(move |rank| {
            if rank.id == 1 {
                return (0..2).for_each(|tag| send(rank, Private, &[0], tag, 1));
            }
            assert!(!skip_abandoned_cell(rank, inbox));
            (0..2).for_each(|tag| assert_eq!(receive(rank, Private, tag, 1), 1));
        });
    }
}

#[test]
fn the_cell_of_a_dead_sender_is_skipped() {
    THREE_RANKS.spinning().with_bounds(2, 1).check(|rank| match rank.id {
        0 => {
            let data = rank.alloc_zeroed(Private, 1);
            let index = rank.start_receive(ReceiveTarget::Into(data.span.into()), Some(2), 0);
            rank.wait(|rank| {
                rank.poll_message(index)
                    || skip_abandoned_cell(rank, THREE_RANKS.inbox) && rank.poll_message(index)
            });
            rank.expect(data, &generate_pattern(0, 1));
        }
        1 => {
            let [inbox, own] = [0, 1].map(|world| Inbox::for_rank(&rank.memory, world, THREE_RANKS.inbox));
            assert!(inbox.reserve_cell(&rank.memory, own, &mut 0).is_some());
            rank.memory.store(rank.memory.get_spare_offset(1), 1, Release);
        }
        _ => send(rank, Private, &[0], 0, 1),
    });
}
