//! The state of the process, from `MPI_Init` to `MPI_Finalize`.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use shmcoll::Communicator;

use crate::error::Reason;
use crate::host::{Abi, Handle};
use crate::predefined::Predefined;
use crate::report::Report;

pub struct Layer {
    pub abi: Abi,
    pub predefined: Predefined,
    /// The job's ranks on this node, whose segment all communicators use.
    pub node: Result<Arc<Communicator>, Reason>,
    /// The same on all ranks of this node, and on no others.
    pub node_id: u64,
    /// Other threads may have been inside collectives during set-up, so their communicators fall back to the host.
    pub world_only: bool,
    /// A private communicator that contains only this rank.
    pub self_comm: Handle,
    /// The attribute that holds a communicator's [`Entry`](crate::registry::Entry).
    pub entry_key: c_int,
    pub report: Option<Report>,
    /// `MPI_Alloc_mem` uses the shared heap without an info key.
    pub shared_heap_by_default: bool,
    /// `MPI_Finalize` has begun.
    pub finished: AtomicBool,
}

static LAYER: OnceLock<Layer> = OnceLock::new();

impl Layer {
    #[inline]
    pub fn get() -> Option<&'static Self> {
        LAYER.get().filter(|layer| !layer.finished.load(Relaxed))
    }

    /// Makes this the layer that [`Self::get`] returns.
    pub fn install(self) -> &'static Self {
        LAYER.get_or_init(|| self)
    }
}

/// Whether `MPI_Finalize` has begun, after which the host frees the remaining handles.
pub fn is_finished() -> bool {
    Layer::get().is_none()
}
