//! Measures a machine's figures between one pair of ranks per [`Distance`].
//!
//! The whole result is one word of the header. Each pair adds its figures, and the first rank to see them all,
//! or to time out, seals the word. A sealed word never changes, so all ranks decode the same values whichever
//! of them is late or dead.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use super::FIGURES;
use crate::ops::{MachineFigures, Tuning};
use crate::segment::{Place, Segment};
use crate::topology::Distance;
use crate::transport::layout::rank;

/// The longest time that a joining rank spends on the measurement.
const JOIN_TIMEOUT: Duration = Duration::from_millis(1);
/// Each figure is the median of this many samples.
const SAMPLE_COUNT: usize = 5;
/// The round trips in one sample of the latency.
const ROUND_TRIP_COUNT: u32 = 8;
/// The bytes in one sample of a bandwidth.
const COPY_BYTES: usize = super::LONG_CHUNK_BYTES;

/// A field holds a figure in units of 1/`FIELD_SCALE` of its default, or 0 if it was not measured. Its range
/// clamps the figure to between a quarter of the default and 8 times the default.
const FIELD_BITS: usize = 9;
const FIELD_SCALE: f64 = 64.0;
const FIELD_MIN: u64 = 16;
const FIELD_MAX: u64 = (1 << FIELD_BITS) - 1;
const SEALED: u64 = 1 << 63;

/// A figure that can be measured.
#[derive(Clone, Copy)]
pub enum Figure {
    LatencyNs(Distance),
    ReadGbs(Distance),
    LocalGbs,
}

impl Figure {
    pub fn get_default(self) -> f64 {
        match self {
            Self::LatencyNs(distance) => FIGURES.latency_ns[distance as usize],
            Self::ReadGbs(distance) => FIGURES.read_gbs[distance as usize],
            Self::LocalGbs => FIGURES.local_gbs,
        }
    }

    fn get_shift(self) -> usize {
        FIELD_BITS
            * match self {
                Self::LatencyNs(distance) => distance as usize,
                Self::ReadGbs(distance) => 3 + distance as usize,
                Self::LocalGbs => 6,
            }
    }

    fn encode(self, value: f64) -> u64 {
        let field = (value / self.get_default() * FIELD_SCALE).round() as u64;
        field.clamp(FIELD_MIN, FIELD_MAX) << self.get_shift()
    }
}

/// Measured figures, in the format of the header's word.
#[derive(Clone, Copy, Default)]
pub struct Measurement(pub u64);

impl Measurement {
    /// The value of `figure`, if it was measured.
    pub fn get_value(self, figure: Figure) -> Option<f64> {
        self.get_ratio(figure).map(|ratio| ratio * figure.get_default())
    }

    fn get_ratio(self, figure: Figure) -> Option<f64> {
        let field = self.0 >> figure.get_shift() & FIELD_MAX;
        (field != 0).then(|| field as f64 / FIELD_SCALE)
    }

    fn to_figures(self) -> MachineFigures {
        let get_value = |figure| self.get_value(figure).unwrap_or(figure.get_default());
        let [_, far, remote] = DISTANCES.map(|distance| self.get_ratio(Figure::ReadGbs(distance)));
        // If each node has one cache, the link of a cache carries only remote reads.
        let link_ratios = [far.or(remote), remote];
        MachineFigures {
            latency_ns: DISTANCES.map(Figure::LatencyNs).map(get_value),
            read_gbs: DISTANCES.map(Figure::ReadGbs).map(get_value),
            local_gbs: get_value(Figure::LocalGbs),
            link_gbs: [0, 1].map(|index| FIGURES.link_gbs[index] * link_ratios[index].unwrap_or(1.0)),
            ..FIGURES
        }
    }
}

const DISTANCES: [Distance; 3] = [Distance::Near, Distance::Far, Distance::Remote];

/// The indices of two ranks or CPUs at `distance`. The reader takes the times.
#[derive(Clone, Copy)]
pub struct Pair {
    pub distance: Distance,
    pub reader: usize,
    pub writer: usize,
}

