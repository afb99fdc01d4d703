//! The thread that advances a rank's awaited operations, and wakes the [`Waker`] of each that becomes ready.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::endpoint::Endpoint;
use super::group::Group;
use super::stall::get_activity_slot;
use super::table::{OperationId, OperationKind};
use super::unwind::{catch_panic, lock};
use super::wait::run_progress_loop;
use crate::sys::stopwatch::Stopwatch;
use crate::sys::thread::spawn_with_signals_blocked;
use crate::transport::activity::Activity;
use crate::transport::{Partners, StepContext, doorbell};
use crate::{Error, Result};

/// A check visits every watch. The next one starts no earlier than this multiple of its duration, which bounds the
/// CPU share of a notifier with many idle operations.
const CHECK_SPACING: u32 = 50;
/// How long [`Notifier::stop`] waits for the thread, whose current waker may need a lock that the caller holds.
const JOIN_TIMEOUT: Duration = Duration::from_secs(1);
const JOIN_POLL_INTERVAL: Duration = Duration::from_micros(50);

/// The registration of one awaited operation.
struct Watch {
    waker: Waker,
    /// Measures the wait against the group's timeout.
    stopwatch: Stopwatch,
}

/// A group with at least one watch. Its table logs the operations that finish.
struct WatchedGroup {
    /// Each watch belongs to a request, which holds the group open in any case.
    group: Arc<Group>,
    watches: BTreeMap<OperationId, Watch>,
}

#[derive(Default)]
struct NotifierState {
    /// By group id.
    groups: BTreeMap<u64, WatchedGroup>,
    thread: Option<JoinHandle<()>>,
    is_stopping: bool,
}

/// One rank's awaited operations. The first starts the thread.
///
/// A watch must be removed before its operation is collected, so whoever holds the lock may poll every watched
/// operation. The lock is taken before a group's. Wakers are cloned, woken and dropped outside both, since they run
/// the program's code, which may drop a request.
#[derive(Default)]
pub(super) struct Notifier(Mutex<NotifierState>);

impl Notifier {
    /// Has `waker` woken once `id` is ready, in place of any earlier one. Returns false if `id` is ready already.
    pub fn watch(self: &Arc<Self>, group: &Arc<Group>, id: OperationId, waker: &Waker) -> Result<bool> {
        // Declared before the guard, so that it is dropped after it.
        let mut waker = waker.clone();
        let mut state = lock(&self.0);
        if state.thread.is_none() {
            let (notifier, endpoint) = (self.clone(), group.membership.endpoint.clone());
            let thread = spawn_with_signals_blocked("shmcoll-notify", move || notifier.run(&endpoint));
            state.thread = Some(thread.map_err(|cause| Error::system("start the notifier thread", cause))?);
        }
        let mut group_state = group.lock_state();
        if group_state.is_ready(id) {
            return Ok(false);
        }
        group_state.table.finished_log.get_or_insert_default();
        drop(group_state);
        if state.groups.is_empty() {
            state.thread.iter().for_each(|thread| thread.thread().unpark());
        }
        let create_entry = || WatchedGroup { group: group.clone(), watches: BTreeMap::new() };
        let watches = &mut state.groups.entry(group.info().id).or_insert_with(create_entry).watches;
        match watches.get_mut(&id) {
            Some(watch) => std::mem::swap(&mut watch.waker, &mut waker),
            None => _ = watches.insert(id, Watch { waker, stopwatch: Stopwatch::start() }),
        }
        Ok(true)
    }

    /// Removes the watch of `id`, and returns its waker unless that has been taken to be woken.
    pub fn unwatch(&self, group: &Group, id: OperationId) -> Option<Waker> {
        let groups = &mut lock(&self.0).groups;
        let watched = groups.get_mut(&group.info().id)?;
        let watch = watched.watches.remove(&id)?;
        if watched.watches.is_empty() {
            group.lock_state().table.finished_log = None;
            groups.remove(&group.info().id);
        }
        Some(watch.waker)
    }

    /// Ends the thread, and joins it unless it is the caller or outlasts [`JOIN_TIMEOUT`].
    pub fn stop(&self, endpoint: &Endpoint) {
        let mut state = lock(&self.0);
        state.is_stopping = true;
        let Some(thread) = state.thread.take() else { return };
        drop(state);
        thread.thread().unpark();
        doorbell::wake_partners(&StepContext::new(endpoint, &endpoint.world), Partners::Empty);
        if thread.thread().id() == thread::current().id() {
            return;
        }
        let deadline = Instant::now() + JOIN_TIMEOUT;
        while !thread.is_finished() && Instant::now() < deadline {
            thread::sleep(JOIN_POLL_INTERVAL);
        }
        if thread.is_finished() {
            _ = thread.join();
        }
    }

