//! Helpers for the criterion benchmarks.

use std::time::Instant;

use criterion::Bencher;
use shmcoll::{Communicator, Result};

/// Times `step` on `size` ranks, forked afresh for each sample; the slowest rank counts.
///
/// `step` gets what `set_up` made, and a root that rotates.
pub fn time_on_ranks<S>(
    bencher: &mut Bencher,
    size: usize,
    set_up: impl Fn(&Communicator) -> S,
    step: impl Fn(&mut Communicator, &mut S, usize) -> Result<()>,
) {
    bencher.iter_custom(|iterations| {
        let sample = |mut comm: Communicator| {
            let mut state = set_up(&comm);
            let mut measure_duration = |steps| -> Result<_> {
                comm.barrier()?;
                let start = Instant::now();
                (0..size).cycle().take(steps).try_for_each(|root| step(&mut comm, &mut state, root))?;
                Ok(start.elapsed())
            };
            let _warm_up = measure_duration(2 * size)?;
            measure_duration(iterations as usize)
        };
        let times = shmcoll::spawn(size, sample).expect("the ranks start");
        times.into_iter().map(|time| time.flatten().expect("every rank finishes")).max().unwrap_or_default()
    });
}
