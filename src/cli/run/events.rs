//! Waiting for signals, descriptors and deadlines.

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::time::Instant;

use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use crate::Error;
use crate::sys::process_tree;

const FORWARDED: [Signal; 10] =
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH, SIGTSTP, SIGCONT];

pub struct ReceivedSignal {
    pub signal: Signal,
    /// For `SIGCHLD`, the child whose state changed first.
    pub sender: Pid,
    pub is_from_terminal: bool,
}

/// While this lives, the forwarded signals and `SIGCHLD` queue up instead of acting.
pub struct SignalQueue {
    pub descriptor: SignalFd,
    previous_mask: SigSet,
}

impl SignalQueue {
    pub fn new() -> nix::Result<Self> {
        let mask = SigSet::from_iter(FORWARDED) | SIGCHLD;
        let descriptor = SignalFd::with_flags(&mask, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        Ok(Self { descriptor, previous_mask: mask.thread_swap_mask(SigmaskHow::SIG_BLOCK)? })
    }

    /// The next pending signal. Does not block.
    pub fn read(&self) -> nix::Result<Option<ReceivedSignal>> {
        while let Some(info) = self.descriptor.read_signal()? {
            let signal = Signal::try_from(info.ssi_signo as i32)?;
            let is_from_terminal = info.ssi_code == libc::SI_KERNEL;
            // `nohup`, and `&` in a script, detach a job from the terminal's signals by ignoring them.
            if !(is_from_terminal && process_tree::is_ignored(signal)) {
                let sender = Pid::from_raw(info.ssi_pid as i32);
                return Ok(Some(ReceivedSignal { signal, sender, is_from_terminal }));
            }
        }
        Ok(None)
    }
}

impl Drop for SignalQueue {
    fn drop(&mut self) {
        while let Ok(Some(_)) = self.descriptor.read_signal() {}
        let _ = self.previous_mask.thread_set_mask();
    }
}

/// Waits until one of `readers` or `writer` is ready, or until `deadline`. Returns whether each is ready,
/// the writer last. It may return early, so callers loop.
pub fn wait_for_io<'a>(
    readers: impl IntoIterator<Item = BorrowedFd<'a>>,
    writer: Option<BorrowedFd<'a>>,
    deadline: Option<Instant>,
) -> Vec<bool> {
    let mut polled: Vec<_> = readers.into_iter().map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    polled.extend(writer.map(|fd| PollFd::new(fd, PollFlags::POLLOUT)));
    let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()).into());
    let _ = ppoll(&mut polled, timeout, None);
    polled.iter().map(|fd| fd.any() != Some(false)).collect()
}

/// Returns the reader and the writer.
pub fn create_nonblocking_pipe() -> io::Result<(File, File)> {
    let (reader, writer) = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
    Ok((reader.into(), writer.into()))
}

pub fn to_watch_error(cause: impl Into<io::Error>) -> Error {
    Error::system("watch the ranks", cause)
}
