//! A simulated job, and the seeded order in which its ranks are stepped.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use shmcoll::Place;
use shmcoll::internals::layout::{control, rank};
use shmcoll::internals::{
    Channel, Geometry, GroupInfo, Member, OperationTable, RECYCLED_BUFFER_BYTES, SharedMemory, Tuning, inbox,
};
use shmcoll::raw::Span;

use super::memory::{Machine, poison};
use super::rank::Rank;
use super::{Action, Events, Model, Topology, View, fill};

/// Aborts a livelocked job.
const DEADLINE: Duration = Duration::from_secs(300);

/// The configuration of a job, apart from its programs.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub seed: u64,
    pub size: usize,
    /// The topology that the ranks see.
    pub topology: Topology,
    /// The machine on which costs are counted, if they are.
    pub hardware: Option<(Model, Topology)>,
    pub tuning: Tuning,
    pub geometry: Geometry,
    pub first_call: u64,
    /// A multiple of 512.
    pub pool_bytes: usize,
    /// The initial number of recycled buffers per rank, and their length.
    pub recycled_buffers: (usize, usize),
    pub inbox_depth: usize,
    pub unmatched_bytes: usize,
    /// The probability that a kernel copy is denied.
    pub denial_probability: f64,
    /// The probability that a step without progress moves the rank towards sleep.
    pub sleep_probability: f64,
}

impl Setup {
    /// The settings of a job with a CPU for each rank and no kernel copy. None depends on the host.
    pub fn new(size: usize) -> Self {
        Self {
            seed: 0,
            size,
            topology: Topology::Unknown,
            hardware: None,
            tuning: Tuning { fast_rep_movsb: false, ..Tuning::new(size, false, false) },
            geometry: Geometry::WORLD,
            first_call: 1,
            pool_bytes: rank::RECYCLED_BUFFERS - rank::POOL,
            recycled_buffers: (
                ((4 << 20) - rank::RECYCLED_BUFFERS) / RECYCLED_BUFFER_BYTES,
                RECYCLED_BUFFER_BYTES,
            ),
            inbox_depth: inbox::select_depth(size),
            unmatched_bytes: 8 << 20,
            denial_probability: 0.0,
            sleep_probability: 0.0,
        }
    }

    pub(super) fn tuning_for(&self, group_info: &GroupInfo) -> Tuning {
        Tuning { size: group_info.size(), interleaved: group_info.interleaved, ..self.tuning }
    }
}

/// How often a rank is stepped in one scheduler pass.
#[derive(Clone, Copy, PartialEq)]
enum SchedulingMode {
    /// One step.
    Even,
    /// Steps until it has to wait.
    Racing,
    /// One step, and only once the other ranks are blocked.
    Lagging,
}

/// Ranks, their groups and their programs. Group 0 is the world.
pub struct Job {
    pub(super) machine: Rc<Machine>,
    pub(super) ranks: Vec<Rank>,
    setup: Setup,
    groups: usize,
}

impl Job {
    pub fn new(setup: Setup) -> Self {
        let machine = Rc::new(Machine::new(&setup));
        let views: Vec<_> = (0..setup.size).map(|world| View::new(machine.clone(), &setup, world)).collect();
        let member =
            |world| Member { world_rank: world, control_offset: views[0].get_rank_area(world) + rank::WORLD };
        let groups = form_group(&setup, &views[0], 0, (0..setup.size).map(member).collect());
        let ranks = views.into_iter().zip(groups).map(|(view, group)| {
            let mut rank = Rank::new(view, setup.first_call);
            rank.groups.insert(0, group);
            rank
        });
        Self { ranks: ranks.collect(), machine, setup, groups: 1 }
    }

    /// Makes a group of these ranks of the world, in this order, and returns its number.
    pub fn add_group(&mut self, worlds: &[usize]) -> usize {
        let control = || self.machine.allocate_range(self.setup.geometry.control_bytes(), true).0;
        let members =
            worlds.iter().map(|&world| Member { world_rank: world, control_offset: control() }).collect();
        for (&world, group) in
            worlds.iter().zip(form_group(&self.setup, &self.ranks[0].view, self.groups, members))
        {
            self.ranks[world].groups.insert(self.groups, group);
        }
        self.groups += 1;
        self.groups - 1
    }

    /// Applies `change` to the tuning of rank `world` in all its existing groups.
    pub fn tune(&mut self, world: usize, change: impl Fn(&mut Tuning)) {
        self.ranks[world].groups.values_mut().for_each(|group| change(&mut group.tuning));
    }

    /// A buffer that holds `bytes`, in the shared heap or in private memory. It lasts as long as the job.
    pub fn buffer(&self, bytes: &[u8], shared: bool) -> Span {
        let (_, span) = self.machine.allocate_range(bytes.len(), shared);
        fill(span, bytes);
        span
    }

