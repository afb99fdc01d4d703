//! Error codes, and the conversion of errors and panics to them.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};

use shmcoll::{Error, ErrorKind, Result};

/// The return code of every call.
#[repr(C)]
#[derive(Clone, Copy)]
#[expect(clippy::enum_variant_names, reason = "C has one namespace for them all")]
pub enum Code {
    ShmcollOk = 0,
    /// A rank rejected an argument.
    ShmcollInvalidArgument,
    /// Two ranks made different calls.
    ShmcollMismatch,
    /// A rank exited or left the group before completing the operation.
    ShmcollPeerDied,
    ShmcollTimeout,
    /// A callback, or `shmcoll_fail`, ended the call.
    ShmcollInterrupted,
    /// A message is longer than its receive buffer.
    ShmcollTruncated,
    /// The ranks could not find or accept each other.
    ShmcollJoinFailed,
    ShmcollOutOfResources,
    /// Shared memory holds a value that no rank could have written.
    ShmcollCorrupt,
    /// The communicator was inherited through `fork`.
    ShmcollForked,
    /// A bug in the library.
    ShmcollPanicked,
    /// Any other failure.
    ShmcollSystemError,
}

thread_local! {
    static LAST_ERROR: RefCell<(CString, Vec<c_int>)> = RefCell::default();
}

/// The message of this thread's last error. It stays valid until the thread's next error.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_error_message() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().0.as_ptr()).unwrap_or(c"the thread is exiting".as_ptr())
}

/// The rank at `index` among those that caused this thread's last error, or -1 if `index` is out of range.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_error_rank(index: usize) -> c_int {
    LAST_ERROR.try_with(|last| last.borrow().1.get(index).copied()).ok().flatten().unwrap_or(-1)
}

/// Runs the body of an entry point, and converts an error or a panic to its code.
#[inline]
pub fn catch_errors(body: impl FnOnce() -> Result<()>) -> Code {
    match catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| Err(Error::from_panic(&*panic))) {
        Ok(()) => Code::ShmcollOk,
        Err(error) => set_last_error(&error),
    }
}

#[cold]
fn set_last_error(error: &Error) -> Code {
    let message = CString::new(error.to_string().replace('\0', " ")).unwrap_or_default();
    let ranks = error.ranks().iter().map(|&rank| rank as c_int).collect();
    _ = LAST_ERROR.try_with(|last| last.replace((message, ranks)));
    match error.kind() {
        ErrorKind::InvalidArgument => Code::ShmcollInvalidArgument,
        ErrorKind::Mismatch => Code::ShmcollMismatch,
        ErrorKind::PeerDied => Code::ShmcollPeerDied,
        ErrorKind::Timeout => Code::ShmcollTimeout,
        ErrorKind::Interrupted => Code::ShmcollInterrupted,
        ErrorKind::Truncated => Code::ShmcollTruncated,
        ErrorKind::Join => Code::ShmcollJoinFailed,
        ErrorKind::OutOfResources => Code::ShmcollOutOfResources,
        ErrorKind::Corrupt => Code::ShmcollCorrupt,
        ErrorKind::Forked => Code::ShmcollForked,
        ErrorKind::Panicked => Code::ShmcollPanicked,
        _ => Code::ShmcollSystemError,
    }
}

#[cold]
pub fn invalid_argument(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

#[inline]
pub fn require_non_null<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| invalid_argument(format!("{name} is null")))
}

#[inline]
pub fn to_non_negative(value: c_int, name: &str) -> Result<usize> {
    value.try_into().map_err(|_| invalid_argument(format!("{name} is negative: {value}")))
}

/// Checks that the output pointer `out` is not null, and initialises it to `value`, which it keeps on error.
#[inline]
pub fn init_output<'a, T>(out: Option<&'a mut MaybeUninit<T>>, name: &str, value: T) -> Result<&'a mut T> {
    require_non_null(out, name).map(|out| out.write(value))
}
