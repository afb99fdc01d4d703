//! Claiming the root of an any-root broadcast without its request.

use std::sync::{Arc, Weak};

use bytemuck::Pod;

use super::buffers::make_read_span;
use crate::buffer::Span;
use crate::progress::{Group, GroupHandle, make_not_in_flight_error};
use crate::reduce::DataType;
use crate::{Error, Result};

/// Lets a progress callback, or another thread, claim the root of an any-root broadcast while a wait has borrowed
/// its request. [`Request::root_claim`](crate::Request::root_claim) returns one.
#[derive(Clone, Debug)]
pub struct RootClaim {
    group: Weak<Group>,
    /// The broadcast's sequence number, which no later call has.
    number: u64,
    element: DataType,
}

impl RootClaim {
    pub(super) fn new(group: &GroupHandle, number: u64, element: DataType) -> Self {
        Self { group: Arc::downgrade(&group.shared), number, element }
    }

    /// As [`Request::become_root`](crate::Request::become_root), copying `message` into the broadcast's buffer.
    /// An error if the broadcast has finished, or has another element type or length.
    pub fn become_root<T: Pod>(&self, message: &[T]) -> Result<()> {
        let (actual, expected) = (DataType::of::<T>(), self.element);
        if actual != expected {
            return Err(Error::invalid(format!(
                "the message holds {actual}, but the broadcast holds {expected}"
            )));
        }
        self.become_root_raw(make_read_span(&message))
    }

    /// As [`Self::become_root`], for bindings. `message` may be the broadcast's buffer.
    #[doc(hidden)]
    pub fn become_root_raw(&self, message: Span) -> Result<()> {
        self.group.upgrade().ok_or_else(make_not_in_flight_error)?.become_root_of(self.number, message)
    }
}
