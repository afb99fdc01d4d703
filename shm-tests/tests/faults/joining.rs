//! Deaths, timeouts and name collisions during rendezvous, and cleanup after a killed job.

use std::fs::{self, File};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::signal::{SIGCONT, SIGSTOP, kill};
use shmcoll::ErrorKind::{Join, PeerDied, Timeout};
use shmcoll::{Communicator, Options};

use crate::common_steps::start_joining;
use crate::fixture::*;
use crate::workload::check_collectives;

#[test]
fn a_death_is_named_to_the_ranks_that_have_arrived() {
    run_in_fixture(|| {
        for victim in 0..3 {
            let mut ranks =
                start_joining(&[0, 1, 2], 4, |joined| _ = expect_error(joined, PeerDied, &[victim]));
            ranks.remove(victim).kill();
            expect_all_succeed(ranks);
        }
    });
}

#[test]
fn a_timeout_names_the_ranks_that_have_not_arrived() {
    run_in_fixture(|| {
        let join_with_timeout =
            |rank, millis| Options::new().timeout(Duration::from_millis(millis)).join(JOB, rank, 5);
        expect_error(join_with_timeout(1, 50), Timeout, &[0]);
        let ranks = start_joining(&[0, 2], 5, |joined| _ = expect_error(joined, Timeout, &[3, 4]));
        expect_substrings(
            &expect_error(join_with_timeout(1, 2000), Timeout, &[3, 4]),
            &["ranks 3-4 have not arrived"],
        );
        expect_all_succeed(ranks);
    });
}

#[test]
fn a_killed_job_leaves_no_memory_and_starts_again_at_once() {
    run_in_fixture(|| {
        let (segments, busy) = (SegmentWatcher::new(), Counter::new());
        let kill_all = |ranks: Vec<Process>| {
            segments.watch(ranks[0].0);
            for rank in &ranks {
                nix::sys::signal::kill(rank.0, nix::sys::signal::SIGSTOP).unwrap();
            }
            ranks.into_iter().for_each(Process::kill);
            wait_until("the segment is gone", || !segments.any_exists());
        };
        kill_all(start_joining(&[0, 1], 3, drop));
        let running = start(&Options::new(), 3, |comm| {
            busy.increment();
            loop {
                check_collectives(&comm);
            }
        });
        busy.wait_for(3);
        kill_all(running);
        assert!(list_rendezvous_files().is_empty(), "{:?}", list_rendezvous_files());
        run_job(3, |comm| check_collectives(&comm));
    });
}

#[test]
fn a_rank_leaves_no_descriptor_or_mapping() {
    run_in_fixture(|| {
        expect_all_succeed(fork_each(0..2, |rank| {
            let cycle = || {
                let mut comm = Communicator::join(JOB, rank, 2).unwrap();
                let _kept = (comm.alloc::<u8>(9 << 20).unwrap(), comm.duplicate().unwrap());
                comm.fail(shmcoll::Error::new(Join, "on purpose"));
            };
            cycle();
            let before = count_descriptors_and_mappings();
            (0..10).for_each(|_| cycle());
            expect_no_leaks(before);
        }));
    });
}

#[test]
fn a_second_job_of_one_name_is_refused_until_the_first_has_joined() {
    run_in_fixture(|| {
        let joined = Counter::new();
        let work = |comm: Communicator| {
            joined.arrive_and_wait(5);
            check_collectives(&comm);
        };
        let mut first = start_joining(&[0, 1], 3, |comm| work(comm.unwrap()));
        for rank in 0..2 {
            expect_substrings(
                &expect_error(Communicator::join(JOB, rank, 3), Join, &[rank]),
                &["two jobs share a name"],
            );
        }
        first.push(fork(|| work(Communicator::join(JOB, 2, 3).unwrap())));
        joined.wait_for(3);
        run_job(2, work);
        expect_all_succeed(first);
    });
}

/// Launchers are identified by their ranks' initial environment, so the ranks must be executed, not forked.
#[test]
fn two_torchruns_with_the_same_variables_form_separate_jobs() {
    if let Ok(rank) = std::env::var("LOCAL_RANK") {
        let mut comm = Options::new().timeout(Duration::from_secs(60)).from_env().unwrap();
        let launchers = comm.allgather_vec(&[std::os::unix::process::parent_id()]).unwrap().0;
        return assert_eq!((comm.rank().to_string(), launchers[0]), (rank, launchers[1]));
    }
    let test = std::thread::current().name().unwrap().to_owned();
    run_in_fixture(|| {
        let started = Counter::new();
        expect_all_succeed(fork_each(0..2, |launcher| {
            let start = |rank: usize| {
                let mut command = Command::new(std::env::current_exe().unwrap());
                command.args(["--exact", &test]).env("LOCAL_RANK", rank.to_string());
                command.envs([
                    ("LOCAL_WORLD_SIZE", "2"),
                    ("MASTER_PORT", "29500"),
                    ("TORCHELASTIC_RUN_ID", "none"),
                ]);
                command.spawn().unwrap()
            };
            // Gives rank 0 of one job and rank 1 of the other time to connect.
            let early = start(launcher);
            wait_until("a rank 0 listens", || !list_rendezvous_files().is_empty());
            std::thread::sleep(Duration::from_millis(200));
            started.arrive_and_wait(2);
            assert!([start(1 - launcher), early].into_iter().all(|mut rank| rank.wait().unwrap().success()));
        }));
    });
}

