//! Long waits: sleeping, timeouts, stall warnings, and waits that can never complete.

use std::fs::{self, File};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{SIGCONT, SIGSTOP, kill};
use shmcoll::ErrorKind::{InvalidArgument, Timeout};
use shmcoll::{ANY_SOURCE, Communicator, Options, Result, op};

use crate::fixture::*;
use crate::restrictions;

const MILLISECOND: Duration = Duration::from_millis(1);

fn count_sleeps() -> i64 {
    getrusage(UsageWho::RUSAGE_THREAD).unwrap().voluntary_context_switches()
}

#[test]
fn a_rank_with_a_core_does_not_sleep_for_a_slightly_late_peer() {
    run_in_fixture(|| {
        expect_all_succeed(start(&Options::new().crowded(false), 2, |mut comm| {
            let (mut short_wait_count, mut sleepless_count) = (0, 0);
            for _ in 0..100 {
                let (sleep_count, start) = (count_sleeps(), Instant::now());
                if comm.rank() == 1 {
                    sleep(5 * MILLISECOND);
                }
                comm.barrier().unwrap();
                if (3 * MILLISECOND..45 * MILLISECOND).contains(&start.elapsed()) {
                    short_wait_count += 1;
                    sleepless_count += usize::from(count_sleeps() == sleep_count);
                }
            }
            assert!(
                comm.rank() == 1 || 2 * sleepless_count > short_wait_count,
                "{sleepless_count} of {short_wait_count}"
            );
        }));
    });
}

#[test]
fn timed_waits_for_one_request_share_their_spin_time() {
    run_in_fixture(|| {
        expect_all_succeed(start(&Options::new().crowded(false), 2, |mut comm| {
            if comm.rank() == 0 {
                let mut request = comm.start(op::receive(vec![0u8], 1, 0)).unwrap();
                let mut wait = || {
                    let sleep_count = count_sleeps();
                    expect_error(request.wait_timeout(20 * MILLISECOND), Timeout, &[1]);
                    count_sleeps() > sleep_count
                };
                assert!((0..40).filter(|_| wait()).count() > 0);
            }
            comm.barrier().unwrap();
        }));
    });
}

#[test]
fn a_wait_under_a_host_never_sleeps() {
    run_in_fixture(|| {
        for oversubscribed in [false, true] {
            let call_count = &map_shared_words(1)[0];
            let options =
                Options::new().crowded(oversubscribed).progress(|| Ok(_ = call_count.fetch_add(1, SeqCst)));
            expect_all_succeed(start(&options, 2, |mut comm| {
                let sleep_count = count_sleeps();
                if comm.rank() == 1 {
                    sleep(500 * MILLISECOND);
                }
                comm.barrier().unwrap();
                assert!(comm.rank() == 1 || count_sleeps() < sleep_count + 10 && call_count.load(SeqCst) > 0);
            }));
        }
    });
}

#[test]
fn one_line_names_the_rank_that_never_arrives() {
    run_in_fixture(|| {
        let (log, warning_count) = (File::create("log").unwrap(), Counter::new());
        let ranks = start(&Options::new(), 4, |mut comm| {
            nix::unistd::dup2_stderr(&log).unwrap();
            if comm.rank() == 2 {
                warning_count.wait_for(1);
            }
            comm.barrier().unwrap();
        });
        wait_until("a rank prints a warning", || log.metadata().unwrap().len() > 0);
        sleep(1500 * MILLISECOND);
        warning_count.increment();
        expect_all_succeed(ranks);
        let text = fs::read_to_string("log").unwrap();
        assert!(text.lines().count() == 1 && text.contains("s in barrier #1 for rank 2;"), "{text}");
    });
}

fn test_until_finished(mut test: impl FnMut() -> Result<bool>, limit: Duration) -> Result<bool> {
    let start = Instant::now();
    while !test()? {
        if start.elapsed() > limit {
            return Ok(false);
        }
        sleep(2 * MILLISECOND);
    }
    Ok(true)
}

#[test]
fn the_timeout_applies_to_a_tested_collective_only() {
    run_in_fixture(|| {
        let (timeout, is_done) = (200 * MILLISECOND, Counter::new());
        run_job(2, |mut comm| {
            let mut duplicate = comm.duplicate().unwrap();
            let mut any_root = duplicate.start(op::broadcast_any_root(vec![0u8])).unwrap();
            duplicate.barrier().unwrap();
            if comm.rank() == 1 {
                is_done.wait_for(1);
                return any_root.become_root(|buffer| buffer[0] = 7).unwrap();
            }
            [&comm, &duplicate].iter().for_each(|comm| comm.set_timeout(Some(timeout)).unwrap());
            let mut receive = comm.start(op::receive(vec![0u8], 1, 0)).unwrap();
            assert_eq!(
                test_until_finished(|| Ok(receive.test()? | any_root.test()?), 3 * timeout),
                Ok(false)
            );
            let mut barrier = comm.start(op::barrier()).unwrap();
            let test_both =
                || shmcoll::test_all(&mut [&mut receive as &mut dyn shmcoll::Completion, &mut barrier]);
            expect_error(test_until_finished(test_both, 100 * timeout), Timeout, &[1]);
            duplicate.set_timeout(None).unwrap();
            is_done.increment();
            assert_eq!(any_root.wait().unwrap(), [7]);
        });
    });
}

