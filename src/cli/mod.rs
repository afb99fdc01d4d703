//! The `shmcoll` command as a library function, so that any executable can embed it.

mod bench;
mod doctor;
mod inspect;
mod placement;
mod run;

use std::ffi::OsString;
use std::io::{self, Write};

use clap::Parser;

use crate::sys::standard_streams;
use crate::sys::stopwatch::print_notice;
use crate::{Error, Result};

/// Collective operations between the processes of one machine, through shared memory.
#[derive(Parser)]
#[command(name = "shmcoll", bin_name = "shmcoll", version)]
enum Command {
    /// Start a program as the ranks of one job.
    Run(run::Arguments),
    /// Benchmark the collectives and verify their results.
    Bench(bench::Arguments),
    /// Show what each rank of a live job is waiting for, or list this user's jobs.
    Inspect(inspect::Arguments),
    /// Check which features work on this machine, and suggest configuration changes.
    Doctor,
}

/// Runs the command and returns its exit status. The first of `arguments` is the program's name.
///
/// `run`, `bench` and `doctor` fork, so they fail in a multithreaded process.
pub fn main(arguments: impl IntoIterator<Item = impl Into<OsString>>) -> u8 {
    let _placeholders = standard_streams::fill_closed_streams();
    let mut arguments: Vec<OsString> = arguments.into_iter().map(Into::into).collect();
    if let [_, subcommand, options @ ..] = &mut arguments[..]
        && subcommand == "run"
    {
        run::normalize_options(options);
    }
    let outcome = match Command::try_parse_from(arguments) {
        Ok(Command::Run(arguments)) => run::main(&arguments),
        Ok(Command::Bench(arguments)) => bench::main(&arguments).map(|()| 0),
        Ok(Command::Inspect(arguments)) => inspect::main(&arguments).and_then(print_output).map(|()| 0),
        Ok(Command::Doctor) => {
            let (report, status) = doctor::check_machine();
            print_output(report).map(|()| status)
        }
        Err(usage) => {
            let _ = usage.print();
            Ok(usage.exit_code() as u8)
        }
    };
    outcome.inspect_err(|error| print_notice(error)).unwrap_or(1)
}

/// Prints `text` on standard output. A broken pipe is not an error.
fn print_output(text: String) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => Err(Error::system("print", cause)),
        _ => Ok(()),
    }
}
