//! Dropping requests, closing with operations in flight, and waiting for several requests.

use std::sync::Arc;
use std::time::Duration;

use shmcoll::ErrorKind::{PeerDied, Timeout};
use shmcoll::{Communicator, InPlace, Options, ReduceOp, op};

use crate::fixture::*;

/// Longer than a sender can stage, so that the send needs its receiver.
const LONG: usize = 2 << 20;

fn detach_send(comm: &Communicator, to: usize, tag: u32) {
    drop(comm.start(op::send(vec![7u8; LONG], to, tag)).unwrap());
}

fn expect_long_message(comm: &mut Communicator, from: usize, tag: u32) {
    assert!(comm.receive_vec::<u8>(from, tag).unwrap().0 == vec![7; LONG]);
}

#[test]
fn waiting_for_all_finds_a_dead_peer_behind_an_idle_one() {
    run_in_fixture(|| {
        for case in 0..8 {
            let (is_dead_first, shares_group, polls) = (case & 1 != 0, case & 2 != 0, case & 4 != 0);
            let (ready, finished) = (Counter::new(), Counter::new());
            let mut ranks = start(&Options::new(), 3, |mut comm| {
                let other = comm.duplicate().unwrap();
                ready.increment();
                if comm.rank() != 0 {
                    return finished.wait_for(1);
                }
                let sources = [(if shares_group { &comm } else { &other }, 1), (&comm, 2)];
                let mut requests =
                    sources.map(|(comm, from)| comm.start(op::receive(vec![0u8], from, 0)).unwrap());
                requests.rotate_left(is_dead_first.into());
                let outcome = match polls {
                    true => std::iter::repeat_with(|| shmcoll::test_all(&mut requests))
                        .find(|done| *done != Ok(false))
                        .unwrap()
                        .map(drop),
                    false => shmcoll::wait_all(&mut requests),
                };
                expect_error(outcome, PeerDied, &[2]);
                assert_eq!(other.check(), Ok(()));
                finished.increment();
            });
            ready.wait_for(3);
            ranks.remove(2).kill();
            expect_all_succeed(ranks);
        }
    });
}

#[test]
fn dropping_after_a_timeout_aborts_all_but_an_unmatched_receive() {
    run_in_fixture(|| {
        let dropped = Counter::new();
        run_job(2, |mut comm| {
            if comm.rank() == 1 {
                dropped.wait_for(1);
                return drop(expect_error(comm.receive(&mut [0u8], 0, 5), Timeout, &[1]));
            }
            let timeout = Duration::from_millis(10);
            expect_error(
                comm.start(op::receive(vec![0u8], 1, 0)).unwrap().wait_timeout(timeout),
                Timeout,
                &[1],
            );
            assert_eq!(comm.check(), Ok(()));
            expect_error(comm.start(op::barrier()).unwrap().wait_timeout(timeout), Timeout, &[1]);
            expect_error(comm.check(), Timeout, &[1]);
            dropped.increment();
        });
    });
}

#[test]
fn detached_operations_finish_and_release_their_buffers() {
    run_in_fixture(|| {
        let detached = Counter::new();
        run_job(2, |mut comm| {
            let (data, peer): (Arc<[u8]>, _) = (vec![7; LONG].into(), 1 - comm.rank());
            let group = comm.duplicate().unwrap();
            drop(comm.start(op::send(data.clone(), peer, 0)).unwrap());
            assert_eq!(Arc::strong_count(&data), 2);
            if comm.rank() == 0 {
                let mut sum = group.start(op::allreduce(InPlace, vec![1u8; LONG], ReduceOp::Sum)).unwrap();
                expect_error(sum.wait_timeout(Duration::ZERO), Timeout, &[1]);
                sum.detach();
                drop(group);
                detached.arrive_and_wait(2);
            } else {
                detached.arrive_and_wait(2);
                let sum = group.start(op::allreduce(InPlace, vec![2u8; LONG], ReduceOp::Sum)).unwrap();
                assert!(sum.wait().unwrap().1 == vec![3; LONG]);
            }
            expect_long_message(&mut comm, peer, 0);
            wait_until("the buffer is released", || comm.progress().is_ok() && Arc::strong_count(&data) == 1);
            comm.close().unwrap();
        });
    });
}

