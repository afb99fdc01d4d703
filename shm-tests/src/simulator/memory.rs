//! The job's memory as one private mapping: the common area, the ranks' areas, the shared heap and,
//! past the end of the segment, the ranks' private buffers.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ops::{DerefMut, Range};
use std::rc::Rc;
use std::sync::atomic::Ordering;

use memmap2::{MmapOptions, MmapRaw};
use shmcoll::internals::layout::{CACHE_LINE_BYTES, rank};
use shmcoll::internals::{
    GroupInfo, Hints, Mailbox, Memory, MessageMemory, Pool, PrivateWork, RecycledBufferStack, SharedMemory,
    StagingBuffer, StepContext,
};
use shmcoll::raw::Span;

use super::Setup;
use super::cost_tracker::CostTracker;

const COMMON_BYTES: usize = 4096;
/// Address space only: pages appear when they are touched.
const ZONE_BYTES: usize = 2 << 30;
/// The contents of memory that must not be read.
const POISON: u8 = 0xDD;

/// Counts of the rare paths, so that a test can assert that it reached them.
#[derive(Debug, Default)]
pub struct Events {
    pub heap_staging_buffers: Cell<usize>,
    pub kernel_copies: Cell<usize>,
    pub kernel_denials: Cell<usize>,
    pub wakes: Cell<usize>,
}

/// A copy of the bytes of a span of the simulator.
pub fn bytes_of(span: Span) -> Vec<u8> {
    let mut bytes = vec![0; span.len()];
    // SAFETY: the vector outlives the span, and is not otherwise used meanwhile.
    unsafe { Span::new(bytes.as_mut_ptr(), bytes.len()) }.copy_from(span);
    bytes
}

/// Overwrites the start of a span of the simulator.
pub fn fill(span: Span, bytes: &[u8]) {
    // SAFETY: the slice outlives the span, which is only read.
    span.copy_from(unsafe { Span::new(bytes.as_ptr().cast_mut(), bytes.len()) });
}

pub(super) fn poison(span: Span) {
    // SAFETY: a span that may be a destination is valid for writes of its length.
    unsafe { span.as_ptr().write_bytes(POISON, span.len()) }
}

/// What all ranks share.
pub(super) struct Machine {
    mapping: MmapRaw,
    area_bytes: usize,
    heap: Range<usize>,
    next_shared: Cell<usize>,
    next_private: Cell<usize>,
    /// Blocks that have been freed, by length.
    freed: RefCell<HashMap<usize, Vec<usize>>>,
    denial_probability: f64,
    recycled_buffer_bytes: usize,
    rng: RefCell<fastrand::Rng>,
    clock: Cell<u64>,
    pub asleep: Box<[Cell<bool>]>,
    pub cost_tracker: Option<RefCell<CostTracker>>,
    pub events: Events,
}

impl Machine {
    pub fn new(setup: &Setup) -> Self {
        let area_bytes = rank::POOL + setup.pool_bytes;
        let heap = COMMON_BYTES + setup.size * area_bytes;
        let heap = heap..heap + ZONE_BYTES;
        let mapping = MmapOptions::new().len(heap.end + ZONE_BYTES).no_reserve_swap().map_anon();
        let areas = (COMMON_BYTES, area_bytes);
        let cost_tracker = |(model, hardware): (_, super::Topology)| {
            RefCell::new(CostTracker::new(model, hardware.places(setup.size), areas))
        };
        Self {
            mapping: mapping.expect("address space for the simulator").into(),
            area_bytes,
            next_shared: Cell::new(heap.start),
            next_private: Cell::new(heap.end),
            freed: RefCell::default(),
            denial_probability: setup.denial_probability,
            recycled_buffer_bytes: setup.recycled_buffers.1,
            rng: RefCell::new(fastrand::Rng::with_seed(!setup.seed)),
            clock: Cell::new(0),
            asleep: vec![Cell::new(false); setup.size].into(),
            cost_tracker: setup.hardware.map(cost_tracker),
            events: Events::default(),
            heap,
        }
    }

