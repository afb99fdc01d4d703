//! Times messages and groups, step for step as `messages/mpi_messages.c` does. Run by `messages/compare`.

use std::error::Error;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::time::Instant;

use shmcoll::{Communicator, ReduceOp, Result};

const LINE_WORDS: usize = 8;
const BATCHES: usize = 5;
const CHAIN_BYTES: usize = 1024;
const BUDGET_NS: f64 = 4e7;

/// Shared words for a start barrier and for timing a cache-line transfer.
struct SharedWords {
    barrier_word: &'static AtomicU64,
    ping_pong_word: &'static AtomicU64,
    hits: u64,
    rank: u64,
    size: u64,
    crowded: bool,
}

impl SharedWords {
    fn new(comm: &mut Communicator) -> Result<Self, Box<dyn Error>> {
        let file = tempfile::NamedTempFile::new()?;
        file.as_file().set_len(512)?;
        let mut path = file.path().to_string_lossy().into_owned().into_bytes();
        comm.broadcast_vec(&mut path, 0)?;
        let shared = std::fs::File::options().read(true).write(true).open(String::from_utf8(path)?)?;
        let map = Box::leak(Box::new(memmap2::MmapRaw::map_raw(&shared)?));
        comm.barrier()?;
        // SAFETY: the mapping is aligned, is never unmapped, and is reached only through these atomics.
        let [barrier_word, ping_pong_word] =
            [0, 256].map(|at| unsafe { AtomicU64::from_ptr(map.as_mut_ptr().add(at).cast()) });
        Ok(Self {
            barrier_word,
            ping_pong_word,
            hits: 0,
            rank: comm.rank() as u64,
            size: comm.size() as u64,
            crowded: comm.is_crowded(),
        })
    }

    fn wait(&self, word: &AtomicU64, least: u64) {
        while word.load(Acquire) < least {
            if self.crowded {
                std::thread::yield_now();
            }
        }
    }

    fn synchronize(&self) {
        self.wait(self.barrier_word, (self.barrier_word.fetch_add(1, SeqCst) / self.size + 1) * self.size);
    }

    fn measure_core_latency(&mut self) -> f64 {
        self.synchronize();
        if self.crowded || self.rank > 1 {
            return 0.0;
        }
        let batch = |_| {
            let start = Instant::now();
            for own in (self.hits + self.rank..).step_by(2).take(500) {
                self.wait(self.ping_pong_word, own);
                self.ping_pong_word.store(own + 1, Release);
            }
            self.hits += 1000;
            nanoseconds(start) / 1000.0
        };
        (0..BATCHES).map(batch).fold(f64::MAX, f64::min)
    }
}

fn nanoseconds(start: Instant) -> f64 {
    start.elapsed().as_nanos() as f64
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    PingPong,
    Multicast,
    Duplicate,
    Split,
    Subgroup,
    Allreduce,
    Broadcast,
}

struct Test<'a> {
    step: Step,
    comm: &'a mut Communicator,
    shared_words: &'a SharedWords,
    input: Vec<u64>,
    output: Vec<u64>,
    round: usize,
}

