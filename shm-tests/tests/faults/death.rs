//! A rank exits before or after completing its part of a call.

use nix::sys::resource::Resource;
use nix::sys::signal::Signal;
use nix::sys::wait::WaitStatus;
use shm_tests::case::{COLLECTIVES, Case};
use shmcoll::ErrorKind::{Forked, PeerDied};
use shmcoll::{
    ANY_SOURCE, Algorithm, Communicator, Error, InPlace, Options, Place, ReduceOp, Result, Way, op,
};

use crate::fixture::*;
use crate::restrictions;
use crate::workload::{FORMS, Form, PreparedCall, check_collectives};

/// How a rank exits.
type ExitAction = fn(Communicator);

/// Too long for a send to complete before its receive.
const LARGE_BYTES: usize = 4 << 20;

/// Runs `end` on `victim` and `call` on the other ranks, whose errors must all name `victim`. They exit
/// only once all have failed, so that none detects the failure through another's exit.
fn expect_survivors_report(
    (size, victim): (usize, usize),
    end: impl Fn(Communicator),
    call: impl Fn(&mut Communicator) -> Result<()>,
    then: impl Fn(&mut Communicator, Error),
) {
    let error_count = Counter::new();
    let options = Options::new().crowded(false).topology(|rank| Place { cache: rank as u32 / 2, node: 0 });
    let mut ranks = start(&options, size, |mut comm| {
        if comm.rank() == victim {
            return end(comm);
        }
        let error = expect_error(call(&mut comm), PeerDied, &[victim]);
        error_count.arrive_and_wait(size - 1);
        then(&mut comm, error);
    });
    // Until then it is a zombie, which must count as dead.
    let victim = ranks.remove(victim);
    expect_all_succeed(ranks);
    victim.wait();
}

fn killed_rank_fails(job: (usize, usize), call: impl Fn(&mut Communicator) -> Result<()>) {
    expect_survivors_report(job, |_comm| die(), call, |_, _| {});
}

#[test]
fn error_names_each_kind_of_exit() {
    run_in_fixture(|| {
        let ends: [(ExitAction, &str); 4] = [
            (|_comm| die(), "exited before completing"),
            (|_comm| exit(0), "exited before completing"),
            (|_comm| panic!("on purpose"), "panicked"),
            (drop, "dropped its communicator"),
        ];
        for (victim, (end, word)) in ends.into_iter().enumerate() {
            let check_message =
                |_: &mut _, error| expect_substrings(&error, &[&format!("rank {victim} "), word]);
            expect_survivors_report((4, victim), end, Communicator::barrier, check_message);
        }
    });
}

#[test]
fn a_dropped_communicator_is_noticed_while_its_process_lives() {
    run_in_fixture(|| {
        let detection_count = Counter::new();
        let drop_and_wait = |comm| {
            drop(comm);
            detection_count.wait_for(2);
        };
        expect_survivors_report((3, 1), drop_and_wait, Communicator::barrier, |_, _| {
            detection_count.increment()
        });
    });
}

#[test]
fn every_collective_in_every_form_fails() {
    run_in_fixture(|| {
        for (seed, collective) in (0..).zip(COLLECTIVES) {
            let case = Case::new(collective, seed, 3, if seed % 2 == 0 { 8 } else { 1 << 20 });
            // A rank that does not depend on the dead rank completes, and fails in the barrier.
            killed_rank_fails((3, 0), |comm| {
                let form = FORMS[(seed as usize + comm.rank()) % FORMS.len()];
                PreparedCall::new(comm, &case, [comm.rank() == 1; 2])?.check(|op| form.run(comm, op))?;
                form.run(comm, op::barrier())
            });
        }
    });
}

#[test]
fn failure_propagates_to_indirect_dependents() {
    run_in_fixture(|| {
        killed_rank_fails((8, 7), |comm| {
            comm.set_algorithm(Some(Algorithm::Tree))?;
            comm.allreduce(InPlace, &mut [1], ReduceOp::Sum)
        });
        killed_rank_fails((5, 4), |comm| comm.receive(&mut [0], comm.rank() + 1, 0).map(drop));
        killed_rank_fails((130, 77), Communicator::barrier);
    });
}

