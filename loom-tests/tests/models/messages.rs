//! Messages and multicast, through the mailbox.

use loom_tests::BufferKind::{self, Private, Shared};
use loom_tests::{Model, Rank, THREE_RANKS, TWO_RANKS, generate_pattern};
use shmcoll::Way;
use shmcoll::internals::{Delivery, MessageMemory, Receive, ReceiveTarget, Topic};

/// Sends the pattern of `tag`.
pub fn send(rank: &mut Rank, kind: BufferKind, to: &[usize], tag: u32, words: usize) {
    let data = rank.data(kind, &generate_pattern(tag as usize, words));
    let index = rank.start_send(data, to, tag);
    rank.finish_message(index);
    rank.reuse(data);
}

/// Receives the pattern of `tag` from any rank, and returns the source.
pub fn receive(rank: &mut Rank, kind: BufferKind, tag: u32, words: usize) -> usize {
    let data = rank.alloc_zeroed(kind, words);
    let index = rank.start_receive(ReceiveTarget::Into(data.span.into()), None, tag);
    let delivery = rank.finish_message(index);
    rank.expect(data, &generate_pattern(tag as usize, words));
    delivery.source
}

fn borrow(rank: &mut Rank, tag: u32, words: usize) {
    let index = rank.start_receive(ReceiveTarget::Borrow, Some(0), tag);
    let staging_buffer =
        rank.finish_message(index).borrowed.expect("a borrowed message has a staging buffer");
    assert_eq!(rank.read(staging_buffer.get_payload_offset(), words), generate_pattern(tag as usize, words));
    staging_buffer.send_ack(&rank.memory);
}

fn one_message(model: Model, kind: BufferKind, words: usize) {
    model.check(move |rank| match rank.id {
        0 => send(rank, kind, &[1], 0, words),
        _ => assert_eq!(receive(rank, kind, 0, words), 0),
    });
}

#[test]
fn ping_pong() {
    TWO_RANKS.check(|rank| {
        for tag in 0..2 {
            if rank.id == tag as usize {
                send(rank, Private, &[1 - rank.id], tag, 1);
            } else {
                assert_eq!(receive(rank, Private, tag, 1), 1 - rank.id);
            }
        }
    });
}

#[test]
fn staged_with_ring_wraparound() {
    one_message(Model { ring: 32, ..TWO_RANKS }.with_way(Way::Staged), Private, 5);
}

#[test]
fn shared_and_helped() {
    one_message(TWO_RANKS.with_way(Way::Shared), Shared, 4);
}

#[test]
fn refused_by_the_kernel() {
    one_message(Model { denied: Some(1), ..TWO_RANKS }.with_way(Way::Kernel), Private, 1);
}

#[test]
fn a_saturated_receiver_matches_the_last_send_first() {
    Model { unmatched: 0, inbox: 1, ..TWO_RANKS }.with_bounds(1, 1).check(|rank| {
        if rank.id == 1 {
            return (0..3).rev().for_each(|tag| assert_eq!(receive(rank, Private, tag, 1), 0));
        }
        let sends = [0, 1, 2].map(|tag| {
            let data = rank.data(Private, &generate_pattern(tag, 1));
            (data, rank.start_send(data, &[1], tag as u32))
        });
        for (data, index) in sends {
            rank.finish_message(index);
            rank.reuse(data);
        }
    });
}

#[test]
fn a_multicast_is_copied_and_borrowed_before_its_staging_buffer_is_reused() {
    Model { pool: 512, ..THREE_RANKS }.with_way(Way::Staged).check(|rank| {
        for tag in 0..2 {
            match rank.id {
                0 => send(rank, Private, &[1, 2], tag, 1),
                1 => assert_eq!(receive(rank, Private, tag, 1), 0),
                _ => borrow(rank, tag, 1),
            }
        }
    });
}

#[test]
fn a_multicast_to_a_saturated_rank_waits_for_its_matches() {
    let saturate = |ranks: &mut [Rank]| {
        send(&mut ranks[0], Private, &[1], 1, 1);
        assert!(ranks[1].memory.lock_mailbox().set_all_aside(&ranks[1].memory).unwrap());
    };
    Model { unmatched: 0, ..THREE_RANKS }.check_after(saturate, |rank, ()| match rank.id {
        0 => send(rank, Private, &[1, 2], 0, 1),
        1 => assert_eq!(receive(rank, Private, 0, 1), 0),
        _ => borrow(rank, 0, 1),
    });
}

/// Two messages, sent and received through the fast path of the blocking calls.
fn check_fast_path(model: Model, words: usize) {
    model.check(move |rank| {
        for tag in 0..2 {
            let (values, topic) = (generate_pattern(tag as usize, words), Topic::from_tag(tag));
            let data = crate::calls::create_root_buffer(rank, Private, 0, &values);
            let Rank { id, table, memory, .. } = rank;
            if *id == 0 {
                if !(model.way.is_none() && table.try_send_inline(memory, data.span.into(), 1, topic)) {
                    send(rank, Private, &[1], tag, words);
                }
                continue;
            }
            let receive = Receive::new(ReceiveTarget::Into(data.span.into()), 8, None, topic);
            let delivery = match table.try_receive_inline(memory, &receive, || false) {
                Some((label, len)) => Delivery::from_label(label, len),
                None => {
                    let id = table.start_receive(memory, receive).unwrap();
                    rank.finish_message(id)
                }
            };
            assert_eq!(delivery.source, 0);
            rank.expect(data, &values);
        }
    });
}

#[test]
fn short_messages_need_no_entry_unless_they_must_wait() {
    check_fast_path(Model { inbox: 1, ..TWO_RANKS }, 1);
}

#[test]
fn a_staged_message_gets_an_entry_only_if_its_sender_stalls() {
    check_fast_path(Model { ring: 32, ..TWO_RANKS }.with_way(Way::Staged).with_bounds(1, 1), 5);
    check_fast_path(TWO_RANKS.with_way(Way::Staged).with_bounds(1, 1), 1);
}
