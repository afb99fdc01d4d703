//! Each typed method, with literal expected values.

use std::sync::Arc;

use shm_tests::case::{Case, Operation};
use shmcoll::half::{bf16, f16};
use shmcoll::num_complex::Complex;
use shmcoll::{
    Collective, Communicator, Counted, DataType, InPlace, Index, LaidOut, Layout, Loc, ReduceOp, op,
};

use crate::job::{LENGTHS, assert_message, generate_message, run_jobs};
use crate::runner::{CallConfig, list_algorithms, run};

#[test]
fn blocks_of_equal_length() {
    run_jobs(&[3], |comm| {
        let (rank, is_root) = (comm.rank(), comm.rank() == 1);
        let mut one = [rank];
        comm.broadcast(&mut one, 2).unwrap();
        assert_eq!(one, [2]);

        let mut all = [9; 3];
        comm.gather(&[10 + rank], &mut all, 1).unwrap();
        assert_eq!(all, if is_root { [10, 11, 12] } else { [9; 3] });
        comm.scatter(&all, &mut one, 1).unwrap();
        assert_eq!(one, [10 + rank]);
        comm.allgather(&[20 + rank], &mut all).unwrap();
        assert_eq!(all, [20, 21, 22]);
        comm.alltoall(&[0, 1, 2].map(|to| 10 * rank + to), &mut all).unwrap();
        assert_eq!(all, [rank, 10 + rank, 20 + rank]);
    });
}

#[test]
fn blocks_in_place() {
    run_jobs(&[3], |comm| {
        let rank = comm.rank();
        let mut all = [rank; 3];
        comm.allgather(InPlace, &mut all).unwrap();
        assert_eq!(all, [0, 1, 2]);
        all = all.map(|to| 10 * rank + to);
        comm.alltoall(InPlace, &mut all).unwrap();
        assert_eq!(all, [rank, 10 + rank, 20 + rank]);

        if rank == 1 {
            comm.gather(InPlace, &mut all, 1).unwrap();
            assert_eq!(all, [50, 11, 52]);
            comm.run(op::scatter::<usize, _, _>(&[7, 8, 9], InPlace, 1)).unwrap();
        } else {
            comm.gather(&[50 + rank], &mut [], 1).unwrap();
            comm.scatter(&[], &mut all[..1], 1).unwrap();
            assert_eq!(all[0], 7 + rank);
        }
    });
}

/// Rank `i` has `i` elements, and the blocks are in reverse order with a gap.
fn counted_blocks<I: Index>(comm: &mut Communicator, index: fn(u8) -> I) {
    let rank = comm.rank();
    let (counts, starts) = ([0, 1, 2].map(index), [4, 3, 0].map(index));
    let own = vec![rank as u16; rank];

    let mut all = [9; 4];
    comm.gatherv(&own, Counted::new(&mut all, &counts, &starts), 0).unwrap();
    assert_eq!(all, if rank == 0 { [2, 2, 9, 1] } else { [9; 4] });
    let mut back = vec![9; rank];
    comm.scatterv(Counted::new(&all, &counts, &starts), &mut back, 0).unwrap();
    assert_eq!(back, own);
    all = [8; 4];
    comm.allgatherv(&own, Counted::new(&mut all, &counts, &starts)).unwrap();
    assert_eq!(all, [2, 2, 8, 1]);

    // Send blocks may overlap, and all of rank 0's are empty.
    let (same, zeros) = ([index(rank as u8); 3], [index(0); 3]);
    all = [7; 4];
    comm.alltoallv(Counted::new(&own, &same, &zeros), Counted::new(&mut all, &counts, &starts)).unwrap();
    assert_eq!(all, [2, 2, 7, 1]);

    comm.reduce_scatterv(&[1, 2, 3], &mut back, &counts, ReduceOp::Sum).unwrap();
    assert_eq!(back, [&[][..], &[3], &[6, 9]][rank]);
}

#[test]
fn counts_of_each_index_type() {
    run_jobs(&[3], |comm| {
        counted_blocks(comm, i32::from);
        counted_blocks(comm, i64::from);
        counted_blocks(comm, usize::from);
    });
}

