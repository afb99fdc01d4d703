//! Ranks that make different calls, and arguments that one rank rejects.

use shm_tests::case::{COLLECTIVES, Case, Operation, generator, pick};
use shmcoll::Collective::*;
use shmcoll::ErrorKind::{InvalidArgument, Mismatch, Panicked};
use shmcoll::ReduceOp::{BitAnd, Max, Sum};
use shmcoll::{Algorithm, Communicator, Counted, DataType, InPlace, Options, Result, op};

use crate::fixture::*;
use crate::workload::{FORMS, PreparedCall};

/// A call that differs on one rank.
type Call = fn(&mut Communicator, bool) -> Result<()>;

#[test]
fn the_error_shows_both_sides() {
    let calls: [(Call, [&str; 2]); 8] = [
        (
            |comm, mismatched| if mismatched { comm.barrier() } else { comm.broadcast(&mut [0], 0) },
            ["barrier(", "broadcast("],
        ),
        (|comm, mismatched| comm.broadcast(&mut [0], mismatched.into()), ["root 0", "root 1"]),
        (
            |comm, mismatched| comm.broadcast(&mut vec![0; 100 + usize::from(mismatched)], 0),
            ["100 x i32", "101 x i32"],
        ),
        (
            |comm, mismatched| {
                if mismatched { comm.broadcast(&mut [0f32], 0) } else { comm.broadcast(&mut [0], 0) }
            },
            ["f32", "i32"],
        ),
        (
            |comm, mismatched| comm.allreduce(InPlace, &mut [0], if mismatched { Max } else { Sum }),
            ["max", "sum"],
        ),
        (
            |comm, mismatched| {
                comm.allreduce(InPlace, &mut vec![0; if mismatched { 1 << 20 } else { 1 }], Sum)
            },
            ["(1 x i32", "sliced algorithm"],
        ),
        (
            |comm, mismatched| {
                comm.set_algorithm(Some(if mismatched { Algorithm::Tree } else { Algorithm::Flat }))
                    .and_then(|()| comm.barrier())
            },
            ["barrier(flat algorithm)", "barrier(tree algorithm)"],
        ),
        (
            |comm, mismatched| {
                comm.gatherv(
                    vec![0u8; 1 + usize::from(mismatched)],
                    Counted::new(&mut [0; 3], &[1; 3], &[0, 1, 2]),
                    0,
                )
            },
            ["sends 2 bytes", "expects 1"],
        ),
    ];
    run_in_fixture(|| {
        for (call, sides) in calls {
            run_job(3, |mut comm| {
                let mismatched = comm.rank() == 2;
                let error = call(&mut comm, mismatched).and_then(|()| comm.barrier()).unwrap_err();
                assert!(
                    error.kind() == Mismatch && error.ranks().len() == 2 && error.ranks().contains(&2),
                    "{error:?}"
                );
                expect_substrings(&error, &sides);
                assert_eq!(comm.barrier(), Err(error));
            });
        }
    });
}

/// Two calls that differ in one field, and in their data.
fn generate_mismatched_cases(seed: u64, ranks: usize) -> [Case; 2] {
    let random = &mut generator(seed, [9]);
    let bytes = pick(random, &[4, 200, 5000, 300_000]);
    let of = |collective| Case::new(collective, seed, ranks, 0).summing(DataType::I32, bytes / 4);
    let rooted = of(pick(random, &[Broadcast, Gather, Gatherv, Scatter, Scatterv, Reduce]));
    let even = of(pick(
        random,
        &[Broadcast, Gather, Scatter, Allgather, Alltoall, Reduce, Allreduce, ReduceScatter, Scan],
    ));
    let reducing = of(pick(random, &[Reduce, Allreduce, ReduceScatter, ReduceScatterv, Scan, Exscan]));
    let first = random.usize(..COLLECTIVES.len());
    let [standard, mismatched] = match random.u8(..6) {
        0 => [first, first + random.usize(1..COLLECTIVES.len())]
            .map(|index| of(COLLECTIVES[index % COLLECTIVES.len()])),
        1 => [rooted, Case { root: (rooted.root + 1) % ranks, ..rooted }],
        2 => [even, Case { len: even.len + 1, ..even }],
        3 => [even, Case { len: if bytes > 5000 { 0 } else { 80_000 }, ..even }],
        4 => [even, Case { element: DataType::F32, ..even }],
        _ => [reducing, Case { operation: Operation::Builtin(Max), ..reducing }],
    };
    [standard, Case { seed: !seed, ..mismatched }]
}

