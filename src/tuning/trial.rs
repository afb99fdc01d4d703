//! Timing two choices on a program's own calls, and agreeing on the faster without waiting.
//!
//! All ranks count the calls of a class, and so follow the same plan: a few with the first choice, and then up to
//! three rounds. In a round they alternate between the choices, report their times, and after some more calls read the
//! verdict. The first rank to need it derives it from the reports so far.

use crate::ops::Choice;
use crate::transport::SharedMemory;
use crate::transport::ballot::{Ballot, ROUND_COUNT, Verdict};

/// A class with fewer calls is not worth a trial.
const WARM_UP_CALLS: usize = 16;
/// The timed calls of a round, and those in a row with one choice. The first of those only warms the caches.
const TIMED_CALLS: usize = 16;
const RUN_CALLS: usize = 4;
/// The calls of a round. The rest give every rank time to report, unless it is further behind than a ring of slots.
const ROUND_CALLS: usize = TIMED_CALLS + 32;

/// What a call does for its trial.
#[derive(Clone, Copy)]
pub enum Step {
    /// Uses the first choice.
    Run,
    /// Is timed, as the sample with this index.
    Time(usize),
    /// Uses the winner, as all later calls do.
    Finish { is_rival: bool },
}

impl Step {
    pub fn uses_rival(self) -> bool {
        match self {
            Self::Run => false,
            Self::Time(sample) => sample / RUN_CALLS % 2 == 1,
            Self::Finish { is_rival } => is_rival,
        }
    }
}

pub struct Trial {
    pub rival: Choice,
    call_count: usize,
    ballot: Option<Ballot>,
    /// In nanoseconds. A call that overlapped a later one has none.
    durations: [Option<u64>; TIMED_CALLS],
}

impl Trial {
    pub fn new(rival: Choice) -> Self {
        Self { rival, call_count: 0, ballot: None, durations: [None; TIMED_CALLS] }
    }

    /// Counts a call. `allocate_word` gives the offset of an unused ballot, if the group has one left.
    pub fn advance(
        &mut self,
        memory: &impl SharedMemory,
        allocate_word: impl FnOnce() -> Option<usize>,
    ) -> Step {
        self.call_count += 1;
        let Some(index) = self.call_count.checked_sub(WARM_UP_CALLS + 1) else { return Step::Run };
        self.ballot = self.ballot.or_else(|| allocate_word().map(Ballot::new));
        let (Some(ballot), round, sample) = (self.ballot, index / ROUND_CALLS, index % ROUND_CALLS) else {
            return Step::Finish { is_rival: false };
        };
        if sample == 0 && round > 0 {
            let verdict = ballot.decide(memory, round - 1, compare_times);
            if verdict != Verdict::Unclear || round == ROUND_COUNT {
                return Step::Finish { is_rival: verdict == Verdict::Second };
            }
            self.durations.fill(None);
        }
        if sample == TIMED_CALLS
            && let (Some(first), Some(second)) = (self.find_median(false), self.find_median(true))
        {
            ballot.report(memory, round, [first, second]);
        }
        if sample < TIMED_CALLS { Step::Time(sample) } else { Step::Run }
    }

    pub fn record(&mut self, sample: usize, duration: u64) {
        self.durations[sample] = (!sample.is_multiple_of(RUN_CALLS)).then_some(duration);
    }

    /// The lower median, since a late peer only ever adds time.
    fn find_median(&self, is_rival: bool) -> Option<u64> {
        let mut durations: [_; TIMED_CALLS] = std::array::from_fn(|sample| {
            self.durations[sample].filter(|_| Step::Time(sample).uses_rival() == is_rival)
        });
        durations.sort_unstable();
        let first = durations.partition_point(Option::is_none);
        durations[(first + TIMED_CALLS - 1) / 2]
    }
}

/// A choice wins if its slowest rank is a tenth faster.
fn compare_times([first, second]: [u64; 2]) -> Verdict {
    match (first, second) {
        _ if 10 * second < 9 * first => Verdict::Second,
        _ if 10 * first < 9 * second => Verdict::First,
        _ => Verdict::Unclear,
    }
}
