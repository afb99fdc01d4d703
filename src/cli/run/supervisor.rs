//! The supervisor's control thread. It never blocks on a write, so it can always end the job.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use nix::sys::prctl;
use nix::sys::signal::SigSet;
use nix::sys::signal::Signal::{self, *};
use nix::unistd::Pid;

use super::arguments::Arguments;
use super::events::{SignalQueue, to_watch_error, wait_for_io};
use super::forwarding::Forwarder;
use super::job::Job;
use super::output::{Output, to_relay_error};
use super::spawner::Spawner;
use crate::sys::stopwatch::print_notice;
use crate::sys::{children, process_tree};
use crate::{Error, Result};

/// Once the user has asked for the end, how long a reader may accept no output before the rest is dropped.
const STALLED_OUTPUT_TIMEOUT: Duration = Duration::from_secs(2);

/// Runs the job and returns its status. `launcher_pipe` has a byte for each signal of the launcher.
pub fn run_job(arguments: &Arguments, signals: &SignalQueue, launcher_pipe: File) -> Result<u8> {
    // The launcher is still the parent, since its death would have killed this process.
    let launcher_pid = Pid::parent();
    // Under the launcher's name, `pkill shmcoll` would signal both, which looks like a group signal.
    process_tree::rename_self(c"rank-keeper");
    children::become_subreaper()?;
    // A stopped supervisor must continue to see that the launcher has died.
    prctl::set_pdeathsig(SIGCONT).map_err(to_watch_error)?;
    // A failed write must return its error.
    (SIGPIPE | SIGXFSZ).thread_block().map_err(to_watch_error)?;

    let (spawner, job) = Spawner::new(arguments, launcher_pid).map_err(to_watch_error)?;
    let output = Output::new(arguments, spawner.size, spawner.descriptor_limit.count_available())?;
    let (launcher_pipe, forwarder) = (Some(launcher_pipe), Forwarder::default());
    Supervisor { signals, launcher_pid, launcher_pipe, forwarder, job, output, is_suspended: false }
        .run(&spawner)
}

/// Kills the ranks after [`run_job`] has failed with `error`, and returns the job's status.
pub fn abort_job(error: Error) -> u8 {
    children::kill_descendants();
    // The write may block, so signals must act again.
    let _ = prctl::set_pdeathsig(SIGKILL).and_then(|()| SigSet::empty().thread_set_mask());
    print_notice(error);
    1
}

struct Supervisor<'a> {
    signals: &'a SignalQueue,
    launcher_pid: Pid,
    /// `None` once the launcher has died.
    launcher_pipe: Option<File>,
    forwarder: Forwarder,
    job: Job,
    output: Output,
    is_suspended: bool,
}

impl Supervisor<'_> {
    fn run(mut self, spawner: &Spawner) -> Result<u8> {
        while let Some(rank) = self.job.get_next_rank() {
            if self.is_suspended {
                self.wait_for_event(None, None);
            } else {
                spawner.spawn_rank(rank, &mut self.job, &mut self.output)?;
            }
            self.handle_events()?;
        }
        let relays_done = self.output.start_relays().map_err(to_relay_error)?;
        while !self.job.is_finished() {
            self.wait_for_event(None, self.job.deadline);
            self.handle_events()?;
            self.job.advance_phase(&self.output);
        }
        children::kill_descendants();
        let is_output_complete = self.drain_output(relays_done.as_fd())?;
        Ok(self.job.failure_status.unwrap_or(u8::from(!is_output_complete)))
    }

    /// Waits for a signal, `descriptor` or `deadline`, and returns whether `descriptor` is ready.
    fn wait_for_event(&self, descriptor: Option<BorrowedFd>, deadline: Option<Instant>) -> bool {
        let launcher_pipe = self.launcher_pipe.as_ref().map(AsFd::as_fd);
        let readers = [descriptor, Some(self.signals.descriptor.as_fd()), launcher_pipe];
        let deadline = deadline.into_iter().chain(self.forwarder.get_deadline()).min();
        wait_for_io(readers.into_iter().flatten(), None, deadline)[0] && descriptor.is_some()
    }

    fn handle_events(&mut self) -> Result<()> {
        // Exits are recorded last, so that the signal that caused one is known by then.
        let mut exits = Vec::new();
        while let Some(received) = self.signals.read().map_err(to_watch_error)? {
            if received.signal == SIGCHLD {
                // Signals merge, and the one that is kept names the child that ended first.
                exits.extend(
                    [received.sender, children::ANY_CHILD].into_iter().flat_map(children::reap_exited),
                );
            } else {
                self.forwarder.record_supervisor_signal(received.signal);
                self.job.record_signal(received.signal);
            }
        }
        while let Some(signal) = self.read_launcher_signal() {
            self.forwarder.record_launcher_signal(signal);
            self.job.record_signal(signal);
            match signal {
                SIGINT => self.job.record_interrupt(&self.output),
                SIGTSTP | SIGCONT => self.is_suspended = signal == SIGTSTP,
                SIGWINCH => self.output.resize_terminals(),
                _ => {}
            }
        }
        for (pid, status) in exits {
            self.job.record_exit(pid, status, &self.output);
        }
        self.forwarder.forward_due(&self.job, self.launcher_pid);
        Ok(())
    }

    /// The next signal that the launcher reported. Aborts the job if the launcher has died.
    fn read_launcher_signal(&mut self) -> Option<Signal> {
        let mut number = [0];
        if self.launcher_pipe.as_ref()?.read(&mut number).ok()? == 0 {
            self.launcher_pipe = None;
            self.job.abort(1);
        }
        Signal::try_from(i32::from(number[0])).ok()
    }

    /// Waits until the relays have written what the ranks left. Returns false if any of it was lost.
    fn drain_output(&mut self, relays_done: BorrowedFd) -> Result<bool> {
        let progress = self.output.finish();
        loop {
            progress.has_written.store(false, Relaxed);
            let deadline = Instant::now() + STALLED_OUTPUT_TIMEOUT;
            while Instant::now() < deadline {
                if self.wait_for_event(Some(relays_done), Some(deadline)) {
                    return Ok(!progress.has_failed.load(Relaxed));
                }
                self.handle_events()?;
            }
            if self.job.is_end_requested && !progress.has_written.load(Relaxed) {
                return Ok(false);
            }
        }
    }
}
