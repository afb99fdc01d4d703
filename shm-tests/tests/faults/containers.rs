//! Results are correct with default settings under container restrictions.

use nix::sys::resource::Resource;
use shmcoll::{Communicator, InPlace, ReduceOp};

use crate::common_steps::check_death_detection;
use crate::fixture::*;
use crate::restrictions;
use crate::workload::check_collectives;

#[test]
fn kernel_copy_may_be_denied_to_one_rank_before_joining() {
    run_in_fixture(|| {
        expect_all_succeed(fork_each(0..3, |rank| {
            if rank == 1 {
                restrictions::deny_syscall(libc::SYS_process_vm_readv);
            }
            let comm = Communicator::join(JOB, rank, 3).unwrap();
            assert!(!comm.has_kernel_copy());
            check_collectives(&comm);
        }));
    });
}

#[test]
fn pidfds_are_not_needed() {
    run_in_fixture(|| {
        [libc::SYS_pidfd_open, libc::SYS_pidfd_getfd].into_iter().for_each(restrictions::deny_syscall);
        run_job(3, check_death_detection);
    });
}

#[test]
fn threads_share_a_rank_without_membarrier() {
    run_in_fixture(|| {
        restrictions::deny_syscall(libc::SYS_membarrier);
        run_job(3, |mut comm| {
            comm.barrier().unwrap();
            std::thread::scope(|scope| scope.spawn(|| check_collectives(&comm)).join().unwrap());
        });
    });
}

#[test]
fn a_job_of_256_ranks_needs_few_descriptors() {
    run_in_fixture(|| {
        restrictions::limit(Resource::RLIMIT_NOFILE, 1024);
        let before = count_descriptors_and_mappings()[0];
        run_job(256, |mut comm| {
            let (mut sum, mut all) = ([comm.rank()], [0; 256]);
            comm.allreduce(InPlace, &mut sum, ReduceOp::Sum).unwrap();
            comm.alltoall(&[comm.rank(); 256], &mut all).unwrap();
            assert!(sum == [255 * 128] && all.into_iter().eq(0..256));
            assert_eq!(count_descriptors_and_mappings()[0], before + 1);
        });
    });
}
