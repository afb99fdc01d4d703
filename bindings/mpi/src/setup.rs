//! Creating the [`Layer`] after `MPI_Init`, and finalising it in `MPI_Finalize`.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Once};

use shmcoll::{Communicator, Error, Options};

use crate::comm_state::CommState;
use crate::error::{CallError, CallResult, Reason, print_message};
use crate::handshake::Handshake;
use crate::host::{self, Abi, Handle, THREAD_MULTIPLE};
use crate::layer::Layer;
use crate::predefined::Predefined;
use crate::report::Report;
use crate::settings::{device_buffers_possible, print_once_per_job, read_env_flag};
use crate::{progress, registry};

/// Flags exchanged during set-up. One rank's flag applies to the whole job.
mod flag {
    pub const REPORT: u64 = 1;
    pub const FAILED: u64 = 2;
    pub const DEVICES: u64 = 4;
    pub const THREADS: u64 = 8;
    /// Concerns only the rank's successor.
    pub const HEARTBEAT_SENT: u64 = 16;
}

/// Sets up, once the host has been initialised. All ranks of the world call it.
pub fn start_layer(late: bool) {
    static START: Once = Once::new();
    START.call_once(|| match Abi::detect().map(|abi| set_up_layer(abi, late)) {
        Some(Ok(())) => {}
        Some(Err(error)) => {
            // Other ranks may have succeeded, and would wait for this one for ever.
            print_message(format_args!("cannot set up: {}", Error::from(error)));
            std::process::abort();
        }
        None => print_once_per_job(format!(
            "this MPI ({}) has neither the ABI of Open MPI 4 or 5 nor that of MPICH, so nothing is accelerated",
            host::get_library_version_line()
        )),
    });
}

/// Sets up at a collective on the world, for a program that bypassed the interposed `MPI_Init`.
#[cold]
pub fn start_layer_late(comm: Handle) -> Option<&'static Layer> {
    let (mut initialized, mut finalized) = (0, 0);
    host::initialized(&mut initialized).and(host::finalized(&mut finalized)).ok()?;
    if initialized != 0 && finalized == 0 && Abi::detect().is_none_or(|abi| abi.key(comm) == abi.world.0) {
        start_layer(true);
    }
    Layer::get()
}

fn set_up_layer(abi: &'static Abi, late: bool) -> CallResult {
    let handshake = Handshake::wait_for_ranks(abi, late)?;
    let rank = host::comm_rank(abi.world)?;
    let node_comm = host::comm_split_type(abi.world, abi.type_shared, rank, abi.info_null)?;
    let node_comm = host::set_errors_return(abi, node_comm)?;
    let node_id = host::allgather_values(abi, node_comm, &[rank as u64])?[0];
    progress::post_receive(abi, node_comm)?;
    let node = join_node(abi, node_comm);
    if let Err(error) = &node
        && node_id == rank as u64
    {
        print_message(format_args!("nothing is accelerated: {error}"));
    }
    let mut thread_level = 0;
    host::query_thread(&mut thread_level)?;
    let local_flags = (u64::from(read_env_flag("SHMCOLL_REPORT")) * flag::REPORT)
        | (u64::from(node.is_err()) * flag::FAILED)
        | (u64::from(device_buffers_possible()) * flag::DEVICES)
        | (u64::from(late && thread_level == THREAD_MULTIPLE) * flag::THREADS)
        | (u64::from(handshake.has_sent_heartbeat()) * flag::HEARTBEAT_SENT);
    let all = host::allgather_values(abi, abi.world, &[[node_id, local_flags]])?;
    let [_, predecessor_flags] = all[handshake.predecessor as usize];
    handshake.drain_heartbeats(abi, predecessor_flags & flag::HEARTBEAT_SENT != 0)?;
    let any_rank_has = |flag| all.iter().any(|[_, flags]| flags & flag != 0);
    if any_rank_has(flag::DEVICES) && rank == 0 {
        print_message(
            "this MPI may accept GPU buffers, so nothing is accelerated; \
             set SHMCOLL_NO_GPU_BUFFERS=1 if the program passes it none",
        );
    }
    let node = match node {
        _ if any_rank_has(flag::DEVICES) => Err(Reason::DeviceMemory),
        Ok(node) if !any_rank_has(flag::FAILED) => Ok(Arc::new(node)),
        _ => Err(Reason::SetupFailed),
    };
    if node.is_err() {
        progress::cancel_receive(abi)?;
    }
    let node_ids: Vec<_> = all.iter().map(|&[id, _]| id).collect();
    let layer = Layer {
        abi: *abi,
        predefined: Predefined::detect(abi),
        node,
        node_id,
        world_only: any_rank_has(flag::THREADS),
        self_comm: host::set_errors_return(abi, host::comm_split(abi.comm_self, 0, 0)?)?,
        entry_key: host::create_attribute_key(registry::delete_entry)?,
        report: any_rank_has(flag::REPORT).then(Report::default),
        shared_heap_by_default: read_env_flag("SHMCOLL_SHARED_HEAP"),
        finished: AtomicBool::new(false),
    };
    // SAFETY: `finalize_layer` does not use the value.
    unsafe { host::comm_set_attr(abi.comm_self, host::create_attribute_key(finalize_layer)?, 0)? };
    let layer = layer.install();
    let world = match &layer.node {
        Ok(node) => CommState::new(layer, abi.world, node.clone(), &node_ids),
        Err(reason) => Err(CallError::Fallback(*reason)),
    };
    registry::attach_entry(layer, abi.world)?.set_state(layer, abi.world, world)
}

fn join_node(abi: &'static Abi, node_comm: Handle) -> shmcoll::Result<Communicator> {
    let (rank, size) = (host::comm_rank(node_comm)?, host::comm_size(node_comm)?);
    Options::new().progress(move || Ok(progress::drive_host(abi)?)).embed(
        rank as usize,
        size as usize,
        |local_flags, all| {
            all.copy_from_slice(&host::allgather_values(abi, node_comm, local_flags)?);
            Ok(())
        },
    )
}

/// `MPI_Finalize` starts by deleting the attributes of `MPI_COMM_SELF`, the oldest last. Unlike a
/// wrapper, this runs after the program's own clean-up, and from Fortran too.
unsafe extern "C" fn finalize_layer(_: Handle, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
    let Some(layer) = Layer::get() else { return 0 };
    layer.finished.store(true, Relaxed);
    if let Err(error) = progress::cancel_receive(&layer.abi) {
        print_message(format_args!("cannot cancel the progress receive: {}", Error::from(error)));
    }
    if let Some(Err(error)) = layer.report.as_ref().map(|report| report.print(&layer.abi)) {
        print_message(format_args!("cannot collect the report: {}", Error::from(error)));
    }
    0
}
