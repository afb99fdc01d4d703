//! `from_env` gives the whole job or an error, whatever launchers and scripts have set.

use std::process::{Child, Command};
use std::time::Duration;

use shmcoll::ErrorKind::{InvalidArgument, Join};
use shmcoll::{Communicator, Options};

use crate::fixture::*;

const SRUN_TASK: &str = "SLURM_JOB_ID=1 SLURM_NODEID=0 SLURM_LOCALID={rank} SLURM_PROCID={rank}";

/// The pairs in `variables`, a list such as `A=1 B={rank}`.
fn parse_variables(variables: &str, rank: usize) -> impl Iterator<Item = (&str, String)> {
    let pairs = variables.split(' ').map(|entry| entry.split_once('=').unwrap());
    pairs.map(move |(name, value)| (name, value.replace("{rank}", &rank.to_string())))
}

/// Runs `body` in two processes that have `variables`.
fn run_two_ranks(variables: &str, body: impl Fn(usize)) {
    expect_all_succeed(fork_each(0..2, |rank| {
        parse_variables(variables, rank).for_each(|(name, value)| set_variable(name, &value));
        body(rank);
    }));
}

#[track_caller]
fn check_job_of_two(comm: shmcoll::Result<Communicator>, rank: usize) {
    let mut comm = comm.unwrap();
    assert_eq!((comm.rank(), comm.allgather_vec(&[rank]).unwrap().0), (rank, vec![0, 1]));
}

/// Runs the current test again with `variables`, which must set `ROLE`. /proc shows only the variables that a
/// program was started with, so tests of the process tree cannot use `fork`.
fn start_role(variables: &str, rank: usize) -> Child {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", &std::env::var("TEST_NAME").unwrap()]);
    command.envs(parse_variables(variables, rank)).spawn().unwrap()
}

fn run_roles(variables: &str, ranks: std::ops::Range<usize>) {
    let children: Vec<_> = ranks.map(|rank| start_role(variables, rank)).collect();
    assert!(children.into_iter().all(|mut child| child.wait().unwrap().success()));
}

/// Starts the current test for `ranks`, under a deadline.
fn run_first_roles(variables: &str, ranks: std::ops::Range<usize>) {
    let test_name = std::thread::current().name().unwrap().to_owned();
    run_in_fixture(|| {
        set_variable("TEST_NAME", &test_name);
        run_roles(variables, ranks);
    });
}

fn read_number(name: &str) -> usize {
    std::env::var(name).unwrap().parse().unwrap()
}

#[test]
fn a_job_on_several_machines_is_refused_but_from_env_local_joins() {
    run_in_fixture(|| {
        let srun = format!("{SRUN_TASK} SLURM_STEP_TASKS_PER_NODE=2(x2)");
        for (variables, cause) in [
            ("LOCAL_RANK={rank} LOCAL_WORLD_SIZE=2 WORLD_SIZE=4", "WORLD_SIZE=4"),
            ("MPI_LOCALRANKID={rank} MPI_LOCALNRANKS=2 PMI_SIZE=4", "PMI_SIZE=4"),
            ("MPI_LOCALRANKID={rank} MPI_LOCALNRANKS=2 PMI_PORT=host:1", "PMI_PORT"),
            (
                "OMPI_COMM_WORLD_LOCAL_RANK={rank} OMPI_COMM_WORLD_LOCAL_SIZE=2 OMPI_COMM_WORLD_SIZE=4",
                "OMPI_COMM_WORLD_SIZE=4",
            ),
            (&srun, "2(x2)"),
            (&format!("{srun} LOCAL_RANK={{rank}} LOCAL_WORLD_SIZE=2"), "2(x2)"),
        ] {
            run_two_ranks(variables, |rank| {
                let error = expect_error(Communicator::from_env(), InvalidArgument, &[]);
                expect_substrings(&error, &[cause, "from_env_local"]);
                check_job_of_two(Communicator::from_env_local(), rank);
            });
        }
    });
}

