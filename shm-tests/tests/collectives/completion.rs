//! Every completion function gives the same result, exactly once.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use shm_tests::case::{Case, generator};
use shmcoll::{Completion, ErrorKind, InPlace, ReduceOp, Way, op, test_all, test_any, wait_all, wait_any};

use crate::job::{
    KIB, MIB, assert_error, assert_message, generate_message, poll_until, run_jobs, run_jobs_with_semaphore,
};
use crate::runner::{InFlight, run_mixed};

type Driver = fn(&mut [&mut dyn Completion]);

/// Calls `next` until it has reported every request, each of them once.
fn complete_each(count: usize, mut next: impl FnMut() -> Option<usize>) {
    let mut seen = vec![false; count];
    poll_until(|| {
        next()
            .inspect(|&index| assert!(!std::mem::replace(&mut seen[index], true), "{index} finished twice"));
        !seen.contains(&false)
    });
    assert_eq!(next(), None);
}

const DRIVERS: [Driver; 5] = [
    |requests| wait_all(requests).unwrap(),
    |requests| poll_until(|| test_all(requests).unwrap()),
    |requests| requests.chunks_mut(1).rev().for_each(|one| poll_until(|| test_all(one).unwrap())),
    |requests| complete_each(requests.len(), || test_any(requests).unwrap()),
    |requests| complete_each(requests.len(), || wait_any(requests).unwrap()),
];

#[test]
fn every_function_finishes_requests_of_mixed_kinds_and_communicators() {
    run_jobs(&[1, 2, 4], |comm| {
        let (rank, size, other) = (comm.rank(), comm.size(), comm.duplicate().unwrap());
        let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
        for (ordinal, len) in [1, 5000, 200_003].into_iter().enumerate() {
            for step_index in 0..DRIVERS.len() {
                let mut sums =
                    comm.start(op::allreduce(InPlace, vec![rank + 1; len], ReduceOp::Sum)).unwrap();
                let mut scan = other.persistent(op::scan(InPlace, vec![1; len], ReduceOp::Sum)).unwrap();
                scan.start().unwrap();
                let mut barrier = comm.start(op::barrier()).unwrap();
                let mut send = other.start(op::send(generate_message(rank, len), next, 3)).unwrap();
                let mut receive = other.start(op::receive(vec![0u8; len], previous, 3)).unwrap();

                let requests: &mut [&mut dyn Completion] =
                    &mut [&mut sums, &mut scan, &mut barrier, &mut send, &mut receive];
                DRIVERS[(step_index + ordinal * rank) % DRIVERS.len()](requests);
                assert_eq!((test_all(requests), wait_any(requests)), (Ok(true), Ok(None)));

                assert!(sums.wait().unwrap().1 == vec![size * (size + 1) / 2; len]);
                assert!(scan.buffers().unwrap().1 == vec![rank + 1; len]);
                assert_message(&receive.wait().unwrap(), previous, len);
            }
        }
    });
}

#[test]
fn a_closure_is_applied_once_and_released_once() {
    run_jobs(&[2], |comm| {
        for driver in DRIVERS {
            let calls = Arc::new(AtomicUsize::new(0));
            let counted = calls.clone();
            let add = Arc::new(move |left: u8, right: u8| {
                counted.fetch_add(1, Relaxed);
                left + right
            });
            let mut request = comm.start(op::reduce(vec![2], vec![0], add, 0)).unwrap();
            driver(&mut [&mut request]);
            assert!(request.test().unwrap());
            assert_eq!(request.wait().unwrap().1[0], [4, 0][comm.rank()]);
            assert_eq!((calls.load(Relaxed), Arc::strong_count(&calls)), ([1, 0][comm.rank()], 1));
        }
    });
}

