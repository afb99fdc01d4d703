//! Helpers that start and synchronize ranks.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use shmcoll::testing::isolate_within;
use shmcoll::{Communicator, Error, ErrorKind, Options};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// Lengths in bytes that are sent inline, as one chunk, as several, and in many passes over the ring.
pub const LENGTHS: [usize; 6] = [0, 1, 61, 3001, 70_001, 2 * MIB + 11];

/// The timeout of one wait. It is shorter than the test's deadline, so that a hang reports its location.
const WAIT_TIMEOUT: Duration = Duration::from_secs(120);
const DEADLINE: Duration = Duration::from_secs(600);

pub fn options() -> Options {
    Options::new().timeout(WAIT_TIMEOUT)
}

/// Runs a test that starts several jobs, or shares something between its ranks.
#[track_caller]
pub fn run_isolated(test: impl FnOnce()) {
    isolate_within(DEADLINE, test);
}

/// Runs `work` on every rank of a job of each of the `sizes`.
#[track_caller]
pub fn run_jobs(sizes: &[usize], work: impl Fn(&mut Communicator)) {
    run_jobs_with(&options(), sizes, &work);
}

#[track_caller]
pub fn run_jobs_with(options: &Options, sizes: &[usize], work: &dyn Fn(&mut Communicator)) {
    run_isolated(|| {
        for &size in sizes {
            let results = options.spawn(size, |mut comm| work(&mut comm)).unwrap();
            let failures: Vec<_> = results.into_iter().filter_map(Result::err).collect();
            assert!(failures.is_empty(), "{} of {size} ranks failed: {}", failures.len(), failures[0]);
        }
    });
}

/// `len` bytes that differ for each `key`, with a prime period.
pub fn generate_message(key: usize, len: usize) -> Vec<u8> {
    let mut period = vec![0; len.min(4093)];
    fastrand::Rng::with_seed(key as u64).fill(&mut period);
    let mut bytes = period.repeat(len.div_ceil(4093));
    bytes.truncate(len);
    bytes
}

#[track_caller]
pub fn assert_message(found: &[u8], key: usize, len: usize) {
    assert!(
        found == generate_message(key, len),
        "{} bytes are not message {key} of {len} bytes",
        found.len()
    );
}

#[track_caller]
pub fn assert_error(error: &Error, kind: ErrorKind, words: &str) {
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?} is not {kind:?}: {words}");
}

/// Polls `done` until it returns true.
#[track_caller]
pub fn poll_until(mut done: impl FnMut() -> bool) {
    let started = Instant::now();
    while !done() {
        assert!(started.elapsed() < WAIT_TIMEOUT, "timed out polling for the condition");
        std::thread::yield_now();
    }
}

/// A semaphore that blocks ranks outside the library. It must be created before they are forked.
pub struct Semaphore(UnixStream, UnixStream);

impl Semaphore {
    pub fn new() -> Self {
        let (writer, waiting) = UnixStream::pair().unwrap();
        waiting.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
        Self(writer, waiting)
    }

    pub fn release(&self, tokens: usize) {
        (&self.0).write_all(&vec![0; tokens]).unwrap();
    }

    #[track_caller]
    pub fn acquire(&self, tokens: usize) {
        (&self.1)
            .read_exact(&mut vec![0; tokens])
            .expect("the other ranks release the semaphore without waiting for this rank");
    }
}

/// [`run_jobs`], with a semaphore that all ranks share.
#[track_caller]
pub fn run_jobs_with_semaphore(sizes: &[usize], work: impl Fn(&mut Communicator, &Semaphore)) {
    run_isolated(|| {
        let semaphore = Semaphore::new();
        run_jobs(sizes, |comm| work(comm, &semaphore));
    });
}
