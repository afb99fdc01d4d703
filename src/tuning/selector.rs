//! The choice of an algorithm for each kind of call: by its estimated cost, and then by a trial if another is close.
//!
//! Estimates depend only on values that all ranks share, so the ranks agree on them without communicating.

use super::trial::{Step, Trial};
use crate::ops::{Choice, Tuning};
use crate::topology::Pattern;
use crate::transport::layout::control;
use crate::transport::{Algorithm, Collective, SharedMemory, StepContext};

/// An estimate up to this multiple of the best may be the faster in fact.
const MAX_RIVAL_RATIO: f64 = 1.25;
const RESERVED_CLASSES: usize = 16;

/// The calls that share a choice.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Class {
    collective: u8,
    is_forced: bool,
    window: usize,
    bytes: usize,
}

struct Entry {
    class: Class,
    choice: Choice,
    trial: Option<Trial>,
}

/// One group's choices so far.
pub struct Selector {
    /// Sorted by class.
    entries: Vec<Entry>,
    trial_count: usize,
    /// The number and choice of the last call that had a trial. A call may be planned more than once.
    last_call: Option<(u64, Choice)>,
    /// The call that is being timed: its number, its class, the index of its sample, and when it started.
    timed_call: Option<(u64, Class, usize, u64)>,
}

impl Selector {
    /// If `reserves_memory`, the first few classes need no allocation.
    pub fn new(reserves_memory: bool) -> Self {
        let entries = Vec::with_capacity(if reserves_memory { RESERVED_CLASSES } else { 0 });
        Self { entries, trial_count: 0, last_call: None, timed_call: None }
    }

    /// The choice for call `number`, with blocks of `bytes`. A slot holds `slot_capacity` bytes inline.
    #[inline(always)]
    pub fn select(
        &mut self,
        context: &StepContext<impl SharedMemory>,
        tuning: &Tuning,
        (collective, number): (Collective, u64),
        [bytes, slot_capacity]: [usize; 2],
    ) -> Choice {
        match collective.get_definition().find_only_algorithm(tuning, bytes, slot_capacity) {
            Some(algorithm) => (algorithm, Pattern::NONE),
            None => self.look_up(&context.renew(), tuning, (collective, number), [bytes, slot_capacity]),
        }
    }

    #[inline(never)]
    fn look_up(
        &mut self,
        context: &StepContext<impl SharedMemory>,
        tuning: &Tuning,
        (collective, number): (Collective, u64),
        [bytes, slot_capacity]: [usize; 2],
    ) -> Choice {
        // Lengths with the same three leading bits are one class.
        let bytes = bytes.next_multiple_of(1 << bytes.checked_ilog2().unwrap_or(0).saturating_sub(2));
        let is_forced = tuning.algorithm == Some(Algorithm::Hierarchical);
        // Ranks need to agree on the window only in the calls that can use it.
        let window = if Algorithm::ScatterDestination.serves(collective) { tuning.window } else { 0 };
        let class = Class { collective: collective as u8, is_forced, window, bytes };
        let index = self.find(class).unwrap_or_else(|index| {
            let candidates = collective.get_definition().list_candidates(
                (collective, bytes),
                (context.group, tuning),
                slot_capacity,
            );
            let (cost, choice) = candidates[tuning.candidate_index % candidates.len()];
            let mut rivals =
                candidates.iter().filter(|rival| rival.1 != choice && rival.0 <= cost * MAX_RIVAL_RATIO);
            // The estimates of two patterns are likely to err alike.
            let rival = rivals.clone().find(|(_, (algorithm, _))| *algorithm != choice.0).or(rivals.next());
            // An any-root broadcast's time is mostly the wait for its root.
            let runs_trial = tuning.runs_trials && !is_forced && collective != Collective::AnyRootBroadcast;
            let trial = rival.filter(|_| runs_trial).map(|rival| Trial::new(rival.1));
            self.entries.insert(index, Entry { class, choice, trial });
            index
        });
        let entry = &mut self.entries[index];
        match (&mut entry.trial, self.last_call) {
            (None, _) => entry.choice,
            (_, Some((last_number, choice))) if last_number == number => choice,
            (Some(trial), _) => {
                let allocate_word = || {
                    self.trial_count += 1;
                    let first_word = context.group.members[0].control_offset + control::TRIALS;
                    (self.trial_count <= control::TRIAL_COUNT)
                        .then(|| first_word + 8 * (self.trial_count - 1))
                };
                let (step, rival) = (trial.advance(context.memory, allocate_word), trial.rival);
                let choice = if step.uses_rival() { rival } else { entry.choice };
                match step {
                    Step::Run => {}
                    Step::Time(sample) => {
                        self.timed_call = Some((number, class, sample, context.memory.read_clock_ns()))
                    }
                    Step::Finish { .. } => (entry.choice, entry.trial) = (choice, None),
                }
                self.last_call.insert((number, choice)).1
            }
        }
    }

    fn find(&self, class: Class) -> Result<usize, usize> {
        self.entries.binary_search_by_key(&class, |entry| entry.class)
    }

    /// Called when call `number` of the main channel has finished.
    #[inline(always)]
    pub fn record_finish(&mut self, memory: &impl SharedMemory, number: u64) {
        if self.timed_call.is_some() {
            self.record_duration(memory, number);
        }
    }

    #[cold]
    fn record_duration(&mut self, memory: &impl SharedMemory, number: u64) {
        if let Some((_, class, sample, start)) = self.timed_call.take_if(|call| call.0 == number)
            && let Ok(index) = self.find(class)
            && let Some(trial) = &mut self.entries[index].trial
        {
            trial.record(sample, memory.read_clock_ns().saturating_sub(start));
        }
    }
}
