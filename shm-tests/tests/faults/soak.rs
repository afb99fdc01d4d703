//! A long run of mixed calls, in which memory use must stay constant.

use std::alloc::{GlobalAlloc, Layout, System};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use shm_tests::case::{Case, generator, pick};
use shmcoll::Communicator;

use crate::fixture::*;
use crate::workload::{FORMS, PreparedCall, Step, create_random_group};

/// Calls between two group creations, each of which includes a checked step of random size.
const BATCH: u64 = 1000;
/// Batches after which every table and pool has reached its peak size.
const WARM_UP: u64 = 50;

/// Counts live bytes. The allocator's own statistics include the freed chunks that it caches.
struct CountingAllocator(AtomicU64);

#[global_allocator]
static HEAP: CountingAllocator = CountingAllocator(AtomicU64::new(0));

// SAFETY: every call is forwarded to the system allocator.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size() as u64, Relaxed);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size() as u64, Relaxed);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size() as u64, Relaxed);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.dealloc(block, layout) }
    }
}

/// Bytes of the private heap in use, and of the segment.
fn measure_memory() -> [u64; 2] {
    let segment = find_segment(nix::unistd::getpid()).unwrap().metadata().unwrap();
    [HEAP.0.load(Relaxed), segment.blocks() * 512]
}

/// Short calls that are prepared once, since the reference costs far more than they do.
fn run_batch(world: &mut Communicator, calls: &mut [PreparedCall], seed: u64) -> shmcoll::Result<()> {
    let (mut random, peer) = (generator(seed, [0]), 1 - world.rank());
    for number in 0..BATCH {
        let (call, form) = (&mut calls[random.usize(..calls.len())], pick(&mut random, &FORMS));
        let (sent, mut received) = ([seed, number], [0; 2]);
        match random.u8(..) {
            0 => call.check(|op| form.run(world, op))?,
            choice @ 1..32 => {
                // Tags keep changing, so that matching must free the state of old tags.
                let tag = random.u32(..);
                if choice < 8 { world.multicast(&sent, [peer], tag) } else { world.send(&sent, peer, tag) }?;
                world.receive(&mut received, random.bool().then_some(peer), tag)?;
                assert_eq!(received, sent);
            }
            32..96 => call.with_op(|op| form.run(world, op))?,
            _ => call.with_op(|op| world.run(op).map(drop))?,
        }
    }
    Step::new(&mut create_random_group(world, seed)?.0, random.u64(..), 64 << 10).take()
}

#[test]
fn memory_use_stays_constant() {
    let batches = read_env_number("SHMCOLL_SOAK_CALLS", 300_000).div_ceil(BATCH);
    run_in_fixture_within(Duration::from_secs(300 + batches / 10), || {
        run_job(2, |mut world| {
            let prepare = |seed| {
                let case = Case { in_place: false, ..Case::random(seed, 2, 4096) };
                PreparedCall::new(&world, &case, [seed % 3 == 0, seed % 5 == 0]).unwrap()
            };
            let mut calls: Vec<_> = (0..256).map(prepare).collect();
            let mut run = |seeds: std::ops::Range<u64>| {
                seeds.into_iter().try_for_each(|seed| run_batch(&mut world, &mut calls, seed)).unwrap();
                world.barrier().unwrap();
                measure_memory()
            };
            let (before, held) = (run(0..WARM_UP), count_descriptors_and_mappings());
            let after = run(WARM_UP..WARM_UP + batches);
            println!("{} calls: heap and segment went from {before:?} to {after:?} bytes", batches * BATCH);
            // The shared heap grows by a huge page at a time.
            assert!(after[0] <= before[0] + (64 << 10) && after[1] <= before[1] + (4 << 20));
            expect_no_leaks(held);
        });
    });
}
