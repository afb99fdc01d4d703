//! Vectors and boxes in the shared heap.

use std::alloc::{Allocator, Layout};
use std::ptr::NonNull;

use shmcoll::{Communicator, Counted, ErrorKind, InPlace, ReduceOp, SharedAllocator, op};

use crate::job::*;
use crate::memory::segment_bytes;

fn copy_to_heap<T: Clone>(comm: &Communicator, elements: &[T]) -> Vec<T, SharedAllocator> {
    let mut vector = Vec::new_in(comm.allocator());
    vector.extend_from_slice(elements);
    vector
}

/// Whether `pointer` is in a shared mapping of a job's segment.
fn is_in_segment<T: ?Sized>(pointer: *const T) -> bool {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().filter(|line| line.contains(" rw-s ") && line.contains("/memfd:shmcoll")).any(|line| {
        let (start, end) = line.split_once(' ').unwrap().0.split_once('-').unwrap();
        let [start, end] = [start, end].map(|address| usize::from_str_radix(address, 16).unwrap());
        (start..end).contains(&pointer.addr())
    })
}

#[track_caller]
fn assert_spawn_refuses() {
    for outcome in shmcoll::spawn(2, |_| ()).unwrap() {
        assert_error(&outcome.unwrap_err(), ErrorKind::Forked, "SharedAllocator");
    }
}

#[track_caller]
fn assert_spawn_succeeds() {
    assert_eq!(shmcoll::spawn(1, |comm| comm.size()).unwrap(), [Ok(1)]);
}

#[test]
fn a_vector_keeps_its_contents_and_stays_in_the_segment_as_it_grows_and_shrinks() {
    run_jobs(&[1], |comm| {
        let mut vector = Vec::new_in(comm.allocator());
        for len in [1, 100, 100_000, 3 << 20, 50] {
            vector.truncate(len as usize);
            (vector.len() as u64..len).for_each(|value| vector.push(value));
            vector.shrink_to_fit();
            assert!(vector.iter().copied().eq(0..len) && is_in_segment(vector.as_ptr()), "{len} elements");
        }
        assert!(is_in_segment(vector.clone().as_ptr()) && !is_in_segment(vector.to_vec().as_ptr()));
        let boxed = Box::new_in(String::from("not Pod"), comm.allocator());
        assert!(*boxed == "not Pod" && is_in_segment(&raw const *boxed));
    });
}

#[test]
fn collectives_accept_borrowed_and_owned_buffers() {
    run_jobs(&[2, 3], |comm| {
        let (rank, size) = (comm.rank(), comm.size());
        for len in LENGTHS {
            let mut vector = copy_to_heap(comm, &generate_message(rank, len));
            comm.broadcast(&mut vector, 1).unwrap();
            assert_message(&vector, 1, len);

            let mut resized = copy_to_heap(comm, &generate_message(rank, if rank == 0 { len } else { 5 }));
            comm.broadcast_vec(&mut resized, 0).unwrap();
            assert_message(&resized, 0, len);
            assert!(len == 0 || is_in_segment(resized.as_ptr()));

            let ones = copy_to_heap(comm, &vec![1u8; len]);
            let mut sums = vector.into_boxed_slice();
            comm.allreduce(&ones, &mut sums, ReduceOp::Sum).unwrap();
            let request = comm.start(op::allreduce(InPlace, sums, ReduceOp::Sum)).unwrap();
            assert!(request.wait().unwrap().1[..] == vec![(size * size) as u8; len]);

            let own = copy_to_heap(comm, &generate_message(rank, len)).into_boxed_slice();
            let displacements: Vec<_> = (0..size).map(|index| index * len).collect();
            let blocks = Counted::new(
                copy_to_heap(comm, &vec![0u8; size * len]),
                copy_to_heap(comm, &vec![len; size]),
                copy_to_heap(comm, &displacements),
            );
            let (_, blocks) = comm.start(op::allgatherv(own, blocks)).unwrap().wait().unwrap();
            (0..size).for_each(|index| assert_message(&blocks.buffer[index * len..][..len], index, len));
        }
    });
}