    /// Poisons a buffer that was returned to its owner, so that a late reader gets wrong bytes.
    pub fn poison_buffer(buffer: Span) {
        poison(buffer);
    }

    /// Appends to the program of a rank of the world.
    pub fn push(&mut self, world: usize, action: Action) {
        self.ranks[world].program.push_back(action);
    }

    pub fn events(&self) -> &Events {
        &self.machine.events
    }

    /// Runs all programs to completion. Panics on an error, a deadlock, a leaked staging buffer,
    /// or a recycled buffer that is lost or has two owners.
    pub fn run(&mut self) {
        self.ranks.iter_mut().for_each(|rank| rank.program.push_back(Action::WaitAll));
        let (mut rng, started) = (Rng::with_seed(self.setup.seed), Instant::now());
        let mut order: Vec<_> = (0..self.ranks.len()).map(|world| (world, SchedulingMode::Even)).collect();
        let mut passes_left = 0;
        while !order.is_empty() {
            assert!(started.elapsed() < DEADLINE, "livelock");
            if passes_left == 0 {
                let (racing, lagging) =
                    [(0.0, 0.0), (1.0, 0.0), (0.3, 0.0), (0.0, 0.3), (0.7, 0.3)][rng.usize(..5)];
                for (_, mode) in &mut order {
                    *mode = match rng.f64() {
                        draw if draw < racing => SchedulingMode::Racing,
                        draw if draw < racing + lagging => SchedulingMode::Lagging,
                        _ => SchedulingMode::Even,
                    };
                }
                passes_left = 1 << rng.u32(..9);
            }
            rng.shuffle(&mut order);
            if !self.run_pass(&order, false, &mut rng) && !self.run_pass(&order, true, &mut rng) {
                self.report_deadlock();
            }
            order.retain(|&(world, _)| !self.ranks[world].has_exited());
            passes_left -= 1;
        }
        for rank in &self.ranks {
            assert!(
                rank.view.has_no_staging_buffers(rank.world()),
                "rank {} leaked a staging buffer",
                rank.world().rank
            );
        }
        let mut held: Vec<_> = self.ranks.iter().flat_map(|rank| rank.view.recycled_buffers()).collect();
        held.sort_unstable();
        assert_eq!(
            held.len(),
            self.setup.size * self.setup.recycled_buffers.0,
            "total number of recycled buffers"
        );
        assert!(held.windows(2).all(|pair| pair[0] != pair[1]), "a recycled buffer has two owners: {held:?}");
    }

    /// Steps the lagging ranks, or else the others. Returns whether any made progress.
    fn run_pass(&mut self, order: &[(usize, SchedulingMode)], lagging: bool, rng: &mut Rng) -> bool {
        let mut moved = false;
        for &(world, mode) in order.iter().filter(|(_, mode)| (*mode == SchedulingMode::Lagging) == lagging) {
            let rank = &mut self.ranks[world];
            for _ in 0..if mode == SchedulingMode::Racing { 10_000 } else { 1 } {
                if rank.has_exited() || self.machine.asleep[world].get() {
                    break;
                }
                if !rank.step() {
                    if rng.f64() < self.setup.sleep_probability {
                        rank.step_towards_sleep();
                    }
                    break;
                }
                moved = true;
            }
        }
        moved
    }

    pub(super) fn report_deadlock(&mut self) -> ! {
        let stuck: Vec<_> =
            self.ranks.iter_mut().filter(|rank| !rank.has_exited()).map(Rank::describe).collect();
        let would_move = self.ranks.iter_mut().position(|rank| !rank.has_exited() && rank.step());
        let cause = would_move.map_or("deadlock".into(), |world| format!("lost wake-up of rank {world}"));
        panic!("{cause}; {} ranks are blocked:\n{}", stuck.len(), stuck[..stuck.len().min(16)].join("\n"));
    }
}

/// Each member's state for a new group.
fn form_group(setup: &Setup, view: &View, id: usize, members: Box<[Member]>) -> Vec<OperationTable> {
    let (world_places, size) = (setup.topology.places(setup.size), members.len());
    let places: Vec<Place> = members.iter().map(|member| world_places[member.world_rank]).collect();
    let create_member_state = |rank: usize| {
        Channel::init_ring(
            members[rank].control_offset + control::RING,
            setup.geometry,
            setup.first_call,
            |at, value| view.machine.preset(at, value),
        );
        let group_info =
            Arc::new(GroupInfo::new(id as u64, rank, members.clone(), &places, setup.tuning.oversubscribed));
        let channel = Channel::new_main(&group_info, setup.geometry, setup.first_call);
        OperationTable::new(group_info, channel, setup.tuning)
    };
    (0..size).map(create_member_state).collect()
}