#[test]
fn a_few_waiters_find_a_death_among_many_slow_ranks() {
    run_in_fixture(|| {
        let (joined, error_count) = (Counter::new(), Counter::new());
        let mut ranks = start(&Options::new(), 128, |mut comm| {
            joined.increment();
            if ![0, 2].contains(&comm.rank()) {
                return std::thread::sleep(std::time::Duration::MAX);
            }
            expect_error(comm.barrier(), PeerDied, &[100]);
            error_count.arrive_and_wait(2);
        });
        joined.wait_for(128);
        let waiters = vec![ranks.remove(2), ranks.remove(0)];
        waiters.iter().for_each(Process::wait_until_asleep);
        ranks.remove(100 - 2).kill();
        expect_all_succeed(waiters);
    });
}

#[test]
fn failure_propagates_through_groups_without_the_dead_rank() {
    // Each rank waits for the one before it in a group of two, and the last waits in the world.
    let chain = |leave: fn(Vec<Communicator>)| {
        let mut ranks = start(&Options::new(), 5, |mut world| {
            let rank = world.rank();
            let pairs = (0..3).filter(|first| [*first, first + 1].contains(&rank));
            let mut groups: Vec<_> =
                pairs.map(|first| world.subgroup(&[first, first + 1]).unwrap()).collect();
            world.barrier().unwrap();
            match rank {
                0 => die(),
                1 => _ = expect_error(groups[0].barrier(), PeerDied, &[0]),
                2 | 3 => expect_substrings(&groups[0].barrier().unwrap_err(), &["rank 0 of the world died"]),
                _ => _ = expect_error(world.receive(&mut [0], 3, 0), PeerDied, &[0]),
            }
            groups.push(world);
            leave(groups);
        });
        ranks.remove(0).expect_signal(Signal::SIGKILL);
        expect_all_succeed(ranks);
    };
    run_in_fixture(|| {
        chain(drop);
        chain(|_groups| exit(0));
    });
}

#[test]
fn requests_in_flight_all_fail_and_return_their_buffers() {
    run_in_fixture(|| {
        killed_rank_fails((3, 2), |comm| {
            let start =
                |value| comm.start(op::allreduce(vec![value; 999], vec![0; 999], ReduceOp::Max)).unwrap();
            let mut requests: Vec<_> = (0..100).map(start).collect();
            let error = match comm.rank() {
                0 => shmcoll::wait_any(&mut requests).unwrap_err(),
                _ => {
                    std::iter::repeat_with(|| shmcoll::test_all(&mut requests)).find_map(Result::err).unwrap()
                }
            };
            for (value, request) in (0..).zip(requests) {
                let failed = request.wait().unwrap_err();
                assert_eq!((&failed.error, failed.buffers.0), (&error, vec![value; 999]));
            }
            Err(error)
        });
    });
}

#[test]
fn a_forked_child_does_not_keep_a_dead_rank_alive() {
    run_in_fixture(|| {
        let fork_and_die = |_comm| {
            let _child = fork(|| std::thread::sleep(std::time::Duration::MAX));
            die()
        };
        expect_survivors_report((3, 0), fork_and_die, Communicator::barrier, |_, _| {});
    });
}

