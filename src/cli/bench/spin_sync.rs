//! A spin barrier and a timer for cache-line transfers, both independent of the library under test.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Instant;

use crate::sys::children::SharedWords;
use crate::sys::process::read_stat;
use crate::{Error, ErrorKind, Result};

// Indices into the shared words, 256 bytes apart.
const BARRIER_INDEX: usize = 0;
const PING_PONG_INDEX: usize = 32;
const FIRST_PID_INDEX: usize = 64;

/// Mapped before the ranks fork. `words` is shared, and the counters are private to each rank.
pub struct SpinSync {
    words: SharedWords,
    size: usize,
    expected_arrivals: u64,
    sequence: u64,
}

impl SpinSync {
    pub fn new(size: usize) -> Result<Self> {
        Ok(Self { words: SharedWords::new(FIRST_PID_INDEX + size)?, size, expected_arrivals: 0, sequence: 0 })
    }

    /// Publishes this process's pid, so that other ranks can detect its exit.
    pub fn register_pid(&self, rank: usize) {
        self.words[FIRST_PID_INDEX + rank].store(std::process::id().into(), Relaxed);
    }

    /// A spin barrier, which releases all ranks at nearly the same time.
    pub fn barrier(&mut self) -> Result<()> {
        self.expected_arrivals += self.size as u64;
        let (arrivals, expected_arrivals) = (&self.words[BARRIER_INDEX], self.expected_arrivals);
        arrivals.fetch_add(1, SeqCst);
        self.spin_until(|| arrivals.load(SeqCst) >= expected_arrivals)
    }

    /// Measures a cache-line transfer between ranks 0 and 1, in nanoseconds. Both ranks must call it.
    pub fn measure_line_transfer(&mut self, rank: usize) -> Result<f64> {
        const EXCHANGE_COUNT: u32 = 500;
        let counter = &self.words[PING_PONG_INDEX];
        let mut best = f64::INFINITY;
        for _batch in 0..5 {
            let start = Instant::now();
            for _ in 0..EXCHANGE_COUNT {
                let expected = self.sequence + rank as u64;
                self.spin_until(|| counter.load(Acquire) == expected)?;
                counter.store(expected + 1, Release);
                self.sequence += 2;
            }
            best = best.min(start.elapsed().as_nanos() as f64 / f64::from(2 * EXCHANGE_COUNT));
        }
        Ok(best)
    }

    /// Spins without a pause instruction, which would add to the measured times.
    #[inline]
    fn spin_until(&self, ready: impl Fn() -> bool) -> Result<()> {
        while !(0..1 << 28).any(|_| ready()) {
            self.check_liveness()?;
        }
        Ok(())
    }

    #[cold]
    fn check_liveness(&self) -> Result<()> {
        let has_exited = |pid: &AtomicU64| read_stat(pid.load(Relaxed)).is_none_or(|stat| stat.state == 'Z');
        let Some(rank) = self.words[FIRST_PID_INDEX..].iter().position(has_exited) else { return Ok(()) };
        Err(Error::naming(ErrorKind::PeerDied, [rank], format!("rank {rank} exited during the benchmark")))
    }
}
