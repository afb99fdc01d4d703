//! `shmcoll run`.
//!
//! The launcher, which the user started, forks a supervisor. That starts the ranks, adopts their orphans and
//! relays their output. Whichever of the two is killed, the ranks end: the supervisor detects the launcher's
//! exit, even for a rank behind a wrapper script, and the kernel kills the supervisor's children with it.
//!
//! All of them stay in one process group, so terminal input and job control work as for any program.

mod arguments;
mod events;
mod forwarding;
mod job;
mod lines;
mod output;
mod relay;
mod spawner;
mod supervisor;

use std::io::Write;
use std::os::fd::AsFd;

use nix::sys::signal::{SIGCHLD, SIGCONT, SIGSTOP, SIGTSTP, SigSet, Signal, raise};

use crate::Result;
use crate::sys::stopwatch::print_notice;
use crate::sys::{children, process_tree};
pub use arguments::{Arguments, normalize_options};
use events::{SignalQueue, create_nonblocking_pipe, to_watch_error, wait_for_io};

/// Runs the launcher, which reports its signals to the supervisor and returns the job's status.
pub fn main(arguments: &Arguments) -> Result<u8> {
    children::reset_sigchld();
    let signals = SignalQueue::new().map_err(to_watch_error)?;
    // One byte for each signal. End of file tells the supervisor that this process has died.
    let (reader, writer) = create_nonblocking_pipe().map_err(to_watch_error)?;
    let mut writer = Some(writer);
    let supervisor_pid = children::fork(|| {
        writer = None;
        supervisor::run_job(arguments, &signals, reader).unwrap_or_else(supervisor::abort_job)
    })?;
    let mut writer = writer.expect("only the supervisor closes the writer");
    let mut report_signal = |signal: Signal| drop(writer.write(&[signal as u8]));

    while !children::has_exited(supervisor_pid) {
        wait_for_io([signals.descriptor.as_fd()], None, None);
        while let Some(received) = signals.read().map_err(to_watch_error)? {
            if received.signal != SIGCHLD {
                report_signal(received.signal);
            }
            if received.signal == SIGTSTP && !suspend_self(received.is_from_terminal) {
                report_signal(SIGCONT);
            }
        }
    }
    let status = children::reap(supervisor_pid).map_err(to_watch_error)?;
    if status.code().is_none() {
        print_notice(format_args!("the job's keeper {}", children::describe_exit_status(status)));
    }
    Ok(job::to_shell_status(status))
}

/// Stops this process until `SIGCONT`. Returns false if the `SIGTSTP` has no effect on it.
fn suspend_self(is_from_terminal: bool) -> bool {
    // Raising a stop signal would discard a pending `SIGCONT`.
    let is_continued = || process_tree::is_pending(SIGCONT);
    if !is_continued() {
        let mask = SigSet::from(SIGTSTP);
        let _ = raise(SIGTSTP).and_then(|()| mask.thread_unblock()).and_then(|()| mask.thread_block());
    }
    // The kernel discards `SIGTSTP` in an orphaned process group. That is right for Ctrl-Z, since no shell
    // could resume the job, but the sender of an explicit signal can.
    is_continued() || (!is_from_terminal && !process_tree::is_ignored(SIGTSTP) && raise(SIGSTOP).is_ok())
}
