//! What the program's calls do with a group: start operations, wait for them, or give them up.

use std::time::Duration;

use super::backoff::{Spinner, WaitReason};
use super::endpoint::Background;
use super::table::{InlineOutcome, OperationId, Started, make_not_in_flight_error};
use super::unwind::catch_panic;
use super::wait::EXCLUSIVE_POLLS;
use super::{Group, wait_for_any};
use crate::buffer::{BufferView, Span};
use crate::ops::Call;
use crate::ops::message::{Delivery, Label, Receive, Topic};
use crate::transport::{Channel, Collective, Geometry};
use crate::{Error, ErrorKind, Result};

impl Group {
    /// Starts a collective. If `is_blocking`, a short one usually finishes here, and the result is `None`.
    #[inline(always)]
    pub fn start_collective(&self, call: &Call, is_blocking: bool) -> Result<Option<OperationId>> {
        macro_rules! specialize_for {
            ($($name:ident)*) => {
                match call.collective {
                    $(Collective::$name => {
                        #[inline(never)]
                        fn start(group: &Group, call: &Call, is_blocking: bool) -> Result<Option<OperationId>> {
                            group.try_run_inline(|| Collective::$name, call, is_blocking)
                        }
                        start(self, call, is_blocking)
                    })*
                    Collective::AnyRootBroadcast => self.start_any_root(call).map(Some),
                    _ => self.try_run(call, is_blocking),
                }
            };
        }
        // Any other collective is still correct, but runs in code that is not specialised for it.
        specialize_for!(Barrier Broadcast Gather Scatter Allgather Alltoall Reduce Allreduce ReduceScatter Scan Exscan)
    }

    /// As a closure, `collective` has a type, and so a copy of [`catch_panic`], of its own.
    #[inline(always)]
    fn try_run_inline(
        &self,
        collective: impl Fn() -> Collective,
        call: &Call,
        is_blocking: bool,
    ) -> Result<Option<OperationId>> {
        let (context, mut spinner) = (&self.create_context(), Spinner::default());
        let outcome = self.with_table(
            #[inline(always)]
            |table| {
                table.try_run_inline(
                    collective(),
                    context,
                    call,
                    #[inline(always)]
                    |reason| spinner.retry_on_stack(context, reason, is_blocking),
                )
            },
        );
        match outcome? {
            InlineOutcome::Finished => Ok(None),
            InlineOutcome::Pending(id) => Ok(Some(id)),
            InlineOutcome::Declined => self.try_run(call, is_blocking),
        }
    }

    #[inline(never)]
    fn try_run(&self, call: &Call, is_blocking: bool) -> Result<Option<OperationId>> {
        // A rank that shares its CPU must not spin for a schedule.
        let max_polls = if is_blocking && !self.info().oversubscribed { EXCLUSIVE_POLLS } else { 1 };
        self.with_table(|table| table.try_run(self.endpoint(), call, max_polls))
    }

    #[inline(never)]
    fn start_any_root(&self, call: &Call) -> Result<OperationId> {
        let (endpoint, geometry) = (self.endpoint(), Geometry::ANY_ROOT);
        let open_channel = || {
            let offset = self.membership.alloc(geometry.ring_bytes())?;
            Ok(Channel::new_any_root(&self.create_context(), offset, geometry, endpoint.first_call))
        };
        self.with_table(|table| table.start_any_root(endpoint, call, open_channel))
    }

    /// Starts a send. If `is_blocking`, a short one to one rank usually finishes here.
    #[inline(always)]
    pub fn start_send(
        &self,
        source: BufferView,
        receivers: (&[usize], bool),
        topic: Topic,
        is_blocking: bool,
    ) -> Result<Started> {
        if let ((&[receiver], false), true) = (receivers, is_blocking)
            && self.try_send_inline(source, receiver, topic)?
        {
            return Ok(Started::Finished(Delivery::new(self.info().rank, source.len(), topic)));
        }
        self.enqueue_send(source, receivers, topic).map(Started::Pending)
    }

    #[inline(never)]
    fn try_send_inline(&self, source: BufferView, receiver: usize, topic: Topic) -> Result<bool> {
        self.with_table(
            #[inline(always)]
            |table| Ok(table.try_send_inline(self.endpoint(), source, receiver, topic)),
        )
    }

