//! The join state machine inside the segment, common to all rendezvous methods.
//!
//! Each rank takes its liveness lock and prepares its area. Once all are ready, each probes a kernel copy
//! from the next rank. One word holds the state of the whole job, so joining succeeds on all ranks or on
//! none.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use super::errors::{attribute_to_rank, corruption_error, death_error, duplicate_rank_error};
use super::handle::Segment;
use super::join_options::JoinOptions;
use super::join_timer::{JoinTimer, POLL_INTERVAL, print_stall_notice};
use super::layout::{self, RANK_BYTES, RankRecord};
use super::oversubscription::{CpuLimits, is_oversubscribed};
use super::segment_file::SegmentFile;
use crate::sys::mapping::HUGE_PAGE;
use crate::sys::process::{ForkGuard, Token};
use crate::sys::topology::{Place, get_affinity, read_cache_bytes};
use crate::sys::{futex, memfd, numa};
use crate::{Error, ErrorKind, Result};

/// In jobs up to this size, ranks touch all rank areas while joining, to avoid page faults in the first call.
const MAX_PREFAULT_RANKS: usize = 32;

/// The join states of the job. Only the first two can transition to `FAILING`.
pub const PREPARING: u64 = 0;
pub const PROBING: u64 = 1;
pub const JOINED: u64 = 2;
/// The error is being written.
const FAILING: u64 = 3;
const FAILED: u64 = 4;

/// The join states of one rank.
const ABSENT: u64 = 0;
const LOCKED: u64 = 1;
const READY: u64 = 2;
const PROBED: u64 = 3;

impl SegmentFile {
    /// Fails the join on every rank, unless it has already succeeded or failed.
    pub fn fail(&self, error: &Error) {
        let job_state = &self.header().join_state;
        if job_state.try_update(AcqRel, Acquire, |state| (state < JOINED).then_some(FAILING)).is_ok() {
            // An oversized error is truncated, and peers read it as a failure without details.
            let bytes = postcard::to_vec(error).unwrap_or_default();
            self.header().failure.iter().zip(bytes).for_each(|(cell, byte)| cell.store(byte, Relaxed));
            job_state.store(FAILED, Release);
            futex::wake(job_state);
        }
    }

    /// Fails the join because `rank` got `error`. Returns the error that its peers see.
    pub fn fail_rank(&self, rank: usize, error: &Error) -> Error {
        let peer_error = attribute_to_rank(rank, error);
        self.fail(&peer_error);
        peer_error
    }

    /// The join state of the job, or the error with which joining failed.
    pub fn read_job_state(&self) -> Result<u64> {
        let job_state = &self.header().join_state;
        if let state @ ..=JOINED = job_state.load(Acquire) {
            return Ok(state);
        }
        // The rank that is writing the error may die before it is done.
        let start = Instant::now();
        while job_state.load(Acquire) == FAILING && start.elapsed() < 30 * POLL_INTERVAL {
            futex::sleep(job_state, FAILING, POLL_INTERVAL);
        }
        let is_written = job_state.load(Acquire) == FAILED;
        let bytes: Vec<_> = self.header().failure.iter().map(|byte| byte.load(Relaxed)).collect();
        let error = postcard::from_bytes(&bytes).ok().filter(|_| is_written);
        Err(error.unwrap_or_else(|| Error::new(ErrorKind::Join, "another rank aborted the join")))
    }

    pub fn is_attached(&self, rank: usize) -> bool {
        self.records()[rank].join_state.load(Acquire) != ABSENT
    }

    /// The ranks that the others are waiting for: those in the earliest state, unless all have finished.
    fn list_pending_ranks(&self) -> Vec<usize> {
        let states: Vec<_> = self.records().iter().map(|record| record.join_state.load(Acquire)).collect();
        let earliest_state = states.iter().copied().fold(READY, u64::min);
        (0..states.len()).filter(|&rank| states[rank] == earliest_state).collect()
    }

    /// The checks of a waiting `rank`. Returns its next sleep duration, or the error that ends its wait.
    pub fn check_peers(&self, rank: usize, timer: &mut JoinTimer) -> Result<Duration> {
        // Each rank checks the next attached one. These checks form a ring that covers all ranks.
        let next_rank = (rank + 1..self.rank_count).chain(0..rank).find(|&other| self.is_attached(other));
        if let Some(dead_rank) = next_rank.filter(|&other| !self.is_locked(other)) {
            return Err(death_error(dead_rank));
        }
        if timer.is_stalled()
            && self.header().stall_reported.swap(1, Relaxed) == 0
            && !timer.has_reported_missing_server()
        {
            print_stall_notice(&self.list_pending_ranks());
        }
        timer.compute_next_sleep(|| self.list_pending_ranks())
    }

    /// Advances the job from the state `from`, unless it has failed.
    fn advance_job_state(&self, from: u64) {
        let _ = self.header().join_state.compare_exchange(from, from + 1, AcqRel, Relaxed);
        futex::wake(&self.header().join_state);
    }

    /// Uses the ranks' override if any has set one, and otherwise their CPU limits.
    fn detect_oversubscription(&self) -> bool {
        let load = |word: &AtomicU64| word.load(Relaxed);
        let read_limits = |record: &RankRecord| CpuLimits::decode(record.cpu_limits.each_ref().map(load));
        match self.records().iter().map(|record| load(&record.oversubscription_override)).max() {
            Some(encoded @ 1..) => encoded > 1,
            _ => is_oversubscribed(&self.records().iter().map(read_limits).collect::<Vec<_>>()),
        }
    }
}

