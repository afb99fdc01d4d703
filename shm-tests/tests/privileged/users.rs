//! Another user can neither enter nor block a job.

use std::fs::{self, File, Permissions};
use std::io::ErrorKind::PermissionDenied;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use shmcoll::ErrorKind::{Join, Timeout};
use shmcoll::{Communicator, Options};

use crate::common_steps::{build_unsupported_handshake, request_response, run_during_join};
use crate::fixture::*;
use crate::isolation::become_another_user;
use crate::workload::check_collectives;

#[test]
fn another_user_can_neither_join_nor_read() {
    let run_as_other_user = |attempt: &dyn Fn()| {
        let other_user = fork(|| {
            become_another_user();
            attempt();
        });
        other_user.expect_success();
    };
    run_in_fixture(|| {
        run_during_join(|socket, host| {
            let segment = find_segment(host.0).unwrap();
            run_as_other_user(&|| {
                expect_error(
                    Options::new().timeout(Duration::from_millis(50)).join(JOB, 2, 3),
                    Timeout,
                    &[0],
                );
                assert_eq!(UnixStream::connect(socket).unwrap_err().kind(), PermissionDenied);
                assert_eq!(File::open(&segment).unwrap_err().kind(), PermissionDenied);
            });
            // Both ends check the peer's uid, even where the file modes allow access.
            let open = Path::new("open");
            fs::hard_link(socket, open)
                .and_then(|()| fs::set_permissions(open, Permissions::from_mode(0o777)))
                .unwrap();
            run_as_other_user(&|| {
                assert!(
                    request_response(open, &build_unsupported_handshake())
                        .contains("the job belongs to another user")
                );
                expect_substrings(
                    &expect_error(Communicator::join_at(open, 2, 3), Join, &[]),
                    &["another user"],
                );
            });
        });
    });
}

#[test]
fn another_user_cannot_keep_a_job_from_starting() {
    run_in_fixture(|| {
        let standard = format!("shmcoll-{}", nix::unistd::geteuid());
        let conflicting_listener = fork(|| {
            become_another_user();
            fs::create_dir(&standard)
                .and_then(|()| fs::set_permissions(&standard, Permissions::from_mode(0o777)))
                .unwrap();
            drop(Communicator::join(JOB, 0, 3));
        });
        conflicting_listener.wait_until_asleep();
        run_job(3, |comm| check_collectives(&comm));
        assert_eq!(fs::read_dir(&standard).unwrap().count(), 0);
        conflicting_listener.kill();
    });
}
