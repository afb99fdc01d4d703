//! A seeded mix of everything that ranks can do, with every result checked.

use fastrand::Rng;
use shm_tests::case::{Case, Part, generator, pick};
use shmcoll::raw::Buffer;
use shmcoll::{Algorithm, Collective, Communicator, Op, Result, Way, op};

type Bytes = Box<dyn AsMut<[u8]>>;

/// One rank's part in a case, with its buffers.
pub struct PreparedCall {
    part: Part,
    send: Bytes,
    receive: Bytes,
}

/// The API forms that run an operation.
#[derive(Clone, Copy)]
pub enum Form {
    Blocking,
    Waited,
    Tested,
    Persistent,
}

pub const FORMS: [Form; 4] = [Form::Blocking, Form::Waited, Form::Tested, Form::Persistent];

impl Form {
    pub fn run<B: 'static>(self, comm: &Communicator, op: Op<'static, B>) -> Result<()> {
        match self {
            Self::Blocking => comm.run(op).map(drop),
            Self::Waited => comm.start(op)?.finish().map(drop),
            Self::Tested => {
                let mut request = comm.start(op)?;
                while !request.test()? {
                    std::thread::yield_now();
                }
                Ok(())
            }
            Self::Persistent => {
                let mut request = comm.persistent(op)?;
                request.start()?;
                request.wait().map(drop)
            }
        }
    }
}

fn create_buffer(comm: &Communicator, bytes: Vec<u8>, shared: bool) -> Result<Bytes> {
    if !shared {
        return Ok(Box::new(bytes));
    }
    let mut buffer = comm.alloc(bytes.len())?;
    buffer.copy_from_slice(&bytes);
    Ok(Box::new(buffer))
}

impl PreparedCall {
    /// `shared` says which of the send and receive buffers lie in the shared heap.
    pub fn new(comm: &Communicator, case: &Case, shared: [bool; 2]) -> Result<Self> {
        let part = case.part(comm.rank());
        let (send, receive) = (
            create_buffer(comm, part.send_bytes(), shared[0])?,
            create_buffer(comm, part.receive_bytes(), shared[1])?,
        );
        Ok(Self { part, send, receive })
    }

    /// Passes the operation to `drive`, which must not retain it.
    pub fn with_op<T>(&mut self, drive: impl FnOnce(Op<'static, [Buffer; 2]>) -> T) -> T {
        // SAFETY: `self` is borrowed until `drive` has dropped the operation or its request.
        drive(unsafe { Op::raw_collective(self.part.call((*self.send).as_mut(), (*self.receive).as_mut())) })
    }

    /// Runs the call on fresh buffers. Panics if it succeeds with wrong data.
    pub fn check(&mut self, drive: impl FnOnce(Op<'static, [Buffer; 2]>) -> Result<()>) -> Result<()> {
        (*self.receive).as_mut().copy_from_slice(&self.part.receive_bytes());
        self.with_op(drive)?;
        self.part.verify((*self.send).as_mut(), (*self.receive).as_mut()).unwrap();
        Ok(())
    }
}

/// Checks a broadcast, an alltoall and an allreduce, short and long, with every transfer method.
pub fn check_collectives(comm: &Communicator) {
    for (seed, way) in (0..).zip(Way::ALL.iter().copied().map(Some).chain([None])) {
        comm.set_way(way).unwrap();
        for collective in [Collective::Broadcast, Collective::Alltoall, Collective::Allreduce] {
            for bytes in [16, 1 << 20] {
                let case = Case::new(collective, seed, comm.size(), bytes);
                let mut call = PreparedCall::new(comm, &case, [way == Some(Way::Shared); 2]).unwrap();
                call.check(|op| Form::Blocking.run(comm, op)).unwrap();
            }
        }
    }
}

fn generate_message(seed: u64, from: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    generator(seed, [from]).fill(&mut bytes);
    bytes
}

/// One random step that all ranks of a communicator take together.
pub struct Step<'a> {
    comm: &'a mut Communicator,
    seed: u64,
    /// The same on all ranks.
    common: Rng,
    own: Rng,
    max_bytes: usize,
}

impl<'a> Step<'a> {
    pub fn new(comm: &'a mut Communicator, seed: u64, max_bytes: usize) -> Self {
        Self { common: generator(seed, []), own: generator(seed, [comm.rank(), 1]), comm, seed, max_bytes }
    }

