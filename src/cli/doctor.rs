//! `shmcoll doctor`: tests each feature on a two-rank job, and reports the resource limits that apply to
//! jobs.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::time::Duration;

use indicatif::HumanBytes;

use super::placement::{Cores, pin_to_cpus};
use crate::buffer::CACHE_BYTES;
use crate::sys::cgroup::Cgroups;
use crate::sys::{memory, parse_table_entry, process, read_number, read_text, topology};
use crate::topology::Distance;
use crate::tuning::figures::{Figure, Measurement, Pair, measure_figures, select_pairs};
use crate::{Communicator, Error, ErrorKind, Options, Place, Result, Way};

const CHECK_TIMEOUT: Duration = Duration::from_secs(20);
const MEASUREMENT_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Report {
    findings: String,
    advice: String,
    /// Whether a required feature failed its check.
    has_failure: bool,
}

/// Returns the report and the exit status.
pub fn check_machine() -> (String, u8) {
    let mut report = Report::default();
    report.check_joining();
    Way::ALL.iter().for_each(|&way| report.check_way(way));
    report.check_cpus();
    report.check_figures();
    report.check_memory();
    let advice = if report.advice.is_empty() { "Nothing needs changing.\n" } else { &report.advice };
    (format!("{}\n{advice}", report.findings), report.has_failure.into())
}

/// Whether transfer method `way` is available. Returns an error if it fails or corrupts the data.
fn test_transfer_method(mut comm: Communicator, way: Way) -> Result<bool> {
    if way == Way::Kernel && !comm.has_kernel_copy() {
        return Ok(false);
    }
    let message: Vec<u32> = (1..=if way == Way::Inline { 4 } else { 1 << 18 }).collect();
    let (mut private, mut shared) = (vec![0; message.len()], comm.alloc(message.len())?);
    let buffer = if way == Way::Shared { &mut shared[..] } else { &mut private[..] };
    if comm.rank() == 0 {
        buffer.copy_from_slice(&message);
    }
    comm.set_way(Some(way))?;
    comm.broadcast(buffer, 0)?;
    if *buffer != message {
        return Err(Error::new(ErrorKind::Corrupt, "a broadcast delivered wrong bytes"));
    }
    comm.close().map(|()| true)
}

/// Measures the figures in a job of two ranks, on the elements of `cpus` that `pair` indexes.
fn measure_cpu_pair(cpus: &[usize], pair: Pair) -> Result<Measurement> {
    let pin = |rank: usize| pin_to_cpus(&[cpus[[pair.reader, pair.writer][rank]]]);
    let pairs = [Pair { reader: 0, writer: 1, ..pair }];
    let measure = |comm: Communicator| measure_figures(comm.get_segment(), &pairs, MEASUREMENT_TIMEOUT).0;
    Options::new().timeout(CHECK_TIMEOUT).spawn_with_setup(2, pin, measure)?.swap_remove(0).map(Measurement)
}

impl Report {
    fn add_finding(&mut self, feature: &str, finding: impl Display) {
        self.findings += &format!("{feature:<18}{finding}\n");
    }

    fn add_advice(&mut self, advice: impl Display) {
        self.advice += &format!("- {advice}\n");
    }

    /// Runs `check` on two ranks, and returns whether `feature` is unavailable rather than working or broken.
    fn run_check(&mut self, feature: &str, check: impl FnOnce(Communicator) -> Result<bool>) -> bool {
        let results = Options::new().timeout(CHECK_TIMEOUT).spawn(2, check);
        let outcome =
            results.and_then(|results| results.into_iter().try_fold(true, |all, ok| Ok(all & ok??)));
        match &outcome {
            Ok(works) => self.add_finding(feature, if *works { "works" } else { "not available" }),
            Err(error) => {
                self.add_finding(feature, format_args!("FAILS: {error}"));
                self.add_advice(format!("{feature} must work for jobs to run: see its error above."));
                self.has_failure = true;
            }
        }
        outcome == Ok(false)
    }

    fn check_joining(&mut self) {
        let name = format!("doctor-{:x}", process::generate_random_id());
        let options = Options::new().timeout(CHECK_TIMEOUT);
        self.run_check("Joining by name", |comm| options.join(&name, comm.rank(), 2).map(|_| true));
    }

    fn check_way(&mut self, way: Way) {
        if !self.run_check(&format!("Way: {way}"), |comm| test_transfer_method(comm, way)) {
            return;
        }
        let has_seccomp = process::read_status_field("Seccomp:").is_some_and(|mode| mode != "0");
        let cause = match read_number::<u32>("/proc/sys/kernel/yama/ptrace_scope") {
            Some(scope @ 1..) => {
                &format!("kernel.yama.ptrace_scope is {scope}; ranks need 0, or CAP_SYS_PTRACE")
            }
            _ if has_seccomp => "a seccomp filter is active; it must allow process_vm_readv",
            _ => "the kernel or a security module denies process_vm_readv",
        };
        self.add_advice(format!(
            "Large transfers of private buffers take two copies instead of one: {cause}. \
             Buffers from `alloc` take one copy in any case."
        ));
    }

