//! shmcoll as the on-node layer of a host library that has its own network and event loop.
//!
//! Two jobs stand for two machines, and each rank has a loopback TCP connection to the same rank of the other
//! job. Every round runs a two-level allreduce, then a broadcast whose root on the receiving machine is the rank
//! that the network delivers to.
//!
//! ```sh
//! cargo run --example embedding
//! ```

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::task::Waker;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use shmcoll::{Communicator, ReadySet, ReduceOp, Request, bytemuck, op};

const MACHINE_COUNT: usize = 2;
const RANKS_PER_MACHINE: usize = 3;
const LEADER: usize = 0;
const ROUND_COUNT: usize = 6;
const ELEMENT_COUNT: usize = 1 << 16;
/// A frame is a `u64` tag followed by `ELEMENT_COUNT` elements.
const FRAME_BYTES: usize = (1 + ELEMENT_COUNT) * size_of::<u64>();
const TIMEOUT: Duration = Duration::from_secs(30);

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The host's network: tagged frames over a non-blocking socket.
struct Connection {
    socket: TcpStream,
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
}

impl Connection {
    fn new(socket: TcpStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        socket.set_nodelay(true)?;
        Ok(Self { socket, outgoing: Vec::new(), incoming: Vec::new() })
    }

    fn queue_frame(&mut self, tag: u64, values: &[u64]) {
        self.outgoing.extend(tag.to_ne_bytes());
        self.outgoing.extend_from_slice(bytemuck::cast_slice(values));
    }

    /// Removes the oldest incoming frame, if it is complete and has `tag`.
    fn take_frame(&mut self, tag: u64) -> Option<Vec<u64>> {
        let payload = self.incoming.get(..FRAME_BYTES)?.strip_prefix(&tag.to_ne_bytes())?;
        let values = bytemuck::pod_collect_to_vec(payload);
        self.incoming.drain(..FRAME_BYTES);
        Some(values)
    }

