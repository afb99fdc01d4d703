//! Every limit that a cgroup sets is found.

use nix::sched::{CloneFlags, unshare};
use shmcoll::Communicator;

use crate::common_steps::{expect_join_failure, expect_out_of_resources};
use crate::fixture::*;
use crate::isolation::{self, Cgroup, mount_tmpfs, write_files};
use crate::workload::check_collectives;

fn create_memory_cgroup(limit: &str) -> Cgroup {
    Cgroup::new("memory", [("memory.limit_in_bytes", limit), ("memory.max", limit)])
}

#[test]
fn a_memory_cgroup_too_small_for_the_job_fails_every_rank() {
    run_in_fixture(|| {
        let group = create_memory_cgroup("32M");
        expect_join_failure(12, |_| group.enter(), "memory cgroup");
    });
}

#[test]
fn an_allocation_over_the_cgroup_limit_fails_and_the_job_continues() {
    run_in_fixture(|| {
        let group = create_memory_cgroup("128M");
        expect_all_succeed(fork_each(0..2, |rank| {
            group.enter();
            let mut comm = Communicator::join(JOB, rank, 2).unwrap();
            expect_out_of_resources(comm.alloc::<u8>(256 << 20), "memory cgroup");
            comm.barrier().unwrap();
            let allocations: Vec<_> = std::iter::from_fn(|| comm.alloc::<u8>(10 << 20).ok()).collect();
            comm.barrier().unwrap();
            drop(allocations);
            comm.barrier().unwrap();
            check_collectives(&comm);
        }));
    });
}

#[test]
fn a_call_that_finds_no_memory_fails_every_rank_that_waits_for_it() {
    run_in_fixture(|| {
        let group = create_memory_cgroup("96M");
        expect_all_succeed(fork_each(0..3, |rank| {
            group.enter();
            let mut comm = Communicator::join(JOB, rank, 3).unwrap();
            if rank == 0 {
                return expect_out_of_resources(
                    comm.multicast(vec![0u8; 256 << 20], [1, 2], 0),
                    "memory cgroup",
                );
            }
            expect_out_of_resources(comm.receive_view::<u8>(0, 0), "rank 0 gave up");
        }));
    });
}

#[test]
fn a_cpu_quota_makes_ranks_oversubscribed() {
    run_in_fixture(|| {
        let group = Cgroup::new("cpu", [("cpu.cfs_quota_us", "50000"), ("cpu.max", "50000 100000")]);
        expect_all_succeed(fork_each(0..2, |rank| {
            group.enter();
            let mut comm = Communicator::join(JOB, rank, 2).unwrap();
            assert!(comm.is_crowded());
            check_collectives(&comm);
            (0..1000).try_for_each(|_| comm.barrier()).unwrap();
        }));
    });
}

#[test]
fn a_parent_cpu_quota_applies_to_ranks_with_a_quota_each() {
    run_in_fixture(|| {
        let parent = Cgroup::new("cpu", [("cpu.cfs_quota_us", "150000"), ("cpu.max", "150000 100000")]);
        let one_cpu = [("cpu.cfs_quota_us", "100000"), ("cpu.max", "100000 100000")];
        let children = ["0", "1"].map(|name| parent.create_child(name, "cpu", one_cpu));
        expect_all_succeed(fork_each(0..2, |rank| {
            children[rank].enter();
            assert!(Communicator::join(JOB, rank, 2).unwrap().is_crowded());
        }));
    });
}

#[test]
fn a_memory_limit_is_found_inside_a_cgroup_namespace() {
    run_in_fixture(|| {
        let group = create_memory_cgroup("128M");
        fork(|| {
            group.enter();
            unshare(CloneFlags::CLONE_NEWCGROUP).expect("this test needs root");
            run_job(1, |comm| expect_out_of_resources(comm.alloc::<u8>(256 << 20), "memory cgroup"));
        })
        .expect_success();
    });
}

#[test]
fn a_memory_limit_is_found_after_a_move_to_another_cgroup() {
    run_in_fixture(|| {
        let group = create_memory_cgroup("128M");
        run_job(1, |comm| {
            group.enter();
            expect_out_of_resources(comm.alloc::<u8>(256 << 20), "memory cgroup");
        });
    });
}

/// Checks that 16 MiB can be allocated and 256 MiB cannot, with `files` in place of /proc and /sys.
fn check_limit_in_mock_files(files: &[(&str, &str)]) {
    fork(|| {
        isolation::enter(CloneFlags::CLONE_NEWNS);
        ["/proc", "/sys"].into_iter().for_each(mount_tmpfs);
        write_files(files);
        let comm = Communicator::join(JOB, 0, 1).unwrap();
        drop(comm.alloc::<u8>(16 << 20).unwrap());
        expect_out_of_resources(comm.alloc::<u8>(256 << 20), "");
    })
    .expect_success();
}

#[test]
fn memory_high_is_found_under_a_mount_point_with_escapes() {
    run_in_fixture(|| {
        check_limit_in_mock_files(&[
            ("/proc/self/cgroup", "0::/a b/job\n"),
            ("/proc/self/mountinfo", "2 1 0:2 /a\\040b /sys/c\\040g rw - cgroup2 none rw\n"),
            ("/sys/c g/job/memory.max", "max\n"),
            ("/sys/c g/job/memory.high", "134217728\n"),
            ("/sys/c g/job/memory.current", "0\n"),
        ]);
    });
}

#[test]
fn only_the_nodes_of_cpuset_mems_count_as_available() {
    run_in_fixture(|| {
        check_limit_in_mock_files(&[
            ("/proc/meminfo", "MemAvailable: 8000000 kB\n"),
            ("/proc/self/status", "Mems_allowed_list:\t1\n"),
            ("/sys/devices/system/node/has_memory", "0-1\n"),
            (
                "/sys/devices/system/node/node1/meminfo",
                "Node 1 MemTotal: 1000000 kB\nNode 1 MemFree: 10000 kB\nNode 1 Inactive(file): 120000 kB\n",
            ),
        ]);
    });
}
