//! Private and shared memory use of calls.

use std::alloc::{GlobalAlloc, Layout, System};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use shm_tests::case::{COLLECTIVES, Case, Part};
use shmcoll::{Communicator, InPlace, Op, ReduceOp, op};

use crate::job::{KIB, MIB, options, run_isolated, run_jobs, run_jobs_with};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

/// Each rank is a process, so the counts are its own.
struct CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn count_allocation(layout: Layout) {
    ALLOCATIONS.fetch_add(1, Relaxed);
    PEAK.fetch_max(LIVE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
}

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count_allocation(layout);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count_allocation(layout);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(start, layout) }
    }
}

/// The bytes that this rank has allocated and not freed.
pub fn private_bytes() -> usize {
    LIVE.load(Relaxed)
}

/// The peak of this rank's private bytes during `work`, above the initial value.
pub fn measure_private_peak(work: impl FnOnce()) -> usize {
    let before = private_bytes();
    PEAK.store(before, Relaxed);
    work();
    PEAK.load(Relaxed) - before
}

/// The memory that backs the job's segment, heap included.
pub fn segment_bytes() -> usize {
    let mut descriptors = std::fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let segment = descriptors.find(|path| {
        path.read_link().is_ok_and(|target| target.to_string_lossy().starts_with("/memfd:shmcoll"))
    });
    // Opening and closing the file would release this rank's liveness lock.
    segment.expect("a rank holds the segment").metadata().unwrap().blocks() as usize * 512
}

/// [`segment_bytes`] while all ranks are idle.
pub fn measure_idle_segment(comm: &mut Communicator) -> usize {
    comm.barrier().unwrap();
    let bytes = segment_bytes();
    comm.barrier().unwrap();
    bytes
}

fn count_allocations(work: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.load(Relaxed);
    work();
    ALLOCATIONS.load(Relaxed) - before
}

fn run_part(comm: &Communicator, part: &Part, send: &[u8], receive: &mut [u8]) {
    // SAFETY: the call ends before the buffers do.
    comm.run(unsafe { Op::raw_collective(part.call(send, receive)) }).unwrap();
}

fn for_each_oversubscription(body: fn(&mut Communicator)) {
    run_isolated(|| {
        for oversubscribed in [false, true] {
            run_jobs_with(&options().crowded(oversubscribed), &[2, 5], &body);
        }
    });
}

#[test]
fn blocking_collectives_allocate_nothing() {
    for_each_oversubscription(|comm| {
        assert_eq!(count_allocations(|| drop(std::hint::black_box(Box::new(0)))), 1);
        for (collective, seed) in COLLECTIVES.into_iter().zip(0..) {
            for bytes in [8, 3 * KIB, 300 * KIB] {
                let case = Case::new(collective, seed, comm.size(), bytes);
                let part = case.part(comm.rank());
                let (send, mut receive) = (part.send_bytes(), part.receive_bytes());
                assert_eq!(
                    count_allocations(|| (0..6).for_each(|_| run_part(comm, &part, &send, &mut receive))),
                    0,
                    "{case:?}"
                );
            }
        }
    });
}

#[test]
fn a_sender_that_runs_ahead_of_its_readers_takes_no_more_memory() {
    for_each_oversubscription(|comm| {
        for len in [32 * KIB, 60 * KIB, 300 * KIB, MIB] {
            let mut bytes = vec![0u8; len];
            let before = measure_idle_segment(comm);
            if comm.rank() != 0 {
                std::thread::sleep(std::time::Duration::from_millis(100));
            }
            let mut broadcast = |iteration: u8| {
                bytes.fill(if comm.rank() == 0 { iteration } else { u8::MAX });
                comm.broadcast(&mut bytes, 0).unwrap();
                assert_eq!((bytes[0], bytes[len - 1]), (iteration, iteration));
            };
            assert_eq!(count_allocations(|| (0..80).for_each(&mut broadcast)), 0, "{len} bytes");
            assert_eq!(measure_idle_segment(comm), before);
        }
    });
}

