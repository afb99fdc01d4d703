//! The builder that configures and creates a communicator.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Communicator;
use crate::Result;
use crate::ops::Tuning;
use crate::progress::{Endpoint, Group, GroupHandle, Membership, WaitCallbacks};
use crate::segment::{JoinOptions, Place, Rendezvous, Segment};
use crate::transport::layout::{control, rank};
use crate::transport::{Channel, Geometry};

/// Configures and creates a [`Communicator`]. Every setting is optional.
#[derive(Clone)]
pub struct Options {
    join: JoinOptions,
    hooks: WaitCallbacks,
    first_sequence: u64,
    topology: Option<Arc<dyn Fn(usize) -> Place + Send + Sync>>,
}

impl Default for Options {
    fn default() -> Self {
        let (join, hooks, topology) = Default::default();
        Self { join, hooks, first_sequence: 1, topology }
    }
}

impl Options {
    /// Returns the default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the timeout for joining and for each later wait. See [`Communicator::set_timeout`].
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.join.timeout = Some(timeout);
        self
    }

    /// Sets whether ranks may read each other's private buffers with `process_vm_readv`. The default is
    /// `true`. If any rank passes `false`, kernel copies are disabled for the whole job.
    pub fn kernel_copy(mut self, allowed: bool) -> Self {
        self.join.kernel_copy = allowed;
        self
    }

    /// Sets a callback that drives the progress of a host library, such as MPI, while this rank waits.
    ///
    /// Waits then call it after every poll and never sleep. A wait inside the callback does not call it
    /// recursively. If it returns an error, the wait fails.
    pub fn progress(mut self, callback: impl Fn() -> Result<()> + Send + Sync + 'static) -> Self {
        self.hooks.progress = Some(Arc::new(callback));
        self
    }

    /// Sets a callback that can interrupt long waits, including joining. It is called after each signal and
    /// at least every 30 ms. If it returns an error, the wait fails.
    pub fn interrupt(mut self, callback: impl Fn() -> Result<()> + Send + Sync + 'static) -> Self {
        let callback = Arc::new(callback);
        self.hooks.interrupt = Some(callback.clone());
        self.join.keep_waiting = Some(Arc::new(move || callback().is_ok()));
        self
    }

    /// For tests: overrides the detection of oversubscription (more ranks than CPUs). All ranks must pass the
    /// same value.
    pub fn crowded(mut self, oversubscribed: bool) -> Self {
        self.join.oversubscription_override = Some(oversubscribed);
        self
    }

    /// For tests: overrides the cache and NUMA node of each rank. It has no effect on [`Self::from_env`].
    pub fn topology(mut self, place_of: impl Fn(usize) -> Place + Send + Sync + 'static) -> Self {
        self.topology = Some(Arc::new(place_of));
        self
    }

    /// For tests: starts call sequence numbers at `number` instead of 1. All ranks must pass the same value.
    pub fn first_sequence(mut self, number: u64) -> Self {
        self.first_sequence = number;
        self
    }

    /// Like [`Communicator::from_env`], with these options.
    pub fn from_env(&self) -> Result<Communicator> {
        self.join_with(Rendezvous::Environment)
    }

    /// Like [`Communicator::from_env_local`], with these options.
    pub fn from_env_local(&self) -> Result<Communicator> {
        self.join_with(Rendezvous::LocalEnvironment)
    }

    /// Like [`Communicator::join`], with these options.
    pub fn join(&self, name: &str, rank: usize, size: usize) -> Result<Communicator> {
        self.join_with(Rendezvous::Name { name, rank, size })
    }

    /// Like [`Communicator::join_at`], with these options.
    pub fn join_at(&self, path: impl AsRef<Path>, rank: usize, size: usize) -> Result<Communicator> {
        self.join_with(Rendezvous::Path { path: path.as_ref(), rank, size })
    }

    /// Creates a communicator for ranks that a host library, such as MPI, already connects. It succeeds on
    /// all ranks or fails on all.
    ///
    /// `allgather(send, receive)` must concatenate the short `send` of every rank into `receive`, in rank
    /// order.
    pub fn embed(
        &self,
        rank: usize,
        size: usize,
        mut allgather: impl FnMut(&[u8], &mut [u8]) -> Result<()>,
    ) -> Result<Communicator> {
        self.join_with(Rendezvous::Embedded { rank, size, allgather: &mut allgather })
    }

    pub(crate) fn join_with(&self, rendezvous: Rendezvous) -> Result<Communicator> {
        if matches!(rendezvous, Rendezvous::Forked { .. }) {
            super::shared::check_none_inherited()?;
        }
        let rank = match rendezvous {
            Rendezvous::Environment | Rendezvous::LocalEnvironment => None,
            Rendezvous::Name { rank, .. }
            | Rendezvous::Path { rank, .. }
            | Rendezvous::Forked { rank, .. }
            | Rendezvous::Embedded { rank, .. } => Some(rank),
        };
        let place = self.topology.as_ref().zip(rank).map(|(place_of, rank)| place_of(rank));
        let segment = Segment::join(rendezvous, &JoinOptions { place, ..self.join.clone() }, |segment| {
            let ring = segment.rank_area(segment.rank()) + rank::WORLD + control::RING;
            let store = |offset, value| segment.word(offset).store(value, Relaxed);
            Channel::init_ring(ring, Geometry::WORLD, self.first_sequence, store);
        })?;
        let tuning = Tuning::for_job(&segment);
        let membership =
            Membership::for_world(Endpoint::new(segment, self.hooks.clone(), self.first_sequence));
        let group = Group::new(membership, Geometry::WORLD, tuning, self.join.timeout);
        Ok(Communicator { group: GroupHandle::new(group, None) })
    }
}

impl Communicator {
    /// Joins all ranks of the job that `shmcoll run`, mpirun, torchrun or srun started. Without a launcher,
    /// the process is a job of one rank.
    ///
    /// Fails with `InvalidArgument` if the job spans several machines, or if the launcher's variables are
    /// incomplete or contradict each other.
    pub fn from_env() -> Result<Self> {
        Options::new().from_env()
    }

    /// As [`Self::from_env`], but joins only the job's ranks on this machine, numbered from 0.
    pub fn from_env_local() -> Result<Self> {
        Options::new().from_env_local()
    }

    /// Joins the `size` processes of this user that give the same `name`. They may start in any order.
    pub fn join(name: &str, rank: usize, size: usize) -> Result<Self> {
        Options::new().join(name, rank, size)
    }

    /// As [`Self::join`], with the rendezvous at a socket `path`, such as one in a directory that containers share.
    pub fn join_at(path: impl AsRef<Path>, rank: usize, size: usize) -> Result<Self> {
        Options::new().join_at(path, rank, size)
    }
}
