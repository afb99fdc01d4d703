//! Threads that the program has not asked for.

use std::io;
use std::mem::DropGuard;
use std::thread::{Builder, JoinHandle};

use nix::sys::signal::{SigSet, SigmaskHow, Signal};

/// Spawns a thread that receives no asynchronous signal, so that each still reaches the program's own threads or its
/// `signalfd`.
pub fn spawn_with_signals_blocked(
    name: &str,
    body: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    let mut blocked = SigSet::all();
    for fault in
        [Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGILL, Signal::SIGFPE, Signal::SIGSYS, Signal::SIGTRAP]
    {
        blocked.remove(fault);
    }
    let _restore =
        DropGuard::new(blocked.thread_swap_mask(SigmaskHow::SIG_BLOCK)?, |mask| _ = mask.thread_set_mask());
    Builder::new().name(name.into()).spawn(body)
}
