//! The layer's state for one MPI communicator.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::sync::Arc;

use shmcoll::raw::{Buffer, Call};
use shmcoll::{Collective, Communicator, DataType, Op};

use crate::blocks::Blocks;
use crate::builtin::BuiltinCache;
use crate::error::{BAD_ARGUMENT, CallError, CallResult, Reason};
use crate::hierarchy::Hierarchy;
use crate::host::{self, Handle, UNDEFINED};
use crate::layer::Layer;
use crate::progress;

/// Collectives that never wait drive the host once in this many calls, for about 1 ns a call.
const PROGRESS_INTERVAL: u32 = 64;

pub struct CommState {
    pub layer: &'static Layer,
    /// The members on this node, in the order of their ranks.
    pub local: Arc<Communicator>,
    pub rank: usize,
    pub size: usize,
    /// Only if the members are on several nodes.
    pub hierarchy: Option<Box<Hierarchy>>,
    /// The send and receive blocks of a call with counts, reused to avoid allocation.
    pub blocks: RefCell<[Blocks; 2]>,
    pub builtin_cache: BuiltinCache,
    call_count: Cell<u32>,
}

impl CommState {
    /// All members call it. `node_ids` has each one's node.
    pub fn new(
        layer: &'static Layer,
        comm: Handle,
        local: Arc<Communicator>,
        node_ids: &[u64],
    ) -> CallResult<Self> {
        let (rank, size) = (host::comm_rank(comm)? as usize, node_ids.len());
        let hierarchy =
            (local.size() < size).then(|| Hierarchy::new(&layer.abi, comm, rank, node_ids)).transpose()?;
        Ok(Self {
            layer,
            local,
            rank,
            size,
            hierarchy: hierarchy.map(Box::new),
            blocks: RefCell::default(),
            builtin_cache: BuiltinCache::default(),
            call_count: Cell::new(0),
        })
    }

    /// Creates a group in the node's segment. The members communicate only through `comm`, inside one of its
    /// collectives, so concurrent set-up on other threads is safe.
    pub fn create_group(layer: &'static Layer, comm: Handle) -> CallResult<Self> {
        let node = layer.node.as_ref().map_err(|&reason| CallError::Fallback(reason))?;
        if host::comm_test_inter(comm)? != 0 {
            return Err(CallError::Fallback(Reason::Intercommunicator));
        }
        if !is_within_world(layer, comm)? {
            return Err(CallError::Fallback(Reason::OtherJob));
        }
        const SETUP_FAILED: u64 = u64::MAX;
        if node.check().is_err() {
            // `embed_group` needs a working parent. The other members see `SETUP_FAILED`, and fall back too.
            host::allgather_values(&layer.abi, comm, &[[SETUP_FAILED; 4]])?;
            return Err(CallError::Fallback(Reason::SetupFailed));
        }
        let (mut node_ids, mut any_rank_failed) = (Vec::new(), false);
        let local = node.embed_group(|member_info| {
            let local_record = member_info.map_or([SETUP_FAILED; 4], |[a, b, c]| [layer.node_id, a, b, c]);
            let all = host::allgather_values(&layer.abi, comm, &[local_record])?;
            node_ids.extend(all.iter().map(|[id, ..]| id));
            any_rank_failed = node_ids.contains(&SETUP_FAILED);
            if any_rank_failed {
                return Err(CallError::Fallback(Reason::SetupFailed).into());
            }
            Ok(all
                .into_iter()
                .filter(|&[id, ..]| id == layer.node_id)
                .map(|[_, member_info @ ..]| member_info)
                .collect())
        });
        if any_rank_failed {
            return Err(CallError::Fallback(Reason::SetupFailed));
        }
        Self::new(layer, comm, Arc::new(local?), &node_ids)
    }

    /// A loop of collectives that complete at once may be waiting for a third rank's put or send.
    #[inline(always)]
    pub fn drive_host_periodically(&self) -> CallResult {
        self.call_count.update(|count| count.wrapping_add(1));
        if self.call_count.get().is_multiple_of(PROGRESS_INTERVAL) {
            std::hint::cold_path();
            return progress::drive_host(&self.layer.abi);
        }
        Ok(())
    }

    /// Falls back if the ranks span nodes, for collectives without a two-level algorithm.
    #[inline]
    pub fn require_single_node(&self) -> CallResult {
        if self.hierarchy.is_none() { Ok(()) } else { Err(CallError::Fallback(Reason::SeveralNodes)) }
    }

    #[inline]
    pub fn validate_root(&self, root: c_int) -> CallResult<usize> {
        usize::try_from(root).ok().filter(|&root| root < self.size).ok_or(BAD_ARGUMENT)
    }

    #[inline]
    pub fn is_in_place(&self, buffer: *mut u8) -> bool {
        buffer.addr() == self.layer.abi.in_place
    }

    /// Runs a collective among the members on this node.
    ///
    /// # Safety
    /// The call's buffers and reducer must be valid until this returns.
    #[inline(always)]
    pub unsafe fn run(&self, call: Call) -> CallResult {
        // SAFETY: guaranteed by the caller.
        self.local.run(unsafe { Op::raw_collective(call) })?;
        Ok(())
    }

    /// Moves bytes among the members on this node. Datatypes are ignored, since ranks may use different ones.
    #[inline(always)]
    pub fn move_bytes(
        &self,
        collective: Collective,
        send: Buffer,
        receive: Buffer,
        root: usize,
    ) -> CallResult {
        // SAFETY: the spans are valid by the contract of `Span::new`, and there is no reducer.
        unsafe { self.run(Call { send, receive, root, ..Call::new(collective, DataType::U8) }) }
    }
}

/// Processes of another job have another segment, and perhaps no layer. If there is one, every member
/// finds a rank outside its own world, so all agree without communication.
fn is_within_world(layer: &Layer, comm: Handle) -> CallResult<bool> {
    let size = host::comm_size(comm)?;
    let (mut group, mut world) = (host::comm_group(comm)?, host::comm_group(layer.abi.world)?);
    let (ranks, mut in_world): (Vec<_>, _) = ((0..size).collect(), vec![0; size as usize]);
    // SAFETY: both arrays have `size` elements.
    unsafe { host::group_translate_ranks(group, size, ranks.as_ptr(), world, in_world.as_mut_ptr())? };
    host::group_free(&mut group)?;
    host::group_free(&mut world)?;
    Ok(!in_world.contains(&UNDEFINED))
}
