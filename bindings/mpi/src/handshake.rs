//! The first step of set-up, which waits until every rank of the world is known to have the layer.
//!
//! It is a non-blocking barrier, which cannot match the blocking collectives of a rank without the layer. Such a
//! rank could receive a point-to-point message, so those are sent only when the job already appears to hang.

use std::ffi::c_int;
use std::time::{Duration, Instant};

use crate::error::{CallResult, print_message};
use crate::host::{self, Abi, Handle};

/// The delay after which the loop sleeps between polls.
const SLEEP_AFTER: Duration = Duration::from_secs(1);
/// The delay after which a rank sends its successor an empty heartbeat message.
const HEARTBEAT_AFTER: Duration = Duration::from_secs(28);
const WARN_AFTER: Duration = Duration::from_secs(30);
/// The largest tag that every host allows.
const HEARTBEAT_TAG: c_int = 32767;

/// A handshake whose barrier has completed.
pub struct Handshake {
    pub predecessor: c_int,
    heartbeat: Option<Handle>,
}

impl Handshake {
    /// In a `late` start the program may have receives posted on the world, so no heartbeat is sent.
    pub fn wait_for_ranks(abi: &Abi, late: bool) -> CallResult<Self> {
        let (rank, size) = (host::comm_rank(abi.world)?, host::comm_size(abi.world)?);
        let (predecessor, successor) = ((rank + size - 1) % size, (rank + 1) % size);
        let (mut barrier, start) = (host::ibarrier(abi.world)?, Instant::now());
        let (mut heartbeat, mut warning_due) = (None, true);
        loop {
            let mut complete = 0;
            // SAFETY: the status is ignored.
            unsafe { host::test(&mut barrier, &mut complete, abi.status_ignore)? };
            if complete != 0 {
                return Ok(Self { predecessor, heartbeat });
            }
            let elapsed = start.elapsed();
            if elapsed >= HEARTBEAT_AFTER && !late {
                if heartbeat.is_none() {
                    // SAFETY: a count of 0 needs no buffer.
                    heartbeat = Some(unsafe {
                        host::isend(std::ptr::null(), 0, abi.byte, successor, HEARTBEAT_TAG, abi.world)?
                    });
                }
                let mut found = 0;
                // SAFETY: the status is ignored.
                unsafe {
                    host::iprobe(predecessor, HEARTBEAT_TAG, abi.world, &mut found, abi.status_ignore)?
                };
                warning_due &= found == 0;
            }
            if elapsed >= WARN_AFTER && std::mem::take(&mut warning_due) {
                print_warning(rank, (!late).then_some(predecessor));
            }
            if elapsed < SLEEP_AFTER {
                std::thread::yield_now();
            } else {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }

    pub fn has_sent_heartbeat(&self) -> bool {
        self.heartbeat.is_some()
    }

    /// Completes the heartbeats from and to this rank, so that the program never sees one.
    pub fn drain_heartbeats(self, abi: &Abi, predecessor_has_sent: bool) -> CallResult {
        let incoming = predecessor_has_sent.then(|| {
            // SAFETY: a count of 0 needs no buffer.
            unsafe {
                host::irecv(std::ptr::null_mut(), 0, abi.byte, self.predecessor, HEARTBEAT_TAG, abi.world)
            }
        });
        for mut request in incoming.transpose()?.into_iter().chain(self.heartbeat) {
            // SAFETY: the status is ignored.
            unsafe { host::wait(&mut request, abi.status_ignore)? };
        }
        Ok(())
    }
}

fn print_warning(rank: c_int, missing_rank: Option<c_int>) {
    let seconds = WARN_AFTER.as_secs();
    match missing_rank {
        Some(missing_rank) => print_message(format_args!(
            "MPI_Init has waited {seconds} s for rank {missing_rank}, which probably lacks libshmcoll_mpi.so in \
             LD_PRELOAD; every rank needs it"
        )),
        // Two ranks print, since either may be the one without the layer.
        None if rank < 2 => print_message(format_args!(
            "rank {rank} has waited {seconds} s in its first collective on MPI_COMM_WORLD; another rank is late, or \
             lacks libshmcoll_mpi.so in LD_PRELOAD"
        )),
        None => {}
    }
}
