//! Forwarding a big-count call to a host that has only the `int` form.
//!
//! Programs that resolve the `_c` symbols at run time find this library's, whatever the host.

use std::ffi::c_int;

use crate::error::print_message;
use crate::host::{self, Abi, ERROR_COUNT, Handle};

/// Keeps the narrowed arrays until the host has returned.
pub type Arrays = Vec<Vec<c_int>>;

/// An argument of a big-count call.
pub trait Narrow {
    type Narrowed;

    /// Returns `None` if a value overflows `c_int`.
    ///
    /// # Safety
    /// An array of counts must be null or have `len` elements.
    unsafe fn narrow(self, len: usize, arrays: &mut Arrays) -> Option<Self::Narrowed>;
}

macro_rules! narrow_by_value {
    ($($type:ty => $narrowed:ty),*) => {$(
        impl Narrow for $type {
            type Narrowed = $narrowed;

            unsafe fn narrow(self, _: usize, _: &mut Arrays) -> Option<$narrowed> {
                self.try_into().ok()
            }
        }
    )*};
}
narrow_by_value!(i64 => c_int, c_int => c_int, Handle => Handle, *mut u8 => *mut u8, *const u8 => *const u8);

impl Narrow for *const i64 {
    type Narrowed = *const c_int;

    unsafe fn narrow(self, len: usize, arrays: &mut Arrays) -> Option<*const c_int> {
        if self.is_null() || len == 0 {
            return Some(std::ptr::null());
        }
        // SAFETY: guaranteed by the caller.
        let values = unsafe { std::slice::from_raw_parts(self, len) };
        arrays.push(values.iter().map(|&value| value.try_into().ok()).collect::<Option<_>>()?);
        arrays.last().map(|array| array.as_ptr())
    }
}

fn is_intercommunicator(comm: Handle) -> bool {
    host::comm_test_inter(comm).is_ok_and(|flag| flag != 0)
}

/// The length of an array with an element for each rank of the caller's own group.
pub fn get_group_size(comm: Handle) -> usize {
    host::comm_size(comm).map_or(0, |size| size as usize)
}

/// The length of an array with an element for each peer (the remote group of an intercommunicator).
pub fn get_peer_count(comm: Handle) -> usize {
    if is_intercommunicator(comm) {
        host::comm_remote_size(comm).map_or(0, |size| size as usize)
    } else {
        get_group_size(comm)
    }
}

/// The peer count on `root`, and 0 on other ranks.
pub fn get_peer_count_at_root(comm: Handle, root: c_int) -> usize {
    let local_rank = if is_intercommunicator(comm) {
        Abi::detect().map(|abi| abi.root)
    } else {
        host::comm_rank(comm).ok()
    };
    if local_rank == Some(root) { get_peer_count(comm) } else { 0 }
}

/// The peer count, or 0 if `send` is `MPI_IN_PLACE`.
pub fn get_peer_count_unless_in_place(comm: Handle, send: *mut u8) -> usize {
    if Abi::detect().is_some_and(|abi| abi.in_place == send.addr()) { 0 } else { get_peer_count(comm) }
}

pub fn raise_count_overflow(name: &str, comm: Handle) -> c_int {
    print_message(format_args!(
        "{name}: the host MPI must make this call, and takes no count or displacement beyond an int"
    ));
    _ = host::comm_call_errhandler(comm, ERROR_COUNT);
    ERROR_COUNT
}
