//! Which ranks a collective waits for.

use shmcoll::raw::{Buffer, Call, Span};
use shmcoll::{Algorithm, Collective, DataType, Op, op};

use crate::job::{generate_message, poll_until, run_jobs_with_semaphore};
use crate::runner::list_algorithms;

#[test]
fn a_barrier_blocks_until_the_last_rank_arrives() {
    run_jobs_with_semaphore(&[2, 7], |comm, semaphore| {
        for algorithm in list_algorithms(Collective::Barrier) {
            comm.set_algorithm(Some(algorithm)).unwrap();
            for late in 0..comm.size() {
                if comm.rank() == late {
                    semaphore.acquire(comm.size() - 1);
                    comm.barrier().unwrap();
                } else {
                    let mut request = comm.start(op::barrier()).unwrap();
                    for _ in 0..50 {
                        assert!(!request.test().unwrap(), "{algorithm} did not wait for rank {late}");
                        std::thread::yield_now();
                    }
                    semaphore.release(1);
                    request.wait().unwrap();
                }
            }
        }
    });
}

#[test]
fn a_stalled_rank_does_not_hold_up_the_other_blocks_of_an_alltoall() {
    const STALLED: usize = 3;
    run_jobs_with_semaphore(&[8], |comm, semaphore| {
        let (rank, size) = (comm.rank(), comm.size());
        comm.set_algorithm(Some(Algorithm::ScatterDestination)).unwrap();
        for (window, len) in [(4, 8), (4, 300_007), (2, 20_011)] {
            comm.set_window(window).unwrap();
            let mut send =
                (0..size).map(|to| generate_message(rank * size + to, len)).collect::<Vec<_>>().concat();
            let mut receive = vec![0u8; size * len];
            let arriving = receive.as_mut_ptr();
            let has_arrived = |from: usize| {
                // SAFETY: only this thread writes a private buffer, and only inside calls to the library.
                unsafe {
                    std::slice::from_raw_parts(arriving.add(from * len), len)
                        == generate_message(from * size + rank, len)
                }
            };
            if rank == STALLED {
                semaphore.acquire(size - 1);
            }
            // SAFETY: the request ends before the buffers do.
            let mut request = unsafe {
                let [send, receive] =
                    [send.as_mut_ptr(), arriving].map(|start| Buffer::whole(Span::new(start, size * len)));
                let call = Call { send, receive, ..Call::new(Collective::Alltoall, DataType::U8) };
                comm.start(Op::raw_collective(call)).unwrap()
            };
            if rank != STALLED {
                let others = || (0..size).filter(|from| ![STALLED, rank].contains(from));
                poll_until(|| !request.test().unwrap() && others().all(has_arrived));
                semaphore.release(1);
            }
            request.wait().unwrap();
            assert!((0..size).all(has_arrived));
        }
    });
}
