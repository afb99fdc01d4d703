//! Invalid arguments are rejected before any data moves.

use shmcoll::{Communicator, Counted, ErrorKind, InPlace, Index, LaidOut, Layout, ReduceOp, Result, op};

use crate::job::{assert_error, run_isolated, run_jobs};

type BadCall = fn(&mut Communicator, &mut [u32; 8]) -> Result<()>;

const UNTOUCHED: [u32; 8] = [9; 8];
const SEND: [u32; 8] = [1; 8];

fn receive_counted<I: Index>(
    comm: &mut Communicator,
    into: &mut [u32; 8],
    counts: &[I],
    starts: &[I],
) -> Result<()> {
    comm.alltoallv(Counted::new(&SEND, &[2, 2], &[0, 2]), Counted::new(into, counts, starts))
}

fn receive_laid_out(comm: &mut Communicator, into: &mut [u32; 8], first: Layout) -> Result<()> {
    let send = [Layout::contiguous(0, 2), Layout::contiguous(2, 2)];
    comm.alltoallw(LaidOut::new(&SEND, &send), LaidOut::new(into, &[first, Layout::contiguous(6, 2)]))
}

/// An invalid call on two ranks, and a substring of the expected error.
const BAD_CALLS: [(&str, BadCall); 24] = [
    ("root 2", |comm, into| comm.broadcast(into, 2)),
    ("root", |comm, into| comm.reduce(&SEND, into, ReduceOp::Sum, usize::MAX)),
    ("count for rank 1 is negative", |comm, into| receive_counted(comm, into, &[2i32, -2], &[0, 2])),
    ("displacement for rank 0 is negative", |comm, into| {
        receive_counted(comm, into, &[2i64, 2], &[i64::MIN, 2])
    }),
    ("buffer of 8", |comm, into| receive_counted(comm, into, &[2, 2], &[0, 7])),
    ("buffer of 8", |comm, into| receive_counted(comm, into, &[2, 2], &[0, usize::MAX])),
    ("buffer of 8", |comm, into| receive_counted(comm, into, &[2i64, 2], &[0, 1 << 62])),
    ("buffer of 8", |comm, into| receive_counted(comm, into, &[2, usize::MAX], &[0, 2])),
    ("overlap", |comm, into| receive_counted(comm, into, &[2, 2], &[3, 2])),
    ("for 2 ranks", |comm, into| receive_counted(comm, into, &[2], &[0])),
    ("overlap", |comm, into| receive_laid_out(comm, into, Layout::strided(1, 1, 2, 6))),
    ("overlap", |comm, into| receive_laid_out(comm, into, Layout::blocks([(1, 1), (1, 1)]))),
    ("buffer of 8", |comm, into| receive_laid_out(comm, into, Layout::strided(1, 1, 2, usize::MAX))),
    ("overflows", |comm, into| receive_laid_out(comm, into, Layout::strided(0, 2, usize::MAX, 0))),
    ("send block", |comm, into| {
        comm.alltoallv(Counted::new(&SEND, &[2, 2], &[0, 7]), Counted::new(into, &[2, 2], &[0, 2]))
    }),
    ("needs counts", |comm, into| comm.allgatherv(&SEND[..4], into)),
    ("equal blocks", |comm, into| comm.alltoall(&SEND[..7], &mut into[..7])),
    ("requires 4", |comm, into| comm.allgather(&SEND[..3], into)),
    ("requires 8", |comm, into| comm.allreduce(&SEND[..7], into, ReduceOp::Sum)),
    ("negative", |comm, into| comm.reduce_scatterv(&SEND, into, &[8, -1], ReduceOp::Sum)),
    ("buffer of 8", |comm, into| comm.reduce_scatterv(InPlace, into, &[usize::MAX, 2], ReduceOp::Sum)),
    ("not defined for f32", |comm, _| comm.allreduce(InPlace, &mut [0f32], ReduceOp::BitAnd)),
    ("size zero", |comm, _| comm.broadcast(&mut [(); 3], 0)),
    ("must pass a buffer", |comm, _| comm.broadcast_view::<u8>(None, 0).map(drop)),
];

#[test]
fn a_bad_collective_names_its_cause_and_fails_the_communicator() {
    run_jobs(&[2], |world| {
        for (words, call) in BAD_CALLS {
            let (mut comm, mut buffer) = (world.duplicate().unwrap(), UNTOUCHED);
            let error = call(&mut comm, &mut buffer).expect_err(words);
            assert_error(&error, ErrorKind::InvalidArgument, words);
            assert_eq!(buffer, UNTOUCHED, "{words}");
            assert_eq!(comm.barrier(), Err(error));
        }
    });
}

#[test]
fn a_rejected_start_returns_its_buffers_and_sends_nothing() {
    run_jobs(&[2], |comm| {
        let starts = if comm.rank() == 0 { vec![0, 0] } else { vec![0, 1] };
        let started = comm.start(op::allgatherv(vec![7], Counted::new(vec![9; 2], vec![1, 1], starts)));
        let failed = started.and_then(|request| request.wait()).unwrap_err();
        assert_error(&failed.error, ErrorKind::InvalidArgument, "overlap");
        assert_eq!((failed.buffers.0[0], failed.buffers.1.buffer[0]), (7, 9));
    });
}

#[test]
fn other_bad_arguments_leave_the_communicator_usable() {
    run_jobs(&[2], |comm| {
        let outside = [Layout::contiguous(1, 8)];
        for (words, result) in [
            ("rank 2", comm.send(&SEND, 2, 0)),
            ("rank 5", comm.multicast(&SEND, [1, 5], 0)),
            ("rank 2", comm.receive(&mut [0u8], 2, 0).map(drop)),
            ("buffer of 8", comm.send(LaidOut::new(&SEND, &outside), 0, 0)),
            ("at least 1 transfer", comm.set_window(0)),
            ("cannot allocate", comm.alloc::<u64>(usize::MAX).map(drop)),
        ] {
            assert_error(&result.expect_err(words), ErrorKind::InvalidArgument, words);
        }
        assert_eq!(comm.alloc::<u8>(1 << 60).unwrap_err().kind(), ErrorKind::OutOfResources);
        comm.barrier().unwrap();
    });
}

#[test]
fn a_subgroup_lists_distinct_ranks_and_its_caller() {
    run_isolated(|| {
        for ranks in [&[][..], &[0, 0], &[0, 1]] {
            run_jobs(&[1], |comm| {
                assert_error(&comm.subgroup(ranks).unwrap_err(), ErrorKind::InvalidArgument, "distinct")
            });
        }
    });
}