/// One pair of indices into `places` for each distance that occurs, nearest first.
pub fn select_pairs(places: &[Place]) -> Vec<Pair> {
    // The first and last index of each cache, since adjacent ranks may be hardware threads of one core.
    let mut bounds = BTreeMap::new();
    for (index, place) in places.iter().enumerate() {
        bounds.entry((place.node, place.cache)).or_insert((index, index)).1 = index;
    }
    let find_pair = |distance| {
        let list_pairs =
            |&(reader, _): &_| bounds.values().map(move |&(_, writer)| Pair { distance, reader, writer });
        bounds.values().flat_map(list_pairs).find(|&Pair { reader, writer, .. }| {
            reader != writer && Distance::between(places[reader], places[writer]) == distance
        })
    };
    DISTANCES.into_iter().filter_map(find_pair).collect()
}

impl Tuning {
    /// The tuning of the job that has just joined in `segment`. Every rank calls it, before any other use of
    /// the segment, and gets the same figures and cache size.
    pub fn for_job(segment: &Segment) -> Self {
        let mut tuning = Self::new(segment.size(), segment.oversubscribed(), segment.kernel_copy());
        let places: Vec<_> = (0..tuning.size).map(|rank| segment.get_place(rank)).collect();
        if tuning.size <= 2
            || tuning.oversubscribed
            || places.iter().any(|place| place.cache == Place::UNKNOWN)
        {
            return tuning;
        }
        if let Some(cache_bytes) = segment.get_cache_bytes() {
            tuning.cache_bytes = cache_bytes;
            tuning.ranks_per_cache = places.iter().filter(|&&place| place == places[0]).count();
        }
        if tuning.has_cost_model() {
            tuning.figures = measure_figures(segment, &select_pairs(&places), JOIN_TIMEOUT).to_figures();
        }
        tuning
    }
}

/// Returns within about `timeout`, with the same result on all ranks. A segment allows one measurement, which
/// must precede this rank's first call because it overwrites the staging pool.
pub fn measure_figures(segment: &Segment, pairs: &[Pair], timeout: Duration) -> Measurement {
    let (deadline, offset) = (Instant::now() + timeout, segment.get_figures_offset());
    let result = segment.word(offset);
    let is_final = |word| {
        let is_measured =
            |pair: &Pair| Measurement(word).get_ratio(Figure::LatencyNs(pair.distance)).is_some();
        word & SEALED != 0 || pairs.iter().all(is_measured)
    };
    for (index, pair) in pairs.iter().enumerate() {
        if ![pair.reader, pair.writer].contains(&segment.rank()) || is_final(result.load(Relaxed)) {
            continue;
        }
        let counter = segment.word(segment.get_ping_pong_offset(pair.distance as usize));
        let mut probe = Probe { segment, counter, sequence: 0, deadline };
        // Nonzero data, since some processors elide stores of zeros.
        probe.fill_source(u64::MAX);
        if segment.rank() == pair.writer {
            probe.run_writer();
        } else if let Some(fields) = probe.run_reader(pair, index == 0) {
            let _ = result.try_update(Relaxed, Relaxed, |word| (word & SEALED == 0).then_some(word | fields));
        }
        // The pool must be zero before its first use.
        probe.fill_source(0);
        probe.copy_from_source();
    }
    while let word = result.load(Relaxed)
        && !is_final(word)
        && let Some(remaining) = deadline.checked_duration_since(Instant::now())
    {
        segment.futex_wait(offset, word, remaining);
    }
    let word = result.fetch_or(SEALED, Relaxed);
    if word & SEALED == 0 {
        segment.futex_wake(offset);
    }
    Measurement(word & !SEALED)
}

/// One rank's side of a pair. It writes only `counter` and its own pool, which starts with a destination and a
/// source buffer, so a rank that resumes after its partner's timeout corrupts nothing. Methods return `None`
/// after `deadline`.
struct Probe<'a> {
    segment: &'a Segment,
    /// The reader stores odd values, and the writer replies with even ones.
    counter: &'a AtomicU64,
    sequence: u64,
    deadline: Instant,
}