impl Test<'_> {
    /// Returns how many copies of the round's data are summed in `output`.
    fn step(&mut self) -> Result<usize> {
        let Self { comm, input, output, .. } = self;
        let (rank, size) = (comm.rank(), comm.size());
        match self.step {
            Step::PingPong if rank == 0 => {
                comm.send(&*input, 1, 0).and_then(|()| comm.receive(output, 1, 0)).map(|_| 1)
            }
            Step::PingPong => comm.receive(output, 0, 0).and_then(|_| comm.send(&*output, 0, 0)).map(|()| 1),
            Step::Multicast => match [0, 1, 3, 6].map(|distance| (self.round + distance) % size) {
                [sender, to @ ..] if sender == rank => comm.multicast(&*input, to, 0).map(|()| 0),
                [sender, to @ ..] if to.contains(&rank) => comm.receive(output, sender, 0).map(|_| 1),
                _ => Ok(0),
            },
            Step::Duplicate => comm.duplicate().map(|_| 0),
            Step::Split => comm.split(Some(0), -(rank as i64)).map(|_| 0),
            Step::Subgroup => comm.subgroup(&[1, 0]).map(|_| 0),
            Step::Allreduce => comm.allreduce(&*input, output, ReduceOp::Sum).map(|()| size),
            Step::Broadcast => match self.round % size {
                root if root == rank => comm.broadcast(input, root).map(|()| 0),
                root => comm.broadcast(output, root).map(|()| 1),
            },
        }
    }

    fn next_round(&mut self, stride: usize) {
        self.round += 1;
        let produces = match self.step {
            Step::PingPong => self.comm.rank() == 0,
            Step::Multicast | Step::Broadcast => self.comm.rank() == self.round % self.comm.size(),
            _ => true,
        };
        if produces {
            (0..self.input.len())
                .step_by(stride)
                .for_each(|at| self.input[at] = ((self.round << 32) + at) as u64);
        }
    }

    fn check(&self, stride: usize, times: usize) {
        let right = |at: usize| self.output[at] == (times * ((self.round << 32) + at)) as u64;
        assert!(times == 0 || (0..self.output.len()).step_by(stride).all(right), "wrong data");
    }

    /// The mean time of `rounds` rounds in a row.
    fn chain(&mut self, rounds: usize, stride: usize) -> Result<f64> {
        self.shared_words.synchronize();
        let start = Instant::now();
        for _ in 0..rounds {
            self.next_round(stride);
            self.step().map(|copies| self.check(stride, copies))?;
        }
        self.shared_words.synchronize();
        Ok(nanoseconds(start) / rounds as f64)
    }

    /// The time of one round on rank 0, without making or checking its data.
    fn single(&mut self) -> Result<f64> {
        self.next_round(1);
        self.shared_words.synchronize();
        let start = Instant::now();
        let copies = self.step()?;
        let time = nanoseconds(start);
        self.check(LINE_WORDS, copies);
        Ok(time)
    }

    fn measure(&mut self) -> Result<f64> {
        let (size, messages_per_round) = (self.comm.size(), if self.step == Step::PingPong { 2 } else { 1 });
        self.chain(size, 1)?;
        let mut fit = [(BUDGET_NS / self.chain(size, 1)?) as usize];
        self.comm.broadcast(&mut fit, 0)?;
        let is_timed_singly = messages_per_round == 2 && size_of_val(&self.input[..]) > CHAIN_BYTES;
        let count = if is_timed_singly { fit[0].clamp(11, 1000) } else { BATCHES };
        let rounds = (fit[0] / BATCHES).min(50_000) / size * size + 2 * size;
        let samples =
            (0..count).map(|_| if is_timed_singly { self.single() } else { self.chain(rounds, LINE_WORDS) });
        let mut samples = samples.collect::<Result<Vec<_>>>()?;
        self.chain(size, 1)?;
        samples.sort_by(f64::total_cmp);
        Ok(samples[count / 2] / f64::from(messages_per_round))
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut world = Communicator::from_env()?;
    let mut shared_words = SharedWords::new(&mut world)?;
    for argument in std::env::args().skip(1) {
        let (name, bytes) = argument.split_once(':').ok_or("give CASE:BYTES")?;
        let step = match name {
            "pingpong" => Step::PingPong,
            "multicast" => Step::Multicast,
            "duplicate" => Step::Duplicate,
            "split" => Step::Split,
            "subgroup" => Step::Subgroup,
            "allreduce-world" | "allreduce-duplicate" => Step::Allreduce,
            "broadcast-world" | "broadcast-duplicate" => Step::Broadcast,
            _ => return Err(format!("unknown case {name}").into()),
        };
        let words = bytes.parse::<usize>()? / size_of::<u64>();
        let mut duplicate = name.ends_with("-duplicate").then(|| world.duplicate()).transpose()?;
        let (comm, before) = (duplicate.as_mut().unwrap_or(&mut world), shared_words.measure_core_latency());
        let time = Test {
            step,
            comm,
            shared_words: &shared_words,
            input: vec![0; words],
            output: vec![0; words],
            round: 0,
        }
        .measure()?;
        let after = shared_words.measure_core_latency();
        if world.rank() == 0 {
            println!("{name} {bytes} {time:.0} {before:.0} {after:.0}");
        }
    }
    Ok(world.close()?)
}