#[test]
fn a_thousand_requests_are_waited_for_in_any_order_with_blocking_calls_between() {
    run_jobs(&[2, 5], |comm| {
        let case = |seed| Case::random(seed, comm.size(), 32 * KIB);
        let mut requests = Vec::new();
        for seed in 0..1000 {
            requests.push(InFlight::start(comm, case(seed)));
            if seed % 300 == 299 {
                run_mixed(comm, case(seed + 1000));
            }
        }
        generator(0, [comm.rank()]).shuffle(&mut requests);
        for (request, seed) in requests.into_iter().zip(2000..) {
            request.finish();
            if seed % 50 == 49 {
                run_mixed(comm, case(seed));
            }
        }
    });
}

#[test]
fn pending_requests_do_not_block_another_communicator() {
    run_jobs(&[2], |comm| {
        let other = comm.duplicate().unwrap();
        let case = |seed| Case::new(shmcoll::Collective::Allgather, seed, 2, MIB);
        let [first, second] = if comm.rank() == 0 { [&*comm, &other] } else { [&other, &*comm] };
        let early: Vec<_> = (0..12).map(|seed| InFlight::start(first, case(seed))).collect();
        for seed in 0..12 {
            InFlight::start(second, case(seed)).finish();
        }
        early.into_iter().for_each(InFlight::finish);
    });
}

#[test]
fn tests_and_timed_waits_return_before_the_peer_starts() {
    run_jobs_with_semaphore(&[2], |comm, semaphore| {
        let mut sum = comm.persistent(op::allreduce(InPlace, vec![1u32; MIB], ReduceOp::Sum)).unwrap();
        if comm.rank() == 1 {
            semaphore.acquire(1);
        }
        sum.start().unwrap();
        if comm.rank() == 0 {
            assert_eq!((sum.test(), test_any(&mut [&mut sum])), (Ok(false), Ok(None)));
            let error = sum.wait_timeout(Duration::from_millis(5)).unwrap_err();
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::Timeout, &[1][..]));
            assert_error(&sum.start().unwrap_err(), ErrorKind::InvalidArgument, "in flight");
            assert_error(&sum.buffers().unwrap_err(), ErrorKind::InvalidArgument, "in flight");
            semaphore.release(1);
        }
        assert!(sum.into_buffers().unwrap().1 == vec![2; MIB]);
    });
}

#[test]
fn a_persistent_operation_sees_new_values_and_new_buffers() {
    run_jobs(&[3], |comm| {
        let mut sum = comm.persistent(op::allreduce(vec![0], vec![0], ReduceOp::Sum)).unwrap();
        for iteration in 0..200 {
            let len = [1, 1, 900, 20_000][iteration % 4];
            *sum.buffers().unwrap() = (vec![iteration + comm.rank(); len], vec![0; len]);
            sum.start().unwrap();
            sum.wait().unwrap();
            assert!(sum.buffers().unwrap().1 == vec![3 * iteration + 3; len], "iteration {iteration}");
        }
    });
}

#[test]
fn dropped_and_forgotten_requests_still_complete() {
    run_jobs(&[2], |comm| {
        for len in [8, 3 * MIB] {
            for forget in [false, true] {
                let buffer = if comm.rank() == 0 { generate_message(len, len) } else { vec![0; len] };
                let request = comm.start(op::broadcast(buffer, 0)).unwrap();
                match comm.rank() {
                    0 if forget => std::mem::forget(request),
                    0 => drop(request),
                    _ => assert_message(&request.wait().unwrap(), len, len),
                }
                comm.barrier().unwrap();
            }
        }
    });
}

#[test]
fn a_scope_ends_the_requests_that_were_forgotten_in_it() {
    run_jobs(&[3], |comm| {
        let mut sums = vec![comm.rank() as u32; MIB];
        let mut unmatched_buffer = [0u8];
        shmcoll::scope(|scope| {
            std::mem::forget(scope.start(comm, op::allreduce(InPlace, &mut sums, ReduceOp::Sum)).unwrap());
            std::mem::forget(scope.start(comm, op::receive(&mut unmatched_buffer, comm.rank(), 0)).unwrap());
        });
        assert!(sums == vec![3; MIB]);
        comm.send(&[5u8], comm.rank(), 0).unwrap();
        assert_eq!((comm.receive_vec::<u8>(comm.rank(), 0).unwrap().0[0], unmatched_buffer[0]), (5, 0));
    });
}

