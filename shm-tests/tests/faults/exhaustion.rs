//! Resource exhaustion gives an error, never a kill or a bus error.

use std::fs::File;

use nix::sys::resource::Resource;

use crate::common_steps::{expect_join_failure, expect_out_of_resources};
use crate::fixture::*;
use crate::restrictions;

#[test]
fn an_allocation_larger_than_physical_memory_fails() {
    run_in_fixture(|| {
        let ram = nix::sys::sysinfo::sysinfo().unwrap().ram_total() as usize;
        run_job(1, |comm| {
            [2 * ram, 1 << 50, usize::MAX]
                .into_iter()
                .for_each(|len| expect_out_of_resources(comm.alloc::<u8>(len), ""))
        });
    });
}

#[test]
fn too_little_address_space_on_one_rank_fails_all() {
    run_in_fixture(|| {
        for limited_rank in [0, 5] {
            let restrict = |rank| {
                let sizes = std::fs::read_to_string("/proc/self/statm").unwrap();
                let page = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE).unwrap().unwrap() as u64;
                let used = sizes.split(' ').next().unwrap().parse::<u64>().unwrap() * page;
                if rank == limited_rank {
                    restrictions::limit(Resource::RLIMIT_AS, used + (16 << 20));
                }
            };
            expect_join_failure(8, restrict, "ulimit -v");
        }
    });
}

#[test]
fn a_small_file_size_limit_fails_all() {
    run_in_fixture(|| {
        expect_join_failure(3, |_| restrictions::limit(Resource::RLIMIT_FSIZE, 1 << 20), "ulimit -f")
    });
}

#[test]
fn too_few_descriptors_on_one_rank_fail_all() {
    run_in_fixture(|| {
        // Enough for rank 0 to listen and for another rank to connect, so that they can report the error.
        for (limited_rank, spare) in [(0, 3), (0, 4), (2, 1)] {
            let restrict = |rank| {
                if rank == limited_rank {
                    restrictions::limit(Resource::RLIMIT_NOFILE, 64);
                    let mut all: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
                    all.truncate(all.len() - spare);
                    std::mem::forget(all);
                }
            };
            expect_join_failure(3, restrict, "open files");
        }
    });
}
