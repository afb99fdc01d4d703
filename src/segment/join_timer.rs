//! Timeouts, interruption and stall notices while joining.

use std::cell::OnceCell;
use std::path::PathBuf;
use std::time::Duration;

use super::address::PathLock;
use super::errors::{death_error, join_error};
use super::join_options::JoinOptions;
use super::launcher::Launch;
use crate::error::RankList;
use crate::sys::stopwatch::{STALL_NOTICE_DELAY, Stopwatch, print_notice};
use crate::{Error, ErrorKind, Result};

/// The longest sleep between checks of the peers, the timeout and the interrupt callback.
pub const POLL_INTERVAL: Duration = Duration::from_millis(30);
/// The join timeout of a rank's subprocess. It is not zero, since subprocesses of all ranks may form a job.
const SUBPROCESS_TIMEOUT: Duration = Duration::from_secs(5);

pub struct JoinTimer<'a> {
    options: &'a JoinOptions,
    /// If set, the wait also fails if a missing rank has exited or this process is a rank's subprocess.
    pub launch: Option<Launch>,
    stopwatch: Stopwatch,
    /// The running time at the last call of `compute_next_sleep`.
    pub elapsed: Duration,
    /// Set once the stall notice is due. It holds the lock that keeps other ranks from printing it too.
    notice_lock: OnceCell<Option<PathLock>>,
}

impl<'a> JoinTimer<'a> {
    pub fn new(options: &'a JoinOptions) -> Self {
        let stopwatch = Stopwatch::start();
        Self { options, launch: None, stopwatch, elapsed: Duration::ZERO, notice_lock: OnceCell::new() }
    }

    /// `sleep` multiplied by `factor` and capped by the timeout, or `sleep` if there is an interrupt callback.
    pub fn scale_sleep(&mut self, sleep: Duration, factor: u32) -> Duration {
        let remaining = self.options.timeout.unwrap_or(Duration::MAX).saturating_sub(self.elapsed);
        let scaled = if self.options.keep_waiting.is_some() { sleep } else { remaining.min(sleep * factor) };
        self.stopwatch.expect_sleep(scaled.saturating_sub(sleep));
        scaled
    }

    /// The next sleep duration, or the error that ends the wait for the `missing` ranks.
    pub fn compute_next_sleep(&mut self, missing: impl Fn() -> Vec<usize>) -> Result<Duration> {
        if self.options.keep_waiting.as_ref().is_some_and(|keep_waiting| !keep_waiting()) {
            return Err(Error::new(ErrorKind::Interrupted, "joining was interrupted"));
        }
        if let Some(rank) = self.launch.as_ref().and_then(|launch| launch.find_first_exited(&missing)) {
            return Err(death_error(rank));
        }
        self.elapsed = self.stopwatch.read();
        self.stopwatch.expect_sleep(POLL_INTERVAL);
        let timeout = self.options.timeout.unwrap_or(Duration::MAX);
        if self.elapsed >= timeout.min(SUBPROCESS_TIMEOUT)
            && let Some(pid) = self.launch.as_ref().and_then(Launch::find_ancestor_rank)
        {
            return Err(join_error(format!(
                "this process inherited the launcher's variables from process {pid}, which is already a rank \
                 of that job, and {}: in a rank's subprocess, join by name instead of from the environment",
                format_missing(&missing())
            )));
        }
        if self.elapsed > timeout {
            let missing = missing();
            let message = format!("joining timed out after {timeout:?}: {}", format_missing(&missing));
            return Err(Error::naming(ErrorKind::Timeout, missing, message));
        }
        Ok(POLL_INTERVAL.min(timeout - self.elapsed))
    }

    /// Whether this rank has waited long enough for a stall notice.
    pub fn is_stalled(&self) -> bool {
        self.elapsed >= STALL_NOTICE_DELAY
    }

    /// Prints the stall notice for rank 0 when it is due, unless another rank holds the lock for doing so,
    /// which lies beside the job's socket.
    pub fn report_missing_server(&self, get_socket_path: impl FnOnce() -> Result<PathBuf>) {
        if self.is_stalled() {
            self.notice_lock.get_or_init(|| {
                let path = get_socket_path().ok().map(|path| path.with_added_extension("shmcoll-notice"));
                let lock = path.and_then(|path| PathLock::acquire(&path).ok());
                // Where no lock file can be created, a repeated notice is better than none.
                if !matches!(lock, Some(None)) {
                    print_stall_notice(&[0]);
                }
                lock.flatten()
            });
        }
    }

    /// Whether some rank printed the stall notice before this one had the segment.
    pub fn has_reported_missing_server(&self) -> bool {
        self.notice_lock.get().is_some()
    }
}

pub fn print_stall_notice(missing: &[usize]) {
    let seconds = STALL_NOTICE_DELAY.as_secs();
    print_notice(format_args!("joining has waited {seconds} s and continues: {}", format_missing(missing)));
}

fn format_missing(ranks: &[usize]) -> String {
    match ranks {
        [] => "the last rank's reply has not arrived".into(),
        [rank] => format!("rank {rank} has not arrived"),
        _ => format!("{} have not arrived", RankList(ranks)),
    }
}
