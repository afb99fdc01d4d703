//! `shmcoll bench`. It calls the collectives only through the public API.

mod arguments;
mod data;
mod measurement;
mod ops;
mod spin_sync;
mod table;
mod workload;

use std::time::Instant;

use half::{bf16, f16};

use super::placement::{Cores, pin_to_cpus};
use crate::{Communicator, Error, ErrorKind, Options, Result};
pub use arguments::Arguments;
use arguments::Type;
use data::{Element, ValueGenerator};
use measurement::Timer;
use ops::{Op, get_value_name};
use spin_sync::SpinSync;
use table::Table;

pub fn main(arguments: &Arguments) -> Result<()> {
    match arguments.element {
        Type::F32 => run_job::<f32>(arguments),
        Type::F64 => run_job::<f64>(arguments),
        Type::F16 => run_job::<f16>(arguments),
        Type::Bf16 => run_job::<bf16>(arguments),
        Type::I32 => run_job::<i32>(arguments),
        Type::I64 => run_job::<i64>(arguments),
        Type::U8 => run_job::<u8>(arguments),
    }
}

fn run_job<T: Element>(arguments: &Arguments) -> Result<()> {
    let Arguments { ranks, misalign, closure, .. } = *arguments;
    let element = get_value_name(&arguments.element);
    if let Some(bytes) = arguments.sizes.iter().chain([&misalign]).find(|&len| len % size_of::<T>() != 0) {
        return Err(Error::invalid(format!("{bytes} bytes is not a whole number of {element} elements")));
    }
    if ranks < 2 && arguments.ops.contains(&Op::Pingpong) {
        return Err(Error::invalid("pingpong needs at least 2 ranks"));
    }
    // The built-in sum rounds once, but a closure rounds at every step.
    let values = ValueGenerator::new::<T>(if closure { ranks } else { 1 }).ok_or_else(|| {
        Error::invalid(format!("{element} is too narrow to check a closure's sum over {ranks} ranks"))
    })?;
    let cpus = Cores::allowed().assign_one_core_each(ranks);
    let spin_sync = SpinSync::new(ranks)?;
    let timer = Timer { arguments, values, spin_sync, epoch: Instant::now(), oversubscribed: cpus.is_none() };
    // Pin each rank before it joins, so that the library detects its location.
    let pin = |rank: usize| cpus.as_ref().map_or(Ok(()), |cpus| pin_to_cpus(&cpus[rank]));
    let outcomes = Options::new().spawn_with_setup(ranks, pin, |comm| run_rank::<T>(comm, timer))?;
    // Prefer the root cause to the `PeerDied` errors that it caused on other ranks.
    let errors = outcomes.into_iter().filter_map(|outcome| outcome.flatten().err());
    errors.min_by_key(|error| error.kind() == ErrorKind::PeerDied).map_or(Ok(()), Err)
}

fn run_rank<T: Element>(mut comm: Communicator, mut timer: Timer) -> Result<()> {
    let arguments @ Arguments { ops, sizes, algorithm, way, .. } = timer.arguments;
    timer.spin_sync.register_pid(comm.rank());
    comm.set_algorithm(*algorithm)?;
    comm.set_way(*way)?;
    let sizes = |op| if op == Op::Barrier { &[0] } else { &sizes[..] };
    let cases: Vec<_> = ops.iter().flat_map(|&op| sizes(op).iter().map(move |&bytes| (op, bytes))).collect();
    let start_table = || Table::start(arguments, timer.oversubscribed, cases.len());
    let table = (comm.rank() == 0).then(start_table).transpose()?;
    for (op, bytes) in cases {
        table.iter().for_each(|table| table.show_progress(op, bytes));
        if arguments.all_algorithms {
            let comparison = timer.compare_algorithms::<T>(&mut comm, op, bytes)?;
            table.iter().try_for_each(|table| table.print_comparison(op, bytes, &comparison))?;
        } else {
            let timing = timer.measure::<T>(&mut comm, op, bytes, false)?;
            table.iter().try_for_each(|table| table.print_row(op, bytes, &timing))?;
        }
    }
    // `SpinSync` treats a rank that has exited as failed, so all ranks exit together.
    comm.barrier()
}
