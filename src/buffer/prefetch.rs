//! Cache-line prefetch hints. They never fault, even for an invalid address.

use std::arch::asm;

macro_rules! prefetch {
    ($address:expr, $x86:literal, $arm:literal) => {
        // SAFETY: a prefetch has no effect that a program can observe.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!($x86, in(reg) $address, options(nostack, preserves_flags, readonly));
            #[cfg(target_arch = "aarch64")]
            asm!($arm, in(reg) $address, options(nostack, preserves_flags, readonly));
        }
    };
}

/// Prefetches the cache line at `address` in shared state.
#[inline(always)]
pub fn for_reading(address: *const u8) {
    prefetch!(address, "prefetcht0 [{}]", "prfm pldl1keep, [{}]");
}

/// Prefetches the cache line at `address` in exclusive state, so that a later store does not stall.
#[inline(always)]
pub fn for_writing(address: *const u8) {
    prefetch!(address, "prefetchw [{}]", "prfm pstl1keep, [{}]");
}

/// Blocks speculative loads until earlier stores are visible. A fence alone lets loads execute early and
/// replays them, by which time a poll has taken its cache line from a peer that was about to write it.
#[inline(always)]
pub fn block_speculative_loads() {
    std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction.
    unsafe {
        std::arch::x86_64::_mm_lfence()
    }
}
