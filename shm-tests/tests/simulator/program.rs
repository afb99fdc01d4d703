//! Builds the ranks' programs a batch at a time. A rank starts all of a batch, in an order of its
//! own, before it waits for any of it, so a deadlock is always a bug in the library.

use std::collections::VecDeque;

use fastrand::Rng;
use shm_tests::case::{Case, pick};
use shm_tests::simulator::{Action, Check, Job, Setup, Work, bytes_of};
use shmcoll::Collective;
use shmcoll::raw::Span;

use crate::seeds::generate_way;

/// A rank's actions in this batch. Order is preserved within each sequence.
#[derive(Default)]
struct Pending {
    sequences: Vec<(Option<usize>, VecDeque<Action>)>,
    roots: Vec<Action>,
    /// Started and not yet waited for, earlier batches included.
    unawaited: Vec<usize>,
}

pub struct Program {
    pub job: Job,
    pub rng: Rng,
    /// The ranks of the world in each group.
    pub groups: Vec<Vec<usize>>,
    setup: Setup,
    shared_probability: f64,
    pending: Vec<Pending>,
    requests: usize,
}

impl Program {
    /// A job with the world and `groups` more groups, of random members in a random order.
    pub fn new(rng: &mut Rng, setup: Setup, groups: usize) -> Self {
        let (mut job, world) = (Job::new(setup), Vec::from_iter(0..setup.size));
        let mut all = vec![world.clone()];
        for _ in 0..groups {
            let mut members = world.clone();
            rng.shuffle(&mut members);
            members.truncate(rng.usize(1..=setup.size));
            job.add_group(&members);
            all.push(members);
        }
        if rng.bool() {
            for rank in world {
                let way = generate_way(rng);
                job.tune(rank, |tuning| tuning.way = way);
            }
        }
        let (shared_probability, pending) =
            (pick(rng, &[0.0, 0.5, 1.0]), (0..setup.size).map(|_| Pending::default()));
        Self {
            job,
            rng: rng.fork(),
            groups: all,
            setup,
            shared_probability,
            pending: pending.collect(),
            requests: 0,
        }
    }

    /// A private or shared buffer, perhaps unaligned.
    pub fn buffer(&mut self, bytes: &[u8]) -> Span {
        let (skew, shared) = (pick(&mut self.rng, &[0, 0, 1, 8]), self.rng.f64() < self.shared_probability);
        self.job.buffer(&[&[0; 8][..skew], bytes].concat(), shared).part(skew, bytes.len())
    }

    /// Adds a request to the batch. It starts after the earlier ones with the same `sequence`, if it has one.
    pub fn start(
        &mut self,
        world: usize,
        group: usize,
        sequence: Option<usize>,
        work: Work,
        check: Check,
    ) -> usize {
        self.requests += 1;
        let (id, Pending { sequences, unawaited, .. }) = (self.requests, &mut self.pending[world]);
        let action = Action::Start { id, group, work, check };
        match sequences.iter_mut().find(|(key, _)| sequence.is_some() && *key == sequence) {
            Some((_, actions)) => actions.push_back(action),
            None => sequences.push((sequence, [action].into())),
        }
        unawaited.push(id);
        id
    }

    /// Adds `case` on every member of `group`. Each buffer is checked and poisoned as soon as its call completes.
    pub fn collective(&mut self, group: usize, case: Case) {
        let any_root = case.collective == Collective::AnyRootBroadcast;
        for (rank, world) in self.groups[group].clone().into_iter().enumerate() {
            let part = case.part(rank);
            let [send, receive] = [part.send_bytes(), part.receive_bytes()].map(|bytes| self.buffer(&bytes));
            let bytes = |span: Span| std::ptr::slice_from_raw_parts_mut(span.as_ptr(), span.len());
            // SAFETY: the buffers are distinct and live as long as the job, and the check keeps `part`
            // until the call has ended.
            let mut call = unsafe { part.call(&*bytes(send), &mut *bytes(receive)) };
            if any_root {
                call.root = 0;
            }
            let check: Check = Box::new(move |_, delivery| {
                part.verify(&bytes_of(send), &bytes_of(receive)).unwrap_or_else(|wrong| panic!("{wrong}"));
                assert!(
                    !any_root || delivery.source == case.root,
                    "rank {rank} has the wrong root in {case:?}"
                );
                [send, receive].into_iter().for_each(Job::poison_buffer);
            });
            let id = self.start(world, group, Some(group), Work::Collective(call), check);
            if any_root && rank == case.root {
                self.pending[world].roots.push(Action::BecomeRoot(id, receive));
            }
        }
    }

    /// Ends the batch. Each rank waits for all its requests, or for some, in an order of its own.
    pub fn end_batch(&mut self) {
        for (world, Pending { sequences, roots, unawaited }) in self.pending.iter_mut().enumerate() {
            while let Some(sequence) = self.rng.choice(0..sequences.len()) {
                match sequences[sequence].1.pop_front() {
                    Some(action) => self.job.push(world, action),
                    None => _ = sequences.swap_remove(sequence),
                }
            }
            self.rng.shuffle(roots);
            self.rng.shuffle(unawaited);
            let kept = if self.rng.bool() { 0 } else { self.rng.usize(..=unawaited.len()) };
            let waits = unawaited.drain(kept..).map(Action::Wait);
            roots.drain(..).chain(waits).for_each(|action| self.job.push(world, action));
        }
    }

    pub fn run(mut self) -> Job {
        self.end_batch();
        for (group, members) in self.groups.iter().enumerate().filter(|_| self.rng.bool()) {
            members.iter().for_each(|&world| self.job.push(world, Action::Close(group)));
        }
        let _reporter = SetupReporter(self.setup);
        self.job.run();
        self.job
    }
}

struct SetupReporter(Setup);

impl Drop for SetupReporter {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("in {:?}", self.0);
        }
    }
}
