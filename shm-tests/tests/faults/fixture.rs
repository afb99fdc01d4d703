//! The test fixture: starts, monitors and kills processes.

use std::fmt::Debug;
use std::fs::{self, File};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::PermissionsExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use nix::NixPath;
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};
use nix::sys::signal::{Signal, kill, raise};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid};
use shmcoll::{Communicator, Error, ErrorKind, Options, Result, testing};

/// The job name that all tests use.
pub const JOB: &str = "job";

/// Runs `test` under a deadline, in its own process and rendezvous directory.
pub fn run_in_fixture(test: impl FnOnce()) {
    run_in_fixture_within(testing::DEFAULT_DEADLINE, test);
}

pub fn run_in_fixture_within(deadline: Duration, test: impl FnOnce()) {
    testing::isolate_within(deadline, || {
        let directory = nix::unistd::mkdtemp(&std::env::temp_dir().join("faults-XXXXXX")).unwrap();
        fs::set_permissions(&directory, fs::Permissions::from_mode(0o1777)).unwrap();
        std::env::set_current_dir(&directory).unwrap();
        set_variable("SHMCOLL_DIR", directory.to_str().unwrap());
        let outcome = catch_unwind(AssertUnwindSafe(test));
        fs::remove_dir_all(directory).unwrap();
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    });
}

pub fn set_variable(name: &str, value: &str) {
    // SAFETY: the processes of a fixture have one thread.
    unsafe { std::env::set_var(name, value) };
}

/// The number in an environment variable, or `default`.
pub fn read_env_number(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| {
        text.trim()
            .replace(['_', ','], "")
            .parse()
            .unwrap_or_else(|_| panic!("{name} must be a whole number"))
    })
}

#[must_use = "its assertions count only if it is waited for"]
pub struct Process(pub Pid);

/// Runs `body` in a forked child.
pub fn fork(body: impl FnOnce()) -> Process {
    // SAFETY: the processes of a fixture have one thread.
    match unsafe { nix::unistd::fork() }.unwrap() {
        ForkResult::Parent { child } => Process(child),
        ForkResult::Child => exit(catch_unwind(AssertUnwindSafe(body)).is_err().into()),
    }
}

/// Exits without running destructors.
pub fn exit(status: i32) -> ! {
    // SAFETY: it has no preconditions.
    unsafe { libc::_exit(status) }
}

pub fn die() -> ! {
    raise(Signal::SIGKILL).unwrap();
    unreachable!("SIGKILL terminates the process")
}

impl Process {
    pub fn wait(self) -> WaitStatus {
        waitpid(self.0, None).unwrap()
    }

    #[track_caller]
    pub fn expect_success(self) {
        let pid = self.0;
        assert_eq!(self.wait(), WaitStatus::Exited(pid, 0));
    }

    #[track_caller]
    pub fn expect_signal(self, signal: Signal) {
        let status = self.wait();
        assert!(matches!(status, WaitStatus::Signaled(_, by, _) if by == signal), "{status:?}");
    }

    pub fn kill(self) {
        kill(self.0, Signal::SIGKILL).unwrap();
        self.expect_signal(Signal::SIGKILL);
    }

    /// Waits until it has a segment and sleeps.
    pub fn wait_until_asleep(&self) {
        wait_until("the rank has its segment and sleeps", || {
            find_segment(self.0).is_some() && is_asleep(self.0)
        });
    }
}

pub fn is_asleep(pid: Pid) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).unwrap().contains(") S ")
}

/// One process for each of `ranks`.
pub fn fork_each(ranks: impl IntoIterator<Item = usize>, body: impl Fn(usize)) -> Vec<Process> {
    ranks.into_iter().map(|rank| fork(|| body(rank))).collect()
}

#[track_caller]
pub fn expect_all_succeed(processes: Vec<Process>) {
    for process in processes {
        process.expect_success();
    }
}

/// Starts a whole job.
pub fn start(options: &Options, size: usize, work: impl Fn(Communicator)) -> Vec<Process> {
    fork_each(0..size, |rank| work(options.join(JOB, rank, size).unwrap()))
}

/// Runs a whole job, with no options, in which every rank must succeed.
#[track_caller]
pub fn run_job(size: usize, work: impl Fn(Communicator)) {
    expect_all_succeed(start(&Options::new(), size, work));
}

