//! The distribution of a communicator's ranks over nodes.

use std::collections::HashMap;
use std::ffi::c_int;

use crate::error::{CallError, CallResult, Reason};
use crate::host::{self, Abi, Handle, UNDEFINED};
use crate::layer;

/// The node of each rank of a communicator. A node's leader is its lowest rank, and nodes are numbered by
/// leader.
pub struct Hierarchy {
    /// By rank: its node index and its node-local rank.
    pub locations: Vec<(usize, usize)>,
    /// By node: its rank count, and the exclusive prefix sum of those counts.
    pub sizes: Vec<usize>,
    pub starts: Vec<usize>,
    /// Each node's ranks are consecutive.
    pub is_consecutive: bool,
    pub node_index: usize,
    /// On a leader: the host's communicator of all leaders.
    pub leaders: Option<Handle>,
}

impl Hierarchy {
    /// All ranks of `comm` call it.
    pub fn new(abi: &Abi, comm: Handle, rank: usize, node_ids: &[u64]) -> CallResult<Self> {
        let (mut node_indices, mut sizes) = (HashMap::new(), Vec::new());
        let assign_location = |id| {
            let node = *node_indices.entry(id).or_insert(sizes.len());
            sizes.resize(node_indices.len(), 0);
            sizes[node] += 1;
            (node, sizes[node] - 1)
        };
        let locations: Vec<_> = node_ids.iter().map(assign_location).collect();
        if sizes.len() == locations.len() {
            return Err(CallError::Fallback(Reason::OneRankPerNode));
        }
        let starts = sizes.iter().scan(0, |next, size| Some(std::mem::replace(next, *next + size))).collect();
        let (node_index, is_leader) = (locations[rank].0, locations[rank].1 == 0);
        let leaders = host::comm_split(comm, if is_leader { 0 } else { UNDEFINED }, rank as c_int)?;
        let leaders = is_leader.then(|| host::set_errors_return(abi, leaders)).transpose()?;
        Ok(Self { is_consecutive: locations.is_sorted(), locations, sizes, starts, node_index, leaders })
    }
}

impl Drop for Hierarchy {
    fn drop(&mut self) {
        if let Some(leaders) = self.leaders.as_mut().filter(|_| !layer::is_finished()) {
            _ = host::comm_free(leaders);
        }
    }
}
