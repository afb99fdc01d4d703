//! The errors that several parts of the segment and the rendezvous return.

use super::layout::MAX_RANKS;
use crate::{Error, ErrorKind, Result};

pub trait Context<T> {
    /// Converts the error of a system call that failed while attempting `action`.
    fn context(self, action: impl std::fmt::Display) -> Result<T>;
}

impl<T, E: Into<std::io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: impl std::fmt::Display) -> Result<T> {
        self.map_err(|cause| Error::system(action, cause))
    }
}

/// Fails if `size` or `rank` is out of range.
pub fn check_rank(rank: usize, size: usize) -> Result<()> {
    match size {
        1..=MAX_RANKS if rank < size => Ok(()),
        1..=MAX_RANKS => Err(Error::invalid(format!("there is no rank {rank} in a job of {size} ranks"))),
        _ => Err(Error::invalid(format!("a job has 1 to {MAX_RANKS} ranks, not {size}"))),
    }
}

/// Fails if the layout versions of the `job` and of a joining `process` differ.
pub fn check_version(job: u64, process: u64) -> Result<()> {
    if job == process {
        return Ok(());
    }
    Err(join_error(format!("the job's shmcoll has layout version {job}, but this process's has {process}")))
}

pub fn join_error(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Join, message)
}

pub fn corruption_error(subject: &str) -> Error {
    Error::new(ErrorKind::Corrupt, format!("the segment is corrupt: {subject} is invalid"))
}

pub fn death_error(rank: usize) -> Error {
    Error::naming(ErrorKind::PeerDied, [rank], format!("rank {rank} died while the job was joining"))
}

pub fn duplicate_rank_error(rank: usize) -> Error {
    let hint = "was it started twice, or do two jobs share a name?";
    Error::naming(ErrorKind::Join, [rank], format!("the job already has a rank {rank}: {hint}"))
}

/// The error that peers see when `rank` stops joining with `error`. It names `rank` unless `error` already
/// names ranks. An interruption becomes `PeerDied`.
pub fn attribute_to_rank(rank: usize, error: &Error) -> Error {
    let (kind, predicate) = match error.kind() {
        ErrorKind::Interrupted => (ErrorKind::PeerDied, "was interrupted while the job was joining".into()),
        kind if error.ranks().is_empty() => (kind, format!("cannot join: {error}")),
        _ => return error.clone(),
    };
    Error::naming(kind, [rank], format!("rank {rank} {predicate}"))
}
