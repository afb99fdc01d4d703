//! Random ranks are killed, stopped and delayed at random moments of a random workload.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use nix::sys::signal::{SigEvent, SigevNotify, Signal, kill};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::time::ClockId;
use nix::unistd::{alarm, getpid};
use shm_tests::case::generator;
use shmcoll::{Communicator, Error, ErrorKind, Options, Place};

use crate::fixture::*;
use crate::workload::{Step, create_random_group};

const MAX_RANKS: usize = 6;
const STEPS: usize = 16;
/// The number of trials that run concurrently, since each mostly sleeps.
const WORKER_COUNT: usize = 4;
/// A rank that runs for this many seconds counts as hung.
const HANG_SECONDS: u32 = 60;

#[derive(Clone, Copy, Debug)]
struct Fault {
    rank: usize,
    step: usize,
    /// Measured from the start of the step, so that the fault can occur anywhere in a call.
    after: Duration,
    /// None for a delay.
    signal: Option<Signal>,
}

#[derive(Debug)]
struct Trial {
    seed: u64,
    size: usize,
    oversubscribed: bool,
    max_bytes: usize,
    faults: Vec<Fault>,
}

impl Fault {
    fn arm(self) {
        let Some(signal) = self.signal else { return std::thread::sleep(self.after) };
        let event = SigEvent::new(SigevNotify::SigevSignal { signal, si_value: 0 });
        let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, event).unwrap();
        timer.set(Expiration::OneShot(self.after.into()), TimerSetTimeFlags::empty()).unwrap();
        std::mem::forget(timer);
    }
}

impl Trial {
    fn new(seed: u64) -> Self {
        let mut random = generator(seed, [0]);
        let size = random.usize(2..=MAX_RANKS);
        let (oversubscribed, max_bytes) =
            (random.u8(..4) > 0, if random.u8(..8) == 0 { 1 << 20 } else { 32 << 10 });
        let faults = (0..random.usize(1..=4)).map(|_| Fault {
            rank: random.usize(..size),
            step: random.usize(..STEPS),
            after: Duration::from_nanos(random.u64(1000..2_000_000) >> random.u32(..8)),
            signal: [Some(Signal::SIGKILL), Some(Signal::SIGSTOP), None][random.usize(..3)],
        });
        Self { seed, size, oversubscribed, max_bytes, faults: faults.collect() }
    }

    /// Runs one rank. If it gets an error, returns the world rank that the error names.
    fn run_workload(&self, mut world: Communicator) -> Option<usize> {
        let (mut random, rank) = (generator(self.seed, [1]), world.rank());
        let all_ranks: Vec<_> = (0..self.size).collect();
        let mut group: Option<(Communicator, Vec<usize>)> = None;
        for step in 0..STEPS {
            self.faults
                .iter()
                .filter(|fault| (fault.rank, fault.step) == (rank, step))
                .for_each(|fault| fault.arm());
            let (seed, choice) = (random.u64(..), random.u8(..8));
            let (comm, members) = match &mut group {
                Some((comm, members)) if choice >= 4 => (comm, &*members),
                _ => (&mut world, &all_ranks),
            };
            let outcome = match choice {
                0 => create_random_group(comm, seed).map(Some),
                _ => Step::new(comm, seed, self.max_bytes).take().map(|()| None),
            };
            match outcome {
                Ok(new) => group = new.or(group),
                Err(error) => {
                    assert_eq!(comm.barrier(), Err(error.clone()), "the error must persist");
                    return Some(find_failed_rank(&error, members));
                }
            }
        }
        world.close().err().map(|error| find_failed_rank(&error, &all_ranks))
    }

    /// Runs the trial, and returns whether any rank got an error.
    fn run(&self, reported_ranks: &[AtomicU64], segments: &SegmentWatcher) -> bool {
        let options = Options::new().crowded(self.oversubscribed);
        let options = options.topology(|rank| Place { cache: rank as u32 / 2, node: rank as u32 / 4 });
        let ranks = fork_each(0..self.size, |rank| {
            alarm::set(HANG_SECONDS);
            let world = options.join(&self.seed.to_string(), rank, self.size).unwrap();
            if rank == 0 {
                segments.watch(getpid());
            }
            self.run_workload(world).inspect(|&dead| reported_ranks[rank].store(1 << dead, SeqCst));
        });
        let (mut random, mut running, mut killed) = (generator(self.seed, [2]), self.size, 0);
        while running > 0 {
            match waitpid(None, Some(WaitPidFlag::WUNTRACED)).unwrap() {
                WaitStatus::Stopped(pid, _) => {
                    std::thread::sleep(Duration::from_micros(50_000 >> random.u32(..10)));
                    kill(pid, Signal::SIGCONT).unwrap();
                    continue;
                }
                WaitStatus::Signaled(pid, Signal::SIGKILL, _) => {
                    killed |= 1 << ranks.iter().position(|rank| rank.0 == pid).unwrap();
                }
                WaitStatus::Exited(_, 0) => {}
                status => panic!("{status:?} (SIGALRM is a hang) in {self:?}"),
            }
            running -= 1;
        }
        let reported_mask = reported_ranks.iter().fold(0, |all, reported| all | reported.swap(0, SeqCst));
        assert_eq!(
            reported_mask & !killed,
            0,
            "ranks {reported_mask:#b} were reported dead and {killed:#b} killed in {self:?}"
        );
        wait_until("the segment is gone", || !segments.any_exists());
        reported_mask != 0
    }
}

/// A dead rank outside the group appears only in the error's text.
fn find_failed_rank(error: &Error, members: &[usize]) -> usize {
    assert!(error.kind() == ErrorKind::PeerDied && error.ranks().len() == 1, "{error:?}");
    let text = error.to_string();
    let non_member =
        text.split_once(" of the world died").and_then(|(who, _)| who.strip_prefix("rank ")?.parse().ok());
    non_member.unwrap_or(members[error.ranks()[0]])
}

#[test]
fn every_call_gives_correct_data_or_the_expected_error() {
    let (first, rounds) =
        (read_env_number("SHMCOLL_CHAOS_SEED", 0), read_env_number("SHMCOLL_CHAOS_ROUNDS", 400));
    run_in_fixture_within(Duration::from_secs(120 + rounds), || {
        let with_errors = &map_shared_words(1)[0];
        expect_all_succeed(fork_each(0..WORKER_COUNT, |worker| {
            let (reported_ranks, segments) = (map_shared_words(MAX_RANKS), SegmentWatcher::new());
            for seed in (first..first + rounds).skip(worker).step_by(WORKER_COUNT) {
                with_errors.fetch_add(Trial::new(seed).run(reported_ranks, &segments).into(), SeqCst);
            }
            assert_eq!(waitpid(None, None), Err(nix::Error::ECHILD), "a process was left behind");
        }));
        let with_errors = with_errors.load(SeqCst);
        println!("{rounds} rounds, {with_errors} of them with errors");
        assert!((rounds / 20..=rounds - rounds / 20).contains(&with_errors), "both outcomes must occur");
        assert!(list_rendezvous_files().is_empty(), "{:?}", list_rendezvous_files());
    });
}
