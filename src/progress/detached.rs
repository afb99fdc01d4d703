//! Operations whose requests have been dropped, and which finish as other requests advance.

use std::cell::Cell;
use std::collections::VecDeque;
use std::mem::DropGuard;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Once};
use std::time::{Duration, Instant};

use super::endpoint::{Background, list_endpoints};
use super::unwind::{catch_panic, lock, run_as_progress_callback};
use super::wait::{IS_PROCESS_EXITING, check_peers, wait_for_any};
use super::{Group, OperationId};
use crate::ops::message::Delivery;
use crate::{Error, ErrorKind, Result};

/// How long a rank that exits without closing waits for all its detached operations together.
pub(super) const EXIT_TIMEOUT: Duration = Duration::from_secs(3);
/// Each poll checks at most this many unfinished operations, so that its cost does not grow with their number.
const MAX_UNFINISHED_PER_POLL: usize = 4;

/// Owns the operation's buffers. It runs outside every lock, on any thread that waits or tests.
pub type OnFinish = Box<dyn FnOnce(&Group, Result<Delivery>) + Send>;

pub(super) struct Detached {
    pub group: Arc<Group>,
    pub id: OperationId,
    pub on_finish: OnFinish,
}

impl Detached {
    /// Collects the operation through `collect`, and reports its outcome.
    pub fn finish(self, collect: fn(&Group, OperationId) -> Result<Delivery>) {
        let outcome = collect(&self.group, self.id);
        let callback = || {
            (self.on_finish)(&self.group, outcome);
            Ok(())
        };
        _ = run_as_progress_callback(callback).map_err(|error| self.group.fail(error));
    }
}

/// One rank's detached operations. They keep their groups alive until the rank's last handle is dropped.
#[derive(Default)]
pub(super) struct DetachedOperations {
    /// Whoever holds the lock, or has taken an operation out, may poll and collect it. This is background work
    /// exactly while there are any.
    pub operations: Mutex<VecDeque<Detached>>,
    /// The groups that still have a handle.
    pub open_group_count: AtomicUsize,
}

impl DetachedOperations {
    pub fn insert(self: &Arc<Self>, operation: Detached) {
        static EXIT_HANDLER: Once = Once::new();
        EXIT_HANDLER.call_once(|| crate::sys::exit::register_handler(finish_before_exit));
        let mut operations = lock(&self.operations);
        if operations.is_empty() {
            // In front, so that it is advanced after the groups.
            operation.group.endpoint().edit_background(|list| list.insert(0, Arc::<Self>::downgrade(self)));
        }
        operations.push_back(operation);
        drop(operations);
        self.advance(false);
    }

    fn take_finished(&self) -> Option<Detached> {
        let mut operations = self.operations.try_lock().ok()?;
        for _ in 0..operations.len().min(MAX_UNFINISHED_PER_POLL) {
            if let Some(finished) =
                operations.pop_front_if(|operation| operation.group.is_ready(operation.id))
            {
                return Some(finished).inspect(|finished| self.update_background(&operations, finished));
            }
            operations.rotate_left(1);
        }
        None
    }

    fn update_background(&self, remaining: &VecDeque<Detached>, taken: &Detached) {
        if remaining.is_empty() {
            taken.group.endpoint().remove_background(self);
        }
    }

    pub fn take_all(&self, predicate: impl Fn(&Group) -> bool) -> VecDeque<Detached> {
        let mut operations = lock(&self.operations);
        let (selected, others): (VecDeque<_>, _) =
            operations.drain(..).partition(|operation| predicate(&operation.group));
        *operations = others;
        selected.front().inspect(|taken| self.update_background(&operations, taken));
        selected
    }
}

impl Background for DetachedOperations {
    fn advance(&self, _: bool) -> bool {
        // Callbacks that detach or test would otherwise recurse once for each finished operation.
        thread_local!(static IS_COLLECTING: Cell<bool> = const { Cell::new(false) });
        if !IS_COLLECTING.replace(true) {
            let _restore = DropGuard::new((), |()| IS_COLLECTING.set(false));
            std::iter::from_fn(|| self.take_finished())
                .for_each(|operation| operation.finish(Group::collect));
        }
        false
    }

    fn check_peers(&self) {
        if let Ok(operations) = self.operations.try_lock() {
            _ = check_peers(operations.iter().map(|operation| (&*operation.group, operation.id)).collect());
        }
    }

    fn terminate(&self, deadline: Instant) {
        for operation in self.take_all(|_| true) {
            let (group, timeout) = (&*operation.group, deadline.saturating_duration_since(Instant::now()));
            if wait_for_any(&[(group, operation.id)], Some(timeout), None).is_err() {
                let (rank, activity) = (group.info().rank, group.describe(operation.id, |_| {}));
                let message = format!(
                    "rank {rank} left without closing its communicator, with a detached {activity} unfinished"
                );
                group.fail(Error::naming(ErrorKind::PeerDied, [rank], message));
            }
            operation.finish(Group::collect);
        }
    }
}

/// Terminates every detached operation of the process now, failing the communicators of those that are unfinished.
pub fn abort_detached() {
    terminate_in_all_jobs(Instant::now());
}

extern "C" fn finish_before_exit() {
    IS_PROCESS_EXITING.store(true, Relaxed);
    terminate_in_all_jobs(Instant::now() + EXIT_TIMEOUT);
}

fn terminate_in_all_jobs(deadline: Instant) {
    _ = catch_panic(|| {
        crate::reduce::check_not_in_reduction()?;
        list_endpoints()
            .for_each(|endpoint| endpoint.iter_background().for_each(|work| work.terminate(deadline)));
        Ok(())
    });
}
