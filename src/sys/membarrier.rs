//! The expensive side of an asymmetric fence. The cheap side is a compiler fence.

/// Makes [`fence_all_threads`] reach this process, and returns whether it does. The first call takes some
/// milliseconds if the process has several threads.
pub fn register() -> bool {
    run_command(libc::MEMBARRIER_CMD_REGISTER_GLOBAL_EXPEDITED)
}

/// Executes a memory fence on every running thread of the registered processes. False if the call is denied.
pub fn fence_all_threads() -> bool {
    run_command(libc::MEMBARRIER_CMD_GLOBAL_EXPEDITED)
}

fn run_command(command: libc::c_int) -> bool {
    // SAFETY: the call takes no pointers.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}
