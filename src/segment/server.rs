//! The server side of the rendezvous, run by rank 0.
//!
//! A client sends a [`JoinRequest`]. The server replies with a `Result`, and attaches the segment's file
//! descriptor to an `Ok`. The client disconnects once it holds its liveness lock, or else sends its error. If
//! the server disconnects first, the client retries.

use std::fs::File;
use std::io::ErrorKind::{BrokenPipe, ConnectionReset, WouldBlock};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use super::address::{Address, Listener};
use super::errors::{Context, attribute_to_rank, check_rank, check_version};
use super::errors::{death_error, duplicate_rank_error, join_error};
use super::handle::Segment;
use super::join_timer::{JoinTimer, POLL_INTERVAL};
use super::layout::{LAYOUT_VERSION, MAGIC};
use super::segment_file::SegmentFile;
use crate::sys::descriptor::move_above_stdio;
use crate::sys::socket;
use crate::{Error, ErrorKind, Result};

/// Limits concurrent connections, so that any number of ranks needs few file descriptors.
const MAX_CLIENTS: usize = 64;
/// How long a connection may stay open without a request. A slow rank reconnects.
const REQUEST_TIMEOUT: Duration = Duration::from_millis(250);
/// How long rank 0 keeps listening after a failure, to inform ranks that start late.
const FAILURE_LINGER_DURATION: Duration = Duration::from_secs(2);

/// Magic, layout version, rank and size. The same in every version.
pub type JoinRequest = [u64; 4];

fn encode_reply(reply: Result<(), &Error>) -> Vec<u8> {
    postcard::to_vec(&reply).unwrap_or_default()
}

/// Sends `error`, unless the peer has disconnected.
pub fn send_error(stream: &UnixStream, error: &Error) {
    let _ = socket::send(stream, &encode_reply(Err(error)), None);
}

/// Creates the segment and serves it until every rank has attached.
pub fn create_and_serve(address: &Address, size: usize, timer: &mut JoinTimer) -> Result<Segment> {
    let mut server = Server::new(address.listen()?, size);
    let result = Segment::create(size).and_then(|segment| {
        let served = server.serve_all_ranks(&segment.file, timer);
        served.inspect_err(|error| _ = segment.file.fail_rank(0, error)).map(|()| segment)
    });
    result.inspect_err(|error| {
        let (error, start) = (attribute_to_rank(0, error), Instant::now());
        server.broadcast_error(&error, || match error.kind() {
            // These must reach rank 0's own caller at once.
            ErrorKind::PeerDied | ErrorKind::Timeout => start.elapsed() < POLL_INTERVAL / 3,
            _ => start.elapsed() < FAILURE_LINGER_DURATION && timer.compute_next_sleep(Vec::new).is_ok(),
        });
    })
}

pub struct Server {
    pub listener: Listener,
    clients: Vec<Client>,
    /// The pid of each rank that has been sent a reply, or 0 if it is in another PID namespace.
    replied_pids: Vec<Option<u32>>,
    /// Closed after a failure, so that file descriptor exhaustion can still be reported.
    spare_descriptor: Option<File>,
}

struct Client {
    stream: UnixStream,
    accepted_at: Instant,
    /// Set once the client has been sent the segment.
    rank: Option<usize>,
}

impl Server {
    pub fn new(listener: Listener, size: usize) -> Self {
        let mut replied_pids = vec![None; size];
        replied_pids[0] = Some(std::process::id());
        let spare_descriptor = File::open("/dev/null").and_then(move_above_stdio).ok();
        Self { listener, clients: Vec::new(), replied_pids, spare_descriptor }
    }

    fn serve_all_ranks(&mut self, file: &SegmentFile, timer: &mut JoinTimer) -> Result<()> {
        while !(1..file.rank_count).all(|rank| file.is_attached(rank)) {
            file.read_job_state()?;
            // A failure that another rank records does not interrupt this sleep, so keep it short.
            self.serve(Ok(file), file.check_peers(0, timer)?.min(POLL_INTERVAL / 2))?;
        }
        Ok(())
    }

    /// Waits up to `timeout` for clients, and replies to them with `outcome`: the segment or the job's error.
    pub fn serve(&mut self, outcome: Result<&SegmentFile, &Error>, timeout: Duration) -> Result<()> {
        let listening_socket = (self.clients.len() < MAX_CLIENTS).then(|| self.listener.socket.as_fd());
        let streams = self.clients.iter().map(|client| client.stream.as_fd());
        socket::wait_readable(streams.chain(listening_socket), timeout);
        while self.clients.len() < MAX_CLIENTS {
            match socket::accept(&self.listener.socket) {
                Ok(stream) => self.clients.push(Client { stream, accepted_at: Instant::now(), rank: None }),
                // Clients that disconnect will free file descriptors.
                Err(cause) if cause.kind() == WouldBlock || !self.clients.is_empty() => break,
                Err(cause) => return Err(Error::system("accept a rank's connection", cause)),
            }
        }
        let mut result = Ok(());
        for mut client in std::mem::take(&mut self.clients) {
            match self.handle_client(&mut client, outcome) {
                Ok(true) => self.clients.push(client),
                Ok(false) => {}
                Err(error) => result = result.and(Err(error)),
            }
        }
        result
    }

