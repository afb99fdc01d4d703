//! Communicators derived from other communicators.

use shm_tests::case::{COLLECTIVES, Case};
use shmcoll::{Communicator, InPlace, ReduceOp, op};

use crate::job::{KIB, MIB, run_jobs, run_jobs_with_semaphore};
use crate::memory::{measure_idle_segment, private_bytes};
use crate::runner::{run_mixed, run_random};

/// Checks that `group` consists of the world ranks `members`, in order, and that all operations work on it.
fn check_communicator(group: &mut Communicator, world_rank: usize, members: &[usize]) {
    assert_eq!((group.size(), members[group.rank()]), (members.len(), world_rank));
    assert_eq!(group.allgather_vec(&[world_rank]).unwrap().0, members);
    for (collective, seed) in COLLECTIVES.into_iter().zip(0..) {
        for bytes in [12, 40_009] {
            run_mixed(group, Case::new(collective, seed + bytes as u64, group.size(), bytes));
        }
    }
    let (next, previous) =
        ((group.rank() + 1) % group.size(), (group.rank() + group.size() - 1) % group.size());
    let mut found = [0];
    assert_eq!(group.send_receive(&[world_rank], next, &mut found, None, 0).unwrap().source, previous);
    let mut request = group.start(op::broadcast_any_root(vec![0])).unwrap();
    if next == 0 {
        request.become_root(|buffer| buffer[0] = world_rank).unwrap();
    }
    assert_eq!([found[0], request.wait().unwrap()[0]], [members[previous], members[members.len() - 1]]);
}

#[test]
fn a_split_orders_by_key_and_then_by_rank() {
    run_jobs(&[7], |comm| {
        let rank = comm.rank();
        let colour = [Some(0), Some(u64::MAX), Some(0), None, Some(0), Some(u64::MAX), Some(0)][rank];
        let key = [5, 0, i64::MIN, 0, 5, 0, -1][rank];
        match (comm.split(colour, key).unwrap(), colour) {
            (Some(mut group), Some(0)) => check_communicator(&mut group, rank, &[2, 6, 0, 4]),
            (Some(mut group), Some(_)) => check_communicator(&mut group, rank, &[1, 5]),
            (group, _) => assert!(group.is_none() && colour.is_none()),
        }
    });
}

#[test]
fn groups_nest_and_outlive_their_parents() {
    run_jobs(&[8], |comm| {
        let rank = comm.rank();
        let (mut group, mut members) = (comm.duplicate().unwrap(), Vec::from_iter(0..8));
        while members.len() > 1 {
            let half = group.rank() % 2;
            group = group.split(Some(half as u64), -(group.rank() as i64)).unwrap().unwrap();
            members = members.into_iter().skip(half).step_by(2).rev().collect();
            check_communicator(&mut group, rank, &members);
        }
        group.close().unwrap();
    });
}

#[test]
fn only_its_members_take_part_in_a_subgroup() {
    run_jobs_with_semaphore(&[5], |comm, semaphore| {
        let rank = comm.rank();
        if rank == 0 {
            return semaphore.acquire(4);
        }
        for members in [&[4, 1, 3][..], &[2, 3], &[1, 2, 3, 4], &[3, 4, 1], &[2]] {
            if members.contains(&rank) {
                check_communicator(&mut comm.subgroup(members).unwrap(), rank, members);
            }
        }
        semaphore.release(1);
    });
}

#[test]
fn a_host_library_forms_a_group_by_its_own_exchange() {
    run_jobs(&[4], |comm| {
        let rank = comm.rank();
        let mut host = comm.split(Some(rank as u64 % 2), -(rank as i64)).unwrap().unwrap();
        let mut group =
            comm.embed_group(|member_info| Ok(host.allgather_vec(&[member_info.unwrap()])?.0)).unwrap();
        check_communicator(&mut group, rank, &[rank % 2 + 2, rank % 2]);
    });
}