#[test]
fn suspended_time_does_not_count() {
    run_in_fixture(|| {
        for is_tested in [false, true] {
            let step = Counter::new();
            let ranks = start(&Options::new(), 2, |comm| {
                comm.set_timeout(Some(2000 * MILLISECOND)).unwrap();
                if comm.rank() == 1 {
                    step.wait_for(2);
                }
                let mut barrier = comm.start(op::barrier()).unwrap();
                if comm.rank() == 0 {
                    step.increment();
                }
                assert!(!is_tested || test_until_finished(|| barrier.test(), Duration::MAX).unwrap());
                barrier.wait().unwrap();
            });
            step.wait_for(1);
            for (delay, signal) in [(100, SIGSTOP), (2500, SIGCONT)] {
                sleep(delay * MILLISECOND);
                ranks.iter().for_each(|rank| kill(rank.0, signal).unwrap());
            }
            sleep(100 * MILLISECOND);
            step.increment();
            expect_all_succeed(ranks);
        }
    });
}

#[test]
fn an_unclaimed_broadcast_reports_only_ranks_that_have_not_started_it() {
    run_in_fixture(|| {
        for absent in [&[][..], &[2]] {
            let (start_count, failure_count) = (Counter::new(), Counter::new());
            run_job(4, |comm| {
                if absent.contains(&comm.rank()) {
                    start_count.increment();
                    return failure_count.wait_for(3);
                }
                let mut request = comm.start(op::broadcast_any_root(vec![0u8])).unwrap();
                start_count.arrive_and_wait(4);
                match comm.rank() {
                    0 => comm.set_timeout(Some(100 * MILLISECOND)).unwrap(),
                    _ => failure_count.wait_for(1),
                }
                let error = expect_error(request.finish(), Timeout, absent);
                expect_substrings(&error, if absent.is_empty() { &["no root"] } else { &["rank 2"] });
                failure_count.arrive_and_wait(4 - absent.len());
            });
        }
    });
}

#[test]
fn a_wait_that_only_this_rank_could_end_is_an_error() {
    run_in_fixture(|| {
        let waits: [fn(&mut Communicator) -> Result<()>; 4] = [
            |comm| comm.receive(&mut [0u8], ANY_SOURCE, 0).map(drop),
            |comm| comm.probe::<u8>(0, 0).map(drop),
            |comm| comm.send(vec![0u8; 8 << 20], 0, 0),
            |comm| comm.start(op::broadcast_any_root(vec![0u8]))?.finish().map(drop),
        ];
        for wait in waits {
            run_job(1, |mut comm| {
                expect_substrings(&expect_error(wait(&mut comm), InvalidArgument, &[]), &["for ever"])
            });
        }
        run_job(1, |comm| {
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    sleep(100 * MILLISECOND);
                    comm.run(op::send(&[7u8], 0, 0)).unwrap();
                });
                assert_eq!(comm.receive_view::<u8>(ANY_SOURCE, 0).unwrap().0[..], [7]);
            });
        });
    });
}

#[test]
fn a_reduction_that_calls_its_communicator_gets_an_error() {
    run_in_fixture(|| {
        for len in [1, 100_000] {
            run_job(2, |comm| {
                let (refusal_count, mut sums) = (Arc::new(AtomicU64::new(0)), vec![0u32; len]);
                let add = |left: u32, right: u32| {
                    if refusal_count.fetch_add(1, SeqCst) == 0 {
                        expect_substrings(
                            &expect_error(comm.run(op::barrier()), InvalidArgument, &[]),
                            &["reduction"],
                        );
                        expect_error(comm.run(op::send(&[0u8], 0, 0)), InvalidArgument, &[]);
                        expect_error(comm.set_timeout(None), InvalidArgument, &[]);
                    }
                    left + right
                };
                comm.run(op::allreduce(&vec![1u32; len], &mut sums, &add)).unwrap();
                assert!(refusal_count.load(SeqCst) > 0 && sums == vec![2; len]);
            });
        }
    });
}

#[test]
fn member_info_of_a_dropped_group_is_rejected() {
    run_in_fixture(|| {
        for stale_rank in 0..2 {
            run_job(2, |mut comm| {
                let mut host = comm.duplicate().unwrap();
                let mut exchange = |member_info: Option<[u64; 3]>| {
                    host.allgather_vec(&[member_info.unwrap()]).map(|all| all.0)
                };
                let mut stale_infos = Vec::new();
                let mut group = comm
                    .embed_group(|member_info| exchange(member_info).inspect(|all| stale_infos = all.clone()))
                    .unwrap();
                group.barrier().unwrap();
                drop(group);
                comm.barrier().unwrap();
                let live = comm.alloc::<u64>(1 << 15).unwrap();
                let outcome = comm.embed_group(|member_info| {
                    let mut member_infos = exchange(member_info)?;
                    if comm.rank() != stale_rank {
                        member_infos[stale_rank] = stale_infos[stale_rank];
                    }
                    Ok(member_infos)
                });
                assert_eq!(outcome.unwrap_err().kind(), InvalidArgument);
                assert!(live.iter().all(|&word| word == 0));
            });
        }
    });
}

#[test]
fn a_second_thread_works_after_membarrier_has_been_denied() {
    run_in_fixture(|| {
        run_job(2, |mut comm| {
            comm.barrier().unwrap();
            restrictions::deny_syscall(libc::SYS_membarrier);
            std::thread::scope(|scope| scope.spawn(|| comm.barrier().unwrap()).join().unwrap());
        });
    });
}
