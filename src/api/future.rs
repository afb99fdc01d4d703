//! Requests as futures.

use std::fmt;
use std::future::poll_fn;
use std::mem::DropGuard;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use super::completion::request_state;
use super::completion::sealed::RequestState;
use super::{Completion, Failed, Persistent, Request, Status};
use crate::Result;

fn poll_request(request: &mut impl Completion, waker: &Waker) -> Poll<()> {
    match request_state(request) {
        RequestState::Finished(_) => Poll::Ready(()),
        RequestState::Tracked(handle) => handle.poll_ready(waker),
    }
}

/// Dropping the future ends the wait, so that the communicator's timeout no longer applies to it.
async fn wait_until_ready(request: &mut impl Completion) {
    let mut request = DropGuard::new(request, |request| {
        if let RequestState::Tracked(handle) = request_state(request) {
            drop(handle.take_waker());
        }
    });
    poll_fn(|context| poll_request(&mut **request, context.waker())).await;
}

impl<B> Request<'_, B> {
    /// Whether [`Self::wait`] would return at once, with or without an error. Never waits.
    ///
    /// If not, `waker` is woken once it would, in place of the waker of any earlier call. The request counts as
    /// waited for from then on: a helper thread advances it, and the communicator's timeout applies.
    pub fn poll_ready(&mut self, waker: &Waker) -> Poll<()> {
        poll_request(self, waker)
    }

    /// As [`Self::finish`], without blocking the thread. Dropping the future leaves the request in flight.
    pub async fn finish_async(&mut self) -> Result<Status> {
        wait_until_ready(self).await;
        self.finish()
    }
}

impl<B> Persistent<'_, B> {
    /// See [`Request::poll_ready`].
    pub fn poll_ready(&mut self, waker: &Waker) -> Poll<()> {
        poll_request(self, waker)
    }

    /// As [`Self::wait`], without blocking the thread. Dropping the future leaves the request in flight.
    pub async fn wait_async(&mut self) -> Result<Status> {
        wait_until_ready(self).await;
        self.wait()
    }
}

/// The future of a [`Request`], which gives what [`Request::wait`] does under any executor. Dropping it
/// [drops the request](Request#dropping).
///
/// ```
/// use shmcoll::{Communicator, InPlace, ReduceOp, op};
///
/// async fn sum(comm: &Communicator, values: Vec<f32>) -> shmcoll::Result<Vec<f32>> {
///     let (_, sums) = comm.start(op::allreduce(InPlace, values, ReduceOp::Sum))?.await?;
///     Ok(sums)
/// }
/// ```
///
/// The first poll that finds a request of the rank unfinished starts a helper thread. It lasts until the rank's
/// last communicator and request are dropped, and [`spawn`](crate::spawn) refuses to fork until then.
#[must_use = "dropping the future cancels, detaches or waits for its request"]
pub struct RequestFuture<'a, B>(Option<Request<'a, B>>);

impl<'a, B> IntoFuture for Request<'a, B> {
    type Output = Result<B, Failed<B>>;
    type IntoFuture = RequestFuture<'a, B>;

    fn into_future(self) -> RequestFuture<'a, B> {
        RequestFuture(Some(self))
    }
}

/// A request may move while it is in flight.
impl<B> Unpin for RequestFuture<'_, B> {}

impl<B> Future for RequestFuture<'_, B> {
    type Output = Result<B, Failed<B>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        assert!(self.0.is_some(), "a `RequestFuture` was polled after it completed");
        let ready = self.0.take_if(|request| request.poll_ready(context.waker()).is_ready());
        ready.map_or(Poll::Pending, |request| Poll::Ready(request.wait()))
    }
}

impl<B> fmt::Debug for RequestFuture<'_, B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("RequestFuture").field(&self.0).finish()
    }
}
