//! A group's locked state: its operations, and what the engine records about them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::table::{OperationId, OperationTable};
use crate::Error;
use crate::segment::MAX_RANKS;
use crate::sys::stopwatch::Stopwatch;

/// How far a group with detached operations is from closed.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum CloseStage {
    #[default]
    Open,
    /// The program can start nothing more.
    Requested,
    /// The peers have been notified.
    Published,
}

/// When a group next probes liveness locks, and from which rank.
#[derive(Default)]
pub(super) struct ProbeSchedule {
    pub next_due: Option<Instant>,
    pub first_rank: usize,
    pub probe_count: usize,
    /// A bit for each subject checked in this interval: a message with each rank, then each kind of operation.
    /// Otherwise one wait could use every probe, and hide another's dead peer.
    pub checked: [u64; MAX_RANKS / 64 + 1],
}

/// The state of an unfinished operation between the program's tests and timed waits.
#[derive(Default)]
pub(super) struct Stall {
    /// Started by the first test.
    pub since_first_test: Option<Stopwatch>,
    /// When a test last published it, by that stopwatch, and in which slot.
    pub published: Option<(Duration, usize)>,
    /// The total duration of waits that have timed out.
    pub time_waited: Duration,
    /// Of an any-root broadcast: a test has found that some rank has claimed it.
    pub has_root: bool,
}

pub struct State {
    pub table: OperationTable,
    pub timeout: Option<Duration>,
    /// The table is never advanced after it.
    pub(super) first_error: Option<Error>,
    pub(super) is_in_background: bool,
    pub(super) close_stage: CloseStage,
    pub(super) probe_schedule: ProbeSchedule,
    pub(super) stalls: BTreeMap<OperationId, Stall>,
    /// The uncollected operations that borrow their buffers, each with the number of its scope.
    pub scoped: BTreeMap<OperationId, u64>,
}

impl State {
    pub(super) fn new(table: OperationTable, timeout: Option<Duration>) -> Self {
        let (first_error, is_in_background, close_stage, probe_schedule, stalls, scoped) = Default::default();
        Self { table, timeout, first_error, is_in_background, close_stage, probe_schedule, stalls, scoped }
    }

    /// Whether `id` can be collected.
    #[inline]
    pub(super) fn is_ready(&self, id: OperationId) -> bool {
        self.first_error.is_some() || self.table.is_finished(id)
    }
}
