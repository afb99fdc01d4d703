//! Every collective against the sequential reference.

use std::collections::BTreeSet;
use std::time::Duration;

use shm_tests::case::{COLLECTIVES, Case, Operation, TYPES};
use shmcoll::Collective::{self, *};
use shmcoll::{Algorithm, DataType, Place, Way};

use crate::job::{KIB, MIB, options, run_isolated, run_jobs, run_jobs_with};
use crate::runner::{CallConfig, FORMS, list_algorithms, run, run_mixed, run_random};

const SIZES: [usize; 10] = [1, 2, 3, 4, 5, 6, 7, 8, 9, 16];

/// Every collective with every algorithm that supports it.
fn list_variants() -> impl Iterator<Item = (Collective, Option<Algorithm>)> {
    COLLECTIVES.into_iter().flat_map(|collective| {
        list_algorithms(collective).into_iter().map(move |algorithm| (collective, Some(algorithm)))
    })
}

/// `collective` on exactly `bytes`, or on the next whole number of floats if it is a reduction.
fn create_case(collective: Collective, seed: u64, ranks: usize, bytes: usize) -> Case {
    let case = Case::new(collective, seed, ranks, bytes);
    let element = if case.reduces() { DataType::F32 } else { DataType::U8 };
    case.summing(element, bytes.div_ceil(element.size()))
}

#[test]
fn random_calls_with_mixed_configurations() {
    run_jobs(&SIZES, |comm| run_random(comm, 0..400, MIB / comm.size()));
}

#[test]
fn random_calls_with_forced_oversubscription() {
    run_isolated(|| {
        for oversubscribed in [false, true] {
            run_jobs_with(&options().crowded(oversubscribed), &[2, 3, 6, 9], &|comm| {
                assert_eq!(comm.is_crowded(), oversubscribed);
                run_random(comm, 1000..1300, MIB / comm.size());
            });
        }
    });
}

#[test]
fn random_calls_without_kernel_copy() {
    run_jobs_with(&options().kernel_copy(false), &[2, 3], &|comm| {
        assert!(!comm.has_kernel_copy());
        run_random(comm, 2000..2200, 2 * MIB);
    });
}

#[test]
fn every_root_with_every_algorithm_at_prime_lengths() {
    run_jobs(&SIZES, |comm| {
        let rooted = [Broadcast, Gather, Gatherv, Scatter, Scatterv, Reduce];
        let mut seeds = 0..;
        for (collective, algorithm) in list_variants().filter(|(collective, _)| rooted.contains(collective)) {
            for root in 0..comm.size() {
                for (bytes, seed) in [0, 1, 3, 13, 1021, 16_411].into_iter().zip(&mut seeds) {
                    let case = Case { root, ..create_case(collective, seed, comm.size(), bytes) };
                    run(comm, case, CallConfig { algorithm, ..CallConfig::random(&case, comm.rank()) });
                }
            }
        }
    });
}

#[test]
fn every_algorithm_in_every_form_in_place_and_not() {
    run_jobs(&[1, 2, 5, 8], |comm| {
        let mut seeds = 0..;
        for (collective, algorithm) in list_variants() {
            for (form, in_place) in FORMS.into_iter().flat_map(|form| [(form, false), (form, true)]) {
                for (bytes, seed) in [0, 7, 16 * KIB].into_iter().zip(&mut seeds) {
                    let case = Case { in_place, ..Case::new(collective, seed, comm.size(), bytes) };
                    run(comm, case, CallConfig { algorithm, form, repeats: 2, ..CallConfig::DEFAULT });
                }
            }
        }
    });
}

#[test]
fn every_algorithm_with_every_transfer_method() {
    run_jobs_with(&options().crowded(false), &[2, 3], &|comm| {
        let mut seeds = 0..;
        for (collective, algorithm) in list_variants() {
            for (&way, shared) in Way::ALL.iter().flat_map(|way| [(way, [false; 2]), (way, [true; 2])]) {
                for (bytes, seed) in [1, 199, 5003, 150_001].into_iter().zip(&mut seeds) {
                    let case = Case::new(collective, seed, comm.size(), bytes);
                    run(comm, case, CallConfig { algorithm, way: Some(way), shared, ..CallConfig::DEFAULT });
                }
            }
        }
    });
}

#[test]
fn every_algorithm_on_more_than_the_payload_memory() {
    run_jobs(&[3], |comm| {
        let for_long_calls = list_variants().filter(|&(_, algorithm)| algorithm != Some(Algorithm::Inline));
        for ((collective, algorithm), seed) in for_long_calls.zip(0..) {
            for in_place in [false, true] {
                let case = Case { in_place, ..create_case(collective, seed, comm.size(), 4 * MIB + 13) };
                run(comm, case, CallConfig { algorithm, way: Some(Way::Staged), ..CallConfig::DEFAULT });
            }
        }
    });
}

