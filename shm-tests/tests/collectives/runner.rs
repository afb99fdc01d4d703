//! Runs a [`Case`] on a communicator and compares the result with the reference.

use std::ops::DerefMut;
use std::time::Duration;

use shm_tests::case::{Case, Part, generator, pick};
use shmcoll::raw::Buffer;
use shmcoll::{Algorithm, Collective, Communicator, Op, Request, Result, Way};

use crate::job::poll_until;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Blocking,
    Waited,
    Tested,
    Persistent,
}

pub const FORMS: [Form; 4] = [Form::Blocking, Form::Waited, Form::Tested, Form::Persistent];

/// How one rank makes a call. No field may affect the result.
#[derive(Clone, Copy, Debug)]
pub struct CallConfig {
    /// Ranks must agree on these three.
    pub algorithm: Option<Algorithm>,
    pub window: usize,
    pub repeats: usize,
    pub form: Form,
    pub way: Option<Way>,
    /// For the send and the receive buffer.
    pub shared: [bool; 2],
    pub misalignment: [usize; 2],
    pub delay: Duration,
}

impl CallConfig {
    /// The default settings.
    pub const DEFAULT: Self = Self {
        algorithm: None,
        window: 4,
        repeats: 1,
        form: Form::Blocking,
        way: None,
        shared: [false; 2],
        misalignment: [0; 2],
        delay: Duration::ZERO,
    };

    pub fn random(case: &Case, rank: usize) -> Self {
        let (all, own) = (&mut generator(case.seed, []), &mut generator(case.seed, [rank]));
        let algorithm = pick(all, &list_algorithms(case.collective));
        Self {
            algorithm: all.bool().then_some(algorithm),
            window: all.usize(1..=5),
            repeats: pick(all, &[1, 1, 1, 2]),
            form: pick(own, &FORMS),
            way: own.bool().then_some(pick(own, Way::ALL)),
            shared: [own.bool(), own.bool()],
            misalignment: [0; 2].map(|_| if own.bool() { own.usize(..64) } else { 0 }),
            delay: Duration::from_micros(if own.usize(..8 * case.ranks) == 0 { own.u64(..2000) } else { 0 }),
        }
    }
}

pub fn list_algorithms(collective: Collective) -> Vec<Algorithm> {
    Algorithm::ALL.iter().copied().filter(|algorithm| algorithm.serves(collective)).collect()
}

const GUARD: [u8; 64] = [0x99; 64];

/// A private or shared buffer between guard bytes.
struct GuardedBuffer {
    memory: Box<dyn DerefMut<Target = [u8]>>,
    start: usize,
}

impl GuardedBuffer {
    fn new(comm: &Communicator, bytes: &[u8], shared: bool, misalignment: usize) -> Self {
        let start = GUARD.len() + misalignment;
        let end = start + bytes.len();
        let mut memory: Box<dyn DerefMut<Target = [u8]>> = match shared {
            true => Box::new(comm.alloc(end + GUARD.len()).unwrap()),
            false => Box::new(vec![0; end + GUARD.len()]),
        };
        memory[misalignment..start].copy_from_slice(&GUARD);
        memory[start..end].copy_from_slice(bytes);
        memory[end..].copy_from_slice(&GUARD);
        Self { memory, start }
    }

    fn bytes(&mut self) -> &mut [u8] {
        let end = self.memory.len() - GUARD.len();
        &mut self.memory[self.start..end]
    }

    fn is_intact(&self) -> bool {
        self.memory[..self.start].ends_with(&GUARD) && self.memory.ends_with(&GUARD)
    }
}

/// One rank's part of a case, in its buffers.
struct PreparedCall {
    case: Case,
    config: CallConfig,
    part: Part,
    send: GuardedBuffer,
    receive: GuardedBuffer,
}

