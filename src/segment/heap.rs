//! One rank's allocator. Its metadata is private, so no other rank can corrupt or block it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use offset_allocator::Allocation;

use super::arena::{Arena, HUGE_BLOCK_BYTES, find_whole_chunks};
use super::layout::{self, ARENA_BYTES, GROUP_SLOT_BYTES, GROUP_SLOT_COUNT};
use super::mapped_segment::MappedSegment;
use super::page_table::PageTable;
use super::segment_file::SegmentFile;
use crate::Result;
use crate::sys::mapping::Mapping;

/// Longer blocks get a dedicated extent, which is released when they are freed.
const MAX_ARENA_BLOCK_BYTES: usize = 8 << 20;
/// A rank caches up to this much unused memory. Above the limit, it trims the cache to half of it.
const IDLE_LIMIT: usize = 48 << 20;
/// Up to this many bytes of staging blocks keep their pages until their owner frees them.
const STAGED_LIMIT: usize = 16 << 20;

/// Bytes of the segment that belong to this rank until it frees them.
pub struct Block {
    offset: usize,
    len: usize,
    is_zeroed: bool,
    source: Source,
}

enum Source {
    Empty,
    GroupSlot(usize),
    Arena(Allocation, Staging),
    Extent(Arc<Mapping>),
}

enum Staging {
    NotStaged,
    /// It counts towards [`STAGED_LIMIT`].
    Retained,
    /// Its last reader may have discarded its pages.
    Discardable,
}

impl Block {
    /// The offset in the segment.
    #[inline]
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// Whether it was known to hold only zeros when it was allocated.
    #[inline]
    pub fn is_zeroed(&self) -> bool {
        self.is_zeroed
    }
}

#[derive(Default)]
pub struct Heap(Mutex<State>);

#[derive(Default)]
struct State {
    arenas: Vec<Arena>,
    /// The arena to try first. It may have been released.
    recent_index: usize,
    staged_bytes: usize,
    group_slots: [GroupSlot; GROUP_SLOT_COUNT],
}

#[derive(Default)]
struct GroupSlot {
    is_used: bool,
    reserved_bytes: usize,
}

impl Heap {
    pub fn alloc(&self, segment: &MappedSegment, len: usize) -> Result<Block> {
        let attempt = || match len {
            0 => Ok(Block { offset: 0, len, is_zeroed: true, source: Source::Empty }),
            1..=MAX_ARENA_BLOCK_BYTES => self.lock().alloc(segment, len),
            _ => alloc_extent(segment, len),
        };
        attempt().inspect_err(|_| self.lock().trim(segment, 0)).or_else(|_| attempt())
    }

    pub fn alloc_group_slot(&self, file: &SegmentFile, rank: usize, len: usize) -> Result<Option<Block>> {
        assert!(len <= GROUP_SLOT_BYTES);
        let slots = &mut self.lock().group_slots;
        let Some(index) = slots.iter().position(|slot| !slot.is_used) else { return Ok(None) };
        let (slot, offset) = (&mut slots[index], layout::group_slot(file.rank_count, rank, index));
        if slot.reserved_bytes < len {
            file.set_memory_policy(&file.mapping, offset..offset + GROUP_SLOT_BYTES);
            file.reserve(&file.mapping, offset..offset + len)?;
            slot.reserved_bytes = len;
        }
        slot.is_used = true;
        Ok(Some(Block { offset, len, is_zeroed: false, source: Source::GroupSlot(index) }))
    }

    /// Returns whether the last reader of `block` should discard its pages.
    pub fn mark_staged(&self, block: &mut Block) -> bool {
        let Source::Arena(_, staging) = &mut block.source else { return true };
        let mut state = self.lock();
        if state.staged_bytes + block.len > STAGED_LIMIT {
            *staging = Staging::Discardable;
            return true;
        }
        *staging = Staging::Retained;
        state.staged_bytes += block.len;
        false
    }

