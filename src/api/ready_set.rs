//! Wakers that signal a file descriptor, for event loops that are not Rust executors.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Wake, Waker};

use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::sys::descriptor::move_above_stdio;
use crate::{Error, Result};

/// The tokens of the requests that have become ready, with a descriptor for `poll` or `epoll`.
///
/// Give [`Request::poll_ready`](crate::Request::poll_ready) a waker from [`Self::create_waker`]. The descriptor is
/// readable exactly while the set is not empty. Do not read or write it. In a forked child the set stays empty.
#[derive(Debug)]
pub struct ReadySet {
    eventfd: Arc<File>,
    state: Arc<Mutex<SetState>>,
    /// A forked child shares the eventfd with this process, and may have inherited the lock while it was held.
    process_id: u32,
}

#[derive(Debug)]
struct SetState {
    /// Upgraded only under the lock, so that dropping the set closes the descriptor at once.
    eventfd: Weak<File>,
    tokens: BTreeSet<u64>,
    /// Wakers of earlier generations have no effect.
    generation: u64,
}

struct TokenWaker {
    state: Arc<Mutex<SetState>>,
    process_id: u32,
    generation: u64,
    token: u64,
}

fn lock_in_process(state: &Mutex<SetState>, process_id: u32) -> Option<MutexGuard<'_, SetState>> {
    (process_id == std::process::id()).then(|| state.lock().unwrap_or_else(PoisonError::into_inner))
}

impl ReadySet {
    /// An empty set, with a new close-on-exec descriptor.
    pub fn new() -> Result<Self> {
        let eventfd = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
            .map_err(std::io::Error::from)
            .and_then(|eventfd| move_above_stdio(File::from(OwnedFd::from(eventfd))))
            .map(Arc::new)
            .map_err(|cause| Error::system("create an eventfd", cause))?;
        let state = SetState { eventfd: Arc::downgrade(&eventfd), tokens: BTreeSet::new(), generation: 0 };
        Ok(Self { eventfd, state: Arc::new(Mutex::new(state)), process_id: std::process::id() })
    }

    /// A waker that adds `token` to the set.
    pub fn create_waker(&self, token: u64) -> Waker {
        let generation = self.lock_state().map_or(0, |state| state.generation);
        Arc::new(TokenWaker { state: self.state.clone(), process_id: self.process_id, generation, token })
            .into()
    }

    /// Removes and returns all tokens.
    pub fn take_tokens(&self) -> Vec<u64> {
        self.lock_state().map_or_else(Vec::new, |mut state| self.drain(&mut state).into_iter().collect())
    }

    /// Removes all tokens, and disables the wakers that have been created so far.
    pub fn reset(&self) {
        if let Some(mut state) = self.lock_state() {
            state.generation += 1;
            self.drain(&mut state);
        }
    }

    fn lock_state(&self) -> Option<MutexGuard<'_, SetState>> {
        lock_in_process(&self.state, self.process_id)
    }

    fn drain(&self, state: &mut SetState) -> BTreeSet<u64> {
        if !state.tokens.is_empty() {
            _ = (&*self.eventfd).read(&mut [0; size_of::<u64>()]);
        }
        std::mem::take(&mut state.tokens)
    }
}

impl AsFd for ReadySet {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.eventfd.as_fd()
    }
}

impl Drop for ReadySet {
    fn drop(&mut self) {
        if let Some(mut state) = self.lock_state() {
            state.eventfd = Weak::new();
        }
    }
}

impl Wake for TokenWaker {
    fn wake(self: Arc<Self>) {
        if let Some(mut state) = lock_in_process(&self.state, self.process_id)
            && state.generation == self.generation
            && let Some(eventfd) = state.eventfd.upgrade()
            && state.tokens.insert(self.token)
            && state.tokens.len() == 1
        {
            // The counter is 0, so the write cannot fail.
            _ = (&*eventfd).write(&1u64.to_ne_bytes());
        }
    }
}
