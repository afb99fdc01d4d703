//! Elapsed time that excludes suspensions, and the stall notice for long waits.

use std::fmt::Display;
use std::io;
use std::time::{Duration, Instant};

/// How long a wait lasts before one line on standard error names the ranks that it waits for.
pub const STALL_NOTICE_DELAY: Duration = Duration::from_secs(30);

/// How much longer than its expected sleep a gap between reads may be and still count in full.
const SCHEDULING_MARGIN: Duration = Duration::from_millis(50);

/// Measures the time for which this process has been running.
///
/// No clock stops for SIGSTOP or a cgroup freezer, so a suspension is recognized as a gap between two reads
/// that is much longer than both the expected sleep and the recent gaps. Steady slow polling counts in full.
#[derive(Clone, Copy)]
pub struct Stopwatch {
    last_read: Instant,
    running_time: Duration,
    expected_sleep: Duration,
    recent_gap: Duration,
}

impl Stopwatch {
    pub fn start() -> Self {
        let zero = Duration::ZERO;
        Self { last_read: Instant::now(), running_time: zero, expected_sleep: zero, recent_gap: zero }
    }

    /// Allows the gap before the next [`read`](Self::read) to be longer by `duration`.
    pub fn expect_sleep(&mut self, duration: Duration) {
        self.expected_sleep = self.expected_sleep.saturating_add(duration);
    }

    /// The running time since the start.
    pub fn read(&mut self) -> Duration {
        self.read_at(Instant::now())
    }

    fn read_at(&mut self, now: Instant) -> Duration {
        let gap = now - std::mem::replace(&mut self.last_read, now);
        let expected_gap = std::mem::take(&mut self.expected_sleep).saturating_add(SCHEDULING_MARGIN);
        self.running_time += gap.min(expected_gap.max(2 * self.recent_gap));
        self.recent_gap = gap.max(self.recent_gap / 2);
        self.running_time
    }
}

/// Writes the line "shmcoll: `message`" to standard error in one write, and ignores errors.
pub fn print_notice(message: impl Display) {
    // Bypasses the lock of `Stderr`, which a forked child may have inherited in its locked state.
    let _ = nix::unistd::write(io::stderr(), format!("shmcoll: {message}\n").as_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The running time after the given pairs of expected sleep and actual gap, all in milliseconds.
    fn measure_gaps(gaps: &[(u64, u64)]) -> u128 {
        let mut stopwatch = Stopwatch::start();
        for &(expected_sleep, gap) in gaps {
            stopwatch.expect_sleep(Duration::from_millis(expected_sleep));
            stopwatch.read_at(stopwatch.last_read + Duration::from_millis(gap));
        }
        stopwatch.running_time.as_millis()
    }

    #[test]
    fn a_single_long_gap_is_capped() {
        assert_eq!(measure_gaps(&[(30, 30), (30, 60_000), (30, 30)]), 30 + 80 + 30);
    }

    #[test]
    fn expected_sleeps_and_steady_polling_count_in_full() {
        assert_eq!(measure_gaps(&[(5000, 5000)]), 5000);
        assert_eq!(measure_gaps(&[(0, 1000); 4]), 50 + 3000);
    }
}
