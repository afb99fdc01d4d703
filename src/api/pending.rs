//! An operation that the engine may be running, with the buffers that it must not outlive.

use std::mem::{ManuallyDrop, MaybeUninit};
use std::task::{Poll, Waker};
use std::time::Duration;

use super::operation::OperationDescriptor;
use super::shared::Borrowed;
use super::{RootClaim, Status};
use crate::ops::message::Delivery;
use crate::progress::{Group, GroupHandle, OperationId, Started, make_not_in_flight_error, wake};
use crate::reduce::check_not_in_reduction;
use crate::{Error, ErrorKind, Result};

/// The part of a [`PendingOperation`] that does not depend on its buffers.
pub struct Handle {
    pub(super) group: GroupHandle,
    /// Set while the operation is in flight.
    pub(super) id: Option<OperationId>,
    /// Its last start finished at once, and no wait or test has reported that.
    pub(super) is_unreported: bool,
    /// The timeout of its last wait, if that expired.
    pub(super) expired_timeout: Option<Duration>,
    /// The notifier may hold a waker for `id`.
    is_watched: bool,
    outcome: Result<Delivery>,
    borrowed: Option<Borrowed>,
}

impl Handle {
    /// Every function that sees a request finish comes through here.
    #[inline(always)]
    pub(super) fn complete(
        &mut self,
        collect: impl FnOnce(&Group, OperationId) -> Result<Delivery>,
    ) -> Result<Delivery> {
        self.is_unreported = false;
        let Some(id) = self.id else { return self.outcome.clone() };
        self.group.check_process()?;
        let waker = self.take_waker();
        let outcome = collect(&self.group, id);
        (self.id, self.expired_timeout) = (None, None);
        if let Some(borrowed) =
            outcome.as_ref().ok().and_then(|delivery| Borrowed::from_delivery(&self.group, delivery))
        {
            self.borrowed = Some(borrowed);
        }
        self.outcome.clone_from(&outcome);
        waker.into_iter().for_each(wake);
        outcome
    }

    /// See [`Request::poll_ready`](super::Request::poll_ready).
    pub(super) fn poll_ready(&mut self, waker: &Waker) -> Poll<()> {
        let Some(id) = self.id.filter(|_| self.group.check_process().is_ok()) else { return Poll::Ready(()) };
        self.expired_timeout = None;
        let was_watched = std::mem::replace(&mut self.is_watched, true);
        let poll = self.group.poll_ready(id, waker, was_watched);
        self.is_watched = was_watched || poll.is_pending();
        poll
    }

    /// Takes the operation from the notifier, which must precede collecting, cancelling or detaching it.
    #[inline(always)]
    pub(super) fn take_waker(&mut self) -> Option<Waker> {
        let id = self.id.filter(|_| self.is_watched && self.group.check_process().is_ok())?;
        self.is_watched = false;
        self.group.unwatch(id)
    }

    #[inline(always)]
    pub(super) fn wait(&mut self) -> Result<Delivery> {
        self.complete(Group::finish)
    }

    pub(super) fn tag(&self) -> Option<u32> {
        self.outcome.as_ref().ok().filter(|_| self.id.is_none())?.tag
    }
}

/// Buffers that the engine may have pointers into. The wrapper keeps the compiler from assuming that
/// the references in them are the only aliases of their elements. Dropping it leaks them.
pub(super) struct PinnedBuffers<B>(MaybeUninit<B>);

impl<B> PinnedBuffers<B> {
    #[inline(always)]
    pub fn new(buffers: B) -> Self {
        Self(MaybeUninit::new(buffers))
    }

    /// Only while the engine is not using them.
    #[inline(always)]
    pub fn get(&mut self) -> &mut B {
        // SAFETY: they are initialised from `new` on.
        unsafe { self.0.assume_init_mut() }
    }

    /// Only once the engine no longer uses them.
    #[inline(always)]
    pub fn take_back(self) -> B {
        // SAFETY: as for `get`.
        unsafe { self.0.assume_init() }
    }
}

