//! Lookup of a communicator's state.
//!
//! An attribute owns the state, because the host reuses handles. A small cache avoids `MPI_Comm_get_attr` on
//! most calls.
//!
//! The program's delete callbacks may call collectives on a communicator that is being freed. The host never
//! deletes an attribute set at that point, so its cache slot would stay valid for a reused handle. MPICH runs
//! the callbacks only when the communicator's last request completes, which differs between ranks. Our callback
//! may then run before the program's, so it sets a marker name, which is destroyed with the communicator.

use std::cell::{Cell, OnceCell};
use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use crate::comm_state::CommState;
use crate::error::{BAD_ARGUMENT, CallError, CallResult, Reason};
use crate::host::{self, Family, Handle, hash_to_slot};
use crate::layer::Layer;

/// The number of calls on a new communicator that fall back to the host. A short-lived communicator then needs
/// no set-up, and a long-lived one amortises it.
const WARM_UP_CALLS: u32 = 32;
/// The number of calls before a communicator is cached: more than a delete callback is likely to make during a
/// free that is not intercepted.
const CALLS_WITHOUT_SLOT: u32 = 8;

/// The name of a communicator whose free was deferred, after its entry is deleted.
const FREED_NAME: &CStr = c"freed (shmcoll)";
/// `MPI_MAX_OBJECT_NAME` in the MPICH family.
const NAME_BYTES: usize = 128;

/// The state of one communicator. MPI allows one collective at a time on it, so it needs no lock.
#[derive(Default)]
pub struct Entry {
    call_count: Cell<u32>,
    state: OnceCell<Result<CommState, Reason>>,
    slot: Cell<Option<&'static Slot>>,
    /// The program has freed the communicator, though the host may not have yet.
    freed: Cell<bool>,
}

/// A communicator that this thread is freeing, linked to the enclosing free, if a delete callback started this one.
struct Freeing {
    key: usize,
    outer: *const Freeing,
}

thread_local! {
    /// Has no destructor, since programs free communicators in exit handlers.
    static FREEING: Cell<*const Freeing> = const { Cell::new(std::ptr::null()) };
}

/// A cache slot, owned by the communicator that sets `key`. Only calls on that communicator read `entry`, and
/// MPI requires the program to order those with each other and before the free.
struct Slot {
    key: AtomicUsize,
    entry: AtomicPtr<Entry>,
}

const SLOTS: usize = 1024;
/// The cache's associativity: the number of consecutive slots probed.
const ASSOCIATIVITY: usize = 4;
const FREE: usize = 0;

static TABLE: [Slot; SLOTS + ASSOCIATIVITY] =
    [const { Slot { key: AtomicUsize::new(FREE), entry: AtomicPtr::new(std::ptr::null_mut()) } }; _];

#[inline]
fn get_candidate_slots(key: usize) -> &'static [Slot] {
    &TABLE[hash_to_slot(key, SLOTS)..][..ASSOCIATIVITY]
}

/// The state of `comm`, valid for the duration of one collective.
#[inline]
pub fn get_comm_state<'call>(layer: &'static Layer, comm: Handle) -> CallResult<&'call CommState> {
    let entry = find_cached_entry(layer.abi.key(comm)).map_or_else(|| query_host(layer, comm), Ok)?;
    match entry.state.get() {
        Some(Ok(state)) => Ok(state),
        _ => entry.warm_up(layer, comm),
    }
}

#[inline]
fn find_cached_entry<'call>(key: usize) -> Option<&'call Entry> {
    let slot =
        get_candidate_slots(key).iter().find(|slot| slot.key.load(Relaxed) == key).filter(|_| key != FREE)?;
    // SAFETY: the slot is this communicator's, so its entry lives until that is freed.
    Some(unsafe { &*slot.entry.load(Relaxed) })
}

/// Runs `free`, and makes later collectives on `comm` fall back to the host.
pub fn with_freeing_comm(layer: &Layer, comm: Handle, free: impl FnOnce() -> c_int) -> c_int {
    let freeing = Freeing { key: layer.abi.key(comm), outer: FREEING.get() };
    let attach_for_deferred_free =
        || (layer.abi.family == Family::Mpich).then(|| attach_entry(layer, comm).ok())?;
    // The host refuses to free the world.
    if freeing.key != layer.abi.world.0
        && !layer.abi.is_null(comm, layer.abi.comm_null)
        && let Some(entry) = find_cached_entry(freeing.key)
            .or_else(|| find_attached_entry(layer, comm).ok()?.or_else(attach_for_deferred_free))
    {
        entry.release_slot();
        entry.freed.set(true);
    }
    FREEING.set(&freeing);
    let code = free();
    FREEING.set(freeing.outer);
    code
}

fn is_being_freed(key: usize) -> bool {
    // SAFETY: each link lies in a frame of `with_freeing_comm` that this thread is still inside.
    let follow = |frame: *const Freeing| unsafe { frame.as_ref() };
    std::iter::successors(follow(FREEING.get()), |frame| follow(frame.outer)).any(|frame| frame.key == key)
}

