//! A kernel whose CPU mask has 4,096 bits, mocked by replacing two functions of libc in this test binary.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use libc::{c_int, c_ulong, pid_t};
use shmcoll::{Communicator, InPlace, ReduceOp};

use crate::fixture::*;

const MASK_BYTES: usize = 512;
const WORD_BITS: usize = c_ulong::BITS as usize;

/// The mocked affinity of this process. Where it is unset, the functions call the kernel.
static MOCK_CPUS: OnceLock<Vec<usize>> = OnceLock::new();
/// The CPU of the last mask with a single one, or 0.
static PINNED_CPU: AtomicUsize = AtomicUsize::new(0);

#[unsafe(no_mangle)]
unsafe extern "C" fn sched_getaffinity(pid: pid_t, byte_count: usize, mask: *mut c_ulong) -> c_int {
    // SAFETY: the caller passes a writable, aligned mask of `byte_count` bytes.
    let words = unsafe { std::slice::from_raw_parts_mut(mask, byte_count / size_of::<c_ulong>()) };
    words.fill(0);
    let Some(cpus) = MOCK_CPUS.get() else {
        // SAFETY: as above.
        return unsafe { libc::syscall(libc::SYS_sched_getaffinity, pid, byte_count, mask) }.min(0) as c_int;
    };
    if byte_count < MASK_BYTES {
        nix::Error::EINVAL.set();
        return -1;
    }
    cpus.iter().for_each(|cpu| words[cpu / WORD_BITS] |= 1 << (cpu % WORD_BITS));
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sched_setaffinity(pid: pid_t, byte_count: usize, mask: *const c_ulong) -> c_int {
    if MOCK_CPUS.get().is_none() {
        // SAFETY: the caller passes a readable, aligned mask of `byte_count` bytes.
        return unsafe { libc::syscall(libc::SYS_sched_setaffinity, pid, byte_count, mask) } as c_int;
    }
    // SAFETY: as above.
    let words = unsafe { std::slice::from_raw_parts(mask, byte_count / size_of::<c_ulong>()) };
    let cpus: Vec<_> =
        (0..byte_count * 8).filter(|cpu| words[cpu / WORD_BITS] >> (cpu % WORD_BITS) & 1 == 1).collect();
    if let [cpu] = cpus[..] {
        PINNED_CPU.store(cpu, SeqCst);
    }
    0
}

#[test]
fn oversubscription_distinguishes_cpus_above_1024() {
    run_in_fixture(|| {
        for (cpus, expected) in [([5, 1029], false), ([4000, 4000], true)] {
            expect_all_succeed(fork_each(0..2, |rank| {
                MOCK_CPUS.set(vec![cpus[rank]]).unwrap();
                assert_eq!(Communicator::join(JOB, rank, 2).unwrap().is_crowded(), expected);
            }));
        }
    });
}

#[test]
fn oversubscribed_ranks_migrate_to_cpus_above_1024() {
    run_in_fixture(|| {
        let cpus = MOCK_CPUS.get_or_init(|| vec![1500, 3000]);
        run_job(3, |mut comm| {
            let mut highest_cpu = [0];
            while highest_cpu == [0] {
                highest_cpu = [PINNED_CPU.load(SeqCst)];
                comm.allreduce(InPlace, &mut highest_cpu, ReduceOp::Max).unwrap();
            }
            assert!(cpus.contains(&highest_cpu[0]));
        });
    });
}
