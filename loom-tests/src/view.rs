//! `Memory` on loom: one rank's view of the arena.

use std::cell::{Cell, RefCell};
use std::ops::{DerefMut, Range};
use std::panic::Location;
use std::rc::Rc;
use std::sync::atomic::Ordering::{self, Relaxed};

use shmcoll::Result;
use shmcoll::internals::layout::{CACHE_LINE_BYTES, common};
use shmcoll::internals::{Hints, Mailbox, Memory, MessageMemory, Pool, RecycledBufferStack, SharedMemory};
use shmcoll::raw::Span;

use crate::arena::{Arena, WORD};
use crate::schedule::{Schedule, Wait, newest};
use crate::{Model, weaken};

const COMMON: usize = 64;
/// A flag that represents the contents of the withdrawable buffer: 1 once they have changed.
const OVERWRITTEN: usize = 256;
/// The word through which the two sides of an asymmetric fence synchronize.
const ASYMMETRIC_FENCE: usize = 384;
/// Zeros, which a reader gets in place of the changed contents.
const POISON: usize = 512;
const AREAS: usize = 1024;

// Offsets in a rank's area, after its doorbell and its inbox.
const SPARE: usize = 1792;
const CONTROL: usize = 2048;
const POOL: usize = 4096;
const HEAP: Range<usize> = 6144..10240;
const PRIVATE: Range<usize> = 10240..11264;
const RECYCLED_BUFFERS: Range<usize> = 11264..11520;
const AREA_BYTES: usize = RECYCLED_BUFFERS.end;

/// What the ranks of one execution share.
pub struct Job {
    pub arena: Arena,
    pub schedule: Schedule,
    model: Model,
    wait: Wait,
    /// The number of wake-ups of each rank.
    wakes: Box<[Cell<usize>]>,
    /// The buffer whose readers race with its owner by design.
    withdrawable: RefCell<Range<usize>>,
}

impl Job {
    pub fn new(model: Model, wait: Wait, words: usize) -> Rc<Self> {
        Rc::new(Self {
            arena: Arena::new(AREAS + model.ranks * AREA_BYTES, words),
            schedule: Schedule::new(model.ranks, model.bounds.stale_loads),
            model,
            wait,
            wakes: vec![Cell::new(0); model.ranks].into(),
            withdrawable: RefCell::default(),
        })
    }
}

/// One rank's `Memory`.
pub struct View {
    job: Rc<Job>,
    rank: usize,
    pool: RefCell<Pool<Range<usize>>>,
    mailbox: RefCell<Mailbox>,
    heap: RefCell<Range<usize>>,
    private: RefCell<Range<usize>>,
    /// The offsets and values loaded by the current poll.
    polled: RefCell<Vec<(usize, u64)>>,
    freed: Cell<usize>,
}

impl View {
    pub(crate) fn new(job: Rc<Job>, rank: usize) -> Self {
        let own = |range: Range<usize>| area(rank) + range.start..area(rank) + range.end;
        let (count, bytes) = job.model.recycled_buffers;
        assert!(count * bytes <= RECYCLED_BUFFERS.len(), "the model has too many recycled buffers");
        let recycled_buffers = RecycledBufferStack::new(
            own(RECYCLED_BUFFERS.start..RECYCLED_BUFFERS.start + count * bytes),
            bytes,
            job.model.ranks,
        );
        Self {
            pool: RefCell::new(Pool::new(own(POOL..POOL + job.model.pool), recycled_buffers)),
            mailbox: RefCell::new(Mailbox::new(rank, job.model.ranks, job.model.inbox, job.model.unmatched)),
            heap: RefCell::new(own(HEAP)),
            private: RefCell::new(own(PRIVATE)),
            polled: RefCell::default(),
            freed: Cell::new(0),
            job,
            rank,
        }
    }

    /// Four cache lines of `rank` for a test's own descriptor cells and flags.
    pub fn get_spare_offset(&self, rank: usize) -> usize {
        area(rank) + SPARE
    }

    /// The control block of `rank`.
    pub fn control(&self, rank: usize) -> Range<usize> {
        area(rank) + CONTROL..area(rank) + POOL
    }

    /// How many heap blocks this rank has freed.
    pub fn blocks_freed(&self) -> usize {
        self.freed.get()
    }

    /// The arena, after recording this thread's writes.
    pub(crate) fn arena(&self) -> &Arena {
        self.job.schedule.record_activity();
        self.job.arena.record_changes();
        &self.job.arena
    }

    pub(crate) fn allocate_range(&self, shared: bool, len: usize) -> usize {
        let mut free = if shared { &self.heap } else { &self.private }.borrow_mut();
        let at = free.start;
        free.start += len.next_multiple_of(CACHE_LINE_BYTES);
        assert!(free.start <= free.end, "the model's heap is too small");
        at
    }

    pub(crate) fn wait(&self) -> Wait {
        self.job.wait
    }

    pub(crate) fn begin_poll(&self) {
        self.polled.borrow_mut().clear();
    }

    /// Returns once another poll could give a different result.
    pub(crate) fn spin(&self) {
        let (arena, polled) = (self.arena(), self.polled.borrow());
        let changed = || polled.iter().any(|&(at, value)| arena.word(at).latest.get() != value);
        self.job.schedule.idle(self.rank, changed);
    }