#[test]
fn messages_accept_borrowed_owned_and_detached_buffers() {
    run_jobs(&[2], |comm| {
        for len in LENGTHS {
            let mut vector = copy_to_heap(comm, &generate_message(comm.rank(), len));
            if comm.rank() == 0 {
                comm.send(&vector, 1, 0).unwrap();
                vector.copy_from_slice(&generate_message(2, len));
                drop(comm.start(op::send(vector, 1, 1)).unwrap());
                // This would overwrite the message if dropping the request had freed its buffer.
                let _reused = copy_to_heap(comm, &vec![0u8; len]);
                comm.barrier().unwrap();
            } else {
                comm.receive(&mut vector, 0, 0).unwrap();
                assert_message(&vector, 0, len);
                comm.barrier().unwrap();
                assert_message(&comm.start(op::receive(vector, 0, 1)).unwrap().wait().unwrap(), 2, len);
            }
            comm.barrier().unwrap();
        }
    });
}

/// Without kernel copies, a private buffer of this length needs its sender to refill the staging ring.
#[test]
fn a_peer_reads_a_vector_in_place_while_its_owner_is_outside_the_library() {
    const LEN: usize = 16 * MIB;
    run_isolated(|| {
        let semaphore = Semaphore::new();
        run_jobs_with(&options().kernel_copy(false), &[2], &|comm| {
            if comm.rank() == 0 {
                let (vector, before) = (copy_to_heap(comm, &generate_message(7, LEN)), segment_bytes());
                let request = comm.start(op::send(vector, 1, 0)).unwrap();
                semaphore.acquire(1);
                assert!(segment_bytes() < before + MIB, "the message was copied to a staging buffer");
                request.wait().unwrap();
            } else {
                assert_message(&comm.receive_vec::<u8>(0, 0).unwrap().0, 7, LEN);
                semaphore.release(1);
            }
        });
    });
}

#[test]
fn blocks_are_aligned_disjoint_and_zeroed_on_request() {
    run_jobs(&[1], |comm| {
        let allocator = comm.allocator();
        // The second pass reuses the memory that the first has filled.
        for _ in 0..2 {
            let mut blocks = Vec::new();
            for alignment in [1, 128, 256, 4 * KIB, 2 * MIB] {
                for size in [0, 1, 129, 300 * KIB] {
                    let layout = Layout::from_size_align(size, alignment).unwrap();
                    let mut block = allocator.allocate_zeroed(layout).unwrap();
                    assert!(
                        block.addr().get().is_multiple_of(alignment) && block.len() == size,
                        "{layout:?}"
                    );
                    // SAFETY: the block is allocated and initialised.
                    let bytes = unsafe { block.as_mut() };
                    assert!(bytes.iter().all(|&byte| byte == 0), "{layout:?}");
                    bytes.fill(blocks.len() as u8 + 1);
                    blocks.push((block, layout));
                }
            }
            for ((block, layout), expected) in blocks.into_iter().zip(1..) {
                // SAFETY: the block is initialised, was allocated with `layout`, and is not used afterwards.
                unsafe {
                    assert!(block.as_ref().iter().all(|&byte| byte == expected), "{layout:?}");
                    allocator.deallocate(block.cast(), layout);
                }
            }
        }
        assert_spawn_succeeds();
    });
}

#[test]
fn excessive_sizes_and_alignments_fail_and_leave_the_vector_intact() {
    run_jobs(&[1], |comm| {
        assert!(comm.allocator().allocate(Layout::from_size_align(1, 4 * MIB).unwrap()).is_err());
        let mut vector = copy_to_heap(comm, &[1u8, 2, 3]);
        for additional in [1 << 50, isize::MAX as usize - 3] {
            assert!(vector.try_reserve_exact(additional).is_err());
        }
        assert_eq!(vector, [1, 2, 3]);
        comm.barrier().unwrap();
    });
}

