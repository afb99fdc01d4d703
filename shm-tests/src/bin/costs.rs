//! Prints the simulated costs of collectives on machines with many cores.

use std::io::Write;
use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::str::FromStr;

use clap::Parser;
use shm_tests::simulator::{Experiment, MAX_SIMULATED_RANKS, Model, Topology};
use shmcoll::Algorithm;
use shmcoll::Collective::{self, *};
use shmcoll::internals::layout::CACHE_LINE_BYTES;

const COLLECTIVES: [Collective; 11] = [
    Barrier,
    Broadcast,
    Reduce,
    Allreduce,
    Gather,
    Scatter,
    Allgather,
    Alltoall,
    ReduceScatter,
    Scan,
    Exscan,
];
const DEFAULT_OPS: &str = "barrier,bcast,reduce,allreduce,gather,scatter,allgather,alltoall,reduce_scatter";
const VECTOR_SIZES: &[usize] = &[8, 256, 4 << 10, 64 << 10, 1 << 20];
const BLOCK_SIZES: &[usize] = &[8, 256, 4 << 10];
/// The most bytes in the buffers of all ranks.
const MAX_JOB_BYTES: usize = 4 << 30;

/// Simulates collectives on private buffers of f32, with rank 0 as the root.
#[derive(Parser)]
struct Arguments {
    /// Machines, as NODESxCACHESxCORES: NUMA nodes, caches per node and cores per cache
    #[arg(long, value_delimiter = ',', default_value = "1x2x8,1x1x72,2x8x6,2x1x56,2x12x8")]
    machine: Vec<Machine>,
    /// Collectives
    #[arg(long, value_delimiter = ',', value_parser = parse_collective, default_value = DEFAULT_OPS)]
    ops: Vec<Collective>,
    /// Bytes in the vector, or in one rank's block [default: 8 B to 1 MiB, or to 4 KiB for a block]
    #[arg(long, value_delimiter = ',', value_parser = parse_size)]
    sizes: Vec<usize>,
    /// Force an algorithm for the collectives that it serves
    #[arg(long)]
    algorithm: Option<Algorithm>,
    /// Simulate this many of the choices that the library estimates to be fastest
    #[arg(long, default_value = "1", conflicts_with = "raw")]
    candidates: NonZeroUsize,
    /// Use the strict model
    #[arg(long)]
    strict: bool,
    /// Put consecutive ranks in different caches
    #[arg(long)]
    round_robin: bool,
    /// Hide the topology from the ranks, as if they were not pinned
    #[arg(long)]
    unpinned: bool,
    /// Print only `machine op bytes ns bytes_between_nodes`
    #[arg(long)]
    raw: bool,
}

#[derive(Clone, Copy)]
struct Machine([usize; 3]);

impl FromStr for Machine {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let counts: Option<Vec<_>> =
            text.split(['x', 'X']).map(|count| count.trim().parse().map(NonZeroUsize::get).ok()).collect();
        let counts: [usize; 3] = counts
            .and_then(|counts| counts.try_into().ok())
            .ok_or("expected three positive numbers, such as 2x8x6")?;
        match counts.into_iter().fold(1, usize::saturating_mul) {
            ..=MAX_SIMULATED_RANKS => Ok(Self(counts)),
            _ => Err(format!("at most {MAX_SIMULATED_RANKS} cores can be simulated")),
        }
    }
}

fn parse_collective(text: &str) -> Result<Collective, String> {
    let collective = if text.trim().eq_ignore_ascii_case("bcast") { Ok(Broadcast) } else { text.parse() };
    let collective = collective.ok().filter(|collective| COLLECTIVES.contains(collective));
    collective.ok_or_else(|| format!("choose from {DEFAULT_OPS},scan,exscan"))
}

fn parse_size(text: &str) -> Result<usize, String> {
    match parse_size::Config::new().with_binary().parse_size(text.trim()) {
        Ok(bytes) if bytes.is_multiple_of(4) => Ok(bytes as usize),
        Ok(_) => Err("not a multiple of 4, the size of an f32".into()),
        Err(error) => Err(error.to_string()),
    }
}

fn print_cell(
    arguments: &Arguments,
    Machine([nodes, caches, cores]): Machine,
    collective: Collective,
    bytes: usize,
) -> std::io::Result<()> {
    let hardware = match arguments.round_robin {
        true => Topology::RoundRobin { caches: nodes * caches, caches_per_node: caches },
        false => Topology::Blocks { per_cache: cores, caches_per_node: caches },
    };
    let experiment = Experiment {
        algorithm: arguments.algorithm,
        hardware,
        is_topology_known: !arguments.unpinned,
        model: if arguments.strict { Model::STRICT } else { Model::DEFAULT },
        ..Experiment::new(collective, nodes * caches * cores, bytes)
    };
    if experiment.lengths().into_iter().any(|len| len.saturating_mul(experiment.size) > MAX_JOB_BYTES) {
        let message = format!("{collective} of {bytes} bytes needs over {MAX_JOB_BYTES} bytes of buffers");
        return Err(std::io::Error::other(message));
    }
    let op = if collective == Broadcast { "bcast" } else { collective.name() };
    let (machine, candidates) = (format!("{nodes}x{caches}x{cores}"), experiment.list_candidates());
    // Fixed thresholds give no estimates, and so no order.
    let estimate_count = candidates.iter().filter(|candidate| candidate.0 > 0.0).count();
    for candidate_index in 0..arguments.candidates.get().min(estimate_count.max(1)) {
        let experiment = Experiment { candidate_index, ..experiment };
        let (costs, algorithm) =
            (experiment.measure_costs(), experiment.select_algorithm(arguments.algorithm));
        let (time, traffic, polled) = (costs.time, costs.node_crossings * CACHE_LINE_BYTES, costs.polled);
        if arguments.raw {
            return writeln!(std::io::stdout(), "{machine} {op} {bytes} {time:.0} {traffic}");
        }
        let choice =
            match candidates.get(candidate_index).filter(|(_, name)| name.starts_with(algorithm.name())) {
                Some((estimate, name)) => format!("{estimate:10.0}  {name}"),
                None => format!("{:10}  {algorithm}", ""),
            };
        writeln!(std::io::stdout(), "{machine:9}{op:15}{bytes:9}{time:13.0}{traffic:15}{polled:8}{choice}")?;
    }
    Ok(())
}

fn print_costs(arguments: &Arguments) -> std::io::Result<()> {
    if !arguments.raw {
        writeln!(
            std::io::stdout(),
            "machine  op                 bytes simulated ns  between nodes  polled  estimate  algorithm"
        )?;
    }
    for &machine in &arguments.machine {
        for &collective in &arguments.ops {
            let sizes = match collective {
                Barrier => &[0],
                _ if !arguments.sizes.is_empty() => &arguments.sizes[..],
                Broadcast | Reduce | Allreduce | Scan | Exscan => VECTOR_SIZES,
                _ => BLOCK_SIZES,
            };
            sizes.iter().try_for_each(|&bytes| print_cell(arguments, machine, collective, bytes))?;
        }
    }
    Ok(())
}

fn main() -> ExitCode {
    match print_costs(&Arguments::parse()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            eprintln!("costs: {error}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
