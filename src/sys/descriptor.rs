//! Keeps this library's file descriptors from taking the numbers of the standard streams.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::fcntl::{FcntlArg, fcntl};

/// Renumbers `file` if it is descriptor 0, 1 or 2, which a program with a closed standard stream would
/// still read, write or replace. Call it before taking a POSIX lock, since it closes the old descriptor.
pub fn move_above_stdio<F: From<OwnedFd> + Into<OwnedFd>>(file: F) -> io::Result<F> {
    let descriptor: OwnedFd = file.into();
    if descriptor.as_raw_fd() > libc::STDERR_FILENO {
        return Ok(descriptor.into());
    }
    let duplicate = fcntl(&descriptor, FcntlArg::F_DUPFD_CLOEXEC(libc::STDERR_FILENO + 1))?;
    // SAFETY: `fcntl` has just created `duplicate`, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(duplicate) }.into())
}