    fn check_cpus(&mut self) {
        let (cpus, cores) = (topology::get_affinity(), Cores::allowed().count());
        self.add_finding("CPUs", format_args!("{} allowed, on {cores} cores", cpus.len()));
        let quotas = Cgroups::for_current_process().read_cpu_quotas();
        let quota = quotas.first().map(|quota| f64::from(quota.millicpus) / 1e3);
        self.add_finding("CPU quota", quota.map_or("none".to_owned(), |cpus| format!("{cpus} CPUs")));
        let limit = quota.map_or(cpus.len(), |quota| cpus.len().min(quota as usize));
        let threshold = format!("from {} ranks, which then yield instead of spinning", limit + 1);
        self.add_finding("Oversubscribed", threshold);
        if limit < cpus.len() {
            self.add_advice(
                "The CPU quota throttles all ranks when it is exhausted: raise it to one CPU per rank, \
                 or limit the job with a CPU set (Docker: --cpuset-cpus) instead.",
            );
        }
        let locations: Vec<_> = cpus.iter().map(|&cpu| Place::from_cpus(&[cpu])).collect();
        let count = |field: fn(&Place) -> u32| {
            locations.iter().map(field).filter(|&id| id != Place::UNKNOWN).collect::<BTreeSet<_>>().len()
        };
        let (cache_count, numa_count) = (count(|location| location.cache), count(|location| location.node));
        for (feature, count) in [("Last-level caches", cache_count), ("NUMA nodes", numa_count)] {
            self.add_finding(feature, if count == 0 { "unknown".to_owned() } else { count.to_string() });
        }
        if cache_count.max(numa_count) > 1 {
            self.add_advice("Pin the ranks, as `shmcoll run` does, so that trees follow the caches.");
        }
    }

    fn check_figures(&mut self) {
        let cpus = Cores::allowed().list_first_cpus();
        let places: Vec<_> = cpus.iter().map(|&cpu| Place::from_cpus(&[cpu])).collect();
        let measurements: Vec<_> =
            select_pairs(&places).into_iter().filter_map(|pair| measure_cpu_pair(&cpus, pair).ok()).collect();
        let format_figure = |figure: Figure, precision: usize, unit: &str| match measurements
            .iter()
            .find_map(|measurement| measurement.get_value(figure))
        {
            Some(value) => format!("{value:.precision$} {unit}"),
            None => format!("{:.precision$} {unit} (default)", figure.get_default()),
        };
        for (feature, distance) in
            [("Same cache", Distance::Near), ("Same node", Distance::Far), ("Other node", Distance::Remote)]
        {
            let latency = format_figure(Figure::LatencyNs(distance), 0, "ns");
            let bandwidth = format_figure(Figure::ReadGbs(distance), 1, "GB/s");
            self.add_finding(feature, format_args!("latency {latency}, read bandwidth {bandwidth}"));
        }
        self.add_finding("Local copy", format_figure(Figure::LocalGbs, 1, "GB/s"));
        let (bytes, suffix) =
            topology::read_cache_bytes().map_or((CACHE_BYTES, " (default)"), |bytes| (bytes, ""));
        self.add_finding("Cache size", format_args!("{}{suffix}", HumanBytes(bytes as u64)));
    }

    fn check_memory(&mut self) {
        let available_bytes = memory::read_available_bytes().unwrap_or(memory::read_total_bytes() as u64);
        let finding = match Cgroups::for_current_process().find_memory_shortage(available_bytes) {
            Some(remaining) => format!("{} left in the cgroup", HumanBytes(remaining)),
            None => format!("{} available", HumanBytes(available_bytes)),
        };
        self.add_finding("Memory", finding);
        let limits = [("-v", memory::read_available_address_space()), ("-f", memory::read_file_size_limit())];
        for (flag, limit) in limits {
            let Some(size) = limit.map(|bytes| HumanBytes(bytes as u64)) else { continue };
            self.add_advice(format!("`ulimit {flag}` keeps the shared heap under {size}: lift it for more."));
        }
        let read_huge_kib = || parse_table_entry(&read_text("/proc/self/smaps_rollup")?, "ShmemPmdMapped:");
        if self.run_check("Huge pages", |_comm| Ok(read_huge_kib() > Some(0))) {
            self.add_advice(
                "Large copies are slower without huge pages. They need Linux 6.1, unfragmented memory, and \
                 /sys/kernel/mm/transparent_hugepage/shmem_enabled set to anything but `deny`.",
            );
        }
    }
}
