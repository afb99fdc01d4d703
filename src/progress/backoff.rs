//! The step function of every wait: after a poll without progress, it decides to spin, yield or park.
//!
//! It is generic over the memory and the clock, so production, loom and the simulator run the same code.

use std::time::Duration;

use crate::topology::subtract_modulo;
use crate::transport::{SharedMemory, StepContext, cpu_sharing, doorbell};

/// Polls of a blocking call on the stack: a few microseconds.
const STACK_POLLS: u32 = 4096;
/// The same for a non-blocking call: about one cache-line transfer, which is what a table entry costs.
const STACK_POLLS_AT_START: u32 = 48;
/// Pauses between polls of a partner that is a whole ring behind. Each poll reads the cache line in which the
/// partner finishes its calls, and so costs it a cache-line transfer.
const SLOT_PAUSES: u32 = 32;
/// The number of polls that they count as.
const SLOT_POLLS: u32 = 256;
/// An oversubscribed rank yields this often before it expects a long wait.
const EARLY_YIELDS: u32 = 8;

/// What a poll is waiting for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WaitReason {
    /// Partners must finish the last call in this call's slot.
    Slot,
    /// Partners must post this call, with all their bytes.
    Post,
    /// The same, from a root that this rank is likely to follow as the next.
    Turn,
    /// A sender on another CPU is staging the next chunk.
    Chunk,
    /// Anything that may take longer.
    Other,
}

/// When a wait stops spinning, and when it parks.
#[derive(Clone, Copy)]
pub struct WaitPolicy {
    /// Idle polls between yields, among ranks with a CPU each.
    pub polls_per_yield: u32,
    /// It yields this often after the last progress before it reads the clock.
    pub min_yields: u32,
    /// It stays awake for this long after the last progress, unless that takes more than `max_yields`.
    pub active_duration: Duration,
    pub max_yields: u32,
    /// It stays awake for this long after its start in any case.
    pub awake_duration: Duration,
}

impl WaitPolicy {
    /// Parks after the first idle poll.
    pub const PARK: Self = Self {
        polls_per_yield: 0,
        min_yields: 0,
        active_duration: Duration::ZERO,
        max_yields: 0,
        awake_duration: Duration::ZERO,
    };
    /// For a rank with a CPU of its own, which yields about every 20 µs. Waking takes up to 100 µs, or 0.2% of 50 ms.
    pub const DEDICATED: Self = Self {
        polls_per_yield: 512,
        min_yields: 0,
        active_duration: Duration::from_millis(1),
        max_yields: u32::MAX,
        awake_duration: Duration::from_millis(50),
    };
    /// Each yield lets a peer run, and each consumes CPU quota.
    pub const OVERSUBSCRIBED: Self =
        Self { min_yields: EARLY_YIELDS, max_yields: 256, awake_duration: Duration::ZERO, ..Self::DEDICATED };
}

/// What the caller does before its next poll.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WaitAction {
    /// Nothing.
    Spin,
    /// Lets another thread have the CPU.
    Yield,
    /// Nothing, but the next poll must cover every operation, since it is the last before parking.
    PollAll,
    /// Futex-waits on the word at this offset while it has this value.
    Park(usize, u64),
}

/// The polls and yields since the last progress.
#[derive(Default)]
pub struct Spinner {
    poll_count: u32,
    yield_count: u32,
}

impl Spinner {
    /// Counts an idle poll. Returns false if the rank should yield, as it does after `max_polls` on a CPU of its own.
    #[inline(always)]
    fn try_spin(
        &mut self,
        context: &StepContext<impl SharedMemory>,
        reason: WaitReason,
        max_polls: u32,
    ) -> bool {
        self.poll_count += 1;
        if context.group.oversubscribed {
            return max_polls > 0 && self.try_keep_cpu(&context.renew(), reason);
        }
        if reason == WaitReason::Slot {
            self.poll_count += SLOT_POLLS;
            (0..SLOT_PAUSES).filter(|_| self.poll_count <= max_polls).for_each(|_| std::hint::spin_loop());
        }
        self.poll_count <= max_polls
    }