impl Probe<'_> {
    /// Returns the encoded figures.
    fn run_reader(&mut self, pair: &Pair, includes_local: bool) -> Option<u64> {
        self.send_request()?;
        let batch_ns = sample_median(|| {
            let start = Instant::now();
            (0..ROUND_TRIP_COUNT).try_for_each(|_| self.send_request()).map(|()| start.elapsed())
        })?;
        let read_ns = sample_median(|| {
            self.send_request()?;
            Some(self.time_copy(self.get_pool_offset(pair.writer)))
        })?;
        // The writer must not clear its buffer during the last read.
        self.send_request()?;
        let mut fields = Figure::LatencyNs(pair.distance).encode(batch_ns / f64::from(2 * ROUND_TRIP_COUNT))
            | Figure::ReadGbs(pair.distance).encode(COPY_BYTES as f64 / read_ns);
        if includes_local {
            let local_ns = sample_median(|| Some(self.copy_from_source()))?;
            fields |= Figure::LocalGbs.encode(COPY_BYTES as f64 / local_ns);
        }
        Some(fields)
    }

    fn run_writer(&mut self) -> Option<()> {
        for _ in 0..1 + SAMPLE_COUNT * ROUND_TRIP_COUNT as usize {
            self.serve_request(|_| {})?;
        }
        for _ in 0..SAMPLE_COUNT {
            self.serve_request(|probe| _ = probe.copy_from_source())?;
        }
        self.serve_request(|_| {})
    }

    /// Sends a request to the writer, and waits for its reply.
    fn send_request(&mut self) -> Option<()> {
        self.sequence += 2;
        self.counter.store(self.sequence - 1, Release);
        self.wait_for_counter(self.sequence)
    }

    fn serve_request(&mut self, handle: impl FnOnce(&Self)) -> Option<()> {
        self.sequence += 2;
        self.wait_for_counter(self.sequence - 1)?;
        handle(self);
        self.counter.store(self.sequence, Release);
        Some(())
    }

    /// Spins without a pause instruction and rarely reads the clock, since both would add to the latency.
    fn wait_for_counter(&self, expected: u64) -> Option<()> {
        while !(0..4096).any(|_| self.counter.load(Acquire) == expected) {
            self.deadline.checked_duration_since(Instant::now())?;
        }
        Some(())
    }

    fn get_pool_offset(&self, rank: usize) -> usize {
        self.segment.rank_area(rank) + rank::POOL
    }

    fn get_source_offset(&self) -> usize {
        self.get_pool_offset(self.segment.rank()) + COPY_BYTES
    }

    fn fill_source(&self, value: u64) {
        let start = self.get_source_offset();
        (start..start + COPY_BYTES)
            .step_by(8)
            .for_each(|offset| self.segment.word(offset).store(value, Relaxed));
    }

    fn copy_from_source(&self) -> Duration {
        self.time_copy(self.get_source_offset())
    }

    /// Copies the bytes at `source_offset` to this rank's destination buffer.
    fn time_copy(&self, source_offset: usize) -> Duration {
        let offsets = [self.get_pool_offset(self.segment.rank()), source_offset];
        let [destination, source] = offsets.map(|offset| self.segment.span(offset, COPY_BYTES));
        let start = Instant::now();
        destination.copy_from(source);
        start.elapsed()
    }
}

/// The median of the samples, in nanoseconds.
fn sample_median(mut take_sample: impl FnMut() -> Option<Duration>) -> Option<f64> {
    let mut samples = [Duration::ZERO; SAMPLE_COUNT];
    for sample in &mut samples {
        *sample = take_sample()?;
    }
    samples.sort_unstable();
    Some(samples[SAMPLE_COUNT / 2].as_nanos() as f64)
}

#[cfg(test)]
mod tests {
    use nix::sys::signal::{Signal, raise};

    use super::*;
    use crate::testing::isolate;
    use crate::{Communicator, InPlace, Options, ReduceOp};

    /// Two ranks per cache, and two caches per node.
    fn get_place(rank: usize) -> Place {
        Place { cache: rank as u32 / 2, node: rank as u32 / 4 }
    }

    /// Runs `work` on four ranks, whose join measures nothing, with one pair at each distance.
    fn spawn_with_pairs(work: impl Fn(&mut Communicator, &[Pair]) -> u64) -> Vec<crate::Result<u64>> {
        let pairs = select_pairs(&[0, 1, 2, 4].map(get_place));
        Options::new().crowded(true).spawn(4, |mut comm| work(&mut comm, &pairs)).unwrap()
    }

    #[test]
    fn each_distance_that_occurs_gets_one_pair() {
        let select = |ranks: &[usize]| -> Vec<_> {
            let pairs = select_pairs(&ranks.iter().copied().map(get_place).collect::<Vec<_>>());
            pairs.iter().map(|pair| (pair.distance as usize, pair.reader, pair.writer)).collect()
        };
        assert_eq!(select(&[0]), []);
        assert_eq!(select(&[0, 0, 0]), [(0, 0, 2)]);
        assert_eq!(select(&[0, 2, 4, 5]), [(0, 2, 3), (1, 0, 1), (2, 0, 3)]);
    }

