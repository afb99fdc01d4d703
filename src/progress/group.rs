//! One rank's side of a group: its lock, polling under it, and the one path by which operations complete.

use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use super::backoff::WaitReason;
use super::endpoint::{Background, Endpoint};
use super::membership::Membership;
use super::state::State;
use super::table::{OperationId, OperationTable};
use super::unwind::catch_panic;
use crate::ops::Tuning;
use crate::ops::message::Delivery;
use crate::reduce::check_not_in_reduction;
use crate::sys::biased::{BiasedMutex, Guard};
use crate::transport::activity::Activity;
use crate::transport::status::{self, CloseReason};
use crate::transport::{Channel, Geometry, GroupInfo, Partners, StepContext, doorbell};
use crate::{Error, ErrorKind, Result};

/// The most polls that a non-blocking call makes while they make progress.
pub(super) const MAX_NONBLOCKING_POLLS: usize = 64;

/// The outcome of one poll.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Poll {
    Ready,
    Progressed,
    Idle(WaitReason),
}

/// It is closed when its handles and its detached operations are gone.
pub struct Group {
    pub membership: Arc<Membership>,
    state: BiasedMutex<State>,
    /// Set once the failure is published and no peer writes to this rank's buffers.
    pub(super) failure: OnceLock<Error>,
    weak_self: Weak<Self>,
}

impl Group {
    pub fn new(
        membership: Arc<Membership>,
        geometry: Geometry,
        tuning: Tuning,
        timeout: Option<Duration>,
    ) -> Arc<Self> {
        let channel = Channel::new_main(&membership.info, geometry, membership.endpoint.first_call);
        let table = OperationTable::new(membership.info.clone(), channel, tuning);
        let (state, failure) = (BiasedMutex::new(State::new(table, timeout)), OnceLock::new());
        Arc::new_cyclic(|weak_self| Self { membership, state, failure, weak_self: weak_self.clone() })
    }

    #[inline]
    pub fn endpoint(&self) -> &Endpoint {
        &self.membership.endpoint
    }

    #[inline]
    pub fn info(&self) -> &GroupInfo {
        &self.membership.info
    }

