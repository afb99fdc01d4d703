//! Times messages that pile up: many senders to one rank, many unmatched sends, and calls after a burst of requests.
//! Each time should grow in proportion to its count, and the last not at all.

use std::time::{Duration, Instant};

use shmcoll::{Communicator, Result, op};

const ROUND_COUNT: usize = 21;

fn find_median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

/// Rank 0's time to receive 8 bytes from every other rank, starting from a barrier.
fn time_incast(comm: &mut Communicator, _: usize) -> Result<Duration> {
    let mut times = Vec::new();
    for _ in 0..ROUND_COUNT {
        comm.barrier()?;
        let start = Instant::now();
        match comm.rank() {
            0 => (1..comm.size()).try_for_each(|_| comm.receive(&mut [0u64], None, 0).map(drop))?,
            _ => comm.send(&[1u64], 0, 0)?,
        }
        times.push(start.elapsed());
    }
    Ok(find_median(times))
}

/// Rank 0's time to receive `count` messages of 8 bytes in the reverse order of their tags.
fn time_reversed_tags(comm: &mut Communicator, count: usize) -> Result<Duration> {
    comm.barrier()?;
    let (start, tags) = (Instant::now(), 0..count as u32);
    if comm.rank() == 0 {
        tags.rev().try_for_each(|tag| comm.receive(&mut [0u64], 1, tag).map(drop))?;
    } else {
        let requests = tags.map(|tag| comm.start(op::send(vec![1u64], 0, tag)));
        shmcoll::wait_all(&mut requests.collect::<Result<Vec<_>, _>>()?)?;
    }
    Ok(start.elapsed())
}

/// The time of one `send_receive`, after `count` requests were in flight at once and while one still is.
fn time_after_burst(comm: &mut Communicator, count: usize) -> Result<Duration> {
    const CALL_COUNT: u32 = 200;
    let peer = 1 - comm.rank();
    let requests = (0..=count).map(|_| comm.start(op::receive(vec![0u64], peer, 1)));
    let mut requests = requests.collect::<Result<Vec<_>, _>>()?;
    requests.truncate(1);
    let mut times = Vec::new();
    for _ in 0..ROUND_COUNT {
        let start = Instant::now();
        (0..CALL_COUNT).try_for_each(|_| comm.send_receive(&[1u64], peer, &mut [0u64], peer, 0).map(drop))?;
        times.push(start.elapsed() / CALL_COUNT);
    }
    comm.barrier().map(|()| find_median(times))
}

fn report(
    title: &str,
    rank_count: usize,
    count: usize,
    measure: fn(&mut Communicator, usize) -> Result<Duration>,
) -> Result<()> {
    let time = shmcoll::spawn(rank_count, |mut comm| measure(&mut comm, count))?.swap_remove(0)??;
    println!("{title:<36}{count:>8}{time:>12.2?}");
    Ok(())
}

fn main() -> Result<()> {
    for rank_count in [64, 128, 256, 512] {
        report("ranks that send to one", rank_count, rank_count, time_incast)?;
    }
    for count in [60_000, 70_000, 140_000, 280_000] {
        report("sends received in reverse order", 2, count, time_reversed_tags)?;
    }
    [0, 100_000]
        .into_iter()
        .try_for_each(|count| report("send_receive after requests", 2, count, time_after_burst))
}
