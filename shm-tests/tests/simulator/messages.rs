//! Messages and overlapping multicasts, alone and among collectives.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use fastrand::Rng;
use shm_tests::case::{COLLECTIVES, pick};
use shm_tests::simulator::{Check, Job, Work, bytes_of};
use shmcoll::internals::{ReceiveTarget, SharedMemory};

use crate::collectives::add_call;
use crate::program::Program;
use crate::seeds::{for_seeds, generate_setup, generate_up_to};

/// Messages by group, receiver, tag, sender and a number that rises in the order of starting.
type Log = BTreeMap<([usize; 4], usize), Rc<[u8]>>;

/// Tags below this are received from a named rank. Each batch has one more, received from any.
const NAMED_TAGS: usize = 2;

struct Traffic {
    program: Program,
    sent: Log,
    received: Rc<RefCell<Log>>,
    started: usize,
}

impl Traffic {
    /// Sends, and likewise receives, keep their order only where it determines the matching.
    fn sequence(tag: usize, receiving: bool) -> Option<usize> {
        Some(1000 + 2 * tag + usize::from(receiving))
    }

    fn add_message(&mut self, group: usize, tag: usize, maximum: usize) {
        let (rng, members) = (&mut self.program.rng, self.program.groups[group].clone());
        let (from, multicast) = (rng.usize(..members.len()), rng.bool());
        let mut to = Vec::from_iter(0..members.len());
        rng.shuffle(&mut to);
        to.truncate(if multicast { 1 + generate_up_to(rng, members.len()) } else { 1 });
        let mut bytes = vec![0; generate_up_to(rng, maximum)];
        rng.fill(&mut bytes);
        let (source, bytes) = (self.program.buffer(&bytes), Rc::<[u8]>::from(bytes));
        for &receiver in &to {
            self.started += 1;
            self.sent.insert(([group, receiver, tag, from], self.started), bytes.clone());
            let named = tag < NAMED_TAGS;
            self.add_receive(
                group,
                receiver,
                tag,
                named.then_some(from),
                if named { bytes.len() } else { maximum },
            );
        }
        let work = Work::Send { source, to, multicast, tag: tag as u32 };
        self.program.start(
            members[from],
            group,
            Self::sequence(tag, false),
            work,
            Box::new(move |_, _| Job::poison_buffer(source)),
        );
    }

    fn add_receive(&mut self, group: usize, rank: usize, tag: usize, from: Option<usize>, capacity: usize) {
        let into = (self.program.rng.u8(..3) != 0).then(|| self.program.buffer(&vec![0; capacity]));
        let (log, order) = (self.received.clone(), self.started);
        let check: Check = Box::new(move |view, delivery| {
            let lent = delivery.borrowed.map(|staging_buffer| {
                view.get_readable_span(staging_buffer.get_payload_offset(), delivery.len)
            });
            let bytes = bytes_of(
                into.or(lent).expect("a borrowed message has a staging buffer").part(0, delivery.len),
            );
            delivery.borrowed.inspect(|staging_buffer| staging_buffer.send_ack(view));
            log.borrow_mut().insert(([group, rank, tag, delivery.source], order), bytes.into());
        });
        let target = into.map_or(ReceiveTarget::Borrow, |into| ReceiveTarget::Into(into.into()));
        let (world, work) = (
            self.program.groups[group][rank],
            Work::Receive { target, element_size: 1, from, tag: tag as u32 },
        );
        self.program.start(world, group, Self::sequence(tag, true), work, check);
    }
}

/// Batches of up to `in_flight` requests, each message of up to `maximum` bytes.
fn run_messages(
    rng: &mut Rng,
    size: usize,
    batches: usize,
    in_flight: usize,
    maximum: usize,
    collective_probability: f64,
) {
    let setup = generate_setup(rng, size);
    let program = Program::new(rng, setup, 2);
    let mut traffic = Traffic { program, sent: Log::new(), received: Rc::default(), started: 0 };
    for batch in 0..batches {
        for _ in 0..rng.usize(1..=in_flight) {
            let group = rng.usize(..3);
            if rng.f64() < collective_probability {
                add_call(&mut traffic.program, group, pick(rng, &COLLECTIVES), maximum);
            } else {
                traffic.add_message(group, pick(rng, &[0, 1, NAMED_TAGS + batch]), maximum);
            }
        }
        traffic.program.end_batch();
    }
    traffic.program.run();
    let received = traffic.received.take();
    assert_eq!(received.len(), traffic.sent.len());
    for (((key, _), sent), ((found_key, _), found)) in traffic.sent.iter().zip(&received) {
        assert!(key == found_key && sent == found, "a wrong message for {key:?} in {setup:?}");
    }
}

#[test]
fn among_few_ranks() {
    for_seeds(600, |rng| {
        let size = rng.usize(1..=6);
        run_messages(rng, size, 4, 12, 64 << 10, 0.0)
    });
}

#[test]
fn among_256_ranks() {
    for_seeds(8, |rng| run_messages(rng, 256, 2, 200, 4 << 10, 0.0));
}

#[test]
fn hundreds_in_flight() {
    for_seeds(30, |rng| run_messages(rng, 3, 1, 600, 8 << 10, 0.0));
}

#[test]
fn long_messages() {
    for_seeds(40, |rng| run_messages(rng, 3, 2, 4, 3 << 20, 0.0));
}

#[test]
fn between_collectives() {
    for_seeds(300, |rng| {
        let size = rng.usize(2..=9);
        run_messages(rng, size, 4, 10, 128 << 10, 0.4)
    });
}
