//! Shared memory that a forked child inherits.
//!
//! `fork` does not copy shared memory. So the child remaps its parent's buffers copy-on-write, and the parent
//! postpones the reuse of what the child may read until the child has exited or called `exec`.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use memmap2::MmapRaw;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};

use super::guarded_file::GuardedFile;
use super::memfd;

/// The number of the next child that inherits an [`Inheritable`]. Changed under the lock of [`REGISTRY`].
static NEXT_CHILD: AtomicU64 = AtomicU64::new(0);
static INHERITABLE_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Locked for the duration of each `fork`.
static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
    has_handlers: false,
    private_mappings: BTreeMap::new(),
    children: BTreeMap::new(),
});

struct Registry {
    has_handlers: bool,
    /// By address: the offsets and the file.
    private_mappings: BTreeMap<usize, (Range<usize>, Arc<GuardedFile>)>,
    /// By child number: the file that the child and its descendants have mapped. A child without one always
    /// counts as live.
    children: BTreeMap<u64, Option<GuardedFile>>,
}

thread_local! {
    /// Passed from the prepare handler to the other two. Has no destructor, since exit handlers may fork.
    static FORK_IN_PROGRESS: Cell<Option<ManuallyDrop<ForkState>>> = const { Cell::new(None) };
}

type ForkState = (MutexGuard<'static, Registry>, Option<MmapRaw>);

fn lock_registry() -> MutexGuard<'static, Registry> {
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Installs the handlers, once in a process. All else in this module needs them.
pub fn install_handlers() -> io::Result<()> {
    // Do not hold the registry here: `pthread_atfork` takes the lock under which `fork` runs the handlers.
    if std::mem::replace(&mut lock_registry().has_handlers, true) {
        return Ok(());
    }
    // SAFETY: the handlers are functions of this library, and the C library drops them if it is unloaded.
    match unsafe { libc::pthread_atfork(Some(prepare_fork), Some(resume_parent), Some(resume_child)) } {
        0 => Ok(()),
        code => {
            lock_registry().has_handlers = false;
            Err(io::Error::from_raw_os_error(code))
        }
    }
}

extern "C" fn prepare_fork() {
    let mut registry = lock_registry();
    registry.remove_exited_children();
    let mut mapping = None;
    if INHERITABLE_COUNT.load(Relaxed) > 0 {
        let (file, mapped) = create_child_file().ok().unzip();
        registry.children.insert(NEXT_CHILD.fetch_add(1, Relaxed), file);
        mapping = mapped;
    }
    FORK_IN_PROGRESS.set(Some(ManuallyDrop::new((registry, mapping))));
}

extern "C" fn resume_parent() {
    // Unmap before unlocking, so that no other child inherits the mapping.
    if let Some((_registry, mapping)) = FORK_IN_PROGRESS.take().map(ManuallyDrop::into_inner) {
        drop(mapping);
    }
}

extern "C" fn resume_child() {
    let Some((mut registry, mapping)) = FORK_IN_PROGRESS.take().map(ManuallyDrop::into_inner) else { return };
    std::mem::forget(mapping);
    registry.children.clear();
    for (address, (range, file)) in std::mem::take(&mut registry.private_mappings) {
        let Ok(file) = file.get() else { continue };
        let (start, offset) = (std::ptr::with_exposed_provenance_mut(address), range.start as libc::off_t);
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_FIXED | libc::MAP_NORESERVE;
        // SAFETY: the new mapping has the contents of the registered one that it replaces.
        unsafe { libc::mmap(start, range.len(), access, flags, file.as_raw_fd(), offset) };
    }
}

/// Creates a file and a writable mapping of it. The mapping lasts until `exec` or exit even if the child
/// closes its descriptors, and until then the file cannot be sealed against writes.
fn create_child_file() -> io::Result<(GuardedFile, MmapRaw)> {
    let file = memfd::create_empty("forked-child")?;
    file.set_len(1)?;
    let mapping = MmapRaw::map_raw(&file)?;
    Ok((GuardedFile::new(file)?, mapping))
}

impl Registry {
    fn remove_exited_children(&mut self) {
        let seal = |file: &File| fcntl(file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_WRITE)).is_ok();
        self.children.retain(|_, file| !file.as_ref().is_some_and(|file| file.get().is_ok_and(seal)));
    }
}

/// # Safety
/// `range` of `file` must stay mapped at `start` until [`unregister_private_mapping`].
pub(super) unsafe fn register_private_mapping(start: *mut u8, range: Range<usize>, file: &Arc<GuardedFile>) {
    lock_registry().private_mappings.insert(start.expose_provenance(), (range, file.clone()));
}

pub(super) fn unregister_private_mapping(start: *mut u8) {
    lock_registry().private_mappings.remove(&start.addr());
}

/// A field of each object that exposes shared memory to the program. Tracks the children that inherit the
/// object.
pub struct Inheritable {
    first_child: u64,
}

impl Inheritable {
    pub fn new() -> Self {
        INHERITABLE_COUNT.fetch_add(1, Relaxed);
        Self { first_child: NEXT_CHILD.load(Relaxed) }
    }

    /// The numbers of the children that have inherited the object so far.
    pub fn get_children(&self) -> Range<u64> {
        self.first_child..NEXT_CHILD.load(Relaxed)
    }
}

impl Clone for Inheritable {
    fn clone(&self) -> Self {
        INHERITABLE_COUNT.fetch_add(1, Relaxed);
        Self { first_child: self.first_child }
    }
}

impl Drop for Inheritable {
    fn drop(&mut self) {
        INHERITABLE_COUNT.fetch_sub(1, Relaxed);
    }
}

/// The numbers of the children that may still read what they have inherited, in ascending order.
pub fn list_live_children() -> Vec<u64> {
    let mut registry = lock_registry();
    registry.remove_exited_children();
    registry.children.keys().copied().collect()
}
