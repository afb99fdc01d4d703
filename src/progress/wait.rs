//! The wait loop, which polls operations and does what [`Backoff`] decides.
//!
//! The clock, liveness checks and the program's callbacks are used only after a short spin without progress.

use std::mem::DropGuard;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::backoff::{Backoff, WaitAction, WaitPolicy, WaitReason};
use super::endpoint::{Endpoint, list_endpoints};
use super::group::{Group, MAX_NONBLOCKING_POLLS, Poll};
use super::stall::get_activity_slot;
use super::table::{OperationId, OperationKind};
use super::unwind::{catch_panic, is_in_progress_callback, run_as_progress_callback};
use crate::reduce::check_not_in_reduction;
use crate::sys::stopwatch::Stopwatch;
use crate::transport::StepContext;
use crate::transport::activity::Activity;
use crate::{Error, Result};

/// Idle polls of a wait in which it attends to nothing else, unless it yields.
pub(super) const EXCLUSIVE_POLLS: u32 = 128;
/// Idle polls between polls of this rank's other requests.
const POLLS_PER_OTHER_REQUESTS: u32 = 16;
/// Idle polls between reads of the clock, since other requests may keep the thread from ever yielding.
const POLLS_PER_CLOCK_READ: u32 = 512;
/// A wait runs no liveness check before this.
const FIRST_CHECK_DELAY: Duration = Duration::from_millis(1);
/// The bounds of a sleep while other jobs have work, which does not wake this job's doorbell.
const MULTI_JOB_SLEEP_BOUNDS: (Duration, Duration) = (Duration::from_micros(50), Duration::from_millis(2));
/// A check of very many operations may take longer than the check interval. The next one then starts only after
/// this multiple of its duration, so that polling continues.
pub const CHECK_SPACING: u32 = 5;

/// Set while exit handlers run. The program's callbacks may rely on what has been torn down by then.
pub(super) static IS_PROCESS_EXITING: AtomicBool = AtomicBool::new(false);

/// An operation, with the group whose table holds it.
pub type Awaited<'a> = (&'a Group, OperationId);

/// Why a wait ended with nothing ready.
pub struct WaitError {
    pub error: Error,
    /// The entry whose group has failed with `error`.
    pub expired: Option<usize>,
}

impl From<Error> for WaitError {
    fn from(error: Error) -> Self {
        Self { error, expired: None }
    }
}

/// The times of a wait that has outlasted its first spin.
struct Timing {
    stopwatch: Stopwatch,
    /// How long earlier waits for the same request have lasted.
    earlier_wait_time: Duration,
    next_check: Duration,
    /// The shortest timeout, with the entry whose group has it, unless it is the wait's own.
    timeout: Option<(Duration, Option<usize>)>,
}

/// One thread's wait for any of `entries`. The progress thread has none.
struct Wait<'a> {
    endpoint: &'a Endpoint,
    entries: &'a [Awaited<'a>],
    timeout: Option<Duration>,
    /// Called whenever it checks on the peers. An error ends the wait.
    on_check: Option<&'a mut dyn FnMut() -> Result<()>>,
    timing: Option<Timing>,
    is_published: bool,
}

