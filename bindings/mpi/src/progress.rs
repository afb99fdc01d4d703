//! Running the host's progress engine while a rank is in the layer.
//!
//! `MPI_Iprobe` is not enough: Open MPI's UCX layer runs the engine on every 100th probe only, and MPICH not at
//! all on a communicator of one rank. Every host runs it when asked about an incomplete request.

use std::sync::{Mutex, PoisonError};

use crate::error::CallResult;
use crate::host::{self, Abi, Handle};

/// A receive that never matches. MPI forbids concurrent use of one request, hence the lock.
static REQUEST: Mutex<Option<Handle>> = Mutex::new(None);

/// Posts the receive on `comm`, a private communicator on which nothing is ever sent.
pub fn post_receive(abi: &Abi, comm: Handle) -> CallResult {
    // Not `MPI_ANY_SOURCE`, which would slow the matching of the program's own messages.
    let source = host::comm_rank(comm)?;
    // SAFETY: a count of 0 needs no buffer.
    let request = unsafe { host::irecv(std::ptr::null_mut(), 0, abi.byte, source, 0, comm)? };
    *REQUEST.lock().unwrap_or_else(PoisonError::into_inner) = Some(request);
    Ok(())
}

/// Runs the engine once, unless another call is doing so.
#[inline(never)]
pub fn drive_host(abi: &Abi) -> CallResult {
    if let Ok(guard) = REQUEST.try_lock()
        && let Some(request) = *guard
    {
        // SAFETY: the lock keeps `request` active, and the status is ignored.
        unsafe { host::request_get_status(request, &mut 0, abi.status_ignore)? };
    }
    Ok(())
}

/// `MPI_Finalize` requires that no request is active.
pub fn cancel_receive(abi: &Abi) -> CallResult {
    let Some(mut request) = REQUEST.lock().unwrap_or_else(PoisonError::into_inner).take() else {
        return Ok(());
    };
    host::cancel(&mut request)?;
    // SAFETY: the status is ignored.
    unsafe { host::wait(&mut request, abi.status_ignore) }
}
