//! Broadcasts whose receivers do not know the root.

use std::sync::Mutex;

use shmcoll::{Communicator, ErrorKind, Request, RootClaim, Way, op};

use crate::job::{
    KIB, LENGTHS, Semaphore, assert_error, assert_message, generate_message, options, run_isolated, run_jobs,
    run_jobs_with,
};
use crate::runner::run_random;

type Pending = Request<'static, Vec<u8>>;

fn start_broadcast(comm: &Communicator, len: usize) -> Pending {
    comm.start(op::broadcast_any_root(vec![0; len])).unwrap()
}

/// Sends message `key` if this rank is `root`.
fn send_if_root(comm: &Communicator, request: &mut Pending, root: usize, key: usize) {
    if comm.rank() == root {
        request.become_root(|buffer| *buffer = generate_message(key, buffer.len())).unwrap();
    }
}

#[track_caller]
fn finish_broadcast(mut request: Pending, root: usize, key: usize, len: usize) {
    assert_eq!(request.finish().unwrap().source, root);
    assert_message(&request.wait().unwrap(), key, len);
}

#[test]
fn every_rank_can_be_the_root() {
    run_jobs(&[1, 2, 3, 4, 5, 6, 7, 8, 9, 16], |comm| {
        for root in 0..comm.size() {
            for len in LENGTHS.into_iter().filter(|&len| len < 100 * KIB || root + 1 == comm.size()) {
                comm.set_way(Way::ALL.get((comm.rank() + root + len) % 5).copied()).unwrap();
                let mut request = start_broadcast(comm, len);
                send_if_root(comm, &mut request, root, root + len);
                finish_broadcast(request, root, root + len, len);
            }
        }
    });
}

#[test]
fn a_persistent_one_takes_a_new_root_each_time_in_mixed_buffers() {
    const LEN: usize = 100_003;
    run_jobs(&[6], |comm| {
        let (mut private, mut shared) = (vec![0; LEN], comm.alloc::<u8>(LEN).unwrap());
        let buffer = if comm.rank() % 3 == 0 { &mut private[..] } else { &mut shared[..] };
        shmcoll::scope(|scope| {
            let mut broadcast = scope.persistent(comm, op::broadcast_any_root(buffer)).unwrap();
            for root in 0..comm.size() {
                broadcast.start().unwrap();
                if comm.rank() == root {
                    broadcast
                        .become_root(|buffer| buffer.copy_from_slice(&generate_message(root, LEN)))
                        .unwrap();
                }
                assert_eq!(broadcast.wait().unwrap().source, root);
                assert_message(broadcast.buffers().unwrap(), root, LEN);
            }
        });
    });
}

#[test]
fn the_root_may_come_hundreds_of_calls_later() {
    run_jobs(&[2, 5], |comm| {
        let (mut request, root) = (start_broadcast(comm, 9001), comm.size() - 1);
        run_random(comm, 0..300, 8 * KIB);
        assert!(!request.test().unwrap());
        comm.barrier().unwrap();
        send_if_root(comm, &mut request, root, 1);
        finish_broadcast(request, root, 1, 9001);
    });
}

#[test]
fn many_in_flight_find_their_roots_in_reverse_order() {
    run_jobs(&[3, 6], |comm| {
        let len = |ordinal: usize| [5, 700, 40_009][ordinal % 7 % 3];
        let requests: Vec<_> = (0..300).map(|ordinal| start_broadcast(comm, len(ordinal))).collect();
        for (ordinal, mut request) in requests.into_iter().enumerate().rev() {
            send_if_root(comm, &mut request, ordinal % comm.size(), ordinal);
            finish_broadcast(request, ordinal % comm.size(), ordinal, len(ordinal));
        }
    });
}

#[test]
fn sequence_numbers_wrap_and_slots_are_reused() {
    run_jobs_with(&options().first_sequence(u64::MAX - 1100), &[3], &|comm| {
        let mut requests: Vec<_> = (0..2500).map(|_| start_broadcast(comm, 24)).collect();
        requests
            .iter_mut()
            .enumerate()
            .for_each(|(ordinal, request)| send_if_root(comm, request, ordinal % 3, ordinal));
        requests
            .into_iter()
            .enumerate()
            .for_each(|(ordinal, request)| finish_broadcast(request, ordinal % 3, ordinal, 24));
    });
}

