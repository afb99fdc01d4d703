//! `shmcoll run`. `isolate` gives each test a deadline and kills its leftover processes.

mod common;

use std::fs::File;
use std::io::{BufRead, PipeReader, PipeWriter, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use nix::fcntl::{FcntlArg, fcntl};
use nix::pty::{OpenptyResult, Winsize, openpty};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use shmcoll::testing::{isolate, isolate_within};

const TIMEOUT: Duration = Duration::from_secs(30);

fn start_job(arguments: &[&str]) -> Child {
    let mut command = Command::new(env!("CARGO_BIN_EXE_shmcoll"));
    command.arg("run").args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command.spawn().unwrap()
}

fn start_script(ranks: usize, script: &str) -> Child {
    start_job(&["-n", &ranks.to_string(), "--", "sh", "-c", script])
}

/// The exit status, the sorted lines of stdout, and stderr.
fn finish_job(job: Child) -> (Option<i32>, Vec<String>, String) {
    let output = job.wait_with_output().unwrap();
    let mut lines: Vec<_> = output.stdout.lines().map(Result::unwrap).collect();
    lines.sort();
    (output.status.code(), lines, String::from_utf8(output.stderr).unwrap())
}

#[test]
fn ranks_get_rank_and_size_and_only_rank_0_reads_stdin() {
    isolate(|| {
        let mut job = start_script(3, "echo $SHMCOLL_RANK/$SHMCOLL_SIZE:$(cat)");
        job.stdin.take().unwrap().write_all(b"hello").unwrap();
        let (status, lines, errors) = finish_job(job);
        assert_eq!((status, errors.as_str()), (Some(0), ""));
        assert_eq!(lines, ["0/3:hello", "1/3:", "2/3:"]);
    });
}

#[test]
fn each_job_has_one_name_of_its_own() {
    isolate(|| {
        let [first, second] = [(); 2].map(|()| finish_job(start_script(2, "echo $SHMCOLL_JOB")).1);
        assert_eq!(first[0], first[1]);
        assert_ne!(first[0], second[0]);
    });
}

#[test]
fn arguments_reach_the_program_as_typed() {
    isolate(|| {
        assert_eq!(
            finish_job(start_job(&["-n1", "echo", "$HOME; *", "-n", "--help"])).1,
            ["$HOME; * -n --help"]
        )
    });
}

#[test]
fn ranks_are_pinned_apart_only_when_each_can_have_a_cpu() {
    isolate(|| {
        let allowed = nix::sched::sched_getaffinity(Pid::from_raw(0)).unwrap();
        let cpus = (0..nix::sched::CpuSet::count()).filter(|&cpu| allowed.is_set(cpu).unwrap()).count();
        let distinct_masks = |ranks: usize, flags: &[&str]| {
            let program = ["-n", &ranks.to_string(), "grep", "Cpus_allowed:", "/proc/self/status"];
            let mut masks = finish_job(start_job(&[flags, &program].concat())).1;
            masks.dedup();
            masks.len()
        };
        assert_eq!(distinct_masks(cpus, &[]), cpus);
        assert_eq!(distinct_masks(cpus, &["--no-pin"]), 1);
        assert_eq!(distinct_masks(cpus + 1, &[]), 1);
    });
}

#[test]
fn the_first_failure_is_reported_and_ends_even_ranks_that_ignore_sigterm() {
    isolate(|| {
        let ranks =
            "trap '' TERM; case $SHMCOLL_RANK in 2) exit 7;; 0) trap 'exit 9' TERM;; esac; sleep 600 & wait";
        let (status, _, errors) = finish_job(start_script(3, ranks));
        assert_eq!(status, Some(7));
        assert!(
            errors.starts_with("shmcoll: rank 2 (pid ") && errors.ends_with("with status 7\n"),
            "{errors}"
        );
    });
}

#[test]
fn a_killed_rank_gives_the_status_that_a_shell_would() {
    isolate(|| {
        let (status, _, errors) = finish_job(start_script(1, "kill -KILL $$"));
        assert_eq!(status, Some(128 + 9));
        assert!(errors.contains("was killed by SIGKILL"), "{errors}");
    });
}

#[test]
fn signals_reach_every_rank() {
    isolate(|| {
        for signal in [Signal::SIGTERM, Signal::SIGUSR1] {
            let mut job = start_script(
                2,
                "trap 'echo got it; exit' TERM USR1; echo ready; while :; do sleep 0.05; done",
            );
            read_lines(&mut job, 2);
            kill(Pid::from_raw(job.id() as i32), signal).unwrap();
            assert_eq!(finish_job(job).1, ["got it", "got it"]);
        }
    });
}

#[test]
fn no_rank_outlives_a_killed_launcher_even_behind_a_wrapper() {
    isolate(|| {
        let mut job = start_script(2, "sleep 600 & echo $!; echo $$; wait");
        let pids = read_lines(&mut job, 4);
        job.kill().unwrap();
        job.wait().unwrap();
        assert_eq!(pids.len(), 4);
        pids.iter().for_each(|pid| common::wait_for_exit(pid));
    });
}

#[test]
fn bad_input_names_its_cause() {
    isolate(|| {
        for (arguments, expected, cause) in [
            (&["-n", "2", "no-such-program"][..], 127, "cannot start \"no-such-program\""),
            (&["-n", "2", "/"], 126, "Permission denied"),
            (&["-n", "0", "true"], 2, "1 to 1024 ranks"),
            (&["-n", "1025", "true"], 2, "1 to 1024 ranks"),
            (&["-n", "2"], 2, "<PROGRAM>"),
        ] {
            let (status, _, errors) = finish_job(start_job(arguments));
            assert!(status == Some(expected) && errors.contains(cause), "{arguments:?}: {status:?} {errors}");
        }
    });
}

#[test]
fn a_rank_that_exits_without_joining_fails_those_that_wait_for_it() {
    if std::env::var_os("SHMCOLL_RANK").is_some() {
        return println!("\njoined: {}", shmcoll::Communicator::from_env().unwrap_err());
    }
    let (program, test) =
        (std::env::current_exe().unwrap(), std::thread::current().name().unwrap().to_owned());
    isolate(|| {
        for absent in ["0", "1"] {
            let script = r#"[ $SHMCOLL_RANK = $0 ] || exec "$1" --exact "$2" --nocapture"#;
            let (_, lines, _) =
                finish_job(start_job(&["-n2", "sh", "-c", script, absent, program.to_str().unwrap(), &test]));
            assert!(
                lines.contains(&format!("joined: rank {absent} died while the job was joining")),
                "{lines:?}"
            );
        }
    });
}

#[test]
fn mpirun_spellings_set_the_rank_count() {
    isolate(|| {
        for options in [&["-np", "2"][..], &["--np", "2"], &["-np=2"], &["--no-pin", "-np", "2", "--"]] {
            let lines = finish_job(start_job(&[options, &["echo", "-np", "3"]].concat())).1;
            assert_eq!(lines, ["-np 3", "-np 3"], "{options:?}");
        }
    });
}

/// A command for `sh -c script` under `shmcoll run options`, in a process group of its own.
fn build_command(options: &[&str], script: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_shmcoll"));
    command.arg("run").args(options).args(["--", "sh", "-c", script]).process_group(0);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Starts `shmcoll run arguments` through `sh -c prefix`, where `"$@"` is that command.
fn start_in_shell(prefix: &str, arguments: &[&str]) -> Child {
    let mut command = Command::new("sh");
    command.args(["-c", prefix, "sh", env!("CARGO_BIN_EXE_shmcoll"), "run"]).args(arguments);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// Reads up to and including `suffix`, and no further.
fn read_through(mut stream: impl Read, suffix: &str) -> String {
    let mut bytes = Vec::new();
    while !bytes.ends_with(suffix.as_bytes()) {
        let mut byte = [0];
        let result = stream.read_exact(&mut byte);
        assert!(result.is_ok(), "expected {suffix:?} after {:?}", String::from_utf8_lossy(&bytes));
        bytes.push(byte[0]);
    }
    String::from_utf8(bytes).unwrap()
}

fn read_lines(job: &mut Child, count: usize) -> Vec<String> {
    (0..count).map(|_| read_through(job.stdout.as_mut().unwrap(), "\n").trim_end().to_owned()).collect()
}

fn get_pid(job: &Child) -> Pid {
    Pid::from_raw(job.id() as i32)
}

fn wait_until_stopped(pids: &[String], expected: bool) {
    let is_stopped = |pid| std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap().contains(") T ");
    let description = format!("{pids:?} have is_stopped = {expected}");
    common::wait_until(&description, || pids.iter().all(|pid| is_stopped(pid) == expected));
}

/// A full pipe, and the number of bytes in it.
fn create_full_pipe() -> (PipeReader, PipeWriter, usize) {
    let (reader, mut writer) = std::io::pipe().unwrap();
    let capacity = fcntl(&writer, FcntlArg::F_GETPIPE_SZ).unwrap() as usize;
    writer.write_all(&vec![b'\n'; capacity]).unwrap();
    (reader, writer, capacity)
}

/// A rank behind a wrapper script, which runs `handler` on `signal` and then exits.
fn format_wrapped_rank(launcher: &str, signal: &str, handler: &str) -> String {
    format!(
        r#"{launcher} sh -c 'trap "{handler}; exit" {signal}; echo ready; while :; do sleep 0.05; done'; exit"#
    )
}

#[test]
fn a_failure_ends_the_job_although_stderr_is_full() {
    isolate_within(TIMEOUT, || {
        let (_reader, writer, _) = create_full_pipe();
        let script = "echo $$; [ $SHMCOLL_RANK = 1 ] && exec sleep 600; read line; exit 7";
        let mut job = build_command(&["-n2"], script).stderr(writer).spawn().unwrap();
        let pids = read_lines(&mut job, 2);
        assert_eq!(job.wait().unwrap().code(), Some(7));
        pids.iter().for_each(|pid| common::wait_for_exit(pid));
    });
}

#[test]
fn output_waits_for_a_slow_reader_after_the_ranks_have_ended() {
    isolate_within(TIMEOUT, || {
        let (reader, writer, capacity) = create_full_pipe();
        let script = "echo $$; [ $SHMCOLL_RANK = 1 ] && exec sleep 600; read line; echo cause >&2; exit 7";
        let mut job = build_command(&["-n2"], script).stderr(writer).spawn().unwrap();
        let pids = read_lines(&mut job, 2);
        job.stdin = None;
        pids.iter().for_each(|pid| common::wait_for_exit(pid));
        sleep(Duration::from_secs(3));
        let errors = std::io::read_to_string(reader).unwrap();
        assert!(errors[capacity..].starts_with("cause\nshmcoll: rank 0 "), "{}", &errors[capacity..]);
        assert_eq!(job.wait().unwrap().code(), Some(7));
    });
}

#[test]
fn a_signal_ends_a_job_whose_reader_has_stalled() {
    isolate_within(TIMEOUT, || {
        for signal in [Signal::SIGTERM, Signal::SIGKILL] {
            let (_reader, writer, _) = create_full_pipe();
            let script = "echo $$; echo $PPID; exec yes >&2";
            let mut job = build_command(&["-n2"], script).stderr(writer).spawn().unwrap();
            let pids = read_lines(&mut job, 4);
            kill(get_pid(&job), signal).unwrap();
            assert!(!job.wait().unwrap().success());
            pids.iter().for_each(|pid| common::wait_for_exit(pid));
        }
    });
}

#[test]
fn handlers_behind_a_wrapper_run_to_their_end() {
    isolate_within(TIMEOUT, || {
        for (signal, launcher, is_group_signal) in [
            (Signal::SIGTERM, "", false),
            (Signal::SIGTERM, "", true),
            (Signal::SIGTERM, "setsid", true),
            (Signal::SIGUSR1, "", false),
        ] {
            let script = format_wrapped_rank(launcher, &signal.as_str()[3..], "sleep 0.6 && echo saved");
            let mut job = build_command(&["-n2"], &script).spawn().unwrap();
            read_lines(&mut job, 2);
            if is_group_signal { killpg(get_pid(&job), signal) } else { kill(get_pid(&job), signal) }
                .unwrap();
            let (status, lines, _) = finish_job(job);
            assert_eq!(lines, ["saved", "saved"], "{signal} {launcher:?} {is_group_signal}");
            assert_eq!(status, Some(128 + signal as i32));
        }
    });
}

#[test]
fn a_failure_runs_sigterm_handlers_behind_a_wrapper() {
    isolate_within(TIMEOUT, || {
        let wrapped_rank = format_wrapped_rank("", "TERM", "sleep 0.3; echo saved");
        let mut job =
            start_script(2, &format!("[ $SHMCOLL_RANK = 0 ] && {{ read line; exit 7; }}; {wrapped_rank}"));
        read_lines(&mut job, 1);
        let (status, lines, _) = finish_job(job);
        assert_eq!((status, lines), (Some(7), vec!["saved".to_owned()]));
    });
}

/// Prints its parent's pid, and then a line for each signal.
const SIGNAL_PRINTER: &str = "trap '' USR1 USR2; sleep 600 & \
    trap 'echo USR1' USR1; trap 'echo USR2' USR2; echo $PPID; while :; do wait; done";

#[test]
fn each_signal_arrives_once() {
    isolate_within(TIMEOUT, || {
        let mut job = build_command(&["-n2"], SIGNAL_PRINTER).spawn().unwrap();
        let supervisor_pid = Pid::from_raw(read_lines(&mut job, 2)[0].parse().unwrap());
        let pid = get_pid(&job);
        for case in ["group", "group with the launcher stopped", "launcher", "supervisor"] {
            if case == "group with the launcher stopped" {
                // This delays a duplicate, which could otherwise merge with the original.
                kill(pid, Signal::SIGSTOP).unwrap();
                wait_until_stopped(&[pid.to_string()], true);
            }
            match case {
                "launcher" => kill(pid, Signal::SIGUSR1),
                "supervisor" => kill(supervisor_pid, Signal::SIGUSR1),
                _ => killpg(pid, Signal::SIGUSR1),
            }
            .unwrap();
            assert_eq!(read_lines(&mut job, 2), ["USR1", "USR1"], "{case}");
            kill(pid, Signal::SIGCONT).unwrap();
            kill(pid, Signal::SIGUSR2).unwrap();
            assert_eq!(read_lines(&mut job, 2), ["USR2", "USR2"], "{case}");
        }
        job.kill().unwrap();
        job.wait().unwrap();
    });
}

#[test]
fn a_search_by_name_does_not_match_the_supervisor() {
    isolate_within(TIMEOUT, || {
        let lines = finish_job(start_script(1, "cat /proc/$PPID/comm; tr -d '\\0' < /proc/$PPID/cmdline")).1;
        assert_eq!(lines, ["rank-keeper", "rank-keeper"]);
    });
}

#[test]
fn sigtstp_stops_the_job_and_sigcont_continues_it() {
    isolate_within(TIMEOUT, || {
        // `setsid` makes the process group an orphan.
        for prefix in [None, Some(r#"exec setsid "$@""#)] {
            let script = "sleep 600 & echo $!; echo $$; wait";
            let mut job = match prefix {
                None => build_command(&["-n2"], script).spawn().unwrap(),
                Some(prefix) => start_in_shell(prefix, &["-n2", "sh", "-c", script]),
            };
            let mut pids = read_lines(&mut job, 4);
            pids.push(job.id().to_string());
            let senders: [fn(Pid, Signal) -> nix::Result<()>; 2] = [kill, killpg];
            for (stop, resume) in [(0, 0), (1, 1), (0, 1), (1, 0)] {
                senders[stop](get_pid(&job), Signal::SIGTSTP).unwrap();
                wait_until_stopped(&pids, true);
                senders[resume](get_pid(&job), Signal::SIGCONT).unwrap();
                wait_until_stopped(&pids, false);
            }
            killpg(get_pid(&job), Signal::SIGSTOP).unwrap();
            wait_until_stopped(&pids, true);
            job.kill().unwrap();
            job.wait().unwrap();
            pids.iter().for_each(|pid| common::wait_for_exit(pid));
        }
    });
}

/// Starts a job with a pseudoterminal as its controlling terminal and standard streams.
fn start_on_terminal(script: &str) -> (Child, File) {
    let size = Winsize { ws_row: 31, ws_col: 97, ws_xpixel: 0, ws_ypixel: 0 };
    let OpenptyResult { master, slave } = openpty(&size, None).unwrap();
    let mut command = Command::new("setsid");
    // A test runner in the background passes on an ignored SIGINT.
    command.args(["--ctty", "env", "--default-signal", env!("CARGO_BIN_EXE_shmcoll")]);
    command.args(["run", "-n2", "sh", "-c", script]);
    command.stdin(slave.try_clone().unwrap()).stdout(slave.try_clone().unwrap()).stderr(slave);
    (command.spawn().unwrap(), master.into())
}

#[test]
fn ctrl_c_lets_a_slow_rank_finish_and_names_it() {
    isolate_within(TIMEOUT, || {
        let script = "[ $SHMCOLL_RANK = 0 ] && trap 'read line; echo saved $line; exit' INT; \
            echo ready; while :; do sleep 0.05; done";
        let (mut job, mut terminal) = start_on_terminal(script);
        read_through(&terminal, "ready\r\nready\r\n");
        terminal.write_all(b"\x03").unwrap();
        read_through(&terminal, "shmcoll: waiting for rank 0 (pid ");
        sleep(Duration::from_millis(500));
        terminal.write_all(b"state\n").unwrap();
        read_through(&terminal, "saved state\r\n");
        assert_eq!(job.wait().unwrap().code(), Some(130));
    });
}

#[test]
fn a_second_interrupt_kills_the_job() {
    isolate_within(TIMEOUT, || {
        let script = "trap 'echo caught' INT; echo ready; while :; do sleep 0.05; done";
        for is_from_terminal in [true, false] {
            let (mut job, terminal) = start_on_terminal(script);
            let pid = get_pid(&job);
            let send_interrupt = || match is_from_terminal {
                true => (&terminal).write_all(b"\x03").unwrap(),
                false => kill(pid, Signal::SIGINT).unwrap(),
            };
            read_through(&terminal, "ready\r\nready\r\n");
            send_interrupt();
            read_through(&terminal, "caught\r\ncaught\r\n");
            sleep(Duration::from_millis(300));
            assert_eq!(job.try_wait().unwrap(), None);
            send_interrupt();
            assert_eq!(job.wait().unwrap().code(), Some(130));
        }
    });
}

#[test]
fn ranks_on_a_terminal_have_a_terminal_and_show_prompts() {
    isolate_within(TIMEOUT, || {
        let script = "[ $SHMCOLL_RANK = 0 ] || exit 0; [ -t 1 ] && [ -t 2 ] && stty size <&1; \
            printf 'name? '; read name; printf 'hello %s' $name";
        let (mut job, mut terminal) = start_on_terminal(script);
        assert_eq!(read_through(&terminal, "name? "), "31 97\r\nname? ");
        terminal.write_all(b"x\n").unwrap();
        assert_eq!(read_through(&terminal, "hello x"), "x\r\nhello x");
        assert!(job.wait().unwrap().success());
    });
}

#[test]
fn a_prompt_of_rank_0_reaches_a_pipe() {
    isolate_within(TIMEOUT, || {
        let mut job =
            start_script(2, "[ $SHMCOLL_RANK = 0 ] || exit 0; printf 'name? '; read name; echo $name");
        read_through(job.stdout.as_mut().unwrap(), "name? ");
        job.stdin.take().unwrap().write_all(b"x\n").unwrap();
        assert_eq!(finish_job(job).1, ["x"]);
    });
}

#[test]
fn lines_stay_whole_in_a_pipe_and_in_a_file() {
    isolate_within(TIMEOUT, || {
        let script = "r=$SHMCOLL_RANK; printf a$r; sleep 0.$((5 - 2 * r)); printf b$r >&2; echo c$r; \
            yes line-of-$r | head -n 20000";
        for prefix in [r#""$@" 2>&1"#, r#"f=$(mktemp); "$@" >$f 2>&1; cat $f; rm $f"#] {
            let (status, mut lines, _) = finish_job(start_in_shell(prefix, &["-n2", "sh", "-c", script]));
            assert_eq!((status, lines.len()), (Some(0), 40_002));
            lines.dedup();
            assert_eq!(lines, ["a0b0c0", "a1b1c1", "line-of-0", "line-of-1"]);
        }
    });
}

#[test]
fn labels_start_every_line() {
    isolate_within(TIMEOUT, || {
        let script = r"printf 'a\r\nb\rc\n\nend'; echo error >&2";
        let (_, lines, errors) = finish_job(build_command(&["-n2", "--label"], script).spawn().unwrap());
        let expected =
            |rank| ["", "a", &format!("b\r[{rank}] c"), "end"].map(|text| format!("[{rank}] {text}"));
        assert_eq!(lines, [expected(0), expected(1)].concat());
        assert!(errors.contains("[0] error\n") && errors.contains("[1] error\n"), "{errors}");
    });
}

#[test]
fn labels_start_each_update_of_a_progress_bar() {
    isolate_within(TIMEOUT, || {
        let script = r"printf '1\r'; read line; printf '2\r'; read line; echo";
        let mut job = build_command(&["-n1", "--label"], script).spawn().unwrap();
        for expected in ["[0] 1\r", "[0] 2\r"] {
            assert_eq!(read_through(job.stdout.as_mut().unwrap(), "\r"), expected);
            job.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
        }
        assert_eq!(finish_job(job).1, [""]);
    });
}

#[test]
fn binary_output_is_unchanged() {
    isolate_within(TIMEOUT, || {
        let script = r#"[ $SHMCOLL_RANK = 0 ] || { cat "$0"; head -c 3000000 /dev/zero; }"#;
        let mut expected = std::fs::read("/bin/sh").unwrap();
        expected.resize(expected.len() + 3_000_000, 0);
        let output = build_command(&["-n2"], script).arg("/bin/sh").output().unwrap();
        assert!(output.status.success() && output.stdout == expected);
    });
}

#[test]
fn direct_output_passes_on_the_descriptors() {
    isolate_within(TIMEOUT, || {
        let job = build_command(&["-n2", "--direct-output"], "readlink /proc/self/fd/1").spawn().unwrap();
        let lines = finish_job(job).1;
        assert_eq!(lines[0], lines[1]);
    });
}

#[test]
fn a_failed_write_ends_the_job() {
    isolate_within(TIMEOUT, || {
        let mut job = start_script(2, "exec yes");
        job.stdout = None;
        assert_eq!(job.wait().unwrap().code(), Some(128 + Signal::SIGPIPE as i32));

        let (status, _, errors) = finish_job(start_in_shell(r#""$@" >/dev/full"#, &["-n2", "echo"]));
        assert!(status != Some(0) && errors.contains("No space left on device"), "{status:?} {errors}");
    });
}

#[test]
fn the_largest_job_runs_under_any_descriptor_limit() {
    isolate(|| {
        let arguments = ["-n1024", "sh", "-c", "ulimit -n"];
        for (limit_option, expected) in [("-Sn", "1024"), ("-n", "64")] {
            let prefix = format!(r#"ulimit {limit_option} {expected}; exec "$@""#);
            let (status, lines, errors) = finish_job(start_in_shell(&prefix, &arguments));
            assert_eq!((status, lines), (Some(0), vec![expected.to_owned(); 1024]), "{errors}");
            assert!(limit_option == "-Sn" || errors.contains("lines of different ranks may mix"), "{errors}");
        }
    });
}

#[test]
fn the_supervisor_is_not_pinned() {
    isolate_within(TIMEOUT, || {
        let script =
            "echo ready; read line; [ $SHMCOLL_RANK = 1 ] || grep -h Cpus_allowed: /proc/$PPID/task/*/status";
        let mut job = build_command(&["-n2"], script).spawn().unwrap();
        read_lines(&mut job, 2);
        let own_status = std::fs::read_to_string("/proc/self/status").unwrap();
        let masks = finish_job(job).1;
        assert!(!masks.is_empty() && masks.iter().all(|mask| own_status.contains(mask)), "{masks:?}");
    });
}

#[test]
fn closed_standard_streams_become_dev_null() {
    isolate_within(TIMEOUT, || {
        // Rust's runtime reopens closed streams and Python's does not, so this calls the command in process.
        let saved_stderr = nix::unistd::dup(std::io::stderr()).unwrap();
        (0..3).for_each(|descriptor| nix::unistd::close(descriptor).unwrap());
        let script = "for n in 0 1 2; do [ /proc/$PPID/fd/$n -ef /dev/null ] || exit 9; done; echo output";
        let status = shmcoll::cli::main(["shmcoll", "run", "-n2", "sh", "-c", script]);
        nix::unistd::dup2_stderr(saved_stderr).unwrap();
        assert_eq!(status, 0);
    });
}
