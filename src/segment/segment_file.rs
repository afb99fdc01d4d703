//! The segment's file and this process's mapping of everything before the heap.

use std::fs::File;
use std::mem::{DropGuard, offset_of};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::{Arc, LazyLock, OnceLock};

use super::errors::{Context, check_rank, check_version, corruption_error};
use super::layout::{self, ARENA_BYTES, Header, LAYOUT_VERSION, MAGIC, MAX_SEGMENT_BYTES, RankRecord};
use crate::sys::cgroup::Cgroups;
use crate::sys::guarded_file::GuardedFile;
use crate::sys::mapping::{HUGE_PAGE, Mapping};
use crate::sys::{fork, memfd, memory};
use crate::{Error, ErrorKind, Result};

/// Memory is reserved in steps, so that concurrent allocations by other processes are noticed.
const RESERVE_STEP: usize = 16 << 20;
/// Left unreserved, so that the program's next page fault does not trigger the OOM killer.
const HEADROOM: u64 = 8 << 20;

pub struct SegmentFile {
    /// The only descriptor of the file in this process: closing any would drop the rank's lock.
    pub descriptor: Arc<GuardedFile>,
    /// All of the file but the heap.
    pub mapping: Mapping,
    pub rank_count: usize,
    pub file_len: usize,
    /// Looked up on first use, so that a forked rank gets its own.
    pub cgroups: LazyLock<Cgroups>,
    /// The NUMA node for this rank's memory, if any. Set while joining.
    pub preferred_node: OnceLock<Option<u32>>,
}

impl SegmentFile {
    /// A new segment for `size` ranks.
    pub fn create(size: usize) -> Result<Self> {
        check_rank(0, size)?;
        let min_len = layout::heap_start(size, 0);
        let limit = memory::read_file_size_limit().unwrap_or(usize::MAX).min(MAX_SEGMENT_BYTES);
        if limit < min_len {
            let message =
                format!("{size} ranks need a file of {min_len} bytes, but `ulimit -f` allows only {limit}");
            return Err(Error::new(ErrorKind::OutOfResources, message));
        }
        // Larger than RAM, so that a contiguous free range exists even if the heap is fragmented.
        let len = limit.min(min_len + 4 * memory::read_total_bytes() + size * ARENA_BYTES);
        let file = memfd::create(len / HUGE_PAGE * HUGE_PAGE).context("create the segment")?;
        memfd::allocate(&file, 0..layout::record(size)).context("create the segment")?;
        let file = Self::map(file, size)?;
        file.header().version.store(LAYOUT_VERSION, Relaxed);
        file.header().rank_count.store(size as u64, Relaxed);
        file.header().magic.store(MAGIC, Relaxed);
        Ok(file)
    }

    /// The segment that another rank created for `size` ranks.
    pub fn open(file: File, size: usize) -> Result<Self> {
        if read_rank_count(&file)? != size {
            return Err(corruption_error("its rank count"));
        }
        Self::map(file, size)
    }

    fn map(file: File, rank_count: usize) -> Result<Self> {
        let file_len = file.metadata().context("open the segment")?.len() as usize;
        let heap_start = layout::heap_start(rank_count, file_len);
        if !(heap_start..=MAX_SEGMENT_BYTES).contains(&file_len) {
            return Err(corruption_error("its length"));
        }
        fork::install_handlers().context("open the segment")?;
        let descriptor = Arc::new(GuardedFile::new(file).context("open the segment")?);
        let action = format_args!("map {} MiB for {rank_count} ranks (see `ulimit -v`)", heap_start >> 20);
        let mapping = Mapping::new(&descriptor, 0..heap_start).context(action)?;
        let cgroups: LazyLock<Cgroups> = LazyLock::new(Cgroups::for_current_process);
        Ok(Self { descriptor, mapping, rank_count, file_len, cgroups, preferred_node: OnceLock::new() })
    }

    #[inline(always)]
    pub fn heap_start(&self) -> usize {
        self.mapping.range().end
    }