#[test]
fn inline_calls_that_run_ahead_with_staging_buffers_take_no_more_memory() {
    for_each_oversubscription(|comm| {
        let (size, rank, before) = (comm.size(), comm.rank(), measure_idle_segment(comm));
        if rank != 0 {
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
        for iteration in 0..80u8 {
            let len = if iteration % 30 < 28 { 64 * KIB } else { MIB };
            let (blocks, mut own) =
                (vec![iteration; if rank == 0 { size * len } else { 0 }], vec![u8::MAX; len]);
            comm.scatter(&blocks[..], &mut own[..], 0).unwrap();
            assert_eq!((own[0], own[len - 1]), (iteration, iteration));
        }
        assert_eq!(measure_idle_segment(comm), before);
    });
}

#[test]
fn inline_calls_between_two_ranks_stop_once_a_mebibyte_is_unread() {
    run_jobs(&[2], |comm| {
        let (rank, len) = (comm.rank(), 64 * KIB);
        if rank == 1 {
            comm.receive(&mut [0u8][..], 0, 0).unwrap();
        }
        let scatter =
            |iteration: u8| op::scatter(vec![iteration; 2 * len * (1 - rank)], vec![u8::MAX; len], 0);
        let mut requests: Vec<_> = (0..30).map(|iteration| comm.start(scatter(iteration)).unwrap()).collect();
        if rank == 0 {
            assert_eq!(requests.iter_mut().position(|request| !request.test().unwrap()), Some(MIB / len + 1));
            comm.send(&[0u8][..], 1, 0).unwrap();
        }
        for (request, iteration) in requests.into_iter().zip(0..) {
            assert_eq!(request.wait().unwrap().1, vec![iteration; len]);
        }
    });
}

#[test]
fn unread_messages_do_not_use_the_heap_while_the_pool_has_space() {
    run_jobs_with(&options().crowded(false), &[3], &|comm| {
        let (mut bytes, before) = (vec![0u8; 5000], measure_idle_segment(comm));
        let mut ping_pong = |comm: &mut Communicator| {
            let (rank, peer) = (comm.rank(), 1 - comm.rank());
            for step_index in 0..2 {
                match step_index == rank {
                    true => comm.send(&bytes[..], peer, 0).unwrap(),
                    false => _ = comm.receive(&mut bytes[..], peer, 0).unwrap(),
                }
            }
        };
        if comm.rank() == 2 {
            // A delay that leaves the messages unread. If it is too short, the test is only weaker.
            std::thread::sleep(std::time::Duration::from_millis(300));
            (0..115).for_each(|_| _ = comm.receive(&mut [0u8; 5000][..], 0, 1).unwrap());
        } else {
            ping_pong(comm);
            if comm.rank() == 0 {
                (0..115).for_each(|_| comm.send(&[7u8; 5000][..], 2, 1).unwrap());
            }
            (0..50).for_each(|_| ping_pong(comm));
        }
        assert_eq!(measure_idle_segment(comm), before);
    });
}

#[test]
fn typed_blocking_calls_allocate_nothing() {
    run_jobs(&[3], |comm| {
        let mut values = [1u64; 3];
        let mut calls = || {
            comm.barrier().unwrap();
            comm.broadcast(&mut values, 1).unwrap();
            comm.allreduce(InPlace, &mut values, ReduceOp::Max).unwrap();
            comm.scan(InPlace, &mut values, &|left: u64, right: u64| left ^ right).unwrap();
            comm.alltoall(&[1, 2, 3], &mut values).unwrap();
        };
        calls();
        assert_eq!(count_allocations(|| (0..200).for_each(|_| calls())), 0);
    });
}

#[test]
fn no_memory_grows_with_the_message() {
    run_jobs_with(&options().kernel_copy(false), &[3], &|comm| {
        let before = measure_idle_segment(comm);
        assert!(before <= 3 * 4 * MIB + 2 * MIB, "{before} bytes for three ranks");
        for (collective, seed) in COLLECTIVES.into_iter().zip(0..) {
            let case = Case::new(collective, seed, 3, 0).summing(shmcoll::DataType::F32, 2 * MIB);
            let part = Case { in_place: seed % 2 == 0, ..case }.part(comm.rank());
            let (send, mut receive) = (part.send_bytes(), part.receive_bytes());
            let peak = measure_private_peak(|| run_part(comm, &part, &send, &mut receive));
            part.verify(&send, &receive).unwrap();
            assert!(peak <= MIB, "{collective} took {peak} private bytes for blocks of 8 MiB");
        }
        let grown = measure_idle_segment(comm).saturating_sub(before);
        assert!(grown <= 2 * MIB, "the segment grew by {grown} bytes");
    });
}

#[test]
fn shared_buffers_start_zeroed_and_large_ones_go_back_to_the_system() {
    run_jobs(&[1], |comm| {
        for len in [0, 1, 1000, 1000, MIB, MIB] {
            let mut buffer = comm.alloc::<u32>(len).unwrap();
            assert!(buffer.len() == len && buffer.iter().all(|&word| word == 0));
            buffer.fill(u32::MAX);
        }
        let before = segment_bytes();
        let large = comm.alloc::<u8>(64 * MIB).unwrap();
        assert!(segment_bytes() >= before + 64 * MIB);
        drop(large);
        assert!(segment_bytes() <= before + MIB);
    });
}

#[test]
fn a_broadcast_view_is_one_copy_that_lasts_until_the_last_view_is_dropped() {
    const LEN: usize = 48 * MIB;
    run_jobs(&[3], |comm| {
        let before = measure_idle_segment(comm);
        let buffer = (comm.rank() == 1).then(|| comm.alloc::<u8>(LEN).unwrap()).map(|mut buffer| {
            buffer.fill(7);
            buffer
        });
        let view = comm.broadcast_view(buffer, 1).unwrap();
        assert!((LEN..LEN + 8 * MIB).contains(&(measure_idle_segment(comm) - before)));
        let last = (comm.rank() == 2).then_some(view);
        comm.barrier().unwrap();
        // The owner reclaims released blocks when it allocates.
        drop(comm.alloc::<u8>(1).unwrap());
        comm.barrier().unwrap();
        if let Some(view) = last {
            assert!(view[..] == vec![7; LEN]);
        }
        comm.barrier().unwrap();
        drop(comm.alloc::<u8>(1).unwrap());
        assert!(measure_idle_segment(comm) < before + 8 * MIB);
    });
}

#[test]
fn spawned_ranks_cannot_share_their_parents_buffer() {
    run_jobs(&[1], |comm| {
        let mut buffer = comm.alloc::<u8>(1).unwrap();
        for outcome in shmcoll::spawn(2, |_| buffer[0] = 1).unwrap() {
            crate::job::assert_error(&outcome.unwrap_err(), shmcoll::ErrorKind::Forked, "shared buffer");
        }
        assert_eq!(buffer[0], 0);
        drop(buffer);
        assert_eq!(shmcoll::spawn(1, |comm| comm.size()).unwrap(), [Ok(1)]);
    });
}
