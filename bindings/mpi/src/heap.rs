//! `MPI_Alloc_mem` from the shared heap, for programs that request it.
//!
//! It is not the default: a heap buffer is committed at once, and a forked child shares it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use shmcoll::SharedBuffer;

use crate::host::{self, Handle};
use crate::layer::Layer;
use crate::settings::parse_flag;

/// Lets `MPI_Free_mem` skip the lock until the first allocation. The program orders a free after its allocation.
static HEAP_USED: AtomicBool = AtomicBool::new(false);

/// Locks the live allocations, keyed by the address returned to the program.
fn lock_buffers() -> MutexGuard<'static, BTreeMap<usize, SharedBuffer<u8>>> {
    static BUFFERS: Mutex<BTreeMap<usize, SharedBuffer<u8>>> = Mutex::new(BTreeMap::new());
    BUFFERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The alignment of a heap buffer for `info`, or `None` if the host is to allocate.
fn parse_hints(layer: &Layer, info: Handle) -> Option<usize> {
    if layer.abi.key(info) == layer.abi.info_null.0 {
        return layer.shared_heap_by_default.then_some(1);
    }
    if layer.abi.is_null(info, layer.abi.info_null) {
        return None;
    }
    let request = host::get_info_value(info, c"shmcoll_shared_heap").ok()?;
    if !request.as_deref().map_or(Some(layer.shared_heap_by_default), parse_flag)? {
        return None;
    }
    let alignment = host::get_info_value(info, c"mpi_minimum_memory_alignment").ok()?;
    // Any other key may select a kind of memory that only the host can provide.
    if host::info_get_nkeys(info).ok()? > i32::from(request.is_some()) + i32::from(alignment.is_some()) {
        return None;
    }
    alignment.map_or(Some(1), |text| text.trim().parse().ok().filter(|bytes: &usize| bytes.is_power_of_two()))
}

/// `None` if the host is to allocate.
pub fn allocate(len: isize, info: Handle) -> Option<*mut u8> {
    let layer = Layer::get().filter(|_| len > 0)?;
    let node = layer.node.as_ref().ok()?;
    let alignment = parse_hints(layer, info)?;
    let mut buffer = node.alloc::<u8>((len as usize).checked_add(alignment - 1)?).ok()?;
    let start = buffer.as_mut_ptr().map_addr(|address| address.next_multiple_of(alignment));
    HEAP_USED.store(true, Relaxed);
    lock_buffers().insert(start.addr(), buffer);
    Some(start)
}

/// Returns whether the buffer came from [`allocate`].
pub fn free(start: *mut u8) -> bool {
    if !HEAP_USED.load(Relaxed) {
        return false;
    }
    let buffer = lock_buffers().remove(&start.addr());
    buffer.is_some()
}