    pub fn free(&self, segment: &MappedSegment, Block { offset, len, source, .. }: Block) {
        match source {
            Source::Empty => {}
            Source::GroupSlot(index) => self.lock().group_slots[index].is_used = false,
            Source::Extent(mapping) => segment.release(mapping),
            Source::Arena(allocation, staging) => {
                let state = &mut *self.lock();
                let index = state.arenas.iter().position(|arena| arena.mapping.range().contains(&offset));
                state.recent_index = index.expect("an arena stays while it has blocks");
                let arena = &mut state.arenas[state.recent_index];
                arena.free(allocation, len);
                match staging {
                    Staging::NotStaged => {}
                    Staging::Retained => state.staged_bytes -= len,
                    Staging::Discardable => arena.discard(find_whole_chunks(offset, len)),
                }
                if state.count_idle_bytes() > IDLE_LIMIT {
                    state.trim(segment, IDLE_LIMIT / 2);
                }
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn alloc_extent(segment: &MappedSegment, len: usize) -> Result<Block> {
    let (mapping, is_zeroed) = segment.claim(len)?;
    segment.file.reserve(&mapping, mapping.range()).inspect_err(|_| segment.release(mapping.clone()))?;
    Ok(Block { offset: mapping.range().start, len, is_zeroed, source: Source::Extent(mapping) })
}

impl State {
    fn alloc(&mut self, segment: &MappedSegment, len: usize) -> Result<Block> {
        let (arena_count, has_huge_pages) = (self.arenas.len(), len >= HUGE_BLOCK_BYTES);
        let first_index = self.recent_index.min(arena_count);
        for index in (first_index..arena_count).chain(0..first_index).chain([arena_count]) {
            if index == arena_count {
                self.add_arena(segment, has_huge_pages, Arena::compute_min_len(len))?;
            }
            if self.arenas[index].has_huge_pages == has_huge_pages
                && let Some((allocation, offset, is_zeroed)) = self.arenas[index].alloc(&segment.file, len)?
            {
                self.recent_index = index;
                let source = Source::Arena(allocation, Staging::NotStaged);
                return Ok(Block { offset, len, is_zeroed, source });
            }
        }
        unreachable!("a new arena has room for its first block")
    }

    /// Each new arena doubles the total for its page size, so address space grows with use.
    fn add_arena(&mut self, segment: &MappedSegment, has_huge_pages: bool, min_len: usize) -> Result<()> {
        let siblings = || self.arenas.iter().filter(|arena| arena.has_huge_pages == has_huge_pages);
        let total_bytes: usize = siblings().map(|arena| arena.mapping.range().len()).sum();
        let block_count = siblings().map(|arena| arena.block_count).sum();
        // If a resource limit has shrunk the heap, the first ranks must leave space for the others.
        let rank_quota = PageTable(&segment.file).get_heap().len() / segment.file.rank_count / 4;
        let len = total_bytes.min(rank_quota).clamp(min_len, ARENA_BYTES);
        let (mapping, is_zeroed) = segment.claim(len).or_else(|_| segment.claim(min_len))?;
        self.arenas.push(Arena::new(mapping, is_zeroed, has_huge_pages, block_count));
        Ok(())
    }

    fn count_idle_bytes(&self) -> usize {
        self.arenas.iter().map(Arena::count_idle_bytes).sum()
    }

    /// Releases empty arenas, and then the idle pages of others, until at most `kept_bytes` are idle.
    fn trim(&mut self, segment: &MappedSegment, kept_bytes: usize) {
        let mut idle_bytes = self.count_idle_bytes();
        for index in (0..self.arenas.len()).rev() {
            if self.arenas[index].block_count == 0 && idle_bytes > kept_bytes {
                idle_bytes -= self.arenas[index].count_idle_bytes();
                segment.release(self.arenas.remove(index).mapping);
            }
        }
        for arena in self.arenas.iter_mut().rev() {
            if idle_bytes > kept_bytes {
                idle_bytes -= arena.count_idle_bytes();
                arena.discard(arena.mapping.range());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;
    use crate::ErrorKind;
    use crate::segment::arena::CHUNK_BYTES;
    use crate::segment::{JoinOptions, Rendezvous, Segment, UnjoinedSegment};

    fn create_single_rank_segment() -> Segment {
        let rendezvous = Rendezvous::Forked { unjoined: UnjoinedSegment::new(1).unwrap(), rank: 0 };
        Segment::join(rendezvous, &JoinOptions::default(), |_| {}).unwrap()
    }

    fn read_resident_bytes(segment: &Segment) -> usize {
        segment.file.descriptor.get().unwrap().metadata().unwrap().blocks() as usize * 512
    }

    #[test]
    fn blocks_are_aligned_disjoint_and_report_zeroing_correctly() {
        let segment = create_single_rank_segment();
        let mut live: Vec<Block> = Vec::new();
        let mut seed = 1usize;
        for _ in 0..600 {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            if live.len() > 20 {
                segment.free(live.swap_remove((seed >> 20) % live.len()));
            }
            let block = segment.alloc(1 + (seed >> 40 >> ((seed >> 32) % 24))).unwrap();
            let (start, end) = (block.offset(), block.offset() + block.len);
            assert!(start.is_multiple_of(128));
            assert_eq!(
                segment.find_offset(segment.translate(start, block.len).addr(), block.len),
                Some(start)
            );
            assert!(live.iter().all(|other| end <= other.offset() || other.offset() + other.len <= start));
            let ends = [start, (end - 1) / 8 * 8].map(|offset| segment.word(offset));
            assert!(!block.is_zeroed() || ends.iter().all(|word| word.load(Relaxed) == 0));
            ends.iter().for_each(|word| word.store(u64::MAX, Relaxed));
            live.push(block);
        }
    }

    #[test]
    fn freed_memory_above_the_idle_limit_is_released() {
        let segment = create_single_rank_segment();
        let before = read_resident_bytes(&segment);
        for (len, count, kept) in [(40 << 20, 1, 0), (100, 20_000, 8 << 20), (4 << 20, 40, IDLE_LIMIT)] {
            let blocks: Vec<_> = (0..count).map(|_| segment.alloc(len).unwrap()).collect();
            assert!(read_resident_bytes(&segment) >= before + len * count);
            blocks.into_iter().for_each(|block| segment.free(block));
            assert!(read_resident_bytes(&segment) <= before + kept + CHUNK_BYTES);
        }
    }

    #[test]
    fn a_preferred_node_covers_only_the_memory_that_a_rank_owns() {
        use crate::sys::numa::read_policy_mode;
        if let Err(cause) = read_policy_mode(None) {
            return eprintln!("skipped: get_mempolicy fails with {cause}");
        }
        let node = crate::sys::topology::Place::from_cpus(&crate::sys::topology::get_affinity()[..1]).node;
        // The kernel refuses node 1023, which does not exist.
        for (preferred_node, expected) in [(node, true), (1023, false)] {
            let rendezvous = Rendezvous::Forked { unjoined: UnjoinedSegment::new(1).unwrap(), rank: 0 };
            let options = JoinOptions { preferred_node: Some(preferred_node), ..JoinOptions::default() };
            let segment = Segment::join(rendezvous, &options, |_| {}).unwrap();
            // A second mapping sees the file's policy, as a peer does.
            let peer_mapping = Mapping::new(&segment.file.descriptor, 0..segment.len()).unwrap();
            let is_preferred = |offset| {
                read_policy_mode(Some(peer_mapping.start().wrapping_add(offset))) == Ok(libc::MPOL_PREFERRED)
            };
            let slot = segment.alloc_group_slot(100).unwrap().unwrap().offset();
            let (short_block, long_block) = (segment.alloc(100).unwrap(), segment.alloc(10 << 20).unwrap());
            let extent = long_block.offset();
            let owned = [segment.rank_area(0), slot, short_block.offset(), extent];
            assert_eq!(owned.map(is_preferred), [expected; 4]);
            segment.free(long_block);
            assert_eq!([0, slot + GROUP_SLOT_BYTES, extent].map(is_preferred), [false; 3]);
        }
    }

    #[test]
    fn allocating_more_than_ram_fails() {
        let segment = create_single_rank_segment();
        for len in [crate::sys::memory::read_total_bytes(), usize::MAX] {
            assert_eq!(segment.alloc(len).err().unwrap().kind(), ErrorKind::OutOfResources);
        }
        assert_eq!(segment.alloc(0).unwrap().len, 0);
    }
}