#[test]
fn every_operation_on_every_type() {
    run_jobs(&[1, 3, 7], |comm| {
        let reductions: Vec<_> =
            list_variants().filter(|&(kind, _)| Case::new(kind, 0, 1, 0).reduces()).collect();
        let mut seeds = 0..;
        for element in TYPES {
            for operation in Operation::defined_for(element) {
                for (&(collective, algorithm), seed) in reductions.iter().zip(&mut seeds) {
                    let len = if algorithm == Some(Algorithm::Inline) { 2 } else { 67 };
                    let case =
                        Case { element, operation, len, ..Case::new(collective, seed, comm.size(), 0) };
                    run(comm, case, CallConfig { algorithm, ..CallConfig::DEFAULT });
                }
            }
        }
    });
}

/// Thresholds are powers of two, 3 KiB or 12 KiB, of a length or of its product or quotient with the number of ranks.
fn list_threshold_lengths(ranks: usize, longest: usize) -> BTreeSet<usize> {
    let powers = (0..=longest.ilog2()).map(|exponent| 1 << exponent).chain([3 * KIB, 12 * KIB]);
    let edges = powers.flat_map(|power: usize| [power, power / ranks, power / (ranks - 1), power * ranks]);
    edges.filter(|&edge| edge <= longest).flat_map(|edge| [edge.saturating_sub(4), edge, edge + 1]).collect()
}

fn cross_thresholds(oversubscribed: bool) {
    run_jobs_with(&options().crowded(oversubscribed), &[2, 3, 7], &|comm| {
        let (ranks, mut seeds) = (comm.size(), 0..);
        let longest = if ranks == 7 { 512 * KIB } else { 4 * MIB };
        for (ordinal, bytes) in list_threshold_lengths(ranks, longest).into_iter().enumerate() {
            // Long blocks rotate among the collectives, except those that select an algorithm by length.
            let in_turn = |index: usize| bytes * ranks <= 128 * KIB || (index + ordinal).is_multiple_of(6);
            for (index, collective) in COLLECTIVES.into_iter().enumerate() {
                if in_turn(index) || matches!(collective, Broadcast | Allreduce) {
                    for (shared, seed) in [[false; 2], [true; 2]].into_iter().zip(&mut seeds) {
                        run(
                            comm,
                            create_case(collective, seed, ranks, bytes),
                            CallConfig { shared, ..CallConfig::DEFAULT },
                        );
                    }
                }
            }
        }
    });
}

#[test]
fn both_sides_of_every_threshold() {
    cross_thresholds(false);
}

#[test]
fn both_sides_of_every_threshold_when_oversubscribed() {
    cross_thresholds(true);
}

#[test]
fn every_length_around_the_inline_limits() {
    run_jobs(&[2, 3], |comm| {
        for bytes in 0..=340 {
            for collective in COLLECTIVES.into_iter().filter(|&kind| Algorithm::Inline.serves(kind)) {
                let case = Case::new(collective, bytes as u64, comm.size(), 0).summing(DataType::U8, bytes);
                for algorithm in [None, Some(Algorithm::Flat)] {
                    run(comm, case, CallConfig { algorithm, ..CallConfig::DEFAULT });
                }
            }
        }
    });
}

#[test]
fn trees_are_selected_for_many_oversubscribed_ranks() {
    run_isolated(|| {
        for (oversubscribed, ranks) in [(false, 17), (true, 33), (true, 67)] {
            run_jobs_with(&options().crowded(oversubscribed), &[ranks], &|comm| {
                comm.barrier().unwrap();
                // With a CPU each, the choice depends on the measured figures.
                assert!(!oversubscribed || comm.last_algorithm() == Some(Algorithm::Tree));
                for (collective, seed) in COLLECTIVES.into_iter().zip(0..) {
                    for bytes in [8, 4099] {
                        run(comm, Case::new(collective, seed, ranks, bytes), CallConfig::DEFAULT);
                    }
                }
                for (collective, seed) in [Broadcast, Reduce, Allreduce].into_iter().zip(0..) {
                    run(comm, create_case(collective, seed, ranks, MIB + 1), CallConfig::DEFAULT);
                }
                run_random(comm, 0..20, 8 * KIB);
            });
        }
    });
}

#[test]
fn every_algorithm_with_caches_of_six_in_order_and_round_robin() {
    let topologies: [fn(u32) -> Place; 2] = [
        |rank| Place { cache: rank / 6, node: rank / 12 },
        |rank| Place { cache: rank % 4, node: rank % 4 / 2 },
    ];
    run_isolated(|| {
        for topology in topologies {
            run_jobs_with(
                &options().crowded(false).topology(move |rank| topology(rank as u32)),
                &[22],
                &|comm| {
                    let selected = COLLECTIVES.map(|collective| (collective, None));
                    for ((collective, algorithm), first_seed) in
                        list_variants().chain(selected).zip((0..).step_by(4))
                    {
                        let is_hierarchical = matches!(algorithm, None | Some(Algorithm::Hierarchical));
                        let lengths = if is_hierarchical { &[900, 5, 70, 40_009][..] } else { &[900] };
                        for (&bytes, seed) in lengths.iter().zip(first_seed..) {
                            let case = Case {
                                root: 1 + seed as usize % 21,
                                ..Case::new(collective, seed, 22, bytes)
                            };
                            run(
                                comm,
                                case,
                                CallConfig {
                                    algorithm,
                                    delay: Duration::ZERO,
                                    ..CallConfig::random(&case, comm.rank())
                                },
                            );
                        }
                    }
                },
            );
        }
    });
}

