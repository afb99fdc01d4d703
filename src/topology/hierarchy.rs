//! Nested groups of ranks that follow the caches and NUMA nodes.
//!
//! Ranks are listed in some order, and a *domain* is a range of positions in it. Level 0 has a domain for each
//! rank, and the top level has one for all. Reductions need rank order; other collectives sort ranks by location.

use std::iter::successors;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use crate::buffer::Layout;
use crate::segment::Place;

/// The fan-ins to choose from, within a cache and above it.
const NEAR_RADICES: [usize; 4] = [2, 4, 8, 16];
const FAR_RADICES: [usize; 4] = [2, 4, 8, 32];
/// The assumed ranks per cache where they are not pinned.
const UNKNOWN_CACHE_SIZE: usize = 8;

/// How far apart two ranks are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Distance {
    /// In one cache.
    Near,
    /// In one NUMA node, or unknown.
    Far,
    Remote,
}

impl Distance {
    pub fn between(a: Place, b: Place) -> Self {
        match (a.node == b.node, a.cache == b.cache && a.cache != Place::UNKNOWN) {
            (true, true) => Self::Near,
            (true, false) => Self::Far,
            (false, _) => Self::Remote,
        }
    }
}

/// An order of the ranks.
pub struct RankOrder {
    pub ranks: Box<[u16]>,
    pub positions: Box<[u16]>,
    /// The blocks of a buffer in this order, unless it is rank order.
    pub layout: Option<Arc<Layout>>,
}

impl RankOrder {
    /// Sorts `size` ranks by `get_key`, and then by rank.
    pub fn new<K: Ord>(size: usize, get_key: impl Fn(usize) -> K) -> Self {
        let (mut ranks, mut positions): (Box<[u16]>, _) = ((0..size as u16).collect(), vec![0; size]);
        ranks.sort_by_key(|&rank| get_key(rank.into()));
        (0..).zip(&ranks).for_each(|(position, &rank)| positions[usize::from(rank)] = position);
        let make_layout = || Arc::new(Layout::blocks(ranks.iter().map(|&rank| (rank.into(), 1))));
        Self { layout: (!ranks.is_sorted()).then(make_layout), ranks, positions: positions.into() }
    }
}

/// The domains of one level above 0, with their maxima.
#[derive(PartialEq)]
pub struct Level {
    /// Each domain's first position and first child, and then the ends of both.
    bounds: Box<[(u16, u16)]>,
    pub fan_in: usize,
    pub rank_count: usize,
    pub distance: Distance,
    /// The [aligned blocks](list_aligned_blocks) in a child.
    pub block_count: usize,
    /// If this level and those below it split the data: the slices that a rank owns, and the transfers that it reads.
    pub slices_per_rank: usize,
    pub reads_per_rank: usize,
}

/// A tree of domains.
pub struct Hierarchy {
    pub order: Arc<RankOrder>,
    /// From level 1. There is at least one.
    pub levels: Vec<Level>,
    slice_order: OnceLock<(RankOrder, Vec<usize>)>,
}

impl Hierarchy {
    /// Each of `tiers` joins consecutive domains up to its distance apart, about `radix` at a time.
    fn new(order: Arc<RankOrder>, places: &[Place], tiers: impl Iterator<Item = (Distance, usize)>) -> Self {
        let size = places.len();
        let get_distance = |position: usize| {
            Distance::between(
                places[usize::from(order.ranks[position - 1])],
                places[usize::from(order.ranks[position])],
            )
        };
        // Each domain's positions, and the slices per rank in it.
        let mut domains: Vec<_> = (0..size).map(|position| (position..position + 1, 1)).collect();
        let mut levels = Vec::new();
        for (max_distance, radix) in tiers {
            let is_joined =
                |_: &_, (next, _): &(Range<usize>, usize)| get_distance(next.start) <= max_distance;
            let mut span = domains.iter().map(|(positions, _)| positions.len()).fold(1, usize::max);
            while domains.chunk_by(is_joined).any(|run| run.len() > 1) {
                span *= radix;
                let mut families = Vec::new();
                for run in domains.chunk_by(is_joined) {
                    // Cuts at multiples of `span` keep reductions aligned. A small remainder is not worth a level.
                    if run.len() <= radix + radix / 2 {
                        families.push(run);
                    } else {
                        families.extend(
                            run.chunk_by(|a, b| a.0.start / span == b.0.start / span)
                                .flat_map(|all| all.chunks(radix)),
                        );
                    }
                }
                if families.len() < domains.len() {
                    let (level, parents) = Level::new(&families, size, get_distance);
                    levels.push(level);
                    domains = parents;
                }
            }
        }
        levels.extend(levels.is_empty().then(|| Level::new(&[&domains], size, get_distance).0));
        Self { order, levels, slice_order: OnceLock::new() }
    }

    /// The level `number`, from 1.
    #[inline]
    pub fn get_level(&self, number: usize) -> &Level {
        &self.levels[number - 1]
    }

    /// The positions in domain `index` of `level`.
    #[inline]
    pub fn get_positions(&self, level: usize, index: usize) -> Range<usize> {
        let get_start =
            |index: usize| if level == 0 { index } else { self.get_level(level).bounds[index].0.into() };
        get_start(index)..get_start(index + 1)
    }

    /// The indices of its children.
    #[inline]
    pub fn get_children(&self, level: usize, index: usize) -> Range<usize> {
        let bounds = &self.get_level(level).bounds;
        bounds[index].1.into()..bounds[index + 1].1.into()
    }

