//! The client side of the rendezvous, run by every rank except 0. `server` describes the protocol.

use std::io::ErrorKind::{ConnectionRefused, NotFound, WouldBlock};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use super::address::Address;
use super::errors::{Context, attribute_to_rank, death_error, join_error};
use super::handle::Segment;
use super::join_timer::JoinTimer;
use super::layout::{LAYOUT_VERSION, MAGIC};
use super::segment_file::SegmentFile;
use super::server::{JoinRequest, send_error};
use crate::Result;
use crate::sys::socket;

/// The delay before the first search for rank 0 in other directories, and the longest between two searches.
const MIN_SEARCH_DELAY: Duration = Duration::from_millis(5);
const MAX_SEARCH_DELAY: Duration = Duration::from_secs(1);

/// Waits for rank 0 to listen, and attaches to its segment.
pub fn fetch_segment(address: &Address, rank: usize, size: usize, timer: &mut JoinTimer) -> Result<Segment> {
    let mut next_search = MIN_SEARCH_DELAY;
    loop {
        let (search_all, start) = (timer.elapsed >= next_search, Instant::now());
        let candidates = address.list_candidates(search_all)?;
        if search_all {
            // Listing a large directory is slow, so all ranks together spend about 5% of a CPU on it.
            next_search = timer.elapsed + (start.elapsed() * 20 * size as u32).min(MAX_SEARCH_DELAY);
        }
        for path in candidates {
            if let Some(stream) = try_connect(address, &path)?
                && let Some(segment) = try_attach(&stream, &path, rank, size, timer)?
            {
                return Ok(segment);
            }
        }
        timer.report_missing_server(|| address.prepare_path());
        // Back off in proportion to the elapsed time, which bounds the relative delay.
        let backoff = (timer.elapsed / 8).max(Duration::from_micros(100));
        std::thread::sleep(backoff.min(timer.compute_next_sleep(|| vec![0])?));
    }
}

/// Connects to `path`, a candidate of `address`. Returns `None` if the client should retry.
fn try_connect(address: &Address, path: &Path) -> Result<Option<UnixStream>> {
    let stream = socket::connect(path);
    match stream.as_ref().map_err(std::io::Error::kind) {
        Err(NotFound | ConnectionRefused) if matches!(address, Address::Announced(_)) => {
            let advice = "set SHMCOLL_DIR to a directory that all ranks share";
            Err(join_error(format!("rank 0 cannot be reached at {path:?}: {advice}")))
        }
        Err(NotFound | ConnectionRefused | WouldBlock) => Ok(None),
        _ => stream.map(Some).context(format_args!("connect to {path:?}")),
    }
}

/// Returns `None` if rank 0 did not serve this connection, so that the client should retry.
fn try_attach(
    stream: &UnixStream,
    path: &Path,
    rank: usize,
    size: usize,
    timer: &mut JoinTimer,
) -> Result<Option<Segment>> {
    let uid = socket::get_peer_credentials(stream).context("identify rank 0")?.uid();
    if uid != nix::unistd::geteuid().as_raw() {
        return Err(join_error(format!("{path:?} belongs to another user, uid {uid}")));
    }
    let request: JoinRequest = [MAGIC, LAYOUT_VERSION, rank as u64, size as u64];
    let mut reply = socket::Received::default();
    if socket::send(stream, bytemuck::bytes_of(&request), None).is_ok() {
        reply = loop {
            timer.report_missing_server(|| Ok(path.into()));
            match socket::receive(stream) {
                Some(reply) => break reply,
                None => socket::wait_readable([stream.as_fd()], timer.compute_next_sleep(|| vec![0])?),
            }
        };
    }
    if reply.message.is_empty() {
        // A live server unlinks its socket before it stops listening.
        let has_died = socket::connect(path).is_err_and(|cause| cause.kind() == ConnectionRefused);
        return if has_died { Err(death_error(0)) } else { Ok(None) };
    }
    postcard::from_bytes::<Result<()>>(&reply.message).map_err(|_| {
        join_error(format!("the listener at {path:?} is not a job of this shmcoll version"))
    })??;
    let file = reply.file.ok_or(nix::Error::EMFILE).context("receive the segment");
    file.and_then(|file| Segment::attach(SegmentFile::open(file, size)?, rank).map(Some))
        .map_err(|error| attribute_to_rank(rank, &error))
        .inspect_err(|error| send_error(stream, error))
}
