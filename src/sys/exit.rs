//! Handlers that run when the process exits normally.

/// Has `exit`, or a return from `main`, call `handler`. Does nothing if the C library is out of memory.
pub fn register_handler(handler: extern "C" fn()) {
    // SAFETY: the handler is a function of this library, and the C library runs it before unloading that.
    unsafe { libc::atexit(handler) };
}
