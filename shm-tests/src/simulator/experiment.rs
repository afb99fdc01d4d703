//! The steady-state costs of one call.

use shmcoll::internals::{GroupInfo, Member, Pattern, Tuning, get_definition};
use shmcoll::raw::{Buffer, Call, Reducer, Span};
use shmcoll::{Algorithm, Collective, DataType, ReduceOp};

use super::{Action, Costs, Job, Model, Setup, Topology, Work};

/// Longer calls run only twice: slot reuse adds little to their cost, and a full ring pass takes minutes.
const SHORT_BYTES: usize = 256;

/// A collective on private buffers of `f32`, with rank 0 as its root.
#[derive(Clone, Copy, Debug)]
pub struct Experiment {
    pub collective: Collective,
    pub size: usize,
    /// One rank's block where there is one for each rank, and otherwise the whole vector.
    pub bytes: usize,
    /// Forced, or else selected.
    pub algorithm: Option<Algorithm>,
    /// Which of [`Self::list_candidates`] is selected.
    pub candidate_index: usize,
    pub hardware: Topology,
    /// Whether the ranks know the topology `hardware`.
    pub is_topology_known: bool,
    pub model: Model,
}

/// The algorithms that can run `collective`.
pub fn forced_algorithms(collective: Collective) -> impl Iterator<Item = Algorithm> {
    Algorithm::ALL.iter().copied().filter(move |algorithm| algorithm.serves(collective))
}

impl Experiment {
    /// The selected algorithm on [`Topology::CHIPLETS`].
    pub fn new(collective: Collective, size: usize, bytes: usize) -> Self {
        let (hardware, model) = (Topology::CHIPLETS, Model::DEFAULT);
        Self {
            collective,
            size,
            bytes,
            algorithm: None,
            candidate_index: 0,
            hardware,
            is_topology_known: true,
            model,
        }
    }

    /// The lengths of the send and receive buffers.
    pub fn lengths(&self) -> [usize; 2] {
        use Collective::*;
        let (one, all) = (self.bytes, self.bytes.saturating_mul(self.size));
        match self.collective {
            Gather | Allgather => [one, all],
            Scatter | ReduceScatter => [all, one],
            Alltoall => [all, all],
            _ => [one, one],
        }
    }

    fn setup(&self, forced: Option<Algorithm>) -> Setup {
        let mut setup = Setup::new(self.size);
        setup.topology = if self.is_topology_known { self.hardware } else { Topology::Unknown };
        (setup.hardware, setup.tuning.algorithm) = (Some((self.model, self.hardware)), forced);
        (setup.tuning.candidate_index, setup.tuning.runs_trials) = (self.candidate_index, false);
        setup.tuning.figures = self.model.get_figures(setup.tuning.figures);
        setup
    }

    /// The group and tuning of rank 0, and the inline capacity of its slots.
    fn describe_group(&self, forced: Option<Algorithm>) -> (GroupInfo, Tuning, usize) {
        let setup = self.setup(forced);
        let members = (0..self.size).map(|world| Member { world_rank: world, control_offset: 0 }).collect();
        let group = GroupInfo::new(0, 0, members, &setup.topology.places(self.size), false);
        let tuning = setup.tuning_for(&group);
        (group, tuning, setup.geometry.overflow_bytes)
    }

    /// The algorithm that runs if `forced` is asked for.
    pub fn select_algorithm(&self, forced: Option<Algorithm>) -> Algorithm {
        let ((group, tuning, capacity), definition) =
            (self.describe_group(forced), get_definition(self.collective));
        definition.find_only_algorithm(&tuning, self.bytes, capacity).unwrap_or_else(|| {
            let candidates =
                definition.list_candidates((self.collective, self.bytes), (&group, &tuning), capacity);
            candidates[self.candidate_index % candidates.len()].1.0
        })
    }

    /// The library's estimate and a description of each choice, fastest first. A hierarchical one has the fan-in of each
    /// level, followed by whether it splits, leads or replicates.
    pub fn list_candidates(&self) -> Vec<(f64, String)> {
        let ((group, tuning, capacity), call) =
            (self.describe_group(self.algorithm), (self.collective, self.bytes));
        let candidates = get_definition(self.collective).list_candidates(call, (&group, &tuning), capacity);
        let describe = |algorithm: Algorithm, pattern: Pattern| {
            if algorithm != Algorithm::Hierarchical {
                return algorithm.to_string();
            }
            let levels = &group.get_hierarchies().candidates[usize::from(pattern.hierarchy)].levels;
            let describe_level = |index: usize| match index {
                _ if index < pattern.splitting_count.into() => format!(" {}s", levels[index].fan_in),
                _ if index + usize::from(pattern.replicating_count) < levels.len() => {
                    format!(" {}l", levels[index].fan_in)
                }
                _ => format!(" {}r", levels[index].fan_in),
            };

            std::iter::once(algorithm.to_string()).chain((0..levels.len()).map(describe_level)).collect()
        };
        candidates
            .into_iter()
            .map(|(cost, (algorithm, pattern))| (cost, describe(algorithm, pattern)))
            .collect()
    }

    /// The maximum counts and the mean time over one pass of the slot ring, after a warm-up pass.
    pub fn measure_costs(&self) -> Costs {
        let setup = self.setup(self.algorithm);
        let (mut job, [sent, received]) = (Job::new(setup), self.lengths());
        let pass_length = if self.bytes <= SHORT_BYTES { setup.geometry.depth } else { 1 };
        // All ranks use the same two buffers, since the results do not matter.
        let call = self.call([sent, received].map(|len| job.buffer(&vec![0; len], false)));
        let costs = (0..2 * pass_length).map(|_| job.time(call, sent + received)).collect::<Vec<_>>();
        let total = costs[pass_length..].iter().copied().fold(Costs::default(), Costs::merge);
        Costs { time: total.time / pass_length as f64, ..total }
    }

    fn call(&self, buffers: [Span; 2]) -> Call {
        use Collective::*;
        let [send, receive] = buffers.map(Buffer::whole);
        let reduces = matches!(self.collective, Reduce | Allreduce | ReduceScatter | Scan | Exscan);
        let reducer = Reducer::builtin(DataType::F32, ReduceOp::Sum).ok().filter(|_| reduces);
        Call { send, receive, reducer, ..Call::new(self.collective, DataType::F32) }
    }
}

impl Job {
    /// Starts `call` on all ranks at once, and always steps the rank with the earliest clock. Each rank's
    /// buffers have `buffer_bytes`.
    fn time(&mut self, call: Call, buffer_bytes: usize) -> Costs {
        for world in 0..self.ranks.len() {
            let (work, check) = (Work::Collective(call), Box::new(|_: &_, _| ()));
            self.push(world, Action::Start { id: 0, group: 0, work, check });
            self.push(world, Action::WaitAll);
        }
        let machine = self.machine.clone();
        let cost_tracker = machine.cost_tracker.as_ref().expect("an experiment has hardware");
        let mut running: Vec<_> = (0..self.ranks.len()).collect();
        while !running.is_empty() {
            let next = cost_tracker.borrow_mut().next_rank(running.iter().copied());
            let world = next.unwrap_or_else(|| self.report_deadlock());
            if !self.ranks[world].step() {
                cost_tracker.borrow_mut().park(world);
            } else if self.ranks[world].has_exited() {
                running.retain(|&rank| rank != world);
            }
        }
        cost_tracker.borrow_mut().end_call(buffer_bytes)
    }
}
