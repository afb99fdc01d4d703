//! Processes that do not belong to a job are rejected, and the job continues.

use std::os::unix::net::UnixStream;

use shmcoll::Communicator;
use shmcoll::ErrorKind::Join;

use crate::common_steps::{build_unsupported_handshake, request_response, run_during_join};
use crate::fixture::*;

#[test]
fn invalid_and_idle_connections_do_not_block_joining() {
    run_in_fixture(|| {
        run_during_join(|socket, _| {
            assert!(
                request_response(socket, b"GET / HTTP/1.1\r\n\r\n")
                    .contains("for the ranks of a shmcoll job")
            );
            drop(UnixStream::connect(socket).unwrap());
            // More than the host keeps open at once.
            (0..100).map(|_| UnixStream::connect(socket).unwrap()).collect::<Vec<_>>()
        });
    });
}

#[test]
fn a_duplicate_rank_another_size_and_another_layout_are_refused() {
    run_in_fixture(|| {
        run_during_join(|socket, _| {
            expect_substrings(
                &expect_error(Communicator::join(JOB, 1, 3), Join, &[1]),
                &["already has a rank 1"],
            );
            expect_substrings(
                &expect_error(Communicator::join(JOB, 2, 4), Join, &[]),
                &["has 3 ranks", "expects 4"],
            );
            let response = request_response(socket, &build_unsupported_handshake());
            assert!(
                response.contains("layout version") && response.contains("this process's has 0"),
                "{response}"
            );
        });
    });
}
