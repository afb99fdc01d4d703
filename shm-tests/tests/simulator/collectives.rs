//! Every collective against the sequential reference.

use fastrand::Rng;
use shm_tests::case::{COLLECTIVES, Case, pick};
use shm_tests::simulator::{Job, Setup, forced_algorithms};
use shmcoll::{Algorithm, Collective, Way};

use crate::program::Program;
use crate::seeds::{for_seeds, generate_setup, generate_up_to};

fn all_collectives() -> Vec<Collective> {
    [&COLLECTIVES[..], &[Collective::AnyRootBroadcast]].concat()
}

/// Adds a call whose buffers, over all ranks, have up to about `budget` bytes.
pub fn add_call(program: &mut Program, group: usize, collective: Collective, budget: usize) {
    use Collective::*;
    let size = program.groups[group].len();
    let blocks = match collective {
        Allgather | Allgatherv | Alltoall | Alltoallv | Alltoallw | ReduceScatter | ReduceScatterv => {
            size * size
        }
        _ => size,
    };
    let bytes = generate_up_to(&mut program.rng, (budget / blocks).max(8));
    let mut case = Case::new(collective, program.rng.u64(..), size, bytes);
    // The reference combines all inputs again for each rank.
    if case.reduces() && size > 32 && program.rng.u8(..4) != 0 {
        case.len = case.len.min(8);
    }
    program.collective(group, case);
}

/// Calls drawn from `kinds`, on any of the groups, about `in_flight` at a time.
fn run_mixed_calls(
    mut program: Program,
    kinds: &[Collective],
    calls: usize,
    in_flight: usize,
    budget: usize,
) -> Job {
    for _ in 0..calls {
        let (group, collective) = (program.rng.usize(..program.groups.len()), pick(&mut program.rng, kinds));
        add_call(&mut program, group, collective, budget);
        if program.rng.usize(..in_flight) == 0 {
            program.end_batch();
        }
    }
    program.run()
}

fn generate_program(rng: &mut Rng, sizes: std::ops::RangeInclusive<usize>, groups: usize) -> Program {
    let size = rng.usize(sizes);
    let setup = generate_setup(rng, size);
    Program::new(rng, setup, groups)
}

fn check_each_algorithm(rng: &mut Rng, size: usize, calls: usize, budget: usize) {
    for collective in all_collectives() {
        for algorithm in forced_algorithms(collective) {
            let mut setup = generate_setup(rng, size);
            setup.tuning.algorithm = Some(algorithm);
            run_mixed_calls(Program::new(rng, setup, 0), &[collective], calls, 2, budget);
        }
    }
}

#[test]
fn each_algorithm_among_1_to_20_ranks() {
    for_seeds(2, |rng| (1..=20).for_each(|size| check_each_algorithm(rng, size, 3, 256 << 10)));
}

#[test]
fn each_algorithm_among_256_ranks() {
    for_seeds(1, |rng| check_each_algorithm(rng, 256, 2, 4 << 20));
}

#[test]
fn mixed_calls_among_few_ranks() {
    for_seeds(600, |rng| {
        _ = run_mixed_calls(generate_program(rng, 1..=9, 0), &all_collectives(), 20, 3, 256 << 10)
    });
}

#[test]
fn mixed_calls_among_many_ranks() {
    for_seeds(20, |rng| {
        _ = run_mixed_calls(generate_program(rng, 17..=200, 1), &all_collectives(), 8, 3, 2 << 20)
    });
}

#[test]
fn long_messages() {
    for_seeds(60, |rng| {
        _ = run_mixed_calls(generate_program(rng, 2..=5, 0), &all_collectives(), 6, 2, 16 << 20)
    });
}

#[test]
fn a_thousand_calls_in_flight() {
    for_seeds(8, |rng| {
        _ = run_mixed_calls(generate_program(rng, 2..=5, 0), &all_collectives(), 1000, usize::MAX, 16 << 10)
    });
}

/// Where data flows in one direction, only the ring's depth limits how far a rank runs ahead.
#[test]
fn ranks_run_far_ahead() {
    use Collective::*;
    for_seeds(100, |rng| {
        let kinds = [pick(rng, &[Broadcast, Gather, Scatter, Reduce, Scan, Exscan, AnyRootBroadcast])];
        run_mixed_calls(generate_program(rng, 2..=6, 0), &kinds, 150, 1, 8 << 10);
    });
}

#[test]
fn any_root_broadcasts_find_their_roots_in_any_order() {
    let kinds = [Collective::AnyRootBroadcast, Collective::AnyRootBroadcast, Collective::Allreduce];
    for_seeds(100, |rng| _ = run_mixed_calls(generate_program(rng, 1..=20, 0), &kinds, 20, 8, 256 << 10));
}

#[test]
fn groups_share_a_pool_and_start_in_different_orders() {
    for_seeds(300, |rng| {
        _ = run_mixed_calls(generate_program(rng, 2..=12, 4), &all_collectives(), 30, 10, 256 << 10)
    });
}

#[test]
fn tight_settings_reach_the_rare_paths() {
    let mut seen = [0; 4];
    for_seeds(20, |rng| {
        let mut setup = Setup {
            pool_bytes: 8 << 10,
            denial_probability: 0.1,
            sleep_probability: 1.0,
            ..generate_setup(rng, 5)
        };
        (setup.tuning.kernel_copy, setup.tuning.way) = (true, Some(Way::Kernel));
        let job = run_mixed_calls(Program::new(rng, setup, 1), &all_collectives(), 30, 4, 1 << 20);
        let events = job.events();
        let counts =
            [&events.heap_staging_buffers, &events.kernel_copies, &events.kernel_denials, &events.wakes];
        seen.iter_mut().zip(counts).for_each(|(seen, count)| *seen += count.get());
    });
    assert!(!seen.contains(&0), "heap staging buffers, kernel copies, denied copies and wakes: {seen:?}");
}

#[test]
fn hierarchical_patterns_on_any_machine() {
    for_seeds(150, |rng| {
        let size = rng.usize(2..=70);
        let mut setup = generate_setup(rng, size);
        setup.tuning.algorithm = Some(Algorithm::Hierarchical);
        run_mixed_calls(Program::new(rng, setup, 1), &all_collectives(), 8, 3, 512 << 10);
    });
}

/// The simulator's clock is random, so every verdict occurs. Ranks that disagreed would report a mismatch.
#[test]
fn ranks_agree_on_the_winner_of_a_trial() {
    for_seeds(40, |rng| {
        let (size, collective) = (rng.usize(2..=12), pick(rng, &COLLECTIVES));
        let mut setup = generate_setup(rng, size);
        (setup.tuning.algorithm, setup.tuning.candidate_index) = (None, rng.usize(..));
        let (mut program, bytes) = (Program::new(rng, setup, 0), generate_up_to(rng, 4 << 10));
        let case = Case::new(collective, rng.u64(..), size, bytes);
        for _ in 0..170 {
            program.collective(0, case);
            if rng.u8(..8) != 0 {
                program.end_batch();
            }
        }
        program.run();
    });
}
