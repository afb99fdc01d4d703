//! Non-blocking Unix sockets, at paths of any length, that carry short messages and a file descriptor.

use std::fs::{self, File, Permissions};
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{
    self, AddressFamily, ControlMessage, ControlMessageOwned, MsgFlags, SockFlag, SockType, UnixAddr,
    UnixCredentials,
};

use super::descriptor::move_above_stdio;
use super::retry_on_eintr;

/// Listens at `path`, which must have a directory and must not exist.
pub fn listen(path: &Path) -> io::Result<UnixListener> {
    let listener = if UnixAddr::new(path).is_ok() {
        UnixListener::bind(path)?
    } else {
        let (_directory, alias) = open_short_alias(path.parent().unwrap_or(path))?;
        let name = format!(".shmcoll-{:x}", super::process::generate_random_id());
        let listener = UnixListener::bind(format!("{alias}/{name}"))?;
        fs::rename(path.with_file_name(name), path)?;
        listener
    };
    let listener = move_above_stdio(listener).inspect_err(|_| drop(fs::remove_file(path)))?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// The next connection. Fails with `WouldBlock` if there is none.
pub fn accept(listener: &UnixListener) -> io::Result<UnixStream> {
    move_above_stdio(listener.accept()?.0)
}

/// Fails with `WouldBlock` while the listener's queue is full.
pub fn connect(path: &Path) -> io::Result<UnixStream> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let stream = move_above_stdio(socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?)?;
    let alias = UnixAddr::new(path).is_err().then(|| open_short_alias(path)).transpose()?;
    let address = UnixAddr::new(alias.as_ref().map_or(path, |(_file, alias)| alias.as_ref()))?;
    retry_on_eintr(|| socket::connect(stream.as_raw_fd(), &address))?;
    Ok(stream.into())
}

/// An alias for `path` that fits in a socket address. It is valid while the returned file is open.
fn open_short_alias(path: &Path) -> io::Result<(File, String)> {
    let file = move_above_stdio(File::options().read(true).custom_flags(libc::O_PATH).open(path)?)?;
    let alias = format!("/proc/self/fd/{}", file.as_raw_fd());
    Ok((file, alias))
}

/// The credentials of the peer process.
pub fn get_peer_credentials(stream: &UnixStream) -> io::Result<UnixCredentials> {
    Ok(socket::getsockopt(stream, socket::sockopt::PeerCredentials)?)
}

/// Sends a message of a few KiB at most, which the kernel delivers in one piece. Raises no SIGPIPE.
pub fn send(stream: &UnixStream, message: &[u8], file: Option<&File>) -> io::Result<()> {
    let descriptor = file.map(|file| [file.as_raw_fd()]);
    let rights = descriptor.as_ref().map(|descriptor| ControlMessage::ScmRights(descriptor));
    let (message, flags) = ([IoSlice::new(message)], MsgFlags::MSG_NOSIGNAL | MsgFlags::MSG_DONTWAIT);
    retry_on_eintr(|| socket::sendmsg::<()>(stream.as_raw_fd(), &message, rights.as_slice(), flags, None))?;
    Ok(())
}

/// A received message.
#[derive(Default)]
pub struct Received {
    /// Empty if the peer has disconnected.
    pub message: Vec<u8>,
    /// Also `None` if this process has reached its file descriptor limit.
    pub file: Option<File>,
}

/// The next message, or `None` if there is none yet.
pub fn receive(stream: &UnixStream) -> Option<Received> {
    let mut message = vec![0; 8192];
    let mut control = nix::cmsg_space!(std::os::fd::RawFd);
    let mut buffers = [IoSliceMut::new(&mut message)];
    let flags = MsgFlags::MSG_CMSG_CLOEXEC | MsgFlags::MSG_DONTWAIT;
    let received = match socket::recvmsg::<()>(stream.as_raw_fd(), &mut buffers, Some(&mut control), flags) {
        Ok(received) => received,
        Err(nix::Error::EAGAIN | nix::Error::EINTR) => return None,
        Err(_) => return Some(Received::default()),
    };
    let mut file = None;
    for item in received.cmsgs().into_iter().flatten() {
        let ControlMessageOwned::ScmRights(descriptors) = item else { continue };
        for descriptor in descriptors {
            // SAFETY: the kernel has just created the descriptor, so nothing else owns it.
            file = move_above_stdio(unsafe { File::from_raw_fd(descriptor) }).ok();
        }
    }
    let len = received.bytes;
    message.truncate(len);
    Some(Received { message, file })
}

/// Blocks until one of `sockets` is readable, a signal arrives or `timeout` expires.
pub fn wait_readable<'a>(sockets: impl IntoIterator<Item = BorrowedFd<'a>>, timeout: Duration) {
    let mut sockets: Vec<_> =
        sockets.into_iter().map(|socket| PollFd::new(socket, PollFlags::POLLIN)).collect();
    let milliseconds = timeout.as_micros().div_ceil(1000).min(u16::MAX.into()) as u16;
    // Callers check every socket next, so the result is not needed.
    let _ = poll(&mut sockets, PollTimeout::from(milliseconds));
}