#[test]
fn messages_multicast_and_new_groups_fail() {
    run_in_fixture(|| {
        for form in [Form::Blocking, Form::Tested] {
            killed_rank_fails((3, 2), |comm| form.run(comm, op::receive(vec![0u8; 8], 2, 0)));
            killed_rank_fails((3, 2), |comm| form.run(comm, op::receive(vec![0u8; 8], ANY_SOURCE, 0)));
            killed_rank_fails((3, 2), |comm| form.run(comm, op::send(vec![0u8; LARGE_BYTES], 2, 0)));
        }
        for form in [Form::Waited, Form::Tested] {
            killed_rank_fails((3, 2), |comm| form.run(comm, op::broadcast_any_root(vec![0u8; 8])));
        }
        killed_rank_fails((2, 1), |comm| comm.probe::<u8>(1, 0).map(drop));
        killed_rank_fails((2, 1), |comm| (0..).try_for_each(|tag| comm.send(&[0u8], 1, tag)));
        killed_rank_fails((3, 1), |comm| comm.subgroup(&[0, 1, 2]).map(drop));
        killed_rank_fails((3, 1), |comm| comm.duplicate().map(drop));
        killed_rank_fails((3, 2), |comm| match comm.rank() {
            0 => comm.multicast(vec![7u8; LARGE_BYTES], [1, 2], 0),
            _ => comm.receive_view::<u8>(0, 0).and_then(|_| comm.barrier()),
        });
    });
}

#[test]
fn sender_death_during_a_transfer_fails_its_readers() {
    run_in_fixture(|| {
        for way in [Way::Staged, Way::Kernel] {
            let exit_count = Counter::new();
            let mut ranks = start(&Options::new(), 3, |mut comm| {
                comm.set_way(Some(way)).unwrap();
                if comm.rank() == 0 {
                    let _request = comm.start(op::broadcast(vec![1u8; LARGE_BYTES], 0));
                    die();
                }
                exit_count.wait_for(1);
                expect_error(comm.broadcast(&mut vec![0u8; LARGE_BYTES], 0), PeerDied, &[0]);
            });
            ranks.remove(0).expect_signal(Signal::SIGKILL);
            exit_count.increment();
            expect_all_succeed(ranks);
        }
    });
}

/// A broadcast between two shared buffers, paused just before the root writes to the reader's buffer.
fn pause_shared_write(
    root: impl Fn(*mut u8, usize),
    reader: impl Fn(&Communicator),
    check: impl Fn(usize, Result<()>, &[u8]),
) -> [WaitStatus; 2] {
    const BYTES: usize = 32 << 20;
    let phase = Counter::new();
    let ranks = start(&Options::new().crowded(false), 2, |comm| {
        let (rank, mut buffer) = (comm.rank(), comm.alloc::<u8>(BYTES).unwrap());
        buffer.fill(1 - rank as u8);
        let address = buffer.as_mut_ptr();
        phase.wait_for(rank);
        let mut request = comm.start(op::broadcast(buffer, 0)).unwrap();
        if rank == 0 {
            phase.arrive_and_wait(2);
            root(address, BYTES);
        } else {
            reader(&comm);
            phase.arrive_and_wait(3);
        }
        let outcome = request.finish().map(drop);
        phase.increment();
        check(rank, outcome, &request.wait().unwrap_or_else(|failed| failed.buffers));
    });
    let mut statuses = ranks.into_iter().map(Process::wait);
    let root = statuses.next().unwrap();
    phase.increment();
    [root, statuses.next().unwrap()]
}

#[test]
fn a_rank_that_dies_while_it_writes_to_a_shared_buffer_releases_its_owner() {
    run_in_fixture(|| {
        restrictions::limit(Resource::RLIMIT_CORE, 0);
        // The root copies from the back, so it crashes inside its first write.
        let trap = |start: *mut u8, len: usize| {
            // SAFETY: the pages lie in the buffer, and the resulting crash is intended.
            let status =
                unsafe { libc::mprotect(start.add(len - (64 << 10)).cast(), 64 << 10, libc::PROT_NONE) };
            assert_eq!(status, 0);
        };
        let statuses =
            pause_shared_write(trap, |_| {}, |_, outcome, _| _ = expect_error(outcome, PeerDied, &[0]));
        assert!(
            matches!(statuses, [WaitStatus::Signaled(_, Signal::SIGSEGV, _), WaitStatus::Exited(_, 0)]),
            "{statuses:?}"
        );
    });
}

