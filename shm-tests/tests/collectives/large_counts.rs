//! Counts and displacements that do not fit 32 bits.

use shmcoll::{Counted, InPlace, LaidOut, Layout, ReduceOp, Way};

use crate::job::{MIB, generate_message, run_jobs};
use crate::memory::measure_idle_segment;

/// A prime, so that a chunk at the wrong offset does not match the pattern.
const PERIOD: usize = 1_000_003;

fn fill(buffer: &mut [u8], period: &[u8]) {
    buffer.chunks_mut(PERIOD).for_each(|piece| piece.copy_from_slice(&period[..piece.len()]));
}

#[track_caller]
fn assert_filled(buffer: &[u8], period: &[u8]) {
    assert_eq!(buffer.chunks(PERIOD).position(|piece| !period.starts_with(piece)), None);
}

/// One test, so that the buffers are allocated once and never concurrently.
#[test]
fn three_gibibytes_by_the_kernel_and_more_than_two_billion_elements_staged() {
    const MANY: usize = (1 << 31) + 1;
    run_jobs(&[2], |comm| {
        let (rank, before) = (comm.rank(), measure_idle_segment(comm));
        let periods = [0, 1].map(|key| generate_message(key, PERIOD));
        let mut buffer = vec![0u8; 3 << 30];

        // Longer than one system call transfers. If kernel copy is denied, the data is staged.
        comm.set_way(Some(Way::Kernel)).unwrap();
        if rank == 0 {
            fill(&mut buffer, &periods[0]);
        }
        comm.broadcast(&mut buffer, 0).unwrap();
        assert_filled(&buffer, &periods[0]);

        comm.set_way(Some(Way::Staged)).unwrap();
        if rank == 1 {
            fill(&mut buffer[..MANY], &periods[1]);
        }
        comm.allreduce(InPlace, &mut buffer[..MANY], ReduceOp::Sum).unwrap();
        let sums: Vec<u8> = periods[0].iter().zip(&periods[1]).map(|(a, b)| a.wrapping_add(*b)).collect();
        assert_filled(&buffer[..MANY], &sums);
        assert_eq!(buffer[MANY], periods[0][MANY % PERIOD]);

        if rank == 0 {
            fill(&mut buffer[..MANY], &periods[1]);
            comm.gatherv(&buffer[..MANY], Counted::new(&mut [], &[0i64; 0], &[]), 1).unwrap();
        } else {
            comm.gatherv(InPlace, Counted::new(&mut buffer, &[MANY as i64, 0], &[1, 0]), 1).unwrap();
            assert_filled(&buffer[1..=MANY], &periods[1]);
        }
        assert!(measure_idle_segment(comm) <= before + 2 * MIB, "the segment grew with the message");
    });
}

#[test]
fn displacements_above_four_billion() {
    const FAR: usize = (1 << 32) + 5;
    const LEN: usize = 300_007;
    run_jobs(&[2], |comm| {
        let rank = comm.rank();
        // Pages that are never touched take no memory.
        let (mut send, mut receive) = (vec![0u8; FAR + LEN], vec![0u8; FAR + LEN]);
        let starts = [FAR, 0];
        let layouts = starts.map(|start| Layout::contiguous(start, LEN));
        for (ordinal, &way) in Way::ALL.iter().enumerate() {
            comm.set_way(Some(way)).unwrap();
            let block = |from: usize, to: usize| generate_message(4 * ordinal + 2 * from + to, LEN);
            (0..2).for_each(|to| send[starts[to]..][..LEN].copy_from_slice(&block(rank, to)));
            if ordinal % 2 == 0 {
                let receive = Counted::new(&mut receive, &[LEN as i64; 2], &[FAR as i64, 0]);
                comm.alltoallv(Counted::new(&send, &[LEN; 2], &starts), receive).unwrap();
            } else {
                comm.alltoallw(LaidOut::new(&send, &layouts), LaidOut::new(&mut receive, &layouts)).unwrap();
            }
            assert!((0..2).all(|from| receive[starts[from]..][..LEN] == block(from, rank)), "{way}");
        }
    });
}