#[test]
fn a_second_claim_is_refused_and_its_rank_receives() {
    run_isolated(|| {
        for [first, second] in [[0, 1], [2, 1], [0, 4], [4, 3]] {
            let (claimed, refused) = (Semaphore::new(), Semaphore::new());
            run_jobs(&[5], |comm| {
                let mut request = start_broadcast(comm, 5000);
                comm.barrier().unwrap();
                if comm.rank() == first {
                    // The winner sends nothing before the other rank has been refused.
                    let fill = |buffer: &mut Vec<u8>| {
                        claimed.release(1);
                        refused.acquire(1);
                        *buffer = generate_message(first, 5000);
                    };
                    request.become_root(fill).unwrap();
                } else if comm.rank() == second {
                    claimed.acquire(1);
                    let error = request.become_root(|_| unreachable!()).unwrap_err();
                    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Mismatch, &[first][..]));
                    refused.release(1);
                }
                finish_broadcast(request, first, first, 5000);
                comm.barrier().unwrap();
            });
        }
    });
}

#[test]
fn ranks_that_all_claim_at_once_agree_on_one_root() {
    run_jobs(&[2, 5], |comm| {
        // More than have slots, so that some claims are provisional.
        let mut requests: Vec<_> = (0..1500).map(|_| start_broadcast(comm, 24)).collect();
        let fill = |buffer: &mut Vec<u8>| *buffer = generate_message(comm.rank(), 24);
        let claims: Vec<_> = requests.iter_mut().rev().map(|request| request.become_root(fill)).collect();
        let mut roots = Vec::new();
        for (mut request, claim) in requests.into_iter().zip(claims.into_iter().rev()) {
            let root = request.finish().unwrap().source;
            assert!(claim.is_ok() || root != comm.rank());
            finish_broadcast(request, root, root, 24);
            roots.push(root);
        }
        assert!(comm.allgather_vec(&roots).unwrap().0 == roots.repeat(comm.size()));
    });
}

#[test]
fn a_progress_callback_claims_the_root_of_the_awaited_broadcast() {
    static CLAIM: Mutex<Option<RootClaim>> = Mutex::new(None);
    let claim_root = || {
        CLAIM.lock().unwrap().take().map_or(Ok(()), |claim| {
            assert_error(&claim.become_root(&[0i8; 9]).unwrap_err(), ErrorKind::InvalidArgument, "holds i8");
            assert_error(
                &claim.become_root(&[0u8; 8]).unwrap_err(),
                ErrorKind::InvalidArgument,
                "has 8 bytes",
            );
            claim.become_root(&generate_message(3, 9))
        })
    };
    run_jobs_with(&options().progress(claim_root), &[1, 3], &|comm| {
        let (request, root) = (start_broadcast(comm, 9), comm.size() - 1);
        // On a late rank other than the root, the broadcast finishes as it starts, and so has no claim.
        let claim = request.root_claim();
        *CLAIM.lock().unwrap() = (comm.rank() == root).then(|| claim.clone().unwrap());
        finish_broadcast(request, root, 3, 9);
        let _next = comm.start(op::barrier()).unwrap();
        if let Some(claim) = claim {
            assert_error(
                &claim.become_root(&[0u8; 9]).unwrap_err(),
                ErrorKind::InvalidArgument,
                "not in flight",
            );
        }
    });
}

#[test]
fn only_an_unfinished_any_root_broadcast_can_be_given_a_root() {
    run_jobs(&[2], |comm| {
        let mut request = start_broadcast(comm, 9);
        send_if_root(comm, &mut request, 1, 0);
        request.finish().unwrap();
        let error = request.become_root(|_| unreachable!()).unwrap_err();
        assert_error(&error, ErrorKind::InvalidArgument, "not in flight");

        let mut receive = comm.start(op::receive(vec![0u8], 0, 0)).unwrap();
        let error = receive.become_root(|_| unreachable!()).unwrap_err();
        assert_error(&error, ErrorKind::InvalidArgument, "only an any-root broadcast");
        comm.barrier().unwrap();
    });
}
