//! `shmcoll inspect` and `shmcoll doctor`.

#[allow(dead_code)]
mod common;

use std::os::unix::process::parent_id;
use std::process::Command;

use common::wait_until;
use nix::sys::signal::{Signal, kill, raise};
use nix::unistd::Pid;
use serde_json::{Value, json};
use shmcoll::testing::{isolate, ranks};
use shmcoll::{Communicator, Error, ErrorKind, InPlace, ReduceOp, op};

const SHMCOLL: &str = env!("CARGO_BIN_EXE_shmcoll");

/// The exit status and all output.
fn run(command: &mut Command) -> (i32, String) {
    let output = command.output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn inspect(arguments: &[&str]) -> (i32, String) {
    run(Command::new(SHMCOLL).arg("inspect").args(arguments))
}

fn get_own_pid() -> String {
    std::process::id().to_string()
}

/// Polls the calling rank's job until its summary line has the prefix `start` and the suffix `end`.
fn wait_for_job_summary(start: &str, end: &str) -> Value {
    let mut job = Value::Null;
    wait_until(&format!("the closing line is {start:?} ... {end:?}"), || {
        let seen = serde_json::from_str::<Value>(&inspect(&["--json", &get_own_pid()]).1).unwrap()[0].take();
        if seen["summary"] != job["summary"] {
            println!("{}", seen["summary"]);
        }
        job = seen;
        job["summary"].as_str().is_some_and(|line| line.starts_with(start) && line.ends_with(end))
    });
    job
}

fn gather_pids(comm: &mut Communicator) -> Vec<u32> {
    comm.allgather_vec(&[std::process::id()]).unwrap().0
}

#[test]
fn a_late_rank_is_named_in_the_table_the_json_and_the_list() {
    ranks(4, |mut comm| {
        let pids = gather_pids(&mut comm);
        if comm.rank() == 3 {
            let end = " in allreduce #3 for rank 3, which is not in a collective";
            let job = wait_for_job_summary("ranks 0-2 have waited ", end);
            let (waiter, late) = (&job["ranks"][1], &job["ranks"][3]);
            assert_eq!([&waiter["pid"], &waiter["state"]], [&json!(pids[1]), &json!("waiting")]);
            assert_eq!(
                [&waiter["call"]["name"], &waiter["call"]["number"]],
                [&json!("allreduce"), &json!(3)]
            );
            assert_eq!(waiter["waiting_for"], json!([3]));
            assert!(waiter["waited_seconds"].as_f64() > Some(0.0) && waiter["call"]["phase"] != "");
            assert_eq!([&late["state"], &late["call"]["title"]], ["running", "allgatherv #2"]);

            let (status, text) = inspect(&[&pids[0].to_string()]);
            let lines: Vec<_> = text.lines().collect();
            assert!(status == 0 && lines.len() == 6 && lines[5].ends_with(end), "{text}");
            assert!(lines[2].contains(&pids[1].to_string()) && lines[2].ends_with("for rank 3"), "{text}");

            let list = inspect(&[]).1;
            let listed = |line: &&str| line.starts_with(&format!("{} ", pids[0])) && line.ends_with(end);
            assert_eq!(list.lines().filter(listed).count(), 1, "{list}");
        }
        comm.allreduce(InPlace, &mut [1], ReduceOp::Sum).unwrap();
    });
}

#[test]
fn waits_in_groups_messages_and_multicast_name_ranks_of_the_world() {
    ranks(3, |mut comm| {
        let mut group = comm.split(Some(0), -(comm.rank() as i64)).unwrap().unwrap();
        let mut large = vec![0u8; 2 << 20];
        let idle = "for rank 2, which is not in a collective";
        if comm.rank() == 2 {
            wait_for_job_summary("ranks 0-1 have waited", &format!("in barrier #1 of group 2.1 {idle}"));
        }
        group.barrier().unwrap();
        match comm.rank() {
            0 => drop(comm.receive(&mut [0u8], 1, 7).unwrap()),
            1 => comm.multicast(&large, [2], 9).and_then(|()| comm.send(&[1u8], 0, 7)).unwrap(),
            _ => {
                wait_until("both wait", || {
                    let job =
                        wait_for_job_summary("rank 1 has waited", &format!("in send with tag 9 {idle}"));
                    let first = &job["ranks"][0];
                    first["call"]["title"] == "receive with tag 7" && first["waiting_for"] == json!([1])
                });
                comm.receive(&mut large, 1, 9).unwrap();
            }
        }
    });
}

#[test]
fn ranks_that_wait_for_each_other_are_shown() {
    ranks(3, |mut comm| match comm.rank() {
        2 => {
            wait_for_job_summary("ranks 0-1 have waited", "in receive with tag 5 for each other");
            comm.fail(Error::new(ErrorKind::Mismatch, "deadlock"));
        }
        rank => assert!(comm.receive(&mut [0u8], 1 - rank, 5).is_err()),
    });
}

#[test]
fn dead_failed_stopped_closed_and_busy_ranks_are_distinguished() {
    isolate(|| {
        let outcomes = shmcoll::spawn(5, |mut comm| {
            let pids = gather_pids(&mut comm);
            let mut gate = comm.duplicate().unwrap();
            gate.barrier().unwrap();
            match comm.rank() {
                0 => raise(Signal::SIGKILL).unwrap(),
                1 => drop(comm.fail(Error::new(ErrorKind::System, "disk\x1b full"))),
                2 => raise(Signal::SIGSTOP).unwrap(),
                3 => {}
                _ => {
                    let _unfinished = comm.start(op::barrier()).unwrap();
                    let start =
                        "rank 0 has died; rank 1 has failed: rank 1 gave up: disk  full; rank 2 is stopped";
                    let job = wait_for_job_summary(start, "rank 3 has closed; and others");
                    assert_eq!(
                        [&job["ranks"][4]["state"], &job["ranks"][4]["call"]["title"]],
                        ["busy", "barrier #4"]
                    );
                    kill(Pid::from_raw(pids[2] as i32), Signal::SIGCONT).unwrap();
                }
            }
        });
        assert_eq!(outcomes.unwrap()[1..], [Ok(()), Ok(()), Ok(()), Ok(())]);
    });
}

#[test]
fn a_job_that_is_joining_shows_who_is_missing() {
    ranks(2, |comm| {
        let (name, rank) = (format!("inspect-{}", parent_id()), comm.rank());
        let mut host = [std::process::id()];
        { comm }.broadcast(&mut host, 0).unwrap();
        if rank == 1 {
            let line = "rank 1 has not arrived; rank 0 is joining\n";
            wait_until(line, || inspect(&[&host[0].to_string()]).1.ends_with(line));
        }
        Communicator::join(&name, rank, 2).unwrap();
    });
}

#[test]
fn the_pid_of_a_launcher_shows_its_job() {
    ranks(2, |mut comm| {
        let pids = gather_pids(&mut comm);
        if comm.rank() == 1 {
            let (status, text) = inspect(&[&parent_id().to_string()]);
            assert!(status == 0 && pids.iter().all(|pid| text.contains(&pid.to_string())), "{text}");
        }
        comm.barrier().unwrap();
    });
}

#[test]
fn ranks_that_poll_a_request_are_shown_as_waiting() {
    ranks(3, |comm| {
        if comm.rank() == 2 {
            wait_for_job_summary(
                "ranks 0-1 have waited",
                "in barrier #1 for rank 2, which is not in a collective",
            );
        }
        let mut request = comm.start(op::barrier()).unwrap();
        while !request.test().unwrap() {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    });
}

#[test]
fn a_waiting_thread_is_shown_while_another_makes_calls() {
    ranks(2, |mut comm| {
        let mut second = comm.duplicate().unwrap();
        if comm.rank() == 0 {
            std::thread::scope(|scope| {
                scope.spawn(|| second.receive(&mut [0u8], 1, 7).unwrap());
                let mut is_finished = [0u8];
                while is_finished == [0] {
                    comm.broadcast(&mut is_finished, 1).unwrap();
                }
            });
        } else {
            wait_until("the receive is shown", || {
                comm.broadcast(&mut [0u8], 1).unwrap();
                inspect(&[&get_own_pid()]).1.contains("receive with tag 7")
            });
            comm.broadcast(&mut [1u8], 1).unwrap();
            second.send(&[1u8], 0, 7).unwrap();
        }
    });
}

#[test]
fn a_pid_without_a_job_is_refused() {
    isolate(|| {
        assert_eq!(
            inspect(&[&get_own_pid()]),
            (1, format!("shmcoll: process {} is in no shmcoll job\n", get_own_pid()))
        );
        assert_eq!(inspect(&["99999999"]), (1, "shmcoll: there is no process 99999999\n".to_owned()));
        assert_eq!(inspect(&["mine"]).0, 2);
    });
}

fn get_finding<'a>(report: &'a str, subject: &str) -> &'a str {
    report.lines().find_map(|line| line.strip_prefix(subject)).unwrap_or_else(|| panic!("{report}")).trim()
}