    fn span(&self, at: usize, len: usize) -> Span {
        // SAFETY: no reference ever covers the mapping, which outlives the ranks that use its spans.
        unsafe { Span::new(self.mapping.as_mut_ptr(), self.mapping.len()) }.part(at, len)
    }

    fn word(&self, at: usize) -> &Cell<u64> {
        assert!(at.is_multiple_of(8) && at < self.heap.end, "word {at} is not one of the segment");
        // SAFETY: aligned and inside the mapping, which only this thread uses, and only through
        // cells and raw pointers.
        unsafe { &*self.mapping.as_mut_ptr().add(at).cast() }
    }

    /// Sets a word before the ranks start, at no cost to any of them.
    pub fn preset(&self, at: usize, value: u64) {
        self.word(at).set(value);
    }

    fn offset_of(&self, address: usize) -> usize {
        address.wrapping_sub(self.mapping.as_ptr().addr())
    }

    /// Fresh bytes of the shared heap or of private memory, which are never freed.
    pub fn allocate_range(&self, len: usize, shared: bool) -> (usize, Span) {
        let next = if shared { &self.next_shared } else { &self.next_private };
        let at = next.replace((next.get() + len).next_multiple_of(2 * CACHE_LINE_BYTES));
        assert!(self.next_shared.get() <= self.heap.end, "the simulator's heap is full");
        (at, self.span(at, len))
    }
}

/// One rank's view of the memory.
pub struct View {
    pub(super) machine: Rc<Machine>,
    world: usize,
    pool: RefCell<Pool<Range<usize>>>,
    mailbox: RefCell<Mailbox>,
    /// Heap blocks that the pool holds.
    blocks: Cell<usize>,
}

impl View {
    pub(super) fn new(machine: Rc<Machine>, setup: &Setup, world: usize) -> Self {
        let area = COMMON_BYTES + world * machine.area_bytes;
        let (count, bytes) = setup.recycled_buffers;
        let first = machine.allocate_range((count + 1) * bytes, true).0;
        let recycled_buffers =
            RecycledBufferStack::new(first..first + (count + 1) * bytes - 1, bytes, setup.size);
        let pool = RefCell::new(Pool::new(area + rank::POOL..area + machine.area_bytes, recycled_buffers));
        let mailbox = RefCell::new(Mailbox::new(world, setup.size, setup.inbox_depth, setup.unmatched_bytes));
        Self { machine, world, pool, mailbox, blocks: Cell::new(0) }
    }

    pub(super) fn recycled_buffers(&self) -> Vec<usize> {
        self.lock_pool().recycled_buffers.iter_ids().collect()
    }

    /// Whether every staging buffer is free: no heap block is held, and the whole pool can be allocated.
    pub(super) fn has_no_staging_buffers(&self, group_info: &GroupInfo) -> bool {
        let whole = self.machine.area_bytes - rank::POOL - StagingBuffer::HEADER;
        self.lock_pool().free_released_blocks(self, usize::MAX);
        self.lock_pool().allocate(&StepContext::new(self, group_info), whole).is_ok()
            && self.blocks.get() == 0
    }

    #[inline]
    fn record_cost(&self, entry: impl FnOnce(&mut CostTracker)) {
        if let Some(cost_tracker) = &self.machine.cost_tracker {
            entry(&mut cost_tracker.borrow_mut());
        }
    }

    fn segment_span(&self, at: usize, len: usize) -> Span {
        assert!(at + len <= self.get_extent(), "{len} bytes at {at} are outside the segment");
        self.machine.span(at, len)
    }
}

impl Hints for View {
    /// Random, so that ranks disagree about every time.
    fn read_clock_ns(&self) -> u64 {
        self.machine.clock.update(|time| time + self.machine.rng.borrow_mut().u64(1..1000));
        self.machine.clock.get()
    }

    fn record_work(&self, work: PrivateWork) {
        self.record_cost(|cost_tracker| cost_tracker.charge_private_work(self.world, work));
    }
}