    /// A futex wait, with no timeout and no spurious wake-up.
    pub(crate) fn sleep(&self, doorbell_offset: usize, value: u64) {
        if newest(self.arena().flag(doorbell_offset), Relaxed) == value {
            let wakes = &self.job.wakes[self.rank];
            let before = wakes.get();
            self.job.schedule.idle(self.rank, || wakes.get() != before);
        }
    }

    /// From now on peers read `range` as if by relaxed loads, so that a race with
    /// [`Self::overwrite_withdrawn`] gives them wrong bytes and is not itself an error.
    pub(crate) fn make_withdrawable(&self, range: Range<usize>) {
        self.job.withdrawable.replace(range);
    }

    /// Changes the contents of the withdrawable buffer.
    pub fn overwrite_withdrawn(&self) {
        self.store(OVERWRITTEN, 1, Relaxed);
    }
}

fn area(rank: usize) -> usize {
    AREAS + rank * AREA_BYTES
}

impl Hints for View {}

impl Memory for View {
    fn lock_pool(&self) -> impl DerefMut<Target = Pool<Self::Block>> {
        self.pool.borrow_mut()
    }

    fn get_recycled_buffer_bytes(&self) -> usize {
        self.job.model.recycled_buffers.1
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
        self.job.arena.len()
    }

    fn get_common_area(&self) -> usize {
        COMMON
    }

    fn get_rank_area(&self, world: usize) -> usize {
        area(world)
    }

    #[track_caller]
    fn load(&self, at: usize, order: Ordering) -> u64 {
        if self.wait() == Wait::Spin && at == COMMON + common::SLEEPERS {
            return 0;
        }
        let value = self.job.schedule.load(self.arena().flag(at), weaken::apply_weakening(order));
        self.polled.borrow_mut().push((at, value));
        value
    }

    #[track_caller]
    fn store(&self, at: usize, value: u64, order: Ordering) {
        let word = self.arena().flag_to_overwrite(at);
        // A zero over the first zero changes nothing, yet would double what a later load may read.
        if value != 0 || order != Relaxed || word.is_stored.get() {
            word.atomic.store(value, weaken::apply_weakening(order));
            word.record_store(value);
        }
    }

    #[track_caller]
    fn fetch_add(&self, at: usize, value: u64, order: Ordering) -> u64 {
        // A guard that is dropped by a failing test must not enter loom again.
        if std::thread::panicking() {
            return 0;
        }
        let word = self.arena().flag(at);
        let before = word.atomic.fetch_add(value, weaken::apply_weakening(order));
        word.record_store(before.wrapping_add(value));
        before
    }

    #[track_caller]
    fn compare_exchange(&self, at: usize, old: u64, new: u64, order: Ordering) -> bool {
        let word = self.arena().flag(at);
        let replaced =
            word.atomic.compare_exchange(old, new, weaken::apply_weakening(order), Relaxed).is_ok();
        if replaced {
            word.record_store(new);
        }
        replaced
    }

    #[track_caller]
    fn fence(&self, order: Ordering) {
        if self.wait() == Wait::Spin && Location::caller().file().ends_with("doorbell.rs") {
            return;
        }
        self.arena();
        match weaken::apply_weakening(order) {
            Relaxed => {}
            order => loom::sync::atomic::fence(order),
        }
    }

    #[track_caller]
    fn light_fence(&self, order: Ordering) {
        self.heavy_fence(order);
    }

    /// A light and a heavy fence are totally ordered, and the earlier happens before the later.
    #[track_caller]
    fn heavy_fence(&self, order: Ordering) {
        if self.wait() == Wait::Sleep && weaken::apply_weakening(order) == order {
            self.arena().flag(ASYMMETRIC_FENCE).atomic.fetch_add(0, Ordering::AcqRel);
        }
    }

    fn wake(&self, at: usize) {
        let wakes = &self.job.wakes[(at - AREAS) / AREA_BYTES];
        wakes.set(wakes.get() + 1);
    }

    fn get_readable_span(&self, at: usize, len: usize) -> Span {
        if !self.job.withdrawable.borrow().contains(&at) {
            self.arena().record_read(at, len);
        } else if self.load(OVERWRITTEN, Relaxed) != 0 {
            return self.job.arena.span(POISON, len);
        }
        self.job.arena.span(at, len)
    }

    fn get_writable_span(&self, at: usize, len: usize) -> Span {
        self.arena().record_write(at, len);
        self.job.arena.span(at, len)
    }

    fn find_heap_offset(&self, span: Span) -> Option<usize> {
        let at = self.job.arena.offset_of(span.as_ptr().addr());
        ((AREAS..self.get_extent()).contains(&at) && HEAP.contains(&((at - AREAS) % AREA_BYTES)))
            .then_some(at)
    }

    fn read_peer(&self, world: usize, address: usize, into: Span) -> bool {
        let at = self.job.arena.offset_of(address);
        assert!(PRIVATE.contains(&(at - area(world))), "not private memory of rank {world}");
        let allowed = self.job.model.denied != Some(self.rank);
        if allowed {
            into.copy_from(self.get_readable_span(at, into.len()));
        }
        allowed
    }

    fn alloc(&self, len: usize) -> Result<(usize, Self::Block)> {
        let at = self.allocate_range(true, len);
        Ok((at, at..at + len.next_multiple_of(WORD)))
    }

    fn free(&self, block: Self::Block) {
        self.arena().record_free(block);
        self.freed.set(self.freed.get() + 1);
    }
}
