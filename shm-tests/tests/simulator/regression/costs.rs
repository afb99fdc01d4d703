//! The simulated costs of the selected algorithms.

use shm_tests::simulator::{Costs, Experiment};
use shmcoll::Collective::{self, *};

use super::check_recorded_rows;

const RANK_COUNTS: [usize; 4] = [2, 5, 16, 72];

/// Each collective with its values of [`Experiment::bytes`].
const CALLS: &[(Collective, &[usize])] = &[
    (Barrier, &[0]),
    (Broadcast, &[8, 16 << 10, 256 << 10]),
    (Reduce, &[8, 16 << 10, 256 << 10]),
    (Allreduce, &[8, 16 << 10, 256 << 10]),
    (Scan, &[8, 16 << 10]),
    (Gather, &[8, 4 << 10]),
    (Scatter, &[8, 4 << 10]),
    (Allgather, &[8, 4 << 10]),
    (Alltoall, &[8, 4 << 10]),
    (ReduceScatter, &[8, 4 << 10]),
];

fn format_row(experiment: Experiment) -> String {
    let Experiment { collective, size, bytes, .. } = experiment;
    let costs @ Costs { time, .. } = experiment.measure_costs();
    let counts = [
        costs.critical_path,
        costs.polled,
        costs.misses_served,
        costs.misses_taken,
        costs.cache_crossings,
        costs.payload_crossings,
        costs.node_crossings,
        costs.copied,
        costs.segment,
    ];
    let counts = counts.map(|count| count.to_string()).join(" ");
    format!("{collective} {size} {bytes} {} {time:.0} {counts}", experiment.select_algorithm(None))
}

#[test]
fn costs_match_the_recorded_values() {
    let mut rows = Vec::new();
    for &(collective, lengths) in CALLS {
        for &bytes in lengths {
            rows.extend(RANK_COUNTS.map(|size| format_row(Experiment::new(collective, size, bytes))));
        }
    }
    let header = "collective ranks bytes algorithm time_ns critical_path polled_ranks misses_served \
                  misses_taken cache_crossings payload_crossings node_crossings copied_bytes segment_bytes";
    check_recorded_rows("costs.txt", header, &rows);
}
