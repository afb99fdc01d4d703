//! The rendezvous methods and the entry point for joining a job.

use std::path::Path;

use super::address::Address;
use super::embedded::{self, Allgather};
use super::errors::{check_rank, death_error};
use super::handle::Segment;
use super::join_options::JoinOptions;
use super::join_state::{PREPARING, PROBING};
use super::join_timer::JoinTimer;
use super::launcher::{self, Scope};
use super::segment_file::SegmentFile;
use super::{client, server};
use crate::Result;

/// How the ranks of a job find each other.
pub enum Rendezvous<'a> {
    /// From the launcher's environment variables. Without a launcher, the job has one rank.
    Environment,
    /// Like `Environment`, but joins only this machine's ranks of a job that may span several machines.
    LocalEnvironment,
    /// By a name that no other job of this user is joining under at the same time.
    Name { name: &'a str, rank: usize, size: usize },
    /// At a socket that rank 0 creates.
    Path { path: &'a Path, rank: usize, size: usize },
    /// In a segment inherited through `fork`.
    Forked { unjoined: UnjoinedSegment, rank: usize },
    /// Through the allgather of a host library that already connects the ranks.
    Embedded { rank: usize, size: usize, allgather: Allgather<'a> },
}

/// A segment that no rank has joined yet, for children to inherit.
pub struct UnjoinedSegment(SegmentFile);

impl UnjoinedSegment {
    /// A segment for `size` ranks.
    pub fn new(size: usize) -> Result<Self> {
        SegmentFile::create(size).map(Self)
    }

    /// Notifies the ranks that are still joining that `rank` has exited. Does nothing once all have joined,
    /// so the parent may call it for every child that it reaps.
    pub fn report_exit(&self, rank: usize) {
        self.0.fail(&death_error(rank));
    }
}

impl Segment {
    /// Blocks until all ranks have joined.
    ///
    /// `prepare` runs once this rank's area is reserved and before any rank returns. The job-wide results
    /// (kernel copy, oversubscription, the topology of peers) are not available to it yet.
    pub fn join(rendezvous: Rendezvous, options: &JoinOptions, prepare: impl FnOnce(&Self)) -> Result<Self> {
        let timer = &mut JoinTimer::new(options);
        let segment = match rendezvous {
            Rendezvous::Environment => connect_by_launcher(Scope::WholeJob, timer),
            Rendezvous::LocalEnvironment => connect_by_launcher(Scope::Machine, timer),
            Rendezvous::Name { name, rank, size } => {
                connect(Ok(Address::from_name("name", name)), rank, size, timer)
            }
            Rendezvous::Path { path, rank, size } => connect(Address::from_path(path), rank, size, timer),
            Rendezvous::Forked { unjoined: UnjoinedSegment(file), rank } => {
                check_rank(rank, file.rank_count).and_then(|()| Self::attach(file, rank))
            }
            Rendezvous::Embedded { rank, size: 1, .. } => check_rank(rank, 1).and_then(|()| Self::create(1)),
            Rendezvous::Embedded { rank, size, allgather } => {
                return embedded::Host { rank, size, allgather }.join(options, prepare);
            }
        }?;
        segment.prepare_rank(options, prepare)?;
        segment.wait_while_job_state(PREPARING, timer)?;
        segment.probe_kernel_copy();
        segment.wait_while_job_state(PROBING, timer)?;
        segment.finish_join()
    }
}

fn connect_by_launcher(scope: Scope, timer: &mut JoinTimer) -> Result<Segment> {
    let launch = timer.launch.insert(launcher::detect(scope)?);
    connect(Ok(Address::from_name("launcher", &launch.job)), launch.rank, launch.size, timer)
}

/// Attaches to the segment of the job at `address`, which a job of one rank does not use.
fn connect(address: Result<Address>, rank: usize, size: usize, timer: &mut JoinTimer) -> Result<Segment> {
    check_rank(rank, size)?;
    match (rank, size) {
        (0, 1) => Segment::create(1),
        (0, _) => server::create_and_serve(&address?, size, timer),
        _ => client::fetch_segment(&address?, rank, size, timer),
    }
}
