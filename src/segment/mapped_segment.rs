//! The translation of segment offsets to addresses. An offset refers to the same bytes in every rank.
//!
//! Each rank maps everything before the heap when it joins, and each heap extent on first use. A peer's
//! extent is unmapped only after its owner has released it, which the protocol orders after every use.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};

use super::arena::find_whole_chunks;
use super::errors::Context;
use super::page_table::PageTable;
use super::segment_file::SegmentFile;
use crate::sys::biased::BiasedMutex;
use crate::sys::mapping::{HUGE_PAGE, Mapping};
use crate::{Error, ErrorKind, Result};

/// The parts of a segment that this process has mapped.
pub struct MappedSegment {
    pub(super) file: SegmentFile,
    /// By huge page of the heap: the address of its mapping minus the offset of that mapping, or null.
    bases: Box<[AtomicPtr<u8>]>,
    /// Lets a rank that has never allocated skip the lookup in `find_offset`.
    has_claimed: AtomicBool,
    extents: BiasedMutex<Extents>,
}

#[derive(Default)]
struct Extents {
    /// By offset. No two overlap.
    mappings: BTreeMap<usize, Arc<Mapping>>,
    /// By address: the extents that this rank has claimed and not released.
    own: BTreeMap<usize, Range<usize>>,
    /// By failed group: the offsets of the extents that its members may still read.
    pinned: BTreeMap<u64, BTreeSet<usize>>,
    /// Released extents that stay claimed while they are pinned.
    quarantined: Vec<Arc<Mapping>>,
    /// The header's release count when the mappings were last compared with the page table.
    release_count: u64,
}

impl MappedSegment {
    pub(super) fn new(file: SegmentFile) -> Self {
        // SAFETY: zeros are null pointers. Entries that are never used take no memory this way.
        let bases = unsafe { Box::new_zeroed_slice(file.file_len / HUGE_PAGE).assume_init() };
        Self { file, bases, has_claimed: false.into(), extents: BiasedMutex::new(Extents::default()) }
    }