    /// The word that contains byte `offset`. Panics unless `offset` is before the heap.
    #[inline(always)]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset < self.heap_start(), "offset is outside the fixed mapping");
        debug_assert!(offset.is_multiple_of(8), "misaligned word");
        // SAFETY: it is aligned and stays mapped as long as `self`; any bits are a valid atomic.
        unsafe { AtomicU64::from_ptr(self.mapping.start().add(offset & !7).cast()) }
    }

    pub fn header(&self) -> &Header {
        // SAFETY: it is aligned and stays mapped as long as `self`, and all its fields are atomics.
        unsafe { &*self.mapping.start().cast() }
    }

    /// The record of each rank.
    pub fn records(&self) -> &[RankRecord] {
        &self.header().records[..self.rank_count]
    }

    /// Whether another process holds the liveness lock of `rank`. Returns true if the query fails.
    pub fn is_locked(&self, rank: usize) -> bool {
        !matches!(self.descriptor.get().and_then(|file| memfd::find_lock_holder(file, rank)), Ok(None))
    }

    /// Makes new pages in `range` of `mapping` prefer this rank's NUMA node, whichever process touches them.
    pub fn set_memory_policy(&self, mapping: &Mapping, range: Range<usize>) {
        if let Some(&node @ Some(_)) = self.preferred_node.get() {
            mapping.set_preferred_node(range, node);
        }
    }

    /// Undoes [`Self::set_memory_policy`] for an extent, whose next owner may set no policy.
    pub fn clear_memory_policy(&self, extent: &Mapping) {
        if let Some(Some(_)) = self.preferred_node.get() {
            extent.set_preferred_node(extent.range(), None);
        }
    }

    /// Backs `range` of `mapping` with memory. Checks the limits first, since the kernel would invoke the OOM
    /// killer instead of returning an error.
    pub fn reserve(&self, mapping: &Mapping, range: Range<usize>) -> Result<()> {
        let action = format_args!("reserve {} bytes of shared memory", range.len());
        let (in_flight, cgroups) = (&self.header().bytes_in_flight, &*self.cgroups);
        for start in range.clone().step_by(RESERVE_STEP) {
            let step = start..range.end.min(start + RESERVE_STEP);
            let unusable = in_flight.fetch_add(step.len() as u64, AcqRel).saturating_add(HEADROOM);
            let _in_flight = DropGuard::new(step.len() as u64, |len| _ = in_flight.fetch_sub(len, AcqRel));
            let required = unusable.saturating_add((range.end - start) as u64);
            let shortage = match memory::read_available_bytes() {
                Some(available) if available < required => Some(("machine", available)),
                _ => cgroups.find_memory_shortage(required).map(|available| ("memory cgroup", available)),
            };
            if let Some((subject, available)) = shortage {
                let usable = available.saturating_sub(unusable) + (start - range.start) as u64;
                let message = format!("cannot {action}: the {subject} has only {usable} bytes available");
                return Err(Error::new(ErrorKind::OutOfResources, message));
            }
            mapping.populate(step).context(action)?;
        }
        Ok(())
    }
}

/// Reads the word at `offset` without a mapping.
pub fn read_word(file: &File, offset: usize) -> Result<u64> {
    let mut bytes = [0; 8];
    file.read_exact_at(&mut bytes, offset as u64).context("read the segment")?;
    Ok(u64::from_ne_bytes(bytes))
}

/// Validates the header and returns the number of ranks.
pub fn read_rank_count(file: &File) -> Result<usize> {
    if read_word(file, offset_of!(Header, magic))? != MAGIC {
        return Err(corruption_error("its magic number"));
    }
    check_version(read_word(file, offset_of!(Header, version))?, LAYOUT_VERSION)?;
    let size = read_word(file, offset_of!(Header, rank_count))? as usize;
    check_rank(0, size).map(|()| size).map_err(|_| corruption_error("its rank count"))
}