#[test]
fn alltoallw_turns_columns_into_rows() {
    run_jobs(&[2], |comm| {
        let rank = comm.rank();
        let matrix = [0, 1, 2, 3, 4, 5].map(|value| 10 * rank + value);
        let columns = [Layout::strided(0, 1, 3, 2), Layout::strided(1, 1, 3, 2)];
        let rows = [Layout::contiguous(0, 3), Layout::blocks([(6, 1), (4, 2)])];
        let mut result = [99; 7];
        comm.alltoallw(LaidOut::new(&matrix, &columns), LaidOut::new(&mut result, &rows)).unwrap();
        assert_eq!(result, [rank, 2 + rank, 4 + rank, 99, 12 + rank, 14 + rank, 10 + rank]);
    });
}

#[test]
fn lengths_determined_by_the_call() {
    run_jobs(&[1, 4], |comm| {
        let (rank, size) = (comm.rank(), comm.size());
        for (ordinal, len) in LENGTHS.into_iter().enumerate() {
            let root = ordinal % size;
            let mut vector = if rank == root { generate_message(ordinal, len) } else { vec![1; 100 * rank] };
            comm.broadcast_vec(&mut vector, root).unwrap();
            assert_message(&vector, ordinal, len);

            let lengths: Vec<usize> = (0..size).map(|rank| len * rank / 3).collect();
            let all =
                (0..size).map(|rank| generate_message(rank, lengths[rank])).collect::<Vec<_>>().concat();
            let own = generate_message(rank, lengths[rank]);
            assert!(comm.allgather_vec(&own).unwrap() == (all.clone(), lengths.clone()));
            assert!(
                comm.gather_vec(&own, root).unwrap() == (if rank == root { all } else { vec![] }, lengths)
            );

            let mut buffer = comm.alloc(len).unwrap();
            buffer.copy_from_slice(&vector);
            assert_message(
                &comm.broadcast_view((rank == root).then_some(buffer), root).unwrap(),
                ordinal,
                len,
            );
        }
    });
}

#[test]
fn reductions() {
    run_jobs(&[3], |comm| {
        let (rank, own) = (comm.rank(), [comm.rank() as i32 + 2]);
        let mut result = [-1];
        comm.reduce(&own, &mut result, ReduceOp::Product, 1).unwrap();
        assert_eq!(result[0], [-1, 24, -1][rank]);
        comm.allreduce(&own, &mut result, ReduceOp::Average).unwrap();
        assert_eq!(result, [3]);
        comm.exscan(&own, &mut result, ReduceOp::Sum).unwrap();
        assert_eq!(result[0], [3, 2, 5][rank]);
        comm.scan(&own, &mut result, ReduceOp::Sum).unwrap();
        assert_eq!(result[0], [2, 5, 9][rank]);
        let mut blocks = [own[0], 10 * own[0], 100 * own[0]];
        comm.reduce_scatter(&blocks, &mut result, ReduceOp::Sum).unwrap();
        comm.reduce_scatter(InPlace, &mut blocks, ReduceOp::Sum).unwrap();
        assert_eq!([result[0], blocks[0]], [[9, 90, 900][rank]; 2]);

        let mut located = [Loc::new([2.5, 7.0, 7.0][rank], rank as i32)];
        comm.allreduce(InPlace, &mut located, ReduceOp::MaxLoc).unwrap();
        assert_eq!(located, [Loc::new(7.0f64, 1)]);
        let mut turns = [Complex::new(0.0f32, 2.0)];
        comm.allreduce(InPlace, &mut turns, ReduceOp::Product).unwrap();
        assert_eq!(turns, [Complex::new(0.0, -8.0)]);
        let mut least = [if rank == 1 { f32::NAN } else { 1.0 }];
        comm.allreduce(InPlace, &mut least, ReduceOp::Min).unwrap();
        assert!(least[0].is_nan());

        let mut long = vec![rank as u32 + 1; 4096];
        comm.reduce(InPlace, &mut long, ReduceOp::Sum, 1).unwrap();
        assert_eq!(long, vec![[1, 6, 3][rank]; 4096]);
    });
}