/// Between two ranks, 1 MiB is where the default changes from the flat algorithm to the sliced one.
#[test]
fn a_trial_runs_both_algorithms_on_all_ranks_alike_and_then_stops() {
    run_jobs(&[2], |comm| {
        let case = create_case(Allreduce, 0, 2, MIB);
        let mut algorithms = [0u8; 200];
        for algorithm in &mut algorithms {
            run(comm, case, CallConfig::DEFAULT);
            *algorithm = comm.last_algorithm().unwrap() as u8;
        }
        let count_distinct = |algorithms: &[u8]| BTreeSet::from_iter(algorithms).len();
        assert_eq!(
            [&algorithms[..16], &algorithms[16..32], &algorithms[160..]].map(count_distinct),
            [1, 2, 1]
        );
        assert_eq!(comm.allgather_vec(&algorithms).unwrap().0, algorithms.repeat(2));
    });
}

#[test]
fn the_window_does_not_affect_the_trial_of_an_allreduce() {
    run_jobs(&[2], |comm| {
        let case = create_case(Allreduce, 0, 2, MIB);
        for call_index in 0..32 {
            let window = if call_index < 4 * comm.rank() { 4 } else { 8 };
            run(comm, case, CallConfig { window, ..CallConfig::DEFAULT });
        }
    });
}

#[test]
fn trees_follow_synthetic_topologies() {
    let topologies: [fn(u32) -> Place; 4] = [
        |rank| Place { cache: rank / 4, node: rank / 8 },
        |rank| Place { cache: rank % 3, node: rank % 3 },
        |rank| Place { cache: rank, node: rank / 5 },
        |rank| Place { cache: if rank % 4 == 1 { Place::UNKNOWN } else { rank / 7 }, node: 0 },
    ];
    run_isolated(|| {
        for topology in topologies {
            run_jobs_with(&options().topology(move |rank| topology(rank as u32)), &[6, 19], &|comm| {
                let tree = Some(Algorithm::Tree);
                for (collective, algorithm) in list_variants().filter(|&(_, algorithm)| algorithm == tree) {
                    for root in 0..comm.size() {
                        let bytes = [5, 900, 40_009][root % 3];
                        let case = Case { root, ..Case::new(collective, root as u64, comm.size(), bytes) };
                        run(comm, case, CallConfig { algorithm, ..CallConfig::random(&case, comm.rank()) });
                    }
                }
            });
        }
    });
}

#[test]
fn ranks_that_alternate_between_caches_choose_the_hierarchy_for_a_long_broadcast() {
    let alternating = options().crowded(false).topology(|rank| Place { cache: rank as u32 % 9, node: 0 });
    run_jobs_with(&alternating, &[18], &|comm| {
        for root in [5, 17] {
            run(
                comm,
                Case { root, ..create_case(Broadcast, root as u64, 18, 4 * MIB + 1) },
                CallConfig::DEFAULT,
            );
            assert_eq!(comm.last_algorithm(), Some(Algorithm::Hierarchical));
        }
    });
}

#[test]
fn sequence_numbers_wrap() {
    run_isolated(|| {
        for first in [(1 << 20) - 70, (1 << 32) - 70, u64::MAX - 70] {
            run_jobs_with(&options().first_sequence(first), &[2, 5], &|comm| {
                run_random(comm, 0..200, 64 * KIB);
                run_random(&comm.duplicate().unwrap(), 200..300, 4 * KIB);
            });
        }
    });
}

#[test]
fn a_small_message_is_not_mistaken_for_one_a_whole_ring_earlier() {
    run_jobs(&[3], |comm| {
        let mut seeds = 0..;
        for large in [15, 63, 64, 255, 256] {
            for (ordinal, seed) in (0..large + 2).zip(&mut seeds) {
                let bytes = if ordinal == 0 || ordinal > large { 8 } else { 20_000 };
                run(comm, Case { root: 0, ..create_case(Broadcast, seed, 3, bytes) }, CallConfig::DEFAULT);
            }
        }
    });
}

#[test]
fn consecutive_collectives_share_no_state_with_a_slow_rank() {
    run_jobs(&[4], |comm| {
        let delay = Duration::from_micros(if comm.rank() == 2 { 300 } else { 0 });
        for seed in 0..400 {
            let collective = [Allgather, Allreduce, Gather, Broadcast][seed as usize % 4];
            let case = Case::new(collective, seed, 4, [8, 2000, 30_000][seed as usize % 3]);
            run(comm, case, CallConfig { delay, ..CallConfig::DEFAULT });
        }
    });
}

#[test]
fn oversubscribed_ranks_make_progress() {
    run_jobs(&[5], |comm| {
        (0..10_000).for_each(|_| comm.barrier().unwrap());
        run_mixed(comm, Case::new(Allreduce, 0, 5, 64));
    });
}
