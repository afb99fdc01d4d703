//! The descriptors that a launcher passes on: the standard streams, and the limit on their number.

use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::fcntl::{OFlag, open};
use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, rlim_t, setrlimit};
use nix::sys::stat::Mode;

/// Opens /dev/null as each closed standard stream, so that no other file gets descriptor 0, 1 or 2.
/// Child processes inherit them. Dropping the result closes them again.
pub fn fill_closed_streams() -> Vec<OwnedFd> {
    std::iter::from_fn(|| open("/dev/null", OFlag::O_RDWR, Mode::empty()).ok())
        .take_while(|descriptor| descriptor.as_raw_fd() <= libc::STDERR_FILENO)
        .collect()
}

/// The limits on open descriptors that this process started with.
#[derive(Clone, Copy)]
pub struct DescriptorLimit {
    soft: rlim_t,
    hard: rlim_t,
}

impl DescriptorLimit {
    /// Raises the soft limit to the hard limit where that is allowed, and returns the previous limits.
    pub fn raise() -> nix::Result<Self> {
        let (soft, hard) = getrlimit(RLIMIT_NOFILE)?;
        let _ = setrlimit(RLIMIT_NOFILE, hard, hard);
        Ok(Self { soft, hard })
    }

    /// How many more descriptors this process can open.
    pub fn count_available(self) -> usize {
        let limit = getrlimit(RLIMIT_NOFILE).map_or(self.soft, |(soft, _)| soft);
        (limit as usize).saturating_sub(std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count))
    }

    /// Makes `command` start with these limits, since `select` breaks on descriptors above 1,023.
    pub fn restore_in(self, command: &mut Command) {
        // `setrlimit` fails only where raising the limit failed too.
        let restore = move || setrlimit(RLIMIT_NOFILE, self.soft, self.hard).or(Ok(()));
        // SAFETY: the closure only makes a system call: it neither allocates nor locks.
        unsafe { command.pre_exec(restore) };
    }
}