#[test]
fn closures_see_lower_ranks_on_the_left() {
    run_jobs(&[5], |comm| {
        let base = 10;
        let append = move |[left, left_scale]: [u64; 2], [right, right_scale]: [u64; 2]| {
            [left * right_scale + right, left_scale * right_scale]
        };
        let own = [comm.rank() as u64 + 1, base];
        let mut digits = [own];
        comm.scan(InPlace, &mut digits, &append).unwrap();
        assert_eq!(digits[0][0], [1, 12, 123, 1234, 12345][comm.rank()]);
        let request = comm.start(op::allreduce(InPlace, vec![own; 5000], Arc::new(append))).unwrap();
        assert_eq!(request.wait().unwrap().1, vec![[12345, 100_000]; 5000]);
    });
}

/// Sums records of `N` bytes with every algorithm.
fn check_record_sums<const N: usize>(comm: &mut Communicator) {
    let add = |mut left: [u8; N], right: [u8; N]| {
        left.iter_mut().zip(right).for_each(|(left, right)| *left = left.wrapping_mul(2).wrapping_add(right));
        left
    };
    let input = |rank| shmcoll::bytemuck::cast_slice::<u8, [u8; N]>(&generate_message(rank, 7 * N)).to_vec();
    let inputs = [0, 1, 2].map(input);
    let expected: Vec<_> = (0..7).map(|at| add(add(inputs[0][at], inputs[1][at]), inputs[2][at])).collect();
    for algorithm in list_algorithms(Collective::Allreduce) {
        comm.set_algorithm(Some(algorithm)).unwrap();
        let mut result = inputs[comm.rank()].clone();
        comm.allreduce(InPlace, &mut result, &add).unwrap();
        assert!(result == expected, "{N}-byte records, {algorithm}");
    }
    assert!(comm.allgather_vec(&inputs[comm.rank()]).unwrap().0 == inputs.concat());
}

#[test]
fn odd_and_huge_elements() {
    run_jobs(&[3], |comm| {
        check_record_sums::<7>(comm);
        check_record_sums::<70_001>(comm);
        // Longer than any chunk, ring or scratch buffer. The raw form keeps such values off the stack.
        let element = DataType::Opaque(1_200_007);
        for (seed, algorithm) in (0..).zip(list_algorithms(Collective::Allreduce)) {
            let case = Case::new(Collective::Allreduce, seed, 3, 0);
            let case = Case { element, operation: Operation::Custom, len: 2, ..case };
            run(comm, case, CallConfig { algorithm: Some(algorithm), ..CallConfig::DEFAULT });
        }
    });
}

#[test]
fn sums_have_the_same_bits_with_every_algorithm_and_length() {
    run_jobs(&[4], |comm| {
        let rank = comm.rank();
        for algorithm in list_algorithms(Collective::Allreduce) {
            comm.set_algorithm(Some(algorithm)).unwrap();
            for len in [1, 33, 50_021] {
                // From left to right these add up to 1.
                let mut sums = vec![[1e16f64, 1.0, -1e16, 1.0][rank]; len];
                comm.allreduce(InPlace, &mut sums, ReduceOp::Sum).unwrap();
                assert!(sums.iter().all(|sum| sum.to_bits() == 0), "{algorithm}, {len}");

                // Rounding a partial sum would lose the first 1, and round the total down.
                let mut halves = vec![f16::from_f32([2048.0, 1.0, 1.0, 1.0][rank]); len];
                comm.allreduce(InPlace, &mut halves, ReduceOp::Sum).unwrap();
                assert!(halves == vec![f16::from_f32(2052.0); len], "{algorithm}, {len}");
                let mut bf16_values = vec![bf16::from_f32([256.0, 1.0, 1.0, 1.0][rank]); len];
                comm.allreduce(InPlace, &mut bf16_values, ReduceOp::Sum).unwrap();
                assert!(bf16_values == vec![bf16::from_f32(260.0); len], "{algorithm}, {len}");
            }
        }
    });
}
