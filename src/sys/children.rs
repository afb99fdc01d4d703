//! Forking, reaping and killing child processes.

use std::io::Write;
use std::num::NonZeroUsize;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, ExitStatus};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use nix::sys::prctl;
use nix::sys::signal::{SigHandler, SigSet, Signal, kill, signal};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::{ForkResult, Pid, getpid, getppid};

use super::process::{iter_processes, read_stat};
use super::retry_on_eintr;
use crate::{Error, ErrorKind, Result};

/// The status of a Rust program that panicked.
const PANIC_EXIT_CODE: u8 = 101;

/// Runs `child` in a forked process, which exits with the returned code and is killed if this process exits
/// first. Fails if this process has other threads.
pub fn fork(child: impl FnOnce() -> u8) -> Result<Pid> {
    // A thread stays listed for a moment after it has been joined.
    if !wait_until(Duration::from_millis(50), || count_threads() == Some(1)) {
        let cause = match count_threads() {
            Some(count) => format!("this process has {count} threads"),
            None => "the threads of this process cannot be counted without /proc".to_owned(),
        };
        let advice = "fork before starting any thread, or in a test use `shmcoll::testing`";
        return Err(Error::new(ErrorKind::Forked, format!("cannot fork safely: {cause}; {advice}")));
    }
    // SAFETY: this is the only thread.
    unsafe { fork_unchecked(child) }
}

/// [`fork`] for the only running test, once the main thread of the test harness is blocked.
pub fn fork_beside_harness(child: impl FnOnce() -> u8) -> Result<Pid> {
    let is_harness_idle = || read_stat("self").is_some_and(|stat| stat.num_threads == 2 && stat.state == 'S');
    let is_main_thread = nix::unistd::gettid() == getpid();
    if is_main_thread || !wait_until(Duration::from_secs(5), is_harness_idle) {
        return fork(child);
    }
    // SAFETY: the only other thread is the harness, which holds no lock while it waits for the test result.
    unsafe { fork_unchecked(child) }
}

/// # Safety
/// No other thread may be changing anything that `child` uses.
unsafe fn fork_unchecked(child: impl FnOnce() -> u8) -> Result<Pid> {
    // Buffered output would otherwise be written by both processes.
    let _ = std::io::stdout().flush();
    let parent = getpid();
    // SAFETY: the caller guarantees that the child starts in a consistent state.
    match unsafe { nix::unistd::fork() }.map_err(|cause| Error::system("fork", cause))? {
        ForkResult::Parent { child } => Ok(child),
        ForkResult::Child if set_death_signal(parent).is_err() => exit(1),
        ForkResult::Child => catch_unwind(AssertUnwindSafe(child))
            .map_or_else(|_payload| exit(PANIC_EXIT_CODE), |code| exit(code)),
    }
}

/// Exits without running the exit handlers, which belong to the parent process.
pub fn exit(code: u8) -> ! {
    let _ = std::io::stdout().flush();
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code.into()) }
}

fn set_death_signal(parent: Pid) -> nix::Result<()> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    // The parent may have ended before the request was made.
    if getppid() == parent { Ok(()) } else { Err(Errno::ESRCH) }
}

/// Makes `command` start with no signal blocked, and be killed when the calling thread ends.
pub fn set_parent_death_signal(command: &mut Command) -> &mut Command {
    let parent = getpid();
    let prepare = move || Ok(set_death_signal(parent).and_then(|()| SigSet::empty().thread_set_mask())?);
    // SAFETY: the closure only makes system calls: it neither allocates nor locks.
    unsafe { command.pre_exec(prepare) }
}

/// Resets `SIGCHLD` to its default action. If it is ignored, the kernel discards exit statuses.
pub fn reset_sigchld() {
    // SAFETY: the default action installs no handler.
    let _ = unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) };
}

/// Matches any child in [`reap_exited`].
pub const ANY_CHILD: Pid = Pid::from_raw(-1);

/// Waits for `child` to exit.
pub fn reap(child: Pid) -> nix::Result<ExitStatus> {
    wait_pid(child, 0).map(|(_, status)| status)
}

