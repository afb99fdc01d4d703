//! Failing, closing and leaving, while peers read and write this rank's memory.

use loom_tests::BufferKind::{self, Private, Shared};
use loom_tests::{Model, Rank, TWO_RANKS, generate_pattern};
use shmcoll::internals::status::{self, CloseReason, MemberState};
use shmcoll::internals::{Memory, OperationId, Partners, SendPolicy, SharedMemory, doorbell};
use shmcoll::{Algorithm, Collective, Error, ErrorKind, Way};

use crate::calls::{broadcast, build_broadcast, build_sum, create_root_buffer};
use crate::transfers::{create_staged_policy, get_descriptor_cell, receive_transfer, start_transfer};

const RACE: Model = TWO_RANKS.spinning().with_bounds(3, 2);

fn create_timeout_error() -> Error {
    Error::naming(ErrorKind::Timeout, [1], "too late")
}

fn read_member_state(rank: &Rank, peer: usize) -> Option<MemberState> {
    Some(status::read_member_state(&rank.context(), peer))
        .filter(|member_state| !matches!(member_state, MemberState::Live))
}

#[test]
fn a_waiting_peer_learns_the_whole_error() {
    TWO_RANKS.check(|rank| match rank.id {
        0 => rank.fail(&create_timeout_error()),
        _ => match rank.poll_until(|rank| read_member_state(rank, 0)) {
            MemberState::Failed(error) => assert_eq!(error, create_timeout_error()),
            member_state => panic!("rank 0 is {member_state:?}"),
        },
    });
}

/// Rank 0 publishes a buffer, fails and overwrites it. Rank 1 gets the old bytes or the error.
fn withdraw_from_a_reader(kind: BufferKind, help: Option<u16>) {
    RACE.check(move |rank| {
        let values = generate_pattern(0, 3);
        if rank.id == 0 {
            let policy = SendPolicy {
                allows_shared: true,
                allows_kernel: true,
                reader: help,
                allows_cooperative: help.is_some(),
                ..create_staged_policy(rank)
            };
            start_transfer(rank, get_descriptor_cell(rank, 0), rank.withdrawable(kind, &values), &policy);
            rank.fail(&create_timeout_error());
            return rank.memory.overwrite_withdrawn();
        }
        let data = rank.alloc_zeroed(kind, values.len());
        match receive_transfer(rank, get_descriptor_cell(rank, 0), data) {
            Ok(()) => rank.expect(data, &values),
            Err(error) => assert_eq!(error, create_timeout_error()),
        }
    });
}

#[test]
fn a_reader_never_accepts_a_changed_shared_buffer() {
    withdraw_from_a_reader(Shared, None);
}

#[test]
fn a_reader_never_accepts_a_changed_private_buffer() {
    withdraw_from_a_reader(Private, None);
}

#[test]
fn a_helped_reader_never_accepts_a_changed_buffer() {
    withdraw_from_a_reader(Shared, Some(1));
}

/// Steps a call until it completes or `peer` fails. Any error must be that of `peer`.
fn step_until_peer_fails(rank: &mut Rank, index: OperationId, peer: usize) {
    rank.wait(|rank| match rank.advance() {
        Ok(()) => rank.table.is_finished(index) || read_member_state(rank, peer).is_some(),
        Err(error) => {
            assert_eq!(error, create_timeout_error());
            true
        }
    });
}

#[test]
fn a_writer_is_excluded_or_awaited() {
    RACE.check_after(
        |ranks| ranks[0].alloc_zeroed(Shared, 1),
        |rank, data| {
            if rank.id == 0 {
                rank.fail(&create_timeout_error());
                return rank.reuse(data);
            }
            let at = rank.memory.find_heap_offset(data.span).unwrap();
            let written = status::write_to_peer(&rank.context(), 0, at, 8, drop);
            assert!(written == Ok(()) || written == Err(create_timeout_error()), "{written:?}");
        },
    );
}

#[test]
fn a_helper_stops_writing_to_a_reader_that_failed() {
    TWO_RANKS.spinning().with_way(Way::Shared).check(|rank| {
        let data = create_root_buffer(rank, Shared, 0, &generate_pattern(0, 4));
        let index = rank.start(&build_broadcast(data, 0));
        if rank.id == 0 {
            return step_until_peer_fails(rank, index, 1);
        }
        rank.advance().unwrap();
        rank.fail(&create_timeout_error());
        rank.reuse(data);
    });
}

#[test]
fn a_reduce_stops_writing_to_a_root_that_failed() {
    TWO_RANKS.spinning().with_algorithm(Algorithm::Flat).with_way(Way::Shared).check(|rank| {
        let (input, result) =
            (rank.data(Shared, &generate_pattern(rank.id, 16)), rank.alloc_zeroed(Shared, 16));
        let index = rank.start(&build_sum(Collective::Reduce, input, result, 0));
        if rank.id == 1 {
            return step_until_peer_fails(rank, index, 0);
        }
        rank.advance().unwrap();
        rank.fail(&create_timeout_error());
        rank.reuse(result);
    });
}

#[test]
fn writes_of_a_closed_rank_are_visible() {
    TWO_RANKS.check(|rank| {
        let data = create_root_buffer(rank, Private, 0, &generate_pattern(0, 1));
        let index = rank.start(&build_broadcast(data, 0));
        if rank.id == 0 {
            rank.finish(index).unwrap();
            status::publish_close(&rank.context(), CloseReason::default());
            return doorbell::wake_partners(&rank.context(), Partners::All);
        }
        assert!(matches!(rank.poll_until(|rank| read_member_state(rank, 0)), MemberState::Closed(_)));
        rank.advance().unwrap();
        assert!(rank.table.is_finished(index), "rank 0 would be reported as having exited early");
        rank.expect(data, &generate_pattern(0, 1));
    });
}

#[test]
fn a_closing_rank_has_visibly_finished_its_receives_and_still_sends() {
    TWO_RANKS.with_way(Way::Shared).check(|rank| {
        let (peer, values) = (1 - rank.id, generate_pattern(rank.id, 1));
        let (outgoing, incoming) = (rank.data(Shared, &values), rank.alloc_zeroed(Private, 1));
        let receive = |rank: &mut Rank| {
            let index = rank.start_receive(
                shmcoll::internals::ReceiveTarget::Into(incoming.span.into()),
                Some(peer),
                0,
            );
            rank.finish_message(index);
            rank.expect(incoming, &generate_pattern(peer, 1));
        };
        let send = rank.start_send(outgoing, &[peer], 0);
        if rank.id == 0 {
            receive(rank);
            status::begin_closing(&rank.context(), 0);
            doorbell::wake_partners(&rank.context(), Partners::All);
        } else {
            assert!(matches!(rank.poll_until(|rank| read_member_state(rank, 0)), MemberState::Closing(0)));
            assert!(rank.poll_message(send), "the send would be failed although it was received");
            receive(rank);
        }
        rank.finish_message(send);
    });
}

#[test]
fn a_group_is_freed_once_all_have_left() {
    Model { pool: 0, ..TWO_RANKS }.spinning().with_way(Way::Staged).check(|rank| {
        broadcast(rank, Private, 0, 0, 1);
        status::leave_group(&rank.context());
        let control = rank.memory.control(rank.id);
        rank.wait(|rank| status::have_all_left(&rank.memory, control.start, rank.size()));
        rank.memory.lock_pool().reclaim(&rank.memory, rank.group_info.id);
        assert_eq!(rank.memory.blocks_freed(), usize::from(rank.id == 0));
        rank.memory.free(control);
    });
}
