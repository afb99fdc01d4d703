//! Namespaces, and kernel copies between sibling processes.

use std::time::{Duration, Instant};

use nix::sched::CloneFlags;
use shmcoll::Communicator;

use crate::common_steps::check_death_detection;
use crate::fixture::*;
use crate::workload::check_collectives;
use crate::{isolation, restrictions};

#[test]
fn a_dev_shm_of_one_megabyte_is_no_limit() {
    run_in_fixture(|| {
        isolation::enter(CloneFlags::CLONE_NEWNS);
        let (kind, size) = (c"tmpfs".as_ptr(), c"size=1m".as_ptr().cast());
        // SAFETY: all are C strings.
        assert_eq!(unsafe { libc::mount(kind, c"/dev/shm".as_ptr(), kind, 0, size) }, 0);
        assert!(std::fs::write("/dev/shm/filler", vec![0; 2 << 20]).is_err());
        run_job(2, |mut comm| {
            check_collectives(&comm);
            let mut buffer = comm.alloc::<u64>(32 << 20).unwrap();
            if comm.rank() == 0 {
                buffer.iter_mut().zip(0..).for_each(|(slot, value)| *slot = value);
            }
            comm.broadcast(&mut buffer, 0).unwrap();
            assert!(buffer.iter().copied().eq(0..32 << 20));
        });
    });
}

#[test]
fn kernel_copy_may_be_denied_to_one_rank_after_joining() {
    run_in_fixture(|| {
        for denied in 0..3 {
            run_job(3, |comm| {
                assert!(comm.has_kernel_copy(), "this test needs process_vm_readv to work at first");
                if comm.rank() == denied {
                    restrictions::deny_syscall(libc::SYS_process_vm_readv);
                }
                check_collectives(&comm);
            });
        }
    });
}

#[test]
fn ranks_in_separate_namespaces_need_only_share_a_directory() {
    run_in_fixture(|| {
        let joins: [fn(usize) -> _; 2] =
            [|rank| Communicator::join(JOB, rank, 3), |rank| Communicator::join_at("socket", rank, 3)];
        for join in joins {
            expect_all_succeed(fork_each(0..3, |rank| {
                isolation::enter(
                    CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWIPC | CloneFlags::CLONE_NEWNET,
                );
                fork(|| {
                    assert_eq!(std::process::id(), 1);
                    check_death_detection(join(rank).unwrap());
                })
                .expect_success();
            }));
        }
    });
}

#[test]
fn ranks_with_different_inner_uids_join_promptly() {
    run_in_fixture(|| {
        let ready = Counter::new();
        expect_all_succeed(fork_each(0..3, |rank| {
            isolation::enter_with_uid(CloneFlags::empty(), 1000 * rank as u32);
            ready.arrive_and_wait(3);
            let start = Instant::now();
            for _ in 0..9 {
                Communicator::join(JOB, rank, 3).unwrap().barrier().unwrap();
            }
            assert!(start.elapsed() < Duration::from_secs(5), "9 joins took {:?}", start.elapsed());
            check_collectives(&Communicator::join(JOB, rank, 3).unwrap());
        }));
    });
}
