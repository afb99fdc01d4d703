//! Non-blocking and persistent operations.

use std::fmt;
use std::time::Duration;

use super::completion::sealed::{self, AccessToken, RequestState};
use super::pending::{Handle, Ownership, PendingOperation, PinnedBuffers};
use super::{Communicator, Op, RootClaim, Status, test_all, wait_any_timeout};
use crate::buffer::Buffer;
use crate::progress::{Started, make_not_in_flight_error};
use crate::{Error, Result};

/// An operation in flight, which holds its buffers `B` until it returns them.
///
/// It advances whenever any thread of this rank waits or tests. Forgetting it leaks the buffers and keeps the rank
/// in its group. Awaiting it gives what [`Self::wait`] does: see [`RequestFuture`](crate::RequestFuture).
///
/// # Dropping
///
/// | The request | Outcome |
/// |---|---|
/// | Is a receive that nothing has matched | It is cancelled |
/// | Timed out in its last wait | It is aborted, which fails the communicator |
/// | Owns its buffers | It is detached: it finishes as other requests advance, and an error fails the communicator |
/// | Borrows its buffers | The drop waits for it |
///
/// [`Communicator::close`] waits for detached operations. A rank that drops its last communicator, or exits, gives
/// them 3 s in all, and no time after a panic.
#[must_use = "dropping a request cancels, detaches or waits for it"]
pub struct Request<'a, B>(RequestInner<'a, B>);

/// Kept small, since moving a large request costs a short call more than the call itself.
enum RequestInner<'a, B> {
    /// A collective that finished as it started.
    Finished {
        buffers: B,
        root: usize,
        is_unreported: bool,
    },
    Pending(Box<PendingOperation<'a, B>>),
}

/// An operation that is set up once and started many times. Each start counts as a call, in the
/// same order on all ranks.
pub struct Persistent<'a, B> {
    pending: PendingOperation<'a, B>,
}

/// An error, with the buffers of the operation that it ended. `?` turns it into the [`Error`].
pub struct Failed<B> {
    /// The cause of the failure.
    pub error: Error,
    /// The send buffer is unchanged. The contents of the receive buffer are unspecified.
    pub buffers: B,
}

fn attach_buffers<B>((outcome, buffers): (Result<Status>, B)) -> Result<B, Failed<B>> {
    match outcome {
        Ok(_) => Ok(buffers),
        Err(error) => Err(Failed { error, buffers }),
    }
}

impl<'a, B> Request<'a, B> {
    #[inline(always)]
    pub(super) fn start(
        comm: &Communicator,
        Op { buffers, descriptor }: Op<'a, B>,
        ownership: Ownership<B>,
    ) -> Result<Self, Failed<B>> {
        let mut buffers = PinnedBuffers::new(buffers);
        Ok(Self(match descriptor.start(buffers.get(), &comm.group, ownership.get_scope()) {
            Ok(Started::Finished(delivery)) => RequestInner::Finished {
                buffers: buffers.take_back(),
                root: delivery.source,
                is_unreported: true,
            },
            Ok(Started::Pending(id)) => {
                let pending =
                    PendingOperation::new(comm.group.clone(), Some(id), descriptor, buffers, ownership);
                RequestInner::Pending(Box::new(pending))
            }
            Err(error) => return Err(Failed { error, buffers: buffers.take_back() }),
        }))
    }

    /// Waits for the operation and returns its buffers.
    #[inline(always)]
    pub fn wait(self) -> Result<B, Failed<B>> {
        match self.0 {
            RequestInner::Finished { buffers, .. } => Ok(buffers),
            RequestInner::Pending(pending) => attach_buffers(pending.wait_for_buffers()),
        }
    }

    /// Waits for the operation and returns its status. The request keeps the buffers for [`Self::wait`].
    #[inline]
    pub fn finish(&mut self) -> Result<Status> {
        match &mut self.0 {
            RequestInner::Finished { root, is_unreported, .. } => {
                *is_unreported = false;
                Ok(Status { source: *root, len: 0 })
            }
            RequestInner::Pending(pending) => pending.finish(),
        }
    }

    /// As [`Self::finish`], but returns after `timeout` with an error that names the ranks that have
    /// not arrived. The request stays in flight after that, or after an interruption. Dropping it after a timeout
    /// aborts it.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<Status> {
        wait_any_timeout(&mut [&mut *self], timeout)?;
        self.finish()
    }

    /// Whether the operation has finished. Never waits.
    pub fn test(&mut self) -> Result<bool> {
        test_all(&mut [self])
    }

    /// The tag of a message, once a wait or a test has found it finished. See [`Op::with_any_tag`].
    pub fn tag(&self) -> Option<u32> {
        match &self.0 {
            RequestInner::Finished { .. } => None,
            RequestInner::Pending(pending) => pending.handle.tag(),
        }
    }

    /// Makes this rank the root of an [any-root broadcast](crate::op::broadcast_any_root), after `fill`
    /// has put the message into the buffer. If another rank has claimed it first, that is an
    /// error, `fill` is not called, and this rank receives the other's message.
    ///
    /// Claims are compared once every rank has started the group's first any-root broadcast, and fewer than 1,024
    /// older ones are unfinished. An earlier claim succeeds provisionally, and [`Status::source`] names the winner.
    pub fn become_root(&mut self, fill: impl FnOnce(&mut B)) -> Result<()> {
        match &mut self.0 {
            RequestInner::Finished { .. } => Err(make_not_in_flight_error()),
            RequestInner::Pending(pending) => pending.become_root(fill),
        }
    }

    /// A handle for claiming the root during a wait, if this is an unfinished any-root broadcast.
    pub fn root_claim(&self) -> Option<RootClaim> {
        let RequestInner::Pending(pending) = &self.0 else { return None };
        pending.create_root_claim()
    }
}