    /// Writes and reads as many bytes as the socket allows without blocking.
    fn transfer_bytes(&mut self) -> io::Result<()> {
        if !self.outgoing.is_empty() {
            match self.socket.write(&self.outgoing) {
                Ok(byte_count) => drop(self.outgoing.drain(..byte_count)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
        }
        // The parent process keeps both ends open, so a peer that finishes first causes no end of file.
        match self.socket.read_to_end(&mut self.incoming) {
            Ok(_) => Err(ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(()),
            Err(error) => Err(error),
        }
    }
}

/// One rank of the host library.
struct Host {
    comm: Communicator,
    connection: Connection,
    /// Its descriptor is readable once a polled request has finished.
    ready_set: ReadySet,
}

impl Host {
    /// The event loop. It advances the network until `poll_result`, which is given a waker for its requests, returns
    /// a value.
    fn run_until<T>(
        &mut self,
        mut poll_result: impl FnMut(&mut Connection, &Waker) -> Result<Option<T>>,
    ) -> Result<T> {
        let deadline = Instant::now() + TIMEOUT;
        // One request is pending at a time, so its token is not needed.
        let waker = self.ready_set.create_waker(0);
        while let Some(timeout) = deadline.checked_duration_since(Instant::now()) {
            self.connection.transfer_bytes()?;
            self.ready_set.take_tokens();
            if let Some(result) = poll_result(&mut self.connection, &waker)? {
                return Ok(result);
            }
            self.wait_for_events(timeout)?;
        }
        Err(format!("the event loop timed out after {TIMEOUT:?}").into())
    }

    /// The loop's only blocking call. It returns once the socket or a request is ready, or after `timeout`.
    fn wait_for_events(&self, timeout: Duration) -> Result<()> {
        let mut events = PollFlags::POLLIN;
        events.set(PollFlags::POLLOUT, !self.connection.outgoing.is_empty());
        let mut descriptors = [
            PollFd::new(self.connection.socket.as_fd(), events),
            PollFd::new(self.ready_set.as_fd(), PollFlags::POLLIN),
        ];
        match poll(&mut descriptors, PollTimeout::try_from(timeout)?) {
            Ok(_) | Err(Errno::EINTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Runs the event loop until `request` has finished, and returns its buffers.
    fn complete_request<B>(&mut self, mut request: Request<'static, B>) -> Result<B> {
        self.run_until(|_, waker| Ok(request.poll_ready(waker).is_ready().then_some(())))?;
        // `wait` returns at once for a finished request.
        Ok(request.wait().map_err(shmcoll::Error::from)?)
    }

    /// Sums `input` over both machines: a reduce, an exchange between the leaders, and a broadcast.
    fn allreduce(&mut self, tag: u64, input: Vec<u64>) -> Result<Vec<u64>> {
        let request = self.comm.start(op::reduce(input, vec![0; ELEMENT_COUNT], ReduceOp::Sum, LEADER))?;
        let (_, mut sums) = self.complete_request(request)?;
        if self.comm.rank() == LEADER {
            self.connection.queue_frame(tag, &sums);
            let remote_sums = self.run_until(|connection, _| Ok(connection.take_frame(tag)))?;
            sums.iter_mut().zip(remote_sums).for_each(|(sum, remote_sum)| *sum += remote_sum);
        }
        let request = self.comm.start(op::broadcast(sums, LEADER))?;
        self.complete_request(request)
    }

    /// Broadcasts the `message` that one rank of either machine passes; no other rank knows which.
    /// Returns the root on this machine, and the message.
    fn broadcast(&mut self, tag: u64, mut message: Option<Vec<u64>>) -> Result<(usize, Vec<u64>)> {
        let mut request = self.comm.start(op::broadcast_any_root(vec![0; ELEMENT_COUNT]))?;
        if let Some(values) = &message {
            self.connection.queue_frame(tag, values);
        }
        self.run_until(|connection, waker| {
            if let Some(values) = message.take().or_else(|| connection.take_frame(tag)) {
                request.become_root(|buffer| buffer.copy_from_slice(&values))?;
            }
            Ok(request.poll_ready(waker).is_ready().then_some(()))
        })?;
        Ok((request.finish()?.source, request.wait()?))
    }
}

/// The data of `global_rank` in `round`, which differs for every rank, round and index.
fn generate_values(round: usize, global_rank: usize) -> Vec<u64> {
    (0..ELEMENT_COUNT).map(|index| (round << 40 | global_rank << 32 | index) as u64).collect()
}

fn run_rank(machine: usize, comm: Communicator, socket: TcpStream) -> Result<()> {
    let global_rank = machine * RANKS_PER_MACHINE + comm.rank();
    let mut host = Host { comm, connection: Connection::new(socket)?, ready_set: ReadySet::new()? };
    for round in 0..ROUND_COUNT {
        let (allreduce_tag, broadcast_tag) = (2 * round as u64, 2 * round as u64 + 1);

        let sums = host.allreduce(allreduce_tag, generate_values(round, global_rank))?;
        let inputs: Vec<_> =
            (0..MACHINE_COUNT * RANKS_PER_MACHINE).map(|rank| generate_values(round, rank)).collect();
        let expected_sums =
            (0..ELEMENT_COUNT).map(|index| inputs.iter().map(|input| input[index]).sum::<u64>());
        if !expected_sums.eq(sums) {
            return Err(format!("round {round}: the allreduce returned incorrect sums").into());
        }

        let sender = round % inputs.len();
        let message = (global_rank == sender).then(|| inputs[sender].clone());
        let (root, received) = host.broadcast(broadcast_tag, message)?;
        if root != sender % RANKS_PER_MACHINE || received != inputs[sender] {
            return Err(format!("round {round}: incorrect root {root} or data for sender {sender}").into());
        }
        if host.comm.rank() == root && global_rank != sender {
            println!("round {round}: the network delivered to rank {root} of machine {machine}");
        }
    }
    host.run_until(|connection, _| Ok(connection.outgoing.is_empty().then_some(())))
}

/// Runs `work` on every rank of a new job, and returns the errors of all ranks that failed.
fn run_job(size: usize, label: &str, work: impl FnOnce(Communicator) -> Result<()>) -> Result<()> {
    let outcomes = shmcoll::spawn(size, |comm| work(comm).err().map(|error| error.to_string()))?;
    let errors: Vec<_> = (outcomes.into_iter().enumerate())
        .filter_map(|(rank, outcome)| {
            let error = outcome.unwrap_or_else(|error| Some(error.to_string()))?;
            Some(format!("{label} {rank}: {error}"))
        })
        .collect();
    if errors.is_empty() { Ok(()) } else { Err(errors.join("; ").into()) }
}

fn run_machines() -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let mut sockets = Vec::new();
    for _ in 0..RANKS_PER_MACHINE {
        sockets.push([TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0]);
    }
    // The outer job only forks a launcher for each machine. No data passes through it.
    run_job(MACHINE_COUNT, "machine", |launcher| {
        let machine = launcher.rank();
        run_job(RANKS_PER_MACHINE, "rank", |comm| {
            let socket = sockets[comm.rank()][machine].try_clone()?;
            run_rank(machine, comm, socket)
        })
    })
}

fn main() -> ExitCode {
    if let Err(error) = run_machines() {
        eprintln!("embedding: {error}");
        return ExitCode::FAILURE;
    }
    println!("{ROUND_COUNT} allreduces and {ROUND_COUNT} broadcasts were correct on every rank");
    ExitCode::SUCCESS
}

#[test]
fn all_ranks_of_both_machines_get_the_expected_results() {
    shmcoll::testing::isolate(|| run_machines().unwrap());
}