impl Segment {
    /// Creates a segment for `size` ranks, and attaches this process as rank 0.
    pub(super) fn create(size: usize) -> Result<Self> {
        Self::attach(SegmentFile::create(size)?, 0)
    }

    /// Attaches this process as `rank`. From here on, peers detect its death.
    pub(super) fn attach(file: SegmentFile, rank: usize) -> Result<Self> {
        let fail = |cause| file.fail_rank(rank, &Error::system("attach to the segment", cause));
        let (fork_guard, token) = (ForkGuard::new().map_err(fail)?, Token::new().map_err(fail)?);
        let is_locked = file.descriptor.get().and_then(|file| memfd::lock(file, rank)).map_err(fail)?;
        let record = &file.records()[rank];
        if !is_locked || record.join_state.compare_exchange(ABSENT, LOCKED, AcqRel, Relaxed).is_err() {
            return Err(duplicate_rank_error(rank));
        }
        record.pid.store(std::process::id().into(), Relaxed);
        Ok(Self::new(file, rank, fork_guard, token))
    }

    /// Reserves this rank's area, publishes its record and calls `prepare`.
    pub(super) fn prepare_rank(&self, options: &JoinOptions, prepare: impl FnOnce(&Segment)) -> Result<()> {
        let (file, area) = (&self.file, self.rank_area(self.rank()));
        file.read_job_state()?;
        file.preferred_node.get_or_init(|| options.preferred_node.or_else(numa::detect_preferred_node));
        file.set_memory_policy(&file.mapping, area..area + RANK_BYTES);
        let reservation = file.reserve(&file.mapping, area..area + RANK_BYTES);
        reservation.map_err(|error| file.fail_rank(self.rank(), &error))?;
        self.publish_record(options);
        prepare(self);
        if self.record_rank_state(READY, &file.header().ready_rank_count) {
            file.advance_job_state(PREPARING);
        }
        Ok(())
    }

    fn publish_record(&self, options: &JoinOptions) {
        let (record, cpus) = (&self.file.records()[self.rank()], get_affinity());
        let place = options.place.unwrap_or_else(|| Place::from_cpus(&cpus));
        let encoded_override = options.oversubscription_override.map_or(0, |value| 1 + u64::from(value));
        record.token_address.store(self.token.as_peer().token_address as u64, Relaxed);
        record.token.store(self.token.as_peer().token, Relaxed);
        record.cache.store(place.cache.into(), Relaxed);
        record.node.store(place.node.into(), Relaxed);
        record.oversubscription_override.store(encoded_override, Relaxed);
        let cpu_limits = CpuLimits { cpus, quotas: self.file.cgroups.read_cpu_quotas() }.encode();
        record.cpu_limits.iter().zip(cpu_limits).for_each(|(word, value)| word.store(value, Relaxed));
        self.file.header().no_kernel_copy.fetch_or((!options.kernel_copy).into(), Relaxed);
        if self.rank() == 0 && self.size() > 2 {
            self.file.header().cache_bytes.store(read_cache_bytes().unwrap_or(0) as u64, Relaxed);
        }
    }

    /// Tries a kernel copy from the next rank, so that each reads once and is read once. All must be ready.
    pub(super) fn probe_kernel_copy(&self) {
        let (header, next_rank) = (self.file.header(), (self.rank() + 1) % self.size());
        if header.no_kernel_copy.load(Relaxed) == 0 && !self.get_peer(next_rank).is_readable() {
            header.no_kernel_copy.store(1, Relaxed);
        }
        if self.record_rank_state(PROBED, &header.probed_rank_count) {
            header.oversubscribed.store(self.file.detect_oversubscription().into(), Relaxed);
            self.file.advance_job_state(PROBING);
        }
    }

    /// Reads the job-wide results and prefaults the rank areas. All ranks must have probed.
    pub(super) fn finish_join(mut self) -> Result<Self> {
        if self.file.read_job_state()? != JOINED {
            return Err(corruption_error("its header"));
        }
        self.kernel_copy = self.file.header().no_kernel_copy.load(Relaxed) == 0;
        self.oversubscribed = self.file.header().oversubscribed.load(Relaxed) != 0;
        let area_count = if self.size() <= MAX_PREFAULT_RANKS { self.size() } else { 0 };
        let areas = layout::rank_area(0)..layout::rank_area(area_count);
        for offset in areas.step_by(HUGE_PAGE).chain([self.common_area()]) {
            std::hint::black_box(self.word(offset).load(Relaxed));
        }
        Ok(self)
    }

    /// Records that this rank has reached `state`. True on the last rank, which sees all others' writes.
    fn record_rank_state(&self, state: u64, counter: &AtomicU64) -> bool {
        self.file.records()[self.rank()].join_state.store(state, Release);
        counter.fetch_add(1, AcqRel) == self.size() as u64 - 1
    }

    /// Waits until the job is past `state`, which it must have reached.
    pub(super) fn wait_while_job_state(&self, state: u64, timer: &mut JoinTimer) -> Result<()> {
        while self.file.read_job_state()? <= state {
            match self.file.check_peers(self.rank(), timer) {
                Ok(sleep) => {
                    let sleep = timer.scale_sleep(sleep, self.get_poll_interval_factor());
                    futex::sleep(&self.file.header().join_state, state, sleep);
                }
                // Report the interruption even if the job has just finished joining.
                Err(error) if error.kind() == ErrorKind::Interrupted => {
                    self.file.fail_rank(self.rank(), &error);
                    return Err(error);
                }
                Err(error) => self.file.fail(&error),
            }
        }
        Ok(())
    }
}
