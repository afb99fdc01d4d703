//! The simulator detects deadlocks and leaks.

use shm_tests::simulator::{Action, Job, Setup, Work};
use shmcoll::internals::ReceiveTarget;
use shmcoll::raw::Call;
use shmcoll::{Collective, DataType};

fn start(work: Work) -> Action {
    Action::Start { id: 0, group: 0, work, check: Box::new(|_, _| ()) }
}

#[test]
#[should_panic(expected = "deadlock; 1 ranks are blocked:\nrank 0")]
fn a_barrier_that_one_rank_skips_is_a_deadlock() {
    let mut job = Job::new(Setup { sleep_probability: 1.0, ..Setup::new(2) });
    job.push(0, start(Work::Collective(Call::new(Collective::Barrier, DataType::F32))));
    job.run();
}

#[test]
#[should_panic(expected = "rank 0 leaked a staging buffer")]
fn a_borrowed_message_without_an_ack_is_a_leak() {
    let mut job = Job::new(Setup::new(2));
    let source = job.buffer(&[1; 4097], false);
    job.push(0, start(Work::Send { source, to: vec![1], multicast: true, tag: 0 }));
    job.push(1, start(Work::Receive { target: ReceiveTarget::Borrow, element_size: 1, from: None, tag: 0 }));
    job.run();
}
