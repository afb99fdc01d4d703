//! One message to any subset of the ranks.

use shm_tests::case::{generator, pick};
use shmcoll::{ANY_SOURCE, LaidOut, Layout, Status, op, wait_all};

use crate::job::{KIB, LENGTHS, MIB, assert_message, generate_message, run_jobs, run_jobs_with_semaphore};
use crate::memory::{measure_idle_segment, measure_private_peak};

#[test]
fn every_subset_from_every_sender() {
    run_jobs(&[4], |comm| {
        let rank = comm.rank();
        for (sender, subset) in (0..4).flat_map(|sender| (0..16usize).map(move |subset| (sender, subset))) {
            let (key, to) = (16 * sender + subset, (0..4).filter(|to| subset >> to & 1 == 1));
            let len = LENGTHS[key % LENGTHS.len()];
            // Naming a rank twice sends to it once.
            let send = (rank == sender).then(|| {
                comm.start(op::multicast(generate_message(key, len), to.clone().chain(to), 0)).unwrap()
            });
            if subset >> rank & 1 == 1 {
                let (bytes, status) = comm.receive_vec(sender, 0).unwrap();
                assert_eq!(status, Status { source: sender, len });
                assert_message(&bytes, key, len);
            }
            send.map(|send| send.wait().unwrap());
        }
    });
}

#[test]
fn ranks_outside_the_subset_are_never_waited_for() {
    run_jobs_with_semaphore(&[5], |comm, semaphore| {
        if comm.rank() % 2 == 1 {
            return semaphore.acquire(3);
        }
        for (ordinal, len) in LENGTHS.into_iter().cycle().take(60).enumerate() {
            match comm.rank() {
                2 => comm.multicast(generate_message(ordinal, len), [4, 0], 1).unwrap(),
                0 => assert_message(&comm.receive_view(ANY_SOURCE, 1).unwrap().0, ordinal, len),
                _ => assert_message(&comm.receive_vec(ANY_SOURCE, 1).unwrap().0, ordinal, len),
            }
        }
        semaphore.release(2);
    });
}

#[test]
fn views_share_one_copy_that_later_messages_do_not_overwrite() {
    const LEN: usize = 24 * MIB;
    run_jobs(&[4], |comm| {
        let before = measure_idle_segment(comm);
        let mut views = Vec::new();
        for len in [LEN, 100 * KIB] {
            if comm.rank() == 0 {
                comm.multicast(generate_message(len, len), 1..4, 0).unwrap();
            } else {
                let peak =
                    measure_private_peak(|| views.push((comm.receive_view::<u8>(0, 0).unwrap().0, len)));
                assert!(peak < len / 2, "a borrower took {peak} private bytes");
            }
        }
        let grown = measure_idle_segment(comm) - before;
        assert!((LEN..LEN + 8 * MIB).contains(&grown), "the segment grew by {grown} bytes");
        for _ in 0..40 {
            comm.broadcast(&mut vec![0u8; 300 * KIB], 0).unwrap();
        }
        views.into_iter().for_each(|(view, len)| assert_message(&view, len, len));
        comm.barrier().unwrap();
        drop(comm.alloc::<u8>(1).unwrap());
        assert!(measure_idle_segment(comm) < before + 8 * MIB, "the copy was not freed");
    });
}

#[test]
fn a_strided_tile_arrives_packed() {
    run_jobs(&[3], |comm| {
        if comm.rank() == 0 {
            let tile = [Layout::strided(1, 2, 2, 4)];
            comm.multicast(LaidOut::new(&[0u64, 1, 2, 3, 4, 5, 6, 7], &tile), [1, 2], 0).unwrap();
        } else {
            assert_eq!(comm.receive_view::<u64>(0, 0).unwrap().0[..], [1, 2, 5, 6]);
        }
    });
}

#[test]
fn many_overlap_though_each_rank_starts_them_in_its_own_order() {
    run_jobs(&[3, 7], |comm| {
        let (rank, size) = (comm.rank(), comm.size());
        let mut tags: Vec<usize> = (0..400).collect();
        generator(1, [rank]).shuffle(&mut tags);
        let (mut sends, mut copies, mut views) = (Vec::new(), Vec::new(), Vec::new());
        for tag in tags {
            let random = &mut generator(2, [tag]);
            let len = if tag % 50 == 0 { MIB + 1 } else { pick(random, &LENGTHS[..5]) };
            let (sender, to) = (random.usize(..size), Vec::from_iter((0..size).filter(|_| random.bool())));
            if to.contains(&rank) && (tag + rank) % 2 == 0 {
                copies.push((comm.start(op::receive(vec![0u8; len], sender, tag as u32)).unwrap(), tag, len));
            } else if to.contains(&rank) {
                views.push((comm.start(op::receive_view::<u8>(ANY_SOURCE, tag as u32)).unwrap(), tag, len));
            }
            if rank == sender {
                sends.push(comm.start(op::multicast(generate_message(tag, len), to, tag as u32)).unwrap());
            }
        }
        wait_all(&mut sends).unwrap();
        copies.into_iter().for_each(|(copy, tag, len)| assert_message(&copy.wait().unwrap(), tag, len));
        views.into_iter().for_each(|(view, tag, len)| assert_message(&view.wait().unwrap(), tag, len));
    });
}
