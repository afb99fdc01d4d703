//! Prints the latencies of joining, the first call, waking and failure detection, and CPU use while asleep.

use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, raise};
use nix::time::ClockId;
use shmcoll::{Communicator, ErrorKind, InPlace, ReduceOp, Result};

const SAMPLES: usize = 21;
/// Long enough for a waiter to be asleep.
const LATE: Duration = Duration::from_millis(80);

/// The longest time that any rank reports. A rank that dies reports none.
fn run_and_get_maximum(size: usize, work: impl FnOnce(Communicator) -> Result<Duration>) -> Duration {
    let times = shmcoll::spawn(size, work).expect("the ranks start").into_iter();
    let survivors =
        times.filter(|time| !time.as_ref().is_err_and(|error| error.kind() == ErrorKind::PeerDied));
    survivors.map(|time| time.flatten().expect("the rank finishes")).max().expect("a rank survives")
}

fn measure_duration<T>(action: impl FnOnce() -> Result<T>) -> Result<Duration> {
    let start = Instant::now();
    action().map(|_kept| start.elapsed())
}

fn report(label: &str, sample: impl FnMut(usize) -> Duration) {
    let mut times: Vec<_> = (0..SAMPLES).map(sample).collect();
    times.sort();
    println!("{label:<44}{:>12.2?}{:>12.2?}", times[SAMPLES / 2], times[SAMPLES - 1]);
}

fn measure_join(size: usize) -> Duration {
    let name = format!("latencies-{}", std::process::id());
    run_and_get_maximum(size, |mut comm| {
        comm.barrier()?;
        let start = Instant::now();
        let mut joined = Communicator::join(&name, comm.rank(), size)?;
        let time = start.elapsed();
        joined.barrier().map(|()| time)
    })
}

/// An allreduce after `earlier` others. A message synchronizes the ranks, so that no collective precedes the first.
fn measure_call_after(earlier: usize, bytes: usize) -> Duration {
    run_and_get_maximum(2, |mut comm| {
        let (mut data, peer) = (vec![1u32; bytes / 4], 1 - comm.rank());
        (0..earlier).try_for_each(|_| comm.allreduce(InPlace, &mut data, ReduceOp::Max))?;
        (0..100).try_for_each(|tag| comm.send_receive(&[0u8], peer, &mut [0u8], peer, tag).map(drop))?;
        measure_duration(|| comm.allreduce(InPlace, &mut data, ReduceOp::Max))
    })
}

fn measure_wake_up() -> Duration {
    let epoch = Instant::now();
    run_and_get_maximum(2, |mut comm| {
        if comm.rank() == 0 {
            sleep(LATE);
        }
        let mut sent = [epoch.elapsed().as_nanos() as u64];
        comm.broadcast(&mut sent, 0)?;
        Ok((epoch.elapsed() - Duration::from_nanos(sent[0])) * comm.rank() as u32)
    })
}

/// The time from killing one rank until all others have an error. `sample` varies the time of the kill.
fn measure_failure_detection(size: usize, sample: usize) -> Duration {
    let epoch = Instant::now();
    run_and_get_maximum(size, |mut comm| {
        comm.barrier()?;
        let mut due = [(epoch.elapsed() + LATE).as_micros() as u64 + 1000 * (size + sample) as u64];
        comm.broadcast(&mut due, 0)?;
        let due = epoch + Duration::from_micros(due[0]);
        if comm.rank() == sample % size {
            sleep(due.saturating_duration_since(Instant::now()));
            raise(Signal::SIGKILL).expect("a rank can kill itself");
        }
        assert_eq!(comm.barrier().expect_err("a rank has died").ranks(), [sample % size]);
        let time = due.elapsed();
        // Exits would compete for CPUs with the ranks that have not yet detected the failure.
        sleep(4 * LATE);
        Ok(time)
    })
}

/// The largest share of a CPU that a rank uses while the root is late.
fn measure_sleep_cpu_share(size: usize) -> f64 {
    const WAIT: Duration = Duration::from_secs(3);
    let cpu_time = || Duration::from(ClockId::CLOCK_PROCESS_CPUTIME_ID.now().expect("the clock exists"));
    let used = run_and_get_maximum(size, |mut comm| {
        let before = cpu_time();
        if comm.rank() == 0 {
            sleep(WAIT);
        }
        comm.broadcast(&mut [0u8], 0).map(|()| cpu_time() - before)
    });
    used.div_duration_f64(WAIT)
}

fn main() {
    println!("{:<44}{:>12}{:>12}", format!("{SAMPLES} jobs each"), "median", "worst");
    for size in [2, 8] {
        report(&format!("join by name, {size} ranks"), |_| measure_join(size));
    }
    for bytes in [8, 1 << 20] {
        report(&format!("first allreduce, {bytes} bytes, 2 ranks"), |_| measure_call_after(0, bytes));
        report(&format!("100th allreduce, {bytes} bytes, 2 ranks"), |_| measure_call_after(99, bytes));
    }
    report("wake a sleeping rank", |_| measure_wake_up());
    for size in [2, 8, 128] {
        report(&format!("all notice a death, {size} ranks"), |sample| {
            measure_failure_detection(size, sample)
        });
    }
    for size in [2, 8, 128] {
        println!(
            "{:<44}{:>22.2} %",
            format!("CPU use of a waiting rank, {size} ranks"),
            100.0 * measure_sleep_cpu_share(size)
        );
    }
}
