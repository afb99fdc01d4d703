//! The program's MPI library: its symbols, constants and functions.

mod abi;
mod functions;
mod handle;
mod symbols;

use std::ffi::c_int;

pub use abi::{Abi, ERROR_COUNT, Family, THREAD_MULTIPLE, UNDEFINED};
pub use functions::*;
pub use handle::{Handle, hash_to_slot};
pub use symbols::{Function, find_function, list_loaded_libraries};

use crate::error::CallResult;

/// Allgathers `local_values` from every rank of `comm`, in rank order.
pub fn allgather_values<T: shmcoll::bytemuck::Pod>(
    abi: &Abi,
    comm: Handle,
    local_values: &[T],
) -> CallResult<Vec<T>> {
    let (mut all, len) = (local_values.repeat(comm_size(comm)? as usize), size_of_val(local_values) as c_int);
    // SAFETY: `all` has room for `len` bytes from each rank, and any bytes are a `T`.
    unsafe {
        allgather(local_values.as_ptr().cast(), len, abi.byte, all.as_mut_ptr().cast(), len, abi.byte, comm)?
    };
    Ok(all)
}

/// Sets `MPI_ERRORS_RETURN` on an internal communicator, and returns it.
pub fn set_errors_return(abi: &Abi, comm: Handle) -> CallResult<Handle> {
    comm_set_errhandler(comm, abi.errors_return).map(|()| comm)
}