#[test]
fn growing_and_dropping_return_memory_to_the_system() {
    run_jobs(&[1], |comm| {
        let before = segment_bytes();
        let mut vector = Vec::<u8, _>::new_in(comm.allocator());
        for capacity in [16 * MIB, 64 * MIB] {
            vector.reserve_exact(capacity);
            assert!((capacity..capacity + MIB).contains(&(segment_bytes() - before)));
        }
        drop(vector);
        assert!(segment_bytes() < before + MIB);
    });
}

#[test]
fn blocks_outlive_their_communicator_and_the_last_one_unmaps_the_segment() {
    shmcoll::testing::ranks(2, |comm| {
        let mut vector = copy_to_heap(&comm, &[1u32; 1000]);
        comm.close().unwrap();
        vector.resize(MIB, 1);
        assert!(vector.iter().all(|&element| element == 1));
        let start = vector.as_ptr();
        assert!(is_in_segment(start));
        drop(vector);
        assert!(!is_in_segment(start));
    });
}

#[test]
fn a_leaked_block_stays_valid_and_spawn_keeps_refusing() {
    shmcoll::testing::ranks(1, |comm| {
        let leaked = Box::leak(Box::new_in([7u8; 1000], comm.allocator()));
        drop(comm);
        assert_eq!(*leaked, [7; 1000]);
        assert_spawn_refuses();
    });
}

#[test]
fn spawn_refuses_only_while_a_block_is_allocated() {
    run_jobs(&[1], |comm| {
        std::mem::forget(comm.allocator());
        let _zero_sized = Box::new_in((), comm.allocator());
        let mut vector = Vec::new_in(comm.allocator());
        assert_spawn_succeeds();
        vector.push(1u8);
        assert_spawn_refuses();
        vector.clear();
        vector.shrink_to_fit();
        assert_spawn_succeeds();
        assert_eq!(shmcoll::spawn(1, |_| vector.try_reserve(1).is_err()).unwrap(), [Ok(true)]);
    });
}

#[test]
fn a_block_survives_its_allocator_and_another_allocator_frees_it() {
    run_jobs(&[1], |comm| {
        let layout = Layout::new::<u64>();
        let block: NonNull<u8> = comm.allocator().allocate(layout).unwrap().cast();
        assert_spawn_refuses();
        // SAFETY: all shared allocators are equivalent, and the block was allocated with `layout`.
        unsafe { comm.allocator().deallocate(block, layout) };
        assert_spawn_succeeds();
    });
}

#[test]
fn threads_allocate_concurrently_and_free_blocks_of_other_threads() {
    run_jobs(&[1], |comm| {
        let allocator = comm.allocator();
        let build_vectors = |value: usize| -> Vec<_> {
            let build_vector = |len| {
                let mut vector = Vec::new_in(allocator.clone());
                (0..len).for_each(|_| vector.push(value));
                vector
            };
            (0..300).map(build_vector).collect()
        };
        std::thread::scope(|scope| {
            let threads = [0, 1, 2, 3].map(|value| scope.spawn(move || build_vectors(value)));
            for (expected, thread) in threads.into_iter().enumerate() {
                assert!(thread.join().unwrap().into_iter().flatten().all(|value| value == expected));
            }
        });
    });
}

#[test]
fn a_custom_reduction_can_allocate_and_free() {
    run_jobs(&[2, 3], |comm| {
        let allocator = comm.allocator();
        let add = |left: u64, right: u64| *Box::new_in(left, allocator.clone()) + right;
        for len in [1, 20_000] {
            let mut sums = copy_to_heap(comm, &vec![1u64; len]);
            comm.allreduce(InPlace, &mut sums, &add).unwrap();
            assert!(sums == vec![comm.size() as u64; len]);
        }
    });
}
