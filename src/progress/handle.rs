//! The program's references to a group, and closing it when the last one is dropped.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::detached::{Detached, DetachedOperations, EXIT_TIMEOUT, OnFinish};
use super::endpoint::Background;
use super::notifier::Notifier;
use super::state::CloseStage;
use super::unwind::lock;
use super::wait::test_any;
use super::{Group, OperationId};
use crate::{Error, Result};

/// A reference through which the program can start operations: a communicator's or a request's.
#[derive(Clone)]
pub struct GroupHandle {
    pub shared: Arc<Group>,
    open: Arc<OpenGroup>,
}

/// Exists while a group has handles.
struct OpenGroup {
    group: Arc<Group>,
    detached: Arc<DetachedOperations>,
    notifier: Arc<Notifier>,
}

impl GroupHandle {
    /// The first handle of `group`. Every group but the world has a `parent`.
    pub fn new(group: Arc<Group>, parent: Option<&Self>) -> Self {
        let detached = parent.map_or_else(Arc::default, |parent| parent.open.detached.clone());
        detached.open_group_count.fetch_add(1, Relaxed);
        let notifier = parent.map_or_else(Arc::default, |parent| parent.open.notifier.clone());
        Self { shared: group.clone(), open: Arc::new(OpenGroup { group, detached, notifier }) }
    }

    /// Whether `id` can be collected. If not, `waker` is woken once it can, and [`Self::unwatch`] must be called before
    /// `id` is collected, cancelled or detached. Unless it `is_watched` already, it is tested first.
    pub fn poll_ready(&self, id: OperationId, waker: &Waker, is_watched: bool) -> Poll<()> {
        if self.is_ready(id) || !is_watched && test_any(&[(self, id)]).is_some() {
            return Poll::Ready(());
        }
        match self.open.notifier.watch(&self.shared, id, waker).map_err(|error| self.fail(error)) {
            Ok(true) => Poll::Pending,
            Ok(false) | Err(_) => Poll::Ready(()),
        }
    }

    /// Undoes [`Self::poll_ready`], and returns the waker if it is still registered.
    pub fn unwatch(&self, id: OperationId) -> Option<Waker> {
        self.open.notifier.unwatch(self, id)
    }

    /// Lets `id` finish as other requests advance, and then calls `on_finish`.
    pub fn detach(&self, id: OperationId, on_finish: OnFinish) {
        self.open.detached.insert(Detached { group: self.shared.clone(), id, on_finish });
    }

    /// An error once peers may have been told that this rank starts nothing more.
    #[inline]
    pub fn check_not_closing(&self) -> Result<()> {
        match self.try_lock_state()?.close_stage {
            CloseStage::Open => Ok(()),
            _ => Err(Error::invalid(
                "a persistent request cannot be started, since its communicator was closed",
            )),
        }
    }

    /// Waits for the detached operations that peers can still complete, and then until the partners of every
    /// collective have finished it.
    pub fn close(self) -> Result<()> {
        self.check()?;
        let operations = self.open.detached.take_all(|group| std::ptr::eq(group, &*self));
        if !operations.is_empty() {
            request_closing(&self);
        }
        operations.into_iter().for_each(|operation| operation.finish(Group::finish));
        self.finish(self.with_table(|table| Ok(table.start_close()))?).map(drop)
    }
}

fn request_closing(group: &Group) {
    if let stage @ CloseStage::Open = &mut group.lock_state().close_stage {
        *stage = CloseStage::Requested;
    }
    group.publish_closing();
}

impl Deref for GroupHandle {
    type Target = Group;

    #[inline(always)]
    fn deref(&self) -> &Group {
        &self.shared
    }
}

impl Drop for OpenGroup {
    fn drop(&mut self) {
        let is_last = self.detached.open_group_count.fetch_sub(1, AcqRel) == 1;
        if self.group.check_process().is_err() {
            // Operations that cannot be finished must keep their buffers.
            return std::mem::forget(self.detached.clone());
        }
        if lock(&self.detached.operations).iter().any(|operation| Arc::ptr_eq(&operation.group, &self.group))
        {
            request_closing(&self.group);
        }
        if is_last {
            self.notifier.stop(self.group.endpoint());
            let timeout = if std::thread::panicking() { Duration::ZERO } else { EXIT_TIMEOUT };
            self.detached.terminate(Instant::now() + timeout);
        }
    }
}