    /// A context switch costs microseconds, so an oversubscribed rank spins while it waits only for other CPUs.
    #[inline(never)]
    fn try_keep_cpu(&self, context: &StepContext<impl SharedMemory>, reason: WaitReason) -> bool {
        let (group, is_first_poll) = (context.group, self.poll_count == 1);
        if is_first_poll && self.yield_count == 0 {
            context.memory.balance_cpus();
        }
        std::hint::spin_loop();
        match reason {
            WaitReason::Chunk => self.poll_count <= 512 && self.yield_count == 0,
            _ if reason == WaitReason::Other || self.yield_count > EARLY_YIELDS || !group.is_whole_job => {
                false
            }
            // The others on this CPU can catch up later, but all will wait for the next root.
            WaitReason::Turn if self.yield_count == 0 => {
                let root = subtract_modulo(group.rank, 1, group.size());
                self.poll_count <= 1024 && !(is_first_poll && cpu_sharing::shares_cpu(context, root))
            }
            _ => self.poll_count <= 256 && !(is_first_poll && cpu_sharing::is_cpu_needed_by_peer(context)),
        }
    }

    /// Backs off for an operation on the stack. Returns false once it should move to the table instead.
    #[inline(always)]
    pub fn retry_on_stack(
        &mut self,
        context: &StepContext<impl SharedMemory>,
        reason: WaitReason,
        is_blocking: bool,
    ) -> bool {
        if !context.group.oversubscribed {
            let max_polls = if is_blocking { STACK_POLLS } else { STACK_POLLS_AT_START };
            return self.try_spin(context, reason, max_polls);
        }
        if is_blocking && !self.try_spin(context, reason, STACK_POLLS) {
            *self = Self { poll_count: 0, yield_count: self.yield_count + 1 };
            std::thread::yield_now();
        }
        is_blocking && self.yield_count <= EARLY_YIELDS
    }
}

/// The state of one wait. [`Self::finish`] must end it.
#[derive(Default)]
pub struct Backoff {
    spinner: Spinner,
    /// When the clock was first read after the last progress.
    idle_since: Option<Duration>,
    /// There has been no progress since it decided to park.
    is_parking: bool,
    /// The doorbell's word and value, between [`WaitAction::PollAll`] and [`WaitAction::Park`].
    armed: Option<(usize, u64)>,
    /// It counts as a sleeper. That lasts until the end of the wait, since the heavy fence is expensive.
    is_sleeper: bool,
}

impl Backoff {
    /// Called after a poll with progress.
    #[inline]
    pub fn reset(&mut self) -> WaitAction {
        *self = Self { is_sleeper: self.is_sleeper, ..Self::default() };
        WaitAction::Spin
    }

    /// Called after a poll without progress. `read_clock` gives the time since the start of the wait.
    #[inline]
    pub fn step(
        &mut self,
        context: &StepContext<impl SharedMemory>,
        policy: &WaitPolicy,
        reason: WaitReason,
        read_clock: impl FnOnce() -> Duration,
    ) -> WaitAction {
        if let Some((offset, value)) = self.armed.take() {
            return WaitAction::Park(offset, value);
        }
        if !self.is_parking {
            if self.spinner.try_spin(context, reason, policy.polls_per_yield) {
                std::hint::spin_loop();
                return WaitAction::Spin;
            }
            self.spinner = Spinner { poll_count: 0, yield_count: self.spinner.yield_count.saturating_add(1) };
            if self.spinner.yield_count <= policy.min_yields || self.stays_awake(policy, read_clock()) {
                return WaitAction::Yield;
            }
        }
        if !std::mem::replace(&mut self.is_sleeper, true) {
            doorbell::add_sleeper(context.memory);
        }
        self.armed =
            Some(doorbell::arm(context.memory, context.group.members[context.group.rank].world_rank));
        self.is_parking = true;
        WaitAction::PollAll
    }

    fn stays_awake(&mut self, policy: &WaitPolicy, now: Duration) -> bool {
        let is_active = now - *self.idle_since.get_or_insert(now) < policy.active_duration;
        now < policy.awake_duration || is_active && self.spinner.yield_count <= policy.max_yields
    }

    /// Ends the wait.
    #[inline]
    pub fn finish(&mut self, memory: &impl SharedMemory) {
        if std::mem::take(self).is_sleeper {
            doorbell::remove_sleeper(memory);
        }
    }
}
