//! Slow peers: sleep, timeouts and signals.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, kill, sigaction};
use shmcoll::ErrorKind::{Interrupted, Timeout};
use shmcoll::{Communicator, Error, InPlace, Options, ReduceOp, op};

use crate::fixture::*;

const SHORT_TIMEOUT: Duration = Duration::from_millis(50);

/// Catches SIGUSR1 in such a way that system calls are not restarted.
fn catch_signal(handler: extern "C" fn(i32)) {
    let action = SigAction::new(SigHandler::Handler(handler), SaFlags::empty(), SigSet::empty());
    // SAFETY: the handlers touch only atomics.
    unsafe { sigaction(Signal::SIGUSR1, &action) }.unwrap();
}

#[test]
fn a_waiter_sleeps_through_signals_and_loses_none() {
    static CAUGHT: OnceLock<Counter> = OnceLock::new();
    extern "C" fn count(_: i32) {
        CAUGHT.get().inspect(|caught| caught.increment());
    }
    run_in_fixture(|| {
        let caught = CAUGHT.get_or_init(Counter::new);
        catch_signal(count);
        let calls = |comm: &mut Communicator, wait_for_it: &mut dyn FnMut()| {
            let mut value = [comm.rank()];
            wait_for_it();
            comm.broadcast(&mut value, 1).unwrap();
            wait_for_it();
            comm.send_receive(&[value[0] + 1], 1 - comm.rank(), &mut value, None, 0).unwrap();
            assert_eq!(value, [2]);
        };
        let waiter = fork(|| calls(&mut Communicator::join(JOB, 0, 2).unwrap(), &mut || {}));
        let mut sent = 0;
        let mut send_signal = || {
            for _ in 0..10 {
                waiter.wait_until_asleep();
                kill(waiter.0, Signal::SIGUSR1).unwrap();
                sent += 1;
                caught.wait_for(sent);
            }
        };
        send_signal();
        calls(&mut Communicator::join(JOB, 1, 2).unwrap(), &mut send_signal);
        waiter.expect_success();
    });
}

#[test]
fn a_signal_can_end_a_wait_through_the_interrupt_callback_or_by_default() {
    static CAUGHT: AtomicBool = AtomicBool::new(false);
    extern "C" fn record_signal(_: i32) {
        CAUGHT.store(true, SeqCst);
    }
    run_in_fixture(|| {
        catch_signal(record_signal);
        let stop = || if CAUGHT.load(SeqCst) { Err(Error::new(Interrupted, "by the user")) } else { Ok(()) };
        let joined = Counter::new();
        let mut ranks = start(&Options::new().interrupt(stop), 3, |mut comm| {
            joined.increment();
            match comm.rank() {
                0 => _ = expect_error(comm.receive(&mut [0], 1, 0), Interrupted, &[]),
                1 => _ = expect_error(comm.receive(&mut [0], 0, 0), Interrupted, &[0]),
                _ => _ = comm.receive(&mut [0], 0, 0),
            }
        });
        joined.wait_for(3);
        ranks.iter().for_each(Process::wait_until_asleep);
        kill(ranks[2].0, Signal::SIGTERM).unwrap();
        ranks.remove(2).expect_signal(Signal::SIGTERM);
        kill(ranks[0].0, Signal::SIGUSR1).unwrap();
        expect_all_succeed(ranks);
    });
}

#[test]
fn a_communicator_timeout_names_missing_ranks_and_fails_all_ranks() {
    run_in_fixture(|| {
        let (arrived, timed_out) = (Counter::new(), Counter::new());
        run_job(5, |mut comm| {
            let sum = || op::allreduce(InPlace, vec![1], ReduceOp::Sum);
            let error = match comm.rank() {
                0 => {
                    arrived.wait_for(1);
                    comm.set_timeout(Some(SHORT_TIMEOUT)).unwrap();
                    comm.run(sum()).inspect_err(|_| timed_out.increment())
                }
                2 => {
                    let mut request = comm.start(sum()).unwrap();
                    arrived.increment();
                    request.finish().and_then(|_| comm.run(op::barrier()))
                }
                _ => {
                    timed_out.wait_for(1);
                    comm.run(sum()).and_then(|_| comm.run(op::barrier()))
                }
            };
            let error = expect_error(error, Timeout, &[1, 3, 4]);
            expect_substrings(&error, &["rank 0 timed out after 50ms in allreduce #1", "ranks 1, 3-4"]);
            assert_eq!(comm.barrier(), Err(error));
        });
    });
}

#[test]
fn the_timeout_of_one_wait_leaves_the_request_in_flight() {
    run_in_fixture(|| {
        let timed_out = Counter::new();
        run_job(2, |comm| {
            timed_out.wait_for(comm.rank());
            let mut sum = comm.start(op::allreduce(InPlace, vec![1], ReduceOp::Sum)).unwrap();
            let mut message = comm.start(op::receive(vec![0], 1 - comm.rank(), 4)).unwrap();
            if comm.rank() == 0 {
                expect_error(sum.wait_timeout(SHORT_TIMEOUT), Timeout, &[1]);
                expect_substrings(
                    &expect_error(message.wait_timeout(Duration::ZERO), Timeout, &[1]),
                    &["tag 4"],
                );
                timed_out.increment();
            }
            comm.run(op::send(&[7], 1 - comm.rank(), 4)).unwrap();
            assert_eq!((sum.wait().unwrap().1, message.wait().unwrap()), (vec![2], vec![7]));
        });
    });
}

#[test]
fn a_stopped_rank_is_slow_and_not_dead() {
    run_in_fixture(|| {
        let timed_out = Counter::new();
        let ranks = start(&Options::new(), 2, |mut comm| {
            if comm.rank() == 1 {
                nix::sys::signal::raise(Signal::SIGSTOP).unwrap();
                return comm.barrier().unwrap();
            }
            let mut barrier = comm.start(op::barrier()).unwrap();
            expect_error(barrier.wait_timeout(4 * SHORT_TIMEOUT), Timeout, &[1]);
            timed_out.increment();
            barrier.wait().unwrap();
        });
        nix::sys::wait::waitpid(ranks[1].0, Some(nix::sys::wait::WaitPidFlag::WUNTRACED)).unwrap();
        timed_out.wait_for(1);
        kill(ranks[1].0, Signal::SIGCONT).unwrap();
        expect_all_succeed(ranks);
    });
}
