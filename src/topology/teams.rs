//! Who works with whom at each level of a [`Hierarchy`].
//!
//! The data is divided into *slices*, and in each domain one rank owns each slice. The owners of a slice in the
//! children of one domain are a *team*. A level treats its teams in one of three ways:
//!
//! | Level | The domain's owner of the slice |
//! |---|---|
//! | Splitting | The slice is divided again, and the parts are dealt to the members |
//! | Leading | One member |
//! | Replicating | Every member |

use std::ops::Range;

use smallvec::SmallVec;

use super::Hierarchy;

/// How a call uses a hierarchy. Splitting levels are the lowest, and replicating levels the highest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pattern {
    /// An index into `Hierarchies::candidates`.
    pub hierarchy: u8,
    pub splitting_count: u8,
    pub replicating_count: u8,
}

impl Pattern {
    /// For an algorithm that is not hierarchical.
    pub const NONE: Self = Self { hierarchy: 0, splitting_count: 0, replicating_count: 0 };
}

/// A rank, as the owner of a slice.
#[derive(Clone, Copy)]
pub struct Owner {
    pub rank: usize,
    /// The index of the slice among those that it owns at this level.
    pub ordinal: usize,
}

/// One of this rank's teams.
pub struct Team {
    pub level: usize,
    /// Its slice of the level below.
    pub slice: usize,
    /// The number of parts of that slice.
    pub part_count: usize,
    /// By child.
    pub members: SmallVec<Owner, 8>,
    /// The domain of the first member.
    pub first_child: usize,
    pub own_index: usize,
    /// The member whose domain contains the root.
    pub root_index: Option<usize>,
    /// At a replicating level, the ranks that have this rank as a member of their team.
    pub replicas: Option<SmallVec<usize, 4>>,
}

impl Team {
    /// The index of the member that owns `part`, and that member as its owner.
    #[inline]
    pub fn find_owner(&self, part: usize) -> (usize, Owner) {
        let (index, stride, offset) = match self.replicas {
            Some(_) => (self.own_index, 1, 0),
            None => deal_part(part, self.part_count, self.members.len(), self.root_index),
        };
        let Owner { rank, ordinal } = self.members[index];
        (index, Owner { rank, ordinal: ordinal * stride + offset })
    }

    /// The slices that its parts are.
    #[inline]
    pub fn list_slices(&self) -> Range<usize> {
        self.slice * self.part_count..(self.slice + 1) * self.part_count
    }
}

/// The child that gets `part`, the most parts that a child gets, and the index of this one among them. Part 0 goes
/// towards the root.
#[inline]
fn deal_part(
    part: usize,
    part_count: usize,
    child_count: usize,
    root_index: Option<usize>,
) -> (usize, usize, usize) {
    match (part_count, root_index.unwrap_or(0)) {
        (1, first) => (first, 1, 0),
        (_, first) => ((part + first) % child_count, part_count.div_ceil(child_count), part / child_count),
    }
}

/// A hierarchy with a pattern and a root.
#[derive(Clone, Copy)]
pub struct Ownership<'a> {
    pub hierarchy: &'a Hierarchy,
    pub splitting_count: usize,
    /// The highest level that does not replicate.
    pub last_owning_level: usize,
    root_position: usize,
}

impl<'a> Ownership<'a> {
    /// `root` owns slice 0 in all its domains.
    pub fn new(hierarchy: &'a Hierarchy, pattern: Pattern, root: Option<usize>) -> Self {
        Self {
            hierarchy,
            splitting_count: pattern.splitting_count.into(),
            last_owning_level: hierarchy.levels.len() - usize::from(pattern.replicating_count),
            root_position: root.map_or(0, |root| hierarchy.order.positions[root].into()),
        }
    }

    /// The parts into which `level` divides a slice.
    #[inline]
    pub fn count_parts(&self, level: usize) -> usize {
        if level <= self.splitting_count { self.hierarchy.get_level(level).fan_in } else { 1 }
    }

    /// The slices of the data at `level`.
    #[inline]
    pub fn count_slices(&self, level: usize) -> usize {
        (1..=level).map(|level| self.count_parts(level)).product()
    }

    /// The most of them that one rank owns.
    #[inline]
    pub fn count_slices_per_rank(&self, level: usize) -> usize {
        match level.min(self.splitting_count) {
            0 => 1,
            level => self.hierarchy.get_level(level).slices_per_rank,
        }
    }

