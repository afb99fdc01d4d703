//! Steps that the targets `faults` and `privileged` share.

use std::io::{Read, Write};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use shmcoll::ErrorKind::OutOfResources;
use shmcoll::{Communicator, Result};

use crate::fixture::*;
use crate::workload::check_collectives;

/// Starts `ranks` of a job of `size`, and waits until they sleep.
pub fn start_joining(
    ranks: &[usize],
    size: usize,
    then: impl Fn(shmcoll::Result<Communicator>),
) -> Vec<Process> {
    let processes = fork_each(ranks.iter().copied(), |rank| then(Communicator::join(JOB, rank, size)));
    processes.iter().for_each(Process::wait_until_asleep);
    processes
}

/// Runs `visit` while ranks 0 and 1 wait for rank 2, and then joins as rank 2.
pub fn run_during_join<T>(visit: impl FnOnce(&Path, &Process) -> T) {
    let ranks = start_joining(&[0, 1], 3, |comm| check_collectives(&comm.unwrap()));
    let is_socket = |file: &PathBuf| file.metadata().unwrap().file_type().is_socket();
    let _guard = visit(&list_rendezvous_files().into_iter().find(is_socket).unwrap(), &ranks[0]);
    check_collectives(&Communicator::join(JOB, 2, 3).unwrap());
    expect_all_succeed(ranks);
}

/// The host's response to `handshake`. Retries, since the host disconnects a client that is slow to send.
pub fn request_response(socket: &Path, handshake: &[u8]) -> String {
    let mut response = Vec::new();
    wait_until("the host responds", || {
        let mut stream = UnixStream::connect(socket).unwrap();
        _ = stream.write_all(handshake).and_then(|()| stream.read_to_end(&mut response));
        !response.is_empty()
    });
    String::from_utf8_lossy(&response).into_owned()
}

/// The handshake of rank 2 of 3, with a layout version that no release has used.
pub fn build_unsupported_handshake() -> Vec<u8> {
    [u64::from_le_bytes(*b"shmcoll\0"), 0, 2, 3].map(u64::to_ne_bytes).concat()
}

#[track_caller]
pub fn expect_out_of_resources<T>(outcome: Result<T>, cause: &str) {
    let error = outcome.map(drop).unwrap_err();
    assert_eq!(error.kind(), OutOfResources, "{error}");
    expect_substrings(&error, &[cause]);
}

/// Checks that every rank fails to join. They start together, since rank 0 reports to late ranks only briefly.
pub fn expect_join_failure(size: usize, restrict: impl Fn(usize), cause: &str) {
    let ready = Counter::new();
    expect_all_succeed(fork_each(0..size, |rank| {
        restrict(rank);
        ready.arrive_and_wait(size);
        expect_out_of_resources(Communicator::join(JOB, rank, size), cause);
    }));
}

/// Runs collectives, and then checks that the exit of rank 0 is detected.
pub fn check_death_detection(mut comm: Communicator) {
    check_collectives(&comm);
    comm.barrier().unwrap();
    if comm.rank() == 0 {
        exit(0);
    }
    expect_error(comm.barrier(), shmcoll::ErrorKind::PeerDied, &[0]);
}
