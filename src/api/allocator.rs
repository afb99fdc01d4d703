//! The shared heap as a [`std::alloc::Allocator`].

use std::alloc::{AllocError, Allocator, Layout};
use std::collections::BTreeMap;
use std::fmt;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::Communicator;
use super::shared::{ALIGNMENT, OwnedBlock};
use crate::progress::Endpoint;
use crate::sys::mapping::HUGE_PAGE;

/// The live blocks of all allocators, by the address that was returned. The table is private, unlike a header
/// in each block, so no peer can corrupt it. No other lock is acquired while it is locked.
static BLOCKS: Mutex<BTreeMap<usize, OwnedBlock>> = Mutex::new(BTreeMap::new());

/// An [`Allocator`] for the shared heap, from [`Communicator::allocator`]. Cloning it increments a reference
/// count.
///
/// Operations accept a `Vec<T, SharedAllocator>` or a `Box<[T], SharedAllocator>` as an owned or borrowed
/// buffer, and peers access it directly, as they do a [`SharedBuffer`](crate::SharedBuffer).
///
/// - Any thread may use it, also inside a custom reduction. The allocator and its blocks stay usable after the
///   communicator has failed or been dropped.
/// - A block is valid until it is deallocated, which any `SharedAllocator` can do. Until then it keeps the job's
///   segment mapped, and [`spawn`](crate::spawn) refuses to start ranks. A leaked block does both permanently.
/// - A block occupies a multiple of 128 bytes. Growing or shrinking it copies its contents.
///
/// # Errors
/// Allocation fails if memory is exhausted, if the alignment exceeds 2 MiB, and in a forked child. Zero-sized
/// allocations always succeed. `Vec` and `Box` abort the process on failure, except in [`Vec::try_reserve`] and
/// [`Vec::try_reserve_exact`].
///
/// # Forking
/// A forked child keeps the blocks that it inherits, and its writes and deallocations do not affect its parent.
/// It may see the parent's later writes, so the caller of `fork` must ensure that the child neither uses nor
/// drops a value that the parent modifies, unless its type is [`Pod`](bytemuck::Pod).
///
/// # Examples
/// ```
/// use shmcoll::{InPlace, ReduceOp, op};
///
/// let mut comm = shmcoll::Communicator::from_env()?;
/// let mut samples = Vec::new_in(comm.allocator());
/// samples.extend(0..1000u32);
/// comm.broadcast(&mut samples, 0)?;
///
/// samples.push(1000);
/// let (_, maxima) = comm.start(op::allreduce(InPlace, samples, ReduceOp::Max))?.wait()?;
/// assert_eq!(maxima[1000], 1000);
/// # Ok::<(), shmcoll::Error>(())
/// ```
#[derive(Clone)]
pub struct SharedAllocator {
    endpoint: ManuallyDrop<Arc<Endpoint>>,
}

impl Communicator {
    /// Returns an allocator that puts a `Vec` or `Box` in the shared heap. Allocation is not collective.
    pub fn allocator(&self) -> SharedAllocator {
        SharedAllocator { endpoint: ManuallyDrop::new(self.group.membership.endpoint.clone()) }
    }
}

fn lock_blocks() -> MutexGuard<'static, BTreeMap<usize, OwnedBlock>> {
    BLOCKS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The contract of [`Allocator`] forbids unwinding from its methods and from its destructor.
fn abort_on_panic<T>(body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_payload| std::process::abort())
}

impl SharedAllocator {
    fn allocate_block(
        &self,
        layout: Layout,
        allocate: fn(&Arc<Endpoint>, usize) -> crate::Result<OwnedBlock>,
    ) -> Result<NonNull<[u8]>, AllocError> {
        if layout.size() == 0 {
            return Ok(NonNull::slice_from_raw_parts(layout.dangling_ptr(), 0));
        }
        // The padding is backed by memory, so it must be bounded.
        if layout.align() > HUGE_PAGE {
            return Err(AllocError);
        }
        abort_on_panic(|| {
            let max_padding = layout.align().saturating_sub(ALIGNMENT);
            let block = allocate(&self.endpoint, layout.size() + max_padding).map_err(|_| AllocError)?;
            let start = block.get_start().map_addr(|address| address.next_multiple_of(layout.align()));
            let start = NonNull::new(start).ok_or(AllocError)?;
            lock_blocks().insert(start.addr().get(), block);
            Ok(NonNull::slice_from_raw_parts(start, layout.size()))
        })
    }
}

// SAFETY: heap blocks are disjoint, and each has room for its layout after the padding. A block stays allocated
// and mapped while it is in `BLOCKS`, whatever happens to the allocators, and only `deallocate` removes it. Peers
// write it only during an operation that has exclusive access to it. Nothing here unwinds.
unsafe impl Allocator for SharedAllocator {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        self.allocate_block(layout, OwnedBlock::allocate)
    }

    fn allocate_zeroed(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        self.allocate_block(layout, OwnedBlock::allocate_zeroed)
    }

    unsafe fn deallocate(&self, start: NonNull<u8>, layout: Layout) {
        if layout.size() == 0 {
            return;
        }
        abort_on_panic(|| {
            // In a forked child, the lock may be held by a thread that no longer exists.
            let blocks = if self.endpoint.segment.is_inherited() {
                BLOCKS.try_lock().ok()
            } else {
                Some(lock_blocks())
            };
            let block = blocks.and_then(|mut blocks| blocks.remove(&start.addr().get()));
            // The table is unlocked by now.
            drop(block);
        });
    }
}

impl Drop for SharedAllocator {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let endpoint = unsafe { ManuallyDrop::take(&mut self.endpoint) };
        // The last reference drops the user's wait callbacks, whose destructors may panic.
        abort_on_panic(|| drop(endpoint));
    }
}

impl fmt::Debug for SharedAllocator {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("SharedAllocator").finish_non_exhaustive()
    }
}
