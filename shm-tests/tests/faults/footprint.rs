//! Memory and address space are proportional to what is in use.

use std::fs;
use std::os::unix::fs::MetadataExt;

use nix::sys::resource::Resource;
use nix::unistd::getpid;
use shmcoll::{Communicator, Error, ErrorKind, InPlace, Options, ReduceOp, op};

use crate::fixture::*;
use crate::restrictions;

const MIB: usize = 1 << 20;

/// The bytes of memory in this job's segment.
fn measure_segment() -> usize {
    fs::metadata(find_segment(getpid()).unwrap()).unwrap().blocks() as usize * 512
}

fn measure_address_space() -> usize {
    let pages = fs::read_to_string("/proc/self/statm").unwrap();
    pages.split(' ').next().unwrap().parse::<usize>().unwrap() * 4096
}

#[test]
fn address_space_follows_the_buffers_in_use() {
    run_in_fixture(|| {
        let before = measure_address_space();
        run_job(2, |mut comm| {
            let joined = measure_address_space();
            assert!(joined < before + 32 * MIB, "joining took {} MiB", (joined - before) / MIB);
            for len in [200 * MIB, 20 * MIB, 90 * MIB] {
                let mut buffer = comm.alloc::<u8>(len).unwrap();
                buffer.fill(comm.rank() as u8 + 1);
                comm.allreduce(InPlace, &mut buffer, ReduceOp::Sum).unwrap();
                assert_eq!([buffer[0], buffer[len / 2], buffer[len - 1]], [3; 3]);
                assert!(measure_address_space() < joined + 2 * len + 16 * MIB);
                drop(buffer);
                comm.barrier().unwrap();
            }
            drop(comm.alloc::<u8>(1).unwrap());
            assert!(measure_address_space() < joined + 16 * MIB);
        });
    });
}

#[test]
fn most_of_an_address_space_limit_can_be_allocated() {
    run_in_fixture(|| {
        restrictions::limit(Resource::RLIMIT_AS, (measure_address_space() + 512 * MIB) as u64);
        run_job(1, |comm| {
            assert!(Vec::<u8>::new().try_reserve(400 * MIB).is_ok());
            assert_eq!(comm.alloc::<u8>(400 * MIB).unwrap().len(), 400 * MIB);
        });
    });
}

#[test]
fn short_blocks_do_not_keep_the_pages_of_long_ones() {
    run_in_fixture(|| {
        for short_len in [64, 300_000] {
            run_job(1, |comm| {
                let before = measure_segment();
                let allocate_pair =
                    |_| (comm.alloc::<u8>(4 * MIB).unwrap(), comm.alloc::<u8>(short_len).unwrap());
                let (long, mut short): (Vec<_>, Vec<_>) = (0..100).map(allocate_pair).unzip();
                short.iter_mut().for_each(|block| block.fill(7));
                drop(long);
                let held = measure_segment() - before;
                assert!(held < 56 * MIB + 150 * short_len, "{} MiB are held", held / MIB);
                assert!(short.iter().all(|block| block.iter().all(|&byte| byte == 7)));
                assert!(comm.alloc::<u8>(4 * MIB).unwrap().iter().all(|&byte| byte == 0));
            });
        }
    });
}

#[test]
fn the_last_view_frees_its_memory_while_the_root_is_idle() {
    run_in_fixture(|| {
        for (len, view_count) in [(100 * MIB, 1), (2 * MIB, 50)] {
            let step = Counter::new();
            run_job(2, |mut comm| {
                let before = measure_segment();
                comm.barrier().unwrap();
                let broadcast = |_| {
                    let buffer = (comm.rank() == 0).then(|| comm.alloc::<u8>(len).unwrap());
                    let buffer = buffer.map(|mut buffer| {
                        buffer.fill(9);
                        buffer
                    });
                    comm.broadcast_view(buffer, 0).unwrap()
                };
                let views: Vec<_> = (0..view_count).map(broadcast).collect();
                if comm.rank() == 0 {
                    drop(views);
                    return step.arrive_and_wait(2);
                }
                step.wait_for(1);
                assert!(views.iter().all(|view| view[0] == 9 && view[len / 2] == 9));
                drop(views);
                let held = measure_segment() - before;
                step.increment();
                assert!(held < 32 * MIB, "{} MiB are held", held / MIB);
            });
        }
    });
}

#[test]
fn a_long_multicast_is_freed_while_its_sender_is_idle() {
    run_in_fixture(|| {
        let step = Counter::new();
        run_job(3, |mut comm| {
            let (before, mut data) = (measure_segment(), vec![comm.rank() as u8; 64 * MIB]);
            comm.barrier().unwrap();
            match comm.rank() {
                0 => comm.multicast(&data, [1, 2], 0).unwrap(),
                1 => assert_eq!(comm.receive_view::<u8>(0, 0).unwrap().0[..], vec![0; data.len()]),
                _ => assert!(comm.receive(&mut data, 0, 0).is_ok() && !data.contains(&2)),
            }
            step.arrive_and_wait(3);
            assert!(measure_segment() < before + 8 * MIB);
        });
    });
}

