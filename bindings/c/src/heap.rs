//! Buffers in the shared heap, and views of shared memory.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::{null, null_mut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use shmcoll::{SharedBuffer, SharedView};

use crate::comm::{Comm, Exclusive, with_comm, with_exclusive_comm};
use crate::errors::{Code, catch_errors, init_output, invalid_argument, to_non_negative};
use crate::messages::parse_source;
use crate::requests::{Status, report};

enum Allocation {
    Buffer(SharedBuffer<u8>),
    View(#[expect(dead_code, reason = "held until it is dropped")] SharedView<u8>),
}

/// Locks the buffers and views returned to C, keyed by address.
fn lock_allocations() -> MutexGuard<'static, BTreeMap<usize, Allocation>> {
    static ALLOCATIONS: Mutex<BTreeMap<usize, Allocation>> = Mutex::new(BTreeMap::new());
    ALLOCATIONS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn register_view(view: SharedView<u8>) -> *const c_void {
    if view.is_empty() {
        return null();
    }
    let start = view.as_ptr();
    lock_allocations().insert(start.addr(), Allocation::View(view));
    start.cast()
}

/// `bytes` zeroed bytes in the shared heap, aligned to 128, or null for 0 bytes. Peers read and write
/// them directly, which saves a copy in every communicator of the job. This call is local.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_alloc(
    comm: Option<&Comm>,
    bytes: usize,
    memory: Option<&mut MaybeUninit<*mut c_void>>,
) -> Code {
    with_comm(comm, |comm| {
        let memory = init_output(memory, "memory", null_mut())?;
        if bytes > 0 {
            let mut buffer = comm.alloc::<u8>(bytes)?;
            *memory = buffer.as_mut_ptr().cast();
            lock_allocations().insert(memory.addr(), Allocation::Buffer(buffer));
        }
        Ok(())
    })
}

/// Frees memory from `shmcoll_alloc`, or a view. Null is ignored, and any other address is an error.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_free(memory: *const c_void) -> Code {
    catch_errors(|| {
        let found = lock_allocations().remove(&memory.addr());
        if found.is_none() && !memory.is_null() {
            return Err(invalid_argument(format!("{memory:p} is not the start of a shared buffer or view")));
        }
        Ok(())
    })
}

/// Waits for a message of any length, and returns a read-only view of it, or null if it is empty. A
/// multicast is not copied. `status` counts bytes.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_receive_view(
    comm: Option<&Comm>,
    from: c_int,
    tag: u32,
    view: Option<&mut MaybeUninit<*const c_void>>,
    status: Option<&mut MaybeUninit<Status>>,
) -> Code {
    with_comm(comm, |comm| {
        let view = init_output(view, "view", null())?;
        let (shared_view, found) = comm.receive_view(parse_source(from)?, tag)?;
        *view = register_view(shared_view);
        report(found, status);
        Ok(())
    })
}

/// A zero-copy broadcast: the root transfers ownership of `memory`, from `shmcoll_alloc`, and every rank
/// gets a read-only view of it. On the other ranks `memory` is ignored. `status` counts bytes.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_broadcast_view(
    comm: Exclusive,
    memory: *mut c_void,
    root: c_int,
    view: Option<&mut MaybeUninit<*const c_void>>,
    status: Option<&mut MaybeUninit<Status>>,
) -> Code {
    with_exclusive_comm(comm, |comm| {
        let (view, root) = (init_output(view, "view", null())?, to_non_negative(root, "root")?);
        let buffer = (comm.rank() == root).then(|| take_buffer(memory.addr())).flatten();
        let shared_view = comm.broadcast_view(buffer, root)?;
        report(shmcoll::Status { source: root, len: shared_view.len() }, status);
        *view = register_view(shared_view);
        Ok(())
    })
}

fn take_buffer(address: usize) -> Option<SharedBuffer<u8>> {
    let mut allocations = lock_allocations();
    match allocations.remove(&address)? {
        Allocation::Buffer(buffer) => Some(buffer),
        view => allocations.insert(address, view).and(None),
    }
}
