//! Trees of leader ranks that follow the cache and NUMA hierarchy.

use crate::segment::Place;

/// The maximum fan-in at the lowest level, where reads are cheapest, and at higher levels. With 256 ranks, a
/// leader then has at most 32 children.
const FAN_IN: [usize; 2] = [16, 8];

/// One rank's view of a tree over all ranks, rooted at rank 0.
#[derive(Clone, Debug)]
pub struct Tree {
    rank: usize,
    /// Each rank's parent, and the level of that edge.
    edges: Box<[(u16, u8)]>,
    /// Sorted by level, then by rank.
    children: Box<[usize]>,
}

impl Tree {
    fn from_edges(rank: usize, edges: Vec<(u16, u8)>) -> Self {
        let mut children: Box<_> =
            (1..edges.len()).filter(|&child| edges[child].0 as usize == rank).collect();
        children.sort_by_key(|&child| edges[child].1);
        Self { rank, edges: edges.into(), children }
    }

    /// A flat tree: rank 0 is the parent of all other ranks.
    pub fn star(rank: usize, size: usize) -> Self {
        Self::from_edges(rank, vec![(0, 0); size])
    }

    /// A tree with leaders per cache and then per NUMA node, so that one edge crosses each boundary.
    pub fn by_locality(rank: usize, locations: &[Place]) -> Self {
        let mut edges = vec![(0, 0); locations.len()];
        let mut leaders: Vec<usize> = (0..locations.len()).collect();
        let mut level = 0;
        for domain in DOMAINS {
            loop {
                leaders.sort_by_key(|&leader| (domain(locations[leader]), leader));
                let subgroups = leaders.chunk_by(|&a, &b| domain(locations[a]) == domain(locations[b]));
                let subgroups: Vec<&[usize]> =
                    subgroups.flat_map(|all| all.chunks(FAN_IN[usize::from(level > 0)])).collect();
                if subgroups.len() == leaders.len() {
                    break;
                }
                for subgroup in &subgroups {
                    subgroup[1..].iter().for_each(|&member| edges[member] = (subgroup[0] as u16, level));
                }
                leaders = subgroups.iter().map(|subgroup| subgroup[0]).collect();
                level += 1;
            }
        }
        Self::from_edges(rank, edges)
    }

    /// A tree with leaders for aligned power-of-two blocks of ranks, which are complete subtrees of the
    /// reduction order. Block sizes follow the caches and NUMA nodes where the rank numbering allows.
    pub fn aligned(rank: usize, locations: &[Place]) -> Self {
        let mut edges = vec![(0, 0); locations.len()];
        let (mut block, mut level) = (1, 0);
        for domain in DOMAINS {
            let is_boundary = |&index: &usize| domain(locations[index]) != domain(locations[index - 1]);
            let boundaries =
                (1..locations.len()).filter(is_boundary).chain([locations.len().next_power_of_two()]);
            let max_block = boundaries.fold(0, |all, index| all | index).isolate_lowest_one();
            while block < max_block {
                let next_block = max_block.min(block * FAN_IN[usize::from(level > 0)]);
                for member in (0..locations.len()).step_by(block).filter(|member| member % next_block != 0) {
                    edges[member] = ((member - member % next_block) as u16, level);
                }
                (block, level) = (next_block, level + 1);
            }
        }
        Self::from_edges(rank, edges)
    }

    /// This rank's parent, or `None` for rank 0.
    #[inline]
    pub fn parent(&self) -> Option<usize> {
        (self.rank != 0).then(|| self.edges[self.rank].0.into())
    }

    /// This rank's children, sorted by level and then by rank.
    #[inline]
    pub fn children(&self) -> &[usize] {
        &self.children
    }

    /// The level of the edge from `rank` to its parent; 0 is the lowest.
    #[inline]
    pub fn level(&self, rank: usize) -> usize {
        self.edges[rank].1.into()
    }

    /// The next rank on the path to `target`, or `None` if this rank is `target`.
    pub fn find_next_hop(&self, target: usize) -> Option<usize> {
        if target == self.rank {
            return None;
        }
        let get_parent = |&rank: &usize| (rank != 0).then(|| usize::from(self.edges[rank].0));
        std::iter::successors(Some(target), get_parent)
            .find(|rank| get_parent(rank) == Some(self.rank))
            .or(self.parent())
    }
}

/// The domain ID of a location at each level of the hierarchy: cache, NUMA node, machine.
const DOMAINS: [fn(Place) -> (u32, u32); 3] =
    [|location| (location.node, location.cache), |location| (location.node, 0), |_| (0, 0)];
