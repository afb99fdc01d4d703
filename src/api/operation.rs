//! An operation as a value, which can be run at once, started, or started many times.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;

use bytemuck::Pod;

use super::action::{Action, ReceiveMode};
use super::buffers::sealed::ReducerOwner;
use super::shared::Borrowed;
use super::{Communicator, SharedView};
use crate::Result;
use crate::buffer::Buffer;
use crate::ops::Call;
use crate::ops::message::{Delivery, Topic};
use crate::progress::{Group, Started};
use crate::reduce::{DataType, Reducer};

/// A collective or a message, with its buffers `B`. The functions in [`op`](crate::op) make them.
///
/// Give it to [`Communicator::run`], [`Communicator::start`] or [`Communicator::persistent`], or to a
/// [`Scope`](crate::Scope) if it borrows.
#[must_use = "an operation does nothing until it is run or started"]
pub struct Op<'a, B> {
    pub(super) buffers: B,
    pub(super) descriptor: OperationDescriptor<'a, B>,
}

/// The description of an operation, without its buffers.
pub(super) struct OperationDescriptor<'a, B> {
    /// The send and receive sides, at their current addresses in `buffers`.
    pub(super) describe: fn(&mut B) -> [Buffer; 2],
    pub(super) element: DataType,
    action: Action,
    /// Puts a borrowed message among the buffers.
    pub(super) deliver: fn(&mut B, Borrowed),
    pub(super) reducer_owner: ReducerOwner,
    /// The buffers only point to memory, which the request cannot keep alive.
    pub(super) is_raw: bool,
    borrows: PhantomData<&'a ()>,
}

/// The result of a finished operation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// The sender of a message, or the root of a collective that has one.
    pub source: usize,
    /// The length of a message, in elements. 0 for a collective.
    pub len: usize,
}

impl<'a, B> Op<'a, B> {
    #[inline(always)]
    pub(super) fn new<T: Pod>(action: Action, buffers: B, describe: fn(&mut B) -> [Buffer; 2]) -> Self {
        Self::with_element_type(DataType::of::<T>(), action, buffers, describe)
    }

    #[inline(always)]
    fn with_element_type(
        element: DataType,
        action: Action,
        buffers: B,
        describe: fn(&mut B) -> [Buffer; 2],
    ) -> Self {
        let descriptor = OperationDescriptor {
            describe,
            element,
            action,
            deliver: |_, _| {},
            reducer_owner: None,
            is_raw: false,
            borrows: PhantomData,
        };
        Self { buffers, descriptor }
    }

    /// A receive of a view, which `deliver` puts among `buffers`.
    pub(super) fn borrow(
        element: DataType,
        (from, topic): (Option<usize>, Topic),
        buffers: B,
        deliver: fn(&mut B, Borrowed),
    ) -> Self {
        let action = Action::receive(ReceiveMode::Borrow, from, topic);
        let mut op = Self::with_element_type(element, action, buffers, |_| [Buffer::NONE; 2]);
        op.descriptor.deliver = deliver;
        op
    }

    /// Makes a receive or a probe match every tag in place of its own: it gets each sender's oldest message,
    /// but never a tile. [`Request::tag`](crate::Request::tag) gives the tag. Other operations are unchanged.
    pub fn with_any_tag(mut self) -> Self {
        if let Action::Receive { topic, .. } = &mut self.descriptor.action
            && topic.tag().is_some()
        {
            *topic = Topic::ANY_TAG;
        }
        self
    }

    /// Makes a collective a reduction.
    #[inline(always)]
    pub(super) fn reducing(mut self, (result, reducer_owner): (Result<Reducer>, ReducerOwner)) -> Self {
        match (result, &mut self.descriptor.action) {
            (Ok(result), Action::Collective { reducer, .. }) => *reducer = Some(result),
            (Ok(_), _) => {}
            (Err(error), action) => *action = Action::Invalid(error),
        }
        self.descriptor.reducer_owner = reducer_owner;
        self
    }
}

impl<B> OperationDescriptor<'_, B> {
    /// The elements of `buffers` must not move until the operation has been collected. `scope` is the number of the
    /// scope that they are borrowed for.
    #[inline(always)]
    pub fn start(&self, buffers: &mut B, group: &Group, scope: Option<u64>) -> Result<Started> {
        let started = self.action.start(group, self.element, (self.describe)(buffers), false)?;
        if let Started::Pending(id) = started {
            scope.inspect(|&scope| _ = group.lock_state().scoped.insert(id, scope));
            group.continue_in_background(id);
        }
        Ok(started)
    }
}

