//! Stalled operations: timeouts across tests, stall notices, and the records that `shmcoll inspect` reads.

use std::fmt::Display;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use super::Endpoint;
use super::group::{Group, Poll};
use super::table::{OperationId, OperationKind};
use crate::error::RankList;
use crate::segment::MAX_RANKS;
use crate::sys::children::count_threads;
use crate::sys::read_monotonic_time;
use crate::sys::stopwatch::{STALL_NOTICE_DELAY, Stopwatch, print_notice};
use crate::transport::SharedMemory;
use crate::transport::activity::{self, Activity};
use crate::transport::layout::common;
use crate::{Error, ErrorKind};

/// How long a wait that only this rank can end gives the process's other threads to start using the job.
const OTHER_THREAD_TIMEOUT: Duration = Duration::from_secs(5);

/// The slot in which this thread publishes its waits.
pub fn get_activity_slot() -> usize {
    static THREAD_COUNT: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static SLOT: usize = THREAD_COUNT.fetch_add(1, Relaxed) % activity::SLOT_COUNT);
    SLOT.with(|slot| *slot)
}

impl Endpoint {
    /// Prints `message` for a wait that has lasted `waited`, if that is long and no rank has printed one since it
    /// began. Each notice doubles the delay of the next, so that a job with slow phases prints few.
    pub(super) fn report_stall(&self, waited: Duration, message: impl Display) {
        let (offset, now) = (self.get_common_area() + common::STALL_NOTICES, read_monotonic_time().as_secs());
        let word = self.load(offset, Relaxed);
        let (last_time, notice_count) = (word >> 8, word as u8 % 16);
        if waited >= STALL_NOTICE_DELAY * (1 << notice_count)
            && (word == 0 || last_time + waited.as_secs() < now)
            && self.compare_exchange(offset, word, now << 8 | u64::from(notice_count + 1), Relaxed)
        {
            let (rank, seconds, pid) = (self.segment.rank(), waited.as_secs(), std::process::id());
            print_notice(format_args!(
                "rank {rank} has waited {seconds} s {message}; see `shmcoll inspect {pid}`"
            ));
        }
    }
}

impl Group {
    pub(super) fn get_time_waited(&self, id: OperationId) -> Duration {
        self.lock_state().stalls.get(&id).map_or(Duration::ZERO, |stall| stall.time_waited)
    }

    /// Called when a test finds `id` unfinished. Fails the group if it is a collective whose timeout has passed.
    pub(super) fn record_test(&self, id: OperationId) {
        let mut state = self.lock_state();
        let (timeout, kind) = (state.timeout, state.table.get_kind(id));
        let stall = state.stalls.entry(id).or_default();
        let (waited, has_root) =
            (stall.since_first_test.get_or_insert_with(Stopwatch::start).read(), stall.has_root);
        let last_published = stall.published.map_or(Duration::ZERO, |(time, _)| time);
        if waited < last_published + self.endpoint().get_check_interval() {
            return;
        }
        stall.published = Some((waited, get_activity_slot()));
        if kind == OperationKind::AnyRoot && !has_root && !state.table.lacks_root(&self.create_context(), id)
        {
            // The timeout of an any-root broadcast runs from here.
            self.forget_stall(&mut state, id);
            state.stalls.entry(id).or_default().has_root = true;
            return;
        }
        drop(state);
        let can_time_out = kind == OperationKind::Collective || has_root;
        match timeout.filter(|&timeout| waited >= timeout && can_time_out) {
            Some(timeout) if !self.is_ready(id) => _ = self.fail(self.make_timeout_error(id, timeout)),
            _ => self.publish_wait(id, waited, can_time_out),
        }
    }

    /// See [`OperationTable::describe`](super::table::OperationTable::describe).
    pub(super) fn describe(&self, id: OperationId, visit_late_rank: impl FnMut(usize)) -> Activity {
        self.lock_state().table.describe(&self.create_context(), id, visit_late_rank)
    }

    /// The error for a wait of which no other rank can end any entry, unless another thread may.
    pub(super) fn find_self_deadlock(entries: &[(&Group, OperationId)], waited: Duration) -> Option<Error> {
        let (first, id) = entries[0];
        let awaits_only_itself = |&(group, id): &(&Group, OperationId)| {
            let (info, awaited) =
                (group.info(), group.lock_state().table.find_dependencies(&group.create_context(), [id]));
            info.size() == 1
                || awaited.contains(info.rank) && !info.iter_peers().any(|rank| awaited.contains(rank))
        };
        let is_deadlocked = entries.iter().all(awaits_only_itself)
            && (count_threads() == Some(1)
                || waited >= OTHER_THREAD_TIMEOUT && !first.endpoint().has_other_threads())
            && entries.iter().all(|&(group, id)| matches!(group.poll(id, true), Poll::Idle(_)));
        is_deadlocked.then(|| {
            let (rank, activity) = (first.info().rank, first.describe(id, |_| {}));
            Error::invalid(format!(
                "rank {rank} would wait for ever in {activity}: no other rank can complete it"
            ))
        })
    }

    pub(super) fn make_timeout_error(&self, id: OperationId, timeout: Duration) -> Error {
        let mut late_ranks = Vec::new();
        let activity = self.describe(id, |rank| late_ranks.push(rank));
        let (rank, awaited) = (self.info().rank, self.format_awaited_ranks(id, &late_ranks));
        let message = format!("rank {rank} timed out after {timeout:?} in {activity}, waiting for {awaited}");
        Error::naming(ErrorKind::Timeout, late_ranks, message)
    }

    /// Shows the wait for `id` to `shmcoll inspect`, and to the user too if it `is_stalled` for long.
    pub(super) fn publish_wait(&self, id: OperationId, waited: Duration, is_stalled: bool) {
        let (endpoint, now, mut is_late) = (self.endpoint(), read_monotonic_time(), [false; MAX_RANKS]);
        let mut activity = self.describe(id, |rank| is_late[self.info().members[rank].world_rank] = true);
        let list_late_ranks = || (0..endpoint.segment.size()).filter(|&world_rank| is_late[world_rank]);
        list_late_ranks().for_each(|world_rank| activity.add_awaited_rank(world_rank));
        (activity.since, activity.updated) =
            ((now.saturating_sub(waited).as_nanos() as u64).max(1), now.as_nanos() as u64);
        activity.publish(endpoint, endpoint.segment.rank(), get_activity_slot());
        if is_stalled && waited >= STALL_NOTICE_DELAY {
            let awaited = self.format_awaited_ranks(id, &list_late_ranks().collect::<Vec<_>>());
            endpoint.report_stall(waited, format_args!("in {activity} for {awaited}"));
        }
    }

    fn format_awaited_ranks(&self, id: OperationId, late_ranks: &[usize]) -> String {
        match self.lock_state().table.get_kind(id) {
            _ if !late_ranks.is_empty() => RankList(late_ranks).to_string(),
            OperationKind::AnyRoot => activity::NO_ROOT.to_owned(),
            _ => "itself".to_owned(),
        }
    }
}