    pub fn take(mut self) -> Result<()> {
        let (way, algorithm) = (pick(&mut self.own, Way::ALL), pick(&mut self.common, Algorithm::ALL));
        self.comm.set_way(self.own.bool().then_some(way))?;
        self.comm.set_algorithm(self.common.bool().then_some(algorithm))?;
        let (root, halvings) =
            (self.common.usize(..self.comm.size()), self.common.u32(..=self.max_bytes.ilog2()));
        let len = self.common.usize(..=self.max_bytes >> halvings);
        match self.common.u8(..12) {
            0 | 1 => self.run_ring(len),
            2 | 3 => self.run_multicast(root, len),
            4 => self.run_any_root_broadcast(root, len),
            5 => self.run_broadcast_view(root, len),
            6 | 7 => {
                let mut outer = self.prepare()?;
                outer.check(|op| {
                    let mut request = self.comm.start(op)?;
                    self.run_collective()?;
                    request.finish().map(drop)
                })
            }
            _ => self.run_collective(),
        }
    }

    fn prepare(&mut self) -> Result<PreparedCall> {
        let case = Case::random(self.common.u64(..), self.comm.size(), self.max_bytes);
        PreparedCall::new(self.comm, &case, [self.own.bool(), self.own.bool()])
    }

    fn run_collective(&mut self) -> Result<()> {
        let form = pick(&mut self.own, &FORMS);
        self.prepare()?.check(|op| form.run(self.comm, op))
    }

    /// Tags differ from step to step, so that a receive from any source has one match.
    fn tag(&self) -> u32 {
        self.seed as u32
    }

    fn run_ring(&mut self, len: usize) -> Result<()> {
        let (rank, size, tag) = (self.comm.rank(), self.comm.size(), self.tag());
        let (to, from) = ((rank + 1) % size, (rank + size - 1) % size);
        let mut sent = create_buffer(self.comm, generate_message(self.seed, rank, len), self.own.bool())?;
        let mut received = create_buffer(self.comm, vec![0; len], self.own.bool())?;
        let (sent, received) = ((*sent).as_mut(), (*received).as_mut());
        let status = self.comm.send_receive(sent, to, received, self.own.bool().then_some(from), tag)?;
        assert!(
            (status.source, status.len) == (from, len) && *received == generate_message(self.seed, from, len)
        );
        Ok(())
    }

    fn run_multicast(&mut self, root: usize, len: usize) -> Result<()> {
        let to: Vec<_> = (0..self.comm.size()).filter(|&rank| rank != root && self.common.bool()).collect();
        let (data, from, tag) =
            (generate_message(self.seed, root, len), self.own.bool().then_some(root), self.tag());
        if self.comm.rank() == root {
            pick(&mut self.own, &FORMS).run(self.comm, op::multicast(data, to, tag))?;
        } else if to.contains(&self.comm.rank()) {
            assert!(match self.own.bool() {
                true => *self.comm.receive_view::<u8>(from, tag)?.0 == data,
                false => self.comm.receive_vec::<u8>(from, tag)?.0 == data,
            });
        }
        Ok(())
    }

    fn run_any_root_broadcast(&mut self, root: usize, len: usize) -> Result<()> {
        let data = generate_message(self.seed, root, len);
        let mut request = self.comm.start(op::broadcast_any_root(vec![0u8; len]))?;
        if self.comm.rank() == root {
            request.become_root(|buffer| buffer.copy_from_slice(&data))?;
        }
        assert!(request.wait()? == data);
        Ok(())
    }

    fn run_broadcast_view(&mut self, root: usize, len: usize) -> Result<()> {
        let data = generate_message(self.seed, root, len);
        let mut given = (self.comm.rank() == root).then(|| self.comm.alloc(len)).transpose()?;
        given.iter_mut().for_each(|buffer| buffer.copy_from_slice(&data));
        assert!(*self.comm.broadcast_view(given, root)? == data);
        Ok(())
    }
}

/// A group that contains this rank, created by a random method, and its members' ranks in `world`.
pub fn create_random_group(world: &mut Communicator, seed: u64) -> Result<(Communicator, Vec<usize>)> {
    let mut random = generator(seed, []);
    let colours: Vec<_> = (0..world.size()).map(|_| random.u64(..2)).collect();
    let colour = colours[world.rank()];
    let members: Vec<_> = (0..world.size()).rev().filter(|&rank| colours[rank] == colour).collect();
    Ok(match random.u8(..3) {
        0 => (world.duplicate()?, (0..world.size()).collect()),
        1 => (world.subgroup(&members)?, members),
        _ => (world.split(Some(colour), -(world.rank() as i64))?.unwrap(), members),
    })
}