impl Wait<'_> {
    /// The one wait loop. `poll` gives the result, or else the reason for waiting unless it made progress.
    #[inline]
    fn run(
        &mut self,
        mut policy: WaitPolicy,
        mut poll: impl FnMut(bool) -> Result<usize, Option<WaitReason>>,
    ) -> Result<usize, WaitError> {
        let endpoint = self.endpoint;
        let group = self.entries.first().map_or(&*endpoint.world, |entry| entry.0.info());
        let context = StepContext::new(endpoint, group);
        let is_suppressed =
            || self.entries.is_empty() || is_in_progress_callback() || IS_PROCESS_EXITING.load(Relaxed);
        let host_callback = endpoint.callbacks.progress.as_ref().filter(|_| !is_suppressed());
        // A host has no doorbell, so the rank polls as the host itself does.
        host_callback.inspect(|_| policy.awake_duration = Duration::MAX);
        let mut backoff = DropGuard::new(Backoff::default(), |mut backoff| backoff.finish(endpoint));
        let (mut action, mut idle_count, mut has_other_jobs) = (WaitAction::Spin, 0u32, false);
        loop {
            let polls_all = action == WaitAction::PollAll;
            let mut reason = match poll(polls_all) {
                Ok(index) => return Ok(index),
                Err(reason) => reason,
            };
            idle_count = idle_count.wrapping_add(reason.is_some().into());
            let is_exclusive = reason.is_none() || action == WaitAction::Spin && idle_count < EXCLUSIVE_POLLS;
            if !is_exclusive && let Some(callback) = host_callback {
                // The callback may wait for something that needs this operation.
                self.entries[0].0.add_to_background();
                run_as_progress_callback(|| callback())?;
            }
            let is_due = action != WaitAction::Spin || idle_count.is_multiple_of(POLLS_PER_OTHER_REQUESTS);
            if !is_exclusive && is_due {
                let (made_progress, other_jobs) =
                    (endpoint.advance_requests(polls_all), endpoint.advance_other_jobs());
                reason = reason.filter(|_| !made_progress && other_jobs != Some(true));
                has_other_jobs = other_jobs.is_some();
            }
            action = match reason {
                Some(reason) => backoff.step(&context, &policy, reason, || self.read_clock().1),
                None => backoff.reset(),
            };
            // A callback may take any time.
            let is_slow = host_callback.is_some() || idle_count.is_multiple_of(POLLS_PER_CLOCK_READ);
            match action {
                WaitAction::Park(offset, value) => self.park(offset, value, has_other_jobs)?,
                WaitAction::Yield => std::thread::yield_now(),
                WaitAction::Spin | WaitAction::PollAll => {}
            }
            if !is_exclusive && (is_slow || action == WaitAction::Yield && self.timing.is_some()) {
                self.check_if_due()?;
            }
        }
    }

    /// The duration of this wait, and of all waits for its first entry.
    #[inline(never)]
    fn read_clock(&mut self) -> (Duration, Duration) {
        let timing = self.timing.get_or_insert_with(|| {
            let get_timeout =
                |(index, (group, _)): (usize, &Awaited)| Some((group.lock_state().timeout?, Some(index)));
            let group_timeout = self.entries.iter().enumerate().filter_map(get_timeout).min();
            let earlier = self.entries.first().map(|(group, id)| group.get_time_waited(*id));
            let timeout = self.timeout.map(|limit| (limit, None)).or(group_timeout);
            Timing {
                stopwatch: Stopwatch::start(),
                earlier_wait_time: earlier.unwrap_or_default(),
                next_check: FIRST_CHECK_DELAY,
                timeout,
            }
        });
        let waited = timing.stopwatch.read();
        (waited, timing.earlier_wait_time + waited)
    }

    /// Runs the checks if they are due. Returns false if the entries should be polled again at once.
    fn check_if_due(&mut self) -> Result<bool, WaitError> {
        let (waited, total) = self.read_clock();
        let timing =
            self.timing.as_ref().filter(|timing| waited >= timing.next_check && !self.entries.is_empty());
        let Some(&Timing { timeout, .. }) = timing else { return Ok(true) };
        let is_quiet = self.check(waited, total, timeout)?;
        let interval = self.endpoint.get_check_interval().max((self.read_clock().0 - waited) * CHECK_SPACING);
        let next_check = timeout.map_or(Duration::MAX, |(limit, _)| limit).min(waited + interval);
        self.timing.iter_mut().for_each(|timing| timing.next_check = next_check);
        Ok(is_quiet)
    }

    /// Checks on the peers, the timeout and the program's interrupt.
    #[cold]
    fn check(
        &mut self,
        waited: Duration,
        total: Duration,
        timeout: Option<(Duration, Option<usize>)>,
    ) -> Result<bool, WaitError> {
        let (endpoint, entries, (first, id)) = (self.endpoint, self.entries, self.entries[0]);
        if Group::check_liveness(entries, true) {
            return Ok(false);
        }
        match timeout {
            Some((limit, Some(index))) if waited >= limit => {
                let (group, id) = entries[index];
                let error = group.fail(group.make_timeout_error(id, limit));
                return Err(WaitError { error, expired: Some(index) });
            }
            Some((limit, None)) if waited >= limit => {
                first.lock_state().stalls.entry(id).or_default().time_waited = total;
                return Err(first.make_timeout_error(id, limit).into());
            }
            None if endpoint.callbacks.progress.is_none()
                && let Some(error) = Group::find_self_deadlock(entries, waited) =>
            {
                return Err(WaitError { error: first.fail(error), expired: Some(0) });
            }
            _ => {}
        }
        let interrupt = endpoint.callbacks.interrupt.as_ref().filter(|_| !IS_PROCESS_EXITING.load(Relaxed));
        interrupt.map_or(Ok(()), |interrupt| catch_panic(|| interrupt()))?;
        self.on_check.iter_mut().try_for_each(|on_check| on_check())?;
        endpoint.iter_background().for_each(|work| work.check_peers());
        // A program that polls for a message with timeouts has not stalled.
        let is_stalled =
            self.timeout.is_none() || first.lock_state().table.get_kind(id) != OperationKind::Message;
        first.publish_wait(id, total, is_stalled);
        self.is_published = true;
        endpoint.reclaim_memory();
        Ok(true)
    }

    /// Runs the checks, since a failure or a signal may have ended the last sleep, and then sleeps.
    #[cold]
    fn park(&mut self, offset: usize, value: u64, has_other_jobs: bool) -> Result<(), WaitError> {
        let (waited, interval) = (self.read_clock().0, self.endpoint.get_check_interval());
        self.timing.iter_mut().for_each(|timing| timing.next_check = waited);
        if self.check_if_due()?
            && let Some(timing) = &mut self.timing
        {
            let (shortest, longest) = MULTI_JOB_SLEEP_BOUNDS;
            let duration = if has_other_jobs { (waited / 16).clamp(shortest, longest) } else { interval };
            let duration =
                duration.min(timing.timeout.map_or(Duration::MAX, |(limit, _)| limit.saturating_sub(waited)));
            timing.stopwatch.expect_sleep(duration);
            // The check before the next sleep comes first.
            timing.next_check = timing.next_check.saturating_add(interval);
            self.endpoint.segment.futex_wait(offset, value, duration);
        }
        Ok(())
    }
}

