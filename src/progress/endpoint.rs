//! What one rank's groups share: the segment, the payload pool, the mailbox and the list of background work.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use super::cpu_balancer::CpuBalancer;
use super::deferred::DeferredReleases;
use super::unwind::{catch_panic, lock};
use crate::Result;
use crate::buffer::{self, PollTuner, StorePolicy};
use crate::ops::message::Mailbox;
use crate::segment::{Block, RANK_BYTES, Segment};
use crate::sys::biased::BiasedMutex;
use crate::sys::membarrier;
use crate::transport::layout::rank;
use crate::transport::{GroupInfo, Member, Pool, RecycledBufferStack, doorbell, inbox, status};
use crate::tuning::RECYCLED_BUFFER_BYTES;

/// Bytes of unmatched messages above which payloads stay with their senders.
const MAX_UNMATCHED_BYTES: usize = 8 << 20;
/// The longest sleep, and so the time between checks that peers are alive.
const CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// A user callback that is called during waits. An error ends the wait.
pub type Callback = Arc<dyn Fn() -> Result<()> + Send + Sync>;

/// The callbacks that run while a rank waits.
#[derive(Clone, Default)]
pub struct WaitCallbacks {
    /// Called after every poll without progress. A wait with one never sleeps.
    pub progress: Option<Callback>,
    /// Called once per check interval, and after a signal has ended a sleep.
    pub interrupt: Option<Callback>,
}

/// Work that every wait and test advances: a group's requests, or the detached operations.
pub(super) trait Background: Send + Sync {
    /// Returns whether it made progress. It leaves the list once it is idle.
    fn advance(&self, polls_all: bool) -> bool;
    /// Detects the failures that no caller would look for.
    fn check_peers(&self) {}
    /// Finishes or fails, by `deadline`, what no caller would wait for.
    fn terminate(&self, _deadline: Instant) {}
}

/// A group that this rank has left, and whose memory peers may still read.
pub(super) struct RetiredGroup {
    pub id: u64,
    pub size: usize,
    pub control_offset: usize,
    pub blocks: Vec<Block>,
}

/// One rank of one job.
pub struct Endpoint {
    pub segment: Segment,
    pub world: Arc<GroupInfo>,
    pub callbacks: WaitCallbacks,
    /// The number of every group's first call.
    pub first_call: u64,
    /// The second of each pair is for recycled buffers, whose writer has them cached and loses nothing to an early poll.
    pub(super) store_policies: [StorePolicy; 2],
    pub(super) poll_tuners: [PollTuner; 2],
    pub(super) cpu_balancer: CpuBalancer,
    pub(super) pool: BiasedMutex<Pool<Block>>,
    pub(super) mailbox: BiasedMutex<Mailbox>,
    background: Mutex<Vec<Weak<dyn Background>>>,
    background_count: AtomicUsize,
    pub(super) retired: Mutex<VecDeque<RetiredGroup>>,
    deferred: Mutex<DeferredReleases<Self>>,
    joining_thread: ThreadId,
    group_id_count: AtomicU64,
    /// The first rank of the world that this one found dead.
    pub(super) first_dead_rank: OnceLock<usize>,
}

/// The jobs that this process is in, so that a wait in one advances requests in the others.
static ENDPOINTS: Mutex<Vec<Weak<Endpoint>>> = Mutex::new(Vec::new());
/// The process that last added to [`ENDPOINTS`].
static JOINED_PID: AtomicU32 = AtomicU32::new(0);
static ENDPOINT_COUNT: AtomicUsize = AtomicUsize::new(0);

/// The jobs that this process has joined, without those of a forked child's parent.
pub(super) fn list_endpoints() -> impl Iterator<Item = Arc<Endpoint>> {
    // In a forked child that has not joined, the lock may be held by a thread that no longer exists.
    let has_joined = || JOINED_PID.load(Relaxed) == std::process::id();
    let lock_list = move || ENDPOINTS.try_lock().ok().or_else(|| has_joined().then(|| lock(&ENDPOINTS)));
    let entries = (0..).map_while(move |index| lock_list()?.get(index).map(Weak::upgrade));
    entries.flatten().filter(|endpoint| !endpoint.segment.is_inherited())
}

/// The properties of a group of the ranks of `segment`.
pub(super) fn build_group_info(segment: &Segment, id: u64, rank: usize, members: Box<[Member]>) -> GroupInfo {
    let places: Vec<_> = members.iter().map(|member| segment.get_place(member.world_rank)).collect();
    let group = GroupInfo::new(id, rank, members, &places, segment.oversubscribed());
    GroupInfo { is_whole_job: places.len() == segment.size(), ..group }
}