    /// The word that contains byte `offset`. Invalid once its block is freed. Panics unless it is mapped.
    #[inline(always)]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        if offset < self.file.heap_start() {
            return self.file.word(offset);
        }
        std::hint::cold_path();
        let base = self.get_base(offset);
        assert!(!base.is_null(), "access to a part of the heap that is not mapped");
        // SAFETY: the word is aligned, so it cannot cross the end of its extent. It is mapped until its owner
        // frees it, which the protocol orders after this use.
        unsafe { AtomicU64::from_ptr(base.wrapping_add(offset & !7).cast()) }
    }

    /// The address of the `len` bytes at `offset`, valid until they are freed. Panics unless they are mapped.
    #[inline(always)]
    pub fn translate(&self, offset: usize, len: usize) -> *mut u8 {
        if self.is_before_heap(offset, len) {
            return self.file.mapping.start().wrapping_add(offset);
        }
        // Inlined, since a call that may return would make every access to the segment save its registers.
        std::hint::cold_path();
        let base = self.get_base(offset);
        let is_mapped = len == 0 || !base.is_null() && self.get_base(offset.saturating_add(len - 1)) == base;
        assert!(is_mapped, "access to a part of the heap that is not mapped");
        base.wrapping_add(offset)
    }

    /// The address of `offset`, unchecked, for prefetching.
    #[inline(always)]
    pub fn address(&self, offset: usize) -> *const u8 {
        if offset < self.file.heap_start() {
            return self.file.mapping.start().wrapping_add(offset);
        }
        std::hint::cold_path();
        self.get_base(offset).wrapping_add(offset)
    }

    #[inline(always)]
    fn is_before_heap(&self, offset: usize, len: usize) -> bool {
        offset <= self.file.heap_start() && len <= self.file.heap_start() - offset
    }

    #[inline(always)]
    fn get_base(&self, offset: usize) -> *mut u8 {
        self.bases.get(offset / HUGE_PAGE).map_or(null_mut(), |base| base.load(Acquire))
    }

    /// The offset of the `len` bytes at `address`, if they are all in one of this rank's extents.
    #[inline]
    pub fn find_offset(&self, address: usize, len: usize) -> Option<usize> {
        let extents = self.has_claimed.load(Relaxed).then(|| self.extents.lock())?;
        let (start, extent) = extents.own.range(..=address).next_back()?;
        (address - start + len <= extent.len()).then(|| extent.start + (address - start))
    }

    /// Maps the `len` bytes at `offset` if necessary. Returns false if no rank has allocated them.
    #[inline(always)]
    pub fn map(&self, offset: usize, len: usize) -> Result<bool> {
        if self.is_before_heap(offset, len) { Ok(true) } else { self.map_in_heap(offset, len) }
    }

    #[inline(never)]
    fn map_in_heap(&self, offset: usize, len: usize) -> Result<bool> {
        let extents = &mut self.extents.lock();
        let extent = PageTable(&self.file).find_extent(offset);
        let Some(extent) = extent.filter(|extent| len <= extent.end - offset) else { return Ok(false) };
        if extents.mappings.get(&extent.start).is_none_or(|mapping| mapping.range() != extent) {
            let mapping = self.map_extent(extents, extent)?;
            self.insert(extents, mapping);
        }
        Ok(true)
    }

    /// Claims and maps an extent of at least `len` bytes. Also returns whether it reads as zeros.
    pub(super) fn claim(&self, len: usize) -> Result<(Arc<Mapping>, bool)> {
        let table = PageTable(&self.file);
        let Some((extent, is_zeroed)) = table.claim(len) else {
            let heap = format!("the shared heap of {} MiB", table.get_heap().len() >> 20);
            let message =
                format!("cannot allocate {len} bytes in {heap}, whose size depends on RAM and `ulimit -f`");
            return Err(Error::new(ErrorKind::OutOfResources, message));
        };
        let extents = &mut self.extents.lock();
        let mapping = self.map_extent(extents, extent.clone());
        let mut mapping = mapping.inspect_err(|_| table.release(extent.clone(), is_zeroed))?;
        mapping.make_private_in_children();
        self.file.set_memory_policy(&mapping, mapping.range());
        extents.own.insert(mapping.start().addr(), extent);
        self.has_claimed.store(true, Relaxed);
        Ok((self.insert(extents, mapping), is_zeroed))
    }

    /// Returns the memory of a claimed extent to the system, and its offsets to all ranks.
    pub(super) fn release(&self, mapping: Arc<Mapping>) {
        let is_zeroed = mapping.discard(mapping.range()).is_ok();
        let extents = &mut self.extents.lock();
        extents.own.remove(&mapping.start().addr());
        if extents.pinned.values().any(|offsets| offsets.contains(&mapping.range().start)) {
            return extents.quarantined.push(mapping);
        }
        self.file.clear_memory_policy(&mapping);
        self.remove(extents, mapping.range());
        PageTable(&self.file).release(mapping.range(), is_zeroed);
    }

    /// Returns the whole pages within the `len` mapped bytes at `offset` to the kernel.
    pub fn discard(&self, offset: usize, len: usize) {
        let range = find_whole_chunks(offset, len);
        let last = self.extents.lock().mappings.range(..=range.start).next_back().map(|last| last.1.clone());
        if let Some(mapping) = last.filter(|last| !range.is_empty() && range.end <= last.range().end) {
            // If the discard fails, the owner reuses the pages.
            let _ = mapping.discard(range);
        }
    }

    /// Keeps this rank's current extents mapped on all ranks, even if they are freed, until
    /// [`Self::unpin_extents`]. Peers may keep reading a buffer after its call in `group` has failed.
    pub fn pin_extents(&self, group: u64) {
        let extents = &mut *self.extents.lock();
        extents.pinned.insert(group, extents.own.values().map(|extent| extent.start).collect());
    }

    /// Undoes any [`Self::pin_extents`] for `group`.
    pub fn unpin_extents(&self, group: u64) {
        let mut extents = self.extents.lock();
        let quarantined = extents.pinned.remove(&group).map(|_| std::mem::take(&mut extents.quarantined));
        drop(extents);
        quarantined.into_iter().flatten().for_each(|mapping| self.release(mapping));
    }

    /// Unmaps the extents that other ranks have released.
    pub fn unmap_released(&self) {
        self.remove_released(&mut self.extents.lock());
    }

    fn remove_released(&self, extents: &mut Extents) {
        let release_count = self.file.header().release_count.load(Acquire);
        if std::mem::replace(&mut extents.release_count, release_count) != release_count {
            let table = PageTable(&self.file);
            let is_released = |range: Range<usize>| table.find_extent(range.start) != Some(range);
            for (_, mapping) in extents.mappings.extract_if(.., |_, mapping| is_released(mapping.range())) {
                self.set_bases(mapping.range(), null_mut());
            }
        }
    }

    /// Maps the claimed `extent`. First unmaps all that has been released, which includes whatever overlaps it.
    fn map_extent(&self, extents: &mut Extents, extent: Range<usize>) -> Result<Mapping> {
        self.remove_released(extents);
        while let Some((_, last)) = extents.mappings.range(..extent.end).next_back()
            && last.range().end > extent.start
        {
            self.remove(extents, last.range());
        }
        let action = format_args!("map {} MiB of the shared heap (see `ulimit -v`)", extent.len() >> 20);
        Mapping::new(&self.file.descriptor, extent).context(action)
    }

    fn insert(&self, extents: &mut Extents, mapping: Mapping) -> Arc<Mapping> {
        let (offset, mapping) = (mapping.range().start, Arc::new(mapping));
        self.set_bases(mapping.range(), mapping.start().wrapping_sub(offset));
        extents.mappings.insert(offset, mapping.clone());
        mapping
    }

    fn remove(&self, extents: &mut Extents, extent: Range<usize>) {
        self.set_bases(extent.clone(), null_mut());
        extents.mappings.remove(&extent.start);
    }

    fn set_bases(&self, extent: Range<usize>, base: *mut u8) {
        extent.step_by(HUGE_PAGE).for_each(|offset| self.bases[offset / HUGE_PAGE].store(base, Release));
    }
}
