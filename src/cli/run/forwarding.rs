//! Delivering each signal once to every process of the job.
//!
//! A process cannot tell whether a signal was sent to it or to its group. Two processes can: a signal that
//! both the launcher and the supervisor receive went to the group, whose other members already have it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal::{self, SIGCONT, SIGSTOP, SIGTSTP, SIGWINCH};
use nix::unistd::{Pid, getpgrp};

use super::job::Job;
use crate::sys::process::read_stat;

/// How long the launcher's signal waits for the supervisor's copy. `timeout` and systemd send two signals.
const SUPERVISOR_COPY_TIMEOUT: Duration = Duration::from_millis(50);
/// How long the supervisor's signal waits for the launcher's copy, which needs the launcher to be scheduled.
const LAUNCHER_COPY_TIMEOUT: Duration = Duration::from_secs(1);
/// The time from `SIGTSTP` to `SIGSTOP`, for processes in an orphaned group, which discards `SIGTSTP`.
const FORCED_STOP_DELAY: Duration = Duration::from_millis(50);

struct PendingSignal {
    signal: Signal,
    deadline: Instant,
    /// Whether the members of the supervisor's process group already have it.
    has_reached_group: bool,
}

#[derive(Default)]
pub struct Forwarder {
    launcher_signals: VecDeque<PendingSignal>,
    /// Signals that only the supervisor has received so far.
    supervisor_signals: Vec<PendingSignal>,
    forced_stop_deadline: Option<Instant>,
}

impl Forwarder {
    pub fn record_supervisor_signal(&mut self, signal: Signal) {
        let (mut has_reached_group, mut is_matched) = (false, false);
        for pending in self.launcher_signals.iter_mut().filter(|pending| pending.signal == signal) {
            is_matched |= !pending.has_reached_group;
            // The launcher may have received two group signals as one.
            has_reached_group = true;
            pending.has_reached_group = true;
        }
        if !is_matched {
            self.supervisor_signals.retain(|pending| pending.signal != signal);
            let deadline = Instant::now() + LAUNCHER_COPY_TIMEOUT;
            self.supervisor_signals.push(PendingSignal { signal, deadline, has_reached_group });
        }
    }

    pub fn record_launcher_signal(&mut self, signal: Signal) {
        // As in the kernel, `SIGCONT` and `SIGTSTP` cancel each other.
        if matches!(signal, SIGCONT | SIGTSTP) {
            let opposite = if signal == SIGCONT { SIGTSTP } else { SIGCONT };
            self.launcher_signals.retain(|pending| pending.signal != opposite);
            self.forced_stop_deadline = None;
        }
        let supervisor_copies = self.supervisor_signals.extract_if(.., |pending| pending.signal == signal);
        let has_reached_group = supervisor_copies.count() > 0;
        // `timeout` signals its child and then the group, which is one request.
        let is_duplicate = |pending: &PendingSignal| pending.signal == signal && pending.has_reached_group;
        if has_reached_group || !self.launcher_signals.iter().any(is_duplicate) {
            let deadline = Instant::now() + SUPERVISOR_COPY_TIMEOUT;
            self.launcher_signals.push_back(PendingSignal { signal, deadline, has_reached_group });
        }
    }

    pub fn get_deadline(&self) -> Option<Instant> {
        let pending = self.launcher_signals.iter().chain(&self.supervisor_signals);
        pending.map(|pending| pending.deadline).chain(self.forced_stop_deadline).min()
    }

    /// Forwards the signals whose deadline has passed.
    pub fn forward_due(&mut self, job: &Job, launcher_pid: Pid) {
        let now = Instant::now();
        if self.forced_stop_deadline.take_if(|deadline| *deadline <= now).is_some() {
            job.send_signal(SIGSTOP, |process| !process.is_stopped() && process.has_default_action(SIGTSTP));
        }
        while let Some(pending) = self.launcher_signals.pop_front_if(|pending| pending.deadline <= now) {
            let (signal, group) = (pending.signal, getpgrp());
            job.send_signal(signal, |process| {
                // A forwarded stop may have arrived after the group's `SIGCONT`, and the group's
                // `SIGWINCH` arrives before the ranks' pseudoterminals are resized.
                let needs_repeat = signal == SIGWINCH || (signal == SIGCONT && process.is_stopped());
                !pending.has_reached_group || process.group != group || needs_repeat
            });
            if signal == SIGTSTP {
                self.forced_stop_deadline = Some(Instant::now() + FORCED_STOP_DELAY);
            }
        }
        for pending in self.supervisor_signals.iter_mut().filter(|pending| pending.deadline <= now) {
            if read_stat(launcher_pid).is_some_and(|launcher| launcher.state == 'T') {
                // A stopped launcher reports its copy when it continues.
                pending.deadline = now + LAUNCHER_COPY_TIMEOUT;
            } else if !pending.has_reached_group && !matches!(pending.signal, SIGTSTP | SIGCONT) {
                // It was sent to the supervisor alone, as by a rank that signals its parent.
                job.send_signal(pending.signal, |_| true);
            }
        }
        self.supervisor_signals.retain(|pending| now < pending.deadline);
    }
}
