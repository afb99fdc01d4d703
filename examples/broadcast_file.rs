//! Broadcasts a file to several processes, and prints each one's checksum and the time per broadcast.
//!
//! ```sh
//! cargo run --release --example broadcast_file -- [FILE] [-n N]
//! ```

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use indicatif::HumanBytes;
use shmcoll::{Communicator, ErrorKind};

const SAMPLE_COUNT: usize = 11;
/// A sample repeats a small broadcast up to this many times, so that its barriers cost little.
const MAX_BATCH_SIZE: usize = 200;
const BYTES_PER_SAMPLE: usize = 8 << 20;
/// Below this size, the time is mostly latency and bytes per second would mislead.
const MIN_BANDWIDTH_BYTES: u64 = 256 << 10;

/// Broadcasts a file to several processes.
#[derive(Parser)]
struct Arguments {
    /// The file that rank 0 reads [default: this program]
    file: Option<PathBuf>,
    /// How many processes to start
    #[arg(short = 'n', long, default_value_t = 4)]
    ranks: usize,
}

#[derive(serde::Serialize, serde::Deserialize)]
struct RankReport {
    pid: u32,
    bytes: u64,
    checksum: u32,
    time: Duration,
}

fn broadcast_file(mut comm: Communicator, file: &Path) -> shmcoll::Result<RankReport> {
    let read_error =
        |cause| shmcoll::Error::new(ErrorKind::System, format!("cannot read {}: {cause}", file.display()));
    let mut contents = if comm.rank() == 0 { std::fs::read(file).map_err(read_error)? } else { Vec::new() };

    comm.broadcast_vec(&mut contents, 0)?;
    let checksum = crc32fast::hash(&contents);
    let time = measure_broadcast(&mut comm, &mut contents)?;

    Ok(RankReport { pid: std::process::id(), bytes: contents.len() as u64, checksum, time })
}

/// The median time per broadcast of `contents` from rank 0.
fn measure_broadcast(comm: &mut Communicator, contents: &mut [u8]) -> shmcoll::Result<Duration> {
    let batch_size = (BYTES_PER_SAMPLE / contents.len().max(1)).clamp(1, MAX_BATCH_SIZE);
    let mut measure_batch = || -> shmcoll::Result<Duration> {
        comm.barrier()?;
        let start = Instant::now();
        for _ in 0..batch_size {
            comm.broadcast(contents, 0)?;
        }
        comm.barrier()?;
        Ok(start.elapsed() / batch_size as u32)
    };
    // The warm-up absorbs the page faults.
    measure_batch()?;
    let mut samples = (0..SAMPLE_COUNT).map(|_| measure_batch()).collect::<Result<Vec<_>, _>>()?;
    samples.sort();
    Ok(samples[SAMPLE_COUNT / 2])
}

fn format_speed(bytes: u64, time: Duration) -> String {
    let latency = format!("{time:.1?} per broadcast (median)");
    if bytes < MIN_BANDWIDTH_BYTES {
        return latency;
    }
    format!("{latency}, {}/s", HumanBytes((bytes as f64 / time.as_secs_f64()) as u64))
}

fn run(arguments: Arguments) -> Result<(), Box<dyn Error>> {
    let file = arguments.file.map_or_else(std::env::current_exe, Ok)?;
    let outcomes = shmcoll::spawn(arguments.ranks, |comm| broadcast_file(comm, &file))?;
    let reports = outcomes.into_iter().map(|outcome| outcome?).collect::<Result<Vec<_>, _>>()?;

    for (rank, RankReport { pid, bytes, checksum, .. }) in reports.iter().enumerate() {
        println!("rank {rank} (pid {pid}): {bytes} bytes, CRC-32 {checksum:08x}");
    }
    let RankReport { bytes, checksum, time, .. } = reports[0];
    if reports.iter().any(|report| report.checksum != checksum) {
        return Err("the checksums differ".into());
    }
    let speed = format_speed(bytes, time);
    println!("{}: {} on {} ranks, {speed}", file.display(), HumanBytes(bytes), reports.len());
    Ok(())
}

fn main() -> ExitCode {
    let Err(error) = run(Arguments::parse()) else { return ExitCode::SUCCESS };
    eprintln!("broadcast_file: {error}");
    ExitCode::FAILURE
}

#[test]
fn only_a_large_file_reports_bandwidth() {
    assert_eq!(format_speed(3500, Duration::from_micros(2)), "2.0µs per broadcast (median)");
    assert_eq!(
        format_speed(1 << 30, Duration::from_millis(500)),
        "500.0ms per broadcast (median), 2.00 GiB/s"
    );
}
