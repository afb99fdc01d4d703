//! Requests that borrow their buffers.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::pending::{Ownership, release_delivery};
use super::{Communicator, Op, Persistent, Request};
use crate::Result;
use crate::progress::{GroupHandle, wake};

/// Starts requests that borrow their buffers. See [`scope`].
pub struct Scope<'scope, 'env: 'scope> {
    state: &'scope ScopeState,
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

/// The groups in which a scope has started something.
struct ScopeState {
    number: u64,
    groups: RefCell<Vec<GroupHandle>>,
}

/// Runs `body`, in which requests may borrow local buffers. All of them have finished when it returns,
/// even one that was given to `mem::forget`.
///
/// ```
/// use shmcoll::{Communicator, op};
///
/// let mut comm = Communicator::from_env()?;
/// let mut weights = [0.5f32; 64];
/// shmcoll::scope(|scope| {
///     let request = scope.start(&comm, op::broadcast(&mut weights, 0))?;
///     comm.barrier()?;
///     request.wait()?;
///     Ok::<(), shmcoll::Error>(())
/// })?;
/// # Ok::<(), shmcoll::Error>(())
/// ```
///
/// A buffer must outlive the scope:
///
/// ```compile_fail,E0597
/// let comm = shmcoll::Communicator::from_env().unwrap();
/// shmcoll::scope(|scope| {
///     let mut short_lived = vec![0u8; 64];
///     std::mem::forget(scope.start(&comm, shmcoll::op::broadcast(&mut short_lived, 0)));
/// });
/// ```
pub fn scope<'env, T>(body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> T) -> T {
    static NEXT_SCOPE_NUMBER: AtomicU64 = AtomicU64::new(1);
    let state = ScopeState { number: NEXT_SCOPE_NUMBER.fetch_add(1, Relaxed), groups: RefCell::default() };
    body(&Scope { state: &state, lifetimes: PhantomData })
}

impl<'scope> Scope<'scope, '_> {
    /// As [`Communicator::start`].
    #[inline]
    pub fn start<B: 'scope>(&self, comm: &Communicator, op: Op<'scope, B>) -> Result<Request<'scope, B>> {
        Ok(Request::start(comm, op, self.register(comm))?)
    }

    /// As [`Communicator::persistent`].
    pub fn persistent<B: 'scope>(
        &self,
        comm: &Communicator,
        op: Op<'scope, B>,
    ) -> Result<Persistent<'scope, B>> {
        Ok(Persistent::new(comm, op, self.register(comm))?)
    }

    #[inline]
    fn register<B>(&self, comm: &Communicator) -> Ownership<B> {
        let mut groups = self.state.groups.borrow_mut();
        if !groups.iter().rev().any(|group| std::ptr::eq(&**group, &*comm.group)) {
            groups.push(comm.group.clone());
        }
        Ownership::Borrowed { scope: self.state.number }
    }
}

impl Drop for ScopeState {
    fn drop(&mut self) {
        for group in self.groups.get_mut().iter().filter(|group| group.check_process().is_ok()) {
            let scoped: Vec<_> =
                group.lock_state().scoped.extract_if(.., |_, scope| *scope == self.number).collect();
            for (id, _) in scoped {
                group.unwatch(id).into_iter().for_each(wake);
                if group.abandon(id, None) {
                    release_delivery(group, group.finish(id));
                }
            }
        }
    }
}