#[test]
fn incomplete_and_contradictory_variables_are_refused() {
    run_in_fixture(|| {
        let one_task = "SLURM_NODEID=0 SLURM_LOCALID=0 SLURM_STEP_TASKS_PER_NODE=1";
        for (variables, cause) in [
            ("RANK={rank} WORLD_SIZE=2", "LOCAL_WORLD_SIZE"),
            ("PMI_RANK={rank} PMI_SIZE=2", "MPI_LOCALNRANKS"),
            (&format!("{one_task} LOCAL_RANK={{rank}} WORLD_SIZE=2"), "WORLD_SIZE=2 contradict"),
            (&format!("{SRUN_TASK} SLURM_STEP_TASKS_PER_NODE=2 RANK=5"), "RANK=5 contradict"),
        ] {
            run_two_ranks(variables, |_| {
                for outcome in [Communicator::from_env(), Communicator::from_env_local()] {
                    expect_substrings(&expect_error(outcome, InvalidArgument, &[]), &[cause, "join by name"]);
                }
            });
        }
        run_two_ranks("RANK=0 WORLD_SIZE=1", |_| assert_eq!(Communicator::from_env().unwrap().size(), 1));
    });
}

#[test]
fn consistent_variables_and_virtual_local_ranks_give_the_whole_job() {
    run_in_fixture(|| {
        let srun = format!("{SRUN_TASK} SLURM_STEP_TASKS_PER_NODE=2");
        for variables in [
            &format!("{srun} RANK={{rank}} WORLD_SIZE=2 LOCAL_RANK={{rank}}"),
            &format!("{srun} RANK={{rank}} WORLD_SIZE=2 LOCAL_RANK=0"),
            &format!("{srun} PMI_RANK={{rank}} PMI_SIZE=2"),
            "TORCHELASTIC_RUN_ID=a LOCAL_RANK=0 LOCAL_WORLD_SIZE=2 RANK={rank} WORLD_SIZE=2",
        ] {
            run_two_ranks(variables, |rank| check_job_of_two(Communicator::from_env(), rank));
        }
    });
}

#[test]
fn an_incomplete_launcher_further_out_is_ignored() {
    match std::env::var("ROLE").as_deref() {
        Ok("launcher") => run_roles("ROLE=rank SHMCOLL_RANK={rank} SHMCOLL_SIZE=2", 0..2),
        Ok("rank") => check_job_of_two(Communicator::from_env(), read_number("SHMCOLL_RANK")),
        _ => run_first_roles("ROLE=launcher RANK=5 WORLD_SIZE=8", 0..1),
    }
}

#[test]
fn hydra_inside_hydra_with_the_same_size_gives_separate_jobs() {
    match std::env::var("ROLE").as_deref() {
        Ok("proxy") => {
            std::fs::write("/proc/self/comm", "hydra_pmi_proxy").unwrap();
            run_roles("ROLE=rank MPI_LOCALRANKID={rank}", 0..2);
        }
        Ok("rank") => {
            let mut comm = Options::new().timeout(Duration::from_secs(20)).from_env().unwrap();
            let proxy_pid = std::os::unix::process::parent_id();
            assert_eq!(comm.allgather_vec(&[proxy_pid]).unwrap().0, [proxy_pid; 2]);
        }
        _ => run_first_roles("ROLE=proxy MPI_LOCALRANKID={rank} MPI_LOCALNRANKS=2 PMI_SIZE=2", 0..2),
    }
}

#[test]
fn a_subprocess_of_one_rank_gets_an_error_but_those_of_all_ranks_join() {
    match std::env::var("ROLE").as_deref() {
        Ok("rank") => {
            let mut comm = Communicator::from_env().unwrap();
            run_roles("ROLE=peer", 0..1);
            for rank in 0..2 {
                comm.barrier().unwrap();
                if rank == comm.rank() {
                    run_roles("ROLE=alone", 0..1);
                }
            }
            comm.barrier().unwrap();
        }
        Ok("peer") => check_job_of_two(Communicator::from_env(), read_number("SHMCOLL_RANK")),
        Ok("alone") => {
            let error = Communicator::from_env().unwrap_err();
            assert_eq!(error.kind(), Join);
            expect_substrings(
                &error,
                &[&format!("process {}", std::os::unix::process::parent_id()), "already a rank"],
            );
        }
        _ => run_first_roles("ROLE=rank SHMCOLL_RANK={rank} SHMCOLL_SIZE=2 SHMCOLL_JOB=a", 0..2),
    }
}