#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {description}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Zeroed words that stay shared with processes forked later.
pub fn map_shared_words(count: usize) -> &'static [AtomicU64] {
    let (bytes, access) = ((8 * count).try_into().unwrap(), ProtFlags::PROT_READ | ProtFlags::PROT_WRITE);
    // SAFETY: the mapping is new, aligned and never unmapped, and zeros are valid atomics.
    unsafe {
        let start = mmap_anonymous(None, bytes, access, MapFlags::MAP_SHARED).unwrap();
        std::slice::from_raw_parts(start.as_ptr().cast(), count)
    }
}

/// A counter that synchronizes processes without the library.
#[derive(Clone, Copy)]
pub struct Counter(&'static AtomicU64);

impl Counter {
    pub fn new() -> Self {
        Self(&map_shared_words(1)[0])
    }

    pub fn increment(self) {
        self.0.fetch_add(1, SeqCst);
    }

    #[track_caller]
    pub fn wait_for(self, count: usize) {
        wait_until(&format!("the count is {count}"), || self.0.load(SeqCst) >= count as u64);
    }

    /// Increments the counter, and waits until it reaches `count`.
    #[track_caller]
    pub fn arrive_and_wait(self, count: usize) {
        self.increment();
        self.wait_for(count);
    }
}

/// The error in `outcome`, which must be of `kind` and name exactly `ranks`.
#[track_caller]
pub fn expect_error<T: Debug>(outcome: Result<T>, kind: ErrorKind, ranks: &[usize]) -> Error {
    let error = outcome.map(drop).expect_err("the call must fail");
    assert_eq!((error.kind(), error.ranks()), (kind, ranks), "{error}");
    error
}

#[track_caller]
pub fn expect_substrings(error: &Error, words: &[&str]) {
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{words:?} are not all in: {error}");
}

/// The entry in /proc for the segment of `pid`.
pub fn find_segment(pid: Pid) -> Option<PathBuf> {
    let mut symlinks = fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten().map(|entry| entry.path());
    symlinks
        .find(|symlink| symlink.read_link().is_ok_and(|file| file == Path::new("/memfd:shmcoll (deleted)")))
}

/// The rendezvous files in the fixture's directory.
pub fn list_rendezvous_files() -> Vec<PathBuf> {
    let directories = fs::read_dir(".").unwrap().flatten().filter_map(|entry| entry.path().read_dir().ok());
    directories.flatten().flatten().map(|entry| entry.path()).collect()
}

/// The numbers of this process's descriptors and mappings.
pub fn count_descriptors_and_mappings() -> [usize; 2] {
    [
        fs::read_dir("/proc/self/fd").unwrap().count(),
        fs::read_to_string("/proc/self/maps").unwrap().lines().count(),
    ]
}

/// Compares with earlier [`count_descriptors_and_mappings`]. The allocator may split or add a few of its own.
#[track_caller]
pub fn expect_no_leaks(before: [usize; 2]) {
    let now = count_descriptors_and_mappings();
    assert!(now[0] == before[0] && now[1] <= before[1] + 3, "{before:?} became {now:?}");
}

/// Detects whether segments still exist without keeping them alive: an inotify watch ends with its file.
pub struct SegmentWatcher(File);

impl SegmentWatcher {
    pub fn new() -> Self {
        // SAFETY: the descriptor is new, and checked before use.
        Self(unsafe { File::from_raw_fd(nix::Error::result(libc::inotify_init1(0)).unwrap()) })
    }

    pub fn watch(&self, pid: Pid) {
        // SAFETY: the path is a C string.
        let add = |path: &std::ffi::CStr| unsafe {
            libc::inotify_add_watch(self.0.as_raw_fd(), path.as_ptr(), libc::IN_DELETE_SELF)
        };
        nix::Error::result(find_segment(pid).unwrap().with_nix_path(add).unwrap()).unwrap();
        assert!(self.any_exists());
    }

    pub fn any_exists(&self) -> bool {
        fs::read_to_string(format!("/proc/self/fdinfo/{}", self.0.as_raw_fd()))
            .unwrap()
            .contains("inotify wd")
    }
}