#[test]
fn ranks_that_leave_with_unreceived_sends_all_end() {
    run_in_fixture(|| {
        for closes in [false, true] {
            run_job(2, |comm| {
                let mut idle = comm.persistent(op::barrier()).unwrap();
                detach_send(&comm, 1 - comm.rank(), 0);
                if closes {
                    assert_eq!(comm.close().unwrap_err().kind(), PeerDied);
                    expect_substrings(&idle.start().unwrap_err(), &["was closed"]);
                }
            });
        }
    });
}

#[test]
fn closing_waits_for_a_late_receiver_although_another_has_left() {
    run_in_fixture(|| {
        run_job(3, |mut comm| match comm.rank() {
            0 => {
                detach_send(&comm, 1, 0);
                detach_send(&comm, 2, 0);
                expect_error(comm.close(), PeerDied, &[1]);
            }
            1 => {}
            _ => {
                // Longer than a rank that does not close would wait.
                std::thread::sleep(Duration::from_millis(3500));
                expect_long_message(&mut comm, 0, 0);
            }
        });
    });
}

#[test]
fn waiting_for_what_a_closing_rank_never_started_is_an_error() {
    run_in_fixture(|| {
        for call in 0..4 {
            run_job(2, |mut comm| {
                if comm.rank() == 0 {
                    detach_send(&comm, 1, 0);
                    return assert_eq!(comm.close().unwrap_err().kind(), PeerDied);
                }
                let outcome = match call {
                    0 => comm.barrier(),
                    1 => comm.receive(&mut [0u8], 0, 1).map(drop),
                    2 => comm.receive(&mut [0u8], None, 1).map(drop),
                    _ => comm.send(vec![0u8; LONG], 0, 0),
                };
                expect_error(outcome, PeerDied, &[0]);
            });
        }
    });
}

#[test]
fn an_unclaimed_broadcast_does_not_keep_ranks_from_closing() {
    run_in_fixture(|| {
        run_job(3, |comm| {
            drop(comm.start(op::broadcast_any_root(vec![0u8])).unwrap());
            assert_eq!(comm.close().unwrap_err().kind(), PeerDied);
        });
    });
}

#[test]
fn a_rank_that_does_not_close_waits_briefly_and_its_peer_gets_an_error() {
    run_in_fixture(|| {
        for (exits, is_peer_late) in [(false, false), (true, false), (false, true), (true, true)] {
            let (detached, ended) = (Counter::new(), Counter::new());
            let mut ranks = start(&Options::new(), 2, |mut comm| {
                if comm.rank() == 0 {
                    detach_send(&comm, 1, 0);
                    detached.increment();
                    if exits {
                        std::process::exit(0);
                    }
                } else if is_peer_late {
                    ended.wait_for(1);
                    expect_substrings(
                        &expect_error(comm.receive_vec::<u8>(0, 0), PeerDied, &[0]),
                        &["without closing"],
                    );
                } else {
                    detached.wait_for(1);
                    expect_long_message(&mut comm, 0, 0);
                }
            });
            ranks.remove(0).expect_success();
            ended.increment();
            expect_all_succeed(ranks);
        }
    });
}

#[test]
fn testing_a_finished_request_advances_the_others() {
    run_in_fixture(|| {
        for variant in 0..4 {
            let received = map_shared_words(1);
            run_job(2, |comm| {
                let mut finished = comm.persistent(op::send(vec![0u8], comm.rank(), 0)).unwrap();
                finished.start().and_then(|()| finished.wait()).unwrap();
                let broadcast = comm.start(op::broadcast(vec![1 - comm.rank() as u8; 8 * LONG], 0)).unwrap();
                while comm.rank() == 0 && received[0].load(std::sync::atomic::Ordering::SeqCst) == 0 {
                    match variant {
                        0 => assert_eq!(finished.test(), Ok(true)),
                        1 => assert_eq!(shmcoll::test_any(&mut [&mut finished]), Ok(None)),
                        2 => assert_eq!(shmcoll::test_all(&mut [&mut finished]), Ok(true)),
                        _ => comm.progress().unwrap(),
                    }
                }
                assert!(broadcast.wait().unwrap() == vec![1; 8 * LONG]);
                received[0].store(1, std::sync::atomic::Ordering::SeqCst);
            });
        }
    });
}