#[cold]
fn query_host<'call>(layer: &Layer, comm: Handle) -> CallResult<&'call Entry> {
    if layer.abi.is_null(comm, layer.abi.comm_null) {
        return Err(BAD_ARGUMENT);
    }
    if is_being_freed(layer.abi.key(comm)) {
        return Err(CallError::Fallback(Reason::BeingFreed));
    }
    if layer.world_only {
        return Err(CallError::Fallback(Reason::LateStart));
    }
    match find_attached_entry(layer, comm)? {
        Some(entry) if entry.freed.get() => Err(CallError::Fallback(Reason::BeingFreed)),
        Some(entry) => Ok(entry),
        None if has_freed_name(layer, comm) => Err(CallError::Fallback(Reason::BeingFreed)),
        None => attach_entry(layer, comm),
    }
}

/// Whether `comm` has the marker name of a deferred free.
pub fn has_freed_name(layer: &Layer, comm: Handle) -> bool {
    if layer.abi.family != Family::Mpich || layer.abi.is_null(comm, layer.abi.comm_null) {
        return false;
    }
    let mut name = [0; NAME_BYTES];
    // SAFETY: there is room for any name.
    unsafe { host::comm_get_name(comm, name.as_mut_ptr()) }.is_ok()
        && name.starts_with(FREED_NAME.to_bytes_with_nul())
}

fn find_attached_entry<'call>(layer: &Layer, comm: Handle) -> CallResult<Option<&'call Entry>> {
    let (entry, found) = host::comm_get_attr(comm, layer.entry_key).map_err(|_| BAD_ARGUMENT)?;
    // SAFETY: `attach_entry` stored the value, and it lives until the communicator is freed.
    Ok((found != 0).then(|| unsafe { &*(entry as *const Entry) }))
}

/// Attaches a new entry to `comm`.
pub fn attach_entry<'call>(layer: &Layer, comm: Handle) -> CallResult<&'call Entry> {
    let address = Box::into_raw(Box::<Entry>::default());
    // SAFETY: the attribute owns the box from here on, and `delete_entry` frees it.
    unsafe { host::comm_set_attr(comm, layer.entry_key, address as usize).map(|()| &*address) }
}

/// The host calls this when it frees a communicator that has an entry.
pub unsafe extern "C" fn delete_entry(comm: Handle, _: c_int, entry: *mut c_void, _: *mut c_void) -> c_int {
    // SAFETY: the value is the box that `attach_entry` made, and the host deletes it once.
    let entry = unsafe { Box::from_raw(entry.cast::<Entry>()) };
    entry.release_slot();
    if entry.freed.get() && Layer::get().is_some_and(|layer| !is_being_freed(layer.abi.key(comm))) {
        // SAFETY: the name is a C string.
        _ = unsafe { host::comm_set_name(comm, FREED_NAME.as_ptr().cast()) };
    }
    0
}

impl Entry {
    /// All ranks count the same calls, so they set up in the same one.
    #[cold]
    fn warm_up(&self, layer: &'static Layer, comm: Handle) -> CallResult<&CommState> {
        let call_count = self.call_count.get();
        match self.state.get() {
            Some(state) => state.as_ref().map_err(|&reason| CallError::Fallback(reason)),
            None if call_count < WARM_UP_CALLS => {
                if call_count == CALLS_WITHOUT_SLOT {
                    self.acquire_slot(layer.abi.key(comm));
                }
                self.call_count.set(call_count + 1);
                Err(CallError::Fallback(Reason::WarmUp))
            }
            None => self
                .set_state(layer, comm, CommState::create_group(layer, comm))
                .and_then(|()| self.warm_up(layer, comm)),
        }
    }

    /// Stores the communicator's state or its permanent fallback reason, and caches the entry.
    pub fn set_state(&self, layer: &Layer, comm: Handle, state: CallResult<CommState>) -> CallResult {
        let state = match state {
            Ok(state) => Ok(state),
            Err(CallError::Fallback(reason)) => Err(reason),
            Err(error) => return Err(error),
        };
        _ = self.state.set(state);
        self.acquire_slot(layer.abi.key(comm));
        Ok(())
    }

    fn acquire_slot(&self, key: usize) {
        if self.slot.get().is_none() {
            let address = std::ptr::from_ref(self).cast_mut();
            let claim = |slot: &&Slot| slot.key.compare_exchange(FREE, key, Acquire, Relaxed).is_ok();
            self.slot.set(
                get_candidate_slots(key)
                    .iter()
                    .find(claim)
                    .inspect(|slot| slot.entry.store(address, Relaxed)),
            );
        }
    }

    fn release_slot(&self) {
        self.slot.take().inspect(|slot| slot.key.store(FREE, Release));
    }
}
