//! Creation of sub-communicators. Each costs one exchange of a few words, and one control block per member.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{Pod, Zeroable};

use super::action::{Action, ReceiveMode};
use super::{Communicator, op};
use crate::ops::message::Topic;
use crate::progress::{Group, GroupAllocations, GroupHandle, Membership};
use crate::topology::Neighbours;
use crate::transport::layout::{CACHE_LINE_BYTES, control};
use crate::transport::{Member, SharedMemory, make_corruption_error};
use crate::{Error, ErrorKind, Result};

/// The record that each member of a new group sends to the others.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct MemberInfo {
    /// Identifies the group to join.
    colour: u64,
    key: i64,
    /// The encoded offset and geometry of its control block, or 0 if it joins no group.
    control: u64,
    /// The group's ID if this member becomes its rank 0.
    group_id: u64,
    /// 1 in `duplicate` and 0 in `split`, to detect ranks that mix the two calls.
    is_duplicate: u64,
}

pub(super) fn compute_hash(values: &[impl Hash]) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(values)
}

/// The offset of [`control::RENDEZVOUS_NAME`] in the control block that `advertisement` encodes.
fn locate_rendezvous_word(advertisement: u64) -> usize {
    (GroupAllocations::decode_control_offset(advertisement) as usize).wrapping_add(control::RENDEZVOUS_NAME)
}

impl Communicator {
    /// Creates one communicator per `colour`, like `MPI_Comm_split`. All ranks must call it.
    ///
    /// The new ranks are ordered by `key`, and then by rank in this communicator. Returns `None` if `colour`
    /// is `None`.
    pub fn split(&mut self, colour: Option<u64>, key: i64) -> Result<Option<Communicator>> {
        let Some(colour) = colour else {
            return self.allgather_member_info(MemberInfo::zeroed()).map(|_| None);
        };
        self.create_group(colour, key, None, |comm, local_info| {
            let infos = comm.allgather_member_info(local_info)?.into_iter().enumerate();
            let mut members: Vec<_> =
                infos.filter(|(_, info)| info.control != 0 && info.colour == colour).collect();
            members.sort_by_key(|(_, info)| info.key);
            Ok(members)
        })
        .map(Some)
    }

    /// Creates a communicator with the same ranks and topology, like `MPI_Comm_dup`. Its collectives and messages never
    /// match those of this one. All ranks must call it.
    pub fn duplicate(&mut self) -> Result<Communicator> {
        self.duplicate_with(self.group.info().neighbours.clone())
    }

    pub(super) fn duplicate_with(&self, neighbours: Option<Neighbours>) -> Result<Communicator> {
        self.create_group(0, 0, neighbours, |comm, local_info| {
            let infos = comm.allgather_member_info(MemberInfo { is_duplicate: 1, ..local_info })?;
            Ok(infos.into_iter().enumerate().collect())
        })
    }

    /// Fails the communicator on all ranks if some called `split` and others `duplicate`.
    fn allgather_member_info(&self, local_info: MemberInfo) -> Result<Vec<MemberInfo>> {
        let infos = self.allgather_internal(local_info)?;
        match [0, 1].map(|is_duplicate| infos.iter().position(|info| info.is_duplicate == is_duplicate)) {
            [Some(split_rank), Some(duplicate_rank)] => {
                let message =
                    format!("rank {split_rank} called split where rank {duplicate_rank} called duplicate");
                Err(self.fail(Error::naming(ErrorKind::Mismatch, [split_rank, duplicate_rank], message)))
            }
            _ => Ok(infos),
        }
    }

    /// Creates a communicator in which `ranks[i]` has rank `i`, like `MPI_Comm_create_group`. Only the listed
    /// ranks call it, all with the same list.
    pub fn subgroup(&mut self, ranks: &[usize]) -> Result<Communicator> {
        if !self.is_valid_member_list(ranks) {
            let (rank, size) = (self.rank(), self.size());
            let message = format!(
                "subgroup: {ranks:?} must be distinct ranks below {size}, with rank {rank} among them"
            );
            return Err(self.fail(Error::invalid(message)));
        }
        let leader = ranks.iter().copied().fold(self.rank(), usize::min);
        self.create_group(compute_hash(ranks), 0, None, |comm, local_info| {
            let infos = comm.exchange_member_info(ranks, leader, local_info, Topic::NEW_GROUP)?;
            Ok(ranks.iter().copied().zip(infos).collect())
        })
    }

    /// Creates a communicator for ranks that a host library, such as MPI, already connects. Only those ranks
    /// call it. It runs no collective on this communicator, so threads may create several groups
    /// concurrently.
    ///
    /// `exchange` acts as an allgather. It receives this rank's opaque record, or `None` if this rank could
    /// not allocate the group's memory. It must return the records of all members in the order of their new
    /// ranks, or else fail on every member. Returning any other list fails this communicator.
    pub fn embed_group(
        &self,
        exchange: impl FnOnce(Option<[u64; 3]>) -> Result<Vec<[u64; 3]>>,
    ) -> Result<Communicator> {
        self.group.check_process()?;
        let endpoint = &self.group.membership.endpoint;
        let allocations = match GroupAllocations::allocate(endpoint) {
            Ok(allocations) => allocations,
            Err(error) => return exchange(None).and(Err(error)),
        };
        let local_info @ [_, control, group_id] =
            [self.rank() as u64, allocations.encode_control_block(), endpoint.allocate_group_id()];
        endpoint.store(locate_rendezvous_word(control), group_id, Relaxed);
        let members =
            exchange(Some(local_info)).map(|records| self.validate_embedded_records(&records, local_info));
        endpoint.store(locate_rendezvous_word(control), 0, Relaxed);
        match members {
            Ok(members) => members
                .and_then(|members| self.build_communicator(&members, None, allocations))
                .map_err(|error| self.fail(error)),
            Err(error) => {
                allocations.free(endpoint);
                Err(error)
            }
        }
    }

