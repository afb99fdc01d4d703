//! The members of a group, and the subsets of them that a call involves.

use std::sync::OnceLock;

use crate::segment::Place;
use crate::topology::{Hierarchies, Neighbours, Tree};

/// One member of a group.
#[derive(Clone, Copy, Debug)]
pub struct Member {
    /// The member's rank in the world.
    pub world_rank: usize,
    /// The offset of its control block for this group.
    pub control_offset: usize,
}

/// The immutable properties of a group.
pub struct GroupInfo {
    /// Unique in the job; 0 for the world.
    pub id: u64,
    /// The caller's rank in the group.
    pub rank: usize,
    /// Indexed by rank.
    pub members: Box<[Member]>,
    /// Most consecutive ranks are in different caches, or may be because some are not pinned.
    pub interleaved: bool,
    /// The job's ranks outnumber its CPUs.
    pub oversubscribed: bool,
    /// Every rank of the job is a member.
    pub is_whole_job: bool,
    /// For barriers and broadcasts.
    pub locality_tree: Tree,
    /// For reductions.
    pub reduction_tree: Tree,
    /// Its Cartesian or graph topology, if it has one.
    pub neighbours: Option<Neighbours>,
    /// Indexed by rank.
    pub places: Box<[Place]>,
    /// Built on first use, since most groups make no call that needs them.
    pub hierarchies: OnceLock<Hierarchies>,
}

/// The ranks that read a call's slot or whose slots the call reads. They are woken when it progresses, and its
/// slot is reused only after they have finished it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Partners {
    /// No call has used the slot yet.
    Empty,
    /// A single rank.
    One(u16),
    /// The neighbours in [`GroupInfo::locality_tree`].
    LocalityTree,
    /// The neighbours in [`GroupInfo::reduction_tree`], and one more rank unless that is the caller.
    ReductionTree(u16),
    /// The peers in [`GroupInfo::neighbours`].
    Neighbours,
    /// The ranks that the call lists. Where that list is not at hand, this stands for the whole group.
    Listed,
    /// The whole group.
    All,
}

impl GroupInfo {
    /// Oversubscribed ranks get trees of one level, since each level costs a context switch.
    pub fn new(id: u64, rank: usize, members: Box<[Member]>, places: &[Place], oversubscribed: bool) -> Self {
        let (locality_tree, reduction_tree) = if oversubscribed {
            (Tree::star(rank, members.len()), Tree::star(rank, members.len()))
        } else {
            (Tree::by_locality(rank, places), Tree::aligned(rank, places))
        };
        let unpinned = places.iter().any(|place| place.cache == Place::UNKNOWN);
        let interleaved =
            unpinned || 2 * places.windows(2).filter(|pair| pair[0] != pair[1]).count() > places.len();
        let (is_whole_job, neighbours) = (id == 0, None);
        Self {
            id,
            rank,
            members,
            interleaved,
            oversubscribed,
            is_whole_job,
            locality_tree,
            reduction_tree,
            neighbours,
            places: places.into(),
            hierarchies: OnceLock::new(),
        }
    }

    /// The hierarchies that its collectives can use.
    pub fn get_hierarchies(&self) -> &Hierarchies {
        self.hierarchies.get_or_init(|| Hierarchies::new(&self.places))
    }

    /// The number of members.
    #[inline]
    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// Every member but this rank.
    #[inline]
    pub fn iter_peers(&self) -> impl Iterator<Item = usize> + use<> {
        (0..self.rank).chain(self.rank + 1..self.size())
    }

    /// Whether `test` holds for all of `partners`. Stops at the first for which it does not.
    #[inline(always)]
    pub fn test_all_partners(&self, partners: Partners, mut test: impl FnMut(usize) -> bool) -> bool {
        let (tree, extra_rank) = match partners {
            Partners::Empty => return true,
            Partners::One(rank) => return test(rank.into()),
            Partners::All | Partners::Listed => {
                let mut rank = 0;
                while rank < self.size() && (rank == self.rank || test(rank)) {
                    rank += 1;
                }
                return rank == self.size();
            }
            Partners::Neighbours => {
                return self.neighbours.iter().flat_map(|all| &all.peers).copied().all(test);
            }
            Partners::LocalityTree => (&self.locality_tree, None),
            Partners::ReductionTree(extra_rank) => {
                (&self.reduction_tree, Some(extra_rank.into()).filter(|&rank| rank != self.rank))
            }
        };
        tree.children().iter().copied().chain(tree.parent()).chain(extra_rank).all(test)
    }
}
