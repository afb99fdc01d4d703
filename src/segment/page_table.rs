//! The shared table through which ranks claim extents of the heap: runs of huge pages.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::layout;
use super::segment_file::SegmentFile;
use crate::sys::mapping::HUGE_PAGE;

/// A free page that holds no memory and reads as zeros.
const FREE_ZEROED: u64 = 0;
/// A free page that the kernel refused to discard.
const FREE_DIRTY: u64 = 1;

/// A page's entry is `FREE_ZEROED`, `FREE_DIRTY`, or the first and end page indices of its extent.
#[derive(Clone, Copy)]
pub struct PageTable<'a>(pub &'a SegmentFile);

impl<'a> PageTable<'a> {
    /// Claims the first free extent of at least `len` bytes. Also returns whether it reads as zeros.
    pub fn claim(self, len: usize) -> Option<(Range<usize>, bool)> {
        loop {
            let pages = self.find_free(len.div_ceil(HUGE_PAGE))?;
            if let Some(is_zeroed) = self.try_claim(pages.clone()) {
                return Some((pages.start * HUGE_PAGE..pages.end * HUGE_PAGE, is_zeroed));
            }
        }
    }

    /// Makes `extent` available to all ranks.
    pub fn release(self, extent: Range<usize>, is_zeroed: bool) {
        self.free_pages(extent.start / HUGE_PAGE..extent.end / HUGE_PAGE, is_zeroed);
        self.0.header().release_count.fetch_add(1, Release);
    }

    /// The offsets of the whole heap.
    pub fn get_heap(self) -> Range<usize> {
        self.0.heap_start()..self.0.file_len
    }

    /// The claimed extent that holds the offset `offset`.
    pub fn find_extent(self, offset: usize) -> Option<Range<usize>> {
        let heap = self.get_heap();
        let entry = heap.contains(&offset).then(|| self.get_entry(offset / HUGE_PAGE).load(Acquire))?;
        let extent = (entry >> 32) as usize * HUGE_PAGE..entry as u32 as usize * HUGE_PAGE;
        (extent.contains(&offset) && heap.start <= extent.start && extent.end <= heap.end).then_some(extent)
    }

    fn find_free(self, page_count: usize) -> Option<Range<usize>> {
        let mut first = self.0.heap_start() / HUGE_PAGE;
        while first + page_count <= self.0.file_len / HUGE_PAGE {
            let pages = first..first + page_count;
            let is_claimed = |&page: &usize| self.get_entry(page).load(Relaxed) > FREE_DIRTY;
            let Some(page) = pages.clone().find(is_claimed) else { return Some(pages) };
            first = self.find_extent(page * HUGE_PAGE).map_or(page + 1, |extent| extent.end / HUGE_PAGE);
        }
        None
    }

    /// Returns whether all `pages` read as zeros, or `None` if another rank claimed one of them first.
    fn try_claim(self, pages: Range<usize>) -> Option<bool> {
        let (claimed, mut is_zeroed) = ((pages.start as u64) << 32 | pages.end as u64, true);
        let claim_if_free = |entry| (entry <= FREE_DIRTY).then_some(claimed);
        for page in pages.clone() {
            let previous = self.get_entry(page).try_update(Acquire, Relaxed, claim_if_free);
            let previous = previous.inspect_err(|_| self.free_pages(pages.start..page, is_zeroed)).ok()?;
            is_zeroed &= previous == FREE_ZEROED;
        }
        Some(is_zeroed)
    }

    fn free_pages(self, pages: Range<usize>, is_zeroed: bool) {
        let entry = if is_zeroed { FREE_ZEROED } else { FREE_DIRTY };
        pages.for_each(|page| self.get_entry(page).store(entry, Release));
    }

    fn get_entry(self, page: usize) -> &'a AtomicU64 {
        self.0.word(layout::page_table(self.0.rank_count) + page * 8)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn claims_fill_gaps_and_a_failed_claim_is_rolled_back() {
        let mut segment_file = SegmentFile::create(1).unwrap();
        let start = segment_file.heap_start();
        segment_file.file_len = start + 200 * HUGE_PAGE;
        let (table, first) = (PageTable(&segment_file), start / HUGE_PAGE);
        let claim =
            |pages| table.claim(pages * HUGE_PAGE).map(|(extent, _)| (extent.start - start) / HUGE_PAGE);
        assert_eq!([claim(3), claim(130), claim(7), claim(61)], [Some(0), Some(3), Some(133), None]);
        table.release(start + 3 * HUGE_PAGE..start + 133 * HUGE_PAGE, true);
        assert_eq!(table.try_claim(first + 10..first + 135), None);
        assert_eq!([claim(130), claim(60), claim(1)], [Some(3), Some(140), None]);
        assert_eq!(table.find_extent(start + 5), Some(start..start + 3 * HUGE_PAGE));
    }
}
