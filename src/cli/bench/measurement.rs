//! Times one benchmark case, with the same steps as `benches/yardstick/mpi_bench.c`.

use std::hint::black_box;
use std::time::Instant;

use super::arguments::Arguments;
use super::data::{Element, ValueGenerator};
use super::ops::{Case, Op};
use super::spin_sync::SpinSync;
use super::workload::{Workload, with_workload};
use crate::{Algorithm, Communicator, Error, ErrorKind, ReduceOp, Result};

const CHAIN_MAX_BYTES: usize = 1024;
const MAX_SAMPLES: usize = 2000;
const BUDGET_NS: f64 = 6e7;
const CACHE_LINE_BYTES: usize = 64;
/// A comparison times each variant once per round.
const ROUND_COUNT: usize = 3;
/// More than the calls of one size during which a communicator tries algorithms.
const WARM_UP_CALL_COUNT: usize = 256;
const MAX_WARM_UP_NS: f64 = 1e9;

/// Rank 0's measurements for one case.
pub struct Timing {
    pub ns: f64,
    pub line_transfer_before: f64,
    pub line_transfer_after: f64,
    pub algorithm: Option<Algorithm>,
}

/// Rank 0's median times for one case, with and without forced algorithms.
pub struct Comparison {
    /// The selection in the round with the median time.
    pub selected: Option<Algorithm>,
    pub selected_ns: f64,
    pub forced_ns: Vec<(Algorithm, f64)>,
}

/// One rank's state for timing the cases. It is created before the fork.
pub struct Timer<'a> {
    pub arguments: &'a Arguments,
    pub values: ValueGenerator,
    pub spin_sync: SpinSync,
    /// The time origin of all ranks.
    pub epoch: Instant,
    pub oversubscribed: bool,
}

