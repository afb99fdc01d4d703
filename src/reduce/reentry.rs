//! Detects calls into the library from a user's reduction, which runs under a communicator's lock.

use std::cell::Cell;
use std::mem::DropGuard;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::{Error, Result};

/// Lets programs without custom reductions skip the thread-local lookup.
static HAS_RUN_CUSTOM_REDUCTION: AtomicBool = AtomicBool::new(false);

thread_local!(static IS_IN_REDUCTION: Cell<bool> = const { Cell::new(false) });

#[inline]
pub(super) fn run_custom_reduction(combine: impl FnOnce()) {
    if !HAS_RUN_CUSTOM_REDUCTION.load(Relaxed) {
        HAS_RUN_CUSTOM_REDUCTION.store(true, Relaxed);
    }
    let _restore = DropGuard::new(IS_IN_REDUCTION.replace(true), |previous| IS_IN_REDUCTION.set(previous));
    combine();
}

/// Returns an error if this thread is inside a custom reduction.
#[inline(always)]
pub fn check_not_in_reduction() -> Result<()> {
    if HAS_RUN_CUSTOM_REDUCTION.load(Relaxed) && IS_IN_REDUCTION.get() {
        return Err(Error::invalid("a custom reduction must not make calls on a communicator or a request"));
    }
    Ok(())
}
