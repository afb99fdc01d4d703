//! The crate's error type.

use std::sync::Arc;

/// The result of every fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The category of an error. `docs/failures.md` describes how to handle each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument was invalid on some rank.
    InvalidArgument,
    /// Two ranks made different calls with the same sequence number.
    Mismatch,
    /// A rank exited, or dropped its communicator, before completing the operation.
    PeerDied,
    /// A timeout expired.
    Timeout,
    /// A progress callback interrupted a wait.
    Interrupted,
    /// A message is longer than the receive buffer.
    Truncated,
    /// The rendezvous failed: the ranks could not connect, or are incompatible.
    Join,
    /// Memory, address space or file descriptors ran out.
    OutOfResources,
    /// The shared segment contains an invalid value.
    Corrupt,
    /// The communicator was inherited through `fork`, or a multithreaded process was asked to fork.
    Forked,
    /// A rank's function or a reduction closure panicked.
    Panicked,
    /// Any other failure of a system call.
    System,
}

/// An error: its kind, the ranks that caused it, and a message.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Arc<Details>);

#[derive(Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
struct Details {
    kind: ErrorKind,
    ranks: Vec<usize>,
    message: String,
}

impl Error {
    /// Creates an error that is not attributed to any rank.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self::naming(kind, [], message)
    }

    /// Creates an error that is attributed to `ranks`.
    #[cold]
    pub fn naming(kind: ErrorKind, ranks: impl Into<Vec<usize>>, message: impl Into<String>) -> Self {
        Self(Arc::new(Details { kind, ranks: ranks.into(), message: message.into() }))
    }

    /// The category of the error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The ranks that caused the error: one that exited, two whose calls differ, or those that timed out.
    pub fn ranks(&self) -> &[usize] {
        &self.0.ranks
    }

    #[cold]
    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    /// The error for a caught panic.
    #[cold]
    pub fn from_panic(panic: &(dyn std::any::Any + Send)) -> Self {
        let text =
            panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
        Self::new(ErrorKind::Panicked, format!("panicked: {}", text.unwrap_or("(no message)")))
    }

    /// The error for a system call that failed with `cause` while attempting `action`.
    #[cold]
    pub(crate) fn system(action: impl std::fmt::Display, cause: impl Into<std::io::Error>) -> Self {
        let cause = cause.into();
        let kind = match cause.raw_os_error() {
            Some(libc::ENOMEM | libc::ENOSPC | libc::EMFILE | libc::ENFILE | libc::ENOLCK | libc::EFBIG) => {
                ErrorKind::OutOfResources
            }
            _ => ErrorKind::System,
        };
        Self::new(kind, format!("cannot {action}: {cause}"))
    }
}

/// Formats ascending ranks with ranges collapsed: "rank 3", "ranks 0-2, 5".
pub(crate) struct RankList<'a>(pub &'a [usize]);

impl std::fmt::Display for RankList<'_> {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(if self.0.len() == 1 { "rank" } else { "ranks" })?;
        for (index, run) in self.0.chunk_by(|a, b| a + 1 == *b).enumerate() {
            write!(out, "{} {}", if index == 0 { "" } else { "," }, run[0])?;
            if let [_, .., last] = run {
                write!(out, "-{last}")?;
            }
        }
        Ok(())
    }
}

impl serde::Serialize for Error {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

impl<'de> serde::Deserialize<'de> for Error {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Details::deserialize(deserializer).map(|details| Self(Arc::new(details)))
    }
}
