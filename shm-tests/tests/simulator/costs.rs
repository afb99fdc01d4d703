//! Bounds on what the algorithms cost among many ranks.

use shm_tests::simulator::{Experiment, Topology};
use shmcoll::Algorithm;
use shmcoll::Collective::{Allreduce, Barrier, Broadcast};

/// Machines of 256 cores, with the number of caches in each.
const MACHINES: [(Topology, usize); 6] = [
    (Topology::CHIPLETS, 32),
    (Topology::Blocks { per_cache: 6, caches_per_node: 4 }, 43),
    (Topology::Blocks { per_cache: 64, caches_per_node: 1 }, 4),
    (Topology::Blocks { per_cache: 1, caches_per_node: 64 }, 256),
    (Topology::RoundRobin { caches: 32, caches_per_node: 8 }, 32),
    (Topology::Uneven, 23),
];

#[test]
fn short_calls_among_256_ranks_have_a_short_critical_path_and_poll_few_ranks() {
    let known = MACHINES.map(|(hardware, _)| (hardware, true));
    for (hardware, is_topology_known) in known.into_iter().chain([(Topology::CHIPLETS, false)]) {
        for (collective, bytes) in [(Barrier, 0), (Allreduce, 8)] {
            let experiment =
                Experiment { hardware, is_topology_known, ..Experiment::new(collective, 256, bytes) };
            let costs = experiment.measure_costs();
            assert!((2..=16).contains(&costs.critical_path), "{costs:?} in {experiment:?}");
            assert!((2..=32).contains(&costs.polled), "{costs:?} in {experiment:?}");
        }
    }
}

#[test]
fn the_payload_of_a_tree_broadcast_enters_each_cache_once() {
    const BYTES: usize = 64 << 10;
    for (hardware, caches) in MACHINES {
        let algorithm = Some(Algorithm::Tree);
        let costs =
            Experiment { hardware, algorithm, ..Experiment::new(Broadcast, 256, BYTES) }.measure_costs();
        assert_eq!(costs.payload_crossings, (caches - 1) * BYTES / 64, "on {hardware:?}");
    }
}

#[test]
fn flat_barrier_costs_match_the_analytic_counts() {
    let costs =
        Experiment { algorithm: Some(Algorithm::Flat), ..Experiment::new(Barrier, 16, 0) }.measure_costs();
    assert_eq!((costs.critical_path, costs.polled, costs.misses_taken, costs.misses_served), (1, 15, 15, 15));
    assert_eq!((costs.cache_crossings, costs.node_crossings, costs.copied), (16, 0, 0));
}
