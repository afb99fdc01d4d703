//! A biased lock, which needs no atomic read-modify-write while only one thread has ever acquired it.
//!
//! An ordinary mutex accounts for a sixth of a short call. Here the first thread to lock, the owner, marks
//! its critical sections with plain stores. A second thread revokes the bias permanently: it calls
//! `membarrier` and waits for the owner to unlock. From then on, all threads use the mutex.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, compiler_fence};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::membarrier;

// The values of `owner` that are not thread IDs.
const UNCLAIMED: usize = 0;
const REVOKING: usize = 1;
const SHARED: usize = 2;

/// The interval at which a revoking thread polls for the owner to unlock.
const REVOKE_POLL_INTERVAL: Duration = Duration::from_micros(50);

/// Replaces `membarrier` if a seccomp filter has since denied it. A store stays in a store buffer for
/// microseconds at most, and this duration also spans several timer interrupts.
const STORE_DRAIN_DURATION: Duration = Duration::from_millis(50);

/// A mutex without poisoning.
pub struct BiasedMutex<T> {
    /// Changed only under `mutex`, and never to an earlier value.
    owner: AtomicUsize,
    /// The first thread to take `mutex`, or [`SHARED`] once a second one has.
    only_thread: AtomicUsize,
    /// Written only by the owner.
    owner_holds_lock: AtomicBool,
    mutex: Mutex<()>,
    value: UnsafeCell<T>,
}

// SAFETY: only a guard accesses the value, and at most one exists. The owner's exists only while
// `owner_holds_lock` is set. Any other holds the mutex and has seen `SHARED`, which is stored once the owner
// has unlocked and cannot lock again without the mutex.
unsafe impl<T: Send> Sync for BiasedMutex<T> {}

pub struct Guard<'a, T> {
    lock: &'a BiasedMutex<T>,
    /// `None` for the owner.
    mutex_guard: Option<MutexGuard<'a, ()>>,
    /// Sharing a guard shares the value.
    _value: PhantomData<&'a mut T>,
}

impl<T> BiasedMutex<T> {
    pub fn new(value: T) -> Self {
        let owner = if membarrier::register() { UNCLAIMED } else { SHARED };
        Self {
            owner: owner.into(),
            only_thread: UNCLAIMED.into(),
            owner_holds_lock: false.into(),
            mutex: Mutex::new(()),
            value: value.into(),
        }
    }

    /// Not reentrant.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        let mutex_guard = if self.try_lock_as_owner() { None } else { self.lock_mutex() };
        Guard { lock: self, mutex_guard, _value: PhantomData }
    }

    pub fn has_had_several_threads(&self) -> bool {
        self.only_thread.load(Relaxed) == SHARED
    }

    #[inline(always)]
    fn try_lock_as_owner(&self) -> bool {
        let thread = get_thread_id();
        if self.owner.load(Relaxed) != thread || self.owner_holds_lock.load(Relaxed) {
            return false;
        }
        self.owner_holds_lock.store(true, Relaxed);
        // Pairs with `membarrier` in `revoke`: either that sees the store above, or the load below sees
        // `REVOKING`.
        compiler_fence(SeqCst);
        let still_owner = self.owner.load(Relaxed) == thread;
        if !still_owner {
            self.owner_holds_lock.store(false, Release);
        }
        still_owner
    }

    /// Locks the mutex and revokes any bias. Returns `None` on the first thread, which then holds the lock as
    /// owner.
    #[inline(never)]
    fn lock_mutex(&self) -> Option<MutexGuard<'_, ()>> {
        let mutex_guard = self.mutex.lock().unwrap_or_else(PoisonError::into_inner);
        let is_only_thread = [UNCLAIMED, get_thread_id()].contains(&self.only_thread.load(Relaxed));
        self.only_thread.store(if is_only_thread { get_thread_id() } else { SHARED }, Relaxed);
        match self.owner.load(Relaxed) {
            SHARED => {}
            UNCLAIMED => {
                self.owner_holds_lock.store(true, Relaxed);
                self.owner.store(get_thread_id(), Relaxed);
                return None;
            }
            _ => self.revoke(),
        }
        Some(mutex_guard)
    }

    #[cold]
    fn revoke(&self) {
        self.owner.store(REVOKING, SeqCst);
        if !membarrier::fence_all_threads() {
            std::thread::sleep(STORE_DRAIN_DURATION);
        }
        while self.owner_holds_lock.load(Acquire) {
            std::thread::sleep(REVOKE_POLL_INTERVAL);
        }
        self.owner.store(SHARED, Relaxed);
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the lock's only guard.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the lock's only guard, and it is borrowed mutably.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.mutex_guard.is_none() {
            self.lock.owner_holds_lock.store(false, Release);
        }
    }
}

/// An address that is unique among live threads. Its reuse happens after all accesses by the previous thread.
#[inline(always)]
fn get_thread_id() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    /// The owner of each lock acquires it in a tight loop while a second thread revokes the bias.
    #[test]
    fn no_update_is_lost_during_revocation() {
        let locks: Vec<_> = (0..2000).map(|_| (BiasedMutex::new(0u64), AtomicUsize::new(0))).collect();
        let add = |lock: &BiasedMutex<u64>| {
            let mut count = lock.lock();
            *count = black_box(*count) + 1;
        };
        let added: Vec<u64> = std::thread::scope(|scope| {
            scope.spawn(|| {
                for (lock, stage) in &locks {
                    while stage.load(Relaxed) == 0 {
                        std::thread::yield_now();
                    }
                    (0..100).for_each(|_| add(lock));
                    stage.store(2, Relaxed);
                }
            });
            let run_owner = |(lock, stage): &(BiasedMutex<u64>, AtomicUsize)| {
                add(lock);
                stage.store(1, Relaxed);
                1 + (0..100_000).take_while(|_| stage.load(Relaxed) == 1).map(|_| add(lock)).count() as u64
            };
            locks.iter().map(run_owner).collect()
        });
        for ((lock, _), added) in locks.iter().zip(added) {
            assert_eq!(*lock.lock(), added + 100);
        }
    }

    #[test]
    fn a_second_thread_waits_for_the_owner_to_unlock() {
        let lock = BiasedMutex::new("before");
        drop(lock.lock());
        let mut guard = lock.lock();
        std::thread::scope(|scope| {
            let second = scope.spawn(|| *lock.lock());
            while lock.owner.load(Relaxed) == get_thread_id() {
                std::thread::yield_now();
            }
            std::thread::sleep(20 * REVOKE_POLL_INTERVAL);
            *guard = "after";
            drop(guard);
            assert_eq!(second.join().unwrap(), "after");
        });
    }
}
