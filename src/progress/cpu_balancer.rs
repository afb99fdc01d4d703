//! Spreading oversubscribed ranks evenly over their CPUs.
//!
//! Ranks that keep yielding always look cache-hot to the kernel, which then leaves three on one CPU and one
//! on the other for a long time. Every call takes as many context switches as the most loaded CPU has ranks.
//! So a rank that waits very often migrates itself to a preferred CPU. It is not pinned there.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::sys::topology;

/// A rank migrates after this many waits off its preferred CPU within [`MIGRATION_WINDOW`].
const MIGRATION_WAIT_COUNT: u32 = 4;
/// Ranks whose waits are further apart are computing, and the kernel balances that better.
const MIGRATION_WINDOW: Duration = Duration::from_millis(4);
/// The minimum time between migrations.
const MIGRATION_COOLDOWN: Duration = Duration::from_millis(10);

pub struct CpuBalancer {
    rank: usize,
    rank_count: usize,
    /// The CPU that this rank last chose, or `usize::MAX`.
    preferred_cpu: AtomicUsize,
    /// The start of the window and the number of waits in it. `None` if migration is disabled.
    wait_window: Option<Mutex<(Instant, u32)>>,
}

impl CpuBalancer {
    /// For `rank` of a job of `rank_count`.
    pub fn new(rank: usize, rank_count: usize) -> Self {
        let is_allowed = std::env::var_os("SHMCOLL_NO_MIGRATION").is_none_or(|value| value.is_empty());
        let wait_window = is_allowed.then(|| Mutex::new((Instant::now(), 0)));
        Self { rank, rank_count, preferred_cpu: AtomicUsize::new(usize::MAX), wait_window }
    }

    /// Counts a wait on `cpu`. Returns the CPU that the rank is on afterwards.
    #[inline]
    pub fn note_wait(&self, cpu: usize) -> usize {
        if cpu == self.preferred_cpu.load(Relaxed) { cpu } else { self.try_migrate().unwrap_or(cpu) }
    }

    fn try_migrate(&self) -> Option<usize> {
        let ((window_start, wait_count), now) =
            (&mut *self.wait_window.as_ref()?.try_lock().ok()?, Instant::now());
        if now.checked_duration_since(*window_start)? > MIGRATION_WINDOW {
            (*window_start, *wait_count) = (now, 0);
        }
        *wait_count += 1;
        if *wait_count < MIGRATION_WAIT_COUNT {
            return None;
        }
        (*window_start, *wait_count) = (now + MIGRATION_COOLDOWN, 0);
        // Neighbours get different CPUs, so that one can switch while the other works.
        let preferred_cpu =
            topology::migrate_thread(|cpus| (cpus < self.rank_count).then(|| self.rank % cpus))?;
        self.preferred_cpu.store(preferred_cpu, Relaxed);
        Some(preferred_cpu)
    }
}