#[test]
fn unmatched_multicasts_are_bounded() {
    run_in_fixture(|| {
        for (len, receivers) in [(MIB, &[1, 2][..]), (2 * MIB, &[1, 2]), (MIB, &[2])] {
            let step = Counter::new();
            run_job(3, |mut comm| {
                let (before, data) = (measure_segment(), std::sync::Arc::<[u8]>::from(vec![5; len]));
                comm.barrier().unwrap();
                let tags = 0..200;
                if comm.rank() == 0 {
                    let start =
                        |tag| comm.start(op::multicast(data.clone(), receivers.to_vec(), tag)).unwrap();
                    let mut requests: Vec<_> = tags.map(start).collect();
                    for request in &mut requests {
                        request.test().unwrap();
                    }
                    let held = measure_segment() - before;
                    step.increment();
                    assert!(held < 24 * MIB, "{} MiB are held", held / MIB);
                    shmcoll::wait_all(&mut requests).unwrap();
                } else if receivers.contains(&comm.rank()) {
                    // One receiver receives all of them before the other receives any.
                    step.wait_for(if comm.rank() == receivers[0] { 1 } else { 2 });
                    for tag in tags.rev() {
                        assert!(comm.receive_view::<u8>(0, tag).unwrap().0[..] == data[..]);
                    }
                    step.increment();
                }
                comm.barrier().unwrap();
            });
        }
    });
}

#[test]
fn the_first_group_takes_only_its_control_blocks() {
    run_in_fixture(|| {
        run_job(8, |mut comm| {
            let before = measure_segment();
            comm.barrier().unwrap();
            let mut duplicate = comm.duplicate().unwrap();
            duplicate.barrier().unwrap();
            assert!(measure_segment() - before <= 8 * (200 << 10));
        });
    });
}

#[test]
fn a_block_is_reused_where_holes_cannot_be_punched() {
    run_in_fixture(|| {
        run_job(1, |comm| {
            let before = measure_segment();
            let mut first = comm.alloc::<u8>(20 * MIB).unwrap();
            first.fill(1);
            restrictions::deny_hole_punching();
            drop(first);
            for _ in 0..10 {
                let mut buffer = comm.alloc::<u8>(20 * MIB).unwrap();
                assert!(!buffer.contains(&1));
                buffer.fill(1);
            }
            assert!((20 * MIB..24 * MIB).contains(&(measure_segment() - before)));
        });
    });
}

/// The reader has begun a transfer from a buffer that its owner then frees.
#[test]
fn a_buffer_that_is_freed_after_a_failure_gives_its_reader_the_error() {
    run_in_fixture(|| {
        let step = Counter::new();
        let work = |mut comm: Communicator| {
            let mut group = comm.duplicate().unwrap();
            let len = 64 * MIB;
            if comm.rank() == 0 {
                let request = group.start(op::broadcast(comm.alloc::<u8>(len).unwrap(), 0)).unwrap();
                step.arrive_and_wait(2);
                group.fail(Error::new(ErrorKind::System, "on purpose"));
                drop(request);
                let _next = comm.alloc::<u8>(len / 3).unwrap();
                step.increment();
            } else {
                step.wait_for(1);
                let request = group.start(op::broadcast(vec![0u8; len], 0)).unwrap();
                step.arrive_and_wait(3);
                drop(comm.alloc::<u8>(len / 5).unwrap());
                expect_error(request.wait().map_err(Error::from), ErrorKind::System, &[0]);
                assert!(group.barrier().is_err());
            }
            comm.barrier().unwrap();
        };
        expect_all_succeed(start(&Options::new(), 2, work));
    });
}

#[test]
fn a_receiver_may_free_its_buffer_before_a_helping_sender_polls_again() {
    run_in_fixture(|| {
        let (started, freed) = (Counter::new(), Counter::new());
        expect_all_succeed(start(&Options::new().crowded(false), 2, |mut comm| {
            let mut buffer = comm.alloc::<u8>(16 * MIB).unwrap();
            if comm.rank() == 0 {
                buffer.fill(7);
                let request = comm.start(op::send(buffer, 1, 0)).unwrap();
                started.increment();
                freed.wait_for(1);
                request.wait().unwrap();
            } else {
                started.wait_for(1);
                comm.receive(&mut buffer, 0, 0).unwrap();
                assert!(buffer.iter().all(|&byte| byte == 7));
                drop(buffer);
                freed.increment();
            }
            comm.barrier().unwrap();
        }));
    });
}