#[test]
fn the_doctor_finds_what_a_job_finds() {
    isolate(|| {
        let (status, report) = run(Command::new(SHMCOLL).arg("doctor"));
        assert_eq!(status, 0, "{report}");
        for subject in ["Joining by name", "Way: inline", "Way: staged", "Way: shared"] {
            assert_eq!(get_finding(&report, subject), "works");
        }
        let kernel_copy = shmcoll::spawn(2, |comm| comm.has_kernel_copy()).unwrap()[0] == Ok(true);
        assert_eq!(get_finding(&report, "Way: kernel") == "works", kernel_copy);
        let has_one_core = get_finding(&report, "CPUs").ends_with("on 1 cores");
        assert_eq!(get_finding(&report, "Local copy").ends_with("GB/s (default)"), has_one_core, "{report}");
        assert!(get_finding(&report, "Cache size").contains("MiB"), "{report}");
    });
}

#[test]
fn the_doctor_names_limits_and_what_is_broken() {
    isolate(|| {
        let script = "ulimit -v 8388608; exec taskset -c $(awk -F'[-,\t]' '/^Cpus_allowed_list/ {print $2}' \
                      /proc/self/status) \"$0\" doctor";
        let (status, report) =
            run(Command::new("sh").args(["-c", script, SHMCOLL]).env("SHMCOLL_DIR", "/dev/null/none"));
        assert_eq!(status, 1, "{report}");
        assert!(get_finding(&report, "Joining by name").contains("set SHMCOLL_DIR"), "{report}");
        assert!(get_finding(&report, "CPUs").starts_with("1 allowed"), "{report}");
        for subject in ["Same cache", "Same node", "Other node"] {
            assert_eq!(get_finding(&report, subject).matches("(default)").count(), 2, "{report}");
        }
        assert!(report.contains("`ulimit -v` keeps the shared heap under"), "{report}");
    });
}