#[test]
fn a_stalled_join_prints_one_line_and_continues() {
    run_in_fixture(|| {
        // The jobs stall at the same time, since the notice takes 30 s.
        let (missing_ranks, start) = ([0, 2], Instant::now());
        let start_rank = |missing: usize, rank| {
            fork(|| {
                let log = File::options().append(true).create(true).open(format!("log-{missing}")).unwrap();
                nix::unistd::dup2_stderr(log).unwrap();
                Communicator::join(&missing.to_string(), rank, 4).unwrap().barrier().unwrap();
            })
        };
        let read_log = |missing| fs::read_to_string(format!("log-{missing}")).unwrap_or_default();
        let mut ranks = Vec::new();
        for missing in missing_ranks {
            ranks.extend((0..4).filter(|&rank| rank != missing).map(|rank| start_rank(missing, rank)));
        }
        wait_until("both jobs have printed", || missing_ranks.iter().all(|&rank| !read_log(rank).is_empty()));
        assert!(start.elapsed() >= Duration::from_secs(30));
        std::thread::sleep(Duration::from_secs(1));
        ranks.extend(missing_ranks.map(|missing| start_rank(missing, missing)));
        expect_all_succeed(ranks);
        for missing in missing_ranks {
            let expected =
                format!("shmcoll: joining has waited 30 s and continues: rank {missing} has not arrived\n");
            assert_eq!(read_log(missing), expected);
        }
        assert!(list_rendezvous_files().is_empty(), "{:?}", list_rendezvous_files());
    });
}

#[test]
fn suspended_time_does_not_count_towards_the_join_timeout() {
    run_in_fixture(|| {
        let join = |rank| drop(Options::new().timeout(Duration::from_secs(3)).join(JOB, rank, 3).unwrap());
        let mut ranks = fork_each(0..2, join);
        ranks.iter().for_each(Process::wait_until_asleep);
        for (signal, milliseconds) in [(SIGSTOP, 3500), (SIGCONT, 200)] {
            ranks.iter().for_each(|rank| kill(rank.0, signal).unwrap());
            std::thread::sleep(Duration::from_millis(milliseconds));
        }
        ranks.push(fork(|| join(2)));
        expect_all_succeed(ranks);
    });
}

/// Starts rank 0 of a job of two, and waits until it listens.
fn start_host(join: impl FnOnce() -> shmcoll::Result<Communicator>) -> Process {
    let host = fork(|| drop(join().unwrap()));
    host.wait_until_asleep();
    host
}

#[test]
fn the_next_job_removes_the_files_of_killed_jobs() {
    run_in_fixture(|| {
        let hosts = ["first", "second"].map(|name| start_host(|| Communicator::join(name, 0, 2)));
        hosts.into_iter().for_each(Process::kill);
        assert_eq!(list_rendezvous_files().len(), 4);
        run_job(2, drop);
        assert!(list_rendezvous_files().is_empty(), "{:?}", list_rendezvous_files());
    });
}

#[test]
fn cleanup_beside_a_path_keeps_live_jobs_and_foreign_files() {
    run_in_fixture(|| {
        fs::create_dir("shared").unwrap();
        let nonempty_lock = format!("shared/.shmcoll-{:032}.lock", 0);
        fs::write(&nonempty_lock, "data").unwrap();
        fs::write("shared/.shmcoll-notes.lock", "").unwrap();
        drop(UnixListener::bind("shared/foreign-socket").unwrap());
        let [live, killed, replaced] = ["shared/live", "shared/killed", "shared/replaced"]
            .map(|path| start_host(|| Communicator::join_at(path, 0, 2)));
        [killed, replaced].into_iter().for_each(Process::kill);
        fs::remove_file("shared/replaced").and_then(|()| fs::write("shared/replaced", "")).unwrap();
        expect_all_succeed(fork_each(0..2, |rank| {
            drop(Communicator::join_at("shared/next", rank, 2).unwrap())
        }));
        Communicator::join_at("shared/live", 1, 2).unwrap();
        live.expect_success();
        let mut remaining = list_rendezvous_files();
        remaining.sort();
        let expected =
            [&nonempty_lock, "shared/.shmcoll-notes.lock", "shared/foreign-socket", "shared/replaced"];
        assert_eq!(remaining, expected.map(|path| Path::new(".").join(path)));
    });
}

#[test]
fn cleanup_does_not_disturb_jobs_that_start_concurrently() {
    run_in_fixture(|| {
        expect_all_succeed(fork_each(0..8, |index| {
            for _ in 0..100 {
                Communicator::join(&(index / 2).to_string(), index % 2, 2).unwrap().barrier().unwrap();
            }
        }));
    });
}

#[test]
fn closed_standard_streams_stay_closed() {
    // SAFETY: the process has one thread, and no object owns these descriptors.
    let close_streams = || (0..3).for_each(|descriptor| _ = unsafe { libc::close(descriptor) });
    let are_streams_closed =
        |pid: &str| (0..3).all(|descriptor| fs::read_link(format!("/proc/{pid}/fd/{descriptor}")).is_err());
    run_in_fixture(|| {
        let run_rank = |rank| {
            close_streams();
            let comm = Communicator::join(JOB, rank, 3).unwrap();
            assert!(are_streams_closed("self"));
            check_collectives(&comm);
        };
        let mut ranks = fork_each(0..2, run_rank);
        ranks.iter().for_each(Process::wait_until_asleep);
        // Rank 0 now holds its socket, lock file and spare descriptor too.
        wait_until("rank 0 has no descriptor below 3", || are_streams_closed(&ranks[0].0.to_string()));
        ranks.push(fork(|| run_rank(2)));
        expect_all_succeed(ranks);
        fork(|| {
            close_streams();
            let results = shmcoll::spawn(2, |_| are_streams_closed("self")).unwrap();
            assert!(results.into_iter().all(Result::unwrap));
        })
        .expect_success();
    });
}
