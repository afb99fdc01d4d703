//! Running the program's closures, whose panics must not unwind through the engine.

use std::any::Any;
use std::cell::Cell;
use std::mem::DropGuard;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{Error, Result};

thread_local!(static IS_IN_PROGRESS_CALLBACK: Cell<bool> = const { Cell::new(false) });

/// Whether this thread is inside the callback given to [`Options::progress`](crate::Options::progress).
pub fn is_in_progress_callback() -> bool {
    IS_IN_PROGRESS_CALLBACK.get()
}

/// Runs `callback` under the restrictions of a progress callback.
pub fn run_as_progress_callback(callback: impl FnOnce() -> Result<()>) -> Result<()> {
    let _restore =
        DropGuard::new(IS_IN_PROGRESS_CALLBACK.replace(true), |outer| IS_IN_PROGRESS_CALLBACK.set(outer));
    catch_panic(callback)
}

/// No user code unwinds through a lock of the engine, so poison would add nothing.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `body`, which may call a user's closure, and turns a panic into an error.
#[inline(always)]
pub fn catch_panic<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| Err(convert_panic(panic)))
}

/// Dropping a payload can panic too, which would leave a call queued with dangling buffers.
#[cold]
fn convert_panic(panic: Box<dyn Any + Send>) -> Error {
    let error = Error::from_panic(&*panic);
    std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(panic))));
    error
}