impl Memory for View {
    fn lock_pool(&self) -> impl DerefMut<Target = Pool<Self::Block>> {
        self.pool.borrow_mut()
    }

    fn get_recycled_buffer_bytes(&self) -> usize {
        self.machine.recycled_buffer_bytes
    }
}

impl MessageMemory for View {
    fn lock_mailbox(&self) -> impl DerefMut<Target = Mailbox> {
        self.mailbox.borrow_mut()
    }
}

impl SharedMemory for View {
    type Block = Range<usize>;

    fn get_extent(&self) -> usize {
        self.machine.heap.end
    }

    fn get_common_area(&self) -> usize {
        0
    }

    fn get_rank_area(&self, world: usize) -> usize {
        COMMON_BYTES + world * self.machine.area_bytes
    }

    fn load(&self, at: usize, _: Ordering) -> u64 {
        let mut unseen = 0;
        self.record_cost(|cost_tracker| unseen = cost_tracker.load(self.world, at));
        self.machine.word(at).get().wrapping_sub(unseen)
    }

    fn store(&self, at: usize, value: u64, _: Ordering) {
        let before = self.machine.word(at).replace(value);
        self.record_cost(|cost_tracker| cost_tracker.store(self.world, at, value.wrapping_sub(before)));
    }

    fn fetch_add(&self, at: usize, value: u64, _: Ordering) -> u64 {
        self.record_cost(|cost_tracker| cost_tracker.add(self.world, at, value));
        let word = self.machine.word(at);
        word.replace(word.get().wrapping_add(value))
    }

    fn compare_exchange(&self, at: usize, old: u64, new: u64, order: Ordering) -> bool {
        (self.load(at, order) == old).then(|| self.store(at, new, order)).is_some()
    }

    fn fence(&self, _: Ordering) {}

    fn light_fence(&self, _: Ordering) {}

    fn heavy_fence(&self, _: Ordering) {}

    fn wake(&self, at: usize) {
        let Machine { asleep, area_bytes, events, .. } = &*self.machine;
        if asleep[(at - COMMON_BYTES) / area_bytes].replace(false) {
            events.wakes.update(|count| count + 1);
        }
    }

    fn get_readable_span(&self, at: usize, len: usize) -> Span {
        self.record_cost(|cost_tracker| cost_tracker.read(self.world, at, len));
        self.segment_span(at, len)
    }

    fn get_writable_span(&self, at: usize, len: usize) -> Span {
        self.record_cost(|cost_tracker| cost_tracker.write(self.world, at, len));
        self.segment_span(at, len)
    }

    fn find_heap_offset(&self, span: Span) -> Option<usize> {
        Some(self.machine.offset_of(span.as_ptr().addr())).filter(|at| self.machine.heap.contains(at))
    }

    fn read_peer(&self, _: usize, address: usize, into: Span) -> bool {
        let machine = &*self.machine;
        let allowed = machine.rng.borrow_mut().f64() >= machine.denial_probability;
        if allowed {
            // SAFETY: the sender exposed the address of a buffer in this process, and keeps it until the ack.
            into.copy_from(unsafe { Span::new(std::ptr::with_exposed_provenance_mut(address), into.len()) });
        }
        let Events { kernel_copies, kernel_denials, .. } = &machine.events;
        if allowed { kernel_copies } else { kernel_denials }.update(|count| count + 1);
        allowed
    }

    fn alloc(&self, len: usize) -> shmcoll::Result<(usize, Self::Block)> {
        let machine = &*self.machine;
        let reused = machine.freed.borrow_mut().get_mut(&len).and_then(Vec::pop);
        let at = reused.unwrap_or_else(|| machine.allocate_range(len, true).0);
        poison(machine.span(at, len));
        self.blocks.update(|count| count + 1);
        machine.events.heap_staging_buffers.update(|count| count + 1);
        Ok((at, at..at + len))
    }

    fn free(&self, block: Self::Block) {
        poison(self.machine.span(block.start, block.len()));
        self.blocks.update(|count| count - 1);
        self.machine.freed.borrow_mut().entry(block.len()).or_default().push(block.start);
    }
}
