//! No wake-up is lost: a rank that is not woken sleeps forever, which fails its test.

use std::sync::atomic::Ordering::Relaxed;

use loom_tests::{Model, Rank, THREE_RANKS, TWO_RANKS, Wait};
use shmcoll::internals::{Partners, SharedMemory, doorbell};

fn with_sleep(model: Model) -> Model {
    Model { waits: &[Wait::Sleep], ..model }
}

fn publish_count(rank: &Rank, count: u64, partners: Partners) {
    rank.memory.store(rank.memory.get_spare_offset(rank.id), count, Relaxed);
    doorbell::wake_partners(&rank.context(), partners);
}

fn await_count(rank: &mut Rank, from: usize, count: u64) {
    rank.wait(|rank| rank.memory.load(rank.memory.get_spare_offset(from), Relaxed) >= count);
}

#[test]
fn one_sleeper_is_woken_twice() {
    with_sleep(TWO_RANKS).with_bounds(2, 2).check(|rank| {
        for count in 1..=2 {
            if rank.id == 0 {
                await_count(rank, 1, count)
            } else {
                publish_count(rank, count, Partners::One(0))
            }
        }
    });
}

#[test]
fn two_ranks_wake_each_other() {
    with_sleep(TWO_RANKS).with_bounds(2, 2).check(|rank| {
        for count in 1..=2 {
            publish_count(rank, count, Partners::All);
            await_count(rank, 1 - rank.id, count);
        }
    });
}

#[test]
fn two_wakers_share_one_doorbell() {
    with_sleep(THREE_RANKS).with_bounds(2, 2).check(|rank| match rank.id {
        0 => (1..3).for_each(|from| await_count(rank, from, 1)),
        _ => publish_count(rank, 1, Partners::One(0)),
    });
}

#[test]
fn one_waker_wakes_two_sleepers() {
    with_sleep(THREE_RANKS).with_bounds(2, 2).check(|rank| match rank.id {
        0 => publish_count(rank, 1, Partners::All),
        _ => await_count(rank, 0, 1),
    });
}