#[test]
fn requests_finish_on_other_threads() {
    run_jobs(&[3], |comm| {
        std::thread::scope(|threads| {
            let senders = [0; 3].map(|_| {
                let (sender, requests) = std::sync::mpsc::channel();
                threads.spawn(|| requests.into_iter().for_each(|finish: Box<dyn FnOnce() + Send>| finish()));
                sender
            });
            for ordinal in 0..300 {
                let len = [1, 700, 30_011][ordinal % 7 % 3];
                let request = comm.start(op::allreduce(InPlace, vec![ordinal; len], ReduceOp::Sum)).unwrap();
                let finish = move || assert!(request.wait().unwrap().1 == vec![3 * ordinal; len]);
                senders[ordinal % 3].send(Box::new(finish)).unwrap();
            }
        });
    });
}

#[test]
fn a_progress_thread_serves_a_rank_that_makes_no_call() {
    run_jobs_with_semaphore(&[2], |comm, semaphore| {
        comm.set_way(Some(Way::Staged)).unwrap();
        let (group, rank) = (comm.duplicate().unwrap(), comm.rank());
        let _thread = (rank == 0).then(|| comm.progress_thread().unwrap());
        let mut sums = group.start(op::allreduce(InPlace, vec![1u32; 2 * MIB], ReduceOp::Sum)).unwrap();
        if rank == 0 {
            let _send = comm.start(op::send(generate_message(0, 8 * MIB), 1, 0)).unwrap();
            semaphore.acquire(1);
        } else {
            assert_message(&comm.receive_vec(0, 0).unwrap().0, 0, 8 * MIB);
            sums.finish().unwrap();
            semaphore.release(1);
        }
        assert!(sums.wait().unwrap().1 == vec![2; 2 * MIB]);
    });
}

#[test]
fn a_wait_after_a_refused_start_does_not_report_the_start_before() {
    run_jobs(&[1], |comm| {
        let mut sum = comm.persistent(op::allreduce(vec![1], vec![0], ReduceOp::Sum)).unwrap();
        sum.start().unwrap();
        sum.wait().unwrap();
        sum.buffers().unwrap().0.push(2);
        let refusal = sum.start().unwrap_err();
        assert_eq!(sum.wait(), Err(refusal));
    });
}

#[test]
fn a_request_that_waits_for_a_live_rank_does_not_hide_another_ones_dead_peer() {
    run_jobs(&[3], |comm| {
        let mut group = comm.duplicate().unwrap();
        let other = comm.duplicate().unwrap();
        if comm.rank() == 0 {
            let receive = |comm: &shmcoll::Communicator, from| comm.start(op::receive(vec![0u8], from, 0));
            let mut requests =
                [(&group, 1), (&other, 1), (&group, 2)].map(|(comm, from)| receive(comm, from).unwrap());
            poll_until(|| {
                // Longer than the liveness check interval, so that a check is always due for the first request.
                std::thread::sleep(Duration::from_millis(25));
                let found = shmcoll::test_any(&mut requests);
                found.inspect_err(|error| assert_eq!(error.ranks(), [2])).is_err()
            });
        } else if comm.rank() == 2 {
            group = comm.subgroup(&[2]).unwrap();
        }
        comm.barrier().unwrap();
        drop((group, other));
    });
}

#[test]
fn a_closure_whose_panic_panics_when_dropped_still_fails_the_communicator() {
    struct PanicOnDrop;
    impl Drop for PanicOnDrop {
        fn drop(&mut self) {
            panic!("the payload was dropped");
        }
    }
    run_jobs(&[2], |comm| {
        let panicking_operation = |_: u8, _: u8| -> u8 { std::panic::panic_any(PanicOnDrop) };
        let error = comm.allreduce(InPlace, &mut vec![0; 64 * KIB], &panicking_operation).unwrap_err();
        assert_eq!((error.kind(), comm.check()), (ErrorKind::Panicked, Err(error)));
    });
}
