//! The fork helper and its test form.

mod common;

use std::io::{BufRead, BufReader, Write};
use std::panic::catch_unwind;
use std::process::Command;
use std::time::Duration;

use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{Signal, kill, raise};
use nix::unistd::getppid;
use shmcoll::testing::{isolate, isolate_within, ranks};
use shmcoll::{ErrorKind, spawn};

fn hang() {
    std::thread::sleep(Duration::from_secs(600));
}

fn catch_panic_message(test: impl FnOnce() + std::panic::UnwindSafe) -> String {
    *catch_unwind(test).expect_err("it should have panicked").downcast().unwrap()
}

#[test]
fn results_come_back_in_rank_order_whatever_their_size() {
    isolate(|| {
        let result = |rank: usize| vec![rank as u8; rank * 5_000_011];
        for size in 1..=3 {
            let results = spawn(size, |comm| result(comm.rank())).unwrap();
            assert!(results == (0..size).map(|rank| Ok(result(rank))).collect::<Vec<_>>());
        }
    });
}

#[test]
fn a_panic_a_signal_and_an_exit_are_errors_of_their_ranks() {
    isolate(|| {
        let results = spawn(4, |mut comm| {
            // A rank may fail before the others have left the barrier.
            let _ = comm.barrier();
            match comm.rank() {
                1 => panic!("out of {}", "luck"),
                2 => raise(Signal::SIGKILL).unwrap(),
                3 => std::process::exit(0),
                _ => {}
            }
        })
        .unwrap();
        assert_eq!(results[0], Ok(()));
        for (rank, kind, text) in [
            (1, ErrorKind::Panicked, "out of luck"),
            (2, ErrorKind::PeerDied, "SIGKILL"),
            (3, ErrorKind::PeerDied, "status 0"),
        ] {
            let error = results[rank].as_ref().unwrap_err();
            assert_eq!((error.kind(), error.ranks()), (kind, &[rank][..]));
            assert!(error.to_string().contains(text), "{error}");
        }
    });
}

#[test]
fn a_process_with_threads_is_refused_until_they_end() {
    isolate(|| {
        let (stop, stopped) = std::sync::mpsc::channel::<()>();
        let thread = std::thread::spawn(move || stopped.recv());
        assert_eq!(spawn(2, |_| ()).unwrap_err().kind(), ErrorKind::Forked);
        drop(stop);
        thread.join().unwrap().unwrap_err();
        assert_eq!(spawn(2, |comm| comm.size()).unwrap(), [Ok(2), Ok(2)]);
    });
}

#[test]
fn impossible_sizes_are_refused() {
    isolate(|| {
        for size in [0, 1025, usize::MAX] {
            assert_eq!(spawn(size, |_| ()).unwrap_err().kind(), ErrorKind::InvalidArgument);
        }
    });
}

#[test]
fn the_maximum_rank_count_needs_few_descriptors() {
    isolate(|| {
        setrlimit(Resource::RLIMIT_NOFILE, 64, 64).unwrap();
        assert!(spawn(1024, |comm| comm.rank()).unwrap().into_iter().eq((0..1024).map(Ok)));
    });
}

#[test]
fn ranks_die_with_their_parent() {
    isolate(|| {
        let (reader, mut writer) = std::io::pipe().unwrap();
        let parent = spawn(1, |_| {
            spawn(1, |_| {
                writeln!(writer, "{}", std::process::id()).unwrap();
                kill(getppid(), Signal::SIGKILL).unwrap();
                hang();
            })
        });
        assert_eq!(parent.unwrap()[0].as_ref().unwrap_err().kind(), ErrorKind::PeerDied);
        common::wait_for_exit(&BufReader::new(reader).lines().next().unwrap().unwrap());
    });
}

#[test]
#[should_panic(expected = "1 of 3 ranks failed:\nrank 2 panicked: too many")]
fn every_call_of_a_loop_runs() {
    for size in 1..=3 {
        ranks(size, |comm| assert!(comm.rank() < 2, "too many"));
    }
}

#[test]
fn a_timed_out_test_fails_with_its_output_and_leaves_no_process() {
    let message = catch_panic_message(|| {
        isolate_within(Duration::from_secs(3), || {
            Command::new("sh").args(["-c", "setsid sleep 600 & echo orphan $!"]).status().unwrap();
            hang();
        })
    });
    assert!(message.contains("passed its deadline of 3s"), "{message}");
    common::wait_for_exit(message.split_once("orphan ").unwrap().1.trim());
}

#[test]
#[should_panic(expected = "exited with status 0")]
fn a_test_that_exits_early_fails() {
    isolate(|| std::process::exit(0));
}

#[test]
fn a_test_that_cannot_be_found_again_fails() {
    let thread = std::thread::Builder::new().name("no such test".into());
    let message = thread.spawn(|| catch_panic_message(|| isolate(|| ()))).unwrap().join().unwrap();
    assert!(message.contains("did not run"), "{message}");
}