impl Timer<'_> {
    /// Times the selected algorithm and each forced one that applies, in interleaved rounds.
    pub fn compare_algorithms<T: Element>(
        &mut self,
        comm: &mut Communicator,
        op: Op,
        bytes: usize,
    ) -> Result<Comparison> {
        let is_served =
            |algorithm: &&Algorithm| op.collective().is_some_and(|collective| algorithm.serves(collective));
        let mut forced: Vec<_> =
            Algorithm::ALL.iter().filter(is_served).map(|&algorithm| (algorithm, Vec::new())).collect();
        let mut selected = Vec::new();
        for _ in 0..ROUND_COUNT {
            selected.push(self.measure::<T>(comm, op, bytes, true)?);
            for (algorithm, mut times) in std::mem::take(&mut forced) {
                comm.set_algorithm(Some(algorithm))?;
                let timing = self.measure::<T>(comm, op, bytes, false)?;
                comm.set_algorithm(None)?;
                // All ranks use rank 0's result, so that they time the same variants.
                let mut has_run = [u8::from(timing.algorithm == Some(algorithm))];
                comm.broadcast(&mut has_run, 0)?;
                if has_run == [1] {
                    times.push(timing.ns);
                    forced.push((algorithm, times));
                }
            }
        }
        selected.sort_by(|a, b| a.ns.total_cmp(&b.ns));
        let Timing { ns, algorithm, .. } = selected[ROUND_COUNT / 2];
        let forced_ns =
            forced.iter_mut().map(|(algorithm, times)| (*algorithm, compute_median(times))).collect();
        Ok(Comparison { selected: op.collective().and(algorithm), selected_ns: ns, forced_ns })
    }

    pub fn measure<T: Element>(
        &mut self,
        comm: &mut Communicator,
        op: Op,
        bytes: usize,
        warms_up: bool,
    ) -> Result<Timing> {
        let line_transfer_before = self.measure_line_transfer(comm)?;
        let case = Case { op, count: bytes / size_of::<T>(), rank: comm.rank(), size: comm.size() };
        let (ns, algorithm) = with_workload::<T, _>(comm, case, self.arguments, |workload| {
            if warms_up {
                self.warm_up_selection(workload)?;
            }
            self.time_calls(workload)
        })?;
        let ns = if op == Op::Pingpong { ns / 2.0 } else { ns };
        let line_transfer_after = self.measure_line_transfer(comm)?;
        Ok(Timing { ns, line_transfer_before, line_transfer_after, algorithm })
    }

    fn measure_line_transfer(&mut self, comm: &mut Communicator) -> Result<f64> {
        comm.barrier()?;
        let is_measuring = !self.oversubscribed && comm.size() >= 2 && comm.rank() < 2;
        if is_measuring { self.spin_sync.measure_line_transfer(comm.rank()) } else { Ok(0.0) }
    }

    /// Makes [`WARM_UP_CALL_COUNT`] untimed calls, unless they would exceed [`MAX_WARM_UP_NS`].
    fn warm_up_selection<T: Element>(&self, workload: &mut Workload<T>) -> Result<()> {
        // The first batch includes page faults.
        self.time_chain_batch(workload, 1)?;
        let estimate = MAX_WARM_UP_NS / self.time_chain_batch(workload, 4)?;
        if choose_iteration_count(workload.comm, estimate, 0, WARM_UP_CALL_COUNT)? == WARM_UP_CALL_COUNT {
            self.time_chain_batch(workload, WARM_UP_CALL_COUNT)?;
        }
        Ok(())
    }

    /// Returns the time per call in nanoseconds, and the selected algorithm.
    fn time_calls<T: Element>(&mut self, workload: &mut Workload<T>) -> Result<(f64, Option<Algorithm>)> {
        let mut iteration_ns = 0.0;
        for iteration in 0..3 {
            let start = self.read_clock_ns();
            self.verify_call(workload, iteration)?;
            iteration_ns = self.read_clock_ns() - start;
        }
        let algorithm = workload.comm.last_algorithm();
        let chained = self.oversubscribed || workload.case.count * size_of::<T>() <= CHAIN_MAX_BYTES;
        let ns = if chained { self.time_chain(workload) } else { self.time_span(workload, iteration_ns) }?;
        Ok((ns, algorithm))
    }

    fn read_clock_ns(&self) -> f64 {
        self.epoch.elapsed().as_nanos() as i64 as f64
    }

    fn fill_input<T: Element>(&self, workload: &mut Workload<T>, root: usize, iteration: usize) {
        let (values, case @ Case { rank, .. }) = (self.values, workload.case);
        for (i, element) in workload.input()[..case.input_len(root)].iter_mut().enumerate() {
            *element = T::from_integer(values.generate(rank, i, iteration));
            // One element at a time, as in C. A faster fill would change the cache state that the call sees.
            black_box(());
        }
    }

    fn check_output<T: Element>(
        &self,
        workload: &mut Workload<T>,
        root: usize,
        iteration: usize,
        stride: usize,
    ) -> Result<()> {
        let case @ Case { op, count, rank, .. } = workload.case;
        let output = workload.output(root);
        let generate_input = |from, i| self.values.generate(from, i, iteration);
        let expected = |i| T::from_integer(case.compute_expected(i, root, generate_input));
        let Some(i) = (0..output.len()).step_by(stride).find(|&i| output[i] != expected(i)) else {
            return Ok(());
        };
        let message =
            format!("wrong result: {op}, {} bytes, rank {rank}, element {i}", count * size_of::<T>());
        Err(Error::naming(ErrorKind::Corrupt, [rank], message))
    }

    /// Makes one untimed call and checks all of its output.
    #[inline(never)]
    fn verify_call<T: Element>(&self, workload: &mut Workload<T>, iteration: usize) -> Result<()> {
        let root = iteration % workload.case.size;
        self.fill_input(workload, root, iteration);
        workload.call(root)?;
        self.check_output(workload, root, iteration, 1)
    }

    #[inline(never)]
    fn time_chain_batch<T: Element>(&self, workload: &mut Workload<T>, calls: usize) -> Result<f64> {
        let (len, size) = (workload.case.input_len(workload.case.rank), workload.case.size);
        workload.comm.barrier()?;
        let start = self.read_clock_ns();
        let mut root = 0;
        for i in 0..calls {
            let (input, value) = (&mut workload.input()[..len], T::from_integer(i as u32));
            input.iter_mut().step_by(CACHE_LINE_BYTES / size_of::<T>()).for_each(|element| *element = value);
            workload.call(root)?;
            root = if root + 1 == size { 0 } else { root + 1 };
        }
        workload.comm.barrier()?;
        Ok((self.read_clock_ns() - start) / calls as f64)
    }

    fn time_chain<T: Element>(&self, workload: &mut Workload<T>) -> Result<f64> {
        let min_count = 2 * workload.case.size;
        let iteration_ns = self.time_chain_batch(workload, min_count)?;
        let calls = choose_iteration_count(workload.comm, BUDGET_NS / 5.0 / iteration_ns, min_count, 50_000)?;
        let mut batches = [0.0; 5];
        for batch in &mut batches {
            *batch = self.time_chain_batch(workload, calls)?;
        }
        self.verify_call(workload, calls)?;
        Ok(compute_median(&mut batches))
    }

    fn time_span<T: Element>(&mut self, workload: &mut Workload<T>, iteration_ns: f64) -> Result<f64> {
        let samples = choose_iteration_count(workload.comm, BUDGET_NS / iteration_ns, 11, MAX_SAMPLES)?;
        let (mut first, mut last) = ([0.0; MAX_SAMPLES], [0.0; MAX_SAMPLES]);
        let elements_per_line = CACHE_LINE_BYTES / size_of::<T>();
        let through_read = self.arguments.through_read;
        for i in 0..samples {
            let root = i % workload.case.size;
            self.fill_input(workload, root, i);
            self.spin_sync.barrier()?;
            first[i] = self.read_clock_ns();
            workload.call(root)?;
            if through_read {
                read_cache_lines(workload.output(root));
            }
            last[i] = self.read_clock_ns();
            self.check_output(workload, root, i, elements_per_line)?;
        }
        compute_median_span(workload.comm, &first[..samples], &last[..samples])
    }
}

/// Loads one element of each cache line of `result`.
fn read_cache_lines<T: Element>(result: &[T]) {
    let mut index = 0;
    while let Some(element) = result.get(index) {
        // SAFETY: a reference is valid to read.
        unsafe { std::ptr::read_volatile(element) };
        index += CACHE_LINE_BYTES / size_of::<T>();
    }
}

/// Rounds `estimate` down, and clamps it to `min..=max`. All ranks use rank 0's value.
fn choose_iteration_count(comm: &mut Communicator, estimate: f64, min: usize, max: usize) -> Result<usize> {
    let mut count = [(estimate as usize).clamp(min, max)];
    comm.broadcast(&mut count, 0)?;
    Ok(count[0])
}

/// The median time from the first rank's entry to the last one's exit.
fn compute_median_span(comm: &mut Communicator, entries: &[f64], exits: &[f64]) -> Result<f64> {
    let (mut first, mut last) = (entries.to_vec(), exits.to_vec());
    comm.allreduce(entries, &mut first[..], ReduceOp::Min)?;
    comm.allreduce(exits, &mut last[..], ReduceOp::Max)?;
    last.iter_mut().zip(first).for_each(|(last, first)| *last -= first);
    Ok(compute_median(&mut last))
}

fn compute_median(times: &mut [f64]) -> f64 {
    *times.select_nth_unstable_by(times.len() / 2, f64::total_cmp).1
}