impl Endpoint {
    pub fn new(segment: Segment, callbacks: WaitCallbacks, first_call: u64) -> Arc<Self> {
        buffer::detect_cpu_features();
        let (rank, size, oversubscribed) = (segment.rank(), segment.size(), segment.oversubscribed());
        let get_member =
            |world_rank| Member { world_rank, control_offset: segment.rank_area(world_rank) + rank::WORLD };
        let [start, middle, end] =
            [rank::POOL, rank::RECYCLED_BUFFERS, RANK_BYTES].map(|offset| segment.rank_area(rank) + offset);
        let create_pool = if oversubscribed { Pool::new_oversubscribed } else { Pool::new };
        let pool =
            create_pool(start..middle, RecycledBufferStack::new(middle..end, RECYCLED_BUFFER_BYTES, size));
        let mailbox = Mailbox::new(rank, size, inbox::select_depth(size), MAX_UNMATCHED_BYTES);
        let endpoint = Arc::new(Self {
            world: build_group_info(&segment, 0, rank, (0..size).map(get_member).collect()).into(),
            pool: BiasedMutex::new(pool),
            mailbox: BiasedMutex::new(mailbox),
            store_policies: Default::default(),
            poll_tuners: [oversubscribed; 2].map(PollTuner::new),
            cpu_balancer: CpuBalancer::new(rank, size),
            background: Mutex::default(),
            background_count: AtomicUsize::new(0),
            retired: Mutex::default(),
            deferred: Mutex::new(DeferredReleases::EMPTY),
            joining_thread: std::thread::current().id(),
            group_id_count: AtomicU64::new(0),
            first_dead_rank: OnceLock::new(),
            segment,
            callbacks,
            first_call,
        });
        // Oversubscribed ranks sleep too often to interrupt every CPU each time.
        if oversubscribed || !membarrier::register() {
            doorbell::disable_asymmetric_fence(&*endpoint);
        }
        JOINED_PID.store(std::process::id(), Relaxed);
        ENDPOINT_COUNT.fetch_add(1, Relaxed);
        lock(&ENDPOINTS).retain(|endpoint| endpoint.strong_count() > 0);
        lock(&ENDPOINTS).push(Arc::downgrade(&endpoint));
        endpoint
    }

    pub(super) fn get_check_interval(&self) -> Duration {
        let is_extended = self.segment.oversubscribed() && self.callbacks.interrupt.is_none();
        CHECK_INTERVAL * if is_extended { self.segment.get_poll_interval_factor() } else { 1 }
    }

    /// Whether a thread other than the caller has joined the job or used its mailbox.
    pub(super) fn has_other_threads(&self) -> bool {
        self.joining_thread != std::thread::current().id() || self.mailbox.has_had_several_threads()
    }

    /// An identifier that no other group of the job has.
    pub fn allocate_group_id(&self) -> u64 {
        (self.segment.rank() as u64) << 48 | (self.group_id_count.fetch_add(1, Relaxed) + 1)
    }

    /// Changes the list of background work.
    pub(super) fn edit_background(&self, edit: impl FnOnce(&mut Vec<Weak<dyn Background>>)) {
        let mut background = lock(&self.background);
        edit(&mut background);
        self.background_count.store(background.len(), Relaxed);
    }

    pub(super) fn remove_background(&self, work: &dyn Background) {
        self.edit_background(|list| list.retain(|entry| !std::ptr::addr_eq(entry.as_ptr(), work)));
    }

    /// From the back, so that work which leaves the list causes no other to be skipped.
    #[inline]
    pub(super) fn iter_background(&self) -> impl Iterator<Item = Arc<dyn Background>> {
        (0..self.background_count.load(Relaxed))
            .rev()
            .filter_map(|index| lock(&self.background).get(index)?.upgrade())
    }

    /// Advances every request of this rank once, and returns whether any made progress.
    #[inline]
    pub(super) fn advance_requests(&self, polls_all: bool) -> bool {
        let made_progress = self.iter_background().fold(false, |any, work| work.advance(polls_all) | any);
        let own_inbox =
            inbox::Inbox::for_rank(self, self.segment.rank(), inbox::select_depth(self.segment.size()));
        // An invalid envelope stays in the inbox, where the next receive reports it.
        let has_envelopes = own_inbox.peek(self, own_inbox.load_head(self)).is_some();
        made_progress || has_envelopes && self.mailbox.lock().set_all_aside(self) == Ok(true)
    }

    /// Advances the requests of this process's other jobs. Returns whether any made progress, or `None` if there are
    /// none.
    #[inline]
    pub(super) fn advance_other_jobs(&self) -> Option<bool> {
        if ENDPOINT_COUNT.load(Relaxed) == 1 {
            return None;
        }
        let advance = |other: Arc<Self>| {
            let made_progress = other.advance_requests(true);
            (made_progress || other.background_count.load(Relaxed) > 0).then_some(made_progress)
        };
        let others = list_endpoints().filter(|other| !std::ptr::eq(&**other, self));
        others.filter_map(advance).reduce(|a, b| a | b)
    }

    /// Runs `release` once the forked `children` have exited.
    #[inline]
    pub fn release_after(&self, children: Range<u64>, release: impl FnOnce(&Endpoint) + Send + 'static) {
        match children.is_empty() {
            _ if self.segment.is_inherited() => {}
            true => release(self),
            false => lock(&self.deferred).add(self, children, Box::new(release)),
        }
    }

    /// Returns to the heap the memory that peers have released.
    pub fn reclaim_memory(&self) {
        if !self.segment.is_inherited() {
            lock(&self.deferred).run_due(self);
            self.reap_groups();
            self.pool.lock().free_released_blocks(self, 8);
            self.segment.unmap_released();
        }
    }

    /// Frees the groups that all members have left. Stops after four that are still in use.
    fn reap_groups(&self) {
        let (mut retired, mut in_use_count) = (lock(&self.retired), 0);
        while in_use_count < retired.len().min(4) {
            let is_unused =
                |group: &mut RetiredGroup| status::have_all_left(self, group.control_offset, group.size);
            let Some(group) = retired.pop_front_if(is_unused) else {
                retired.rotate_left(1);
                in_use_count += 1;
                continue;
            };
            _ = catch_panic(|| self.mailbox.lock().purge(self, group.id));
            self.pool.lock().reclaim(self, group.id);
            group.blocks.into_iter().for_each(|block| self.segment.free(block));
            self.segment.unpin_extents(group.id);
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        ENDPOINT_COUNT.fetch_sub(1, Relaxed);
    }
}