    /// If all levels split the data: the ranks in the order of the first slices that they own at the top, and those
    /// slices.
    pub fn get_slice_order(&self) -> &(RankOrder, Vec<usize>) {
        self.slice_order.get_or_init(|| {
            let find_slice = |&position: &u16| {
                (1..=self.levels.len()).fold(0, |slice, level| {
                    let first_child =
                        self.get_children(level, self.find_domain(level, position.into())).start;
                    slice * self.get_level(level).fan_in + self.find_domain(level - 1, position.into())
                        - first_child
                })
            };
            let mut slices: Vec<usize> = self.order.positions.iter().map(find_slice).collect();
            let order = RankOrder::new(slices.len(), |rank| slices[rank]);
            slices.sort_unstable();
            (order, slices)
        })
    }

    /// The index of the domain of `level` that contains `position`.
    #[inline]
    pub fn find_domain(&self, level: usize, position: usize) -> usize {
        match level {
            0 => position,
            _ => {
                self.get_level(level).bounds.partition_point(|&(start, _)| usize::from(start) <= position) - 1
            }
        }
    }
}

impl Level {
    /// The level whose domains are `families`, and those domains. `get_distance` is to the previous position.
    fn new(
        families: &[&[(Range<usize>, usize)]],
        size: usize,
        get_distance: impl Fn(usize) -> Distance,
    ) -> (Self, Vec<(Range<usize>, usize)>) {
        let fan_in = families.iter().map(|children| children.len()).fold(1, usize::max);
        let (mut bounds, mut parents, mut distance) = (vec![(0, 0)], Vec::new(), Distance::Near);
        let [mut rank_count, mut block_count, mut slices_per_rank, mut reads_per_rank] = [1; 4];
        for children in families {
            let positions = children[0].0.start..children[children.len() - 1].0.end;
            let slice_count =
                children.iter().map(|child| child.1).fold(1, usize::max) * fan_in.div_ceil(children.len());
            let count_blocks = |child: &(Range<usize>, _)| list_aligned_blocks(child.0.clone(), size).count();
            block_count = children.iter().map(count_blocks).fold(block_count, usize::max);
            distance = positions.clone().skip(1).map(&get_distance).fold(distance, Distance::max);
            (rank_count, slices_per_rank) =
                (rank_count.max(positions.len()), slices_per_rank.max(slice_count));
            reads_per_rank = reads_per_rank.max(slice_count * (children.len() - 1));
            bounds.push((positions.end as u16, bounds[parents.len()].1 + children.len() as u16));
            parents.push((positions, slice_count));
        }
        let bounds = bounds.into();
        (Self { bounds, fan_in, rank_count, distance, block_count, slices_per_rank, reads_per_rank }, parents)
    }
}

/// The largest subtrees of the reduction order over `size` ranks that make up `ranks`.
#[inline]
pub fn list_aligned_blocks(ranks: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let end = if ranks.end == size { size.next_power_of_two() } else { ranks.end };
    let make_block = move |start: usize| {
        (start < ranks.end)
            .then(|| start..size.min(start + (1 << start.trailing_zeros().min((end - start).ilog2()))))
    };
    successors(make_block(ranks.start), move |block| make_block(block.end))
}

/// A group's topology as the selection of algorithms sees it.
pub struct Hierarchies {
    /// The most ranks in a cache and in a node.
    pub cache_size: usize,
    pub node_size: usize,
    /// Whether the ranks that share a cache are known.
    pub is_pinned: bool,
    /// Those of different shapes.
    pub candidates: Vec<Hierarchy>,
}

impl Hierarchies {
    pub fn new(places: &[Place]) -> Self {
        let size = places.len();
        let by_location = Arc::new(RankOrder::new(size, |rank| (places[rank].node, places[rank].cache)));
        let count_within = |distance| {
            let is_within = |&a: &u16, &b: &u16| {
                Distance::between(places[usize::from(a)], places[usize::from(b)]) <= distance
            };
            by_location.ranks.chunk_by(is_within).map(<[_]>::len).fold(1, usize::max)
        };
        let is_pinned = places.iter().all(|place| place.cache != Place::UNKNOWN);
        let node_size = count_within(Distance::Far);
        let cache_size =
            if is_pinned { count_within(Distance::Near) } else { node_size.min(UNKNOWN_CACHE_SIZE) };
        let by_rank = by_location.layout.is_some().then(|| Arc::new(RankOrder::new(size, |_| ())));
        let mut candidates = Vec::new();
        for order in by_rank.into_iter().chain([by_location]) {
            // A short call may be faster without the level of the caches or that of the nodes.
            for near_radix in NEAR_RADICES.map(Some).into_iter().chain([None]) {
                for (radix, follows_nodes) in
                    FAR_RADICES.into_iter().flat_map(|radix| [(radix, true), (radix, false)])
                {
                    let near = near_radix.map(|radix| (Distance::Near, radix));
                    let tiers = [
                        near,
                        follows_nodes.then_some((Distance::Far, radix)),
                        Some((Distance::Remote, radix)),
                    ];
                    let hierarchy = Hierarchy::new(order.clone(), places, tiers.into_iter().flatten());
                    let is_same = |other: &Hierarchy| {
                        Arc::ptr_eq(&other.order, &order) && other.levels == hierarchy.levels
                    };
                    if !candidates.iter().any(is_same) {
                        candidates.push(hierarchy);
                    }
                }
            }
        }
        Self { cache_size, node_size, is_pinned, candidates }
    }
}