    /// The levels at which a slice is passed up at most once by each rank: the leading ones, and the next.
    #[inline]
    fn list_single_send_levels(&self) -> Range<usize> {
        self.splitting_count + 1..self.hierarchy.levels.len().min(self.last_owning_level + 1) + 1
    }

    /// Whether no rank sends a slice both at `level` and at the one below it.
    #[inline]
    pub fn shares_cells_with_level_below(&self, level: usize) -> bool {
        self.list_single_send_levels().contains(&level) && level > self.splitting_count + 1
    }

    /// The most partial results of one part that a rank sends at `level`, or at any that shares its cells.
    #[inline]
    pub fn count_cells_per_part(&self, level: usize) -> usize {
        let levels = Some(self.list_single_send_levels()).filter(|levels| levels.contains(&level));
        levels
            .unwrap_or(level..level + 1)
            .map(|level| self.hierarchy.get_level(level).block_count)
            .fold(1, usize::max)
    }

    #[inline]
    fn find_root_index(&self, level: usize, domain: usize) -> Option<usize> {
        let contains_root = self.hierarchy.get_positions(level, domain).contains(&self.root_position);
        let first_child = self.hierarchy.get_children(level, domain).start;
        contains_root.then(|| self.hierarchy.find_domain(level - 1, self.root_position) - first_child)
    }

    /// The owner of `slice` in `domain` of `level`, which does not replicate.
    pub fn find_owner(&self, level: usize, domain: usize, slice: usize) -> Owner {
        if level == 0 {
            return Owner { rank: self.hierarchy.order.ranks[domain].into(), ordinal: 0 };
        }
        let (part_count, children) = (self.count_parts(level), self.hierarchy.get_children(level, domain));
        let (index, stride, offset) =
            deal_part(slice % part_count, part_count, children.len(), self.find_root_index(level, domain));
        let Owner { rank, ordinal } = self.find_owner(level - 1, children.start + index, slice / part_count);
        Owner { rank, ordinal: ordinal * stride + offset }
    }

    /// The teams of `rank`, by level and then by slice.
    pub fn list_teams(&self, rank: usize) -> SmallVec<Team, 8> {
        let position = self.hierarchy.order.positions[rank].into();
        let mut teams: SmallVec<Team, 8> = SmallVec::new();
        teams.push(self.make_team(1, position, 0));
        let mut next = 0;
        while let Some(team) = teams.get(next).filter(|team| team.level < self.hierarchy.levels.len()) {
            let level = team.level + 1;
            for (part, slice) in team.list_slices().enumerate() {
                if teams[next].find_owner(part).1.rank == rank {
                    teams.push(self.make_team(level, position, slice));
                }
            }
            next += 1;
        }
        teams
    }

    fn make_team(&self, level: usize, position: usize, slice: usize) -> Team {
        let Self { hierarchy, last_owning_level: base, .. } = *self;
        let domain = hierarchy.find_domain(level, position);
        let (children, own_child) =
            (hierarchy.get_children(level, domain), hierarchy.find_domain(level - 1, position));
        let (mut members, mut replicas) = (SmallVec::new(), None);
        if level <= base {
            members.extend(children.clone().map(|child| self.find_owner(level - 1, child, slice)));
        } else {
            // Each domain of level `base` has a replica. The replicas of two children are paired in order, cyclically.
            let list_replicas = |child| {
                let positions = hierarchy.get_positions(level - 1, child);
                hierarchy.find_domain(base, positions.start)
                    ..hierarchy.find_domain(base, positions.end - 1) + 1
            };
            let (own_replicas, readers) = (list_replicas(own_child), replicas.insert(SmallVec::new()));
            let offset = hierarchy.find_domain(base, position) - own_replicas.start;
            for (child, others) in children.clone().map(|child| (child, list_replicas(child))) {
                members.push(self.find_owner(base, others.start + offset % others.len(), slice));
                let paired = others.skip(offset).step_by(own_replicas.len()).filter(|_| child != own_child);
                readers.extend(paired.map(|other| self.find_owner(base, other, slice).rank));
            }
        }
        Team {
            level,
            slice,
            part_count: self.count_parts(level),
            members,
            first_child: children.start,
            own_index: own_child - children.start,
            root_index: self.find_root_index(level, domain),
            replicas,
        }
    }
}