#[test]
fn nobody_writes_to_the_shared_buffer_of_a_rank_that_has_failed() {
    run_in_fixture(|| {
        let fail_communicator = |comm: &Communicator| _ = comm.fail(Error::new(PeerDied, "on purpose"));
        let statuses = pause_shared_write(
            |_, _| {},
            fail_communicator,
            |rank, outcome, buffer| {
                assert!(outcome.is_err() && buffer[buffer.len() - 1] == 1 - rank as u8);
            },
        );
        assert!(matches!(statuses, [WaitStatus::Exited(_, 0), WaitStatus::Exited(_, 0)]), "{statuses:?}");
    });
}

#[test]
fn a_rank_may_exit_or_be_killed_after_completing_its_call() {
    run_in_fixture(|| {
        for end in [drop, |_comm| die()] as [ExitAction; 2] {
            let exit_count = Counter::new();
            let mut ranks = start(&Options::new(), 3, |mut comm| {
                let (rank, mut pair) = (comm.rank(), comm.split((comm.rank() > 0).then_some(0), 0).unwrap());
                let mut data = [[0u8; 4000], [9; 4000]][usize::from(rank == 0)];
                exit_count.wait_for(rank.min(1));
                comm.broadcast(&mut data, 0).unwrap();
                let Some(pair) = &mut pair else {
                    comm.multicast(&data, [1, 2], 5).unwrap();
                    return end(comm);
                };
                assert_eq!((data, &*comm.receive_view::<u8>(0, 5).unwrap().0), ([9; 4000], &[9; 4000][..]));
                // Rank 1 waits long enough to check the liveness of the rank that exited.
                std::thread::sleep(std::time::Duration::from_millis(100) * (rank as u32 - 1));
                comm.send_receive(&[0], 3 - rank, &mut [0], 3 - rank, 0).unwrap();
                pair.barrier().unwrap();
                comm.close().unwrap();
            });
            ranks.remove(0).wait();
            exit_count.increment();
            expect_all_succeed(ranks);
        }
    });
}

#[test]
fn the_error_persists_and_survivors_can_rejoin() {
    run_in_fixture(|| {
        expect_survivors_report(
            (4, 3),
            |_comm| die(),
            Communicator::barrier,
            |comm, error| {
                let later = [
                    comm.check(),
                    comm.broadcast(&mut [0], 0),
                    comm.send(&[0], 0, 0),
                    comm.receive(&mut [0], 1, 0).map(drop),
                    comm.duplicate().map(drop),
                    Form::Waited.run(comm, op::barrier()),
                    Form::Persistent.run(comm, op::barrier()),
                ];
                assert!(later.iter().all(|outcome| outcome.as_ref() == Err(&error)), "{later:?}");
                check_collectives(&Communicator::join("afresh", comm.rank(), 3).unwrap());
            },
        );
    });
}

#[test]
fn inherited_handles_are_inert_in_a_forked_child() {
    run_in_fixture(|| {
        let forked = Counter::new();
        run_job(2, |comm| {
            let mut buffer = comm.alloc::<u8>(16 << 20).unwrap();
            buffer.fill(5);
            forked.wait_for(comm.rank());
            // It has no root until after the fork, so it is in flight on both ranks.
            let request = comm.start(op::broadcast_any_root(vec![0u8])).unwrap();
            let mut held = Some((request, buffer, comm));
            fork(|| {
                let (mut request, _buffer, mut comm) = held.take().unwrap();
                let calls = [
                    request.test().map(drop),
                    comm.barrier(),
                    comm.send(&[0], 0, 0),
                    comm.alloc::<u8>(1).map(drop),
                ];
                calls.into_iter().for_each(|outcome| _ = expect_error(outcome, Forked, &[]));
                Communicator::join("own", 0, 1).unwrap().barrier().unwrap();
            })
            .expect_success();
            forked.increment();
            let (mut request, buffer, comm) = held.unwrap();
            if comm.rank() == 1 {
                request.become_root(|message| message[0] = 9).unwrap();
            }
            assert_eq!(request.wait().unwrap(), [9]);
            assert!(buffer.iter().all(|&byte| byte == 5));
            check_collectives(&comm);
        });
    });
}