    /// Validates `records`. A callback can return arbitrary values, so the control blocks that the group will
    /// write to are taken from the members' own messages.
    fn validate_embedded_records(
        &self,
        records: &[[u64; 3]],
        local_info: [u64; 3],
    ) -> Result<Vec<(usize, MemberInfo)>> {
        let ranks: Vec<usize> = records.iter().map(|&[rank, ..]| rank as usize).collect();
        let segment = &self.group.endpoint().segment;
        let is_current = |&[_, control, group_id]: &[u64; 3]| {
            group_id != 0 && segment.read_unmapped_word(locate_rendezvous_word(control)) == Some(group_id)
        };
        let is_valid = records.contains(&local_info) && self.is_valid_member_list(&ranks);
        if !(is_valid && records.iter().all(is_current)) {
            let message = "embed_group: the exchange did not return the members' records of this call";
            return Err(Error::invalid(message));
        }
        let [_, control, group_id] = local_info;
        let local_info =
            MemberInfo { colour: compute_hash(records), control, group_id, ..MemberInfo::zeroed() };
        let topic = Topic::from_embedded_group(records[0][2]);
        let confirmed = self.exchange_member_info(&ranks, ranks[0], local_info, topic)?;
        if !confirmed.iter().zip(records).all(|(info, record)| [info.control, info.group_id] == record[1..]) {
            let message = "embed_group: the exchange returned different records to different members";
            return Err(Error::invalid(message));
        }
        Ok(ranks.into_iter().zip(confirmed).collect())
    }

    /// Whether `ranks` are distinct ranks of this communicator, with this one among them.
    fn is_valid_member_list(&self, ranks: &[usize]) -> bool {
        let mut sorted = ranks.to_vec();
        sorted.sort_unstable();
        sorted.is_sorted_by(|a, b| a < b)
            && sorted.last() < Some(&self.size())
            && ranks.contains(&self.rank())
    }

    /// Gathers the [`MemberInfo`] of `ranks` on `leader`, which multicasts the result.
    fn exchange_member_info(
        &self,
        ranks: &[usize],
        leader: usize,
        local_info: MemberInfo,
        topic: Topic,
    ) -> Result<Vec<MemberInfo>> {
        let receive = |infos: &mut [MemberInfo], from| {
            self.run(op::make_receive_op(Action::receive(ReceiveMode::Copy, from, topic), infos))
        };
        let mut infos = vec![local_info; ranks.len()];
        if self.rank() != leader {
            self.run(op::make_send_op(Action::Send { to: leader, topic }, &[local_info]))?;
            return receive(&mut infos, leader).map(|_| infos);
        }
        for (info, &rank) in infos.iter_mut().zip(ranks).filter(|&(_, &rank)| rank != leader) {
            receive(std::slice::from_mut(info), rank)?;
            if info.colour != local_info.colour {
                let message = format!(
                    "subgroup: rank {leader} passed {ranks:?}, but rank {rank} passed a different list"
                );
                return Err(Error::naming(ErrorKind::Mismatch, [leader, rank], message));
            }
        }
        let others = ranks.iter().copied().filter(|&rank| rank != leader);
        self.run(op::make_send_op(Action::multicast(others, topic), &infos)).map(|_| infos)
    }

    /// Creates a group from the members that `exchange` returns, each with its rank in this communicator.
    fn create_group(
        &self,
        colour: u64,
        key: i64,
        neighbours: Option<Neighbours>,
        exchange: impl FnOnce(&Self, MemberInfo) -> Result<Vec<(usize, MemberInfo)>>,
    ) -> Result<Communicator> {
        self.check()?;
        let endpoint = &self.group.membership.endpoint;
        let allocations = GroupAllocations::allocate(endpoint).map_err(|error| self.fail(error))?;
        let (control, group_id) = (allocations.encode_control_block(), endpoint.allocate_group_id());
        let local_info = MemberInfo { colour, key, control, group_id, is_duplicate: 0 };
        // After a failure a peer may still use the block, so it stays allocated.
        exchange(self, local_info)
            .and_then(|infos| self.build_communicator(&infos, neighbours, allocations))
            .map_err(|error| self.fail(error))
    }

    fn build_communicator(
        &self,
        infos: &[(usize, MemberInfo)],
        neighbours: Option<Neighbours>,
        allocations: GroupAllocations,
    ) -> Result<Communicator> {
        let (parent, context) = (&self.group.membership, self.group.membership.create_context());
        let geometry = GroupAllocations::select_geometry(infos.iter().map(|(_, info)| info.control));
        let member = |&(rank, info): &(usize, MemberInfo)| {
            let offset = GroupAllocations::decode_control_offset(info.control);
            let control =
                context.validate_and_map(rank, offset, geometry.control_bytes(), CACHE_LINE_BYTES)?;
            if control == 0 {
                return Err(make_corruption_error(rank));
            }
            Ok(Member { world_rank: parent.info.members[rank].world_rank, control_offset: control })
        };
        let members = infos.iter().map(member).collect::<Result<_>>()?;
        let rank =
            infos.iter().position(|&(rank, _)| rank == self.rank()).expect("a rank is in its own group");
        let membership = Membership::new(
            parent.endpoint.clone(),
            infos[0].1.group_id,
            rank,
            (members, neighbours),
            allocations,
        );
        let (tuning, timeout) =
            self.group.try_lock_state().map(|state| (state.table.tuning, state.timeout))?;
        let group = Group::new(membership, geometry, tuning, timeout);
        Ok(Communicator { group: GroupHandle::new(group, Some(&self.group)) })
    }
}