    #[inline(never)]
    fn enqueue_send(
        &self,
        source: BufferView,
        receivers: (&[usize], bool),
        topic: Topic,
    ) -> Result<OperationId> {
        self.with_table(|table| table.start_send(self.endpoint(), source, receivers, topic))
    }

    /// Starts a receive. If `is_blocking`, that of a short message usually finishes here.
    #[inline(always)]
    pub fn start_receive(&self, receive: Receive, is_blocking: bool) -> Result<Started> {
        if is_blocking && let Some((label, len)) = self.try_receive_inline(&receive)? {
            return Ok(Started::Finished(Delivery::from_label(label, len)));
        }
        self.enqueue_receive(receive).map(Started::Pending)
    }

    #[inline(never)]
    fn try_receive_inline(&self, receive: &Receive) -> Result<Option<(Label, usize)>> {
        let (context, mut spinner) = (&self.create_context(), Spinner::default());
        let should_retry =
            || spinner.retry_on_stack(context, WaitReason::Post, !context.group.oversubscribed);
        self.with_table(
            #[inline(always)]
            |table| Ok(table.try_receive_inline(context.memory, receive, should_retry)),
        )
    }

    #[inline(never)]
    fn enqueue_receive(&self, receive: Receive) -> Result<OperationId> {
        self.with_table(|table| table.start_receive(self.endpoint(), receive))
    }

    /// Advances the request `id`, which has just been started, and leaves the rest to later waits and tests.
    #[inline(never)]
    pub fn continue_in_background(&self, id: OperationId) {
        self.add_to_background();
        self.poll_until_idle(id);
    }

    /// Waits for `id` under the group's own timeout, and collects it.
    #[inline(never)]
    pub fn finish(&self, id: OperationId) -> Result<Delivery> {
        if let Err(wait_error) = wait_for_any(&[(self, id)], None, None) {
            self.fail(wait_error.error);
        }
        self.collect(id)
    }

    /// Cancels `id` if it is a receive that nothing has matched, and returns whether it was.
    pub fn cancel_receive(&self, id: OperationId) -> bool {
        let state = &mut *self.lock_state();
        state.table.is_unmatched(id) && self.remove(state, id).is_none()
    }

    /// Prepares to finish an operation whose request is being dropped, and returns false if that cancelled it.
    /// Aborts it if the thread is unwinding, or if its last wait exceeded `expired_timeout`.
    pub fn abandon(&self, id: OperationId, expired_timeout: Option<Duration>) -> bool {
        if self.cancel_receive(id) {
            return false;
        }
        if std::thread::panicking() && !self.is_ready(id) {
            let rank = self.info().rank;
            let message = format!("rank {rank} panicked with a request in flight");
            self.fail(Error::naming(ErrorKind::PeerDied, [rank], message));
        } else if let Some(timeout) = expired_timeout.filter(|_| !self.poll_until_idle(id)) {
            self.fail(self.make_timeout_error(id, timeout));
        }
        true
    }

    /// Makes this rank the root of an any-root broadcast, with the buffer that `fill` returns.
    pub fn become_root(&self, id: OperationId, fill: impl FnOnce() -> Span) -> Result<()> {
        self.check()?;
        self.poll_until_idle(id);
        self.lock_state().table.claim_root(self.endpoint(), id, None)?;
        let buffer = catch_panic(|| Ok(fill()));
        self.with_table(|table| table.become_root(id, buffer?))?;
        self.poll_until_idle(id);
        Ok(())
    }

    /// As [`Self::become_root`] for the broadcast with this `number`, by a caller that does not hold its request.
    /// The lock is held throughout, since it is all that keeps the buffer alive.
    pub fn become_root_of(&self, number: u64, message: Span) -> Result<()> {
        self.check()?;
        self.advance(true);
        self.with_table(|table| {
            let found = table.list_any_root_numbers().find(|&(_, found)| found == number);
            Ok(found.ok_or_else(make_not_in_flight_error).and_then(|(id, _)| {
                let buffer = table.claim_root(self.endpoint(), id, Some(message.len()))?;
                buffer.copy_from(message);
                table.become_root(id, buffer)
            }))
        })??;
        self.advance(true);
        Ok(())
    }
}
