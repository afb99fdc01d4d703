//! Each method of creating a communicator. A forked job only supplies the processes, which join again.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use shmcoll::{Communicator, ErrorKind, InPlace, MAX_RANKS, Options, ReduceOp};

use crate::job::{
    KIB, Semaphore, assert_error, assert_message, generate_message, options, run_isolated, run_jobs,
};
use crate::runner::run_random;

fn check_communicator(comm: Communicator, rank: usize, size: usize) {
    assert_eq!((comm.rank(), comm.size()), (rank, size));
    run_random(&comm, 0..20, 512 * KIB);
    comm.close().unwrap();
}

/// A job name that no concurrent run of these tests uses.
fn create_unique_name() -> String {
    format!("shm-tests {}", std::os::unix::process::parent_id())
}

#[test]
fn by_name_and_by_path_in_any_order() {
    run_jobs(&[3], |host| {
        let rank = host.rank();
        let path = std::env::temp_dir().join(create_unique_name());
        for turns in [[0, 1, 2], [2, 1, 0], [1, 0, 2]] {
            let wait_for_turn = || std::thread::sleep(Duration::from_millis(30 * turns[rank]));
            wait_for_turn();
            check_communicator(Communicator::join(&create_unique_name(), rank, 3).unwrap(), rank, 3);
            wait_for_turn();
            check_communicator(Communicator::join_at(&path, 2 - rank, 3).unwrap(), 2 - rank, 3);
        }
        host.barrier().unwrap();
        assert!(!path.exists());
    });
}

#[test]
fn from_the_variables_of_each_launcher() {
    let launchers = [
        "SHMCOLL_RANK={rank} SHMCOLL_SIZE=2 SHMCOLL_JOB={job}",
        "LOCAL_RANK={rank} LOCAL_WORLD_SIZE=2 TORCHELASTIC_RUN_ID={job}",
        "OMPI_COMM_WORLD_LOCAL_RANK={rank} OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE={job}",
        "SLURM_LOCALID={rank} SLURM_STEP_TASKS_PER_NODE=5,2(x2) SLURM_NODEID=2 SLURM_JOB_ID={job}",
        "MPI_LOCALRANKID={rank} MPI_LOCALNRANKS=2",
    ];
    run_isolated(|| {
        for variables in launchers {
            // Two jobs start concurrently if a variable distinguishes them.
            run_jobs(&[if variables.contains("{job}") { 4 } else { 2 }], |host| {
                let (rank, job) = (host.rank() % 2, host.rank() / 2);
                for (name, value) in variables.split(' ').filter_map(|entry| entry.split_once('=')) {
                    let value = value
                        .replace("{rank}", &rank.to_string())
                        .replace("{job}", &format!("{} {job}", create_unique_name()));
                    // SAFETY: a forked rank has one thread.
                    unsafe { std::env::set_var(name, value) };
                }
                let mut comm = options().from_env_local().unwrap();
                assert_eq!(comm.allgather_vec(&[job]).unwrap().0, [job; 2]);
                check_communicator(comm, rank, 2);
            });
        }
        check_communicator(Communicator::from_env().unwrap(), 0, 1);
    });
}

#[test]
fn embedded_in_a_host_whose_traffic_moves_only_through_the_callback() {
    run_isolated(|| {
        let semaphore = Arc::new(Semaphore::new());
        run_jobs(&[2], |host| {
            let (rank, has_traffic) = (host.rank(), Arc::new(AtomicBool::new(false)));
            let (pending, releaser) = (has_traffic.clone(), semaphore.clone());
            let progress = move || {
                if pending.swap(false, Relaxed) {
                    releaser.release(1);
                }
                Ok(())
            };
            let mut comm = options()
                .progress(progress)
                .embed(rank, 2, |local_value, all| host.allgather(local_value, all))
                .unwrap();
            // Rank 1 reaches the barrier only after rank 0, which waits in it, has served the host.
            if rank == 0 {
                has_traffic.store(true, Relaxed)
            } else {
                semaphore.acquire(1)
            }
            comm.barrier().unwrap();
            check_communicator(comm, rank, 2);
        });
    });
}

#[test]
fn the_maximum_rank_count_works() {
    run_jobs(&[MAX_RANKS], |comm| {
        let mut sum = [comm.rank()];
        comm.allreduce(InPlace, &mut sum, ReduceOp::Sum).unwrap();
        assert_eq!(sum, [1023 * 512]);
        let mut bytes = generate_message(comm.rank(), 5003);
        comm.broadcast(&mut bytes, 1023).unwrap();
        assert_message(&bytes, 1023, 5003);
        let mut all = vec![0; MAX_RANKS];
        comm.gather(&[comm.rank()], &mut all, 1023).unwrap();
        assert!(comm.rank() != 1023 || all.into_iter().eq(0..MAX_RANKS));
        comm.barrier().unwrap();
    });
}

#[test]
fn a_rank_count_above_the_maximum_is_rejected() {
    run_isolated(|| {
        let path = std::env::temp_dir().join(create_unique_name());
        for refused in [
            Communicator::join(&create_unique_name(), 1, 1025),
            Communicator::join_at(path, 0, 1025),
            Options::new().embed(0, 1025, |_, _| unreachable!("the host is not asked")),
        ] {
            assert_error(&refused.unwrap_err(), ErrorKind::InvalidArgument, "1025");
        }
    });
}
