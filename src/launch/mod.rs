//! Starting the ranks of a job by forking.

mod results;
pub mod testing;

use std::any::Any;
use std::mem::DropGuard;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitStatus;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::segment::{Rendezvous, UnjoinedSegment};
use crate::sys::children;
use crate::{Communicator, Error, ErrorKind, Options, Result};
use results::ResultStore;

/// Forks `size` ranks, runs `work` in each, and returns their results in rank order.
///
/// The result of a rank that panics is an error of kind [`ErrorKind::Panicked`], and that of a rank that is
/// killed or exits is [`ErrorKind::PeerDied`]. No rank outlives the calling process.
///
/// # Errors
/// [`ErrorKind::Forked`] if this process has other threads, as every test does: see [`testing`].
///
/// # Examples
/// ```
/// let ranks = shmcoll::spawn(3, |comm| comm.rank())?;
/// assert_eq!(ranks, [Ok(0), Ok(1), Ok(2)]);
/// # Ok::<(), shmcoll::Error>(())
/// ```
pub fn spawn<T>(size: usize, work: impl FnOnce(Communicator) -> T) -> Result<Vec<Result<T>>>
where
    T: Serialize + DeserializeOwned,
{
    Options::new().spawn(size, work)
}

impl Options {
    /// [`spawn`], with these options on every rank.
    pub fn spawn<T>(&self, size: usize, work: impl FnOnce(Communicator) -> T) -> Result<Vec<Result<T>>>
    where
        T: Serialize + DeserializeOwned,
    {
        self.spawn_with_setup(size, |_| Ok(()), work)
    }

    /// Like [`spawn`](Self::spawn), but each rank calls `setup(rank)` before it joins.
    pub(crate) fn spawn_with_setup<T: Serialize + DeserializeOwned>(
        &self,
        size: usize,
        setup: impl Fn(usize) -> Result<()>,
        work: impl FnOnce(Communicator) -> T,
    ) -> Result<Vec<Result<T>>> {
        // Each forked child takes its own copy of these.
        let (mut segment, mut work) = (Some(UnjoinedSegment::new(size)?), Some(work));
        let results = ResultStore::new(size)?;
        let mut run_rank = |rank| {
            let (unjoined, work) = segment.take().zip(work.take()).expect("a process runs one rank");
            setup(rank)?;
            let comm = self.join_with(Rendezvous::Forked { unjoined, rank })?;
            results.mark_joined(rank);
            results.write(rank, Ok(work(comm)))
        };
        let mut pids = DropGuard::new(Vec::with_capacity(size), kill_ranks);
        for rank in 0..size {
            pids.push(children::fork(|| {
                let outcome = catch_unwind(AssertUnwindSafe(|| run_rank(rank)));
                let outcome = outcome.unwrap_or_else(|payload| Err(make_panic_error(rank, &*payload)));
                let Err(error) = outcome else { return 0 };
                let _ = results.write::<T>(rank, Err(error));
                1
            })?);
        }
        // To its peers, a rank that exited before joining is indistinguishable from a slow one.
        if let (Some(segment), Some(rank)) = (segment, wait_for_join(&pids, &results)) {
            segment.report_exit(rank);
        }
        // A status is unknown if the program ignores `SIGCHLD`.
        let statuses: Vec<_> = pids.drain(..).map(|pid| children::reap(pid).ok()).collect();
        let read = |rank| results.read(rank).unwrap_or_else(|| Err(make_exit_error(rank, statuses[rank])));
        Ok((0..size).map(read).collect())
    }
}

/// Waits until all ranks have joined, or returns a rank that exited without joining.
fn wait_for_join(pids: &[Pid], results: &ResultStore) -> Option<usize> {
    let list_unjoined = || (0..pids.len()).filter(|&rank| !results.has_joined(rank));
    let find_exited = || list_unjoined().find(|&rank| children::has_exited(pids[rank]));
    children::wait_until(Duration::MAX, || list_unjoined().next().is_none() || find_exited().is_some());
    find_exited()
}

fn kill_ranks(pids: Vec<Pid>) {
    for pid in pids {
        let _ = kill(pid, Signal::SIGKILL);
        let _ = children::reap(pid);
    }
}

fn make_exit_error(rank: usize, status: Option<ExitStatus>) -> Error {
    let description = status.map_or_else(|| "ended".to_owned(), children::describe_exit_status);
    let message = format!("rank {rank} {description} before it returned a result");
    Error::naming(ErrorKind::PeerDied, [rank], message)
}

fn make_panic_error(rank: usize, payload: &(dyn Any + Send)) -> Error {
    let literal = payload.downcast_ref::<&str>().copied();
    let text =
        payload.downcast_ref::<String>().map_or(literal.unwrap_or("(non-string payload)"), |text| text);
    Error::naming(ErrorKind::Panicked, [rank], format!("rank {rank} panicked: {text}"))
}