    /// Returns whether to keep the connection. An error fails the join for the whole job.
    fn handle_client(&mut self, client: &mut Client, outcome: Result<&SegmentFile, &Error>) -> Result<bool> {
        let Some(socket::Received { message, .. }) = socket::receive(&client.stream) else {
            return Ok(client.rank.is_some() || client.accepted_at.elapsed() < REQUEST_TIMEOUT);
        };
        if let Some(rank) = client.rank {
            return match (postcard::from_bytes(&message), outcome) {
                (Ok(Err::<(), Error>(error)), Ok(_)) => Err(attribute_to_rank(rank, &error)),
                (_, Ok(file)) if !file.is_attached(rank) => Err(death_error(rank)),
                _ => Ok(false),
            };
        }
        let outcome = outcome.map_err(Error::clone).and_then(|file| file.read_job_state().and(Ok(file)));
        match (self.validate_request(&client.stream, &message), outcome) {
            (Ok(rank), Ok(file)) => {
                client.rank = Some(rank);
                let send_segment = |file| socket::send(&client.stream, &encode_reply(Ok(())), Some(file));
                file.descriptor.get().and_then(send_segment).map_err(|cause| match cause.kind() {
                    BrokenPipe | ConnectionReset => death_error(rank),
                    _ => Error::system(format!("send the segment to rank {rank}"), cause),
                })?;
            }
            (Ok(_), Err(error)) | (Err(error), Ok(_)) => send_error(&client.stream, &error),
            // The request may be meant for the next job at this address, so let the client retry.
            (Err(_), Err(_)) => {}
        }
        Ok(client.rank.is_some())
    }

    /// Checks that `request` belongs to this job, and returns the client's rank.
    fn validate_request(&mut self, stream: &UnixStream, request: &[u8]) -> Result<usize> {
        let peer = socket::get_peer_credentials(stream).context("identify a connection")?;
        if peer.uid() != nix::unistd::geteuid().as_raw() {
            return Err(join_error("the job belongs to another user"));
        }
        let request = bytemuck::try_pod_read_unaligned::<JoinRequest>(request);
        let Ok([MAGIC, version, rank, size]) = request else {
            return Err(join_error("this socket is for the ranks of a shmcoll job"));
        };
        check_version(LAYOUT_VERSION, version)?;
        let (rank, job_size, pid) = (rank as usize, self.replied_pids.len(), peer.pid() as u32);
        if size != job_size as u64 {
            return Err(join_error(format!("the job has {job_size} ranks, but rank {rank} expects {size}")));
        }
        check_rank(rank, job_size)?;
        if self.replied_pids[rank].is_some() {
            return Err(duplicate_rank_error(rank));
        }
        if pid != 0 && self.replied_pids.contains(&Some(pid)) {
            let message =
                format!("process {pid} is in the job already: each rank needs a process of its own");
            return Err(join_error(message));
        }
        self.replied_pids[rank] = Some(pid);
        Ok(rank)
    }

    /// Sends `error` to the ranks that have had no reply, for as long as `should_continue` returns true.
    pub fn broadcast_error(&mut self, error: &Error, mut should_continue: impl FnMut() -> bool) {
        self.spare_descriptor = None;
        while self.replied_pids.contains(&None)
            && self.serve(Err(error), POLL_INTERVAL / 3).is_ok()
            && should_continue()
        {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn invalid_requests_are_rejected_without_failing_the_job() {
        let address = Address::from_name("test", &crate::sys::process::generate_random_id().to_string());
        let mut server = Server::new(address.listen().unwrap(), 3);
        let segment_file = SegmentFile::create(3).unwrap();
        let _silent = socket::connect(&server.listener.path).unwrap();
        for (request, cause) in [
            ([1, 2, 3, 4], "for the ranks of a shmcoll job"),
            ([MAGIC, 0, 1, 3], "layout version"),
            ([MAGIC, LAYOUT_VERSION, 1, 4], "has 3 ranks, but rank 1 expects 4"),
            ([MAGIC, LAYOUT_VERSION, 9, 3], "no rank 9"),
            ([MAGIC, LAYOUT_VERSION, 0, 3], "already has a rank 0"),
            ([MAGIC, LAYOUT_VERSION, 1, 3], "a process of its own"),
        ] {
            let stream = socket::connect(&server.listener.path).unwrap();
            socket::send(&stream, bytemuck::bytes_of(&request), None).unwrap();
            server.serve(Ok(&segment_file), POLL_INTERVAL).unwrap();
            let reply = socket::receive(&stream).unwrap();
            let error = postcard::from_bytes::<Result<()>>(&reply.message).unwrap().unwrap_err();
            assert!(error.to_string().contains(cause) && reply.file.is_none(), "{error}");
        }
        assert_eq!(server.replied_pids[1..], [None, None]);
    }
}