#[test]
fn a_duplicate_has_calls_and_messages_of_its_own() {
    run_jobs(&[2], |comm| {
        let (rank, duplicate_comm) = (comm.rank(), comm.duplicate().unwrap());
        let groups = [&*comm, &duplicate_comm];
        let order = [rank, 1 - rank];
        let sums = order.map(|ordinal| {
            groups[ordinal].start(op::allreduce(InPlace, vec![ordinal + 1], ReduceOp::Sum)).unwrap()
        });
        assert_eq!(sums.map(|sum| sum.wait().unwrap().1[0]), order.map(|ordinal| 2 * ordinal + 2));
        let _sends =
            order.map(|ordinal| groups[ordinal].start(op::send(vec![ordinal], 1 - rank, 0)).unwrap());
        assert_eq!(order.map(|ordinal| groups[ordinal].receive_view::<usize>(None, 0).unwrap().0[0]), order);
    });
}

#[test]
fn threads_use_different_communicators_at_once() {
    run_jobs(&[4], |comm| {
        let rank = comm.rank();
        let mut groups = [1, 2, 1].map(|parts| comm.split(Some(rank as u64 % parts), 0).unwrap().unwrap());
        std::thread::scope(|threads| {
            for (group, first) in groups.iter_mut().zip([1000, 2000, 3000]) {
                threads.spawn(move || {
                    run_random(group, first..first + 150, 256 * KIB);
                    run_random(&group.duplicate().unwrap(), first..first + 20, KIB);
                });
            }
            run_random(comm, 0..150, 256 * KIB);
        });
    });
}

#[test]
fn a_thousand_live_groups_take_little_memory() {
    run_jobs(&[4], |comm| {
        let (shared, private) = (measure_idle_segment(comm), private_bytes());
        let mut groups: Vec<_> = (0..1000).map(|_| comm.duplicate().unwrap()).collect();
        for (ordinal, group) in groups.iter_mut().enumerate() {
            let mut values = [ordinal + group.rank(); 512];
            group.broadcast(&mut values, ordinal % 4).unwrap();
            assert_eq!(values, [ordinal + ordinal % 4; 512]);
        }
        let mut private = [private_bytes() - private];
        comm.allreduce(InPlace, &mut private, ReduceOp::Sum).unwrap();
        let shared = measure_idle_segment(comm) - shared;
        assert!(shared + private[0] < 64 * MIB, "{shared} shared and {private:?} private bytes");
    });
}

#[test]
fn a_hundred_thousand_groups_are_made_and_freed_without_a_leak() {
    run_jobs(&[2], |comm| {
        let mut cycle = |cycles: usize| {
            for ordinal in 0..cycles {
                let mut group = match ordinal % 4 {
                    0 => comm.subgroup(&[1, 0]).unwrap(),
                    _ => comm.duplicate().unwrap(),
                };
                let mut value = [ordinal * group.rank()];
                group.broadcast(&mut value, 1).unwrap();
                assert_eq!(value, [ordinal]);
            }
            [measure_idle_segment(comm), private_bytes()]
        };
        let (before, after) = (cycle(1000), cycle(100_000));
        // A leak of one word per cycle would exceed this.
        assert!((0..2).all(|kind| after[kind] <= before[kind] + 512 * KIB), "{before:?} grew to {after:?}");
    });
}

#[test]
fn a_split_against_a_duplicate_is_a_mismatch_on_every_rank() {
    crate::job::run_isolated(|| {
        for colour in [None, Some(0), Some(1)] {
            run_jobs(&[3], |comm| {
                let made = if comm.rank() == 1 { comm.duplicate().map(Some) } else { comm.split(colour, 1) };
                let words = "rank 0 called split where rank 1 called duplicate";
                crate::job::assert_error(&made.unwrap_err(), shmcoll::ErrorKind::Mismatch, words);
            });
        }
    });
}
