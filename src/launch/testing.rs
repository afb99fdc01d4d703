//! Multi-process tests under plain `cargo test`.
//!
//! A test harness has threads, so [`spawn`](crate::spawn) cannot fork in it. These functions re-execute the
//! test binary for the current test only, and run their closure in a single-threaded fork of it.
//!
//! ```
//! // In a `#[test]` function:
//! shmcoll::testing::ranks(4, |mut comm| {
//!     let mut value = [comm.rank()];
//!     comm.broadcast(&mut value, 3).unwrap();
//!     assert_eq!(value, [3]);
//! });
//! ```
//!
//! A test may call them many times. Each outermost call re-executes the test and skips the preceding calls,
//! so the surrounding code must be deterministic and cannot observe their effects. To avoid both restrictions
//! and the cost of the restarts, put the whole test inside one [`isolate`].

use std::cell::Cell;
use std::io::{self, Read, Seek};
use std::panic::Location;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::OnceLock;
use std::time::Duration;

use nix::fcntl::{FcntlArg, OFlag, fcntl};

use crate::sys::{children, memfd};
use crate::{Communicator, Error};

/// The timeout for the closure of [`isolate`] and [`ranks`].
pub const DEFAULT_DEADLINE: Duration = Duration::from_secs(120);

/// Holds the parent's pid, and the index and source location of the call that a restarted test must run.
const SELECTED_CALL_VARIABLE: &str = "SHMCOLL_ISOLATED_CALL";

// Exit statuses that a harness never returns, so that a test that did not run cannot pass.
const PASSED: u8 = 86;
const FAILED: u8 = 87;
const TIMED_OUT: u8 = 88;

/// Extra time beyond the deadline for a restarted test to reach the call and to clean up.
const RESTART_GRACE_PERIOD: Duration = Duration::from_secs(60);

/// Set in the process that runs a closure, and inherited by those that it forks.
static ISOLATED: OnceLock<()> = OnceLock::new();

thread_local! {
    /// Counts the current test's calls: the harness runs each test on its own thread.
    static CALL_COUNT: Cell<u64> = const { Cell::new(0) };
}

/// Runs `work` on `size` forked ranks, inside [`isolate`].
///
/// # Panics
/// If any rank panics or dies, and for the reasons that [`isolate`] does.
#[track_caller]
pub fn ranks(size: usize, work: impl FnOnce(Communicator)) {
    isolate(|| {
        let results = crate::spawn(size, work).unwrap_or_else(|error| panic!("{error}"));
        let failures: Vec<_> =
            results.iter().filter_map(|result| Some(result.as_ref().err()?.to_string())).collect();
        assert!(failures.is_empty(), "{} of {size} ranks failed:\n{}", failures.len(), failures.join("\n"));
    });
}

/// Runs `test` in its own single-threaded process, then kills any remaining descendants. Inside another
/// `isolate`, it only calls `test`.
///
/// # Panics
/// If `test` panics, dies, is never reached, or exceeds [`DEFAULT_DEADLINE`]. The message includes its
/// output.
#[track_caller]
pub fn isolate(test: impl FnOnce()) {
    isolate_within(DEFAULT_DEADLINE, test);
}

/// Like [`isolate`], with a custom `deadline`. In nested calls, the outermost deadline applies.
#[track_caller]
pub fn isolate_within(deadline: Duration, test: impl FnOnce()) {
    if ISOLATED.get().is_some() {
        return test();
    }
    let call = format!("#{} at {}", CALL_COUNT.replace(CALL_COUNT.get() + 1), Location::caller());
    let outcome = match read_selected_call() {
        Some(selected) if selected == call => children::exit(supervise_test(deadline, test)),
        Some(_) => return,
        // A doctest, or a test without a harness.
        None if children::count_threads() == Some(1) => children::fork(|| supervise_test(deadline, test))
            .and_then(|pid| children::reap(pid).map_err(|cause| Error::system("wait for the test", cause)))
            .map(|status| (status, String::new())),
        None => restart_test(&call, deadline.saturating_add(RESTART_GRACE_PERIOD))
            .map_err(|cause| Error::system("run the test binary again", cause)),
    };
    let (status, output) = match outcome {
        Ok(outcome) => outcome,
        Err(error) => panic!("{error}"),
    };
    let failure = match status.code().map(|code| code as u8) {
        Some(PASSED) => return print!("{output}"),
        Some(FAILED) => "failed".to_owned(),
        Some(TIMED_OUT) => format!("passed its deadline of {deadline:?}"),
        _ => {
            let description = children::describe_exit_status(status);
            format!("did not run: the restarted test {description} without finishing call {call}")
        }
    };
    panic!("the isolated test {failure}\n{output}");
}

/// The call that the parent selected. Other descendants inherit the variable, so the pid must match.
fn read_selected_call() -> Option<String> {
    let parent = format!("{} ", std::os::unix::process::parent_id());
    std::env::var(SELECTED_CALL_VARIABLE).ok()?.strip_prefix(&parent).map(str::to_owned)
}

/// Re-executes only the current test, and returns its exit status and output.
fn restart_test(call: &str, timeout: Duration) -> io::Result<(ExitStatus, String)> {
    let mut log = memfd::create_empty("test-output")?;
    fcntl(&log, FcntlArg::F_SETFL(OFlag::O_APPEND))?;
    let mut command = Command::new(std::env::current_exe()?);
    command
        .args(["--exact", "--include-ignored", "--nocapture", "--quiet", "--test-threads=1"])
        .arg(std::thread::current().name().unwrap_or("(unnamed thread)"))
        .env(SELECTED_CALL_VARIABLE, format!("{} {call}", std::process::id()))
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log.try_clone()?);
    let mut child = children::set_parent_death_signal(&mut command).spawn()?;
    if !children::wait_until(timeout, || !matches!(child.try_wait(), Ok(None))) {
        child.kill()?;
    }
    let status = child.wait()?;
    let mut output = Vec::new();
    log.rewind()?;
    log.read_to_end(&mut output)?;
    let output = String::from_utf8_lossy(&output);
    Ok((status, output.trim_start_matches("\nrunning 1 test\n").to_owned()))
}

/// Runs `test` in a child, kills its descendants, and returns `PASSED`, `FAILED` or `TIMED_OUT`.
fn supervise_test(deadline: Duration, test: impl FnOnce()) -> u8 {
    let run = || {
        ISOLATED.get_or_init(|| ());
        test();
        PASSED
    };
    let forked = children::become_subreaper().and_then(|()| children::fork_beside_harness(run));
    let Ok(child) = forked.inspect_err(|error| eprintln!("{error}")) else { return FAILED };
    let mut exit = None;
    children::wait_until(deadline, || {
        exit = children::reap_exited(children::ANY_CHILD).find(|&(pid, _)| pid == child);
        exit.is_some()
    });
    children::kill_descendants();
    let Some((_, status)) = exit else { return TIMED_OUT };
    if status.code() == Some(PASSED.into()) {
        return PASSED;
    }
    eprintln!("the test's process {}", children::describe_exit_status(status));
    FAILED
}
