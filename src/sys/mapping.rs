//! A shared mapping that starts on a huge page boundary.

use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use nix::errno::Errno;

use super::guarded_file::GuardedFile;
use super::{fork, memfd, numa, retry_on_eintr};

/// The size of a huge page where base pages have 4 KiB, and a multiple of every base page size.
pub const HUGE_PAGE: usize = 2 << 20;

/// The libc crate has it for glibc only.
const MADV_COLLAPSE: libc::c_int = 25;

/// A readable and writable range of a file that cannot shrink. Its methods take offsets in the file.
pub struct Mapping {
    start: *mut u8,
    range: Range<usize>,
    file: Arc<GuardedFile>,
    is_private_in_children: bool,
}

// SAFETY: the mapping belongs to no thread, and hands out only raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps `range`, in multiples of [`HUGE_PAGE`], of a file from [`memfd::create`].
    pub fn new(file: &Arc<GuardedFile>, range: Range<usize>) -> io::Result<Self> {
        let (descriptor, len) = (file.get()?.as_raw_fd(), range.len());
        let start = reserve_aligned(len)?;
        let mapping = Self { start: start.cast(), range, file: file.clone(), is_private_in_children: false };
        let (flags, offset) = (libc::MAP_SHARED | libc::MAP_FIXED, mapping.range.start as libc::off_t);
        // SAFETY: the range lies in our own reservation, which nothing uses yet.
        unsafe {
            Errno::result(libc::mmap(start, len, libc::PROT_NONE, flags, descriptor, offset))?;
            // Under `mlockall(MCL_FUTURE)`, access to a locked range would fill its holes.
            libc::munlock(start, len);
            Errno::result(libc::mprotect(start, len, libc::PROT_READ | libc::PROT_WRITE))?;
        }
        // A core dump would also fill the holes.
        let _ = mapping.advise(mapping.range(), libc::MADV_DONTDUMP);
        Ok(mapping)
    }

    /// Makes the mapping copy-on-write in forked children, so that their stores are not visible to this
    /// process.
    pub fn make_private_in_children(&mut self) {
        // SAFETY: `drop` unregisters the mapping before it unmaps it.
        unsafe { fork::register_private_mapping(self.start, self.range(), &self.file) };
        self.is_private_in_children = true;
    }

    /// The offsets that are mapped.
    #[inline(always)]
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    /// The address of the first byte.
    #[inline(always)]
    pub fn start(&self) -> *mut u8 {
        self.start
    }

    /// Prefaults the page-aligned `range`, with huge pages where possible. Preserves its contents.
    pub fn populate(&self, range: Range<usize>) -> io::Result<()> {
        let huge = range.start.next_multiple_of(HUGE_PAGE)..range.end / HUGE_PAGE * HUGE_PAGE;
        if !huge.is_empty() {
            // Collapsing works where faults yield no huge pages, but needs one page to start from.
            for offset in huge.clone().step_by(HUGE_PAGE) {
                let _ = self.advise(offset..offset + 1, libc::MADV_POPULATE_WRITE);
            }
            let _ = self.advise(huge, MADV_COLLAPSE);
        }
        // Kernels before 5.14 lack this advice. Where memory is short, the fallback names the cause.
        self.advise(range.clone(), libc::MADV_POPULATE_WRITE)
            .or_else(|_| memfd::allocate(self.file.get()?, range))
    }

    /// Returns the pages of the page-aligned `range` to the system. It reads as zeros afterwards.
    pub fn discard(&self, range: Range<usize>) -> io::Result<()> {
        // MPI registration caches intercept this advice. The kernel rejects it for locked pages.
        self.advise(range.clone(), libc::MADV_REMOVE).or_else(|_| memfd::discard(self.file.get()?, range))
    }

    /// Sets or removes the preferred NUMA node for new pages of the page-aligned `range`, and ignores a refusal.
    /// The policy belongs to the file: it applies to every process's faults, and outlives this mapping.
    pub fn set_preferred_node(&self, range: Range<usize>, node: Option<u32>) {
        let _ = numa::set_preferred_node(self.get_address(&range), range.len(), node);
    }

    fn get_address(&self, range: &Range<usize>) -> *mut u8 {
        assert!(self.range.start <= range.start && range.start <= range.end && range.end <= self.range.end);
        self.start.wrapping_add(range.start - self.range.start)
    }

    fn advise(&self, range: Range<usize>, advice: libc::c_int) -> nix::Result<()> {
        let start = self.get_address(&range).cast();
        // SAFETY: `self` maps the range, and advice changes it no more than another rank's store can.
        retry_on_eintr(|| Errno::result(unsafe { libc::madvise(start, range.len(), advice) })).map(drop)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.is_private_in_children {
            fork::unregister_private_mapping(self.start);
        }
        // SAFETY: `self` maps the range, and the owner of a mapping keeps no reference into it.
        unsafe { libc::munmap(self.start.cast(), self.range.len()) };
    }
}

/// Reserves `len` bytes of address space that start on a huge page boundary.
fn reserve_aligned(len: usize) -> io::Result<*mut libc::c_void> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: the kernel chooses a free address.
    let result = unsafe { libc::mmap(std::ptr::null_mut(), len + HUGE_PAGE, libc::PROT_NONE, flags, -1, 0) };
    let reservation = Errno::result(result)?;
    let start = reservation.map_addr(|address| address.next_multiple_of(HUGE_PAGE));
    let padding = start.addr() - reservation.addr();
    // SAFETY: both ranges are unused parts of the reservation. An empty one is refused, which does no harm.
    unsafe {
        libc::munmap(reservation, padding);
        libc::munmap(start.byte_add(len), HUGE_PAGE - padding);
    }
    Ok(start)
}