impl PreparedCall {
    fn new(comm: &Communicator, case: Case, config: CallConfig) -> Self {
        let part = case.part(comm.rank());
        let send = GuardedBuffer::new(comm, &part.send_bytes(), config.shared[0], config.misalignment[0]);
        let receive =
            GuardedBuffer::new(comm, &part.receive_bytes(), config.shared[1], config.misalignment[1]);
        comm.set_algorithm(config.algorithm).unwrap();
        comm.set_window(config.window).unwrap();
        comm.set_way(config.way).unwrap();
        Self { case, config, part, send, receive }
    }

    /// # Safety
    /// `self` must stay alive, and its buffers unused, while the operation runs.
    unsafe fn op(&mut self) -> Op<'static, [Buffer; 2]> {
        // SAFETY: passed on to the caller.
        unsafe { Op::raw_collective(self.part.call(self.send.bytes(), self.receive.bytes())) }
    }

    fn verify(&mut self, outcome: Result<()>) {
        let (case, config) = (self.case, self.config);
        let verification = match outcome {
            Err(error) => Err(format!("{error}, in {case:?}")),
            Ok(()) if !self.send.is_intact() || !self.receive.is_intact() => {
                Err(format!("bytes outside a buffer were written in {case:?}"))
            }
            Ok(()) => self.part.verify(self.send.bytes(), self.receive.bytes()),
        };
        verification.unwrap_or_else(|problem| panic!("{problem}, {config:?}"));
    }
}

pub fn run(comm: &Communicator, case: Case, config: CallConfig) {
    let mut prepared = PreparedCall::new(comm, case, config);
    let mut persistent = None;
    for repeat in 0..config.repeats {
        if repeat > 0 {
            prepared.receive.bytes().copy_from_slice(&prepared.part.receive_bytes());
        }
        std::thread::sleep(config.delay);
        // SAFETY: each form completes before the buffers are read, and `persistent` is dropped first.
        let op = unsafe { prepared.op() };
        let outcome = match config.form {
            Form::Blocking => comm.run(op).map(drop),
            Form::Persistent => {
                let persistent = persistent.get_or_insert_with(|| comm.persistent(op).unwrap());
                persistent.start().and_then(|()| persistent.wait()).map(drop)
            }
            Form::Waited | Form::Tested => comm.start(op).map_err(Into::into).and_then(|mut request| {
                std::thread::sleep(config.delay);
                poll_until(|| config.form == Form::Waited || request.test() != Ok(false));
                request.finish().map(drop)
            }),
        };
        prepared.verify(outcome);
    }
    // The inline algorithm falls back to another if the call is too long.
    let is_binding = |forced: Algorithm| forced != Algorithm::Inline || case.len == 0;
    if config.algorithm.is_some_and(|forced| forced.serves(case.collective) && is_binding(forced)) {
        assert_eq!(comm.last_algorithm(), config.algorithm, "{case:?}");
    }
}

/// Runs `case` with a [`CallConfig`] that is derived from its seed and differs between ranks.
pub fn run_mixed(comm: &Communicator, case: Case) {
    run(comm, case, CallConfig::random(&case, comm.rank()));
}

/// Runs a random case for each of the `seeds`.
pub fn run_random(comm: &Communicator, seeds: std::ops::Range<u64>, max_bytes: usize) {
    for seed in seeds {
        run_mixed(comm, Case::random(seed << 16 | comm.size() as u64, comm.size(), max_bytes));
    }
}

/// A case that has been started. The request comes first, so that it is dropped before the buffers.
pub struct InFlight {
    pub request: Request<'static, [Buffer; 2]>,
    prepared: PreparedCall,
}

impl InFlight {
    pub fn start(comm: &Communicator, case: Case) -> Self {
        let mut prepared = PreparedCall::new(comm, case, CallConfig::random(&case, comm.rank()));
        // SAFETY: the buffers are on the heap, and stay with the request.
        let request = comm.start(unsafe { prepared.op() }).unwrap();
        Self { request, prepared }
    }

    pub fn finish(mut self) {
        self.prepared.verify(self.request.finish().map(drop));
    }
}
