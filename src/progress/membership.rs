//! A rank's membership of a group, and the memory allocated for it. Peers may read a control block
//! after its owner has dropped the group, so it is freed only when all of them have left.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::endpoint::{Endpoint, RetiredGroup, build_group_info};
use super::unwind::lock;
use crate::Result;
use crate::segment::{Block, GROUP_SLOT_BYTES};
use crate::topology::Neighbours;
use crate::transport::layout::control;
use crate::transport::{Channel, Geometry, GroupInfo, Member, SharedMemory, StepContext, status};

const _: () = assert!(Geometry::GROUP.control_bytes() <= GROUP_SLOT_BYTES);

/// Outlives the group while a borrowed view does.
pub struct Membership {
    pub endpoint: Arc<Endpoint>,
    pub info: Arc<GroupInfo>,
    allocations: Mutex<GroupAllocations>,
}

/// A member's memory on the heap: its control block, then the any-root ring, if any.
#[derive(Default)]
pub struct GroupAllocations {
    blocks: Vec<Block>,
    /// The control block lies in a group slot, and so has room for [`Geometry::GROUP`].
    has_group_slot: bool,
    /// Covers the forked children that have inherited views of the group.
    children: Range<u64>,
}

impl GroupAllocations {
    /// A control block for a group that is being formed.
    pub fn allocate(endpoint: &Endpoint) -> Result<Self> {
        endpoint.reclaim_memory();
        let slot = endpoint.segment.alloc_group_slot(Geometry::GROUP.control_bytes())?;
        let has_group_slot = slot.is_some();
        let geometries = &[Geometry::GROUP, Geometry::COMPACT][usize::from(!has_group_slot)..];
        let block = slot.map_or_else(|| endpoint.segment.alloc(Geometry::COMPACT.control_bytes()), Ok)?;
        let offset = block.offset();
        status::init_control_block(endpoint, offset);
        for &geometry in geometries {
            let store = |offset, value| endpoint.store(offset, value, Relaxed);
            Channel::init_ring(offset + control::RING, geometry, endpoint.first_call, store);
        }
        Ok(Self { blocks: vec![block], has_group_slot, children: 0..0 })
    }

    /// The word sent to the other members: the control block's offset, with `has_group_slot` in bit 0.
    pub fn encode_control_block(&self) -> u64 {
        self.blocks[0].offset() as u64 | u64::from(self.has_group_slot)
    }

    /// The offset in a word from [`Self::encode_control_block`].
    pub fn decode_control_offset(encoded: u64) -> u64 {
        encoded & !1
    }

    /// The geometry that fits every member's control block.
    pub fn select_geometry(mut encoded_blocks: impl Iterator<Item = u64>) -> Geometry {
        if encoded_blocks.all(|word| word & 1 == 1) { Geometry::GROUP } else { Geometry::COMPACT }
    }

    /// Must be called only once no peer can access the blocks.
    pub fn free(self, endpoint: &Endpoint) {
        self.blocks.into_iter().for_each(|block| endpoint.free(block));
    }
}

impl Membership {
    pub fn for_world(endpoint: Arc<Endpoint>) -> Arc<Self> {
        Arc::new(Self { info: endpoint.world.clone(), endpoint, allocations: Mutex::default() })
    }

    /// `allocations` has the control block of `members[rank]`.
    pub fn new(
        endpoint: Arc<Endpoint>,
        id: u64,
        rank: usize,
        (members, neighbours): (Box<[Member]>, Option<Neighbours>),
        allocations: GroupAllocations,
    ) -> Arc<Self> {
        let info =
            Arc::new(GroupInfo { neighbours, ..build_group_info(&endpoint.segment, id, rank, members) });
        Arc::new(Self { endpoint, info, allocations: Mutex::new(allocations) })
    }

    #[inline]
    pub fn create_context(&self) -> StepContext<'_, Endpoint> {
        StepContext::new(&self.endpoint, &self.info)
    }

    /// Keeps this rank in the group, and so its staging buffers alive, until the forked `children` have exited.
    pub fn retain_for_children(&self, children: Range<u64>) {
        if !children.is_empty() {
            let retained = &mut lock(&self.allocations).children;
            let start = if retained.is_empty() { children.start } else { retained.start.min(children.start) };
            *retained = start..retained.end.max(children.end);
        }
    }

    /// Allocates memory that lives as long as the control block.
    pub(super) fn alloc(&self, len: usize) -> Result<usize> {
        let (offset, block) = self.endpoint.alloc(len)?;
        lock(&self.allocations).blocks.push(block);
        Ok(offset)
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        if self.endpoint.segment.is_inherited() {
            return;
        }
        let (info, GroupAllocations { blocks, children, .. }) =
            (self.info.clone(), std::mem::take(&mut *lock(&self.allocations)));
        self.endpoint.release_after(children, move |endpoint| {
            status::leave_group(&StepContext::new(endpoint, &info));
            let (id, size, control_offset) = (info.id, info.size(), info.members[info.rank].control_offset);
            lock(&endpoint.retired).push_back(RetiredGroup { id, size, control_offset, blocks });
        });
        self.endpoint.reclaim_memory();
    }
}
