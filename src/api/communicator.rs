//! The communicator, and its properties and settings.

use std::time::Duration;

use crate::progress::{self, GroupHandle};
use crate::segment::Segment;
use crate::transport::{Algorithm, Way};
use crate::{Error, Result};

/// One rank's handle on a group of processes.
///
/// All ranks must make the same collective calls in the same order. After an error from one of
/// them, every later call returns that error at once. Different threads may use different
/// communicators at the same time.
///
/// The rank leaves the group when its communicator and all its requests have been dropped. That is no
/// error for peers as long as this rank's operations have finished. It does not wait, unless the rank's last
/// communicator leaves [detached](crate::Request#dropping) operations behind.
pub struct Communicator {
    pub(super) group: GroupHandle,
}

impl Communicator {
    /// This process's number in the group, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.group.info().rank
    }

    /// The number of ranks in the group.
    #[inline]
    pub fn size(&self) -> usize {
        self.group.info().size()
    }

    /// Whether the job's ranks outnumber its CPUs.
    pub fn is_crowded(&self) -> bool {
        self.group.endpoint().segment.oversubscribed()
    }

    /// Whether the kernel lets the ranks read each other's private buffers.
    pub fn has_kernel_copy(&self) -> bool {
        self.group.endpoint().segment.kernel_copy()
    }

    pub(crate) fn get_segment(&self) -> &Segment {
        &self.group.endpoint().segment
    }

    #[cfg(test)]
    pub(crate) fn get_tuning(&self) -> crate::ops::Tuning {
        self.group.try_lock_state().unwrap().table.tuning
    }

    /// Fails the communicator when one wait lasts this long. By default there is no limit.
    pub fn set_timeout(&self, timeout: Option<Duration>) -> Result<()> {
        self.group.try_lock_state().map(|mut state| state.timeout = timeout)
    }

    /// Forces an algorithm for the collectives that it [serves](Algorithm::serves). All ranks must agree.
    pub fn set_algorithm(&self, algorithm: Option<Algorithm>) -> Result<()> {
        self.group.try_lock_state().map(|mut state| state.table.tuning.algorithm = algorithm)
    }

    /// Forces this rank's transfer method. Data that cannot use it is staged. The inline algorithm
    /// has only one method, so force another algorithm to affect the shortest calls.
    pub fn set_way(&self, way: Option<Way>) -> Result<()> {
        self.group.try_lock_state().map(|mut state| state.table.tuning.way = way)
    }

    /// Sets how many transfers a scatter-destination alltoall has in flight in each direction; 4 by default.
    /// All ranks must agree.
    pub fn set_window(&self, transfers: usize) -> Result<()> {
        if transfers == 0 {
            return Err(Error::invalid("the window must be at least 1 transfer, got 0"));
        }
        self.group.try_lock_state().map(|mut state| state.table.tuning.window = transfers)
    }

    /// The algorithm of the collective that was started last.
    pub fn last_algorithm(&self) -> Option<Algorithm> {
        self.group.try_lock_state().ok()?.table.last_algorithm
    }

    /// Another handle on the same group, for bindings whose objects are shared between threads.
    #[doc(hidden)]
    pub fn share(&self) -> Self {
        Self { group: self.group.clone() }
    }

    /// The error that the communicator has failed with, if it has.
    pub fn check(&self) -> Result<()> {
        self.group.check()
    }

    /// Fails the communicator, so that peers which wait for this rank get `error` too. Returns what
    /// all calls now return: `error`, unless it had failed already.
    pub fn fail(&self, error: Error) -> Error {
        self.group.fail(error)
    }

    /// Advances every request of this process as far as it can without waiting, as any test does.
    pub fn progress(&self) -> Result<()> {
        self.group.check_process()?;
        progress::advance_all();
        self.check()
    }

    /// Waits for this rank's detached operations, and until its collectives have finished here and on the ranks
    /// that it exchanged data with. Reports any mismatch that sending alone did not reveal.
    ///
    /// An operation that a peer can no longer complete, because that peer is closing too, is not waited for. It
    /// gives `PeerDied` once the others have finished.
    pub fn close(self) -> Result<()> {
        self.group.close()
    }
}

impl std::fmt::Debug for Communicator {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Communicator").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}