#[test]
fn no_rank_accepts_data_under_another_signature() {
    run_in_fixture(|| {
        for (size, oversubscribed) in [(2, false), (3, true), (5, false)] {
            expect_all_succeed(start(&Options::new().crowded(oversubscribed), size, |mut world| {
                for seed in 0..120 {
                    let (mut comm, mut own) = (world.duplicate().unwrap(), generator(seed, [world.rank()]));
                    comm.set_algorithm(Algorithm::ALL.get(seed as usize % 11).copied()).unwrap();
                    let cases = generate_mismatched_cases(seed, size);
                    let case = &cases[usize::from(comm.rank() == seed as usize % size)];
                    let mut call = PreparedCall::new(&comm, case, [own.bool(), own.bool()]).unwrap();
                    let outcome =
                        call.check(|op| pick(&mut own, &FORMS).run(&comm, op)).and_then(|()| comm.barrier());
                    assert_eq!(
                        outcome.as_ref().map_err(|error| error.kind()),
                        Err(Mismatch),
                        "{outcome:?} {cases:?}"
                    );
                }
            }));
        }
    });
}

#[test]
fn a_longer_message_does_not_overflow_the_buffer() {
    run_in_fixture(|| {
        for len in [8, 100_000] {
            run_job(2, |mut comm| {
                let (rank, mut memory) = (comm.rank(), comm.alloc::<u8>(2 * len).unwrap());
                memory.fill(rank as u8);
                let outcome = comm.broadcast(&mut memory[..(2 - rank) * len], 0);
                expect_error(
                    if rank == 0 { outcome.and_then(|()| comm.barrier()) } else { outcome },
                    Mismatch,
                    &[0, 1],
                );
                assert!(memory.iter().all(|&byte| byte == rank as u8));
            });
        }
    });
}

#[test]
fn conflicting_roots_are_detected_by_the_next_barrier_or_close() {
    run_in_fixture(|| {
        for next in [|mut comm| comm.barrier(), Communicator::close] as [fn(Communicator) -> Result<()>; 2] {
            for len in [1, 4 << 20] {
                run_job(2, |mut comm| {
                    let sent = comm.broadcast(&mut vec![0u8; len], comm.rank());
                    expect_substrings(
                        &expect_error(sent.and_then(|()| next(comm)), Mismatch, &[0, 1]),
                        &["root 0", "root 1"],
                    );
                });
            }
        }
    });
}

#[test]
fn an_argument_that_one_rank_refuses_fails_its_peers() {
    let calls: [Call; 6] = [
        |comm, mismatched| comm.broadcast(&mut [0], if mismatched { 3 } else { 1 }),
        |comm, mismatched| comm.allgather(&[0], &mut vec![0; 3 - usize::from(mismatched)]),
        |comm, mismatched| comm.allreduce(InPlace, &mut [0f32], if mismatched { BitAnd } else { Sum }),
        |comm, mismatched| {
            comm.allgatherv(
                &[0],
                Counted::new(&mut [0; 3], &[1; 3], &[0, 1, if mismatched { -1 } else { 2 }]),
            )
        },
        |comm, mismatched| comm.subgroup(&[0, 1, if mismatched { 1 } else { 2 }]).map(drop),
        |comm, mismatched| {
            comm.start(op::broadcast(vec![0], if mismatched { 3 } else { 1 }))?.finish().map(drop)
        },
    ];
    run_in_fixture(|| {
        for call in calls {
            let error_count = Counter::new();
            run_job(3, |mut comm| {
                let mismatched = comm.rank() == 1;
                expect_error(
                    call(&mut comm, mismatched),
                    InvalidArgument,
                    if mismatched { &[] } else { &[1] },
                );
                error_count.arrive_and_wait(3);
            });
        }
    });
}

#[test]
fn a_panic_in_a_reduction_is_an_error_on_every_rank() {
    run_in_fixture(|| {
        run_job(3, |mut comm| {
            let rank = comm.rank();
            let add = |a: i32, b: i32| if rank == 1 { panic!("on purpose") } else { a + b };
            let error = comm.allreduce(InPlace, &mut [1], &add).and_then(|()| comm.barrier());
            expect_substrings(
                &expect_error(error, Panicked, if rank == 1 { &[] } else { &[1] }),
                &["on purpose"],
            );
        });
    });
}
