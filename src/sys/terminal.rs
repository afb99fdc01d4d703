//! Pseudoterminals.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::pty::{OpenptyResult, Winsize, openpty};
use nix::sys::termios::{OutputFlags, tcgetattr};

/// Opens the master and slave of a pseudoterminal with the settings and size of `terminal`, which passes
/// output unchanged. Fails if `terminal` is not one.
pub fn open_pty_like(terminal: impl AsFd) -> nix::Result<(OwnedFd, OwnedFd)> {
    let mut settings = tcgetattr(&terminal)?;
    settings.output_flags.remove(OutputFlags::OPOST);
    let OpenptyResult { master, slave } = openpty(None, &settings)?;
    for descriptor in [&master, &slave] {
        fcntl(descriptor, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
    }
    copy_window_size(terminal, &master);
    Ok((master, slave))
}

pub fn copy_window_size(source: impl AsFd, destination: impl AsFd) {
    let mut size = Winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: both descriptors are open, and both requests take a pointer to one `winsize`.
    unsafe {
        if libc::ioctl(source.as_fd().as_raw_fd(), libc::TIOCGWINSZ, &raw mut size) == 0 {
            libc::ioctl(destination.as_fd().as_raw_fd(), libc::TIOCSWINSZ, &raw const size);
        }
    }
}
