//! Which ranks are running, and when the job ends.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal::{self, SIGCONT, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGTSTP, SIGWINCH};
use nix::sys::signal::{SigSet, kill};
use nix::unistd::Pid;

use super::output::Output;
use crate::sys::children;
use crate::sys::process_tree::{ProcessInfo, list_descendants};

/// After a failure, the time for the other ranks to report what they saw, before `SIGTERM`.
const SIGTERM_DELAY: Duration = Duration::from_millis(250);
/// The time between that `SIGTERM` and `SIGKILL`.
const SIGKILL_DELAY: Duration = Duration::from_secs(3);
/// How long a shutdown runs before the processes that remain are named.
const SHUTDOWN_REPORT_DELAY: Duration = Duration::from_secs(3);
const MAX_REPORTED_PROCESSES: usize = 8;
/// Interrupts closer than this are copies of one, such as from the terminal and from a parent process.
const MIN_INTERRUPT_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// If a rank has failed, the others get `SIGTERM` at the deadline.
    Running,
    /// The others have had `SIGTERM`, and are killed at the deadline.
    Terminating,
    /// The user asked for the end, so no timer kills anything. The deadline is that of the report.
    ShuttingDown,
    /// Whatever remains is to be killed now.
    Aborted,
}

pub struct Job {
    size: usize,
    /// The pid of each started rank, and `None` once it has exited.
    pids: Vec<Option<Pid>>,
    /// A byte for each rank that has ended, so that joining ranks do not wait for it.
    exit_log: File,
    phase: Phase,
    /// When [`Self::advance_phase`] is due.
    pub deadline: Option<Instant>,
    pub failure_status: Option<u8>,
    /// Whether the user has asked for the end of the job.
    pub is_end_requested: bool,
    user_signals: SigSet,
    first_interrupt_time: Option<Instant>,
}

impl Job {
    pub fn new(size: usize, exit_log: File) -> Self {
        Self {
            size,
            pids: Vec::new(),
            exit_log,
            phase: Phase::Running,
            deadline: None,
            failure_status: None,
            is_end_requested: false,
            user_signals: SigSet::empty(),
            first_interrupt_time: None,
        }
    }

    /// The next rank to start, unless all have started or the job is ending.
    pub fn get_next_rank(&self) -> Option<usize> {
        (self.phase == Phase::Running && self.pids.len() < self.size).then_some(self.pids.len())
    }

    pub fn record_start(&mut self, pid: Pid) {
        self.pids.push(Some(pid));
    }

    pub fn record_exit(&mut self, pid: Pid, status: ExitStatus, output: &Output) {
        let Some(rank) = self.find_rank(pid) else { return };
        self.pids[rank] = None;
        let _ = self.exit_log.write_all_at(&[1], rank as u64);
        if status.success() || self.failure_status.is_some() {
            return;
        }
        output.report(format_args!("rank {rank} (pid {pid}) {}", children::describe_exit_status(status)));
        let shell_status = *self.failure_status.insert(to_shell_status(status));
        // The shell's status also covers a wrapper script whose program the signal killed.
        match Signal::try_from(i32::from(shell_status) - 128) {
            Ok(signal) if self.user_signals.contains(signal) => self.begin_shutdown(signal),
            _ if self.phase == Phase::Running => self.deadline = Some(Instant::now() + SIGTERM_DELAY),
            _ => {}
        }
    }

    /// Notes a signal that the launcher or the supervisor received.
    pub fn record_signal(&mut self, signal: Signal) {
        if !matches!(signal, SIGTSTP | SIGCONT | SIGWINCH) {
            self.user_signals.add(signal);
        }
        if matches!(signal, SIGINT | SIGTERM | SIGQUIT) {
            self.begin_shutdown(signal);
        }
    }

    /// Counts a `SIGINT` that the launcher received. The second aborts the job.
    pub fn record_interrupt(&mut self, output: &Output) {
        let elapsed = self.first_interrupt_time.get_or_insert_with(Instant::now).elapsed();
        if elapsed >= MIN_INTERRUPT_INTERVAL && self.phase != Phase::Aborted {
            output.report("second SIGINT: killing the job");
            self.abort(128 + SIGINT as u8);
        }
    }

    pub fn abort(&mut self, status: u8) {
        self.phase = Phase::Aborted;
        self.failure_status = Some(status);
        self.is_end_requested = true;
    }

    fn begin_shutdown(&mut self, signal: Signal) {
        self.is_end_requested = true;
        if let Some(first_unstarted) = self.get_next_rank() {
            self.failure_status.get_or_insert(128 + signal as u8);
            let _ = self.exit_log.write_all_at(&vec![1; self.size - first_unstarted], first_unstarted as u64);
        }
        if self.phase == Phase::Running {
            self.phase = Phase::ShuttingDown;
            self.deadline = Some(Instant::now() + SHUTDOWN_REPORT_DELAY);
        }
    }

    pub fn is_finished(&self) -> bool {
        match self.phase {
            Phase::Running => self.pids.iter().all(Option::is_none),
            // A signal ends a wrapper script at once, while its program still runs a handler.
            Phase::Terminating | Phase::ShuttingDown => !children::has_children(),
            Phase::Aborted => true,
        }
    }

    /// Takes the action of the current phase if its deadline has passed.
    pub fn advance_phase(&mut self, output: &Output) {
        if self.deadline.take_if(|deadline| *deadline <= Instant::now()).is_none() {
            return;
        }
        match self.phase {
            Phase::Running => {
                self.send_signal(SIGTERM, |_| true);
                self.phase = Phase::Terminating;
                self.deadline = Some(Instant::now() + SIGKILL_DELAY);
            }
            Phase::Terminating => {
                self.send_signal(SIGKILL, |_| true);
                self.phase = Phase::Aborted;
            }
            Phase::ShuttingDown => self.report_remaining(output),
            Phase::Aborted => {}
        }
    }

    /// Signals the processes that `filter` accepts, parents first, so that no script runs its next command.
    pub fn send_signal(&self, signal: Signal, filter: impl Fn(&ProcessInfo) -> bool) {
        for process in self.list_processes().filter(filter) {
            let _ = kill(process.pid, signal);
        }
    }

    fn list_processes(&self) -> impl Iterator<Item = ProcessInfo> {
        let rank_pids: Vec<_> = self.pids.iter().flatten().copied().collect();
        list_descendants(Pid::this(), &rank_pids).into_iter()
    }

    fn find_rank(&self, pid: Pid) -> Option<usize> {
        self.pids.iter().position(|&running| running == Some(pid))
    }

    fn report_remaining(&self, output: &Output) {
        let describe = |ProcessInfo { pid, stat, .. }| match self.find_rank(pid) {
            Some(rank) => format!("rank {rank} (pid {pid})"),
            None => format!("{:?} (pid {pid})", stat.map(|stat| stat.comm).unwrap_or_default()),
        };
        let mut children = self.list_processes().filter(|process| process.parent == Pid::this());
        let mut names: Vec<_> = children.by_ref().take(MAX_REPORTED_PROCESSES).map(describe).collect();
        if let omitted_count @ 1.. = children.count() {
            names.push(format!("{omitted_count} more"));
        }
        if !names.is_empty() {
            let count = if self.first_interrupt_time.is_some() { "again" } else { "twice" };
            let names = names.join(", ");
            output.report(format_args!("waiting for {names}; send SIGINT (Ctrl-C) {count} to kill the job"));
        }
    }
}

/// The exit status as a shell reports it.
pub fn to_shell_status(status: ExitStatus) -> u8 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or_default()) as u8
}
