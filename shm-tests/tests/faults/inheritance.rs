//! Forking and closing descriptors corrupt no data.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use nix::unistd::getpid;
use shmcoll::ErrorKind;

use crate::fixture::*;

#[test]
fn a_forked_child_keeps_the_buffers_and_views_that_its_parent_drops() {
    run_in_fixture(|| {
        for len in [1000, 300_000, 4 << 20] {
            let (reuse_count, check_count) = (Counter::new(), Counter::new());
            run_job(2, |mut comm| {
                let mut group = comm.duplicate().unwrap();
                let allocate = |value: f64| {
                    let mut buffer = comm.alloc::<f64>(len).unwrap();
                    buffer.fill(value);
                    buffer
                };
                let mut buffer = allocate(1.0);
                let view = group.broadcast_view((group.rank() == 0).then(|| allocate(1.0)), 0).unwrap();
                let sent =
                    group.start(shmcoll::op::multicast(vec![1.0f64; len], [1 - group.rank()], 0)).unwrap();
                let message = group.receive_view::<f64>(1 - group.rank(), 0).unwrap().0;
                sent.wait().unwrap();
                let child = fork(|| {
                    reuse_count.wait_for(2);
                    for elements in [&buffer[..], &view, &message] {
                        assert!(elements.iter().all(|&element| element == 1.0));
                    }
                    buffer.fill(9.0);
                    check_count.increment();
                });
                drop((buffer, view, message, group));
                comm.run(shmcoll::op::barrier()).unwrap();
                let scratch: Vec<_> = (0..4).map(|_| allocate(5.0)).collect();
                reuse_count.increment();
                child.expect_success();
                assert!(scratch.iter().all(|buffer| buffer.iter().all(|&element| element == 5.0)));
                check_count.wait_for(2);
                comm.barrier().unwrap();
            });
        }
    });
}

#[test]
fn a_forked_child_does_not_write_to_its_parents_buffer_and_its_exit_frees_the_memory() {
    run_in_fixture(|| {
        run_job(1, |comm| {
            let measure_segment = || fs::metadata(find_segment(getpid()).unwrap()).unwrap().blocks() * 512;
            let (before, step) = (measure_segment(), Counter::new());
            let mut buffer = comm.alloc::<u8>(64 << 20).unwrap();
            let child = fork(|| {
                buffer[0] = 2;
                step.arrive_and_wait(2);
            });
            step.wait_for(1);
            assert_eq!(buffer[0], 0);
            drop(buffer);
            step.increment();
            child.expect_success();
            drop(comm.alloc::<u8>(1).unwrap());
            assert!(measure_segment() < before + (1 << 20));
        });
    });
}

#[test]
fn a_forked_child_keeps_the_vector_that_its_parent_reallocates_and_cannot_allocate() {
    run_in_fixture(|| {
        for len in [1000, 16 << 20] {
            run_job(1, |comm| {
                let allocate = |value: u8| {
                    let mut vector = Vec::with_capacity_in(len, comm.allocator());
                    vector.resize(len, value);
                    vector
                };
                let measure_segment =
                    || fs::metadata(find_segment(getpid()).unwrap()).unwrap().blocks() * 512;
                let (before, step) = (measure_segment(), Counter::new());
                let (mut grown, mut kept) = (allocate(1), Some(allocate(2)));
                let child = fork(|| {
                    step.wait_for(1);
                    assert!(grown.try_reserve(len).is_err());
                    assert!(grown == vec![1; len]);
                    kept.take().unwrap().fill(9);
                });
                grown.reserve(len);
                let scratch = [allocate(5), allocate(5)];
                step.increment();
                child.expect_success();
                assert!(grown == vec![1; len] && kept.unwrap() == vec![2; len]);
                assert!(scratch.iter().all(|vector| *vector == vec![5; len]));
                drop((grown, scratch));
                drop(Box::new_in(0u8, comm.allocator()));
                assert!(measure_segment() < before + (1 << 20));
            });
        }
    });
}

#[test]
fn a_file_that_reuses_the_segments_descriptor_is_unmodified() {
    run_in_fixture(|| {
        run_job(1, |comm| {
            let buffer = comm.alloc::<u8>(16 << 20).unwrap();
            let number =
                find_segment(getpid()).unwrap().file_name().unwrap().to_str().unwrap().parse().unwrap();
            let contents = vec![b'x'; 48 << 20];
            fs::write("output", &contents).unwrap();
            let file = File::options().read(true).write(true).open("output").unwrap();
            // SAFETY: the library must cope with losing the descriptor.
            assert_eq!(unsafe { libc::dup2(file.as_raw_fd(), number) }, number);
            drop(buffer);
            let error = expect_error(comm.alloc::<u8>(16 << 20), ErrorKind::System, &[]);
            expect_substrings(&error, &["closed the file descriptor"]);
            drop(comm);
            assert!(fs::read(format!("/proc/self/fd/{number}")).unwrap() == contents);
        });
    });
}
