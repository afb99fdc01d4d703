//! Process-shared futex operations.

use std::sync::atomic::AtomicU64;
use std::time::Duration;

/// Sleeps while the low halves of `word` and `expected` are equal, until a wake, a signal or `timeout`.
pub fn sleep(word: &AtomicU64, expected: u64, timeout: Duration) {
    let seconds = timeout.as_secs().min(i32::MAX as u64);
    let timeout = libc::timespec { tv_sec: seconds as _, tv_nsec: timeout.subsec_nanos() as _ };
    let timeout = &raw const timeout;
    // SAFETY: both pointers are valid during the call, and the kernel only reads through them.
    unsafe { libc::syscall(libc::SYS_futex, low_half(word), libc::FUTEX_WAIT, expected as u32, timeout) };
}

/// Wakes all waiters on `word`.
pub fn wake(word: &AtomicU64) {
    // SAFETY: the kernel uses the address only as a key.
    unsafe { libc::syscall(libc::SYS_futex, low_half(word), libc::FUTEX_WAKE, i32::MAX) };
}

fn low_half(word: &AtomicU64) -> *const u32 {
    word.as_ptr().cast::<u32>().wrapping_add(cfg!(target_endian = "big").into())
}