    #[test]
    fn figures_are_clamped_and_unmeasured_ones_keep_their_defaults() {
        assert_eq!(format!("{:?}", Measurement(0).to_figures()), format!("{FIGURES:?}"));
        let far = Distance::Far;
        let word = Figure::ReadGbs(far).encode(0.0) | Figure::LocalGbs.encode(f64::INFINITY);
        let figures = Measurement(word).to_figures();
        assert_eq!((word & SEALED, figures.latency_ns), (0, FIGURES.latency_ns));
        assert_eq!(figures.read_gbs[1], FIGURES.read_gbs[1] / 4.0);
        assert_eq!(figures.link_gbs, [FIGURES.link_gbs[0] / 4.0, FIGURES.link_gbs[1]]);
        assert_eq!((figures.local_gbs / FIGURES.local_gbs).round(), 8.0);
    }

    #[test]
    fn all_ranks_get_every_figure_and_the_pool_is_left_zero() {
        isolate(|| {
            let words = spawn_with_pairs(|comm, pairs| {
                let segment = comm.get_segment();
                let measurement = measure_figures(segment, pairs, Duration::from_secs(50));
                let pool = segment.rank_area(comm.rank()) + rank::POOL;
                let mut offsets = (pool..pool + 2 * COPY_BYTES).step_by(8);
                assert!(offsets.all(|offset| segment.word(offset).load(Relaxed) == 0));
                measurement.0
            });
            let word = words[0].clone().unwrap();
            assert_eq!(words, vec![Ok(word); 4]);
            assert!((0..7).all(|index| word >> (index * FIELD_BITS) & FIELD_MAX != 0), "{word:#x}");
        });
    }

    #[test]
    fn a_late_or_dead_partner_leaves_the_defaults_on_all_ranks() {
        isolate(|| {
            let words = spawn_with_pairs(|comm, pairs| {
                let segment = comm.get_segment();
                if comm.rank() == 3 {
                    raise(Signal::SIGKILL).unwrap();
                }
                while comm.rank() == 2 && segment.word(segment.get_figures_offset()).load(Relaxed) < SEALED {
                    std::thread::sleep(Duration::from_millis(1));
                }
                measure_figures(segment, pairs, Duration::from_millis(50)).0
            });
            let word = words[0].clone().unwrap();
            assert_eq!(words[..3], vec![Ok(word); 3]);
            let figures = Measurement(word).to_figures();
            assert_eq!(figures.latency_ns[1..], FIGURES.latency_ns[1..]);
            assert_eq!(figures.link_gbs, FIGURES.link_gbs);
        });
    }

    #[test]
    fn only_pinned_jobs_of_over_eight_ranks_with_a_cpu_each_measure_and_their_ranks_agree() {
        let pinned = Options::new().crowded(false).topology(get_place);
        let unpinned = pinned.clone().topology(|_| Place { cache: Place::UNKNOWN, node: 0 });
        let crowded = pinned.clone().crowded(true);
        let check_job = |comm: &mut Communicator, is_measured: bool| {
            let (segment, tuning) = (comm.get_segment(), comm.get_tuning());
            assert_eq!(segment.word(segment.get_figures_offset()).load(Relaxed) >= SEALED, is_measured);
            let mut sums = vec![1u32; 100_000];
            comm.allreduce(InPlace, &mut sums[..], ReduceOp::Sum).unwrap();
            assert!(sums.iter().all(|&sum| sum as usize == comm.size()));
            format!("{:?} {}", tuning.figures, tuning.cache_bytes)
        };
        isolate(|| {
            for (options, size, is_measured) in
                [(&pinned, 9, true), (&pinned, 8, false), (&unpinned, 9, false), (&crowded, 9, false)]
            {
                let results = options.spawn(size, |mut host| {
                    let rank = host.rank();
                    let embedded = options.embed(rank, size, |send, receive| host.allgather(send, receive));
                    let named = options.join(&format!("figures {}", nix::unistd::getppid()), rank, size);
                    [host, embedded.unwrap(), named.unwrap()]
                        .map(|mut comm| check_job(&mut comm, is_measured))
                });
                let results: Vec<_> = results.unwrap().into_iter().map(Result::unwrap).collect();
                assert!(results.iter().all(|result| *result == results[0]), "{results:?}");
            }
        });
    }
}