    #[inline]
    pub(super) fn create_context(&self) -> StepContext<'_, Endpoint> {
        self.membership.create_context()
    }

    /// Only where [`Self::check_process`] has succeeded.
    #[inline]
    pub fn lock_state(&self) -> Guard<'_, State> {
        self.state.lock()
    }

    #[inline]
    pub fn try_lock_state(&self) -> Result<Guard<'_, State>> {
        self.check_process().map(|()| self.lock_state())
    }

    /// An error where the locks cannot be taken: in a forked child, and inside a user's reduction.
    #[inline(always)]
    pub fn check_process(&self) -> Result<()> {
        if self.endpoint().segment.is_inherited() {
            let message = "a communicator cannot be used in a forked child; the child must join a new job";
            return Err(Error::new(ErrorKind::Forked, message));
        }
        check_not_in_reduction()
    }

    /// The error that every call returns, if the group has failed or this is a forked child.
    #[inline(always)]
    pub fn check(&self) -> Result<()> {
        self.check_process()?;
        self.failure.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Runs `action` on the table, unless the group has failed. An error fails it, so that its peers do not wait.
    #[inline(always)]
    pub(super) fn with_table<T>(&self, action: impl FnOnce(&mut OperationTable) -> Result<T>) -> Result<T> {
        let mut state = self.try_lock_state()?;
        let outcome = match &state.first_error {
            Some(error) => Err(error.clone()),
            None => catch_panic(
                #[inline(always)]
                || action(&mut state.table),
            ),
        };
        // The table is marked as failed before another thread can get the lock and advance it.
        let outcome = outcome.map_err(|error| state.first_error.get_or_insert(error).clone());
        drop(state);
        outcome.map_err(|error| self.fail(error))
    }

    /// Advances the table once, unless the group has failed. Returns whether that made progress.
    #[inline]
    fn advance_table(&self, state: &mut State, awaited: Option<OperationId>, polls_all: bool) -> bool {
        state.first_error.is_none() && {
            let outcome = catch_panic(|| state.table.advance(self.endpoint(), awaited, polls_all));
            outcome.map_err(|error| state.first_error = Some(error)).unwrap_or(true)
        }
    }

    /// Advances the group once, starting with `id`.
    #[inline]
    pub(super) fn poll(&self, id: OperationId, polls_all: bool) -> Poll {
        let state = &mut *self.lock_state();
        match self.advance_table(state, Some(id), polls_all) {
            _ if state.is_ready(id) => Poll::Ready,
            true => Poll::Progressed,
            false if self.info().oversubscribed => {
                Poll::Idle(state.table.get_wait_reason(&self.create_context(), id))
            }
            false => Poll::Idle(WaitReason::Other),
        }
    }

    /// Polls while that makes progress, within a bound. Returns whether `id` is ready.
    pub(super) fn poll_until_idle(&self, id: OperationId) -> bool {
        (0..MAX_NONBLOCKING_POLLS).map(|_| self.poll(id, false)).find(|&poll| poll != Poll::Progressed)
            == Some(Poll::Ready)
    }

    /// Makes every wait and test of the process advance this group, until it is idle.
    pub(super) fn add_to_background(&self) {
        // The lock is held, so that no other thread removes the group before it is listed.
        let mut state = self.lock_state();
        if !std::mem::replace(&mut state.is_in_background, true) {
            self.endpoint().edit_background(|list| list.push(self.weak_self.clone()));
        }
    }

    /// Whether [`Self::collect`] may be called, without advancing anything.
    pub fn is_ready(&self, id: OperationId) -> bool {
        self.lock_state().is_ready(id)
    }

    /// Removes `id`, after which a new operation may reuse it.
    #[inline]
    pub(super) fn remove(&self, state: &mut State, id: OperationId) -> Option<Result<Delivery>> {
        if !(state.stalls.is_empty() && state.scoped.is_empty()) {
            state.scoped.remove(&id);
            self.forget_stall(state, id);
        }
        state.table.remove(id)
    }

    pub(super) fn forget_stall(&self, state: &mut State, id: OperationId) {
        if let Some((_, slot)) = state.stalls.remove(&id).and_then(|stall| stall.published) {
            Activity::clear_slot(self.endpoint(), self.endpoint().segment.rank(), slot);
        }
    }

    /// Frees a ready operation's entry and returns its result. The caller may then reuse its buffers.
    #[inline]
    pub fn collect(&self, id: OperationId) -> Result<Delivery> {
        let mut state = self.lock_state();
        self.remove(&mut state, id).unwrap_or_else(|| {
            let message = format!("an operation of rank {} was aborted before completion", self.info().rank);
            Err(self.fail_from(state, Error::invalid(message)))
        })
    }

    /// Marks the table as failed before another thread can get the lock and advance it.
    #[cold]
    fn fail_from(&self, mut state: Guard<State>, error: Error) -> Error {
        let error = state.first_error.get_or_insert(error).clone();
        drop(state);
        self.fail(error)
    }
}

impl Background for Group {
    fn advance(&self, polls_all: bool) -> bool {
        let mut state = self.lock_state();
        let made_progress = self.advance_table(&mut state, None, polls_all);
        let is_idle = state.table.is_idle() || state.first_error.is_some();
        if is_idle && std::mem::take(&mut state.is_in_background) {
            self.endpoint().remove_background(self);
        }
        if let Some(error) = state.first_error.clone() {
            self.fail_from(state, error);
        }
        made_progress
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let endpoint = self.endpoint();
        if endpoint.segment.is_inherited() {
            return;
        }
        if self.lock_state().is_in_background {
            endpoint.remove_background(self);
        }
        self.lock_state().table.discard_messages(endpoint);
        if self.failure.get().is_none() {
            let (panicking, first_dead_rank) =
                (std::thread::panicking(), endpoint.first_dead_rank.get().copied());
            status::publish_close(&self.create_context(), CloseReason { panicking, first_dead_rank });
            doorbell::wake_partners(&self.create_context(), Partners::All);
        }
    }
}