    fn run(&self, endpoint: &Endpoint) {
        while !lock(&self.0).is_stopping {
            let outcome = catch_panic(|| {
                self.run_until_idle(endpoint);
                Ok(())
            });
            Activity::clear_slot(endpoint, endpoint.segment.rank(), get_activity_slot());
            let state = lock(&self.0);
            if let Err(error) = outcome {
                state.groups.values().for_each(|watched| _ = watched.group.fail(error.clone()));
            }
            // Off the doorbell, it has no timer and costs the peers no fences.
            if state.groups.is_empty() && !state.is_stopping {
                drop(state);
                thread::park();
            }
        }
    }

    /// Runs the wait loop until the notifier is stopped, or a check finds that the rank has no unfinished operation.
    fn run_until_idle(&self, endpoint: &Endpoint) {
        // A little early, so that a sleep of one interval never just misses a check.
        let interval = endpoint.get_check_interval() * 3 / 4;
        let (mut next_check, mut spacing) = (Instant::now() + interval, interval);
        run_progress_loop(endpoint, || {
            let (start, mut is_idle) = (Instant::now(), false);
            if start >= next_check {
                is_idle = !self.check_watches(endpoint, spacing + endpoint.get_check_interval())
                    && endpoint.iter_background().next().is_none();
                endpoint.iter_background().for_each(|work| work.check_peers());
                endpoint.reclaim_memory();
                spacing = interval.max((start.elapsed() * CHECK_SPACING).min(Duration::from_secs(1)));
                next_check = Instant::now() + spacing;
            }
            let (mut state, mut wakers) = (lock(&self.0), Vec::new());
            state.groups.retain(|_, watched| watched.take_ready_wakers(&mut wakers));
            let should_return = is_idle || state.is_stopping;
            drop(state);
            wakers.into_iter().for_each(wake);
            should_return
        });
    }

    /// Checks every group, `expected_gap` after the previous check at most. Returns whether there is any.
    fn check_watches(&self, endpoint: &Endpoint, expected_gap: Duration) -> bool {
        let groups = &mut lock(&self.0).groups;
        let longest_waits = groups.values_mut().filter_map(|watched| watched.check(expected_gap));
        match longest_waits.max_by_key(|&(waited, ..)| waited) {
            Some((waited, group, id)) => {
                // A task may await a message indefinitely while others work.
                let is_stalled = group.lock_state().table.get_kind(id) != OperationKind::Message;
                group.publish_wait(id, waited, is_stalled);
            }
            None => Activity::clear_slot(endpoint, endpoint.segment.rank(), get_activity_slot()),
        }
        !groups.is_empty()
    }
}

impl WatchedGroup {
    /// Moves the wakers of ready operations to `wakers`. Returns whether any watch remains.
    fn take_ready_wakers(&mut self, wakers: &mut Vec<Waker>) -> bool {
        let table = &mut self.group.lock_state().table;
        if self.group.failure.get().is_some() {
            wakers.extend(std::mem::take(&mut self.watches).into_values().map(|watch| watch.waker));
        }
        for id in table.finished_log.take().into_iter().flatten() {
            // A logged operation may have been collected, and its id reused.
            if self.watches.contains_key(&id) && table.is_finished(id) {
                wakers.extend(self.watches.remove(&id).map(|watch| watch.waker));
            }
        }
        table.finished_log = (!self.watches.is_empty()).then(Vec::new);
        !self.watches.is_empty()
    }

    /// Fails the group for a dead peer, a mismatch or its timeout. Returns its longest wait.
    fn check(&mut self, expected_gap: Duration) -> Option<(Duration, &Group, OperationId)> {
        let (group, state) = (&*self.group, self.group.lock_state());
        let entries: Vec<_> =
            self.watches.keys().filter(|&&id| !state.is_ready(id)).map(|&id| (group, id)).collect();
        let timeout = state.timeout;
        drop(state);
        Group::check_liveness(&entries, true);
        let read_stopwatch = |(&id, watch): (&OperationId, &mut Watch)| {
            watch.stopwatch.expect_sleep(expected_gap);
            (watch.stopwatch.read(), id)
        };
        let (waited, id) = self.watches.iter_mut().map(read_stopwatch).max()?;
        if group.is_ready(id) {
            return None;
        }
        if let Some(timeout) = timeout.filter(|&timeout| waited >= timeout) {
            group.fail(group.make_timeout_error(id, timeout));
        }
        Some((waited, group, id))
    }
}

/// Wakes `waker`. A panic in it must neither end the notifier nor unwind past buffers that are in use.
pub fn wake(waker: Waker) {
    _ = catch_panic(|| {
        waker.wake();
        Ok(())
    });
}