impl<B: 'static> Request<'static, B> {
    /// As [dropping](Self#dropping) the request, but does not abort it after a timeout.
    pub fn detach(mut self) {
        if let RequestInner::Pending(pending) = &mut self.0 {
            pending.handle.expired_timeout = None;
        }
    }
}

impl<'a, B> Persistent<'a, B> {
    pub(super) fn new(
        comm: &Communicator,
        Op { buffers, descriptor }: Op<'a, B>,
        ownership: Ownership<B>,
    ) -> Result<Self, Failed<B>> {
        if let Err(error) = comm.check() {
            return Err(Failed { error, buffers });
        }
        let (group, buffers) = (comm.group.clone(), PinnedBuffers::new(buffers));
        Ok(Self { pending: PendingOperation::new(group, None, descriptor, buffers, ownership) })
    }

    /// Starts the operation. The last start must have finished.
    #[inline]
    pub fn start(&mut self) -> Result<()> {
        self.pending.restart()
    }

    /// Waits for the last start.
    #[inline]
    pub fn wait(&mut self) -> Result<Status> {
        self.pending.finish()
    }

    /// See [`Request::wait_timeout`].
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<Status> {
        wait_any_timeout(&mut [&mut *self], timeout)?;
        self.wait()
    }

    /// Whether the last start has finished. Never waits.
    pub fn test(&mut self) -> Result<bool> {
        test_all(&mut [self])
    }

    /// See [`Request::tag`].
    pub fn tag(&self) -> Option<u32> {
        self.pending.handle.tag()
    }

    /// See [`Request::become_root`].
    pub fn become_root(&mut self, fill: impl FnOnce(&mut B)) -> Result<()> {
        self.pending.become_root(fill)
    }

    /// See [`Request::root_claim`]. It is valid for the last start only.
    pub fn root_claim(&self) -> Option<RootClaim> {
        self.pending.create_root_claim()
    }

    /// The buffers, to be read or refilled. An error while the operation is in flight.
    #[inline]
    pub fn buffers(&mut self) -> Result<&mut B> {
        self.pending.buffers()
    }

    /// Waits for the last start and returns the buffers.
    pub fn into_buffers(self) -> Result<B, Failed<B>> {
        attach_buffers(self.pending.wait_for_buffers())
    }
}

/// For bindings to other languages.
impl Persistent<'static, [Buffer; 2]> {
    /// Whether dropping it would abort it.
    pub fn has_timed_out(&self) -> bool {
        self.pending.handle.expired_timeout.is_some()
    }

    /// Lets the last start finish as other requests advance, and then calls `on_finish`, on any thread that waits
    /// or tests. An unmatched receive is cancelled. After an error it is still in flight.
    ///
    /// # Safety
    /// The operation's memory must stay valid until `on_finish` is called, and the request must not be started again.
    pub unsafe fn detach_with(
        &mut self,
        on_finish: impl FnOnce(Result<Status>) + Send + 'static,
    ) -> Result<()> {
        self.pending.detach_raw(on_finish)
    }

    /// Makes an unfinished send continue from a copy of its buffer. False for other operations, and for a send
    /// whose receivers read the shared heap directly.
    pub fn copy_send_buffer(&mut self) -> bool {
        let Handle { group, id, .. } = &self.pending.handle;
        group.check().is_ok() && id.is_some_and(|id| group.lock_state().table.copy_send_buffer(id))
    }
}

impl<B> sealed::Completion for Request<'_, B> {
    fn request_state(&mut self, _: AccessToken) -> RequestState<'_> {
        match &mut self.0 {
            RequestInner::Finished { is_unreported, .. } => RequestState::Finished(is_unreported),
            RequestInner::Pending(pending) => RequestState::Tracked(&mut pending.handle),
        }
    }
}

impl<B> sealed::Completion for Persistent<'_, B> {
    fn request_state(&mut self, _: AccessToken) -> RequestState<'_> {
        match &mut self.pending.handle {
            Handle { id: None, is_unreported: is_unreported @ true, .. } => {
                RequestState::Finished(is_unreported)
            }
            handle => RequestState::Tracked(handle),
        }
    }
}

impl Communicator {
    /// Starts an operation that owns its buffers. For one that borrows them, see [`scope`](crate::scope).
    #[inline(always)]
    pub fn start<B: 'static>(&self, op: Op<'static, B>) -> Result<Request<'static, B>, Failed<B>> {
        let ownership = Ownership::of_static(&op.descriptor);
        Request::start(self, op, ownership)
    }

    /// Sets up an operation that owns its buffers, to be started many times.
    pub fn persistent<B: 'static>(&self, op: Op<'static, B>) -> Result<Persistent<'static, B>, Failed<B>> {
        let ownership = Ownership::of_static(&op.descriptor);
        Persistent::new(self, op, ownership)
    }
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(formatter)
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, formatter)
    }
}

impl<B> std::error::Error for Failed<B> {}

impl<B> fmt::Debug for Request<'_, B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let in_flight = matches!(&self.0, RequestInner::Pending(pending) if pending.handle.id.is_some());
        formatter.debug_struct("Request").field("in_flight", &in_flight).finish()
    }
}
