//! The configuration of a job, and the exploration of every execution within its bounds.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use shmcoll::internals::Geometry;
use shmcoll::{Algorithm, Way};

use crate::view::Job;
use crate::{Rank, Wait};

const DEADLINE: Duration = Duration::from_secs(600);
/// The words allocated for the first execution, and the margin over the peak use for later ones.
const FIRST_WORDS: usize = 1024;
const SPARE_WORDS: usize = 128;
const STACK_WORDS: usize = 32 << 10;

/// Limits on how far an execution deviates from a non-preemptive, sequentially consistent one.
/// `SHMCOLL_LOOM_BOUNDS=PREEMPTIONS,STALE_LOADS` overrides it for all models.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// Context switches away from a runnable rank.
    pub preemptions: usize,
    /// Loads that miss a newer store.
    pub stale_loads: usize,
}

impl Bounds {
    fn from_env() -> Option<Self> {
        let text = std::env::var("SHMCOLL_LOOM_BOUNDS").ok()?;
        let parsed = text.split_once(',').and_then(|(preemptions, stale_loads)| {
            Some(Self {
                preemptions: preemptions.trim().parse().ok()?,
                stale_loads: stale_loads.trim().parse().ok()?,
            })
        });
        Some(parsed.expect("SHMCOLL_LOOM_BOUNDS is PREEMPTIONS,STALE_LOADS"))
    }
}

/// A minimal job. Tests override fields of [`TWO_RANKS`] or [`THREE_RANKS`].
#[derive(Clone, Copy, Debug)]
pub struct Model {
    pub ranks: usize,
    pub bounds: Bounds,
    /// The test runs once for each.
    pub waits: &'static [Wait],
    pub geometry: Geometry,
    /// The number of the first call.
    pub first_call: u64,
    /// Each rank's last-level cache, which shapes the trees.
    pub caches: [u32; 4],
    pub algorithm: Option<Algorithm>,
    pub way: Option<Way>,
    /// Payload bytes for one call.
    pub ring: usize,
    /// Bytes in each rank's pool.
    pub pool: usize,
    /// The initial number of recycled buffers per rank, and their length.
    pub recycled_buffers: (usize, usize),
    /// Cells in each inbox.
    pub inbox: usize,
    /// Unmatched bytes past which senders keep their payloads.
    pub unmatched: usize,
    /// The rank whose kernel copies fail.
    pub denied: Option<usize>,
}

/// Two ranks, whose call numbers wrap after the first.
pub const TWO_RANKS: Model = Model {
    ranks: 2,
    bounds: Bounds { preemptions: 2, stale_loads: 1 },
    waits: &[Wait::Spin, Wait::Sleep],
    geometry: Geometry { depth: 2, overflow_bytes: 0 },
    first_call: u64::MAX,
    caches: [0; 4],
    algorithm: Some(Algorithm::Flat),
    way: None,
    ring: 1024,
    pool: 2048,
    recycled_buffers: (0, 64),
    inbox: 2,
    unmatched: 1024,
    denied: None,
};

/// Three ranks.
pub const THREE_RANKS: Model =
    Model { ranks: 3, bounds: Bounds { preemptions: 1, stale_loads: 1 }, ..TWO_RANKS };

impl Model {
    /// With other [`Bounds`].
    pub const fn with_bounds(self, preemptions: usize, stale_loads: usize) -> Self {
        Self { bounds: Bounds { preemptions, stale_loads }, ..self }
    }

    /// For tests of components that do not wake their peers.
    pub const fn spinning(self) -> Self {
        Self { waits: &[Wait::Spin], ..self }
    }

    /// With a forced transfer method.
    pub const fn with_way(self, way: Way) -> Self {
        Self { way: Some(way), ..self }
    }

    /// With a forced algorithm.
    pub const fn with_algorithm(self, algorithm: Algorithm) -> Self {
        Self { algorithm: Some(algorithm), ..self }
    }

    /// Runs `body` on every rank, in every execution.
    pub fn check(self, body: impl Fn(&mut Rank) + Send + Sync + 'static) {
        self.check_after(|_| (), move |rank, ()| body(rank));
    }

    /// As [`Self::check`], with the result of `prepare`, which happens before any rank starts.
    pub fn check_after<T: Copy + 'static>(
        self,
        prepare: fn(&mut [Rank]) -> T,
        body: impl Fn(&mut Rank, T) + Send + Sync + 'static,
    ) {
        let model = Self { bounds: Bounds::from_env().unwrap_or(self.bounds), ..self };
        let body = Arc::new(body);
        let start: Start = Arc::new(move |ranks| {
            let (prepared, body) = (prepare(ranks), body.clone());
            Rc::new(move |rank| body(rank, prepared))
        });
        within_deadline(Box::new(move || {
            // Loom chooses which rank starts only if it may preempt.
            let starters = if model.bounds.preemptions == 0 { model.ranks } else { 1 };
            for &wait in model.waits {
                (0..starters).for_each(|starter| model.explore(wait, starter, start.clone()));
            }
        }));
    }

    fn explore(self, wait: Wait, starter: usize, start: Start) {
        let mut builder = loom::model::Builder::new();
        (builder.preemption_bound, builder.max_branches) = (Some(self.bounds.preemptions), 20_000);
        let (executions, most_words) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
        let counter = executions.clone();
        builder.check(move || {
            let is_first = counter.fetch_add(1, Relaxed) == 0;
            let words = if is_first { FIRST_WORDS } else { most_words.load(Relaxed) + SPARE_WORDS };
            let job = Job::new(self, wait, words);
            let mut ranks: Vec<_> = (0..self.ranks).map(|rank| Rank::new(&self, job.clone(), rank)).collect();
            let body = start(&mut ranks);
            job.arena.record_changes();
            ranks.rotate_left(starter);
            for mut rank in ranks {
                let (body, most_words) = (body.clone(), most_words.clone());
                spawn(move || {
                    body(&mut rank);
                    most_words.fetch_max(rank.memory.arena().words_used(), Relaxed);
                });
            }
        });
        println!("{wait:?}: {} executions", executions.load(Relaxed));
    }
}

/// Prepares the ranks of one execution, and returns what each of them runs.
type Start = Arc<dyn Fn(&mut [Rank]) -> Rc<dyn Fn(&mut Rank)> + Send + Sync>;

/// Starts a loom thread with a stack on which a panic can be reported.
fn spawn(body: impl FnOnce() + 'static) {
    struct Local(Box<dyn FnOnce()>);
    // SAFETY: loom runs all its threads on the OS thread that spawns them.
    unsafe impl Send for Local {}
    let local = Local(Box::new(body));
    let builder = loom::thread::Builder::new().stack_size(STACK_WORDS);
    builder.spawn(move || ({ local }.0)()).expect("loom starts a thread");
}

fn within_deadline(work: Box<dyn FnOnce() + Send>) {
    let (running, ended) = channel::<()>();
    let worker = std::thread::spawn(move || {
        let _running = running;
        work();
    });
    assert!(ended.recv_timeout(DEADLINE) != Err(RecvTimeoutError::Timeout), "the model passed its deadline");
    worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}
