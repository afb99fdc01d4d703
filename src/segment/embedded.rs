//! Joining through a host library's allgather.
//!
//! Every step ends with an exchange of results, so all ranks stop at the same step with the same error.

use std::mem::DropGuard;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::thread;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::address::Address;
use super::client;
use super::errors::{Context, attribute_to_rank, check_rank, check_version};
use super::handle::Segment;
use super::join_options::JoinOptions;
use super::join_timer::{JoinTimer, POLL_INTERVAL};
use super::layout::LAYOUT_VERSION;
use super::server::Server;
use crate::sys::{process, socket};
use crate::{Error, ErrorKind, Result};

/// Concatenates the first argument of every rank into the second, in rank order.
pub type Allgather<'a> = &'a mut dyn FnMut(&[u8], &mut [u8]) -> Result<()>;

/// The length of each rank's record in an allgather.
const RECORD_BYTES: usize = 512;

#[derive(Serialize, Deserialize)]
struct HandshakeRecord {
    version: u64,
    rank: usize,
    boot_id: String,
    /// The path at which rank 0 listens.
    socket: Option<PathBuf>,
}

/// This process's rank in the host library.
pub struct Host<'a> {
    pub rank: usize,
    pub size: usize,
    pub allgather: Allgather<'a>,
}

impl Host<'_> {
    pub fn join(mut self, options: &JoinOptions, prepare: impl FnOnce(&Segment)) -> Result<Segment> {
        check_rank(0, self.size)?;
        let segment = if self.rank == 0 { self.serve_segment() } else { self.fetch_segment(options) }?;
        self.allgather_results(segment.prepare_rank(options, prepare))?;
        segment.probe_kernel_copy();
        self.allgather_results(Ok(()))?;
        segment.finish_join()
    }

    fn serve_segment(&mut self) -> Result<Segment> {
        let address = Address::from_name("embedded", &process::generate_random_id().to_string());
        let set_up = |size| Ok((Server::new(address.listen()?, size), Segment::create(size)?));
        let (mut server, segment) =
            set_up(self.size).or_else(|error: Error| self.handshake(Err(error.clone())).and(Err(error)))?;
        let (path, file, done) = (server.listener.path.clone(), &segment.file, &AtomicBool::new(false));
        // The server needs a thread, because this one must enter the allgather to learn of ranks that cannot
        // connect.
        thread::scope(|scope| {
            // Stops the server thread even if the allgather callback panics.
            let _stop = DropGuard::new(&path, |path| {
                done.store(true, Ordering::Release);
                // Wakes the server before its poll times out.
                let _ = socket::connect(path);
            });
            let server_thread = thread::Builder::new().spawn_scoped(scope, move || {
                let should_continue = || !done.load(Ordering::Acquire);
                while should_continue() {
                    if let Err(error) = server.serve(Ok(file), POLL_INTERVAL) {
                        return server.broadcast_error(&attribute_to_rank(0, &error), should_continue);
                    }
                }
            });
            self.handshake(server_thread.map(|_| Some(path.clone())).context("start a thread"))?;
            self.allgather_results(Ok(()))
        })?;
        Ok(segment)
    }

    fn fetch_segment(&mut self, options: &JoinOptions) -> Result<Segment> {
        let address = Address::Announced(self.handshake(check_rank(self.rank, self.size).map(|()| None))?);
        let segment = client::fetch_segment(&address, self.rank, self.size, &mut JoinTimer::new(options));
        self.allgather_results(segment.as_ref().map(drop).map_err(Error::clone)).and(segment)
    }

    /// Checks that the ranks' versions, indices and machines agree, and returns rank 0's socket path.
    fn handshake(&mut self, socket: Result<Option<PathBuf>>) -> Result<PathBuf> {
        let (version, rank, boot_id) = (LAYOUT_VERSION, self.rank, process::read_boot_id());
        let record = socket.map(|socket| HandshakeRecord { version, rank, boot_id, socket });
        let all = self.allgather_results(record)?;
        let first = &all[0];
        for (rank, other) in all.iter().enumerate() {
            let make_error =
                |reason| Err(Error::naming(ErrorKind::Join, [rank], format!("rank {rank} {reason}")));
            check_version(first.version, other.version).map_err(|error| attribute_to_rank(rank, &error))?;
            if other.rank != rank {
                return make_error(format!("of the allgather passed rank {}", other.rank));
            }
            if other.boot_id != first.boot_id && !other.boot_id.is_empty() && !first.boot_id.is_empty() {
                return make_error("is on another machine than rank 0".into());
            }
        }
        Ok(first.socket.clone().unwrap_or_default())
    }

    /// Every rank's value, or the error of the lowest rank that has one.
    fn allgather_results<T: Serialize + DeserializeOwned>(&mut self, result: Result<T>) -> Result<Vec<T>> {
        let result = result.map_err(|error| attribute_to_rank(self.rank, &error));
        let mut message = [0; RECORD_BYTES];
        if postcard::to_slice(&result, &mut message).is_err() {
            let error = result.err().unwrap_or(Error::invalid("SHMCOLL_DIR is too long, or is not UTF-8"));
            let text: String = error.to_string().chars().take(RECORD_BYTES / 5).collect();
            let truncated = Err::<T, _>(Error::naming(error.kind(), [self.rank], text));
            postcard::to_slice(&truncated, &mut message).expect("the shortened error fits");
        }
        let mut all = vec![0; self.size * RECORD_BYTES];
        // The exchange also orders the ranks' writes to the segment.
        fence(Ordering::SeqCst);
        (self.allgather)(&message, &mut all)?;
        fence(Ordering::SeqCst);
        let decode = |(rank, bytes)| {
            postcard::from_bytes(bytes).map_err(|_| {
                let message = format!("the allgather callback returned an invalid record for rank {rank}");
                Error::naming(ErrorKind::Join, [rank], message)
            })?
        };
        all.chunks(RECORD_BYTES).enumerate().map(decode).collect()
    }
}