impl Drop for Wait<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.is_published {
            Activity::clear_slot(self.endpoint, self.endpoint.segment.rank(), get_activity_slot());
        }
    }
}

/// Polls each group once. Returns the first ready entry, or else the reason for waiting unless it made progress.
#[inline]
fn poll_entries(entries: &[Awaited], polls_all: bool) -> Result<usize, Option<WaitReason>> {
    let mut reason = Some(WaitReason::Other);
    for (index, &(group, id)) in entries.iter().enumerate() {
        let was_polled = entries[..index].iter().rev().take(4).any(|entry| std::ptr::eq(group, entry.0));
        match if was_polled { Poll::Idle(WaitReason::Other) } else { group.poll(id, polls_all) } {
            Poll::Ready => return Ok(index),
            _ if was_polled && group.is_ready(id) => return Ok(index),
            Poll::Progressed => reason = None,
            Poll::Idle(own_reason) => reason = reason.map(|_| own_reason),
        }
    }
    Err(reason)
}

/// Waits until one of `entries`, of which there is at least one, can be collected. `timeout` replaces the groups'
/// own. Calls `on_check` whenever it checks on the peers; an error from that ends the wait.
#[inline]
pub fn wait_for_any<'a>(
    entries: &'a [Awaited<'a>],
    timeout: Option<Duration>,
    on_check: Option<&'a mut dyn FnMut() -> Result<()>>,
) -> Result<usize, WaitError> {
    let endpoint = entries[0].0.endpoint();
    let policy =
        if endpoint.segment.oversubscribed() { WaitPolicy::OVERSUBSCRIBED } else { WaitPolicy::DEDICATED };
    let mut wait = Wait { endpoint, entries, timeout, on_check, timing: None, is_published: false };
    wait.run(policy, |polls_all| poll_entries(entries, polls_all))
}

/// Advances the rank's requests until `should_stop`, which is called after every pass and every sleep, returns true.
/// It does not spin, since the computing thread needs the CPU.
pub fn run_progress_loop(endpoint: &Endpoint, mut should_stop: impl FnMut() -> bool) {
    let mut wait =
        Wait { endpoint, entries: &[], timeout: None, on_check: None, timing: None, is_published: false };
    _ = wait.run(WaitPolicy::PARK, |_| if should_stop() { Ok(0) } else { Err(Some(WaitReason::Other)) });
}

/// Advances every request of the process while that makes progress, within a bound.
pub fn advance_all() {
    if check_not_in_reduction().is_ok() {
        for endpoint in list_endpoints() {
            (0..MAX_NONBLOCKING_POLLS).find(|_| !endpoint.advance_requests(false));
        }
    }
}

/// The index of an entry that can be collected, if there is one after a bounded amount of work. Advances all
/// other requests too.
pub fn test_any(entries: &[Awaited]) -> Option<usize> {
    let &(first, id) = entries.first()?;
    let is_first_ready = first.poll_until_idle(id);
    first.endpoint().advance_requests(false);
    first.endpoint().advance_other_jobs();
    if is_first_ready { Some(0) } else { poll_entries(entries, false).ok().or_else(|| check_tested(entries)) }
}

/// Checks on the peers of those `entries` that are unfinished. An error if the group of one has failed.
pub fn check_peers(mut entries: Vec<Awaited>) -> Result<()> {
    entries.retain(|(group, id)| group.check().is_err() || !group.is_ready(*id));
    Group::check_liveness(&entries, false);
    entries.iter().try_for_each(|(group, _)| group.check())
}

/// Checks on the peers and timeouts of entries that a test has found unfinished. Returns one that has failed.
pub fn check_tested(entries: &[Awaited]) -> Option<usize> {
    Group::check_liveness(entries, false);
    entries.iter().for_each(|&(group, id)| group.record_test(id));
    entries.iter().position(|(group, _)| group.failure.get().is_some())
}
