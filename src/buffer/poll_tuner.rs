//! Tunes the first poll for a short payload that a peer is about to write.
//!
//! A premature poll takes the cache lines from their writer, which must reacquire them: two cache-line
//! transfers instead of one. A short pause avoids that, as does prefetching fewer cache lines. The best
//! setting depends on the call and on the distance between the cores, so a rank that makes back-to-back calls
//! periodically times each setting. All ranks do so in the same calls, since a setting may help only if both
//! sides use it.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// Candidate pauses, in spin-loop iterations of some tens of nanoseconds.
const PAUSE_SPINS: [u32; 6] = [0, 1, 2, 3, 4, 6];
/// Candidate size limits for prefetching a payload with its flag. Larger ones would delay the critical loads.
const PREFETCH_LIMITS: [usize; 2] = [256, 2048];
const SETTING_COUNT: usize = PAUSE_SPINS.len() * PREFETCH_LIMITS.len();
/// The number of calls in one trial, and between searches.
const TRIAL_CALLS: u32 = 128;
const SEARCH_INTERVAL: u64 = 1 << 15;
/// Added to a call's time per spin to break ties. A pause costs nothing while the peer's is longer, so both
/// would otherwise stay long.
const SPIN_PENALTY: Duration = Duration::from_nanos(3);
/// Calls at longer intervals are not limited by cache-line transfers, and use setting 0.
const MAX_CALL_INTERVAL: Duration = Duration::from_micros(2);

/// The current pause and prefetch limit. A race between threads loses at most a counter update.
pub struct PollTuner {
    pause_spins: AtomicU32,
    prefetch_limit: AtomicUsize,
    /// Calls remaining in the current trial; 0 between searches.
    remaining_calls: AtomicU32,
    /// `None` for oversubscribed ranks, whose peers seldom write while they poll.
    search: Option<Mutex<Search>>,
}

struct Search {
    /// The index of the setting being timed, and the start time of its trial.
    trial: Option<(usize, Instant)>,
    best: (Duration, usize),
}

impl Search {
    const IDLE: Self = Self { trial: None, best: (Duration::MAX, 0) };

    /// Starts the search or ends a trial, and returns the index of the setting to use from `now` on.
    fn advance(&mut self, now: Instant) -> usize {
        let mut setting = 0;
        if let Some((timed_setting, start_time)) = self.trial {
            let time_per_call = (now - start_time) / TRIAL_CALLS;
            if time_per_call <= MAX_CALL_INTERVAL {
                let penalty = SPIN_PENALTY * PAUSE_SPINS[timed_setting % PAUSE_SPINS.len()];
                self.best = self.best.min((time_per_call + penalty, timed_setting));
            }
            setting = timed_setting + 1;
            if setting == SETTING_COUNT || self.best.0 == Duration::MAX {
                return std::mem::replace(self, Self::IDLE).best.1;
            }
        }
        self.trial = Some((setting, now));
        setting
    }
}

impl PollTuner {
    /// Starts with no pause.
    pub fn new(oversubscribed: bool) -> Self {
        Self {
            pause_spins: AtomicU32::new(0),
            prefetch_limit: AtomicUsize::new(PREFETCH_LIMITS[usize::from(oversubscribed)]),
            remaining_calls: AtomicU32::new(0),
            search: (!oversubscribed).then_some(Mutex::new(Search::IDLE)),
        }
    }

    /// The maximum size of a payload to prefetch with its flag.
    #[inline(always)]
    pub fn prefetch_limit(&self) -> usize {
        self.prefetch_limit.load(Relaxed)
    }

    /// Pauses before the first poll of call `sequence_number`.
    #[inline(always)]
    pub fn pause_before_poll(&self, sequence_number: u64) {
        match self.remaining_calls.load(Relaxed) {
            // Two sequence numbers start a search, since a root does not poll.
            0 if sequence_number % SEARCH_INTERVAL < SEARCH_INTERVAL - 2 => {}
            0 | 1 => self.advance_search(),
            remaining => self.remaining_calls.store(remaining - 1, Relaxed),
        }
        for _ in 0..self.pause_spins.load(Relaxed) {
            std::hint::spin_loop();
        }
    }

    #[cold]
    #[inline(never)]
    fn advance_search(&self) {
        let Some(Ok(mut search)) = self.search.as_ref().map(Mutex::try_lock) else { return };
        let setting = search.advance(Instant::now());
        self.pause_spins.store(PAUSE_SPINS[setting % PAUSE_SPINS.len()], Relaxed);
        self.prefetch_limit.store(PREFETCH_LIMITS[setting / PAUSE_SPINS.len()], Relaxed);
        self.remaining_calls.store(search.trial.map_or(0, |_| TRIAL_CALLS), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs a search in which a call takes `nanos(setting)`, and returns the selected setting.
    fn run_search(search: &mut Search, nanos: impl Fn(usize) -> u64) -> usize {
        let mut now = Instant::now();
        loop {
            let setting = search.advance(now);
            if search.trial.is_none() {
                return setting;
            }
            now += Duration::from_nanos(nanos(setting)) * TRIAL_CALLS;
        }
    }

    #[test]
    fn selects_the_fastest_setting_unless_the_gain_is_small_or_calls_are_infrequent() {
        let mut search = Search::IDLE;
        for fastest in 0..SETTING_COUNT {
            assert_eq!(run_search(&mut search, |setting| if setting == fastest { 80 } else { 100 }), fastest);
        }
        assert_eq!(run_search(&mut search, |setting| if setting == 5 { 95 } else { 100 }), 0);
        assert_eq!(run_search(&mut search, |setting| 9000 - 100 * setting as u64), 0);
    }
}
