//! Agreement on the faster of two choices, in one word and without waiting.
//!
//! The word holds the verdict of each round, and the longest times reported in the current one. It protects no other
//! data, so its accesses are relaxed.

use std::sync::atomic::Ordering::Relaxed;

use super::SharedMemory;

/// The rounds that a ballot can hold.
pub const ROUND_COUNT: usize = 3;
const VERDICT_BITS: usize = 2 * ROUND_COUNT;
const VERDICT_MASK: u64 = (1 << VERDICT_BITS) - 1;
const TIME_BITS: usize = (64 - VERDICT_BITS) / 2;
const MAX_TIME: u64 = (1 << TIME_BITS) - 1;
/// The unit of its times, which then reach two seconds.
const UNIT_NS: u64 = 4;

/// The outcome of a round.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Verdict {
    First = 1,
    Second = 2,
    Unclear = 3,
}

/// A word that is zero before its first round.
#[derive(Clone, Copy)]
pub struct Ballot(usize);

fn get_times(word: u64) -> [u64; 2] {
    [0, TIME_BITS].map(|shift| word >> (VERDICT_BITS + shift) & MAX_TIME)
}

fn get_verdict(word: u64, round: usize) -> Option<Verdict> {
    [Verdict::First, Verdict::Second, Verdict::Unclear]
        .into_iter()
        .find(|&verdict| verdict as u64 == word >> (2 * round) & 3)
}

impl Ballot {
    /// The ballot at `offset`.
    pub fn new(offset: usize) -> Self {
        Self(offset)
    }

    /// Replaces the word by `update(word)`, unless `round` has a verdict. Returns that verdict afterwards.
    fn update(
        self,
        memory: &impl SharedMemory,
        round: usize,
        update: impl Fn(u64) -> u64,
    ) -> Option<Verdict> {
        loop {
            let word = memory.load(self.0, Relaxed);
            let new_word = if get_verdict(word, round).is_some() { word } else { update(word) };
            if new_word == word || memory.compare_exchange(self.0, word, new_word, Relaxed) {
                return get_verdict(new_word, round);
            }
        }
    }

    /// Reports this rank's time for each choice in `round`, in nanoseconds. Earlier rounds must be decided.
    pub fn report(self, memory: &impl SharedMemory, round: usize, times: [u64; 2]) {
        self.update(memory, round, |word| {
            let [first, second] =
                [0, 1].map(|index| (times[index] / UNIT_NS).clamp(get_times(word)[index], MAX_TIME));
            word & VERDICT_MASK | (first | second << TIME_BITS) << VERDICT_BITS
        });
    }

    /// The verdict of `round`, which is the same for all ranks. The first to ask gets it from `compare`.
    pub fn decide(
        self,
        memory: &impl SharedMemory,
        round: usize,
        compare: impl Fn([u64; 2]) -> Verdict,
    ) -> Verdict {
        let add_verdict = |word| word & VERDICT_MASK | (compare(get_times(word)) as u64) << (2 * round);
        self.update(memory, round, add_verdict).expect("the update adds a verdict")
    }
}