/// Buffers that no code reaches again, kept only to be dropped.
struct DetachedBuffers<B>(PinnedBuffers<B>);

// SAFETY: the buffer traits are sealed. Their implementors are references, which do nothing when dropped, and
// containers of `Copy` elements or layouts, which any thread may drop: their allocator is the global one or a
// `SharedAllocator`, and both are `Send`.
unsafe impl<B> Send for DetachedBuffers<B> {}

impl<B> Drop for DetachedBuffers<B> {
    fn drop(&mut self) {
        // SAFETY: the buffers are initialised, and the engine drops this only after collecting their operation.
        unsafe { self.0.0.assume_init_drop() }
    }
}

/// Who keeps the memory of an operation's buffers alive.
pub(super) enum Ownership<B> {
    /// The buffers themselves. The function erases their type, for detaching.
    Owned(fn(PinnedBuffers<B>) -> Box<dyn Send>),
    /// The scope with this number.
    Borrowed { scope: u64 },
    /// The caller, until the request is dropped.
    Caller,
}

impl<B> Ownership<B> {
    #[inline(always)]
    pub fn of_static(descriptor: &OperationDescriptor<'static, B>) -> Self
    where
        B: 'static,
    {
        if descriptor.is_raw {
            Self::Caller
        } else {
            Self::Owned(|buffers| Box::new(DetachedBuffers(buffers)))
        }
    }

    #[inline(always)]
    pub fn get_scope(&self) -> Option<u64> {
        if let Self::Borrowed { scope } = *self { Some(scope) } else { None }
    }
}

/// Releases the shared memory of a message that was received as a view and that will not be read.
pub(super) fn release_delivery(group: &Group, outcome: Result<Delivery>) {
    drop(outcome.map(|delivery| Borrowed::from_delivery(group, &delivery)));
}

/// Dropping it finishes, aborts or detaches the operation first.
pub(super) struct PendingOperation<'a, B> {
    pub handle: Handle,
    descriptor: OperationDescriptor<'a, B>,
    buffers: PinnedBuffers<B>,
    ownership: Ownership<B>,
}

impl<'a, B> PendingOperation<'a, B> {
    #[inline(always)]
    pub fn new(
        group: GroupHandle,
        id: Option<OperationId>,
        descriptor: OperationDescriptor<'a, B>,
        buffers: PinnedBuffers<B>,
        ownership: Ownership<B>,
    ) -> Self {
        let (is_unreported, expired_timeout, is_watched, borrowed) = Default::default();
        let handle = Handle {
            group,
            id,
            is_unreported,
            expired_timeout,
            is_watched,
            outcome: Ok(Delivery::default()),
            borrowed,
        };
        Self { handle, descriptor, buffers, ownership }
    }

    #[inline(always)]
    fn check_idle(&self) -> Result<()> {
        match self.handle.id.is_some() || self.handle.is_unreported {
            true => Err(Error::invalid("the persistent operation is in flight; wait for it first")),
            false => Ok(()),
        }
    }

    #[inline(always)]
    pub fn restart(&mut self) -> Result<()> {
        self.check_idle()?;
        let (handle, scope) = (&mut self.handle, self.ownership.get_scope());
        let start = |()| self.descriptor.start(self.buffers.get(), &handle.group, scope);
        // A wait must not report the result of the previous start.
        match handle
            .group
            .check_not_closing()
            .and_then(start)
            .inspect_err(|error| handle.outcome = Err(error.clone()))?
        {
            Started::Finished(delivery) => (handle.outcome, handle.is_unreported) = (Ok(delivery), true),
            Started::Pending(id) => handle.id = Some(id),
        }
        Ok(())
    }

    #[inline(always)]
    pub fn finish(&mut self) -> Result<Status> {
        self.handle.wait().map(|delivery| Status::of(&delivery, self.descriptor.element))
    }

