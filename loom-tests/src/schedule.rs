//! Waiting that adds no ordering, and the bound on stale loads.
//!
//! Loom's own locks and `unpark` synchronise, which would hide a missing release. So a rank that
//! waits yields until a condition that loom cannot see holds.

use std::cell::Cell;
use std::sync::atomic::Ordering;

use crate::arena::Word;

/// Consecutive yields without a memory access after which the ranks count as deadlocked.
const DEADLOCK_YIELDS: usize = 300;
/// A value that no flag holds.
const UNUSED_VALUE: u64 = 0xdead_f1a6_dead_f1a6;

/// What a rank does after a poll without progress.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wait {
    /// Polls again once a word that it read has changed. The doorbell is left out, because loom
    /// treats its fences as substitutes for missing releases and acquires.
    Spin,
    /// Sleeps on its doorbell with no timeout, so that a lost wake-up is a deadlock.
    Sleep,
}

pub struct Schedule {
    ranks: usize,
    stale_loads_left: Cell<usize>,
    idle_yields: Cell<usize>,
    exploring: Cell<bool>,
}

impl Schedule {
    pub fn new(ranks: usize, stale_loads: usize) -> Self {
        Self {
            ranks,
            stale_loads_left: Cell::new(stale_loads),
            idle_yields: Cell::new(0),
            exploring: Cell::new(true),
        }
    }

    fn set_exploring(&self, exploring: bool) {
        match (self.exploring.replace(exploring), exploring) {
            (false, true) => loom::explore(),
            (true, false) => loom::stop_exploring(),
            _ => {}
        }
    }

    /// Called before each memory access.
    pub fn record_activity(&self) {
        self.idle_yields.set(0);
        self.set_exploring(true);
    }

    /// Lets the other ranks run until `is_over`.
    pub fn idle(&self, rank: usize, is_over: impl Fn() -> bool) {
        while !is_over() {
            self.idle_yields.set(self.idle_yields.get() + 1);
            assert!(self.idle_yields.get() < DEADLOCK_YIELDS, "rank {rank} is deadlocked");
            // If allowed to choose, loom would let two waiting ranks starve a third forever.
            self.set_exploring(self.ranks <= 2);
            loom::thread::yield_now();
        }
        self.record_activity();
    }

    /// Loads any value that the memory model allows, until the execution reaches its bound on stale loads.
    pub fn load(&self, word: &Word, order: Ordering) -> u64 {
        if self.stale_loads_left.get() == 0 {
            return newest(word, order);
        }
        let value = word.atomic.load(order);
        if value != word.latest.get() {
            self.stale_loads_left.set(self.stale_loads_left.get().saturating_sub(1));
        }
        value
    }
}

/// A load that is never stale. In loom, a failed compare-exchange is one.
pub fn newest(word: &Word, order: Ordering) -> u64 {
    word.atomic
        .compare_exchange(UNUSED_VALUE, UNUSED_VALUE, order, order)
        .expect_err("no flag holds this value")
}