/// Reaps the children that match `child` and have exited. Does not block.
pub fn reap_exited(child: Pid) -> impl Iterator<Item = (Pid, ExitStatus)> {
    std::iter::from_fn(move || wait_pid(child, libc::WNOHANG).ok().filter(|(pid, _)| pid.as_raw() != 0))
}

// nix's `waitpid` loses the status of a child that a real-time signal killed.
fn wait_pid(child: Pid, flags: i32) -> nix::Result<(Pid, ExitStatus)> {
    let mut status = 0;
    // SAFETY: `status` is valid for writing.
    let pid = retry_on_eintr(|| Errno::result(unsafe { libc::waitpid(child.as_raw(), &mut status, flags) }))?;
    Ok((Pid::from_raw(pid), ExitStatus::from_raw(status)))
}

/// Makes `waitid` report an exit without blocking or reaping.
const PEEK: WaitPidFlag = WaitPidFlag::WEXITED.union(WaitPidFlag::WNOHANG).union(WaitPidFlag::WNOWAIT);

/// Whether this process has a child that it has not reaped.
pub fn has_children() -> bool {
    waitid(Id::All, PEEK) != Err(Errno::ECHILD)
}

/// Whether `child` has exited. Does not reap it.
pub fn has_exited(child: Pid) -> bool {
    waitid(Id::Pid(child), PEEK) != Ok(WaitStatus::StillAlive)
}

/// Formats `status` as the predicate of a sentence, such as "exited with status 1".
pub fn describe_exit_status(status: ExitStatus) -> String {
    match status.signal().map(|number| (number, Signal::try_from(number))) {
        Some((_, Ok(signal))) => format!("was killed by {signal}"),
        Some((number, Err(_))) => format!("was killed by signal {number}"),
        None => format!("exited with status {}", status.code().unwrap_or_default()),
    }
}

/// Makes this process a child subreaper, so that [`kill_descendants`] finds orphaned descendants.
pub fn become_subreaper() -> Result<()> {
    reset_sigchld();
    prctl::set_child_subreaper(true).map_err(|cause| Error::system("become a child subreaper", cause))
}

/// Kills and reaps the children of this process, and then the orphans that are reparented to it.
pub fn kill_descendants() {
    while wait_pid(ANY_CHILD, libc::WNOHANG).is_ok() {
        let children = iter_processes().filter(|stat| stat.ppid == getpid().as_raw());
        let mut killed: Vec<_> = children.map(|stat| Pid::from_raw(stat.pid)).collect();
        killed.retain(|&pid| kill(pid, Signal::SIGKILL).is_ok());
        if killed.is_empty() {
            return;
        }
        for pid in killed {
            let _ = reap(pid);
        }
    }
}

/// The number of threads in this process.
pub fn count_threads() -> Option<usize> {
    read_stat("self").map(|stat| stat.num_threads as usize)
}

/// Polls until `condition` holds. Returns false if `timeout` expires first.
pub fn wait_until(timeout: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() >= timeout {
            return false;
        }
        std::thread::sleep((start.elapsed() / 8).clamp(Duration::from_micros(50), Duration::from_millis(20)));
    }
    true
}

/// Zeroed, page-aligned words that stay shared with processes forked later.
pub struct SharedWords(NonNull<[AtomicU64]>);

impl SharedWords {
    pub fn new(count: usize) -> Result<Self> {
        let bytes = NonZeroUsize::new(count * size_of::<AtomicU64>()).expect("`count` is nonzero");
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel picks the address, so no mapping is replaced.
        let start = unsafe { mmap_anonymous(None, bytes, access, MapFlags::MAP_SHARED) }
            .map_err(|cause| Error::system("map anonymous shared memory", cause))?;
        Ok(Self(NonNull::slice_from_raw_parts(start.cast(), count)))
    }
}

impl std::ops::Deref for SharedWords {
    type Target = [AtomicU64];

    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: the mapping lives as long as `self`, and every process accesses it only through atomics.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for SharedWords {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and no borrow of it is left.
        let _ = unsafe { munmap(self.0.cast(), size_of_val(&**self)) };
    }
}