    /// The buffers, with any borrowed message among them. An error while the operation is in flight.
    #[inline(always)]
    pub fn buffers(&mut self) -> Result<&mut B> {
        self.check_idle()?;
        if let Some(borrowed) = self.handle.borrowed.take() {
            (self.descriptor.deliver)(self.buffers.get(), borrowed);
        }
        Ok(self.buffers.get())
    }

    /// Waits, and returns the buffers whatever the outcome.
    pub fn wait_for_buffers(mut self) -> (Result<Status>, B) {
        if self.handle.id.is_some() {
            check_not_in_reduction().expect("the buffers of a request in flight cannot be returned");
        }
        // Only in a forked child is it still in flight after this, and there nothing runs.
        let outcome = self.finish();
        _ = self.buffers();
        let mut fields = ManuallyDrop::new(self);
        // SAFETY: each field is taken exactly once, and `fields` is never used or dropped afterwards.
        unsafe {
            std::ptr::drop_in_place(&mut fields.handle);
            std::ptr::drop_in_place(&mut fields.descriptor);
            (outcome, std::ptr::read(&fields.buffers).take_back())
        }
    }

    pub fn become_root(&mut self, fill: impl FnOnce(&mut B)) -> Result<()> {
        let Self { handle, descriptor, buffers, .. } = self;
        // The engine does not access the buffer during the closure.
        handle.group.become_root(handle.id.ok_or_else(make_not_in_flight_error)?, || {
            fill(buffers.get());
            (descriptor.describe)(buffers.get())[1].span()
        })
    }

    pub fn create_root_claim(&self) -> Option<RootClaim> {
        let Handle { group, id, .. } = &self.handle;
        let number = group.try_lock_state().ok()?.table.find_any_root_number((*id)?)?;
        Some(RootClaim::new(group, number, self.descriptor.element))
    }

    /// Detaches a raw operation. `on_finish` is called once its memory is no longer used: before this returns, if
    /// it is not in flight or is a receive that nothing has matched. An error leaves it in flight.
    pub fn detach_raw(&mut self, on_finish: impl FnOnce(Result<Status>) + Send + 'static) -> Result<()> {
        let Some(id) = self.handle.id else {
            on_finish(self.finish());
            return Ok(());
        };
        self.handle.take_waker().into_iter().for_each(wake);
        let (group, element) = (&self.handle.group, self.descriptor.element);
        group.check_process()?;
        self.handle.id = None;
        if group.cancel_receive(id) {
            let message = "the receive was cancelled, since no message had matched it";
            on_finish(Err(Error::new(ErrorKind::Interrupted, message)));
        } else {
            let report = move |_: &Group, outcome: Result<Delivery>| {
                on_finish(outcome.map(|delivery| Status::of(&delivery, element)))
            };
            group.detach(id, Box::new(report));
        }
        Ok(())
    }
}

impl<B> Drop for PendingOperation<'_, B> {
    fn drop(&mut self) {
        // Dropped last, since a panic in its destructor must not skip the rest.
        let _waker = self.handle.take_waker();
        let Handle { group, id, expired_timeout, .. } = &mut self.handle;
        // A reduction cannot finish the operation, so its resources are leaked.
        if id.is_some() && check_not_in_reduction().is_err() {
            return std::mem::forget((group.clone(), self.descriptor.reducer_owner.take()));
        }
        if let Some(id) = id.take()
            && group.check_process().is_ok()
            && group.abandon(id, *expired_timeout)
        {
            if let Ownership::Owned(erase_type) = self.ownership {
                let buffers = std::mem::replace(&mut self.buffers, PinnedBuffers(MaybeUninit::uninit()));
                let owned = (erase_type(buffers), self.descriptor.reducer_owner.take());
                let release = move |group: &Group, outcome| {
                    release_delivery(group, outcome);
                    drop(owned);
                };
                return group.detach(id, Box::new(release));
            }
            release_delivery(group, group.finish(id));
        }
        // SAFETY: the buffers are initialised, and the engine no longer uses them.
        unsafe { self.buffers.0.assume_init_drop() }
    }
}