impl Status {
    #[inline(always)]
    pub(super) fn of(delivery: &Delivery, element: DataType) -> Self {
        let len = if delivery.len == 0 { 0 } else { delivery.len / element.size() };
        Self { source: delivery.source, len }
    }
}

/// Operations on raw memory, for bindings to other languages.
///
/// The caller keeps the [`Buffer`]s and the [`Reducer`] valid from each start of the operation until it has
/// finished or its request has been dropped. Dropping such a request never detaches it.
impl Op<'static, [Buffer; 2]> {
    #[inline(always)]
    fn raw(element: DataType, action: Action, buffers: [Buffer; 2]) -> Self {
        let mut op = Self::with_element_type(element, action, buffers, |buffers| *buffers);
        op.descriptor.is_raw = true;
        op
    }

    /// Any collective.
    ///
    /// # Safety
    /// The call's memory must stay valid, and must not be accessed by other code, while the operation runs.
    #[inline(always)]
    pub unsafe fn raw_collective(call: Call) -> Self {
        let Call { collective, element, send, receive, root, reducer } = call;
        Self::raw(element, Action::Collective { collective, root, reducer }, [send, receive])
    }

    /// See [`op::send`](crate::op::send).
    ///
    /// # Safety
    /// As for [`Self::raw_collective`].
    #[inline(always)]
    pub unsafe fn raw_send(data: Buffer, element: DataType, to: usize, tag: u32) -> Self {
        Self::raw(element, Action::Send { to, topic: Topic::from_tag(tag) }, [data, Buffer::NONE])
    }

    /// See [`op::multicast`](crate::op::multicast).
    ///
    /// # Safety
    /// As for [`Self::raw_collective`].
    pub unsafe fn raw_multicast(
        data: Buffer,
        element: DataType,
        to: impl IntoIterator<Item = usize>,
        tag: u32,
    ) -> Self {
        Self::raw(element, Action::multicast(to, Topic::from_tag(tag)), [data, Buffer::NONE])
    }

    /// See [`op::receive`](crate::op::receive).
    ///
    /// # Safety
    /// As for [`Self::raw_collective`].
    #[inline(always)]
    pub unsafe fn raw_receive(into: Buffer, element: DataType, from: Option<usize>, tag: u32) -> Self {
        let action = Action::receive(ReceiveMode::Copy, from, Topic::from_tag(tag));
        Self::raw(element, action, [Buffer::NONE, into])
    }

    /// See [`op::probe`](crate::op::probe).
    pub fn raw_probe(element: DataType, from: Option<usize>, tag: u32) -> Self {
        Self::raw(element, Action::receive(ReceiveMode::Probe, from, Topic::from_tag(tag)), [Buffer::NONE; 2])
    }
}

impl Op<'static, SharedView<u8>> {
    /// As [`op::receive_view`](crate::op::receive_view), for a view of the bytes of elements of type `element`.
    pub fn raw_receive_view(element: DataType, from: Option<usize>, tag: u32) -> Self {
        Self::borrow(element, (from, Topic::from_tag(tag)), SharedView::default(), |view, borrowed| {
            *view = SharedView::new(borrowed)
        })
    }
}

impl Communicator {
    /// Runs an operation to completion. An any-root broadcast is rejected, since no rank could become its root.
    ///
    /// It takes `&self` so that threads can send and receive at once. Collectives are matched in the
    /// order in which they start, so threads must not race to start them.
    #[inline(always)]
    pub fn run<B>(&self, op: Op<'_, B>) -> Result<Status> {
        // Destructured, so that the compiler keeps the fields in registers and drops the dead arms.
        let Op {
            mut buffers,
            descriptor: OperationDescriptor { describe, element, action, reducer_owner: _reducer_owner, .. },
        } = op;
        // The common actions own nothing, and dropping them would still be a call.
        let action = ManuallyDrop::new(action);
        let started = action.start(&self.group, element, describe(&mut buffers), true);
        if matches!(*action, Action::Multicast { .. } | Action::Invalid(_)) {
            drop(ManuallyDrop::into_inner(action));
        }
        let delivery = match started? {
            Started::Finished(delivery) => delivery,
            Started::Pending(id) => self.group.finish(id)?,
        };
        drop(Borrowed::from_delivery(&self.group, &delivery));
        Ok(Status::of(&delivery, element))
    }
}
